"""Each family's slots are exactly what `save_pretrained` writes, for random configs.

`--as hf` refuses a tensor that is missing, extra or misshapen, and warns of one that it leaves out. So
if it takes a save without a word, the slots are that save's tensors.
"""

import dataclasses
import json
import random
import re

import pytest
import safetensors.torch
import torch
import transformers
from support import REPOSITORY, run, run_json

FILES = sorted((REPOSITORY / "crates/ckpt/src/arch/families").glob("*.json5"))
# The others are not in transformers, or are only the text model of another.
FAMILIES = [file.stem for file in FILES if "class_prefix" in file.read_text() and file.stem != "RefinedWeb"]
SEEDS = 2

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def random_settings(model_type, rng):
    """Every size differs from the others where it can, so that none can stand in for another."""
    heads, flag = rng.choice([4, 8]), lambda: rng.random() < 0.5
    width, inner = heads * rng.choice([6, 10]), rng.choice([22, 26])
    settings = {
        "vocab_size": rng.choice([37, 41]),
        "hidden_size": width,
        "num_hidden_layers": rng.choice([2, 3]),
        "num_attention_heads": heads,
        "tie_word_embeddings": flag(),
        "num_labels": rng.choice([3, 5]),
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    choices = {
        "intermediate_size": inner,
        "n_inner": rng.choice([None, inner]),
        "d_ff": inner,
        "ffn_hidden_size": rng.choice([None, inner]),
        "num_key_value_heads": rng.choice([1, 2, heads]),
        "num_kv_heads": 2,
        "max_position_embeddings": 19,
        "n_positions": 19,
        "rotary_dim": 4,
        "d_kv": 7,
        "num_decoder_layers": 1,
        "relative_attention_num_buckets": 14,
        "feed_forward_proj": rng.choice(["relu", "gated-gelu"]),
        "type_vocab_size": 9,
        "num_local_experts": 3,
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 11,
        "shared_expert_intermediate_size": 13,
        "decoder_sparse_step": rng.choice([1, 2]),
        "mlp_only_layers": rng.choice([[], [0]]),
        "n_routed_experts": 3,
        "n_shared_experts": 2,
        "first_k_dense_replace": rng.choice([0, 1]),
        "q_lora_rank": rng.choice([None, 15]),
        "kv_lora_rank": 17,
        "qk_nope_head_dim": 5,
        "qk_rope_head_dim": 4,
        "v_head_dim": 7,
        "vocab_size_per_layer_input": 43,
        "hidden_size_per_layer_input": rng.choice([0, 9]),
        "full_attn_idxs": rng.choice([None, [1]]),
        "block_multiple_of": 4,
        "block_ffn_dim_multiplier": 1.3,
        "linear_conv_kernel_dim": 3,
        "linear_key_head_dim": 5,
        "linear_value_head_dim": 7,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
    }
    flags = ["attention_bias", "mlp_bias", "qkv_bias", "bias", "multi_query", "add_cross_attention"]
    flags += ["use_bias", "use_qk_norm", "qk_layernorm", "attention_k_eq_v", "enable_moe_block"]
    flags += ["conv_bias", "block_auto_adjust_ff_dim"]
    choices |= {name: flag() for name in flags}
    choices["is_decoder"] = choices["add_cross_attention"] and model_type == "bert"
    choices["new_decoder_architecture"] = flag()
    choices["parallel_attn"] = choices["new_decoder_architecture"] or flag()
    defaults = vars(transformers.AutoConfig.for_model(model_type))
    settings |= {name: value for name, value in choices.items() if name in defaults}
    if "num_kv_shared_layers" in defaults:
        settings |= dict(num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2)
        settings |= dict(num_kv_shared_layers=rng.choice([0, 2]), use_double_wide_mlp=flag())
        settings |= dict(global_head_dim=14, num_global_key_value_heads=1, top_k_experts=2)
    if "linear_num_key_heads" in defaults:
        settings["full_attention_interval"] = 2
    if "head_dim" in defaults and flag() and model_type != "deepseek_v3":
        settings["head_dim"] = 12
    return settings


def classes_of(model_type):
    """All of transformers' classes for it, so that a family cannot leave one out."""
    config_class = type(transformers.AutoConfig.for_model(model_type))
    module = __import__(config_class.__module__.replace("configuration_", "modeling_"), fromlist=["*"])
    found = (getattr(module, name) for name in module.__all__ if not name.endswith("PreTrainedModel"))
    return [cls for cls in found if getattr(cls, "config_class", None) is config_class]


def names_in(folder):
    return {
        name: list(tensor.shape) for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items()
    }


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_slots_are_what_save_pretrained_writes(tmp_path, model_type):
    for cls in classes_of(model_type):
        for seed in range(SEEDS):
            settings = random_settings(model_type, random.Random(f"{cls.__name__}{seed}"))
            folder = tmp_path / f"{cls.__name__}-{seed}"
            cls(transformers.AutoConfig.for_model(model_type, **settings)).save_pretrained(folder)
            saved = names_in(folder)

            done = run_json("convert", folder, tmp_path / "out", "--as", "hf", "--dry-run")
            written = {row["name"]: row["shape"] for file in done["files"] for row in file["tensors"]}
            assert (written, done["notes"]) == (saved, []), (cls, settings)

            one = random.Random(seed).choice(sorted(name for name in saved if re.search(r"\.\d+\.", name)))
            assert one in run("convert", folder, tmp_path / "out", "--as", "hf", "--exclude", one, code=2).stderr


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_setting_that_is_left_out_has_transformers_default(tmp_path, model_type):
    """The sections of a vision-language model's config state only what is not the default."""
    config = transformers.AutoConfig.for_model(model_type)
    cls = classes_of(model_type)[0]
    with torch.device("meta"):
        shapes = {name: list(tensor.shape) for name, tensor in cls(config).state_dict().items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * torch.Size(shape).numel()
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(tmp_path / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "architectures": [cls.__name__]}))
    assert run_json("convert", tmp_path, tmp_path / "out", "--dry-run")["notes"] == []
    assert "contradict" in run("convert", tmp_path, tmp_path / "out", "--dry-run", "--exclude", "*.1.*").stderr


