"""transformers loads what `--as hf` makes of a GGUF, and gives the first logits and the first tokens."""

import json
import re
import subprocess

import gguf
import pytest
import reference
import tokenizers
import torch
import transformers as hf
from support import BUILD, REPOSITORY, llama_cpp, run, run_json
from test_embeddings_for_llama_cpp import SENTENCE, save_bert, save_stages
from test_for_llama_cpp import FOR_THE_CONVERTER, for_llama_cpp, published, random_sizes
from tiny_decoders import BYTE_LEVEL_KINDS, MODELS, TEXT, save

CHAT = [dict(role="user", content="Why is the sky blue?")]
# The keys in which the converter's file is not the tiny model, since it assumes the published model's.
WRONG_IN_THE_CONVERTERS = {
    "llama": {"ggml.add_space_prefix"},
    "phi3": {"ggml.add_space_prefix"},
    "long phi3": {"ggml.add_space_prefix"},
    "falcon": {"context_length"},
    "grouped falcon": {"context_length"},
    "gpt_neox": {"rope.freq_base"},
    "phi": {"feed_forward_length", "attention.head_count_kv"},
    "gpt2": {"feed_forward_length"},
    "light deepseek_v3": {"expert_gating_func"},
}
# Those of its files that contradict themselves.
REFUSED = ["phi", "gpt2", "light deepseek_v3"]


def back(source, *flags):
    out = source.with_suffix("")
    return out, run("convert", source, out, "--as", "hf", *flags).stderr


def loaded(folder, cls=hf.AutoModelForCausalLM):
    model, report = cls.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model.requires_grad_(False)


def logits(model, ids):
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids])).logits


