"""BERT, WordPiece and sentence-transformers' pooling in llama.cpp."""

import json

import numpy as np
import pytest
import reference
import tokenizers
import torch
import transformers as hf
from support import llama_cpp, run
from test_for_llama_cpp import edit_config, edit_tensors, for_llama_cpp, published, tokens
from tiny_decoders import TEXT, save, shaken

SENTENCE = "The QUICK brown fox doesn't jump over 1234567 naïve dogs, in 東京!"


def embedding(path, text):
    """From a file, since llama-embedding may exit before it has printed all."""
    flags = ["--embedding", "--embd-normalize", -1, "-t", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-escape"]
    llama_cpp("llama-debug", "-m", path, "-p", text, *flags, "--save-logits", "--logits-output-dir", path.parent)
    return torch.from_numpy(np.fromfile(path.parent / f"llamacpp-{path.stem}-embeddings.bin", np.float32))


def save_stages(folder, **pooling):
    stages = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    modules = [dict(path=path, type=f"sentence_transformers.models.{name}") for path, name in stages]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


def save_bert(folder, cls, heads, **settings):
    pieces = tokenizers.BertWordPieceTokenizer()
    pieces.train_from_iterator([TEXT], vocab_size=90, show_progress=False)
    tokenizer = hf.BertTokenizer(vocab=pieces.get_vocab())
    tokenizer.save_pretrained(folder)
    sizes = dict(hidden_size=heads * 16, num_attention_heads=heads, intermediate_size=80, num_hidden_layers=heads // 2)
    torch.manual_seed(heads)
    model = shaken(
        cls(hf.BertConfig(vocab_size=96, max_position_embeddings=128, initializer_range=0.1, **sizes, **settings))
    )
    model.save_pretrained(folder)
    return model.requires_grad_(False), tokenizer(SENTENCE, return_tensors="pt")


@pytest.mark.parametrize(
    "cls, heads, pooling, pool",
    [
        (hf.BertModel, 4, dict(pooling_mode_mean_tokens=True), lambda states: states.mean(0)),
        (hf.BertForMaskedLM, 6, dict(pooling_mode_cls_token=True), lambda states: states[0]),
        (hf.BertModel, 2, dict(pooling_mode="lasttoken"), lambda states: states[-1]),
    ],
)
def test_bert_is_the_converters_file_and_gives_transformers_states(tmp_path, cls, heads, pooling, pool):
    folder, ours, theirs = tmp_path / "hf", tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    model, inputs = save_bert(folder, cls, heads, type_vocab_size=heads // 2, layer_norm_eps=10.0**-heads)
    save_stages(folder, **pooling)
    for_llama_cpp(folder, ours, "--dtype", "f32")
    assert tokens(ours, SENTENCE) == inputs.input_ids[0].tolist()
    wanted = pool(model.base_model(**inputs).last_hidden_state[0])
    torch.testing.assert_close(embedding(ours, SENTENCE), wanted, rtol=0, atol=5e-3)

    for_llama_cpp(folder, ours)
    reference.convert(folder, theirs, pre_tokenizer="jina-v2-en")
    reference.assert_same_gguf(ours, theirs)


def test_bert_with_the_names_that_it_was_published_with(tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if "LayerNorm" in name]:
            tensors[name.replace(".weight", ".gamma").replace(".bias", ".beta")] = tensors.pop(name)

    folder, ours, theirs = tmp_path / "hf", tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    save_bert(folder, hf.BertForPreTraining, 2)
    edit_tensors(folder, rename)
    edit_config(folder, architectures=["BertForMaskedLM"])
    for_llama_cpp(folder, ours)
    reference.convert(folder, theirs, pre_tokenizer="jina-v2-en")
    reference.assert_same_gguf(ours, theirs)


def test_bert_needs_no_pooler(tmp_path):
    save_bert(tmp_path / "hf", lambda config: hf.BertModel(config, add_pooling_layer=False), 2)
    assert "warning" not in for_llama_cpp(tmp_path / "hf", tmp_path / "model.gguf").stderr


def test_a_classifier_keeps_the_pooler_that_the_converter_drops(tmp_path):
    model, inputs = save_bert(tmp_path / "hf", hf.BertForSequenceClassification, 4, num_labels=3)
    assert "pairs" in for_llama_cpp(tmp_path / "hf", tmp_path / "model.gguf", "--dtype", "f32").stderr
    scores = embedding(tmp_path / "model.gguf", SENTENCE)[:3]
    torch.testing.assert_close(scores, model(**inputs).logits[0], rtol=0, atol=5e-3)


def test_added_tokens_are_found_in_a_word_and_across_words(tmp_path):
    folder, out = tmp_path / "hf", tmp_path / "model.gguf"
    save_bert(folder, hf.BertModel, 2)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.add_tokens(["c++", "new york", "covid", "大阪"]) == 4
    tokenizer.save_pretrained(folder)
    for_llama_cpp(folder, out)
    text = "the c++ of new york, COVID in 大阪"
    assert tokens(out, text) == tokenizer(text).input_ids
    run("convert", out, tmp_path / "back", "--as", "hf")
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "back")(text).input_ids == tokenizer(text).input_ids


@pytest.mark.parametrize("named, lack", [("Qwen3Model", "modules.json"), ("Qwen3ForCausalLM", "lm_head")])
def test_a_decoder_that_embeds(tmp_path, named, lack):
    folder, out = tmp_path / "hf", tmp_path / "model.gguf"
    model, tokenizer = save(folder, "qwen3", hidden_size=64, intermediate_size=96)
    model.model.save_pretrained(folder)
    edit_config(folder, architectures=[named], tie_word_embeddings=False)
    assert lack in run("convert", folder, out, "--as", "llama.cpp", code=2).stderr
    save_stages(folder, pooling_mode_lasttoken=True)
    for_llama_cpp(folder, out, "--dtype", "f32")
    with torch.no_grad():
        wanted = model.model(torch.tensor([tokenizer.encode(SENTENCE).ids])).last_hidden_state[0, -1]
    torch.testing.assert_close(embedding(out, SENTENCE), wanted, rtol=0, atol=5e-3)


def test_all_minilm_as_published(tmp_path):
    folder = published("sentence-transformers/all-MiniLM-L6-v2", tmp_path)
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    assert "warning" not in for_llama_cpp(folder, ours).stderr
    reference.convert(folder, theirs)
    reference.assert_same_gguf(ours, theirs)

    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    assert tokens(ours, TEXT) == tokenizer(TEXT).input_ids
    with torch.no_grad():
        states = hf.AutoModel.from_pretrained(folder)(**tokenizer(SENTENCE, return_tensors="pt")).last_hidden_state
    torch.testing.assert_close(embedding(ours, SENTENCE), states[0].mean(0), rtol=0, atol=5e-3)

    (folder / "tokenizer.json").unlink()
    for_llama_cpp(folder, ours)
    assert tokens(ours, TEXT + "[MASK]") == tokenizer(TEXT + "[MASK]").input_ids