# Settings that a family's file need not name, because they do not change what a trained model computes,
# or because the code for llama.cpp reads them in every family.
INERT = r""".*dropout.*|.*pdrop|.*_token_id|initializer_range|use_cache|output_.*|router_aux_loss_coef
|router_jitter_noise|summary_.*|reorder_and_upcast_attn|pretraining_tp|num_mtp_layers
|tie_word_embeddings|rope_parameters"""
# These count only under another setting, which is refused.
INERT_IN = {
    "qwen2": "sliding_window max_window_layers layer_types",
    "qwen2_moe": "sliding_window max_window_layers layer_types",
    "qwen3": "sliding_window max_window_layers layer_types",
    "qwen3_moe": "sliding_window",
    "smollm3": "sliding_window",
    "gpt_neox": "is_decoder",
}


def description(model_type):
    """The family's file and its ancestors', less the comments."""
    text = re.sub(r"^\s*//.*", "", (FILES[0].parent / f"{model_type}.json5").read_text(), flags=re.M)
    ancestor = re.search(r'like: "(\w+)"', text)
    return text + (description(ancestor[1]) if ancestor else "")


@pytest.mark.parametrize("model_type", [name for name in FAMILIES if "block_count" in description(name)])
def test_no_setting_is_overlooked_on_the_way_to_llama_cpp(model_type):
    """A family lists what llama.cpp cannot do, so a setting that it does not name would be dropped in silence."""
    text = description(model_type) + (REPOSITORY / "crates/ckpt/src/arch/sizes.rs").read_text()
    named = {*re.findall(r"\w+", text), *INERT_IN.get(model_type, "").split()}
    if "window_period" in named:
        named.add("layer_types")
    own = {field.name for field in dataclasses.fields(transformers.AutoConfig.for_model(model_type))}
    own -= {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    assert [name for name in own - named if not re.fullmatch(INERT, name, re.X)] == []
