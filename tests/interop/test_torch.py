"""Kinds of tensor that the corpus has no case of, written by real torch."""

import io
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_same, exported, run, run_json

FLOATS = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
MINIFLOATS = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float8_e5m3fnu"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def saved(folder, value, **options):
    torch.save(value, folder / "file.pt", **options)
    return folder / "file.pt"


def rezip(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as source, zipfile.ZipFile(path, "w", compression) as target:
        for name in source.namelist():
            target.writestr(name, change(name, source.read(name)))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_views_larger_than_a_chunk(tmp_path, compression):
    base = torch.randn(1500, 1700)
    views = {"t": base.t(), "stepped": base[3::2, 5::7], "wide": base[7].expand(400, -1), "whole": base}
    views["cube"] = base.view(150, 100, 170).permute(2, 0, 1)
    path = saved(tmp_path, views)
    rezip(path, lambda _, data: data, compression)
    assert_same(exported(path), views)


def test_every_sparse_layout(tmp_path):
    dense = torch.randn(6, 8).relu()
    repeated = torch.sparse_coo_tensor([[2, 0, 2], [1, 1, 1]], [1.0, 2.0, 4.0], (3, 2), check_invariants=True)
    tensors = {
        "repeated": repeated,
        "hybrid": torch.randn(4, 3, 2).to_sparse(1),
        "csc": dense.to_sparse_csc(),
        "bsr": dense.to_sparse_bsr((2, 4)),
        "bsc": dense.to_sparse_bsc((3, 2)),
        "batched": torch.stack([dense, dense * 2]).to_sparse_csr(),
        "large": torch.randn(700, 600).relu().to_sparse_csr(),
        "integers": (dense * 9).int().to_sparse(),
        "empty": torch.zeros(2, 2).to_sparse(),
    }
    assert_same(exported(saved(tmp_path, tensors)), {name: tensor.to_dense() for name, tensor in tensors.items()})


def test_conjugated_and_negated_views(tmp_path):
    numbers = torch.randn(5, dtype=torch.complex64)
    tensors = {"plain": numbers, "conj": numbers.conj(), "neg": torch._neg_view(torch.randn(3))}
    assert_same(exported(saved(tmp_path, tensors)), tensors)


def test_a_big_endian_archive(tmp_path):
    path = saved(tmp_path, {"w": torch.randn(3, 4).t(), "z": torch.randn(2, dtype=torch.complex64)})

    def as_big_endian(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "<u4").byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else data

    rezip(path, as_big_endian)
    assert_same(exported(path), torch.load(path))


@pytest.mark.parametrize("protocol", range(1, 6))
@pytest.mark.parametrize("zipped", [True, False])
def test_every_protocol_in_both_containers(tmp_path, protocol, zipped):
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    path = saved(tmp_path, {"model": module}, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_same(exported(path), module.state_dict())


def test_a_meta_tensor_is_listed_and_not_exported(tmp_path):
    path = saved(tmp_path, {"meta": torch.empty(2, 3, device="meta"), "real": torch.ones(1)})
    assert run_json("ls", path)["tensors"][0]["shape"] == [2, 3]
    assert "meta device" in run("convert", path, tmp_path / "out", code=2).stderr


@pytest.mark.parametrize("source", FLOATS.values())
@pytest.mark.parametrize("target", FLOATS)
def test_casts_equal_torch(tmp_path, source, target):
    if source.itemsize == 2:
        values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(source)
    else:
        # Through F32, because torch rounds a double twice on its way to 16 bits, and ckpt once.
        values = torch.randint(-(2**31), 2**31, (200_000,), dtype=torch.int32).view(torch.float32).to(source)
    values = values[~values.isnan()]
    assert_same(exported(saved(tmp_path, {"w": values}), "--dtype", target), {"w": values.to(FLOATS[target])})


def test_doubles_round_to_half_as_in_numpy(tmp_path):
    ties = (np.arange(1024, 2048) + 0.5) / 1024
    values = np.concatenate([ties, ties + 2.0**-40, ties - 2.0**-40])
    found = exported(saved(tmp_path, {"w": torch.tensor(values)}), "--dtype", "f16")
    assert_same(found, {"w": torch.tensor(values.astype(np.float16))})


@pytest.mark.parametrize("name", MINIFLOATS)
def test_every_eight_bit_float_decodes_as_in_torch(tmp_path, name):
    values = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name))
    found = np.array(run_json("get", saved(tmp_path, values)), dtype=np.float64)
    np.testing.assert_array_equal(found, values.float().numpy())


def test_four_bit_floats_decode_as_in_ml_dtypes(tmp_path):
    codes = np.arange(16, dtype=np.uint8)
    packed = torch.tensor(codes[0::2] | codes[1::2] << 4).view(torch.float4_e2m1fn_x2)
    assert run_json("get", saved(tmp_path, packed)) == codes.view(ml_dtypes.float4_e2m1fn).tolist()
