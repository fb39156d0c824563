"""Merging two fine-tunes of a Llama, beside mergekit."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import torch

from .checks import Check, require
from .inputs import hugging_face
from .inputs.model import Model
from .job import Bench, Job, copy
from .measure import Command
from .tools import VENV

DENSITY = 0.3
CHECKED = "model.layers.3.self_attn.k_proj.weight", "model.layers.9.mlp.down_proj.weight", "model.norm.weight"


@dataclass(frozen=True)
class FineTune(Model):
    """The model of seed 0, with a change of a tenth of its size."""

    @cached_property
    def _noise(self) -> torch.Tensor:
        base, change = (Model(self.shapes, self.size, self.dtype, seed)._noise for seed in (0, self.seed))
        return base.add(change, alpha=0.1)


def linear(bench: Bench) -> Job:
    (_, a, b), paths = _models(bench, with_base=False)
    # mergekit's rounding may differ, in the last bit.
    check = _near(lambda name: (a.weight(name).float() + b.weight(name).float()) / 2, share_off=0)
    ours = bench.command("merge", *paths, "-o", "merged", check=check)
    peer = _mergekit(bench, paths, {"merge_method": "linear", "parameters": {"weight": 0.5}}, check)
    return Job("Average two BF16 Llamas", ours, peer, copy(paths[0]), speedup=30, within=1.5)


def ties(bench: Bench) -> Job:
    (base, *tuned), (base_path, *paths) = _models(bench, with_base=True)

    def merged(name: str) -> torch.Tensor:
        before = base.weight(name).float()
        changes = torch.stack([(model.weight(name).float() - before).flatten() for model in tuned])
        order = changes.abs().argsort(dim=1, descending=True, stable=True)
        changes.scatter_(1, order[:, int(DENSITY * before.numel()) :], 0)
        agrees = changes * torch.where(changes.sum(0) < 0, -1, 1) > 0
        return before + ((changes * agrees).sum(0) / agrees.sum(0).clamp(min=1)).view_as(before)

    flags: list[str | Path] = ["--method", "ties", "--base", base_path, "--density", str(DENSITY)]
    ours = bench.command("merge", *paths, "-o", "merged", *flags, check=_near(merged, share_off=0))
    recipe = {"merge_method": "ties", "base_model": str(base_path), "parameters": {"weight": 0.5, "density": DENSITY}}
    # mergekit keeps others of the changes that equal the threshold, and rounds each step to BF16.
    peer = _mergekit(bench, paths, recipe, _near(merged, share_off=0.15), [base_path])
    return Job(f"TIES of two BF16 Llamas, density {DENSITY}", ours, peer, copy(paths[0]), speedup=50)


def _models(bench: Bench, with_base: bool) -> tuple[list[Model], list[Path]]:
    base = hugging_face.llama(bench.size)
    models = [base, *(FineTune(base.shapes, base.size, base.dtype, seed) for seed in (1, 2))]
    named = list(zip(("llama-base", "llama-tuned-1", "llama-tuned-2"), models, strict=True))
    return models, [bench.input(name, hugging_face.folder, model) for name, model in named[0 if with_base else 1 :]]


def _mergekit(
    bench: Bench, paths: list[Path], recipe: dict[str, Any], check: Check, others: list[Path] | None = None
) -> Command:
    file = bench.scratch / f"inputs/{recipe['merge_method']}.yaml"
    file.write_text(json.dumps(recipe | {"models": [{"model": str(path)} for path in paths], "dtype": "bfloat16"}))
    site = VENV / "mergekit"
    argv: list[str | Path] = ["env", f"PYTHONPATH={site}", sys.executable, site / "bin/mergekit-yaml", file, "merged"]
    return Command("mergekit", argv, paths + (others or []), check, is_slow=True)


def _near(expected: Callable[[str], torch.Tensor], share_off: float) -> Check:
    """Some of the tensors are these to a step of BF16, but for a share of their values."""

    def check(out: Path) -> None:
        left = set(CHECKED)
        for path in out.rglob("*.safetensors"):
            with safetensors.safe_open(path, "pt") as file:
                for name in left & set(file.keys()):
                    is_off = ~torch.isclose(file.get_tensor(name).float(), expected(name), rtol=2**-7, atol=1e-5)
                    require(is_off.float().mean().item() <= share_off, name)
                    left.remove(name)
        require(not left, f"{len(left)} tensors are missing")

    return check
