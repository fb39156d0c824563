"""`extract-lora` against torch's exact SVD, and PEFT."""

import copy
import warnings
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers as hf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from support import run, run_json

SIDES = dict(encoder_layers=1, decoder_layers=1, encoder_attention_heads=2, decoder_attention_heads=2)
SIDES |= dict(encoder_ffn_dim=24, decoder_ffn_dim=24, pad_token_id=0, decoder_start_token_id=0)
# A tied head with a bias, an embedding named `w`, norms that are matrices, and a tie that is stated twice
UNUSUAL = {
    "tied phi": lambda: hf.PhiForCausalLM(hf.PhiConfig(**tiny.DECODER, tie_word_embeddings=True)),
    "ctrl": lambda: hf.CTRLLMHeadModel(hf.CTRLConfig(vocab_size=64, n_embd=16, dff=24, n_layer=1, n_head=2)),
    "cohere": lambda: hf.CohereForCausalLM(hf.CohereConfig(**tiny.DECODER, use_qk_norm=True)),
    "marian": lambda: hf.MarianMTModel(hf.MarianConfig(vocab_size=64, d_model=16, **SIDES)),
}


def adapted(base, adapter):
    """PEFT must have nothing to say, and no tensor left over."""
    model = tiny.load(base)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        if model.config.is_encoder_decoder or "lm_head.bias" in model.state_dict():
            # With the setting that it asks for, PEFT takes the encoder's embedding for a head, or drops the bias.
            warnings.filterwarnings("ignore", ".*`ensure_weight_tying` is not set")
        model = peft.PeftModel.from_pretrained(model, adapter)
    saved = load_file(adapter / "adapter_model.safetensors")
    report = peft.set_peft_model_state_dict(model, saved)
    assert not report.unexpected_keys
    return model


@pytest.mark.parametrize("name", ["llama", "tied llama", "gpt2", "opt", "bert", "t5", "llava", "vit", *UNUSUAL])
def test_a_change_of_low_rank_is_recovered_with_all_else_that_changed(name, tmp_path):
    torch.manual_seed(0)
    base = (tiny.MODELS | UNUSUAL)[name]().eval()
    tuned = copy.deepcopy(base)
    with torch.no_grad():
        for key, parameter in tuned.named_parameters():
            if key.endswith(("predictions.bias", "class_embedding")) or not parameter.requires_grad:
                continue
            if parameter.ndim == 2:
                parameter += 0.05 * torch.randn(len(parameter), 3) @ torch.randn(3, parameter.shape[1])
            elif parameter.ndim == 1:
                parameter += 0.05 * torch.randn_like(parameter)
    base.save_pretrained(tmp_path / "base")
    tuned.save_pretrained(tmp_path / "tuned")
    result = run_json("extract-lora", tmp_path / "base", tmp_path / "tuned", "-o", tmp_path / "lora", "--rank", 4)
    assert all(change["kept"] > 0.9999 for change in result["changes"])
    wanted = tiny.output(tuned)
    torch.testing.assert_close(tiny.output(adapted(tmp_path / "base", tmp_path / "lora")), wanted, rtol=1e-4, atol=1e-4)
    run("convert", tmp_path / "base", tmp_path / "folded", "--merge-lora", tmp_path / "lora")
    torch.testing.assert_close(tiny.output(tiny.load(tmp_path / "folded")), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*(ensure_weight_tying|tie_word_embeddings)")
@pytest.mark.parametrize("changed", [["lm_head"], ["model.embed_tokens"], ["lm_head", "model.embed_tokens"]])
def test_a_head_that_the_fine_tune_has_untied_is_kept_apart(changed, tmp_path):
    base = tiny.build("tied llama")
    tuned = hf.LlamaForCausalLM(hf.LlamaConfig(**tiny.DECODER, tie_word_embeddings=False)).eval()
    tuned.load_state_dict(base.state_dict())
    with torch.no_grad():
        tuned.model.layers[0].mlp.up_proj.weight += 0.1
        for module in changed:
            weight = tuned.get_submodule(module).weight
            weight += 0.05 * torch.randn_like(weight)
    base.save_pretrained(tmp_path / "base")
    tuned.save_pretrained(tmp_path / "tuned")
    run("extract-lora", tmp_path / "base", tmp_path / "tuned", "-o", tmp_path / "lora", "--rank", 2)
    run("convert", tmp_path / "base", tmp_path / "folded", "--merge-lora", tmp_path / "lora")
    with_peft = peft.PeftModel.from_pretrained(tiny.load(tmp_path / "base"), tmp_path / "lora")
    for model in with_peft, tiny.load(tmp_path / "folded"):
        torch.testing.assert_close(tiny.output(model), tiny.output(tuned), rtol=1e-4, atol=1e-4)


def test_what_is_left_out_stays_as_the_base_has_it(tmp_path):
    base = tiny.build("opt")
    tuned = copy.deepcopy(base)
    with torch.no_grad():
        for parameter in tuned.parameters():
            parameter += 0.1
    base.save_pretrained(tmp_path / "base")
    tuned.save_pretrained(tmp_path / "tuned")
    run("extract-lora", tmp_path / "base", tmp_path / "tuned", "-o", tmp_path / "lora", "--rank", 1, "--exclude=*.bias")
    tuned.load_state_dict({key: old for key, old in base.state_dict().items() if key.endswith("bias")}, strict=False)
    found = tiny.output(adapted(tmp_path / "base", tmp_path / "lora"))
    torch.testing.assert_close(found, tiny.output(tuned), rtol=1e-4, atol=1e-4)


def test_smollm2s_instruct_is_factored_within_a_hundredth_of_the_exact_error(tmp_path):
    names = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
    base, tuned = (Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])) for name in names)
    rank = 32
    result = run_json("extract-lora", base, tuned, "-o", tmp_path, "--rank", rank)
    before, after = (load_file(model / "model.safetensors") for model in (base, tuned))
    factors = load_file(tmp_path / "adapter_model.safetensors")
    factored = [change for change in result["changes"] if not change["whole"]]
    assert len(factored) == 30 * 7
    ratios = []
    for change in factored:
        name = change["name"]
        difference = after[name].float() - before[name].float()
        up, down = (factors[f"base_model.model.{name.removesuffix('weight')}lora_{side}.weight"] for side in "BA")
        error = (difference - up @ down).double().norm()
        ratios.append(float(error / torch.linalg.svdvals(difference)[rank:].double().norm()))
        assert change["kept"] == pytest.approx(1 - float(error / difference.double().norm()) ** 2, abs=1e-4)
    print(f"the error is at most {max(ratios):.5f} times the least")
    assert max(ratios) < 1.01
    assert tiny.output(adapted(base, tmp_path)).isfinite().all()
