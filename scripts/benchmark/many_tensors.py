"""Listing, picking from and editing files that have very many tensors, or very many tokens."""

import subprocess
from pathlib import Path

from .checks import prints, require
from .inputs import files, published
from .inputs.model import crumbs
from .job import Bench, Job


def list_many(bench: Bench, extension: str) -> Job:
    model = crumbs(round(300_000 * bench.size.scale))
    path = bench.input(f"300000.{extension}", files.state_dict if extension == "pt" else files.safetensors, model)
    ours = bench.command("ls", path, check=prints(model.shapes))
    return Job(f"List {len(model.shapes):,} tensors, .{extension}", ours, max_seconds=0.3, max_mib=128)


def large_vocabulary(bench: Bench) -> Job:
    tokens = round(262_144 * bench.size.scale)
    path = bench.input("vocabulary.gguf", published.with_vocabulary, tokens)
    ours = bench.command("info", path, "--json", check=prints([str(tokens), published.piece(tokens - 1)]))
    return Job(f"Sum up a GGUF with {tokens:,} tokens", ours, max_mib=32)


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
