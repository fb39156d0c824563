"""What `test_ray.py` runs inside its namespaces, in an empty folder."""

import contextlib
import fcntl
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import ckpt

RUN = Path(__file__).resolve().parents[2] / "examples/tiny-llama-zero2"
LLAMA = Path(__file__).resolve().parents[1] / "corpus/hf-and-gguf/llama/hf"


def start_cluster():
    assert [name for _, name in socket.if_nameindex()] == ["lo"] and os.getpid() == 1
    set_flags, up = 0x8914, 0x1
    fcntl.ioctl(socket.socket(), set_flags, struct.pack("16sH22x", b"lo", up))
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for _ in range(2):
        cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=80 << 20, node_ip_address="127.0.0.1")
    os.environ["RAY_ADDRESS"] = cluster.address
    ray.init(cluster.address, log_to_driver=False)
    assert len(ray.nodes()) == 2


def kill_a_writer(killed, over):
    """Kills the first worker that is seen with a shard half written. Only this test's processes are in sight."""
    while not over.is_set():
        # Files close and processes end during the search.
        with contextlib.suppress(OSError):
            for handle in Path("/proc").glob("[0-9]*/fd/*") if any(Path("on-ray").glob("*/partial-*/file")) else ():
                if os.path.realpath(handle).endswith("/file") and handle.parts[2] != "1":
                    os.kill(int(handle.parts[2]), signal.SIGKILL)
                    return killed.set()


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def command(*args):
    done = subprocess.run([sys.executable, "-m", "ckpt", *map(str, args)], capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def main():
    start_cluster()
    random = np.random.default_rng(0)
    tensors = {f"layers.{n}.w": random.standard_normal((1024, 2048), "f4") for n in range(32)}
    safetensors.numpy.save_file(tensors, "big.safetensors")

    killed, over = threading.Event(), threading.Event()
    threading.Thread(target=kill_a_writer, args=(killed, over), daemon=True).start()
    ckpt.convert("big.safetensors", "on-ray", dtype="bf16", max_shard_size="9MB", executor="ray")
    over.set()
    ckpt.convert("big.safetensors", "local", dtype="bf16", max_shard_size="9MB")
    assert killed.is_set() and len(contents("local")) == 17 and contents("on-ray") == contents("local")

    # The driver gets the same results to the last bit, and reads next to nothing for them.
    ckpt.convert("big.safetensors", "big.pt")
    before = bytes_read()
    on_ray = ckpt.stats("big.pt", by="kind", bins=8, executor="ray"), ckpt.check("big.pt", executor="ray")
    assert bytes_read() - before < 4 << 20
    assert on_ray == (ckpt.stats("big.pt", by="kind", bins=8), ckpt.check("big.pt"))

    # The damage is in a record that several parts read.
    damaged = shutil.copytree(RUN, "damaged")
    rank = next(Path(damaged).glob("*/*rank_0*optim_states.pt"))
    data = bytearray(rank.read_bytes())
    data[data.index(ckpt.open(RUN)["model.embed_tokens.weight"][0].tobytes())] ^= 1
    rank.write_bytes(data)
    assert "CRC" in repr(ckpt.check(damaged, executor="ray"))
    with pytest.raises(ckpt.DamagedError, match="CRC"):
        ckpt.convert(damaged, "never", max_shard_size="8kB", executor="ray")

    for args in ["stats", RUN, "--histogram", "--json"], ["check", RUN, "big.pt", "--json"]:
        assert command(*args, "--executor", "ray")[:2] == command(*args)[:2]
    for to, flags in ("by-command/", ["--executor", "ray"]), ("by-hand/", []):
        assert command("convert", RUN, to, "--max-shard-size", "8kB", *flags)[0] == 0
    assert contents("by-command") == contents("by-hand")

    for to, scheme in ("model.gguf", "Q4_0"), ("", "int4"):
        for place, executor in ("here", None), ("there", "ray"):
            ckpt.convert(LLAMA, f"{scheme}-{place}/{to}", quantize=scheme, max_shard_size="20kB", executor=executor)
        assert len(contents(f"{scheme}-here")) > 1 and contents(f"{scheme}-here") == contents(f"{scheme}-there")

    ckpt.merge([LLAMA], "tuned", base=LLAMA, method="task_arithmetic", dtype="f32")
    ckpt.edit("tuned", {"model.layers.0.mlp.up_proj.weight[0:3]": 0.5}, in_place=True)
    for place, executor in ("here", None), ("there", "ray"):
        dare = {"base": LLAMA, "method": "dare_ties", "density": 0.5, "max_shard_size": "20kB"}
        ckpt.merge(["tuned"], f"dare-{place}", executor=executor, **dare)
        flags = ["--executor", executor] if executor else []
        assert command("extract-lora", LLAMA, "tuned", "-o", f"lora-{place}", "--rank", 2, *flags)[0] == 0
    assert contents("dare-here") == contents("dare-there") and contents("lora-here") == contents("lora-there")


if __name__ == "__main__":
    main()
