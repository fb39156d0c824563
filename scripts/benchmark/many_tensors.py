"""Listing, picking from and editing files that have very many tensors."""

import subprocess
from pathlib import Path

from .checks import prints, require
from .inputs import files
from .inputs.model import crumbs
from .job import Bench, Job


def list_many(bench: Bench, count: int, extension: str) -> Job:
    model = crumbs(round(count * bench.size.scale))
    path = bench.input(f"{count}.{extension}", files.state_dict if extension == "pt" else files.safetensors, model)
    ours = bench.command("ls", path, check=prints(model.shapes))
    return Job(f"List {len(model.shapes):,} tensors, .{extension}", ours, max_mib=None)


def many_globs(bench: Bench) -> Job:
    model = crumbs(round(30_000 * bench.size.scale))
    path = bench.input("30000.safetensors", files.safetensors, model)
    numbers = range(min(1000, len(model.shapes)))
    flags = [f"--include=*.experts.{number}.*" for number in numbers]
    ours = bench.convert(path, model.weights, *flags)
    return Job(f"Pick {len(model.shapes):,} tensors with {len(flags):,} globs", ours, max_mib=None)


def rename_many(bench: Bench) -> Job:
    model = crumbs(round(100_000 * bench.size.scale))
    source = bench.input("100000.safetensors", files.safetensors, model)

    def write(path: Path, source: Path) -> None:
        subprocess.run([bench.ckpt, "convert", source, path], check=True, capture_output=True)

    def check(out: Path) -> None:
        listed = subprocess.run([bench.ckpt, "ls", "new.gguf"], cwd=out, check=True, capture_output=True).stdout
        require(listed.count(b"blk.") == len(model.shapes), "the new names")

    path = bench.input("100000.gguf", write, source)
    ours = bench.command("set", path, "--rename", "layers=>blk", "-o", "new.gguf", check=check)
    return Job(f"Rename {len(model.shapes):,} tensors of a GGUF", ours, max_mib=None)
