import hashlib
import json
import multiprocessing
import pickle
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import ckpt

pytestmark = pytest.mark.filterwarnings("ignore::ckpt.CheckpointWarning")

CASES = {
    f"{path.parent.parent.name}/{path.parent.name}": case
    for path in sorted((Path(__file__).parents[1] / "corpus").glob("*/*/expected.json"))
    if "fault" not in (case := json.loads(path.read_text())) and "model" in case
}


@pytest.mark.parametrize("name", CASES)
def test_arrays_have_the_producers_bytes(corpus, name):
    checkpoint = ckpt.open(corpus / name / CASES[name]["open"])
    arrays = checkpoint.state_dict()
    for key, wanted in CASES[name]["model"].items():
        tensor, array = checkpoint[key], arrays[key]
        assert (tensor.dtype, list(tensor.shape), array.shape) == (wanted["dtype"], wanted["shape"], tensor.shape)
        if array.nbytes == tensor.nbytes:
            assert hashlib.sha256(array.tobytes()).hexdigest() == wanted["sha256"], key


def test_it_is_a_read_only_mapping(run):
    checkpoint = ckpt.open(run)
    assert isinstance(checkpoint, Mapping) and len(checkpoint) == 39
    assert "lm_head.weight" in checkpoint and "global_steps" not in checkpoint and checkpoint.get("nothing") is None
    with pytest.raises(TypeError):
        checkpoint["a"] = 1
    with pytest.raises(KeyError, match="lm_head.weight"):
        checkpoint["lm_head.wieght"]
    with pytest.raises(KeyError, match="get_value"):
        checkpoint["global_steps"]
    assert "lm_head.weight.exp_avg" in ckpt.open(run, view="optimizer")
    assert len(ckpt.open(run, view="stored")) == checkpoint.info().stored_tensor_count


@pytest.mark.parametrize(
    "index",
    [
        *(np.s_[0], np.s_[-1, 2], np.s_[1, 2, 3], np.s_[::-1, 1:, ::2], np.s_[..., 1], np.s_[None, 0, ..., None]),
        *(np.s_[()], np.s_[...], np.s_[5:2], np.s_[np.int64(1), :99], np.s_[[2, 0]], np.s_[:, [1], 0], np.s_[True]),
        np.s_[: 10**30],
    ],
    ids=str,
)
def test_indexing_is_numpys(tmp_path, index):
    array = np.arange(60, dtype=np.int16).reshape(3, 4, 5)
    np.save(tmp_path / "a.npy", array)
    found = ckpt.open(tmp_path / "a.npy")[""][index]
    assert type(found) is type(array[index])
    np.testing.assert_array_equal(found, array[index], strict=True)


def test_a_slice_reads_only_itself(huge):
    tensor = ckpt.open(huge)["w"]
    assert tensor[-1, :5].tolist() == [0] * 5
    with pytest.raises(IndexError):
        tensor[0, 1024]
    assert "too large" in tensor._repr_html_()


def test_comparisons_are_right_or_refused(run):
    checkpoint = ckpt.open(run)
    tensor = checkpoint["lm_head.weight"]
    assert tensor.dtype == "F32" and tensor.dtype == np.float32 and tensor.dtype not in (np.float64, "F16", None)
    assert tensor == checkpoint["lm_head.weight"]
    for mistake in lambda: tensor == 0, lambda: bool(tensor), lambda: bool(ckpt.diff(run, run)):
        with pytest.raises((TypeError, ValueError)):
            mistake()


def test_a_file_that_is_overwritten_is_not_read(tmp_path):
    path = tmp_path / "last.npy"
    np.save(path, np.zeros(4))
    checkpoint = ckpt.open(path)
    checkpoint[""].numpy()
    time.sleep(0.02)
    np.save(path, np.ones((2, 4)))
    with pytest.raises(OSError, match="changed"):
        checkpoint[""].numpy()


def test_narrow_floats_are_ml_dtypes(corpus):
    kinds = {tensor.dtype: np.asarray(tensor).dtype for tensor in ckpt.open(corpus / "safetensors/dtypes").values()}
    assert (kinds["BF16"], kinds["F8_E4M3"]) == (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn)
    six_bits = ckpt.open(corpus / "safetensors/six-bit-floats")
    for row in six_bits.ls(values=4):
        array = six_bits[row.name].numpy()
        assert array.itemsize == 1 and array.astype(float).ravel()[:4].tolist() == row.values


