"""The verdicts of `check` on pickles. None of those made here is ever loaded without restriction."""

import io
import json
import os
import pickle
import subprocess
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from support import BUILD, CORPUS


def check(path):
    done = subprocess.run([BUILD / "ckpt", "check", path, "--json"], capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)


def pickles(path):
    return check(path)["checkpoints"][0]["pickles"]


class Call:
    def __init__(self, function, *args):
        self.parts = function, args

    def __reduce__(self):
        return self.parts


ECHO = Call(os.system, "echo hello")


def saved(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def as_npy(value):
    buffer = io.BytesIO()
    np.save(buffer, value)
    return buffer.getvalue()


def with_record(archive, name, data):
    buffer = io.BytesIO(archive)
    with zipfile.ZipFile(buffer, "a") as out:
        out.writestr(name, data)
    return buffer.getvalue()


def nested(value, protocol):
    inner = saved(value, _use_new_zipfile_serialization=False)
    return pickle.dumps(Call(torch.storage._load_from_bytes, inner), protocol)


def also_a_tar():
    member = tarfile.TarInfo("x")
    header = bytearray(member.tobuf(tarfile.USTAR_FORMAT))
    legacy = b"".join(pickle.dumps(part, 2) for part in (torch.serialization.MAGIC_NUMBER, 1001, {}, {}, []))
    header[: len(legacy)] = legacy
    header[148:156] = b"%06o\0 " % tarfile.calc_chksums(header)[0]
    data = bytes(header) + bytes(1024)
    assert tarfile.is_tarfile(io.BytesIO(data))
    return data


PLAIN = saved({"w": torch.ones(2)})
UNSAFE = {
    "nested as text": nested(ECHO, 2),
    "nested as bytes": nested([ECHO, "x" * 10_000], 4),
    "dropped": pickle.dumps(ECHO, 2)[:-1] + b"0N.",
    "broken after the call": pickle.dumps(ECHO, 2)[:-1] + b"\xff",
    "second in a row": pickle.dumps(1) + pickle.dumps(ECHO),
    "in a legacy file's system info": b"".join(
        pickle.dumps(part, 2) for part in (torch.serialization.MAGIC_NUMBER, 1001, ECHO, {}, [])
    ),
    "under a name in another case": with_record(PLAIN, "archive/DATA.PKL", pickle.dumps(ECHO)),
    "in an array": as_npy(np.array([ECHO], dtype=object)),
    "in an array beside a pickle": with_record(PLAIN, "w", as_npy(np.array([ECHO], dtype=object))),
    "in a record's field": as_npy(np.array([(ECHO,)], dtype=[("a", object)])),
}
NOT_SHOWN = {
    "two archives in one": saved({"v": ECHO, "w": torch.ones(2)}) + PLAIN,
    "a loader that is passed on": pickle.dumps(
        Call(torch._tensor._rebuild_from_type_v2, torch.storage._load_from_bytes, torch.Tensor, (b"",), {})
    ),
    "also a tar": also_a_tar(),
    "cut short": PLAIN[:-30],
    "an unknown class": pickle.dumps(Call(json.JSONDecoder)),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_a_call_is_found_wherever_it_is(tmp_path, name):
    (tmp_path / "m.pt").write_bytes(UNSAFE[name])
    found = pickles(tmp_path / "m.pt")
    assert found["verdict"] == found["globals"]["posix.system"] == "unsafe"


@pytest.mark.parametrize("name", NOT_SHOWN)
def test_what_is_not_understood_is_not_called_safe(tmp_path, name):
    (tmp_path / "m.pt").write_bytes(NOT_SHOWN[name])
    assert pickles(tmp_path / "m.pt")["verdict"] == "unknown"


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickled_tensor_is_inert(tmp_path, protocol):
    (tmp_path / "m.pkl").write_bytes(pickle.dumps({"w": torch.ones(2000), "a": np.ones(2)}, protocol))
    assert pickles(tmp_path / "m.pkl")["verdict"] == "inert"


@pytest.mark.filterwarnings("ignore")
def test_the_answer_on_weights_only_is_that_of_torch():
    files = [path for group in ("pytorch", "unsafe") for path in CORPUS.glob(f"{group}/*/*") if path.is_file()]
    files = [path for path in files if path.read_bytes().startswith((b"PK", b"\x80"))]
    wanted, found = {}, {}
    for path in files:
        try:
            torch.load(io.BytesIO(path.read_bytes()), weights_only=True, map_location="cpu")
            wanted[path] = True
        except (pickle.UnpicklingError, RuntimeError):
            wanted[path] = False
        found[path] = pickles(path)["weights_only"]
    assert found == wanted and set(wanted.values()) == {True, False}


def test_storage_that_no_tensor_shows_is_reported_and_checked(tmp_path):
    data = bytearray(with_record(saved({"row": torch.ones(100, 1000)[0]}), "archive/data/7", b"left over"))
    data[200_000] ^= 1
    (tmp_path / "m.pt").write_bytes(data)
    findings = [(finding["kind"], finding["message"]) for finding in check(tmp_path / "m.pt")["findings"]]
    for kind, words in [("damaged", "CRC"), ("unused-bytes", "396000 bytes"), ("unused-bytes", "data/7")]:
        assert any(found == kind and words in message for found, message in findings), findings
