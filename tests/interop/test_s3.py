"""Reading from and writing to a real S3 server, SeaweedFS, with boto3 as the other client."""

import json
import os
import re
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions
import pytest
import safetensors.torch
import torch
from support import BUILD, CORPUS, REPOSITORY, hashes, run

KEY, SECRET = "dummy-id", "dummy-secret"
SERVICES = ["master", "volume", "filer", "s3"]
FAMILIES = ["dcp", "deepspeed", "gguf", "numpy", "pytorch", "safetensors", "tensor-parallel", "weight-map"]
ZERO = "deepspeed/trainer-stage3-dp2"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A client of a server that has the corpus in the bucket `corpus`, and an empty bucket `out.v1`."""
    folder = tmp_path_factory.mktemp("s3")
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{service}.{port}" for service in SERVICES for port in ["port", "port.grpc"]]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [REPOSITORY / ".venv/seaweedfs/bin/weed", "server", "-s3", "-s3.config=s3.json", "-dir=."]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += ["-volume.max=100", "-volume.minFreeSpace=0", "-master.volumeSizeLimitMB=1024"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"

    with pytest.MonkeyPatch.context() as patch, open(folder / "log", "w") as log:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        settings = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}
        settings |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
        for name, value in (settings | {"DEFAULT_REGION": "us-east-1", "EC2_METADATA_DISABLED": "true"}).items():
            patch.setenv(f"AWS_{name}", value)
        patch.setenv("NO_PROXY", "127.0.0.1")
        client = boto3.Session().client("s3", config=botocore.config.Config(retries={"max_attempts": 0}))
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 120
            while not is_up(client):
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.5)
            for bucket in ["corpus", "out.v1"]:
                client.create_bucket(Bucket=bucket)

            # For some seconds after it starts, the server fails writes that need a new volume.
            retries = {"mode": "standard", "max_attempts": 12}
            patient = boto3.Session().client("s3", config=botocore.config.Config(retries=retries))
            patient.put_object(Bucket="out.v1", Key="ready", Body=bytes(1 << 20))

            def put(path):
                patient.put_object(Bucket="corpus", Key=str(path.relative_to(CORPUS)), Body=path.read_bytes())

            files = [path for family in FAMILIES for path in (CORPUS / family).rglob("*") if path.is_file()]
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(put, files))
            patient.delete_object(Bucket="out.v1", Key="ready")
            yield client
        finally:
            server.kill()
            server.wait()


def is_up(client):
    try:
        return bool(client.list_buckets())
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
        return False


def opened(case):
    return os.path.normpath(f"{case}/{json.loads((CORPUS / case / 'expected.json').read_text())['open']}")


def objects(s3, prefix):
    keys = [item["Key"] for item in s3.list_objects_v2(Bucket="out.v1", Prefix=prefix).get("Contents", [])]
    return {key.removeprefix(prefix): s3.get_object(Bucket="out.v1", Key=key)["Body"].read() for key in keys}


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_case_has_the_hashes_that_it_has_on_disk(s3, family):
    cases = sorted((CORPUS / family).glob("*/expected.json"))
    assert cases
    for case in cases:
        path = opened(case.parent.relative_to(CORPUS))
        flags = [] if "model" in json.loads(case.read_text()) else ["--view", "stored"]
        assert hashes(f"s3://corpus/{path}", *flags) == hashes(CORPUS / path, *flags), path


def test_zero_converts_from_s3_to_s3(s3, tmp_path):
    source, shards = opened(ZERO), ["--max-shard-size", "4KB"]
    run("convert", f"s3://corpus/{source}", "s3://out.v1/zero", *shards)
    run("convert", CORPUS / source, tmp_path / "shards", *shards)
    assert objects(s3, "zero/") == files(tmp_path / "shards")
    assert hashes("s3://out.v1/zero") == hashes(CORPUS / source)
    run("check", "s3://out.v1/zero")

    assert "--force" in run("convert", f"s3://corpus/{source}", "s3://out.v1/zero/", code=2).stderr
    assert "part of the input" in run("convert", "s3://out.v1/zero", "s3://out.v1/zero", "--force", code=2).stderr
    # The shards and their index go, since a loader might take them.
    run("convert", f"s3://corpus/{source}", "s3://out.v1/zero/", "--force")
    run("convert", CORPUS / source, tmp_path / "whole")
    assert objects(s3, "zero/") == files(tmp_path / "whole")


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt", "model.gguf", "model.npz"])
def test_a_file_of_many_parts_is_the_one_that_a_disk_gets(s3, tmp_path, name):
    tensors = {"a": torch.randn(1500, 2048).t(), "b": torch.randn(3, 32).half(), "c": torch.randn(1200, 2048)}
    torch.save(tensors, tmp_path / "source.pt")
    run("convert", tmp_path / "source.pt", f"s3://out.v1/{name} +%20é/{name}")
    run("convert", tmp_path / "source.pt", tmp_path / "local" / name)
    assert objects(s3, f"{name} +%20é/") == files(tmp_path / "local")
    run("diff", f"s3://out.v1/{name} +%20é/{name}", tmp_path / "local" / name)


def test_a_failure_leaves_no_object_and_no_upload(s3, tmp_path):
    # More comes before the damage than can be in flight, so some parts must have arrived.
    torch.save({"a": torch.ones(20 << 20), "b": torch.ones(6 << 20)}, tmp_path / "source.pt")
    with open(tmp_path / "source.pt", "r+b") as file:
        file.seek(-1 << 20, os.SEEK_END)
        file.write(b"spoiled")
    done = run("convert", tmp_path / "source.pt", "s3://out.v1/failed/", "--max-shard-size", "30MB", "-v", code=2)
    assert "corrupt" in done.stderr and " 0 B sent" not in done.stderr
    assert not objects(s3, "failed/")
    assert not s3.list_multipart_uploads(Bucket="out.v1").get("Uploads")


def allocated_bytes(process):
    """Resident memory less the program's code, of which a debug build maps 50 MiB or more."""
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    # A process that has just ended has no such line.
    return int(found[1]) << 10 if found else 0


