"""`save_file`, with NumPy. tests/interop/test_save_file.py has torch and transformers."""

import json
import pickle
import shutil
import subprocess
import sys
import warnings

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import ckpt
from ckpt.numpy import load_file, save_file

# The corpus's tiny tokenizer gets warnings on its way to a GGUF.
pytestmark = pytest.mark.filterwarnings("error::ckpt.CheckpointWarning", "ignore:.*tokenizer.*llama.cpp")

NORM, UP = "model.norm.weight", "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def llama(corpus, tmp_path):
    return shutil.copytree(corpus / "hf-and-gguf/llama/hf", tmp_path / "llama")


def assert_same(found, wanted):
    assert sorted(found) == sorted(wanted)
    for name, array in wanted.items():
        array = np.asarray(array, array.dtype.newbyteorder("=") if array.dtype.byteorder == ">" else None)
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == array.tobytes(), name


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_takes_the_arguments_of_safetensors(tmp_path):
    path = tmp_path / "a.safetensors"
    path.write_text("it is replaced")
    kinds = "? u1 i1 u2 i2 u4 i4 u8 i8 f2 f4 f8 c8".split()
    arrays = {kind: np.arange(6).reshape(2, 3).astype(kind) for kind in kinds}
    save_file(tensor_dict=arrays, filename=path, metadata={"note": "é"})
    assert_same(safetensors.numpy.load_file(path), arrays)
    assert safetensors.safe_open(path, "np").metadata() == {"note": "é", "format": "pt"}


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "a.npz", "folder"])
def test_views_are_saved_as_they_read(tmp_path, name):
    base = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
    views = {
        "transposed": base.transpose(2, 0, 1),
        "sliced": base[1:3, ::2, 1],
        "reversed": base[::-1, 1:, ::-2],
        "broadcast": np.broadcast_to(base[0, 0], (3, 6)),
        "windows": np.lib.stride_tricks.sliding_window_view(base[0, 0], 3),
        "big-endian": base.astype(">f4")[0].T,
        "field": np.array([(1, 2.5), (3, 4.5)], "u1,f4")["f1"],
        "empty": base[:, :0],
        "no axes": base[1, 2, 3, ...],
        "scalar": np.int16(-7),
    }
    save_file(views, tmp_path / name)
    assert_same(load_file(tmp_path / name), views)


def test_narrow_types(tmp_path):
    path, values = tmp_path / "a.safetensors", np.array([[0, 1, -2], [3, -4, 6]])
    kinds = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
    arrays = {kind.__name__: values.astype(kind).T for kind in kinds}
    save_file(arrays | {"int4": values.astype(ml_dtypes.int4)}, path)
    assert_same(load_file(path), arrays | {"int4": values.astype(np.int8)})
    assert ckpt.open(path)["float4_e2m1fn"].nbytes == 3


def test_a_tie_stays_one_where_the_format_has_them(tmp_path):
    square = np.arange(9.0).reshape(3, 3)
    arrays = {"a": square, "b": square[:], "transposed": square.T, "copy": square.copy()}
    save_file(arrays, tmp_path / "a.pt")
    loaded = ckpt.load(tmp_path / "a.pt")
    assert [name for name in loaded if loaded[name] is loaded["a"]] == ["a", "b"]
    assert_same(loaded, arrays)
    save_file(arrays, tmp_path / "a.safetensors")
    assert_same(safetensors.numpy.load_file(tmp_path / "a.safetensors"), arrays)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("", {"max_shard_size": "20kB", "dtype": "f32"}),
        ("", {"format": "dcp"}),
        ("", {"quantize": "int8"}),
        ("", {"layers": [1], "as_": "hf"}),
        ("a.pt", {}),
        ("a.gguf", {"quantize": "Q8_0"}),
    ],
    ids=str,
)
def test_it_writes_the_bytes_that_convert_writes(llama, tmp_path, name, options):
    ckpt.convert(llama, tmp_path / "converted" / name, **options)
    model = ckpt.open(llama)
    save_file({**model, UP: model[UP].numpy()}, tmp_path / "mixed" / name, **options)
    save_file(model.state_dict(), tmp_path / "arrays" / name, config=llama, **options)
    assert contents(tmp_path / "converted") == contents(tmp_path / "mixed") == contents(tmp_path / "arrays") != {}


