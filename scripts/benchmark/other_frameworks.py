"""A gigabyte in the format of another framework, beside that format's own library."""

import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch

from .checks import holds, prints
from .inputs.model import Model, llama
from .job import Bench, Job, copy, gigabytes
from .measure import Command
from .tools import PEERS, VENV


@dataclass(frozen=True)
class Framework:
    name: str
    file_name: str
    library: str
    # Where the library is, if it is too heavy for the tests' environment.
    site: Path | None = None
    is_compressed: bool = False
    # Whether ckpt, too, takes seconds: even to list a gzip file, it inflates all of it.
    is_slow: bool = False

    def argv(self, verb: str, *paths: Path) -> list[str | Path]:
        environment = ["env", f"PYTHONPATH={self.site}"] if self.site else []
        return [*environment, sys.executable, PEERS / "with_own_library.py", self.name, verb, *paths]

    def write(self, path: Path, model: Model) -> None:
        source = path.with_name("source.safetensors")
        safetensors.torch.save_file({name: weight.clone() for name, weight in model.weights().items()}, source)
        subprocess.run(self.argv("write", path, source), check=True)
        source.unlink()


FRAMEWORKS = [
    Framework("ONNX", "model.onnx", "onnx"),
    Framework("Keras", "model.keras", "h5py"),
    Framework("TensorFlow", "bundle", "TensorFlow", VENV / "tensorflow"),
    Framework("Orbax", "orbax", "Orbax", VENV / "jax", is_compressed=True),
    Framework("Flax", "model.msgpack", "Flax", VENV / "jax"),
    Framework("zip", "model.zip", "zipfile"),
    Framework("gzip", "model.safetensors.gz", "gzip", is_compressed=True, is_slow=True),
]


def listing(bench: Bench, framework: Framework) -> Job:
    model, path = _input(bench, framework)
    check = prints(model.shapes)
    peer = Command(framework.library, framework.argv("ls", path), [path], check, is_slow=True)
    ours = replace(bench.command("ls", path, check=check), is_slow=framework.is_slow)
    return Job(f"List {framework.name}, {gigabytes(path)}", ours, peer, max_seconds=0.05, max_mib=32)


def to_safetensors(bench: Bench, framework: Framework) -> Job:
    model, path = _input(bench, framework)
    peer = Command(framework.library, framework.argv("convert", path), [path], holds(model.weights), is_slow=True)
    ours = replace(bench.convert(path, model.weights), is_slow=framework.is_slow)
    within = None if framework.is_compressed else 1.25
    return Job(f"{framework.name} to safetensors", ours, peer, copy(path), speedup=3, within=within)


def _input(bench: Bench, framework: Framework) -> tuple[Model, Path]:
    model = llama(bench.size, layers=4, sides=(2048, 5632, 12000))
    return model, bench.input(framework.file_name, framework.write, model)
