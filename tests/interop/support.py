"""Running the debug build that `scripts/test` has made."""

import json
import os
import subprocess
from pathlib import Path

import safetensors.torch
import torch

REPOSITORY = Path(__file__).resolve().parents[2]
CORPUS = REPOSITORY / "tests/corpus"
# The cases that are healthy by their `expected.json`, but whose zips and pickles torch did not write, or would run.
NOT_FOR_TORCH = ("archives", "keras", "unloadable", "unsafe")
BUILD = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target")) / "debug"


def run(*args, code=0):
    done = subprocess.run([BUILD / "ckpt", *map(str, args)], capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done


def reemit(data):
    return subprocess.run([BUILD / "examples/reemit"], input=data, capture_output=True, check=True).stdout


def llama_cpp(program, *args):
    command = [REPOSITORY / ".venv/llama.cpp/bin" / program, *map(str, args)]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done


def hashes(path, *flags):
    rows = run_json("ls", path, "--sha256", *flags)["tensors"]
    return {row["name"]: (row["dtype"], row["shape"], row["sha256"]) for row in rows}


def run_json(*args):
    return json.loads(run(*args, "--json").stdout)


def exported(source, *flags):
    """What `convert` writes, as the safetensors library reads it."""
    out = Path(f"{source}.out.safetensors")
    run("convert", source, out, "--force", *flags)
    return safetensors.torch.load(out.read_bytes())


def raw(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same(found, wanted):
    """The same names, dtypes, shapes and bits."""
    assert sorted(found) == sorted(wanted)
    for name, tensor in wanted.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert raw(found[name]) == raw(tensor), name
