"""torch loads the PyTorch files that `convert` writes, in every way that it can."""

import json
import struct
import zipfile

import pytest
import torch
from support import CORPUS, assert_same, run
from torch.utils.serialization import config
from transformers import AutoModelForCausalLM


@pytest.fixture(autouse=True)
def strictest(monkeypatch):
    """torch computes each record's offset, and checks that against the real one."""
    monkeypatch.setenv("TORCH_SERIALIZATION_DEBUG", "1")
    with config.patch({"load.calculate_storage_offsets": True}):
        yield


def as_bytes(tensors):
    """`copy_` does not take every dtype."""
    return {name: t.view(torch.uint8) if t.itemsize == 1 and t.ndim else t for name, t in tensors.items()}


@pytest.mark.parametrize("case", ["dtypes", "dtypes-torch-only", "scalars-and-empty", "views", "odd-keys"])
@pytest.mark.parametrize("mmap", [False, True])
def test_a_state_dict_loads(tmp_path, case, mmap):
    source = CORPUS / "pytorch" / case / "model.pt"
    run("convert", source, tmp_path / "out.pt")
    found, wanted = torch.load(tmp_path / "out.pt", weights_only=True, mmap=mmap), torch.load(source)
    assert [t.dtype for t in found.values()] == [t.dtype for t in wanted.values()]
    assert_same(as_bytes(found), as_bytes(wanted))
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in found.values())
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None


def test_ties_stay_shared_through_a_cast(tmp_path):
    run("convert", CORPUS / "pytorch/tied/model.pt", tmp_path / "out.pth", "--dtype", "bf16")
    found = torch.load(tmp_path / "out.pth")
    assert found["head.weight"].data_ptr() == found["embed.weight"].data_ptr() != found["copy"].data_ptr()


def test_transformers_loads_a_folder_of_shards(tmp_path):
    source = CORPUS / "safetensors/transformers-sharded"
    run("convert", source, tmp_path, "--format", "pytorch", "--max-shard-size", "4KB")
    assert (tmp_path / "pytorch_model.bin.index.json").exists()
    load = AutoModelForCausalLM.from_pretrained
    assert_same(load(tmp_path).state_dict(), load(source).state_dict())


def test_past_4_gib(tmp_path):
    sizes, header, end = {"first": 3, "huge": 2**32 + 5, "empty": 0, "next": 2, "last": 70}, {}, 0
    for name, size in sizes.items():
        header[name], end = {"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]}, end + size
    text = json.dumps(header).encode()
    with open(tmp_path / "sparse", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.seek(end - 73, 1)
        file.write(bytes(range(1, 74)))

    run("convert", tmp_path / "sparse", tmp_path / "out.pt")
    found = torch.load(tmp_path / "out.pt", weights_only=True, mmap=True)
    assert {name: len(tensor) for name, tensor in found.items()} == sizes
    assert torch.cat([found["huge"][-1:], found["next"], found["last"]]).tolist() == list(range(1, 74))
    assert run("get", tmp_path / "out.pt", "last[-1]").stdout == "73\n"
    (tmp_path / "out.pt").unlink()
