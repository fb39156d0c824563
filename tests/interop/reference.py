"""llama.cpp's own converters, run in this process so that torch is imported once, and GGUFs held against theirs."""

import contextlib
import functools
import importlib
import logging
import runpy
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

from support import REPOSITORY, hashes, run

# By GGUF's numbers for its types. 8 is a string, and 9 an array.
FORMATS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
# The converter has these from the folder's name and the model card.
DESCRIPTIVE = ("name", "basename", "finetune", "size_label", "version", "organization")
# What ckpt states where the converter leaves llama.cpp to its default, which need not be the model's.
FURTHER = (
    ".attention.key_length",
    ".attention.value_length",
    ".rope.freq_base",
    "general.file_type",
    "tokenizer.ggml.add_bos_token",
    "tokenizer.ggml.add_eos_token",
)
ITS_GGUF = {}


@functools.cache
def source():
    return Path(subprocess.check_output([REPOSITORY / "scripts/llama-cpp-source"], text=True).strip())


def take_gguf():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "gguf"}


@contextlib.contextmanager
def conversion():
    """The converters' package. They have a newer `gguf` than the one that the other tests import."""
    installed = take_gguf()
    sys.modules.update(ITS_GGUF)
    logging.disable(logging.WARNING)
    try:
        with mock.patch.object(sys, "path", [str(source()), str(source() / "gguf-py"), *sys.path]):
            yield importlib.import_module("conversion.base")
    finally:
        logging.disable(logging.NOTSET)
        ITS_GGUF.update(take_gguf())
        sys.modules.update(installed)


def convert(folder, out, *flags, script="convert_hf_to_gguf.py", pre_tokenizer=None, settings=None):
    """It knows a pre-tokenizer only by the hash of a published vocabulary, so any other needs `pre_tokenizer`.

    `settings` are keys that it needs of a config, and that transformers no longer writes.
    """
    with conversion() as base, contextlib.ExitStack() as patches:
        load = base.ModelBase.load_hparams
        with_settings = staticmethod(lambda *args, **options: load(*args, **options) | (settings or {}))
        patches.enter_context(mock.patch.object(base.ModelBase, "load_hparams", with_settings))
        if pre_tokenizer:
            patches.enter_context(mock.patch.object(base.TextModel, "get_vocab_base_pre", return_value=pre_tokenizer))
        if "--no-mtp" in flags:
            # Only the newest builds of llama.cpp load these merged weights, and all load them apart.
            qwen = importlib.import_module("conversion.qwen")
            patches.enter_context(mock.patch.object(qwen.Qwen3_5TextModel, "_SHARED_INPUT_MERGES", ()))
        patches.enter_context(mock.patch.object(sys, "argv", [script, *map(str, [folder, "--outfile", out, *flags])]))
        runpy.run_path(str(source() / script), run_name="__main__")


def keys(path):
    """Each with its type. `gguf.GGUFReader` takes seconds over a real vocabulary."""
    with open(path, "rb") as file:

        def number(form):
            return struct.unpack(f"<{form}", file.read(struct.calcsize(form)))[0]

        def value(kind):
            if kind == 9:
                kind = number("I")
                return kind, [value(kind) for _ in range(number("Q"))]
            return file.read(number("Q")).decode() if kind == 8 else number(FORMATS[kind])

        file.seek(16)
        return {value(8): (kind := number("I"), value(kind)) for _ in range(number("Q"))}


def assert_same_gguf(ours, theirs, *, differing=(), rounded=()):
    """`differing` are the ends of the keys that must differ, and `rounded` of tensors whose last bits may."""
    found, wanted = keys(ours), keys(theirs)
    for name in DESCRIPTIVE:
        wanted.pop(f"general.{name}", None)
    found.pop("general.basename", None)
    found = {key: value for key, value in found.items() if key in wanted or not key.endswith(FURTHER)}
    others = sorted(key for key in found | wanted if found.get(key) != wanted.get(key))
    unexpected = {
        key: [str(it.get(key))[:200] for it in (found, wanted)] for key in others if not key.endswith(differing)
    }
    assert not unexpected, unexpected
    assert len(others) == len(differing), others

    found, wanted = hashes(ours), hashes(theirs)
    kinds = [{f"{name} {dtype} {shape}" for name, (dtype, shape, _) in it.items()} for it in (found, wanted)]
    assert kinds[0] == kinds[1], sorted(kinds[0] ^ kinds[1])
    others = [name for name in found if found[name] != wanted[name]]
    assert all(name.endswith(rounded) for name in others), others
    if others:
        run("diff", ours, theirs, *others, "--rtol", "1e-6")
