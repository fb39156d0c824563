"""What `set` leaves, as Python and torch load it."""

import argparse
import collections
import copy
import difflib
import io
import json
import pickle
import shutil
import zipfile

import inert
import numpy as np
import pytest
import safetensors
import torch
import torch.distributed.checkpoint as dcp
from support import CORPUS, NOT_FOR_TORCH, assert_same, reemit, run, run_json
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils.serialization import config
from transformers import AutoModelForCausalLM

CASES = [path for path in CORPUS.glob("*/*/expected.json") if path.parents[1].name not in NOT_FOR_TORCH]
HEALTHY = [path.parent for path in CASES if "fault" not in json.loads(path.read_text())]


def is_a_pickle(path):
    head = path.read_bytes()[:9] if path.is_file() else b""
    is_torch = head.startswith((b"PK", b"\x80")) and not head.endswith(b"{")
    return is_torch and path.suffix not in (".npz", ".distcp")


@pytest.fixture(autouse=True)
def strictest(monkeypatch):
    """torch computes each record's offset, and checks that against the real one."""
    monkeypatch.setenv("TORCH_SERIALIZATION_DEBUG", "1")
    with config.patch({"load.calculate_storage_offsets": True}):
        yield


def load(path):
    if zipfile.is_zipfile(path):
        assert zipfile.ZipFile(path).testzip() is None
        torch.load(path, weights_only=False, mmap=True)
    return torch.load(path, weights_only=False)


def with_its_pickles_emitted_again(path):
    source, out = io.BytesIO(path.read_bytes()), io.BytesIO()
    if path.read_bytes().startswith(b"PK"):
        with zipfile.ZipFile(source) as old, zipfile.ZipFile(out, "w") as new:
            for name in old.namelist():
                data = inert.read(old, name)
                new.writestr(name, reemit(data) if name.endswith(".pkl") else data)
        return out.getvalue()
    for _ in range(5 if inert.is_legacy(path) else 1):
        start = source.tell()
        inert.Unpickler(source, {}).load()
        out.write(reemit(source.getvalue()[start : source.tell()]))
    return out.getvalue() + source.read()


def torch_loads(path):
    try:
        torch.load(path, weights_only=False)
    except Exception:
        return False
    return True


@pytest.mark.parametrize(
    "case", [case for case in sorted(HEALTHY) if any(map(is_a_pickle, case.rglob("*")))], ids=lambda case: case.name
)
def test_every_corpus_pickle_is_equal_apart_from_the_edit(tmp_path, case):
    for original in filter(is_a_pickle, sorted(case.rglob("*"))):
        path = shutil.copyfile(original, tmp_path / "alone")
        before, loaded = inert.flatten(inert.load(path)), torch_loads(path)
        (tmp_path / "emitted").write_bytes(with_its_pickles_emitted_again(path))
        assert inert.flatten(inert.load(tmp_path / "emitted")) == before
        if original.name.endswith("metadata") or not isinstance(run_json("get", path), dict):
            continue

        def difference(path=path, before=before):
            lines = difflib.unified_diff(before, inert.flatten(inert.load(path)), n=0, lineterm="")
            return [line for line in list(lines)[2:] if not line.startswith("@@")]

        run("set", path, "--add", "a new key=70000", "--in-place")
        assert sorted(difference()) == ["+'a new key'", "+70000", "+end", "+tuple"]
        assert torch_loads(path) == loaded
        run("set", path, "--delete", "a new key", "--in-place")
        assert difference() == []


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("protocol", [2, 4])
def test_values_keep_their_types(tmp_path, legacy, protocol):
    def saved(step, rate, name, flag):
        return {
            "int": step,
            "big": step**5,
            "float": rate,
            "flag": flag,
            "name": name,
            "bytes": name.encode(),
            "tuple": (rate, step),
            "size": torch.Size(range(len(name))),
            "numpy": [np.int32(step), np.float32(rate)],
            "array": (rate * np.arange(6).reshape(2, 3)).astype(">f4", order="F"),
            "tensor": torch.tensor(float(step)),
            "parameter": torch.nn.Parameter(torch.full((2,), rate)),
            "args": argparse.Namespace(dtype=torch.float16 if flag else torch.bfloat16, text="\ud800"),
        }

    path, wanted = tmp_path / "c.pt", saved(70000, 0.25, "größer", True)
    torch.save(saved(3, 0.5, "a", False), path, pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy)
    np.save(tmp_path / "a.npy", np.ascontiguousarray(wanted["array"], dtype=np.float64))
    edits = [
        "int=7e4",
        f"big={70000**5}",
        "float=.25",
        "flag=true",
        "name=größer",
        "bytes=größer",
        "tuple=(0.25, 70000)",
    ]
    edits += ["size=[0,1,2,3,4,5]", "numpy.0=70000", "numpy.1=0.25", f"array=@{tmp_path}/a.npy", "tensor=70000"]
    run("set", path, *edits, "parameter=[0.25, 0.25]", "args.dtype=fp16", "--in-place")
    found = load(path)
    assert repr(found) == repr(pickle.loads(pickle.dumps(wanted, protocol)))
    assert found["array"].flags.f_contiguous


