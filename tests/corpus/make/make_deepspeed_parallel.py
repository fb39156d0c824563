"""Make the deepspeed/pipeline-* and deepspeed/moe-* cases.

`pip install torch deepspeed ninja`, then `python make_deepspeed_parallel.py [CASE ...]`.
DeepSpeed's exporter handles neither kind, so the answers are what the running engines report.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import make_deepspeed as base
import make_distributed_common as common
import deepspeed
import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.utils import groups
from torch import nn
from torch.nn import functional

VOCAB, HIDDEN, EXPERTS = 13, 6, 4


@dataclass(frozen=True)
class Case:
    name: str
    about: str
    stage: int
    world: int
    pipeline_stages: int = 0
    expert_parallel: int = 0
    bf16: bool = True


class Mixture(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, HIDDEN)
        mixture = partial(MoE, HIDDEN, num_experts=EXPERTS, ep_size=case.expert_parallel, min_capacity=16)
        self.layers = nn.ModuleList(mixture(nn.Linear(HIDDEN, HIDDEN)) for _ in range(2))
        self.head = nn.Linear(HIDDEN, VOCAB)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = hidden + layer(hidden)[0]
        return loss(self.head(hidden), tokens)


def loss(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.float().flatten(0, 1), tokens.flatten().roll(1))


def pipeline(case: Case) -> PipelineModule:
    embedding = partial(TiedLayerSpec, "embed", nn.Embedding, VOCAB, HIDDEN)
    layers = [
        embedding(),
        LayerSpec(nn.Linear, HIDDEN, 7),
        torch.tanh,
        LayerSpec(nn.Linear, 7, HIDDEN),
        LayerSpec(base.Norm, HIDDEN, True),
        embedding(forward_fn=lambda layer, hidden: hidden @ layer.weight.float().T),
    ]
    return PipelineModule(layers, num_stages=case.pipeline_stages, loss_fn=loss, partition_method="uniform")


def global_name(name: str, case: Case) -> str:
    """Each rank numbers its own experts from 0."""
    before, marker, rest = name.partition(".deepspeed_experts.")
    if not marker:
        return name
    local, _, after = rest.partition(".")
    first = groups._get_expert_parallel_rank(f"ep_size_{case.expert_parallel}") * (EXPERTS // case.expert_parallel)
    return f"{before}{marker}{first + int(local)}.{after}"


def train(case: Case, rank: int) -> None:
    deepspeed.init_distributed("gloo")
    torch.manual_seed(0)
    model = pipeline(case) if case.pipeline_stages else Mixture(case)
    for name, parameter in model.named_parameters():
        if "deepspeed_experts" in name:
            parameter.data.normal_(generator=torch.Generator().manual_seed(len(name) + rank + parameter.ndim))
    parameters: Any = [{"params": list(model.parameters()), "name": "all"}]
    if case.expert_parallel:
        parameters = split_params_into_different_moe_groups_for_optimizer(parameters)
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": case.bf16},
        "zero_optimization": {"stage": case.stage, "reduce_bucket_size": 4096},
    }
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(parameters, lr=0.01), config=config)[0]
    torch.manual_seed(engine.grid.get_data_parallel_rank() if case.pipeline_stages else rank)
    for _ in range(3):
        tokens = torch.randint(VOCAB, (2, 8))
        if case.pipeline_stages:
            engine.train_batch(iter([(tokens, tokens)]))
        else:
            engine.backward(engine(tokens))
            engine.step()
    engine.save_checkpoint(".")

    live = base.gather_live(engine) if case.stage else {"weights": {}, "optimizer": {}}
    widen = lambda t: t.float() if case.stage and t.is_floating_point() else t  # noqa: E731
    rest = common.describe({name: widen(tensor) for name, tensor in engine.module.state_dict().items()})
    live["weights"] = rest | live["weights"]
    torch.save({k: {global_name(n, case): t for n, t in v.items()} for k, v in live.items()}, f"live{rank}.pt")


def build(case: Case) -> None:
    common.run_ranks(case.world, partial(train, case))
    merged: dict[str, dict[str, Any]] = {"weights": {}, "optimizer": {}}
    for path in sorted(Path().glob("live*.pt")):
        for section, tensors in common.load(path).items():
            for name, tensor in tensors.items():
                assert merged[section].setdefault(name, tensor) == tensor, f"the ranks disagree on {name}"
        path.unlink()
    base.remove_scripts(Path())
    if case.pipeline_stages:  # The tied layer's file has its number, and only ZeRO's files have its other name.
        take = merged["weights"].get if case.stage else merged["weights"].pop
        merged["weights"]["0.weight"] = take("tied_modules.embed.weight")
    producer = f"deepspeed {base.VERSION}, {common.TORCH}, CPU over gloo"
    common.write_expected(case.about, producer, ".", model=merged["weights"], optimizer=merged["optimizer"])


# fmt: off
CASES = [
    Case("pipeline-stage0-pp2", "A file for each layer, and none for a function.",
         stage=0, world=2, pipeline_stages=2, bf16=False),
    Case("pipeline-stage1-pp2-dp2", "Each pipeline stage is an mp_rank with ZeRO partitions of its own.",
         stage=1, world=4, pipeline_stages=2),
    Case("moe-stage0-ep2", "A file for each expert, and an expp_rank optimizer file for each rank.",
         stage=0, world=2, expert_parallel=2, bf16=False),
    Case("moe-stage2-ep2-dp4", "The experts' groups are partitioned over every other rank, under local numbers.",
         stage=2, world=4, expert_parallel=2),
]
# fmt: on

if __name__ == "__main__":
    base.prepare_cpu()
    common.build_all(common.CORPUS / "deepspeed", CASES, build)
