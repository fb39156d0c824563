"""`get` against NumPy's own printing, slicing and files."""

import numpy as np
import pytest
import torch
from support import assert_same, run, run_json

draw = np.random.default_rng(0)
ARRAYS = {
    "weights": draw.normal(0, 0.02, (40, 50)).astype(np.float32),
    "uniform": draw.uniform(1, 9, (3, 20)).astype(np.float32),
    "doubles": draw.uniform(-90, 90, (2, 3, 7)),
    "halves": draw.uniform(0.1, 2, (4, 12)).astype(np.float16),
    "whole": np.array([[1.0, 20.0], [-300.0, 0.0]], np.float32),
    "tiny": np.array([1e-7, 3.5e-5]),
    "huge": np.array([1e120, 2.0]),
    "powers": np.array([1e10, 1e20], np.float32),
    "special": np.array([np.nan, -np.inf, 1.5]),
    "integers": draw.integers(-999, 999, (11, 12, 13)),
    "long": np.arange(200, dtype=np.uint8),
    "truth": np.array([[True, False], [True, True]]),
    "complex": np.array([1.5 + 2j, -3 - 0.25j], np.complex64),
    "empty": np.zeros((2, 0)),
}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("numpy") / "arrays.npz"
    np.savez(path, **ARRAYS)
    return path


@pytest.mark.parametrize("name", ARRAYS)
def test_a_tensor_prints_as_numpy_prints_it(archive, name):
    assert run("get", archive, name).stdout == f"{ARRAYS[name]}\n"


@pytest.mark.parametrize("text", ["3", "-1, 2:5", "::-1, ::5, -2", "..., 0", "9:2:-3, ..., 11:99", "4:4", "1, 2, 3"])
def test_slices_are_numpys(archive, text):
    assert run_json("get", archive, f"integers[{text}]") == eval(f"ARRAYS['integers'][{text}]").tolist()


@pytest.mark.parametrize("name", ARRAYS)
def test_numpy_loads_a_saved_tensor(archive, tmp_path, name):
    run("get", archive, name, "-o", tmp_path / "out.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), ARRAYS[name], strict=True)


def test_bfloat16_is_saved_as_float32(tmp_path):
    weights = torch.linspace(-1, 1, 12).bfloat16().view(3, 4)
    torch.save(weights, tmp_path / "w.pt")
    assert "F32" in run("get", tmp_path / "w.pt", "[:, 1]", "-o", tmp_path / "out.npy").stderr
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), weights[:, 1].float().numpy(), strict=True)


def test_strings_and_objects_are_values(tmp_path):
    np.savez(tmp_path / "a.npz", title="größe", labels=["a", "bc"], settings={"lr": 0.5, "mean": np.ones(2)})
    found = [run_json("get", tmp_path / "a.npz", key) for key in ("title", "labels", "settings.lr", "settings.mean")]
    assert found == ["größe", ["a", "bc"], 0.5, [1.0, 1.0]]


def test_numpy_loads_an_exported_archive(tmp_path):
    wanted = {
        "a.b": torch.randn(3, 4),
        "ints": torch.arange(5),
        "scalar": torch.tensor(True),
        "empty": torch.ones(0, 2),
    }
    torch.save(wanted | {"half": torch.ones(2).bfloat16() / 3}, tmp_path / "c.pt")
    assert "half (BF16)" in run("convert", tmp_path / "c.pt", tmp_path / "c.npz").stderr
    run("set", tmp_path / "c.npz", "ints[0]=9", "--in-place")
    wanted["ints"][0], wanted["half"] = 9, (torch.ones(2).bfloat16() / 3).float()
    assert_same({name: torch.tensor(array) for name, array in np.load(tmp_path / "c.npz").items()}, wanted)
