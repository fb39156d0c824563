"""Seeded random stores that TensorStore writes, with the list of leaves that Orbax puts beside them."""

import json
import random

import numpy as np
import pytest
import tensorstore as ts
from arrays import described, listed, sample
from support import run

NAMES = "float16 bfloat16 float32 float64 int4 int8 uint16 int32 uint64 bool complex64 float8_e4m3fn".split()
LITTLE = {"name": "bytes", "configuration": {"endian": "little"}}


def zarr_2(array, chunks, fill, choose):
    dtype = array.dtype
    code = dtype.newbyteorder(choose.choice("<>")).str if dtype.isbuiltin == 1 else dtype.name
    return {
        "dtype": code,
        "chunks": chunks,
        "order": choose.choice("CCF") if len(chunks) > 1 else "C",
        "compressor": choose.choice([None, {"id": "zstd"}, {"id": "gzip"}, {"id": "zlib"}]),
        "dimension_separator": choose.choice("./"),
        "fill_value": fill,
    }


def zarr_3(array, chunks, fill, choose):
    codecs = [{"name": "bytes", "configuration": {"endian": choose.choice(["little", "big"])}}]
    if chunks and choose.random() < 0.3:
        order = choose.sample(range(len(chunks)), len(chunks))
        codecs.insert(0, {"name": "transpose", "configuration": {"order": order}})
    codecs += choose.choice([[], [{"name": "zstd"}], [{"name": "gzip"}]]) + choose.choice([[], [{"name": "crc32c"}]])
    if choose.random() < 0.6:
        sharding = {
            "chunk_shape": chunks,
            "codecs": codecs,
            "index_codecs": choose.choice([[LITTLE], [LITTLE, {"name": "crc32c"}]]),
            "index_location": choose.choice(["start", "end"]),
        }
        codecs = [{"name": "sharding_indexed", "configuration": sharding}]
        chunks = [size * choose.randint(1, 3) for size in chunks]
    return {
        "data_type": array.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "chunk_key_encoding": {"name": choose.choice(["default", "v2"])},
        "codecs": codecs,
    } | ({} if fill is None else {"fill_value": fill})


def kvstore(folder, choose):
    plain = {"driver": "file", "path": f"{folder}/", "file_io_sync": False}
    config = {
        "max_decoded_node_bytes": choose.choice([300, 2000, 10**8]),
        "max_inline_value_bytes": choose.choice([0, 100, 1024]),
        "version_tree_arity_log2": choose.choice([1, 4]),
        "compression": choose.choice([None, {"id": "zstd"}]),
    }
    return plain if choose.random() < 0.3 else {"driver": "ocdbt", "base": plain, "config": config}


def write(store, name, array, driver, metadata, has_every_chunk):
    spec = {
        "driver": driver,
        "kvstore": store,
        "path": name,
        "metadata": metadata | {"shape": list(array.shape)},
        "store_data_equal_to_fill_value": has_every_chunk,
    }
    stored = ts.open(spec, create=True).result()
    stored.write(array).result()
    return stored.read().result()


def write_leaves(folder, names, has_every_chunk):
    leaf = {"value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False}}
    leaves = {str((name,)): leaf | {"key_metadata": [{"key": name, "key_type": 2}]} for name in names}
    metadata = {"tree_metadata": leaves, "store_array_data_equal_to_fill_value": has_every_chunk}
    (folder / "_METADATA").write_text(json.dumps(metadata))


@pytest.mark.parametrize("seed", range(24))
def test_a_random_store_is_read_as_tensorstore_reads_it(tmp_path, seed):
    rng, choose = np.random.default_rng(seed), random.Random(seed)
    store, has_every_chunk, wanted = kvstore(tmp_path, choose), choose.random() < 0.4, {}
    for number in range(10):
        shape = [choose.choice([1, 2, 5, 17]) for _ in range(choose.randrange(4))]
        array = sample(rng, choose.choice(NAMES), shape)
        fill = choose.choice([None, 0, 3]) if array.dtype.name not in ("bool", "complex64") else None
        if shape and choose.random() < 0.5:
            array[: shape[0] * 2 // 3] = fill or 0
        chunks = [choose.randint(size // 4 + 1, size + 2) for size in shape]
        driver, describe = choose.choice([("zarr", zarr_2), ("zarr3", zarr_3)])
        name = f"layers.{number}.kernel"
        wanted[name] = write(store, name, array, driver, describe(array, chunks, fill, choose), has_every_chunk)
    write_leaves(tmp_path, wanted, has_every_chunk)
    assert listed(tmp_path) == described(wanted)


@pytest.mark.parametrize("order", "CF")
def test_chunks_larger_than_one_read_are_streamed_side_by_side(tmp_path, order):
    array = sample(np.random.default_rng(0), "float32", (2100, 1100))
    metadata = {"dtype": "<f4", "chunks": [2200, 400], "order": order, "compressor": {"id": "zstd"}}
    write(f"file://{tmp_path}/", "w", array, "zarr", metadata, True)
    write_leaves(tmp_path, ["w"], True)
    assert listed(tmp_path) == described({"w": array})


@pytest.mark.parametrize("offset", [10, -10])
def test_a_flipped_bit_in_a_shard_is_named_by_file_and_tensor(tmp_path, offset):
    checked = [LITTLE, {"name": "crc32c"}]
    sharding = {"chunk_shape": [8], "codecs": checked, "index_codecs": checked}
    metadata = {
        "data_type": "int32",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [32]}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }
    write(f"file://{tmp_path}/", "bias", np.arange(32, dtype=np.int32), "zarr3", metadata, True)
    write_leaves(tmp_path, ["bias"], True)
    data = bytearray((tmp_path / "bias/c/0").read_bytes())
    data[offset] ^= 1
    (tmp_path / "bias/c/0").write_bytes(data)
    assert "bias/c/0: bias: the data is corrupt" in run("check", tmp_path, code=1).stdout