def test_of_two_keys_that_share_an_object_only_one_changes(tmp_path):
    group, step, weight, name = {"lr": 0.1}, torch.tensor(3.0), torch.ones(2), "name"
    root = {
        "a": group,
        "b": group,
        "c": group,
        "steps": [step, step],
        "v": weight,
        "w": weight,
        name: name,
        "other": name,
    }
    root["self"] = root
    torch.save(root, tmp_path / "c.pt")
    assert (
        "under other keys"
        in run("set", tmp_path / "c.pt", "{a,b}.lr=0.5", "steps.0=9", "v=[2,3]", "name=x", "--in-place").stderr
    )
    found = load(tmp_path / "c.pt")
    assert found["a"] is found["b"] and found["self"] is found
    assert [found["a"], found["c"], found["name"], found["other"]] == [{"lr": 0.5}, {"lr": 0.1}, "x", "name"]
    assert [t.tolist() for t in (*found["steps"], found["v"], found["w"])] == [9, 3, [2, 3], [1, 1]]


def test_tied_weights_stay_tied_and_views_are_left_alone(tmp_path):
    base, weight = torch.arange(12.0).view(3, 4), torch.ones(2, 3)
    torch.save(
        {"base": base, "row": base[1], "embed": weight.detach(), "head": weight.detach(), "t": torch.zeros(3, 2).T},
        tmp_path / "c.pt",
    )
    assert (
        "tied to embed"
        in run("set", tmp_path / "c.pt", "row[1:]=-1", "head[0]=7", "t=[[1,2,3],[4,5,6]]", "--in-place").stderr
    )
    found = load(tmp_path / "c.pt")
    assert found["embed"].data_ptr() == found["head"].data_ptr() and found["embed"].tolist() == [[7] * 3, [1] * 3]
    assert torch.equal(found["base"], base) and found["row"].tolist() == [4, -1, -1, -1]
    assert found["t"].tolist() == [[1, 2, 3], [4, 5, 6]] and found["t"].stride() == (1, 2)


def test_a_view_that_is_set_keeps_its_other_values_when_its_base_is_set_too(tmp_path):
    base = torch.arange(12.0).view(3, 4)
    torch.save({"base": base, "row": base[1]}, tmp_path / "c.pt")
    run("set", tmp_path / "c.pt", "row[1:]=-1", "base[1,0]=9", "--in-place")
    found = load(tmp_path / "c.pt")
    assert (found["base"][1].tolist(), found["row"].tolist()) == ([9, 5, 6, 7], [4, -1, -1, -1])
    run("check", tmp_path / "c.pt")


@pytest.mark.parametrize("legacy", [False, True])
def test_deleting_renaming_adding_and_resizing_tensors(tmp_path, legacy):
    model = torch.nn.Sequential(torch.nn.Linear(300, 200), torch.nn.BatchNorm1d(4), torch.nn.Linear(2, 2))
    state = model.state_dict()
    torch.save({"state_dict": state, "epoch": 1}, tmp_path / "c.pt", _use_new_zipfile_serialization=not legacy)
    np.save(tmp_path / "w.npy", np.arange(5.0))
    flags = [
        "--delete",
        "0",
        "--rename",
        r"^1\.=>norm.",
        "--add",
        f"extra=@{tmp_path}/w.npy",
        f"2.bias:bf16=@{tmp_path}/w.npy",
    ]
    run("set", tmp_path / "c.pt", *flags, "--in-place")
    found = load(tmp_path / "c.pt")["state_dict"]
    wanted = {name.replace("1.", "norm."): tensor for name, tensor in state.items() if not name.startswith("0.")}
    wanted |= {"2.bias": torch.arange(5).bfloat16(), "extra": torch.arange(5).double()}
    assert (
        list(found) == list(wanted)
        and isinstance(found, collections.OrderedDict)
        and found._metadata == {name.replace("1", "norm"): entry for name, entry in state._metadata.items()}
    )
    assert_same(found, wanted)
    assert (tmp_path / "c.pt").stat().st_size < 10_000
    assert legacy or torch.load(tmp_path / "c.pt", weights_only=True)["epoch"] == 1


@pytest.mark.parametrize("protocol", range(6))
def test_a_bare_pickle(tmp_path, protocol):
    root = {"array": np.arange(5000.0), "tensor": torch.arange(3000), "args": argparse.Namespace(step=1)}
    (tmp_path / "c.pkl").write_bytes(pickle.dumps(root, protocol))
    run("set", tmp_path / "c.pkl", "array[1]=-1", "tensor[-1]=-1", "args.step=1000", "--in-place")
    found, root["array"][1], root["tensor"][-1] = pickle.loads((tmp_path / "c.pkl").read_bytes()), -1, -1
    assert np.array_equal(found["array"], root["array"]) and torch.equal(found["tensor"], root["tensor"])
    assert found["args"].step == 1000