def test_memory_does_not_grow_with_the_file(s3, tmp_path):
    safetensors.torch.save_file({"w": torch.zeros(400 << 20, dtype=torch.uint8)}, tmp_path / "big.safetensors")
    run("convert", tmp_path / "big.safetensors", "s3://out.v1/big/a.safetensors")
    command = [BUILD / "ckpt", "convert", "s3://out.v1/big/a.safetensors", "s3://out.v1/big/b.pt"]
    process, peak = subprocess.Popen(command), 0
    while process.poll() is None:
        peak = max(peak, allocated_bytes(process))
        time.sleep(0.1)
    assert process.returncode == 0 and 0 < peak < 256 << 20


def test_folder_markers_empty_objects_and_long_listings(s3):
    model = CORPUS / opened("safetensors/metadata")
    with ThreadPoolExecutor(4) as pool:
        names = ["", "empty.txt", *(f".log-{at}" for at in range(1010))]
        list(pool.map(lambda name: s3.put_object(Bucket="out.v1", Key=f"marked/{name}"), names))
    s3.put_object(Bucket="out.v1", Key="marked/model.safetensors", Body=model.read_bytes())
    assert hashes("s3://out.v1/marked") == hashes(model)
    assert "the file is empty" in run("ls", "s3://out.v1/marked/empty.txt", code=2).stderr


def test_each_refusal_has_its_own_message(s3, monkeypatch):
    assert "no such file or folder" in run("ls", "s3://corpus/absent", code=2).stderr
    assert "no such bucket" in run("ls", "s3://absent/model.pt", code=2).stderr
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-wrong")
    assert "rejects the credentials" in run("check", f"s3://corpus/{ZERO}", code=2).stderr
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    assert "refuses access" in run("check", f"s3://corpus/{ZERO}", code=2).stderr
