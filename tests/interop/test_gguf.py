"""llama.cpp's Python tools against the GGUF reader."""

import subprocess
import sys

import gguf
from support import CORPUS, run_json

MODEL = CORPUS / "gguf/mixtral-q3-k-l/tiny-mixtral.Q3_K_L.gguf"


def described(path):
    return {row["name"]: (row["dtype"], row["shape"], row["bytes"]) for row in run_json("ls", path)["tensors"]}


def test_types_shapes_and_sizes_agree():
    tensors = gguf.GGUFReader(MODEL).tensors
    assert described(MODEL) == {t.name: (t.tensor_type.name, t.shape.tolist()[::-1], t.n_bytes) for t in tensors}


def test_the_listing_of_gguf_dump_opens(tmp_path):
    dump = [sys.executable, "-m", "gguf.scripts.gguf_dump", "--json", MODEL]
    (tmp_path / "listing").write_bytes(subprocess.run(dump, capture_output=True, check=True).stdout)
    assert described(tmp_path / "listing") == described(MODEL)
    assert run_json("info", tmp_path / "listing")["architecture"]["experts"] == 8
