"""Listing a disk full of models."""

import json
import os
import shutil
from pathlib import Path

import gguf
import torch
from gguf import GGMLQuantizationType as Type

from .checks import require
from .inputs import files, ggml
from .inputs.model import Shapes
from .job import Bench, Job

LAYERS, WIDTH, TOKENS = 32, 256, 32_000
MODULES = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
# Of every ten models. Each has the header of a model with 32 layers, and small tensors.
KINDS = ["folder"] * 3 + ["cached"] * 2 + ["adapter"] * 3 + ["pytorch", "gguf"]


def scan_many(bench: Bench) -> Job:
    count = max(10, round(1000 * bench.size.scale))
    path = bench.input("library", _library, count)

    def check(out: Path) -> None:
        models = json.loads((out / "stdout").read_text())["models"]
        require(len(models) == count and not any(model["problem"] for model in models), "the list of models")

    return Job(f"Scan {count:,} models", bench.command("scan", path, "--json", check=check), max_seconds=2)


def _library(path: Path, count: int) -> None:
    modules = [f"model.layers.{layer}.{module}" for layer in range(LAYERS) for module in MODULES]
    shapes: Shapes = {f"{module}.weight": (WIDTH, 8) for module in modules}
    shapes |= {f"model.layers.{layer}.{name}.weight": (WIDTH,) for layer in range(LAYERS) for name in ("ln1", "ln2")}
    factors: Shapes = {f"base_model.model.{module}.lora_{side}.weight": (8, 8) for module in modules for side in "AB"}
    config = json.dumps({"model_type": "llama", "num_hidden_layers": LAYERS, "hidden_size": WIDTH})
    firsts: dict[str, Path] = {}
    for number in range(count):
        kind = KINDS[number % len(KINDS)]
        folder = path / f"{kind}/{number}"
        if kind == "cached":
            folder = path / f"hub/models--org--{number}/snapshots/main"
        folder.mkdir(parents=True)
        if kind == "adapter":
            files.save_tensors(folder / "adapter_model.safetensors", _without_values(factors))
            (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 8, "lora_alpha": 16}))
        elif kind == "gguf":
            _once(folder / "model.gguf", firsts, shapes)
        elif kind == "pytorch":
            _once(folder / "pytorch_model.bin", firsts, shapes)
        else:
            files.save_tensors(folder / "model.safetensors", _without_values(shapes))
        if kind not in ("adapter", "gguf"):
            (folder / "config.json").write_text(config)
        if kind == "cached":
            (folder.parents[1] / "blobs").mkdir()
            os.rename(folder / "model.safetensors", folder.parents[1] / "blobs/0")
            (folder / "model.safetensors").symlink_to("../../blobs/0")


def _without_values(shapes: Shapes) -> dict[str, torch.Tensor]:
    return {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in shapes.items()}


def _once(file: Path, firsts: dict[str, Path], shapes: Shapes) -> None:
    """These are slow to write, so all but the first of a name are copies."""
    if firsts.setdefault(file.name, file) != file:
        shutil.copyfile(firsts[file.name], file)
    elif file.suffix == ".bin":
        torch.save({name: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}, file)
    else:
        writer = gguf.GGUFWriter(file, "llama")
        writer.add_token_list([f"token{number}" for number in range(TOKENS)])
        writer.add_token_scores([0.0] * TOKENS)
        writer.add_token_types([1] * TOKENS)
        layout = {name: (Type.F16, shape) for name, shape in shapes.items()}
        ggml.write_header(writer, layout)
        ggml.add_hole(file, layout)