def differing_keys(source, converted):
    """The tensors must be the same. The keys are given without their architecture."""
    command = [BUILD / "ckpt", "diff", source, converted, "--atol", "1e-6", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    found = json.loads(done.stdout)
    assert "not compared" not in done.stderr and "only the EOS" not in done.stderr
    assert (found["only_a"], found["only_b"], found["changed"]) == ([], [], [])
    return {change["key"].split(".", 1)[1] for change in found["metadata"]}


def test_every_family_that_can_be_written_is_tried(tmp_path):
    save(tmp_path / "hf", "llama", num_hidden_layers=1)
    config = tmp_path / "hf/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | dict(model_type="novel")))
    refusal = run("convert", tmp_path / "hf", tmp_path / "m.gguf", "--as", "llama.cpp", code=2).stderr
    families = set(re.search(r", only (.*)", refusal)[1].split(", "))
    assert families == {settings["model_type"] for settings in MODELS.values()} | {"bert"}


@pytest.mark.parametrize("name", MODELS)
def test_our_file_and_the_converters_give_the_first_logits(tmp_path, name):
    needs = FOR_THE_CONVERTER.get(name, {})
    folder, ours, theirs = tmp_path / "hf", tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    kind = needs.get("kind", "gpt-2")
    model, tokenizer = save(
        folder, name, kind, *needs.get("special", []), **random_sizes(name) | needs.get("sizes", {})
    )
    ids = tokenizer.encode(TEXT[:200]).ids
    wanted = logits(model, ids)

    for_llama_cpp(folder, ours, "--dtype", "f32")
    assert differing_keys(folder, ours) == set()
    recovered, said = back(ours)
    assert "warning" not in said
    again = loaded(recovered)
    assert again.config.model_type == model.config.model_type
    torch.testing.assert_close(logits(again, ids), wanted, rtol=0, atol=1e-4)
    assert differing_keys(recovered, ours) == set()

    flags = ["--outtype", "f32", *needs.get("flags", [])]
    reference.convert(folder, theirs, *flags, pre_tokenizer=kind, settings=needs.get("settings"))
    wrong = WRONG_IN_THE_CONVERTERS.get(name, set())
    assert differing_keys(folder, theirs) == wrong
    if name in REFUSED:
        run("convert", theirs, tmp_path / "refused", "--as", "hf", code=2)
    elif "rope.freq_base" not in wrong:
        torch.testing.assert_close(logits(loaded(back(theirs)[0]), ids), wanted, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["qwen2", "qwen3_5", "qwen3_5_moe"])
def test_weights_that_the_converter_joins_are_parted(tmp_path, name):
    model, tokenizer = save(tmp_path / "hf", name, **random_sizes(name))
    # Qwen 3.5's are joined by default; `reference` turns that off only for the flag's other spelling.
    flags = dict(qwen2=["--fuse-qkv"], qwen3_5=["--no-nextn"], qwen3_5_moe=["--no-mtp", "--fuse-gate-up-exps"])[name]
    reference.convert(tmp_path / "hf", tmp_path / "joined.gguf", "--outtype", "f32", *flags, pre_tokenizer="gpt-2")
    assert re.search("gate_up_exps|attn_qkv_gate|attn_qkv.bias", run("ls", tmp_path / "joined.gguf").stdout)
    ids = tokenizer.encode(TEXT[:200]).ids
    again = loaded(back(tmp_path / "joined.gguf")[0])
    torch.testing.assert_close(logits(again, ids), logits(model, ids), rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", [*BYTE_LEVEL_KINDS, "sentencepiece", "tokenizer.model"])
def test_each_kind_of_tokenizer_gives_the_first_tokens(tmp_path, kind):
    _, first = save(tmp_path / "hf", "llama", kind, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    templates = dict(default="{{ messages[0].content }}", tool_use="tools")
    (tmp_path / "hf/chat_template.jinja").write_text(templates["default"])
    (tmp_path / "hf/additional_chat_templates").mkdir()
    (tmp_path / "hf/additional_chat_templates/tool_use.jinja").write_text(templates["tool_use"])
    for_llama_cpp(tmp_path / "hf", tmp_path / "model.gguf")
    again = hf.AutoTokenizer.from_pretrained(back(tmp_path / "model.gguf")[0])

    # Qwen 3.5's published tokenizer composes accents, and the tiny one does not.
    texts = [TEXT, "  two spaces", "🦀" if kind == "qwen35" else "cafe\u0301 🦀"]
    if kind != "tokenizer.model":
        texts.append("a<tool> b</s>c <s>")
    for text in texts:
        assert again(text).input_ids == first.encode(text).ids, text
    assert again.decode(again(TEXT).input_ids, skip_special_tokens=True) == TEXT
    assert (again.bos_token_id, again.eos_token_id, again.chat_template) == (0, 1, templates)


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "llama-bpe", "qwen2", "mpt", "falcon", "starcoder"])
def test_a_published_vocabulary_gives_the_tokens_that_llama_cpp_has_on_record(tmp_path, name):
    vocabulary = reference.source() / f"models/ggml-vocab-{name}.gguf"
    keys = {key: value for key, (_, value) in reference.keys(vocabulary).items() if key.startswith("tokenizer.")}
    size = len(keys["tokenizer.ggml.tokens"][1])
    write_model_around(tmp_path / "model.gguf", keys, size)
    again = hf.AutoTokenizer.from_pretrained(back(tmp_path / "model.gguf")[0])
    texts = vocabulary.with_suffix(".gguf.inp").read_text().split("\n__ggml_vocab_test__\n")
    records = vocabulary.with_suffix(".gguf.out").read_text().split("\n")
    assert len(texts) > 40
    for text, record in zip(texts[:-1], records, strict=False):
        # transformers puts no further space before a text that starts with one.
        if keys["tokenizer.ggml.model"] != "llama" or not text.startswith(" "):
            assert again(text, add_special_tokens=False).input_ids == list(map(int, record.split())), text


def write_model_around(path, tokenizer_keys, size):
    writer = gguf.GGUFWriter(path, "llama")
    sizes = dict(block_count=1, context_length=4096, embedding_length=2, feed_forward_length=2)
    for name, count in (sizes | {"attention.head_count": 1}).items():
        writer.add_uint32(f"llama.{name}", count)
    writer.add_layer_norm_rms_eps(1e-5)
    for key, value in tokenizer_keys.items():
        value = value[1] if isinstance(value, tuple) else value
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    shapes = {"token_embd": (size, 2), "output_norm": (2,), "blk.0.attn_norm": (2,), "blk.0.ffn_norm": (2,)}
    matrices = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split()
    for name, shape in (shapes | {f"blk.0.{name}": (2, 2) for name in matrices}).items():
        writer.add_tensor(f"{name}.weight", torch.zeros(shape).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("name", ["llama 3", "mixtral", "gpt2", "gpt_oss", "grouped falcon"])
def test_what_llama_quantize_wrote_is_decoded(tmp_path, name):
    model, tokenizer = save(tmp_path / "hf", name)
    for_llama_cpp(tmp_path / "hf", tmp_path / "f16.gguf")
    llama_cpp("llama-quantize", tmp_path / "f16.gguf", tmp_path / "small.gguf", "Q8_0", 1)
    recovered, said = back(tmp_path / "small.gguf")
    assert "decoded" in said
    ids = tokenizer.encode(TEXT[:200]).ids
    wanted = logits(model, ids)
    assert 0 < (logits(loaded(recovered), ids) - wanted).abs().median() < 0.05 * wanted.std()


@pytest.mark.parametrize("cls", [hf.BertModel, hf.BertForMaskedLM, hf.BertForSequenceClassification])
def test_bert_gives_the_first_states(tmp_path, cls):
    classifies = cls is hf.BertForSequenceClassification
    model, inputs = save_bert(tmp_path / "hf", cls, 4, type_vocab_size=3, num_labels=3 if classifies else 2)
    if not classifies:
        save_stages(tmp_path / "hf", pooling_mode_cls_token=True)
    for_llama_cpp(tmp_path / "hf", tmp_path / "model.gguf", "--dtype", "f32")
    assert differing_keys(tmp_path / "hf", tmp_path / "model.gguf") == set()
    recovered, said = back(tmp_path / "model.gguf")
    first, again = (hf.AutoTokenizer.from_pretrained(it) for it in (tmp_path / "hf", recovered))
    assert again(SENTENCE, "a [MASK] dog") == first(SENTENCE, "a [MASK] dog")
    if classifies:
        found, wanted = loaded(recovered, hf.AutoModelForSequenceClassification)(**inputs), model(**inputs)
    else:
        assert "pooler" in said
        assert run_json("get", recovered / "1_Pooling/config.json", "pooling_mode_cls_token") is True
        found, wanted = loaded(recovered, hf.AutoModel)(**inputs), model.base_model(**inputs)
    torch.testing.assert_close(found[0], wanted[0], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "repository, dtype, cls",
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "bf16", hf.AutoModelForCausalLM),
        ("openai-community/gpt2", "f32", hf.AutoModelForCausalLM),
        ("sentence-transformers/all-MiniLM-L6-v2", "f32", hf.AutoModel),
    ],
)
def test_a_published_model(tmp_path, repository, dtype, cls):
    folder = published(repository, tmp_path)
    for_llama_cpp(folder, tmp_path / "model.gguf", "--dtype", dtype)
    assert differing_keys(folder, tmp_path / "model.gguf") == set()
    recovered, _ = back(tmp_path / "model.gguf")
    first, again = (hf.AutoTokenizer.from_pretrained(it) for it in (folder, recovered))
    assert again(TEXT).input_ids == first(TEXT).input_ids
    # transformers puts GPT-2's steps in the place of SmolLM2's own, which cut spaces before a digit otherwise.
    as_published = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    as_published.no_truncation()
    text = (REPOSITORY / "README.md").read_text() + first.unk_token
    assert again(text).input_ids == as_published.encode(text).ids
    if first.chat_template:
        assert again.apply_chat_template(CHAT) == first.apply_chat_template(CHAT)
    inputs = first(SENTENCE, return_tensors="pt")
    with torch.no_grad():
        wanted = cls.from_pretrained(folder, dtype=torch.float32)(**inputs)[0]
    torch.testing.assert_close(loaded(recovered, cls)(**inputs)[0], wanted, rtol=0, atol=0)
