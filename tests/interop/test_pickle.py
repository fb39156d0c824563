"""Python's own pickler and unpickler against the parser and the emitter."""

import argparse
import collections
import io
import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from support import CORPUS, assert_same, exported, reemit, run_json

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)


class Slotted:
    __slots__ = ("size",)

    def __getstate__(self):
        return None, {"size": self.size}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_emitted_graph_is_equal_and_keeps_identity(protocol):
    shared, ring = [1.5], ([],)
    ring[0].append(ring)
    plain = {
        "ints": [0, 255, 256, -1, 2**31, -(2**63), 2**64, -(10**40)],
        "text": ["", "größe\n\\u0041", "\ud800", "x" * 70000],
        "bytes": [b"", b"\xff\x00", bytearray(b"ab")],
        "sets": [{1, 2}, frozenset("a")],
        "objects": [argparse.Namespace(a=1), collections.OrderedDict(b=2), collections.deque([3]), 1j],
        (1, 2): (None, True, False, float("inf")),
    }
    loaded = pickle.loads(reemit(pickle.dumps((plain, shared, shared, [1.5], ring), protocol)))
    assert loaded[0] == plain
    assert loaded[1] is loaded[2] and loaded[1] is not loaded[3]
    assert loaded[4][0][0] is loaded[4]


@pytest.mark.parametrize("case", ["state-dict", "views", "tied", "parameters", "dtypes"])
def test_torch_loads_an_emitted_pickle_with_weights_only(case):
    original, copy = CORPUS / "pytorch" / case / "model.pt", io.BytesIO()
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(copy, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            target.writestr(name, reemit(data) if name.endswith("data.pkl") else data)
    copy.seek(0)
    assert_same(torch.load(copy, weights_only=True), torch.load(original, weights_only=True))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_bare_pickle_reads_in_every_protocol(tmp_path, protocol):
    slotted = Slotted()
    slotted.size = 3
    cube = np.arange(24 * 100, dtype=np.float32).reshape(20, 30, 4)
    arrays = {"c": cube, "f": np.asfortranarray(cube), "k": cube.transpose(1, 0, 2), "big": cube.astype(">f8")}
    others = {"scalar": np.int16(-4), "args": argparse.Namespace(lr=0.5), "slotted": slotted, "text": np.str_("é")}
    path = tmp_path / "file"
    path.write_bytes(pickle.dumps({"tensor": torch.arange(2000), **arrays, **others}, protocol))

    wanted = {name: torch.tensor(array.astype(array.dtype.newbyteorder("<"))) for name, array in arrays.items()}
    assert_same(exported(path), {"tensor": torch.arange(2000), **wanted})
    found = [run_json("get", path, key) for key in ("scalar", "args", "slotted.size", "text")]
    assert json.dumps(found) == json.dumps([-4, {"__class__": "argparse.Namespace", "lr": 0.5}, 3, "é"])


def test_what_torch_saved_is_emitted_as_the_same_bytes(tmp_path):
    state = {"model": torch.nn.Linear(2, 2).state_dict(), "many": list(range(2500)), "one": {"step": [2**40]}}
    torch.save(state, tmp_path / "c.pt")
    pickled = zipfile.ZipFile(tmp_path / "c.pt").read("c/data.pkl")
    assert reemit(pickled) == pickled
