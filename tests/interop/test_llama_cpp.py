"""llama.cpp loads the GGUF files that ckpt edits and writes, and gguf-py reads the same keys in them."""

import shutil
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pytest
from support import CORPUS, REPOSITORY, hashes, llama_cpp, run, run_json

MODEL = next((CORPUS / "gguf/mixtral-q3-k-l").glob("*.gguf"))


def session(path, *flags):
    """The tokens and the KV cache that a run ends with. What it prints can be cut short as it exits."""
    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch, "session")
        flags = (*flags, "--temp", 0, "-t", 1, "--prompt-cache", saved, "--prompt-cache-all")
        llama_cpp("llama-completion", "-m", path, *flags)
        return saved.read_bytes()


def completion(path):
    return session(path, "-p", "hello", "-n", 8, "-no-cnv")


def keys(path):
    fields = gguf.GGUFReader(path).fields.items()
    return [
        (name, field.types, [part.tolist() for part in field.parts])
        for name, field in fields
        if not name.startswith("GGUF.")
    ]


def renders_as(path, prompt):
    """Whether the message `hi`, put through the file's chat template, is `prompt`."""
    return session(path, "-p", "hi", "-n", 1, "--jinja", "-cnv", "-st") == session(
        path, "-p", prompt, "-n", 1, "-no-cnv"
    )


@pytest.mark.parametrize(
    "comment", ["", "{# " + "x" * 9 + " #}", "{# " + "long " * 200 + " #}"], ids=["shorter", "as long", "longer"]
)
def test_a_new_chat_template(tmp_path, comment):
    path, template = (
        shutil.copyfile(MODEL, tmp_path / "m.gguf"),
        comment + "{% for m in messages %}<new>{{ m.content }}{% endfor %}",
    )
    (tmp_path / "chat.jinja").write_text(template)
    run("set", path, f"tokenizer.chat_template=@{tmp_path}/chat.jinja", "--in-place")
    assert renders_as(path, "<new>hi") and not renders_as(MODEL, "<new>hi")
    assert completion(path) == completion(MODEL)
    assert [a[0] for a, b in zip(keys(path), keys(MODEL), strict=True) if a != b] == ["tokenizer.chat_template"]


def test_a_large_file_is_not_rewritten_for_a_shorter_header(tmp_path):
    run("set", MODEL, "--add", "general.description=" + "x" * 500, "-o", tmp_path / "m.gguf")
    with open(tmp_path / "m.gguf", "ab") as file:
        file.truncate(100 << 20)
    for length in (0, 400):
        files = run_json("set", tmp_path / "m.gguf", "general.description=" + "y" * length, "--in-place")["files"]
        assert [file["method"] for file in files] == ["patched"]
        assert completion(tmp_path / "m.gguf") == completion(MODEL)
    run("convert", tmp_path / "m.gguf", tmp_path / "clean.gguf")
    assert (
        keys(tmp_path / "m.gguf")[-1][0] == "ckpt.pad"
        and keys(tmp_path / "clean.gguf") == keys(tmp_path / "m.gguf")[:-1]
    )


def test_a_split_and_a_merge(tmp_path):
    run("convert", MODEL, tmp_path / "m.gguf", "--max-shard-size", "300KB")
    first = min(tmp_path.glob("m-*.gguf"))
    assert len(list(tmp_path.glob("m-*.gguf"))) > 2 and completion(first) == completion(MODEL)
    llama_cpp("llama-gguf-split", "--merge", first, tmp_path / "theirs.gguf")
    assert hashes(tmp_path / "theirs.gguf") == hashes(MODEL)
    run("convert", first, tmp_path / "ours.gguf")
    assert (tmp_path / "ours.gguf").read_bytes() == MODEL.read_bytes()


def test_a_merge_of_llama_cpps_own_split(tmp_path):
    first = min((CORPUS / "gguf/mixtral-split").glob("*.gguf"))
    run("convert", first, tmp_path / "m.gguf")
    assert completion(tmp_path / "m.gguf") == completion(first)


@pytest.mark.parametrize(
    "case", ["metadata-all-types", "metadata-nested-arrays", "non-utf8-tokens", "alignment-256", "big-endian"]
)
def test_keys_keep_their_types(tmp_path, case):
    source = next((CORPUS / "gguf" / case).glob("*.gguf"))
    run("convert", source, tmp_path / "converted.gguf")
    assert keys(tmp_path / "converted.gguf") == keys(source) and hashes(tmp_path / "converted.gguf") == hashes(source)
    run("set", source, "--add", "mine:i16=[-1, 2]", "-o", tmp_path / "edited.gguf")
    *kept, (_, types, parts) = keys(tmp_path / "edited.gguf")
    assert (kept, [kind.name for kind in types], parts[-2:]) == (keys(source), ["ARRAY", "INT16"], [[-1], [2]])
    assert hashes(tmp_path / "edited.gguf") == hashes(source)


def test_a_container_from_another_format(tmp_path):
    np.savez(tmp_path / "a.npz", matrix=np.arange(6, dtype=np.float32).reshape(2, 3), ints=np.arange(3))
    assert "not a model that llama.cpp runs" in run("convert", tmp_path / "a.npz", tmp_path / "a.gguf").stderr
    found = {tensor.name: tensor.data.tolist() for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    assert found == {name: array.tolist() for name, array in np.load(tmp_path / "a.npz").items()}
    llama_cpp("llama-gguf", tmp_path / "a.gguf", "r", "n")


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("name", ["bert", "mamba"])
def test_a_cast_leaves_what_llama_cpp_needs_in_f32(tmp_path, name, dtype):
    source = REPOSITORY / f"crates/ckpt-cli/tests/cli/convert/inputs/{name}.gguf"
    run("convert", source, tmp_path / "cast.gguf", "--dtype", dtype)
    llama_cpp("llama-embedding", "-m", tmp_path / "cast.gguf", "-p", "a", "--pooling", "mean", "-t", 1)


def test_a_first_part_may_have_only_the_keys(tmp_path):
    first = next(iter(gguf.GGUFReader(MODEL).tensors))
    files = run_json("convert", MODEL, tmp_path / "m.gguf", "--max-shard-size", first.n_bytes + 300)["files"]
    assert files[0]["tensors"] == []
    assert completion(files[0]["path"]) == completion(MODEL)
