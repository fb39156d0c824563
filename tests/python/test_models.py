"""What a model is, what it needs, and the changes to its layers, vocabulary and tokenizer."""

import json
import shutil
from pathlib import Path

import pytest
from test_operations import command

import ckpt

CASE = Path(__file__).resolve().parents[1] / "corpus/hf-and-gguf/llama"


def test_memory_is_the_commands():
    summary = ckpt.open(CASE / "f16.gguf").info(context=64, fit=150_000, cache_dtype="q8_0")
    flags = "--context 64 --fit 150kB --cache-dtype q8_0 --json".split()
    assert summary.to_dict() == json.loads(command("info", CASE / "f16.gguf", *flags).stdout)
    assert summary.memory.fit.quantizations and summary.tokenizer.eos.text == "</s>"
    with pytest.raises(ckpt.RequestError, match="context= is at least 1"):
        ckpt.open(CASE / "hf").info(context=0)


def test_scan_is_the_commands(tmp_path):
    ckpt.convert(CASE / "hf", tmp_path / "a")
    ckpt.convert(CASE / "hf", tmp_path / "b.pt")
    scanned = ckpt.scan(tmp_path, duplicates=True)
    assert scanned.duplicates == [[str(tmp_path / "a"), str(tmp_path / "b.pt")]]
    assert scanned.to_dict() == json.loads(command("scan", tmp_path, "--duplicates", "--json").stdout)


@pytest.mark.parametrize("layers", ["1,0..1", [1, 0, 1]])
def test_layers_and_vocabulary(tmp_path, layers):
    ckpt.convert(CASE / "hf", tmp_path / "out", layers=layers, vocab_size=1000)
    sizes = ckpt.open(tmp_path / "out").info().architecture
    assert (sizes.layers, sizes.vocabulary) == (3, 1000)


def test_eos_and_template(tmp_path):
    model = ckpt.open(shutil.copy(CASE / "f16.gguf", tmp_path))
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    ckpt.edit(model, eos=0, template=tmp_path / "chat.jinja", in_place=True)
    assert (model.info().tokenizer.eos.id, model.info().tokenizer.template) == (0, "{{ messages }}")
