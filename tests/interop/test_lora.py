"""`convert --merge-lora` gives the model that PEFT's `merge_and_unload` gives."""

import peft
import pytest
import safetensors.torch
import torch
from support import run
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

LLAMA = {
    "model_type": "llama",
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
TIED = LLAMA | {"tie_word_embeddings": True}
BIASED = LLAMA | {"attention_bias": True}
GPT2 = {"model_type": "gpt2", "vocab_size": 48, "n_embd": 32, "n_layer": 1, "n_head": 4, "n_positions": 16}
GPT2 |= {"bos_token_id": 1, "eos_token_id": 2}
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
EVERY = {"target_modules": "all-linear"}
PATTERNS = {
    "rank_pattern": {"v_proj": 2, "layers.1.mlp.up_proj": 7, r"^model\.layers\.0\.mlp\.(gate|down)_proj": 3},
    "alpha_pattern": {"layers.0.self_attn.q_proj": 3, "q_proj": 20, "v_proj": 1.5, "proj": 100},
}
CASES = {
    "plain": (LLAMA, EVERY),
    "rslora": (LLAMA, EVERY | {"use_rslora": True}),
    "patterns": (LLAMA, EVERY | PATTERNS),
    "rslora with patterns": (LLAMA, EVERY | PATTERNS | {"use_rslora": True}),
    "one layer": (LLAMA, ATTENTION | {"layers_to_transform": [1]}),
    "fan_in_fan_out": (GPT2, {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}),
    "fan_in_fan_out left unset": (GPT2, {"target_modules": ["c_proj"]}),
    "fan_in_fan_out set by mistake": (LLAMA, ATTENTION | {"fan_in_fan_out": True}),
    "embedding": (LLAMA, {"target_modules": ["embed_tokens", "q_proj"]}),
    "square embedding": (LLAMA | {"vocab_size": 32}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "modules_to_save": (LLAMA, ATTENTION | {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
    "trained biases": (BIASED, ATTENTION | {"bias": "all"}),
    "trained biases of the targets": (BIASED, ATTENTION | {"bias": "lora_only"}),
    "lora_bias": (BIASED, ATTENTION | {"lora_bias": True}),
    "tied head, untouched": (TIED, EVERY),
    "tied head, saved": (TIED, ATTENTION | {"modules_to_save": ["lm_head"]}),
    "tied head, saved and kept tied": (
        TIED,
        ATTENTION | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
}
# PEFT adds these updates to the one tensor that is both, so the adapted model is the only reference.
SHARED = {
    "head": (TIED, {"target_modules": ["lm_head"]}),
    "embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "both": (TIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "both, kept tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "GPT-2's embedding": (GPT2, {"target_modules": ["wte", "c_attn"], "fan_in_fan_out": True}),
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_base(folder, config, dtype=torch.float32, auto=AutoModelForCausalLM):
    torch.manual_seed(0)
    auto.from_config(AutoConfig.for_model(**config)).to(dtype).save_pretrained(folder / "base")
    return auto.from_pretrained(folder / "base", dtype=dtype)


def adapt(model, folder, config):
    """Noise stands in for training. An untrained adapter adds zero, and would merge in any way."""
    model = peft.get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def lora(**settings):
    return peft.LoraConfig(r=4, lora_alpha=6, **settings)


def merged(folder, *flags, auto=AutoModelForCausalLM):
    run("convert", folder / "base", folder / "out", "--merge-lora", folder / "adapter", *flags)
    model, report = auto.from_pretrained(folder / "out", dtype="auto", output_loading_info=True)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.arange(1, 31).reshape(2, 15)).logits


def assert_alike(found, wanted):
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(logits(found), logits(wanted))


@pytest.mark.parametrize("case", CASES)
def test_a_merge_equals_pefts(tmp_path, case):
    config, settings = CASES[case]
    base = save_base(tmp_path, config)
    before = logits(base)
    adapted = adapt(base, tmp_path / "adapter", lora(**settings))
    found = merged(tmp_path)
    assert not torch.allclose(logits(found), before, atol=1e-3)
    torch.testing.assert_close(logits(found), logits(adapted))
    assert_alike(found, adapted.merge_and_unload())


@pytest.mark.parametrize("case", SHARED)
def test_a_lora_on_a_tied_weight_gives_the_adapted_models_logits(tmp_path, case):
    config, settings = SHARED[case]
    adapted = adapt(save_base(tmp_path, config), tmp_path / "adapter", lora(**settings))
    found = merged(tmp_path)
    torch.testing.assert_close(logits(found), logits(adapted))
    assert found.config.tie_word_embeddings == settings.get("ensure_weight_tying", False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_rounded_once(tmp_path, dtype):
    """PEFT may round the update and then the sum, so it is matched more closely when it works in F32."""
    adapted = adapt(save_base(tmp_path, LLAMA, dtype), tmp_path / "adapter", lora(**EVERY))
    found, step = merged(tmp_path).state_dict(), torch.finfo(dtype).eps
    torch.testing.assert_close(found, adapted.merge_and_unload().state_dict(), rtol=step, atol=0.05 * step)
    wide = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    wide = peft.PeftModel.from_pretrained(wide, tmp_path / "adapter").merge_and_unload()
    assert_alike(merged(tmp_path, "--dtype", "f32", "--force"), wide)
    for name, tensor in wide.to(dtype).state_dict().items():
        assert (found[name] != tensor).float().mean() < 0.005, name


def test_a_classifier_takes_its_head_from_the_adapter(tmp_path):
    auto = AutoModelForSequenceClassification
    adapted = adapt(save_base(tmp_path, LLAMA, auto=auto), tmp_path / "adapter", lora(task_type="SEQ_CLS", **ATTENTION))
    assert_alike(merged(tmp_path, auto=auto), adapted.merge_and_unload())


def test_two_adapters_merge_in_turn(tmp_path):
    once = adapt(save_base(tmp_path, LLAMA), tmp_path / "adapter", lora(**EVERY)).merge_and_unload()
    twice = adapt(once, tmp_path / "second", lora(use_rslora=True, **ATTENTION)).merge_and_unload()
    assert_alike(merged(tmp_path, "--merge-lora", tmp_path / "second"), twice)


def test_an_adapter_saved_as_a_pickle(tmp_path):
    adapted = adapt(save_base(tmp_path, LLAMA), tmp_path / "unused", lora(**EVERY))
    adapted.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    assert_alike(merged(tmp_path), adapted.merge_and_unload())


def test_a_convolution(tmp_path):
    torch.manual_seed(0)
    base = torch.nn.ModuleDict({"wide": torch.nn.Conv2d(3, 8, 3), "point": torch.nn.Conv2d(8, 8, 1)})
    safetensors.torch.save_file(base.state_dict(), tmp_path / "base.safetensors")
    adapted = adapt(base, tmp_path / "adapter", lora(target_modules=["wide", "point"]))
    run("convert", tmp_path / "base.safetensors", tmp_path / "out.safetensors", "--merge-lora", tmp_path / "adapter")
    found = safetensors.torch.load_file(tmp_path / "out.safetensors")
    torch.testing.assert_close(found, dict(adapted.merge_and_unload().state_dict()), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("pissa", lora(init_lora_weights="pissa", **ATTENTION)),
        ("LOHA", peft.LoHaConfig(**ATTENTION)),
        ("IA3", peft.IA3Config(feedforward_modules=[], **ATTENTION)),
    ],
)
def test_other_kinds_are_refused_by_name(tmp_path, name, config):
    adapt(save_base(tmp_path, LLAMA), tmp_path / "adapter", config)
    assert (
        name in run("convert", tmp_path / "base", tmp_path / "out", "--merge-lora", tmp_path / "adapter", code=2).stderr
    )
    assert not (tmp_path / "out").exists()
