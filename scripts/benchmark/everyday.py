"""The jobs that other tools do too."""

import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from .checks import Check, holds, prints, prints_statistics, require
from .inputs import files, ggml, published, zero
from .inputs.model import Size, gpt, llama
from .job import Bench, Job, copy, gigabytes
from .measure import Command
from .tools import ANAMNESIS, GGUF_DUMP, WITH_TORCH


def list_gguf(bench: Bench) -> Job:
    layout = published.mixtral_layout()
    path = bench.input("mixtral.gguf", published.mixtral, layout)
    peer = Command("gguf-dump", [GGUF_DUMP, path], [path], prints(layout), is_slow=True)
    ours = bench.command("ls", path, check=prints(layout))
    return Job(f"List Mixtral-8x22B's GGUF, {gigabytes(path)}", ours, peer, speedup=100, max_mib=32)


def list_safetensors(bench: Bench) -> Job:
    tensors = published.flux_tensors()
    path = bench.input("flux.safetensors", files.save_tensors, tensors)
    peer = Command("anamnesis, a summary only", [ANAMNESIS, "inspect", path], [path], prints([str(len(tensors))]))
    ours = bench.command("ls", path, check=prints(tensors))
    return Job(f"List a FLUX shard, {len(tensors):,} tensors", ours, peer, speedup=1, max_mib=32)


def tree(bench: Bench) -> Job:
    model = gpt(Size(is_sparse=True), layers=32)
    run = bench.input("run-4b", zero.stage_1, model)
    check = prints([str(zero.STEP), "32000", "12800"])
    peer = Command("torch, with `mmap`", [*WITH_TORCH, "tree", run], [run], check, is_slow=True)
    ours = bench.command("tree", run, check=check)
    return Job(f"Outline a 4B ZeRO-1 run, {gigabytes(run)}", ours, peer, speedup=100, max_mib=32)


def consolidate(bench: Bench) -> Job:
    model = gpt(bench.size, layers=2)
    run = bench.input("run", zero.stage_1, model)
    script = [sys.executable, "-m", "deepspeed.utils.zero_to_fp32", "--safe_serialization"]
    peer = Command("`zero_to_fp32.py`", [*script, run, "model"], [run], holds(model.weights), is_slow=True)
    ours = bench.convert(run, model.weights, *_halved(bench))
    return Job("Consolidate a ZeRO-1 run", ours, peer, copy(_weights(bench)), speedup=10, within=1.25)


def from_pytorch(bench: Bench) -> Job:
    model = gpt(bench.size, layers=2)
    path = bench.input("model.pt", files.state_dict, model)
    argv: list[str | Path] = [ANAMNESIS, "remember", path, "--output", "model.safetensors"]
    peer = Command("anamnesis", argv, [path], holds(model.weights), is_slow=True)
    ours = bench.convert(path, model.weights, *_halved(bench))
    return Job(".pt to safetensors", ours, peer, copy(_weights(bench)), speedup=2, within=1.25)


def to_bf16(bench: Bench) -> Job:
    model, path = gpt(bench.size, layers=2), _weights(bench)

    def expected() -> dict[str, torch.Tensor]:
        return {name: weight.bfloat16() for name, weight in model.weights().items()}

    peer = Command("torch", [*WITH_TORCH, "bf16", path, "model.safetensors"], [path], holds(expected), is_slow=True)
    return Job("F32 to BF16", bench.convert(path, expected, "--dtype", "bf16"), peer, copy(path), speedup=5, within=1)


def dequantize(bench: Bench) -> Job:
    # As many parameters as the other jobs have, in rows that are whole blocks.
    model = llama(bench.size, 2, (3072, 9728, 32000))
    path = bench.input("model.gguf", ggml.k_quants, model)
    expected = cache(lambda: ggml.k_quants_decoded(model))
    argv: list[str | Path] = [ANAMNESIS, "remember", path, "--to", "f32", "--output", "model.safetensors"]
    peer = Command("anamnesis", argv, [path], holds(expected), is_slow=True)
    ours = bench.convert(path, expected, "--dequantize", *(_halved(bench) or ["--dtype", "f32"]))
    return Job("Decode Q3_K to Q6_K", ours, peer, copy(_weights(bench)), speedup=2, within=1.25)


def stats(bench: Bench) -> Job:
    path, check = _weights(bench), prints_statistics(gpt(bench.size, layers=2).weights)
    peer = Command("torch", [*WITH_TORCH, "stats", path], [path], check, is_slow=True)
    floor = Command(f"`dd` of {gigabytes(path)}", ["dd", f"if={path}", "of=/dev/null", "bs=1M"], [path])
    ours = bench.command("stats", path, "--csv", check=check)
    return Job("Statistics of F32", ours, peer, floor, speedup=30, within=1.5)


def set_step(bench: Bench) -> Job:
    model = gpt(bench.size, layers=2)
    path = zero.rank_file(bench.input("run", zero.stage_1, model), 0)

    def setting(step: int) -> Command:
        return bench.command("set", path, f"{zero.STEP_KEY}={step}", "--in-place", check=has_next_step(path))

    def has_next_step(edited: Path) -> Check:
        def check(out: Path) -> None:
            fields = torch.load(out / edited, mmap=True)["optimizer_state_dict"]
            require(fields["base_optimizer_state"]["state"][0]["step"] == zero.STEP + 1, "the step")
            first = model.weight("embed.weight").flatten()
            require(torch.equal(fields["single_partition_of_fp32_groups"][0][: len(first)], first), "the masters")

        return check

    def reset() -> None:
        subprocess.run(setting(zero.STEP).argv, check=True, capture_output=True)

    argv: list[str | Path] = [*WITH_TORCH, "count_step", path, "rank.pt"]
    peer = Command("torch", argv, [path], has_next_step(Path("rank.pt")), is_slow=True, before_each_run=reset)
    ours = replace(setting(zero.STEP + 1), before_each_run=reset)
    return Job(f"Set the step in a rank's file, {gigabytes(path)}", ours, peer, speedup=100, max_mib=32)


def _weights(bench: Bench) -> Path:
    return bench.input("model.safetensors", files.safetensors, gpt(bench.size, layers=2))


def _halved(bench: Bench) -> list[str]:
    """At ten times the size, the disk is spared 18 GB of F32."""
    return ["--dtype", "bf16"] if bench.size.is_sparse else []