def test_onnx_arrays_of_four_bits(corpus):
    folder = corpus / "onnx/four-bits"
    checkpoint = ckpt.open(folder / "model.onnx")
    kinds = {"I4": ml_dtypes.int4, "U4": ml_dtypes.uint4, "F4": ml_dtypes.float4_e2m1fn}
    cases = json.loads((folder / "expected.json").read_text())["includes"]
    del cases["scale"]
    for name, wanted in cases.items():
        tensor, array = checkpoint[name], checkpoint[name].numpy()
        assert (array.dtype, list(array.shape)) == (kinds[wanted["dtype"]], wanted["shape"])
        assert tensor.dtype == array.dtype
        codes = np.pad(array.view(np.uint8).ravel() & 15, (0, array.size % 2))
        assert hashlib.sha256(codes[::2] | codes[1::2] << 4).hexdigest() == wanted["sha256"], name
        assert tensor[1, 1:4].tolist() == array[1, 1:4].astype(float).tolist()


def test_quantized_weights_are_decoded(corpus, tmp_path):
    for case in "gguf/types-k-quants", "quantized/awq-gemm/model":
        ckpt.convert(corpus / case, tmp_path / "plain.safetensors", dequantize=True, dtype=np.float32, force=True)
        checkpoint = ckpt.open(corpus / case, dequantize=case.startswith("quantized"))
        for name, wanted in safetensors.numpy.load_file(tmp_path / "plain.safetensors").items():
            np.testing.assert_array_equal(checkpoint[name].numpy(), wanted)


def test_values(run):
    checkpoint = ckpt.open(run)
    assert checkpoint.get_value("global_steps") == 20
    assert set(checkpoint.get_value("*.state.*.step").values()) == {20}
    subtree = checkpoint.get_value("module")
    copy = pickle.loads(pickle.dumps(subtree["lm_head.weight"]))
    assert copy.shape == (64, 16) and (copy.numpy() == subtree["lm_head.weight"].numpy()).all()


def test_safe_open_agrees_with_safetensors(corpus):
    path = next((corpus / "safetensors/metadata").glob("*.safetensors"))
    with ckpt.safe_open(path, framework="np") as ours, safetensors.safe_open(path, framework="np") as theirs:
        assert (ours.keys(), ours.offset_keys()) == (theirs.keys(), theirs.offset_keys())
        assert ours.metadata() == theirs.metadata()
        for name in theirs.keys():
            np.testing.assert_array_equal(ours.get_tensor(name), theirs.get_tensor(name), strict=True)
            np.testing.assert_array_equal(ckpt.load_file(path)[name], theirs.get_tensor(name), strict=True)
            a, b = ours.get_slice(name), theirs.get_slice(name)
            assert (a.get_shape(), a.get_dtype()) == (b.get_shape(), b.get_dtype())
            if b.get_shape():
                np.testing.assert_array_equal(a[:1], b[:1], strict=True)


def test_errors_are_also_pythons(corpus, tmp_path):
    with pytest.raises(FileNotFoundError) as missing:
        ckpt.open(tmp_path / "nothing.pt")
    copy = pickle.loads(pickle.dumps(missing.value))
    assert isinstance(copy, ckpt.MissingFileError) and str(copy) == str(missing.value)
    assert (copy.kind, copy.filename) == ("missing-file", str(tmp_path / "nothing.pt"))
    with pytest.raises(ValueError, match="view is one of"):
        ckpt.open(corpus / "pytorch/tied", view="weights")
    with pytest.warns(ckpt.CheckpointWarning, match="truncated"):
        cut = ckpt.open(corpus / "damaged/truncated-safetensors-data")
    for read in cut.state_dict, lambda: ckpt.load(cut.path), lambda: ckpt.load_file(cut.path):
        with pytest.raises(ckpt.DamagedError):
            read()
    with pytest.raises(ckpt.DamagedError, match="CRC"):
        ckpt.load(corpus / "damaged/flipped-storage-byte")


def total(checkpoint):
    return checkpoint["lm_head.weight"].stats().l2, float(checkpoint.state_dict()["lm_head.weight"].sum())


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_it_works_in_a_worker(run, monkeypatch, method):
    monkeypatch.chdir(run.parent)
    checkpoint = ckpt.open("run")
    wanted = total(checkpoint)
    monkeypatch.chdir("/")
    (run / "latest").write_text("a-later-save")
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply(total, [checkpoint]) == wanted


def test_torch_is_never_imported_unasked_nor_numpy_by_the_command(run):
    program = """
import sys, ckpt, ckpt.__main__
assert "numpy" not in sys.modules
ckpt.open(sys.argv[1])._repr_html_(), ckpt.load(sys.argv[1]), ckpt.load(sys.argv[2])
assert "torch" not in sys.modules and "deepspeed" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, run, next(run.glob("*/*model_states.pt"))], check=True)
