"""Sparse files that are shaped like published checkpoints, for listing."""

from pathlib import Path

import gguf
import torch
from gguf import GGMLQuantizationType as Type

from .ggml import Layout, add_hole, write_header

MIXTRAL_LAYERS, MIXTRAL_VOCABULARY = 56, 32000


def mixtral_layout() -> Layout:
    """Mixtral-8x22B as Q3_K_L: 563 tensors, 72.6 GB."""
    width, hidden, keys, experts = 6144, 16384, 1024, 8
    block: Layout = {
        "attn_norm": (Type.F32, (width,)),
        "attn_q": (Type.Q3_K, (width, width)),
        "attn_k": (Type.Q8_0, (keys, width)),
        "attn_v": (Type.Q8_0, (keys, width)),
        "attn_output": (Type.Q3_K, (width, width)),
        "ffn_norm": (Type.F32, (width,)),
        "ffn_gate_inp": (Type.F16, (experts, width)),
        "ffn_gate_exps": (Type.Q3_K, (experts, hidden, width)),
        "ffn_up_exps": (Type.Q3_K, (experts, hidden, width)),
        "ffn_down_exps": (Type.Q5_K, (experts, width, hidden)),
    }
    return {
        "token_embd.weight": (Type.Q3_K, (MIXTRAL_VOCABULARY, width)),
        **{f"blk.{layer}.{name}.weight": tensor for layer in range(MIXTRAL_LAYERS) for name, tensor in block.items()},
        "output_norm.weight": (Type.F32, (width,)),
        "output.weight": (Type.Q6_K, (MIXTRAL_VOCABULARY, width)),
    }


def mixtral(path: Path, layout: Layout) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(MIXTRAL_LAYERS)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([piece(number) for number in range(MIXTRAL_VOCABULARY)])
    writer.add_token_scores([-float(number) for number in range(MIXTRAL_VOCABULARY)])
    writer.add_token_types([1] * MIXTRAL_VOCABULARY)
    write_header(writer, layout)
    add_hole(path, layout)


def with_vocabulary(path: Path, tokens: int) -> None:
    """Mixtral's tensors, with the lists that Gemma 4 has: scores, kinds, and two merges for each token."""
    layout = mixtral_layout()
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gemma4")
    writer.add_token_list([piece(number) for number in range(tokens)])
    writer.add_token_scores([-float(number) for number in range(tokens)])
    writer.add_token_types([1] * tokens)
    writer.add_token_merges([f"{left} {number}" for number in range(tokens) for left in ("piece", "pie")])
    writer.add_eos_token_id(tokens - 1)
    write_header(writer, layout)
    add_hole(path, layout)


def piece(number: int) -> str:
    return f"piece{number}"


def flux_tensors() -> dict[str, torch.Tensor]:
    """The first of two shards of FLUX.1 in int8: its 19 double blocks and 23 single ones, 9.8 GB."""
    width = 3072
    attention = dict.fromkeys(["attn.to_q", "attn.to_k", "attn.to_v"], (width, width))
    single = attention | {"norm.linear": (3 * width, width), "proj_mlp": (4 * width, width)}
    single |= {"proj_out": (width, 5 * width)}
    double = attention | {f"attn.add_{name}_proj": (width, width) for name in "qkv"}
    double |= {"attn.to_out.0": (width, width), "attn.to_add_out": (width, width)}
    for stream in ("", "_context"):
        double |= {f"ff{stream}.net.0.proj": (4 * width, width), f"ff{stream}.net.2": (width, 4 * width)}
        double |= {f"norm1{stream}.linear": (6 * width, width)}
    stacks = [
        ("transformer_blocks", 19, double, ["q", "k", "added_q", "added_k"]),
        ("single_transformer_blocks", 23, single, ["q", "k"]),
    ]
    tensors = {}
    with torch.device("meta"):
        for stack, count, linears, norms in stacks:
            block = {f"attn.norm_{name}.weight": torch.empty(128) for name in norms}
            for name, shape in linears.items():
                block |= {f"{name}.weight": torch.empty(shape, dtype=torch.int8), f"{name}.bias": torch.empty(shape[0])}
                block |= {f"{name}.in_scale": torch.empty(1), f"{name}.weight_scale": torch.empty(1)}
            for number in range(count):
                for name, tensor in block.items():
                    tensors[f"{stack}.{number}.{name}"] = tensor
    return tensors
