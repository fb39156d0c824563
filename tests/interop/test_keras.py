"""HDF5 files held against h5py, and Keras's files against Keras on its torch backend."""

import json
import os
import random
import zipfile

os.environ["KERAS_BACKEND"] = "torch"

import h5py
import keras
import numpy as np
import pytest
import safetensors.torch
import torch
from arrays import described, listed, sample
from support import hashes, run, run_json

NAMES = "float16 float32 float64 int8 uint8 int16 uint16 int32 uint32 int64 uint64 bool complex64 complex128".split()
VERSIONS = ["earliest", "v108", "v110", "latest"]


def read_by_h5py(path):
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        return {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}


def add_random_dataset(file, name, rng, choose):
    shape = tuple(choose.choice([1, 2, 5, 17]) for _ in range(choose.randrange(4)))
    array = sample(rng, choose.choice(NAMES), shape)
    if choose.random() < 0.2:
        array = array.astype(array.dtype.newbyteorder(">"))
    options = {}
    if shape and choose.random() < 0.8:
        options = {
            "chunks": tuple(choose.randint(1, size) for size in shape),
            "maxshape": tuple(choose.choice([size, size, 3 * size, None]) for size in shape),
            "compression": choose.choice([None, "gzip", "lzf"]),
            "shuffle": choose.random() < 0.4,
            "fletcher32": choose.random() < 0.3,
        }
    if array.dtype.kind in "fi" and choose.random() < 0.5:
        options["fillvalue"] = 7
    dataset = file.create_dataset(name, shape, array.dtype, **options)
    part = choose.choice([..., ..., tuple(slice(size // 2, None) for size in shape), None])
    if part is not None:
        dataset[part] = array[part]


@pytest.mark.parametrize("seed", range(12))
def test_random_files(tmp_path, seed):
    rng, choose, path = np.random.default_rng(seed), random.Random(seed), tmp_path / "arrays.h5"
    options = {"libver": VERSIONS[seed % 4], "userblock_size": 1024 * (seed % 3 == 1), "track_order": seed > 7}
    with h5py.File(path, "w", **options) as file:
        for at in range(60):
            add_random_dataset(file, "/".join([*choose.choices("ab", k=at % 3), f"é{at}"]), rng, choose)
    assert listed(path) == described(read_by_h5py(path))


@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_large_indexes_groups_and_attributes(tmp_path, version):
    rng, path = np.random.default_rng(0), tmp_path / "arrays.h5"
    with h5py.File(path, "w", libver=version) as file:
        for name, limits in {"fixed": (70, 50), "one": (70, None), "two": (None, None)}.items():
            for compression in (None, "gzip"):
                options = {"chunks": (1, 1), "maxshape": limits, "compression": compression}
                file.create_dataset(f"{name}-{compression}", data=sample(rng, "int16", (70, 50)), **options)
        paged = file.create_dataset("paged", (300_000,), "u1", chunks=(1,), maxshape=(None,))
        paged[::9973] = 5
        file.create_dataset("long", data=sample(rng, "float32", (3, 700, 1001)), chunks=(2, 600, 1000))
        file["type"] = np.dtype("f4")
        file.create_dataset("of_a_named_type", data=np.ones(3), dtype=file["type"])
        for at in range(2500):
            file[f"many/{'w' * 200}{at}"] = np.int16(at)
        attributes = {f"a{at}": at for at in range(20)} | {"text": "é" * 5000}
        file.attrs.update(attributes | {"fixed": np.bytes_("x" * 9000)})
    assert listed(path) == described(read_by_h5py(path))
    assert run_json("get", path, "__metadata__") == attributes | {"fixed": "x" * 9000}


@pytest.mark.parametrize("options", [{"fletcher32": True}, {"compression": "gzip"}])
def test_a_corrupt_chunk_is_named(tmp_path, options):
    path = tmp_path / "arrays.h5"
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("w", data=np.random.default_rng(0).random(500), chunks=(100,), **options)
        offset = dataset.id.get_chunk_info(2).byte_offset
    flip(path, offset + 300)
    assert "w: the data is corrupt" in run("check", path, code=1).stdout


def test_values_in_other_files_are_not_read(tmp_path):
    path, other = tmp_path / "arrays.h5", tmp_path / "other.bin"
    other.write_bytes(bytes(8))
    with h5py.File(path, "w") as file:
        file.create_dataset("outside", (8,), "u1", external=[(other, 0, 8)])
        file["link"], file["soft"] = h5py.ExternalLink("more.h5", "/"), h5py.SoftLink("/outside")
        file["loop"] = file["/"]
    assert "other files" in run("get", path, "outside", code=2).stderr
    assert "left out: link, loop, soft" in run("ls", path).stderr


def test_compressed_chunks_that_are_too_many_to_keep_side_by_side(tmp_path):
    array, path = np.arange(9 << 20, dtype=np.int32).reshape(96, -1), tmp_path / "arrays.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("wide", data=array, chunks=(96, 5000), fletcher32=True)
    assert listed(path) == described({"wide": array})


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 4
    path.write_bytes(data)


def network(dtype="float32", width=8):
    keras.backend.clear_session()
    layers = [
        keras.Input((9, 9, 3)),
        keras.layers.Conv2D(width, (3, 2), dtype=dtype),
        keras.layers.DepthwiseConv2D(3, dtype=dtype),
        keras.layers.Dense(width, dtype=dtype),
    ]
    return keras.Sequential(layers)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_way_of_saving_has_the_models_weights(tmp_path, dtype):
    model = network(dtype)
    model.compile("adam", "mean_squared_error")
    model.optimizer.build(model.trainable_variables)
    wanted = sorted(described(dict(enumerate(model.get_weights()))).values())
    (tmp_path / "shards").mkdir()
    model.save(tmp_path / "model.keras")
    model.save(tmp_path / "folder", zipped=False)
    model.save_weights(tmp_path / "model.weights.h5")
    model.save_weights(tmp_path / "shards/model.weights.json", max_shard_size=700 / 2**30)
    for name in ("model.keras", "folder", "model.weights.h5", "shards", "shards/model.weights.json"):
        assert sorted(hashes(tmp_path / name).values()) == wanted, name
        assert len(hashes(tmp_path / name, "--view", "optimizer")) == len(model.optimizer.variables)
        run("check", tmp_path / name, "--strict")


def test_a_flipped_bit_in_an_archive_is_found(tmp_path):
    path = tmp_path / "model.keras"
    keras.Sequential([keras.Input((8,)), *(keras.layers.Dense(40) for _ in range(80))]).save(path)
    with zipfile.ZipFile(path) as archive, h5py.File(archive.open("model.weights.h5")) as file:
        kernel = file["layers/dense_40/vars/0"][()].tobytes()
    flip(path, path.read_bytes().index(kernel) + 3000)
    assert "corrupt" in run("check", path, code=1).stdout
    assert "corrupt" in run("convert", path, tmp_path / "out.safetensors", code=2).stderr


@pytest.mark.parametrize(("name", "options"), [("model.keras", {}), ("model.h5", {}), ("folder", {"zipped": False})])
def test_a_lambda_layer_is_flagged(tmp_path, name, options):
    inner = keras.Sequential([keras.layers.Dense(2), keras.layers.Lambda(lambda x: 2 * x, name="double")])
    keras.Sequential([keras.Input((3,)), inner]).save(tmp_path / name, **options)
    findings = json.loads(run("check", tmp_path / name, "--json", code=1).stdout)["findings"]
    assert [finding["kind"] for finding in findings if "Lambda layer double" in finding["message"]] == ["unsafe"]
    run("convert", tmp_path / name, tmp_path / "out.safetensors")


def test_a_config_of_a_named_type_does_not_hide_a_lambda_layer(tmp_path):
    config = {"class_name": "Lambda", "config": {"name": "double", "function_type": "lambda"}}
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file["text"], file["w"] = h5py.string_dtype(), np.ones(2)
        file.attrs.create("model_config", json.dumps(config), dtype=file["text"])
    assert "Lambda layer double" in run("check", tmp_path / "model.h5", code=1).stdout


def test_the_optimizers_inside_a_model_are_not_its_weights(tmp_path):
    model, inner = keras.Model(), network()
    inner.compile("adam", "mean_squared_error")
    model.generator, model.d_optimizer, model.built = inner, keras.optimizers.Adam(), True
    for optimizer in (inner.optimizer, model.d_optimizer):
        optimizer.build(inner.trainable_variables)
    model.save_weights(tmp_path / "gan.weights.h5")
    assert len(hashes(tmp_path / "gan.weights.h5")) == len(inner.weights)


def test_a_twin_that_computes_the_same_is_the_same(tmp_path):
    model = network()
    model.set_weights([np.random.default_rng(0).normal(size=weight.shape) for weight in model.get_weights()])
    twin = torch.nn.ModuleDict(
        {
            "conv2d": torch.nn.Conv2d(3, 8, (3, 2)),
            "depthwise_conv2d": torch.nn.Conv2d(8, 8, 3, groups=8),
            "dense": torch.nn.Linear(8, 8),
        }
    )
    for layer, module, axes in zip(model.layers, twin.values(), [(3, 2, 0, 1), (2, 3, 0, 1), (1, 0)], strict=True):
        kernel, bias = map(torch.tensor, layer.get_weights())
        module.load_state_dict({"weight": kernel.permute(axes), "bias": bias})
    images = torch.randn(1, 9, 9, 3, generator=torch.Generator().manual_seed(0))
    features = twin["depthwise_conv2d"](twin["conv2d"](images.permute(0, 3, 1, 2))).permute(0, 2, 3, 1)
    torch.testing.assert_close(twin["dense"](features), model(images), atol=1e-3, rtol=1e-3)

    model.save(tmp_path / "model.keras")
    safetensors.torch.save_file(twin.state_dict(), tmp_path / "twin.safetensors")
    command = ["diff", tmp_path / "model.keras", tmp_path / "twin.safetensors", "--no-metadata"]
    command += ["--rename", r"layers/(\w+)/vars/0=>$1.weight", "--rename", r"layers/(\w+)/vars/1=>$1.bias"]
    assert len(json.loads(run(*command, "--json", code=1).stdout)["changed"]) == 3
    for usual in ("vars/0", "weight"):
        assert run_json(*command, "--transpose", "layers/depthwise=>2,3,0,1", "--transpose", usual)["same"] == 6
