"""From a Hugging Face folder to a model that runs."""

import subprocess
import sys
from pathlib import Path

import gguf
import torch

from .checks import Check, require
from .inputs import hugging_face
from .inputs.model import Model
from .job import Bench, Job, copy
from .measure import Command
from .tools import LLAMA_QUANTIZE, gguf_converter

# Its rows keep their order in a GGUF, and every mix quantizes it.
SAMPLE, SAMPLE_IN_GGUF = "model.layers.4.mlp.up_proj.weight", "blk.4.ffn_up.weight"


def to_f16(bench: Bench) -> Job:
    model, folder = _llama(bench)
    check = _is_near(model, 1e-4)
    argv: list[str | Path] = [sys.executable, gguf_converter(), folder, "--outtype", "f16", "--outfile", "model.gguf"]
    peer = Command("`convert_hf_to_gguf.py`", argv, [folder], check, is_slow=True)
    ours = bench.command("convert", folder, "model.gguf", "--as", "llama.cpp", "--dtype", "f16", check=check)
    return Job("To an F16 GGUF", ours, peer, copy(folder), speedup=30, within=1.25)


def to_q4_k_m(bench: Bench) -> Job:
    model, folder = _llama(bench)
    check = _is_near(model, 0.075)
    ours = bench.command("convert", folder, "model.gguf", "--quantize", "Q4_K_M", check=check)
    if bench.size.is_sparse:
        return Job("To Q4_K_M", ours)

    def convert(path: Path, source: Path) -> None:
        subprocess.run([bench.ckpt, "convert", source, path, "--as", "llama.cpp"], check=True, capture_output=True)

    whole = bench.input("llama.gguf", convert, folder)
    peer = Command(
        "`llama-quantize` alone", [LLAMA_QUANTIZE, whole, "model.gguf", "Q4_K_M"], [whole], check, is_slow=True
    )
    return Job("To Q4_K_M", ours, peer, speedup=10)


def to_folder(bench: Bench, scheme: str) -> Job:
    model, folder = _llama(bench)

    def check(out: Path) -> None:
        argv: list[str | Path] = [bench.ckpt, "convert", "model", "sample.pt", "--dequantize", "--include", SAMPLE]
        subprocess.run(argv, cwd=out, check=True, capture_output=True)
        _require_near(torch.load(out / "sample.pt")[SAMPLE], model, 0.03 if scheme == "fp8" else 0.12)

    ours = bench.command("convert", folder, "model", "--quantize", scheme, check=check)
    return Job(f"To a folder in {scheme}", ours, floor=copy(folder))


def _llama(bench: Bench) -> tuple[Model, Path]:
    model = hugging_face.llama(bench.size)
    return model, bench.input("llama", hugging_face.folder, model)


def _is_near(model: Model, error: float) -> Check:
    def check(out: Path) -> None:
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(out / "model.gguf").tensors}
        require(len(tensors) == len(model.shapes), "the count of tensors")
        sample = tensors[SAMPLE_IN_GGUF]
        _require_near(torch.tensor(gguf.dequantize(sample.data, sample.tensor_type)), model, error)

    return check


def _require_near(found: torch.Tensor, model: Model, error: float) -> None:
    wanted = model.weight(SAMPLE).float()
    require(bool((found - wanted).norm() <= error * wanted.norm()), SAMPLE)
