"""What a job is made of, and the bench on which its inputs are made."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from .checks import Check, Expected, holds
from .inputs.model import Size
from .measure import Command, Runs, files_in, run

Plan = TypeVar("Plan")


@dataclass(frozen=True)
class Job:
    title: str
    ours: Command
    peer: Command | None = None
    floor: Command | None = None
    # The goals: how many times as fast as the peer, how many times the floor's time, the time, and the memory.
    speedup: float | None = None
    within: float | None = None
    max_seconds: float | None = None
    max_mib: int | None = 256


@dataclass(frozen=True)
class Bench:
    ckpt: Path
    scratch: Path
    size: Size
    runs: Runs

    @property
    def out(self) -> Path:
        return self.scratch / "out"

    def input(self, name: str, write: Callable[[Path, Plan], None], plan: Plan) -> Path:
        """Writes an input, unless an earlier job or run has finished it."""
        path = self.scratch / "inputs" / name
        finished = path.with_name(f".{name}.finished")
        if not finished.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.rmtree(path, ignore_errors=True)
            write(path, plan)
            finished.touch()
        return path

    def clear(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def command(self, verb: str, *arguments: str | Path, check: Check | None = None) -> Command:
        """A run of ckpt, which reads those arguments that are paths."""
        reads = [argument for argument in arguments if isinstance(argument, Path)]
        return Command(f"`ckpt {verb}`", [self.ckpt, verb, *arguments], reads, check)

    def convert(self, source: Path, expected: Expected, *flags: str) -> Command:
        return self.command("convert", source, "model.safetensors", *flags, check=holds(expected))

    def copy_of_output(self, command: Command) -> Command | None:
        """The floor of a job that writes. At ten times the size there is neither room nor need for it."""
        if self.size.is_sparse:
            return None
        run(command, self.out)
        output = self.scratch / "inputs/output"
        shutil.rmtree(output, ignore_errors=True)
        return replace(copy(self.out.rename(output)), label=f"`cp` of the output, {gigabytes(output)}")


def copy(path: Path) -> Command:
    return Command(f"`cp` of {gigabytes(path)}", ["cp", "-r", path, "copy"], [path])


def gigabytes(*paths: Path) -> str:
    return f"{sum(file.stat().st_size for path in paths for file in files_in(path)) / 1e9:.1f} GB"
