"""Megatron's `torch_dist`, with the chunks and items that its ranks would save."""

import argparse
import io
import itertools
import pickle
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from .files import own, torch_save
from .model import Model, Shapes, Size

HEADS, KEY_HEADS = 32, 8
EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
NORM, LAYER = "decoder.final_layernorm.weight", "decoder.layers."
# The place of a chunk among the layers and experts, its place within the weight, and its values.
Chunk = tuple[tuple[int, ...], tuple[int, ...], torch.Tensor]


@dataclass(frozen=True)
class Plan:
    size: Size
    layers: int
    width: int
    feed_forward: int
    vocabulary: int
    tensor_ranks: int
    stages: int
    experts: int = 0
    expert_ranks: int = 1

    @cached_property
    def model(self) -> Model:
        """Under Megatron's names, with layers and experts stacked."""
        width, experts = self.width, (self.experts,) if self.experts else ()
        mlp = "mlp.experts.experts" if experts else "mlp"
        layer: Shapes = {
            "self_attention.linear_qkv.layer_norm_weight": (width,),
            "self_attention.linear_qkv.weight": (width + 2 * width * KEY_HEADS // HEADS, width),
            "self_attention.linear_proj.weight": (width, width),
            "mlp.linear_fc1.layer_norm_weight": (width,),
            f"{mlp}.linear_fc1.weight": (*experts, 2 * self.feed_forward, width),
            f"{mlp}.linear_fc2.weight": (*experts, width, self.feed_forward),
        } | ({"mlp.router.weight": (self.experts, width)} if experts else {})
        shapes: Shapes = {EMBEDDING: (self.vocabulary, width), NORM: (width,), HEAD: (self.vocabulary, width)}
        shapes |= {LAYER + name: (self.layers, *shape) for name, shape in layer.items()}
        return Model(shapes, self.size, torch.bfloat16)

    def as_llama(self) -> dict[str, torch.Tensor]:
        """A dense model's weights, as transformers has them."""
        weight = self.model.weight
        weights = {"model.embed_tokens": weight(EMBEDDING), "model.norm": weight(NORM), "lm_head": weight(HEAD)}
        for at in range(self.layers):
            layer = {name.removeprefix(LAYER): weight(name)[at] for name in self.model.shapes if LAYER in name}
            heads = layer["self_attention.linear_qkv.weight"].unflatten(0, (KEY_HEADS, HEADS // KEY_HEADS + 2, -1))
            parts = zip("qkv", heads.split([HEADS // KEY_HEADS, 1, 1], 1), strict=True)
            named = {f"self_attn.{letter}_proj": part.flatten(0, 2) for letter, part in parts}
            named["mlp.gate_proj"], named["mlp.up_proj"] = layer["mlp.linear_fc1.weight"].chunk(2)
            named["self_attn.o_proj"] = layer["self_attention.linear_proj.weight"]
            named["mlp.down_proj"] = layer["mlp.linear_fc2.weight"]
            named["input_layernorm"] = layer["self_attention.linear_qkv.layer_norm_weight"]
            named["post_attention_layernorm"] = layer["mlp.linear_fc1.layer_norm_weight"]
            weights |= {f"model.layers.{at}.{name}": tensor for name, tensor in named.items()}
        return {f"{name}.weight": tensor for name, tensor in weights.items()}


def dense(size: Size) -> Plan:
    """990 million parameters, with TP 4 and PP 2."""
    return Plan(size, 8, size.side(3072), size.side(8192), size.side(32000), tensor_ranks=4, stages=2)


def mixture(size: Size) -> Plan:
    """606 billion parameters, all of them holes, on 8 stages of 64 expert ranks."""
    experts = 64 * max(1, min(4, round(4 * size.scale)))
    sides = size.side(6784, step=64), size.side(2048), size.side(129280)
    return Plan(Size(size.scale, is_sparse=True), 56, *sides, 4, 8, experts=experts, expert_ranks=64)


def torch_dist(run: Path, plan: Plan) -> None:
    folder = run / "iter_0001000"
    folder.mkdir(parents=True)
    entries: dict[str, dcp.STORAGE_TYPES] = {}
    by_rank: dict[int, list[tuple[dcp.MetadataIndex, torch.Tensor | None]]] = defaultdict(list)
    for name, weight in plan.model.weights().items():
        chunks = []
        for rank, (place, origin, piece) in _chunks(plan, name, weight):
            piece = piece[(None,) * len(place)]
            chunks.append(dcp.ChunkStorageMetadata(torch.Size(place + origin), piece.shape))
            by_rank[rank].append((dcp.MetadataIndex(name, place + origin), piece))
            if name.endswith(("qkv.weight", "proj.weight", "fc1.weight", "fc2.weight")) and not any(origin):
                shard = "_".join(".".join(map(str, numbers)) for numbers in (place, weight.shape[: len(place)]))
                item = f"{name.removesuffix('weight')}_extra_state/shard_{shard}"
                entries[item] = dcp.BytesStorageMetadata()
                by_rank[rank].append((dcp.MetadataIndex(item), None))
        entries[name] = dcp.TensorStorageMetadata(dcp.TensorProperties(weight.dtype), weight.shape, chunks)

    places, empty = {}, io.BytesIO()
    torch.save([None], empty)
    for rank, items in by_rank.items():
        with (folder / f"__{rank}_0.distcp").open("wb") as file:
            for index, values in items:
                start = file.tell()
                if values is None:
                    file.write(empty.getvalue())
                else:
                    torch_save(own(values), file, plan.model)
                places[index] = _StorageInfo(Path(file.name).name, start, file.tell() - start)
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(entries, storage_data=places)))
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist", "sharded_backend_version": 1}')
    torch.save({"args": _arguments(plan), "checkpoint_version": 3.0, "iteration": 1000}, folder / "common.pt")
    (run / "latest_checkpointed_iteration.txt").write_text("1000")


def _chunks(plan: Plan, name: str, weight: torch.Tensor) -> Iterator[tuple[int, Chunk]]:
    """Each with the rank that saves it."""
    is_of_experts = "experts" in name
    stacked = 2 if is_of_experts else int(LAYER in name)
    cuts = 1 if is_of_experts or "norm" in name or "router" in name else plan.tensor_ranks
    axis = int(name.endswith(("proj.weight", "fc2.weight")))
    for place in itertools.product(*map(range, weight.shape[:stacked])):
        stage = place[0] * plan.stages // plan.layers if place else (name != EMBEDDING) * (plan.stages - 1)
        # A rank's gate rows and its up rows are a chunk each.
        for at, piece in enumerate(weight[place].chunk(cuts * (2 if name.endswith("fc1.weight") else 1), axis)):
            origin = tuple(at * size * (own_axis == axis) for own_axis, size in enumerate(piece.shape))
            within = place[1] * plan.expert_ranks // plan.experts if is_of_experts else at % cuts
            yield stage * max(plan.tensor_ranks, plan.expert_ranks) + within, (place, origin, piece)


def _arguments(plan: Plan) -> argparse.Namespace:
    return argparse.Namespace(
        num_layers=plan.layers,
        hidden_size=plan.width,
        ffn_hidden_size=plan.feed_forward,
        num_attention_heads=HEADS,
        group_query_attention=True,
        num_query_groups=KEY_HEADS,
        num_experts=plan.experts or None,
        vocab_size=plan.vocabulary,
        untie_embeddings_and_output_weights=True,
        swiglu=True,
        normalization="RMSNorm",
        position_embedding_type="rope",
        tensor_model_parallel_size=plan.tensor_ranks,
        pipeline_model_parallel_size=plan.stages,
        expert_model_parallel_size=plan.expert_ranks,
    )