@pytest.mark.parametrize("case", ["safetensors/transformers-sharded", "pytorch/transformers-sharded-bin"])
def test_transformers_loads_edited_shards(tmp_path, case):
    wanted = AutoModelForCausalLM.from_pretrained(CORPUS / case).state_dict()
    name = "model.layers.1.mlp.up_proj.weight"
    wanted[name] = torch.randn(wanted[name].shape).to(wanted[name].dtype)
    np.save(tmp_path / "w.npy", wanted[name].float().numpy())
    run("set", CORPUS / case, "--rename", "layers=>blocks", "--add", f"extra=@{tmp_path}/w.npy", "-o", tmp_path / "out")
    edit = f"{name.replace('layers', 'blocks')}=@{tmp_path}/w.npy"
    run("set", tmp_path / "out", edit, "--rename", "blocks=>layers", "--delete", "extra", "--in-place")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert_same(model.state_dict(), wanted)
    (index,) = (CORPUS / case).glob("*.index.json")
    assert json.loads((tmp_path / "out" / index.name).read_text()) == json.loads(index.read_text())


def test_safetensors_reads_edited_metadata(tmp_path):
    source = next((CORPUS / "safetensors/metadata").glob("*.safetensors"))
    run("set", source, "--add", "note=" + "long " * 30, "__metadata__.format=np", "-o", tmp_path / "out.safetensors")
    with safetensors.safe_open(source, "pt") as old, safetensors.safe_open(tmp_path / "out.safetensors", "pt") as new:
        assert new.metadata() == old.metadata() | {"note": "long " * 30, "format": "np"}
        assert_same({key: new.get_tensor(key) for key in new.keys()}, {key: old.get_tensor(key) for key in old.keys()})


def test_torch_loads_an_edited_distributed_checkpoint(tmp_path):
    source = next((CORPUS / "dcp/fsdp2-tp-2x2").rglob(".metadata")).parent
    name, shape = next(
        (row["name"], row["shape"]) for row in run_json("ls", source)["tensors"] if len(row["pieces"]) == 4
    )
    np.save(tmp_path / "w.npy", np.random.default_rng(0).normal(size=shape).astype(np.float32))
    run("set", source, f"{name}=@{tmp_path}/w.npy", "-o", tmp_path / "out")
    dcp_to_torch_save(source, tmp_path / "old.pt")
    dcp_to_torch_save(tmp_path / "out", tmp_path / "new.pt")
    old, new = (
        run_json("ls", tmp_path / file, "--view", "stored", "--sha256")["tensors"] for file in ("old.pt", "new.pt")
    )
    (changed,) = (b["name"] for a, b in zip(old, new, strict=True) if a["sha256"] != b["sha256"])
    assert (
        changed.endswith(name) and run_json("get", tmp_path / "new.pt", changed) == np.load(tmp_path / "w.npy").tolist()
    )


def test_plain_values_of_a_distributed_checkpoint(tmp_path):
    state = {
        "model": {"w": torch.ones(2)},
        "step": 3,
        "name": "a",
        "optim": {"lr": 0.1, "betas": (0.9, 0.99), "step": torch.tensor(3.0)},
    }
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    run("set", tmp_path, "*step=70000", "name=" + "x" * 200, "optim.lr=0.5", "optim.betas.1=0.5", "--in-place")
    found = copy.deepcopy(state)
    dcp.load(found, checkpoint_id=tmp_path, no_dist=True)
    optim = {"lr": 0.5, "betas": (0.9, 0.5), "step": torch.tensor(70000.0)}
    assert repr(found) == repr(state | {"step": 70000, "name": "x" * 200, "optim": optim})


def test_a_pickled_module_keeps_its_ties_and_its_optimizer(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3))
    model[1].weight = model[0].weight
    torch.save({"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1)}, tmp_path / "c.pt")
    run("set", tmp_path / "c.pt", "1.weight[...]=5", "--in-place")
    found = load(tmp_path / "c.pt")
    weight = found["model"][1].weight
    assert weight is found["model"][0].weight is found["optimizer"].param_groups[0]["params"][0]
    assert weight.tolist() == [[5, 5]] * 3


def test_module_versions_follow_a_rename(tmp_path):
    inner = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU(), torch.nn.BatchNorm1d(3))
    state = torch.nn.ModuleDict({"module": inner}).state_dict()
    torch.save(state, tmp_path / "c.pt")
    run("set", tmp_path / "c.pt", "--rename", r"^module\.=>", "--in-place")
    found = load(tmp_path / "c.pt")
    assert list(found) == list(inner.state_dict()) and found._metadata == inner.state_dict()._metadata
