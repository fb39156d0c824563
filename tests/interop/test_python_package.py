"""The Python package against torch, transformers and Jupyter, and as a wheel."""

import argparse
import json
import pickle
import re
import subprocess
import sys
import warnings

import nbclient
import nbformat
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from support import CORPUS, NOT_FOR_TORCH, REPOSITORY, assert_same, raw

import ckpt

# torch refuses a bare pickle and TorchScript, and a ShardedTensor outside its job.
NOT_TORCHS = "Invalid magic number|TorchScript archives|process group"


class Lenient:
    """The `pickle` module, with an empty class for each of the project or framework that saved a file."""

    @staticmethod
    def load(file, **options):
        return Lenient.Unpickler(file, **options).load()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.split(".")[0] not in ("project", "megatron"):
                return super().find_class(module, name)
            return type(name, (), {"__new__": lambda cls, *args: object.__new__(cls), "__setitem__": setattr})


def torch_files():
    """Each file that may be torch's, in a case with no fault."""
    for expected in sorted(CORPUS.glob("*/*/expected.json")):
        if "fault" not in json.loads(expected.read_text()) and expected.parents[1].name not in NOT_FOR_TORCH:
            files = sorted(path for path in expected.parent.rglob("*") if path.is_file())
            starts = [path for path in files if path.read_bytes()[:2] in (b"PK", b"\x80\x02", b"\x80\x04", b"\x80\x05")]
            if starts := [path for path in starts if path.suffix not in (".npz", ".distcp")]:
                yield pytest.param(starts, id=str(expected.parent.relative_to(CORPUS)))


def assert_equal(ours, theirs, path, seen):
    """The same types and values all the way down, but that a class of another package is an `Object`."""
    if (id(ours), id(theirs)) in seen:
        return
    seen[id(ours), id(theirs)] = ours, theirs
    if isinstance(ours, ckpt.Object):
        assert type(theirs).__module__ not in ("builtins", "collections", "numpy") or callable(theirs), path
        assert type(theirs) not in (torch.Tensor, torch.nn.Parameter), path
        fields = theirs if isinstance(theirs, dict) else getattr(theirs, "__dict__", {})
        hooks = "__getstate__", "__reduce_ex__", "__reduce__"
        if all(getattr(type(theirs), hook) is getattr(object, hook) for hook in hooks) and fields:
            assert fields.keys() == ours.keys(), path
        for key in fields.keys() & ours.keys():
            assert_equal(ours[key], fields[key], f"{path}.{key}", seen)
    elif isinstance(ours, ckpt.Symbol):
        assert callable(theirs) and ours.endswith(theirs.__name__), path
    elif isinstance(theirs, torch.Tensor):
        facts = [(type(t), t.dtype, t.shape, t.layout, t.requires_grad, vars(t).keys()) for t in (ours, theirs)]
        assert facts[0] == facts[1], path
        if theirs.is_quantized:
            ours, theirs = ours.dequantize(), theirs.dequantize()
        assert raw(ours.to_dense()) == raw(theirs.to_dense()), path
    else:
        assert type(ours) is type(theirs), path
        if isinstance(theirs, dict):
            assert_equal(list(ours), list(theirs), f"{path} keys", seen)
            assert_equal(getattr(ours, "__dict__", None), getattr(theirs, "__dict__", None), path, seen)
            for key, a, b in zip(theirs, ours.values(), theirs.values(), strict=True):
                assert_equal(a, b, f"{path}.{key}", seen)
        elif isinstance(theirs, argparse.Namespace):
            assert_equal(vars(ours), vars(theirs), path, seen)
        elif isinstance(theirs, list | tuple):
            for at, (a, b) in enumerate(zip(ours, theirs, strict=True)):
                assert_equal(a, b, f"{path}.{at}", seen)
        elif isinstance(theirs, np.ndarray):
            np.testing.assert_array_equal(ours, theirs, strict=True, err_msg=path)
        else:
            assert ours == theirs or ours != ours and theirs != theirs, path