def test_the_config_follows_how_the_source_was_opened(corpus, tmp_path):
    source = corpus / "quantized/awq-gemm/model"
    ckpt.convert(source, tmp_path / "converted", dequantize=True)
    save_file(ckpt.open(source, dequantize=True), tmp_path / "saved")
    assert contents(tmp_path / "converted") == contents(tmp_path / "saved")


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "a.npz", "a.gguf", "shards/", "dcp/"])
def test_it_saves_over_its_source(llama, tmp_path, name):
    path = f"{tmp_path}/{name}"
    options = {"a.gguf": {"as_": "llama.cpp"}, "shards/": {"max_shard_size": "20kB"}, "dcp/": {"format": "dcp"}}
    options = options.get(name, {})
    ckpt.convert(llama, path, dtype="f32", **options)
    model = ckpt.open(path)
    for _ in range(2):
        before, (first, *_, last) = model.state_dict(), model
        save_file({**model, first: before[first] + 1, last: before[last] * 2}, path, **options)
        wanted = before | {first: before[first] + 1, last: before[last] * 2}
        assert_same(load_file(path), wanted)
        assert_same(model.state_dict(), wanted)
    assert ckpt.check(path).sound


def test_over_its_own_folder_the_config_follows_and_old_shards_go(llama, tmp_path):
    folder = tmp_path / "shards"
    ckpt.convert(llama, folder, max_shard_size="20kB")
    (folder / "README.md").write_text("stays")
    save_file(ckpt.open(folder), folder, dtype="f64", layers=[0])
    assert {path.name for path in folder.iterdir()} == {path.name for path in llama.iterdir()} | {"README.md"}
    config = json.loads((folder / "config.json").read_text())
    assert (config.get("dtype") or config["torch_dtype"], config["num_hidden_layers"]) == ("float64", 1)


def test_a_pipeline_is_saved_over_itself(corpus, tmp_path):
    original = corpus / "safetensors/diffusers-pipeline"
    folder = shutil.copytree(original, tmp_path / "pipeline")
    pipeline = ckpt.open(folder)
    name = next(name for name in pipeline if name.startswith("vqvae."))
    save_file({**pipeline, name: pipeline[name].numpy() + 1}, folder)
    assert [change.name for change in ckpt.diff(original, folder).changed] == [name]
    assert contents(original).keys() == contents(folder).keys()


def test_old_weights_that_a_loader_would_prefer_get_a_warning(llama):
    with pytest.warns(ckpt.CheckpointWarning, match="also has model.safetensors"):
        save_file(ckpt.open(llama), llama, format="pytorch")


@pytest.mark.parametrize(
    "state",
    [
        {"state_dict": {"w": np.ones(2)}, "optimizer": {"m": np.ones(2)}},
        {"w": np.ones(2), "epoch": 3},
        {"G": {"w": np.ones(2)}, "D": {"w": np.ones(2), "steps": 5}},
        {"G": {"w": np.ones(2)}, "D": {"w": np.ones(2)}},
        [np.ones(2), 7],
    ],
)
def test_a_source_that_holds_more_than_the_model_is_not_replaced(tmp_path, state):
    path = tmp_path / "training.pt"
    path.write_bytes(saved := pickle.dumps(state))
    large = tmp_path / "large.safetensors"
    save_file({"large": np.ones(100)}, large)
    with warnings.catch_warnings(action="ignore"):
        for others in {}, ckpt.open(large):
            with pytest.raises(ckpt.ExistsError, match="the rest would be lost"):
                save_file({**others, **ckpt.open(path)}, path)
    assert path.read_bytes() == saved


@pytest.mark.parametrize("case", ["quantized", "sparse"])
def test_the_scales_and_indices_within_torch_s_tensors_are_not_lost(corpus, tmp_path, case):
    path = shutil.copy(corpus / "pytorch" / case / "model.pt", tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ckpt.ExistsError, match="the rest would be lost"):
        save_file(ckpt.open(path), path)
    assert contents(tmp_path) == before


def test_a_source_that_was_opened_at_a_root_is_not_replaced(tmp_path):
    path, large = tmp_path / "a.safetensors", tmp_path / "large.safetensors"
    save_file({"encoder.w": np.ones(2), "decoder.w": np.ones(2)}, path)
    save_file({"large": np.ones(100)}, large)
    before = contents(tmp_path)
    for others in {}, ckpt.open(large):
        with pytest.raises(ckpt.ExistsError, match="the rest would be lost"):
            save_file({**others, **ckpt.open(path, root="encoder")}, path)
    assert contents(tmp_path) == before


def test_a_variant_does_not_replace_the_main_weights(corpus, tmp_path):
    folder = shutil.copytree(corpus / "safetensors/diffusers-pipeline/unet", tmp_path / "unet")
    before, half = contents(folder), ckpt.open(folder, variant="fp16")
    with pytest.raises(ckpt.ExistsError, match="name the variant's file"):
        save_file(half, folder)
    assert contents(folder) == before
    name = next(iter(half))
    changed = half[name].numpy() + 1
    save_file({**half, name: changed}, folder / "diffusion_pytorch_model.fp16.safetensors")
    assert np.array_equal(ckpt.open(folder, variant="fp16")[name].numpy(), changed)


