"""transformers and llama.cpp compute what they should with the results of `--layers` and `--vocab-size`."""

import pytest
import small_models
import torch
import transformers as hf
from small_models import SETTINGS, load
from support import run
from test_for_llama_cpp import last_logits, tokens
from tiny_decoders import TEXT, save

IDS = torch.arange(3, 27)[None]
PICKS = {"deepseek_v3": [1, 3, 2, 3], "deepseek_v32": [1, 3, 2, 3], "jamba": [2, 3, 0, 1, 2, 1]}


def logits_through(model, picks, ids):
    """What the model gives if its layers are called in that order, each with its own mask and rotation."""
    layers = next(it for it in model.modules() if isinstance(it, torch.nn.ModuleList))
    calls = {}

    def record(layer, args, keywords):
        calls[layer] = args[1:], {key: value for key, value in keywords.items() if key != "hidden_states"}
        calls.setdefault("input", args[0] if args else keywords["hidden_states"])

    def replace(layer, args, output):
        hidden = calls["input"]
        for picked in (layers[at] for at in picks):
            hidden = picked.forward(hidden, *calls[picked][0], **calls[picked][1])
            hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        return (hidden, *output[1:]) if isinstance(output, tuple) else hidden

    hooks = [layer.register_forward_pre_hook(record, with_kwargs=True) for layer in layers]
    hooks.append(layers[-1].register_forward_hook(replace))
    with torch.no_grad():
        logits = model(ids, use_cache=False).logits
    for hook in hooks:
        hook.remove()
    return logits


@pytest.mark.parametrize("family", sorted(set(SETTINGS) - {"gemma4_text"}))
@pytest.mark.parametrize("is_old", [False, True])
def test_transformers_calls_the_layers_in_the_new_order(tmp_path, family, is_old):
    model = small_models.save(tmp_path / "in", family, is_old)
    picks = PICKS.get(family, [3, 0, 2, 2, 1])
    run("convert", tmp_path / "in", tmp_path / "out", "--layers", ",".join(map(str, picks)))
    found = load(tmp_path / "out")(IDS, use_cache=False).logits
    torch.testing.assert_close(found, logits_through(model, picks, IDS), rtol=1e-4, atol=1e-4)


def test_layers_that_share_a_cache_are_refused(tmp_path):
    small_models.save(tmp_path / "in", "gemma4_text")
    assert "cannot be rearranged" in run("convert", tmp_path / "in", tmp_path / "out", "--layers", "0,1", code=2).stderr


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gpt_neox", "bert", "bart", "t5"])
@pytest.mark.parametrize("rows", [50, 77])
def test_the_old_tokens_keep_their_logits_and_new_ones_get_the_mean(tmp_path, family, rows):
    auto = {"bert": hf.AutoModelForMaskedLM, "bart": hf.AutoModelForSeq2SeqLM, "t5": hf.AutoModelForSeq2SeqLM}
    auto = auto.get(family, hf.AutoModelForCausalLM)
    small = dict(decoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8, d_ff=8) if family in ("bart", "t5") else {}
    config = hf.AutoConfig.for_model(family, **small_models.COMMON | SETTINGS.get(family, small))
    config.final_logit_softcapping = None
    auto.from_config(config).save_pretrained(tmp_path / "in")
    run("convert", tmp_path / "in", tmp_path / "out", "--vocab-size", rows)
    inputs = dict(input_ids=IDS) | (dict(decoder_input_ids=IDS, use_cache=False) if small else {})
    old, new = (load(tmp_path / name, auto)(**inputs).logits for name in ("in", "out"))
    wanted = torch.cat([old, old.mean(-1, keepdim=True).expand(-1, -1, 7)], -1)[..., :rows]
    torch.testing.assert_close(new, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "picks"),
    [
        ("llama", [1, 0, 1]),
        ("qwen3_moe", [1]),
        ("deepseek_v3", [0, 1, 1]),
        ("olmo3", [2, 1, 0, 3]),
        ("gemma2", [0, 1, 0]),
        ("gemma3", [4, 0, 1, 1, 2, 5, 3]),
    ],
)
def test_llama_cpp_runs_a_gguf_that_was_cut(tmp_path, name, picks):
    model, tokenizer = save(tmp_path / "hf", name)
    run("convert", tmp_path / "hf", tmp_path / "whole.gguf", "--as", "llama.cpp", "--dtype", "f32")
    run("convert", tmp_path / "whole.gguf", tmp_path / "cut.gguf", "--layers", ",".join(map(str, picks)))
    wanted = logits_through(model, picks, torch.tensor([tokenizer.encode(TEXT[:100]).ids]))[0, -1]
    torch.testing.assert_close(last_logits(tmp_path / "cut.gguf", TEXT[:100]), wanted, rtol=0, atol=1e-2)


@pytest.mark.parametrize(("name", "layers"), [("gemma2", "1,0"), ("gemma3", "0..3"), ("smollm3", "3,0")])
def test_an_order_that_llama_cpp_would_miscompute_is_refused(tmp_path, name, layers):
    save(tmp_path / "hf", name)
    run("convert", tmp_path / "hf", tmp_path / "whole.gguf", "--as", "llama.cpp")
    assert (
        "whole groups"
        in run("convert", tmp_path / "whole.gguf", tmp_path / "cut.gguf", "--layers", layers, code=2).stderr
    )


def test_a_folder_that_is_cut_for_llama_cpp_keeps_its_windows_too(tmp_path):
    model, tokenizer = save(tmp_path / "hf", "gemma3")
    cut = ["convert", tmp_path / "hf", tmp_path / "cut.gguf", "--force", "--as", "llama.cpp", "--dtype", "f32"]
    assert "whole groups" in run(*cut, "--layers", "5,0..4", code=2).stderr
    assert "no layer has full attention" in run(*cut, "--layers", "0..3").stderr
    assert "no layer has full attention" in run("check", tmp_path / "cut.gguf", "--strict", code=1).stdout
    run(*cut, "--layers", "4,0,1,1,2,5,3", "--vocab-size", 315)
    wanted = logits_through(model, [4, 0, 1, 1, 2, 5, 3], torch.tensor([tokenizer.encode(TEXT[:100]).ids]))[0, -1]
    torch.testing.assert_close(last_logits(tmp_path / "cut.gguf", TEXT[:100]), wanted[:315], rtol=0, atol=1e-2)


@pytest.mark.parametrize("kind", ["gpt-2", "sentencepiece"])
def test_llama_cpp_runs_a_quantized_gguf_with_another_vocabulary(tmp_path, kind):
    save(tmp_path / "hf", "llama", kind)
    whole, grown, trimmed = (tmp_path / f"{name}.gguf" for name in ("whole", "grown", "trimmed"))
    run("convert", tmp_path / "hf", whole, "--quantize", "Q8_0")
    run("convert", whole, grown, "--vocab-size", 333)
    old, new = last_logits(whole, TEXT[:100]), last_logits(grown, TEXT[:100])
    assert torch.equal(new[:320], old)
    torch.testing.assert_close(new[320:], old.mean().expand(13), rtol=0, atol=5e-3)

    assert "the tokenizer loses" in run("convert", grown, trimmed, "--vocab-size", 300).stderr
    assert max(tokens(trimmed, TEXT)) < 300 <= max(tokens(whole, TEXT))
    if kind == "gpt-2":
        assert torch.equal(last_logits(trimmed, "a"), last_logits(whole, "a")[:300])
    assert last_logits(trimmed, TEXT[:100]).shape == (300,)
