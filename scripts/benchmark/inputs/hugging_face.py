"""A model's folder, as transformers saves it."""

import itertools
import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, normalizers

from . import files
from .model import Model, Shapes, Size

LAYERS, HEAD_DIM, HEADS_IN_A_GROUP = 10, 128, 4
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]


def llama(size: Size, seed: int = 0) -> Model:
    """562 million parameters of BF16. Each seed gives other weights."""
    width, hidden, vocabulary = size.side(2048, step=512), size.side(5632), size.side(27000, step=1000)
    keys = width // HEADS_IN_A_GROUP
    block: Shapes = {"self_attn.q_proj": (width, width), "self_attn.o_proj": (width, width)}
    block |= {"self_attn.k_proj": (keys, width), "self_attn.v_proj": (keys, width)}
    block |= {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width), "mlp.down_proj": (width, hidden)}
    block |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes: Shapes = {"model.embed_tokens.weight": (vocabulary, width)}
    shapes |= {f"model.layers.{layer}.{name}.weight": shape for layer in range(LAYERS) for name, shape in block.items()}
    shapes |= {"model.norm.weight": (width,), "lm_head.weight": (vocabulary, width)}
    return Model(shapes, size, torch.bfloat16, seed)


def folder(path: Path, model: Model) -> None:
    path.mkdir()
    files.safetensors(path / "model.safetensors", model)
    vocabulary, width = model.shapes["lm_head.weight"]
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": model.shapes["model.layers.0.mlp.up_proj.weight"][0],
        "num_hidden_layers": LAYERS,
        "num_attention_heads": width // HEAD_DIM,
        "num_key_value_heads": width // HEAD_DIM // HEADS_IN_A_GROUP,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    (path / "config.json").write_text(json.dumps(config))
    _tokenizer(path, vocabulary)


def _tokenizer(path: Path, size: int) -> None:
    """Of Llama 2's kind: bytes, letters, and longer and longer words."""
    letters = "▁abcdefghijklmnopqrstuvwxyz"
    words = ("".join(word) for length in itertools.count(1) for word in itertools.product(letters, repeat=length))
    fixed = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256))]
    learned = list(itertools.islice(words, size - len(fixed)))
    ids = {token: at for at, token in enumerate(fixed + learned)}
    merges = [(word[:-1], word[-1]) for word in learned if len(word) > 1]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(path / "tokenizer.json"))
    names = dict(zip(("unk_token", "bos_token", "eos_token"), SPECIAL_TOKENS, strict=True))
    (path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer", **names}))