def test_one_shard_does_not_replace_all_of_them(llama, tmp_path):
    folder = tmp_path / "shards"
    ckpt.convert(llama, folder, max_shard_size="20kB")
    before = contents(folder)
    with pytest.raises(ckpt.ExistsError, match="the others would be lost"):
        save_file(ckpt.open(min(folder.glob("*.safetensors"))), folder)
    assert contents(folder) == before
    save_file(ckpt.open(llama / "model.safetensors"), llama)


def test_a_refusal_or_a_dry_run_leaves_its_source(llama):
    before, model = contents(llama), ckpt.open(llama)
    with pytest.raises(ckpt.RequestError, match="contradict"):
        save_file({**model, NORM: np.ones(3, np.float32)}, llama, as_="hf")
    with pytest.raises(FileExistsError, match="force=True"):
        save_file(model, llama, force=False)
    assert not save_file({**model, NORM: model[NORM].numpy() + 1}, llama, dry_run=True).complete
    assert contents(llama) == before


def test_the_larger_source_gives_the_config_and_the_metadata(llama, tmp_path):
    donor, out = tmp_path / "donor.safetensors", tmp_path / "out"
    save_file(ckpt.open(llama), llama, {"of": "llama"})
    model = ckpt.open(llama)
    save_file({"w": model[NORM].numpy() * 3}, donor, {"of": "donor"})
    rest = {name: model[name] for name in model if name != NORM}
    save_file({NORM: ckpt.open(donor)["w"], **rest}, out)
    assert (out / "tokenizer.model").read_bytes() == (llama / "tokenizer.model").read_bytes()
    assert ckpt.safe_open(out, "np").metadata()["of"] == "llama"
    assert [change.name for change in ckpt.diff(llama, out).changed] == [NORM]


def test_metadata_is_written_or_there_is_a_warning(corpus, tmp_path):
    save_file(ckpt.open(corpus / "hf-and-gguf/llama/f16.gguf"), tmp_path / "a.gguf", {"general.name": "mine"})
    saved = ckpt.open(tmp_path / "a.gguf")
    assert (saved.get_value("general.name"), saved.get_value("general.architecture")) == ("mine", "llama")
    with pytest.warns(ckpt.CheckpointWarning, match="no place for the metadata"):
        save_file({"a": np.ones(1)}, tmp_path / "a.pt", {"note": "lost"})


@pytest.mark.parametrize(
    ("tensors", "options", "error", "words"),
    [
        ([np.ones(1)], {}, TypeError, "expected a mapping"),
        ({1: np.ones(1)}, {}, TypeError, "name is a str"),
        ({"w": [1.0]}, {}, TypeError, "'w' is a list"),
        ({"w": np.array(["text"], object)}, {}, ValueError, "in the tensor 'w'"),
        ({"w": np.ones(4, ml_dtypes.float6_e2m3fn)}, {}, ckpt.UnsupportedError, "F6_E2M3"),
        ({}, {}, ckpt.RequestError, "no tensors"),
        ({"w": np.ones(1)}, {"metadata": {"step": 1}}, TypeError, "metadata"),
        ({"w": np.ones(1)}, {"resume": True}, TypeError, r"save_file\(\) got an unexpected"),
    ],
)
def test_what_cannot_be_saved_is_refused(tmp_path, tensors, options, error, words):
    with pytest.raises(error, match=words):
        save_file(tensors, tmp_path / "a.safetensors", **options)
    assert not list(tmp_path.iterdir())


def test_a_damaged_source_is_refused(corpus, tmp_path):
    with pytest.warns(ckpt.CheckpointWarning):
        cut = ckpt.open(corpus / "damaged/truncated-safetensors-data")
    with pytest.raises(ckpt.DamagedError):
        save_file(cut, tmp_path / "a.safetensors")


def test_neither_a_lazy_tensor_nor_a_view_is_held_in_memory(tmp_path):
    size = 192 << 20
    header = b'{"lazy":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}}' % (size, size)
    with open(tmp_path / "a.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + size)
    program = r"""
import re, sys, numpy, ckpt.numpy
def peak():
    return int(re.search(r"VmHWM:\s+(\d+)", open("/proc/self/status").read())[1]) << 10
tensors = {**ckpt.open("a.safetensors"), "view": numpy.ones((2, int(sys.argv[1])), "u1").reshape(-1, 1 << 17)[::2]}
before = peak()
ckpt.numpy.save_file(tensors, "b.safetensors", threads=2)
print(peak() - before)
"""
    growth = subprocess.check_output([sys.executable, "-c", program, str(size)], cwd=tmp_path)
    assert int(growth) < size // 3 and (tmp_path / "b.safetensors").stat().st_size > 2 * size
