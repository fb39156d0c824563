"""transformers and llama.cpp stop at the token that `set --eos` names, and chat by `set --template`."""

import json
import re

import pytest
import tokenizers
import torch
import transformers as hf
from support import llama_cpp, run
from test_llama_cpp import renders_as
from tiny_decoders import save

TEMPLATE = "{% for message in messages %}«{{ message.content }}»{{ eos_token }}{% endfor %}"
OLD = "{{ 'old' }}"


def first_generated(folder):
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    prompt = torch.tensor([tokenizer.encode("the quick")])
    return model.generate(prompt, max_new_tokens=4, do_sample=False)[0, prompt.shape[1] :].tolist()


@pytest.mark.parametrize("stops", [1, [1, 2]])
def test_transformers_stops_at_the_new_token(tmp_path, stops):
    save(tmp_path, "llama", eos_token_id=stops, vocab_size=311)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "</s>", "lstrip": False}}))
    first, *rest = first_generated(tmp_path)
    assert rest
    text = hf.AutoTokenizer.from_pretrained(tmp_path).convert_ids_to_tokens(first)
    run("set", tmp_path, f"--eos={text}", "--in-place")
    assert hf.AutoTokenizer.from_pretrained(tmp_path).eos_token_id == first
    assert hf.GenerationConfig.from_pretrained(tmp_path).eos_token_id == (first if stops == 1 else [first, 1, 2])
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.config.eos_token_id == model.generation_config.eos_token_id
    assert first_generated(tmp_path) == [first]


def test_a_tokenizer_that_appends_its_eos_appends_the_new_one(tmp_path):
    _, tokenizer = save(tmp_path, "llama")
    processors = tokenizers.processors
    appending = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), appending])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    run("set", tmp_path, "--eos", "<tool>", "--in-place")
    ids = hf.AutoTokenizer.from_pretrained(tmp_path).encode("the")
    assert (ids[0], ids[-1]) == (0, tokenizer.token_to_id("<tool>"))


@pytest.mark.parametrize("kept", ["nowhere", "in a file", "in the settings", "in a list"])
def test_transformers_chats_by_the_new_template(tmp_path, kept):
    save(tmp_path / "in", "llama")
    settings = json.loads((tmp_path / "in/tokenizer_config.json").read_text())
    if kept == "in a file":
        (tmp_path / "in/chat_template.jinja").write_text(OLD)
    elif kept != "nowhere":
        named = [{"name": name, "template": OLD} for name in ("tool_use", "default")]
        settings["chat_template"] = named if kept == "in a list" else OLD
    (tmp_path / "in/tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "new.jinja").write_text(TEMPLATE)
    run("set", tmp_path / "in", "--template", tmp_path / "new.jinja", "--eos", "<tool>", "-o", tmp_path / "out")
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "«hi»<tool>"
    assert kept != "in a list" or tokenizer.chat_template["tool_use"] == OLD


def test_llama_cpp_stops_at_the_new_token_and_chats_by_the_new_template(tmp_path):
    save(tmp_path / "hf", "llama", vocab_size=311)
    path = tmp_path / "model.gguf"
    run("convert", tmp_path / "hf", path, "--as", "llama.cpp", "--dtype", "f32")

    def generated():
        return int(
            re.search(r"decoded (\d+) tokens", llama_cpp("llama-simple", "-m", path, "-n", 4, "the quick").stderr)[1]
        )

    assert generated() == 4
    run("set", path, "--eos", first_generated(tmp_path / "hf")[0], "--in-place")
    assert generated() == 0

    (tmp_path / "new.jinja").write_text(TEMPLATE)
    run("set", path, "--template", tmp_path / "new.jinja", "--eos", "<tool>", "--in-place")
    assert renders_as(path, "«hi»<tool>") and not renders_as(path, "«hi»")
