"""Casts equal torch's, and the figures of `stats` and `diff` are NumPy's in float64."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_same, exported, run, run_json

FLOATS = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
FP8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64, torch.bool]
NAN, INF = float("nan"), float("inf")


def patterns(dtype):
    return torch.from_numpy(np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")).view(dtype)


def saved(path, tensors):
    (torch.save if path.suffix == ".pt" else safetensors.torch.save_file)(tensors, path)
    return path


def assert_same_but_for_nan_bits(found, wanted):
    assert torch.equal(found.isnan(), wanted.isnan())
    assert_same({"x": found[~found.isnan()]}, {"x": wanted[~wanted.isnan()]})


@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_pattern_is_cast_as_torch_casts_it(tmp_path, dtype, target):
    found = exported(saved(tmp_path / "x.safetensors", {"x": patterns(dtype)}), "--dtype", target)
    assert_same_but_for_nan_bits(found["x"], patterns(dtype).to(FLOATS[target]))


@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_every_fp8_pattern_is_cast_as_torch_casts_it(tmp_path, dtype, target):
    found = exported(saved(tmp_path / "x.pt", {"x": patterns(dtype)}), "--dequantize", "--dtype", target)
    assert found["x"].dtype == FLOATS[target]
    assert_same_but_for_nan_bits(found["x"], patterns(dtype).to(FLOATS[target]))


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_every_fp8_pattern_is_widened_for_numpy(tmp_path, dtype):
    run("convert", saved(tmp_path / "x.pt", {"x": patterns(dtype)}), tmp_path / "x.npz")
    assert_same_but_for_nan_bits(torch.from_numpy(np.load(tmp_path / "x.npz")["x"]), patterns(dtype).float())


@pytest.mark.parametrize("target", ["f16", "bf16"])
def test_f32_is_rounded_as_torch_rounds_it_around_every_tie(tmp_path, target):
    exact = patterns(FLOATS[target]).double()
    ties = ((exact[:-1] + exact[1:]) / 2).float()
    edges = torch.tensor([65519.996, 65520, 3.3961e38, 3.4e38, 1e-45])
    values = torch.cat([ties, ties.nextafter(torch.tensor(INF)), ties.nextafter(torch.tensor(-INF)), edges, -edges])
    found = exported(saved(tmp_path / "x.safetensors", {"x": values}), "--dtype", target)
    assert_same_but_for_nan_bits(found["x"], values.to(FLOATS[target]))


def doubles(tensor):
    return tensor.double().numpy().ravel()


def noise(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def with_specials(tensor):
    for start, value in enumerate([NAN, INF, -INF, 0.0, -0.0]):
        tensor[start :: 97 + start] = value
    return tensor


SAMPLES = {
    **{str(dtype): lambda dtype=dtype: noise(301, 67).to(dtype) for dtype in FLOATS.values()},
    **{str(dtype): lambda dtype=dtype: (noise(5003) * 20).abs().long().to(dtype) for dtype in INTEGERS},
    **{f"all of {dtype}": lambda dtype=dtype: patterns(dtype) for dtype in [*FP8, torch.float16, torch.bfloat16]},
    **{f"specials in {dtype}": lambda dtype=dtype: with_specials(noise(20011).to(dtype)) for dtype in FLOATS.values()},
    "negative integers": lambda: (noise(5003) * 1e12).long(),
    "large mean": lambda: noise(200_003) * 0.01 + 10_000,
    "large mean in f64": lambda: noise(200_003, dtype=torch.float64) * 1e-3 + 1e9,
    "large mean in i32": lambda: (noise(200_003) * 3).int() + 2_000_000_000,
    "large mean after a zero": lambda: torch.cat([torch.zeros(1), noise(200_003) * 0.01 + 10_000]),
    "outlier first": lambda: torch.cat([torch.tensor([1e6]), noise(200_003)]),
    "squares overflow f32": lambda: noise(5003) * 1e30,
    "squares underflow f32": lambda: noise(5003) * 1e-30,
    "subnormal": lambda: noise(5003) * 1e-41,
    "beyond f32": lambda: noise(5003, dtype=torch.float64) * 1e100,
    "constant": lambda: torch.full((70_001,), 0.1),
    "zeros": lambda: torch.zeros(100),
    "scalar": lambda: torch.tensor(-2.5),
    "transposed": lambda: noise(700, 900).T,
    "strided": lambda: noise(40, 50, 60)[3:, ::2, 5:-5],
    "expanded": lambda: noise(1, 50).expand(30, 50),
    "48 MB": lambda: noise(12_000_017) + torch.linspace(-5, 50, 12_000_017),
}


def assert_figures(row, values):
    """The spread is held to its own size, which is stricter than the tensor's scale when the mean is large."""
    finite = values[np.isfinite(values)]
    counts = values.size, (values == 0).sum(), np.isnan(values).sum(), np.isinf(values).sum()
    assert (row["count"], row["zeros"], row["nan"], row["inf"]) == counts
    assert (row["min"], row["max"]) == (finite.min(), finite.max())
    l2 = np.linalg.norm(finite)
    scale = l2 / np.sqrt(finite.size)
    assert row["l2"] == pytest.approx(l2, rel=1e-6, abs=0)
    assert row["mean"] == pytest.approx(finite.mean(), abs=1e-6 * scale)
    assert row["std"] == pytest.approx(finite.std(), rel=1e-6, abs=1e-14 * scale)


