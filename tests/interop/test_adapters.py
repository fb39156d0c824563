"""A merge computes what the base does with the adapter loaded, in any family and with any of PEFT's settings."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import tiny
import tokenizers
import torch
import transformers as hf
from support import assert_same, run

QV = {"target_modules": ["q_proj", "v_proj"]}
EVERY = {"target_modules": "all-linear"}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
BOTH_ENDS = {"modules_to_save": ["embed_tokens", "lm_head"]}
DORA = {"use_dora": True}

CASES = {
    "a head under its name in memory": ("neox", EVERY | {"modules_to_save": ["lm_head"]}),
    "a tied head under its name in memory": ("tied neox", {"target_modules": ["lm_head", "dense"]}),
    "a router saved whole": ("mixtral", QV | {"modules_to_save": ["gate"]}),
    "experts saved whole": ("mixtral", QV | {"modules_to_save": ["experts"]}),
    "fused experts": ("mixtral", EXPERTS),
    "square experts": ("square mixtral", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    "experts by their old names": ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj", "gate"]}),
    "experts with ranks of their own": ("olmoe", EXPERTS | {"rank_pattern": {"down_proj": 2}, "use_rslora": True}),
    "experts that are fused on disk": ("granitemoe", EXPERTS),
    "transposed experts": ("gpt_oss", EXPERTS),
    "experts of a vision-language model": ("qwen3_vl_moe", EXPERTS),
    "llava": ("llava", EVERY),
    "llava of other parts": ("llava of others", EXPERTS),
    "gemma3": ("gemma3", {"target_modules": r"^(?!.*vision).*\.(q_proj|lm_head)|lm_head"}),
    "qwen2_5_vl": ("qwen2_5_vl", EVERY | BOTH_ENDS),
    "a tied vision-language model": ("qwen3_vl", QV | {"modules_to_save": ["embed_tokens"]}),
    "vit": ("vit", QV | {"modules_to_save": ["classifier"]}),
    "linear and Conv1D": ("bert to gpt2", {"target_modules": ["query", "value", "c_attn", "c_proj"]}),
    "Conv1D and linear": ("gpt2", {"target_modules": ["c_proj", "lm_head"]}),
    "a tie by default": ("gemma2", {"target_modules": ["embed_tokens"]}),
    "a tie in an unknown family": ("opt", {"target_modules": ["lm_head", "q_proj"]}),
    "a tied bias": ("bert", {"target_modules": ["word_embeddings", "query"], "bias": "all"}),
    "four names of one embedding": ("bart", QV | {"modules_to_save": ["lm_head"]}),
    "a tie that no config undoes": ("t5", {"target_modules": ["q", "lm_head"]}),
    "a tie that PEFT does not keep": ("gpt2", {"target_modules": ["wte"], "ensure_weight_tying": True}),
    "a square parameter": ("gpt2", {"target_modules": [], "target_parameters": ["attn.c_proj.weight"]}),
    "a dot in a pattern": ("llama", QV | {"alpha_pattern": {"layers...self_attn.q_proj": 20}}),
    "DoRA": ("llama", EVERY | DORA),
    "DoRA on Conv1D": ("gpt2", {"target_modules": ["c_attn", "c_proj"]} | DORA),
    "DoRA on an embedding": ("llama", {"target_modules": ["embed_tokens", "lm_head"]} | DORA),
    "DoRA on a convolution": ("vit", {"target_modules": ["projection"]} | DORA),
    "tokens": ("llama", QV | {"trainable_token_indices": [7, 4]}),
    "tied tokens": ("tied llama", QV | {"trainable_token_indices": [4, 63]}),
    "tokens by layer": ("llama", QV | {"trainable_token_indices": {"embed_tokens": [4], "lm_head": [5, 6]}}),
    "tied tokens apart": ("tied llama", QV | {"trainable_token_indices": {"embed_tokens": [4], "lm_head": [5]}}),
}
GROWN = {
    "whole": ("llama", QV | BOTH_ENDS),
    "frozen": ("llama", QV),
    "tied": ("tied llama", QV),
    "tied, with one trained": ("tied llama", QV | {"modules_to_save": ["embed_tokens"]}),
    "adapted": ("tied llama", {"target_modules": ["embed_tokens"]}),
    "trained rows": ("tied llama", QV | {"trainable_token_indices": [64, 65]}),
    "with biases": ("bert", {"target_modules": ["query"]}),
    "with a bias for the logits": ("bart", QV),
    "in a section": ("llava", QV | BOTH_ENDS),
}
HEADS = {
    "llama": ("llama", hf.AutoModelForSequenceClassification, QV | {"task_type": "SEQ_CLS"}),
    "tied": ("gpt2", hf.AutoModelForTokenClassification, {"target_modules": ["c_attn"], "task_type": "TOKEN_CLS"}),
    "bert": ("pretrained bert", hf.AutoModelForSequenceClassification, {"task_type": "SEQ_CLS"}),
    "a new pooler": (
        "bert",
        hf.AutoModelForSequenceClassification,
        {"task_type": "SEQ_CLS", "modules_to_save": ["pooler"]},
    ),
    "bare": ("bare bert", hf.AutoModelForSequenceClassification, {"task_type": "SEQ_CLS"}),
    "roberta": ("roberta", hf.AutoModelForSequenceClassification, {"task_type": "SEQ_CLS"}),
    "other labels": ("vit", hf.AutoModelForImageClassification, QV | {"modules_to_save": ["classifier"]}),
    "no task": ("bare vit", hf.AutoModelForImageClassification, QV | {"modules_to_save": ["classifier"]}),
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def base(folder, name):
    model = tiny.build(name)
    model.save_pretrained(folder / "base")
    return type(model).from_pretrained(folder / "base")


@torch.no_grad()
def adapt(model, folder, settings, **saving):
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving)
    return model


def merge(folder, *flags, code=0):
    return run("convert", folder / "base", folder / "out", "--merge-lora", folder / "adapter", *flags, code=code).stderr


def assert_computes(folder, wanted):
    torch.testing.assert_close(tiny.output(tiny.load(folder / "out")), tiny.output(wanted), rtol=1e-4, atol=2e-5)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("case", CASES)
def test_a_merge_computes_what_the_adapted_model_does(tmp_path, case):
    name, settings = CASES[case]
    model = base(tmp_path, name)
    before = tiny.output(model)
    adapted = adapt(model, tmp_path / "adapter", settings)
    assert not torch.allclose(tiny.output(adapted), before, atol=1e-3)
    assert "warning" not in merge(tmp_path) or name == "t5"
    assert_computes(tmp_path, adapted)


def test_a_vision_tower_is_merged_too(tmp_path):
    """Text alone does not go through it."""
    adapted = adapt(base(tmp_path, "llava"), tmp_path / "adapter", EVERY)
    merge(tmp_path)
    torch.testing.assert_close(tiny.load(tmp_path / "out").state_dict(), adapted.merge_and_unload().state_dict())


@pytest.mark.parametrize("case", GROWN)
def test_added_tokens(tmp_path, case):
    name, settings = GROWN[case]
    model = base(tmp_path, name)
    model.resize_token_embeddings(66)
    adapted = adapt(model, tmp_path / "adapter", settings, save_embedding_layers=case != "trained rows")
    assert "warning" not in merge(tmp_path)
    assert_computes(tmp_path, adapted)


@pytest.mark.parametrize("case", HEADS)
def test_a_classifier_gets_its_class_and_labels(tmp_path, case):
    name, auto, settings = HEADS[case]
    base(tmp_path, name)
    model = auto.from_pretrained(tmp_path / "base", num_labels=3, ignore_mismatched_sizes=True)
    adapted = adapt(model, tmp_path / "adapter", settings)
    assert "warning" not in merge(tmp_path)
    assert_computes(tmp_path, adapted)

    model.config.id2label = {0: "no", 1: "maybe", 2: "yes"}
    model.config.save_pretrained(tmp_path / "adapter")
    merge(tmp_path, "--force")
    assert hf.AutoConfig.from_pretrained(tmp_path / "out").id2label[2] == "yes"


def test_an_adapter_with_the_names_of_transformers_4(tmp_path):
    """Each expert had factors of its own."""
    base(tmp_path, "mixtral")
    weights = safetensors.torch.load_file(tmp_path / "base/model.safetensors")
    factors = {}
    for name in [name for name in weights if name.endswith(("w1.weight", "gate.weight"))]:
        up, down = torch.randn(len(weights[name]), 2), torch.randn(2, 16)
        factors |= {f"base_model.model.{name[:-7]}.lora_{side}.weight": it for side, it in [("A", down), ("B", up)]}
        weights[name] += 3 * up @ down
    peft.LoraConfig(r=2, lora_alpha=6, target_modules=["w1", "gate"]).save_pretrained(tmp_path / "adapter")
    safetensors.torch.save_file(factors, tmp_path / "adapter/adapter_model.safetensors")
    merge(tmp_path)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "out/model.safetensors"), weights)


def test_a_base_with_a_wrapper_and_the_names_in_memory(tmp_path):
    model = base(tmp_path, "mixtral")
    (tmp_path / "base/model.safetensors").unlink()
    torch.save({f"module.{name}": it for name, it in model.state_dict().items()}, tmp_path / "base/pytorch_model.bin")
    adapted = adapt(model, tmp_path / "adapter", EXPERTS)
    merge(tmp_path, "--as", "hf")
    assert_computes(tmp_path, adapted)


def test_target_modules_that_disagree_with_the_tensors(tmp_path):
    adapt(base(tmp_path, "llama"), tmp_path / "adapter", QV)
    edit_json(tmp_path / "adapter/adapter_config.json", target_modules=["q_proj", "o_proj"])
    said = merge(tmp_path)
    assert "PEFT ignores" in said and "no factors for 2 modules" in said
    loaded = peft.PeftModel.from_pretrained(
        hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter"
    )
    assert_computes(tmp_path, loaded)

    edit_json(tmp_path / "adapter/adapter_config.json", target_modules=["o_proj"])
    assert "match none" in merge(tmp_path, "--force", code=2)


@pytest.mark.parametrize("settings", [EVERY, EVERY | DORA], ids=["LoRA", "DoRA"])
def test_a_scale(tmp_path, settings):
    adapted = adapt(base(tmp_path, "llama"), tmp_path / "adapter", settings)
    merge(tmp_path, "--lora-scale", "-0.5")
    with peft.helpers.rescale_adapter_scale(adapted, -0.5):
        assert_computes(tmp_path, adapted)


def test_a_second_adapter_keeps_what_the_first_did_to_the_embedding(tmp_path):
    settings = {"target_modules": ["embed_tokens", "q_proj"]}
    adapt(base(tmp_path, "llama"), tmp_path / "second", settings)
    both = adapt(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter", settings)
    both.load_adapter(tmp_path / "second", "second")
    both.base_model.set_adapter(["default", "second"])
    merge(tmp_path, "--merge-lora", tmp_path / "second")
    assert_computes(tmp_path, both)


def test_two_adapters_that_each_replace_the_embedding_are_refused(tmp_path):
    adapt(base(tmp_path, "llama"), tmp_path / "adapter", QV | BOTH_ENDS)
    adapt(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "second", QV | BOTH_ENDS)
    assert "an earlier adapter has changed it" in merge(tmp_path, "--merge-lora", tmp_path / "second", code=2)


def test_a_dora_on_a_changed_weight_is_refused(tmp_path):
    adapt(base(tmp_path, "llama"), tmp_path / "adapter", QV | DORA)
    assert "a DoRA does not add" in merge(tmp_path, "--merge-lora", tmp_path / "adapter", code=2)


def test_an_adapter_of_a_language_model_that_is_taken_out(tmp_path):
    adapted = adapt(base(tmp_path, "llava"), tmp_path / "adapter", {"target_modules": r".*language_model.*q_proj"})
    merge(tmp_path, "--root", "language_model")
    assert_computes(tmp_path, adapted)


def test_the_adapters_folder_can_give_the_config(tmp_path):
    model = base(tmp_path, "llama")
    adapted = adapt(model, tmp_path / "adapter", QV)
    model.config.save_pretrained(tmp_path / "adapter")
    merge(tmp_path, "--config", tmp_path / "adapter", "--as", "hf")
    assert_computes(tmp_path, adapted)


def test_a_whole_tensor_that_has_no_place_is_not_added(tmp_path):
    adapt(base(tmp_path, "llama"), tmp_path / "adapter", QV)
    path = tmp_path / "adapter/adapter_model.safetensors"
    stray = {"base_model.model.model.final_norm.weight": torch.ones(16)}
    safetensors.torch.save_file(safetensors.torch.load_file(path) | stray, path)
    assert "has no model.final_norm.weight" in merge(tmp_path, code=2)


def save_tokenizer(folder, eos, template):
    vocabulary = {word: at for at, word in enumerate(["<pad>", "<s>", "</s>", "<|end|>", "hi"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token=eos, bos_token="<s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize("is_inline", [False, True], ids=["in its own file", "in the tokenizer's config"])
def test_the_adapters_tokenizer_end_of_text_and_chat_template_ship(tmp_path, is_inline):
    adapt(base(tmp_path, "llama"), tmp_path / "adapter", QV)
    save_tokenizer(tmp_path / "base", "</s>", "base")
    (tmp_path / "base/special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    save_tokenizer(tmp_path / "adapter", "<|end|>", None if is_inline else "tuned")
    if is_inline:
        edit_json(tmp_path / "adapter/tokenizer_config.json", chat_template="tuned")
    # Trainer saves an unchanged tokenizer with an adapter too.
    shutil.copytree(tmp_path / "adapter", tmp_path / "second")
    save_tokenizer(tmp_path / "second", "</s>", "base")
    assert "<|end|>" in merge(tmp_path, "--merge-lora", tmp_path / "second")

    tokenizer, model = hf.AutoTokenizer.from_pretrained(tmp_path / "out"), tiny.load(tmp_path / "out")
    assert (tokenizer.eos_token, tokenizer.chat_template) == ("<|end|>", "tuned")
    assert (model.config.eos_token_id, model.generation_config.eos_token_id) == (3, [3, 2])


TAKEN_OUT = {
    "plain": ("llama", EVERY | {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"v_proj": 3}}),
    "with copies": ("tied llama", QV | DORA | {"modules_to_save": ["lm_head", "norm"]}),
    "with biases": ("gpt2", {"target_modules": ["c_attn"], "bias": "all"}),
    "an embedding": ("llama", {"target_modules": ["embed_tokens"]}),
    "tokens": ("tied llama", QV | {"trainable_token_indices": [4]}),
    "experts": ("mixtral", EXPERTS),
}


@pytest.mark.parametrize("case", TAKEN_OUT)
def test_an_adapter_is_taken_out_of_a_state_dict(tmp_path, case):
    name, settings = TAKEN_OUT[case]
    adapted = adapt(base(tmp_path, name), tmp_path / "adapter", settings)
    torch.save({f"module.{key}": it for key, it in adapted.state_dict().items()}, tmp_path / "full.pt")
    command = ["convert", tmp_path / "full.pt", tmp_path / "out", "--as", "adapter", "--force"]
    assert "--lora-scale" in run(*command, code=2).stderr

    ways = [["--config", tmp_path / "adapter"]] + [["--lora-scale", 1.5]] * (
        case in ("plain", "with copies", "an embedding")
    )
    for flags in ways:
        run(*command, *flags)
        loaded = peft.PeftModel.from_pretrained(
            hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "out"
        )
        torch.testing.assert_close(tiny.output(loaded), tiny.output(adapted))
        assert_same(
            *(safetensors.torch.load_file(tmp_path / it / "adapter_model.safetensors") for it in ("out", "adapter"))
        )
