"""Make the dcp/ cases that need no transformers, so that old releases of torch can make them too.

Install: `pip install torch safetensors numpy`, or for a case named torch-2-4-*,
         `micromamba create -p env -c conda-forge pytorch-cpu=2.4 numpy`.
Run `python make_fsdp.py [CASE ...]` in each; it makes the cases that suit the version found.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import make_distributed_common as common
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed._tensor import Replicate, Shard, distribute_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

RELEASE = "torch-" + "-".join(torch.__version__.split(".")[:2])
MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Case:
    name: str
    about: str
    mesh: dict[str, int]
    saver: str  # "per-rank", "dcp", "dcp-safetensors", "dcp-uncoordinated" or "hugging-face"
    fsdp1: bool = False
    inner: int = 12


class Net(nn.Module):
    def __init__(self, inner: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(7, 6)
        self.up, self.down = nn.Linear(6, inner), nn.Linear(inner, 6)
        self.head = nn.Linear(6, 1)
        self.register_buffer("counts", torch.arange(3))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.down(self.up(self.embed(tokens)).tanh())).square().mean()


def shard(case: Case, model: nn.Module) -> nn.Module:
    if case.fsdp1:
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    mesh = init_device_mesh("cpu", tuple(case.mesh.values()), mesh_dim_names=tuple(case.mesh))
    if RELEASE == "torch-2-4":  # Its fully_shard needs CUDA, so the parameters are distributed by hand.
        for layer in model.children():
            for name, parameter in list(layer.named_parameters()):
                placements = [Replicate() if axis == "ddp" else Shard(0) for axis in case.mesh]
                setattr(layer, name, nn.Parameter(distribute_tensor(parameter.detach(), mesh, placements)))
        model.forward = lambda _: sum(parameter.square().sum().to_local() for parameter in model.parameters())
        return model
    if "tp" in case.mesh:
        parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["fsdp"] if "tp" in case.mesh else mesh)


def save(case: Case, rank: int, weights: Any, optimizer: Any) -> None:
    if case.saver == "per-rank":
        suffix = f"world_size_{prod(case.mesh.values())}_rank_{rank}.pt"
        torch.save(weights, f"model_{suffix}")
        torch.save(optimizer, f"optim_{suffix}")
    elif case.saver == "hugging-face":
        dcp.save(weights, storage_writer=dcp.HuggingFaceStorageWriter("save", save_distributed=True))
    elif case.saver == "dcp-safetensors":
        kind = dcp.filesystem.SerializationFormat.SAFETENSORS
        dcp.save({"model": weights, "step": 3}, storage_writer=dcp.FileSystemWriter("save", serialization_format=kind))
    elif case.saver == "dcp-uncoordinated":
        dcp.save({"model": weights, "step": 3}, checkpoint_id="save", use_collectives=False)
    else:
        dcp.save({"app": {"model": weights, "optim": optimizer}, "step": 3}, checkpoint_id="save")


def train(case: Case, rank: int) -> None:
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = Net(case.inner)
    common.randomize(model, seed=1)
    model = shard(case, model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    for step in range(3):
        model(torch.randint(7, (4,), generator=torch.Generator().manual_seed(step))).backward()
        optimizer.step()
        optimizer.zero_grad()

    if case.fsdp1:
        weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        states = FullyShardedDataParallel.optim_state_dict(model, optimizer).get("state", {})
        with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
            save(case, rank, model.state_dict(), FullyShardedDataParallel.optim_state_dict(model, optimizer))
    else:
        whole = lambda t: t.full_tensor() if hasattr(t, "full_tensor") else t  # noqa: E731
        weights = {name: whole(tensor) for name, tensor in model.state_dict().items()}
        states = {n: {k: whole(optimizer.state[p][k]) for k in MOMENTS} for n, p in model.named_parameters()}
        by_name = case.saver == "dcp"
        state = get_optimizer_state_dict(model, optimizer) if by_name else optimizer.state_dict()
        save(case, rank, model.state_dict(), state)
    if rank == 0:
        moments = {f"{name}.{key}": state[key] for name, state in states.items() for key in MOMENTS}
        torch.save((common.describe(weights), common.describe(moments)), "live.pt")


def build(case: Case) -> None:
    common.run_ranks(prod(case.mesh.values()), partial(train, case))
    weights, moments = common.load("live.pt")
    Path("live.pt").unlink()
    common.write_expected(
        case.about,
        f"{common.TORCH}, CPU over gloo",
        "." if case.saver == "per-rank" else "save",
        model=weights,
        optimizer=moments if case.saver in ("per-rank", "dcp") else None,
        values={"save": {"step": 3}} if case.saver.startswith("dcp") else None,
    )


# fmt: off
CASES = [
    Case("safetensors-shards", "Each .distcp ends in a safetensors file, which the stored offsets do not describe.",
         {"fsdp": 3}, "dcp-safetensors"),
    Case("hugging-face-writer", "HuggingFaceStorageWriter, unconsolidated: only the files' metadata places a piece.",
         {"fsdp": 3}, "hugging-face"),
    Case("uncoordinated", "With use_collectives=False each rank writes a metadata file of its own.",
         {"fsdp": 2}, "dcp-uncoordinated"),
    Case("per-rank-dtensor-fsdp-tp-2x2", "_StridedShard, with parts of unequal size, and meshes that span two ranks.",
         {"fsdp": 2, "tp": 2}, "per-rank", inner=10),
    Case("per-rank-fsdp1", "FSDP1's ShardedTensors; one rank has no part of the head.",
         {"fsdp": 2}, "per-rank", fsdp1=True),
    Case("torch-2-10-per-rank-dtensor", "Placements are C++ classes, and the mesh has one flat layout.",
         {"fsdp": 2, "tp": 2}, "per-rank"),
    Case("torch-2-7-per-rank-dtensor", "The mesh is a tensor, and _StridedShard a dataclass.",
         {"fsdp": 2, "tp": 2}, "per-rank"),
    Case("torch-2-7-per-rank-fsdp1", "ShardedTensors from an older release.", {"fsdp": 3}, "per-rank", fsdp1=True),
    Case("torch-2-4-per-rank-dtensor", "DTensor is in torch.distributed._tensor, and two Shards cut one axis.",
         {"fsdp": 2, "tp": 2}, "per-rank"),
    Case("torch-2-4-per-rank-fsdp1", "ShardedTensors from an older release.", {"fsdp": 3}, "per-rank", fsdp1=True),
    Case("torch-2-4-nested", "Model and optimizer under one more key, as a Stateful puts them.",
         {"ddp": 2, "fsdp": 2}, "dcp"),
]
# fmt: on

if __name__ == "__main__":
    is_old = any(case.name.startswith(RELEASE + "-") for case in CASES)
    mine = [c for c in CASES if (c.name.startswith(RELEASE + "-") if is_old else not c.name.startswith("torch-"))]
    common.build_all(common.CORPUS / "dcp", mine, build)