def assert_histogram(row, values, bins):
    counts, edges = np.histogram(values[np.isfinite(values)], bins)
    assert row["histogram"] == {"low": edges[0], "high": edges[-1], "bins": counts.tolist()}


@pytest.mark.parametrize("sample", SAMPLES)
def test_stats(tmp_path, sample):
    tensor = SAMPLES[sample]()
    path = saved(tmp_path / "x.pt", {"x": tensor})
    for threads in (1, 4):
        [row] = run_json("stats", path, "--threads", threads)["tensors"]
        assert_figures(row, doubles(tensor))


def test_stats_without_a_finite_value(tmp_path):
    path = saved(tmp_path / "x.safetensors", {"empty": torch.zeros(0, 3), "lost": torch.tensor([NAN, INF, -INF])})
    rows = run_json("stats", path, "--histogram")["tensors"]
    assert [(row["count"], row["nan"], row["inf"]) for row in rows] == [(0, 0, 0), (3, 1, 2)]
    assert {row[figure] for row in rows for figure in ("min", "max", "mean", "std")} == {None}


@pytest.mark.parametrize("bins", [1, 16, 37])
@pytest.mark.parametrize(
    "sample",
    ["torch.bfloat16", "torch.int8", "specials in torch.float32", "large mean", "beyond f32", "subnormal", "48 MB"],
)
def test_a_histogram(tmp_path, sample, bins):
    tensor = SAMPLES[sample]()
    [row] = run_json("stats", saved(tmp_path / "x.pt", {"x": tensor}), "--bins", bins, "--threads", 4)["tensors"]
    assert_histogram(row, doubles(tensor), bins)


@pytest.mark.parametrize(("by", "part", "count"), [("layer", "layers.{layer}", 12), ("kind", "layers.*.{kind}", 2)])
def test_stats_by_group(tmp_path, by, part, count):
    tensors, groups = {}, {}
    for layer in range(12):
        for kind, tensor in {"up": noise(30, 20, seed=layer) + layer, "norm": noise(20, seed=layer).half()}.items():
            tensors[f"layers.{layer}.{kind}"] = tensor
            groups.setdefault(part.format(layer=layer, kind=kind), []).append(doubles(tensor))
    rows = run_json("stats", saved(tmp_path / "x.safetensors", tensors), "--by", by, "--bins", 8)["groups"]
    assert len(rows) == count
    for row in rows:
        assert_figures(row, np.concatenate(groups[row["name"]]))
        assert_histogram(row, np.concatenate(groups[row["name"]]), 8)


