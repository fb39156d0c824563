"""The jobs whose bytes do not lie in the order in which they are wanted. Each is held against `cp`."""

import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from .checks import holds
from .inputs import files, parallel, zero
from .inputs.gptq import gptq as write_gptq
from .inputs.gptq import gptq_decoded
from .inputs.model import Model, llama
from .job import Bench, Job, copy
from .measure import Command


def tensor_parallel(bench: Bench) -> Job:
    model = _only(_wide(bench, layers=4), parallel.ROW_PARALLEL)
    ours = bench.convert(bench.input("tensor-parallel", parallel.tensor_parallel, model), model.weights)
    return _against_copy(bench, "Merge 8 tensor-parallel ranks on axis 1", ours)


def transposed(bench: Bench) -> Job:
    model = _wide(bench, layers=1)
    ours = bench.convert(bench.input("transposed.pt", files.transposed, model), model.weights)
    return _against_copy(bench, "Transposed tensors", ours, within=1)


def zero3(bench: Bench) -> Job:
    return _against_copy(bench, "ZeRO-3 on 64 ranks", _zero3(bench, 64))


def dcp(bench: Bench) -> Job:
    model = _deep(bench)
    ours = bench.convert(bench.input("dcp", parallel.distributed, model), model.weights)
    return _against_copy(bench, f"DCP with {64 * len(model.shapes):,} chunks", ours, within=1)


def gptq(bench: Bench, desc_act: bool) -> Job:
    model = _only(_wide(bench, layers=1), tuple(f"w{name}.weight" for name in "qkvo123"))
    path = bench.input(f"gptq-{desc_act}", partial(write_gptq, desc_act=desc_act), model)
    ours = bench.convert(path, partial(gptq_decoded, model, desc_act), "--dequantize", "--dtype", "f16")
    return _against_copy(bench, "GPTQ to F16" + (", with `desc_act`" if desc_act else ""), ours, within=1)


def diff(bench: Bench) -> Job:
    model = _deep(bench)
    first = bench.input("model.pt", files.state_dict, model)
    second = bench.input("model.safetensors", files.safetensors, model)
    # It exits with 0 only if they are the same.
    ours = bench.command("diff", first, second)
    return Job("Compare a .pt with a safetensors file", ours, floor=copy(second), within=2)


def check(bench: Bench) -> Job:
    run = bench.input("run", zero.stage_1, _trained(bench))
    return Job("Check a ZeRO-1 run", bench.command("check", run), floor=copy(run), within=2)


def reshard(bench: Bench) -> Job:
    model = _trained(bench)
    run = bench.input("run", zero.stage_1, model)

    def has_the_weights(out: Path) -> None:
        subprocess.run([bench.ckpt, "convert", "run", "model.safetensors"], cwd=out, check=True, capture_output=True)
        holds(model.weights)(out)

    ours = bench.command("reshard", run, "run", "--world-size", "3", check=has_the_weights)
    return _against_copy(bench, "Reshard ZeRO-1 from 2 ranks to 3", ours)


def many_ranks(bench: Bench, ranks: int) -> Job:
    few = replace(_zero3(bench, 64), label="the same on 64 ranks")
    return Job(f"Consolidate ZeRO-3 on {ranks:,} ranks", _zero3(bench, ranks), floor=few, within=2)


def _zero3(bench: Bench, ranks: int) -> Command:
    model = _deep(bench)
    return bench.convert(bench.input(f"zero3-{ranks}", partial(zero.stage_3, ranks=ranks), model), model.weights)


def _against_copy(bench: Bench, title: str, ours: Command, within: float = 2) -> Job:
    return Job(title, ours, floor=bench.copy_of_output(ours), within=within)


def _wide(bench: Bench, layers: int) -> Model:
    """Layers of Llama 2 7B, in BF16."""
    return llama(bench.size, layers, (4096, 11008, 8192), torch.bfloat16)


def _deep(bench: Bench) -> Model:
    """93 tensors in F32, so that there are many pieces."""
    return llama(bench.size, 10, (1024, 2816, 4096))


def _trained(bench: Bench) -> Model:
    """Few parameters, since a run keeps 14 bytes for each."""
    return llama(bench.size, 2, (1024, 2816, 4096))


def _only(model: Model, endings: tuple[str, ...]) -> Model:
    return replace(model, shapes={name: shape for name, shape in model.shapes.items() if name.endswith(endings)})
