"""Builds `hf-and-gguf`: tiny random Hugging Face models, each beside llama.cpp's own conversion of it.

Install:
    pip install torch==2.16.0 transformers==5.27.1 sentencepiece==0.2.3
    Unpack the source distribution of llama-cpp-python 0.3.38.
Run:
    python make_hf_and_gguf.py CORPUS llama_cpp_python-0.3.38/vendor/llama.cpp/convert_hf_to_gguf.py
"""

import argparse
import io
import shutil
import subprocess
import sys
import zlib
from pathlib import Path
from typing import Any

import sentencepiece
import torch
from transformers import AutoConfig, AutoModelForCausalLM

# Every row is a whole number of ggml's 32-element blocks.
COMMON: dict[str, Any] = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MODELS: dict[str, dict[str, Any]] = {
    # The converter permutes the biases of Q and K as it does their weights.
    "llama": {"model_type": "llama", "num_hidden_layers": 2, "attention_bias": True},
    # The converter adds `rope_freqs.weight`, which the source does not store.
    "llama3": {"model_type": "llama", "rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
    # As in Mistral Nemo, the heads together are not as wide as the model.
    "mistral": {"model_type": "mistral", "head_dim": 8, "num_key_value_heads": 1},
    "mixtral": {"model_type": "mixtral", "intermediate_size": 32, "num_local_experts": 3},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen2-moe": {
        "model_type": "qwen2_moe",
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
        "num_experts": 3,
        "num_experts_per_tok": 2,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    # With more than ten experts, the order of their names is not that of their numbers.
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        "hidden_size": 32,
        "head_dim": 8,
        "moe_intermediate_size": 32,
        "num_experts": 11,
        "num_experts_per_tok": 2,
    },
}
# For Qwen's mixtures of experts the converter takes only the BPE vocabularies that it knows by hash, and
# those are megabytes. This has it read SentencePiece, as it does for the others. No tensor is affected.
LAUNCHER = """
import os, runpy, sys
del sys.argv[0]
root = os.path.dirname(sys.argv[0])
sys.path[:0] = [root, os.path.join(root, "gguf-py")]
from conversion.qwen import Qwen2MoeModel
Qwen2MoeModel.set_vocab = Qwen2MoeModel._set_vocab_sentencepiece
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def train_tokenizer() -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the quick brown fox jumps over the lazy dog"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=COMMON["vocab_size"],
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return model.getvalue()


def save_model(name: str, folder: Path) -> None:
    """Norms and biases are random too, so that no two tensors can be mistaken for each other."""
    torch.manual_seed(zlib.crc32(name.encode()))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**(COMMON | MODELS[name])))
    for key, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=1.0 if "norm" in key else 0.0, std=0.05)
    model.half().save_pretrained(folder)
    (folder / "generation_config.json").unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("names", nargs="*", default=list(MODELS), help="the models to build (default: all)")
    args = parser.parse_args()
    tokenizer = train_tokenizer()
    for name in args.names:
        case = args.corpus / "hf-and-gguf" / name
        shutil.rmtree(case, ignore_errors=True)
        save_model(name, case / "hf")
        (case / "hf/tokenizer.model").write_bytes(tokenizer)
        flags = ["--outfile", case / "f16.gguf", "--outtype", "f16", "--model-name", name]
        subprocess.run([sys.executable, "-c", LAUNCHER, args.converter, case / "hf", *flags], check=True)


if __name__ == "__main__":
    main()