def nudged(tensor, step, every=1):
    changed = tensor.clone()
    changed[::every] += step * noise(*changed[::every].shape, seed=1, dtype=tensor.dtype)
    return tensor, changed


PAIRS = {
    "a training step": lambda: nudged(noise(301, 67), 1e-3),
    "a few values": lambda: nudged(noise(20_011), 0.5, every=1000),
    "the last bit": lambda: (noise(5003), noise(5003).nextafter(torch.tensor(INF))),
    "less than f32 shows": lambda: nudged(noise(5003, dtype=torch.float64), 1e-12),
    "unrelated": lambda: (noise(5003), noise(5003, seed=1)),
    "negated": lambda: (noise(5003), -noise(5003)),
    "rounded to bf16": lambda: (noise(5003), noise(5003).bfloat16()),
    "f16 against fp8": lambda: (noise(5003).half(), noise(5003).to(torch.float8_e4m3fn)),
    "f64 against f32": lambda: (noise(5003, dtype=torch.float64), noise(5003, dtype=torch.float64).float()),
    "integers beyond f32": lambda: (torch.arange(5003) + 2**40, torch.arange(5003) // 2 * 2 + 2**40),
    "huge": lambda: nudged(noise(5003) * 1e30, 1e28),
    "tiny": lambda: nudged(noise(5003) * 1e-30, 1e-32),
    "specials": lambda: (with_specials(noise(20_011)), with_specials(nudged(noise(20_011), 0.1)[1]).roll(97)),
    "transposed": lambda: (noise(700, 900).T, noise(700, 900).T.contiguous().half()),
    "48 MB against 24": lambda: (noise(12_000_017), noise(12_000_017).bfloat16()),
}


def diff(folder, a, b, *flags, code=1):
    paths = saved(folder / "a.pt", a), saved(folder / "b.safetensors", b)
    return json.loads(run("diff", *paths, "--json", "--threads", 4, *flags, code=code).stdout)


@pytest.mark.parametrize("pair", PAIRS)
def test_diff(tmp_path, pair):
    a, b = PAIRS[pair]()
    [row] = diff(tmp_path, {"x": a}, {"x": b})["changed"]
    a, b = doubles(a), doubles(b)
    differs, finite = (a != b) & ~(np.isnan(a) & np.isnan(b)), np.isfinite(a) & np.isfinite(b)
    assert (row["share_changed"], row["non_finite"]) == (differs.mean(), (differs & ~finite).sum())
    a, b, norm = a[finite], b[finite], np.linalg.norm
    assert row["max_abs"] == pytest.approx(abs(a - b).max(), rel=1e-6, abs=0)
    assert row["rel_l2"] == pytest.approx(norm(a - b) / norm(a), rel=1e-6, abs=0)
    assert row["cosine"] == pytest.approx(a @ b / norm(a) / norm(b), abs=1e-7) and abs(row["cosine"]) <= 1


@pytest.mark.parametrize(("atol", "rtol"), [(1e-3, 0), (0, 1e-3), (5e-4, 5e-4)])
def test_diff_with_a_tolerance(tmp_path, atol, rtol):
    a, b = nudged(noise(20_011), 1e-3)
    [row] = diff(tmp_path, {"x": a}, {"x": b}, "--atol", atol, "--rtol", rtol)["changed"]
    assert row["share_changed"] == (~np.isclose(doubles(b), doubles(a), atol=atol, rtol=rtol)).mean()


def test_diff_puts_the_worst_first_and_takes_nan_as_equal_to_nan(tmp_path):
    steps = {"a": 1e-4, "b": 1.0, "c": 1e-2}
    kept = {"kept": with_specials(noise(5003))}
    before = {name: noise(100) for name in steps} | kept
    found = diff(tmp_path, before, {name: nudged(noise(100), step)[1] for name, step in steps.items()} | kept)
    assert ([row["name"] for row in found["changed"]], found["same"]) == (["b", "c", "a"], 1)