def assert_alike(array, tensor, path, seen):
    """What `load` gives for NumPy, against what it gives for torch."""
    if id(array) in seen:
        return
    seen.add(id(array))
    if isinstance(tensor, torch.Tensor):
        if tensor.dtype != torch.float4_e2m1fn_x2:
            dense = tensor.int_repr() if tensor.is_quantized else tensor.to_dense()
            assert (array.shape, array.tobytes()) == (dense.shape, raw(dense)), path
    elif isinstance(tensor, dict | list | tuple):
        items = [value.values() if isinstance(value, dict) else value for value in (array, tensor)]
        for at, (a, b) in enumerate(zip(*items, strict=True)):
            assert_alike(a, b, f"{path}.{at}", seen)


@pytest.mark.parametrize("files", list(torch_files()))
def test_load_equals_torch_load(files):
    warnings.simplefilter("ignore")
    for path in files:
        ours = ckpt.load(path, "torch")
        assert_alike(ckpt.load(path), ours, path.name, set())
        try:
            # Through a handle, since torch takes a name that ends in .safetensors at its word.
            with open(path, "rb") as file:
                theirs = torch.load(file, map_location="cpu", weights_only=False, pickle_module=Lenient)
        except Exception as error:
            assert re.search(NOT_TORCHS, str(error)), path
        else:
            assert_equal(ours, theirs, path.name, {})


def test_a_state_dict_loads_into_a_model():
    run = REPOSITORY / "examples/tiny-llama-zero2"
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(run))
    checkpoint = ckpt.open(run)
    model.load_state_dict(checkpoint.state_dict(framework="torch"))
    assert torch.equal(model.lm_head.weight, checkpoint["lm_head.weight"].torch())


def test_load_file_stands_in_for_safetensors():
    for path in [*(CORPUS / "safetensors/dtypes").glob("*.safetensors"), *CORPUS.glob("safetensors/scalars*/*.safe*")]:
        wanted = safetensors.torch.load_file(path)
        assert_same(ckpt.torch.load_file(path), wanted)
        assert_same(ckpt.load_file(path, device="cpu"), wanted)
    with ckpt.safe_open(CORPUS / "gguf/mixtral-q3-k-l", framework="pt", device="meta") as file:
        part = file.get_slice("token_embd.weight")[1:3, None]
        assert (part.device.type, part.shape[:2], part.dtype) == ("meta", (2, 1), torch.float32)


def test_an_edit_takes_torchs_tensors(tmp_path):
    torch.save({"w": torch.zeros(2, 3, dtype=torch.bfloat16)}, tmp_path / "a.pt")
    new = torch.arange(6.0, requires_grad=True).bfloat16().reshape(3, 2).T
    ckpt.edit(tmp_path / "a.pt", {"w": new}, in_place=True)
    assert torch.equal(torch.load(tmp_path / "a.pt")["w"], new)


@pytest.mark.parametrize("path", sorted((REPOSITORY / "examples").glob("*.ipynb")), ids=lambda path: path.stem)
def test_the_notebooks_run(path):
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": path.parent}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("<svg" in output.get("data", {}).get("text/html", "") for output in outputs)


def test_the_wheel_runs_the_readmes_example_with_no_torch(tmp_path):
    build = [sys.executable, "-m", "maturin", "build", "--quiet", "--strip", "--out", tmp_path]
    subprocess.run(build, cwd=REPOSITORY, check=True)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    (tmp_path / "examples").symlink_to(REPOSITORY / "examples")

    def run(program, *args):
        done = subprocess.run([tmp_path / "venv/bin" / program, *args], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("pip", "install", next(tmp_path.glob("*-abi3-*.whl")))
    installed = {package["name"] for package in json.loads(run("pip", "list", "--format", "json"))}
    assert installed - {"pip", "setuptools"} == {"ckpt-rs", "ml_dtypes", "numpy"}
    run("python", "-c", re.search(r"```python\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.DOTALL)[1])
    assert run("ckpt", "get", "examples/tiny-llama-zero2", "global_steps") == "20\n"
    assert list(tmp_path.glob("venv/lib/*/site-packages/ckpt/py.typed"))
