"""The Python package, which is installed in the scratch folder."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from .checks import prints, prints_digest
from .inputs import files
from .inputs.model import Model, crumbs, gpt
from .job import Bench, Job, gigabytes
from .measure import Command
from .tools import PEERS


def site(scratch: Path) -> Path:
    return scratch / "site-packages"


def load_large(bench: Bench) -> Job:
    model = gpt(bench.size, layers=2)
    path = bench.input("model.safetensors", files.safetensors, model)
    return _load(bench, f"Load {gigabytes(path)}", path, model)


def load_many(bench: Bench) -> Job:
    model = crumbs(round(20_000 * bench.size.scale))
    path = bench.input("many.safetensors", files.safetensors, model)
    return _load(bench, f"Load {len(model.shapes):,} small tensors", path, model)


def start_up(bench: Bench) -> Job:
    binary = Command("the binary", [bench.ckpt, "--version"], [bench.ckpt], prints(["ckpt"]))
    argv = [*_with_package(bench), site(bench.scratch) / "bin/ckpt", "--version"]
    ours = replace(binary, label="the wheel's command", argv=argv, reads=[site(bench.scratch)])
    return Job("`ckpt --version`", ours, floor=binary, max_mib=None)


def _load(bench: Bench, title: str, path: Path, model: Model) -> Job:
    def touch_memory() -> None:
        # A virtual machine may hand idle memory back to its host, and then pays seconds to use it again.
        np.ones(2 * path.stat().st_size, np.uint8)

    def loading(module: str) -> Command:
        argv = [*_with_package(bench), sys.executable, PEERS / "load_file.py", module, path]
        label, check = f"`{module}.load_file`", prints_digest(model.weights)
        return Command(label, argv, [path], check, before_each_run=touch_memory, times_itself=True)

    return Job(title, loading("ckpt"), loading("safetensors.numpy"), max_mib=None)


def _with_package(bench: Bench) -> list[str | Path]:
    return ["env", f"PYTHONPATH={site(bench.scratch)}"]
