import numpy as np
import pytest
import safetensors.numpy

import ckpt


@pytest.fixture
def models(tmp_path):
    random = np.random.default_rng(0)
    base = random.standard_normal((24, 16), np.float32)
    change = np.outer(random.standard_normal(24), random.standard_normal(16)).astype(np.float32)
    paths = [tmp_path / "base.safetensors", tmp_path / "tuned.safetensors"]
    for path, weight in zip(paths, (base, base + change), strict=True):
        safetensors.numpy.save_file({"linear.weight": weight}, path)
    return paths, base, change


def test_a_merge_takes_converts_options(models, tmp_path):
    paths, base, change = models
    out = tmp_path / "out.npz"
    assert not ckpt.merge(paths, out, dry_run=True).complete and not out.exists()
    assert ckpt.merge(paths, out, ratio=[1, 3], dtype="f16", strip_prefix="linear").complete
    found = np.load(out)["weight"]
    assert found.dtype == np.float16
    np.testing.assert_allclose(found, base + 0.75 * change, rtol=1e-3, atol=1e-6)


def test_a_merges_errors_name_keywords(models, tmp_path):
    with pytest.raises(ckpt.RequestError) as refusal:
        ckpt.merge(models[0], tmp_path / "out", method="ties")
    assert refusal.value.help == "name it with base="
    with pytest.raises(TypeError, match="ratios"):
        ckpt.merge(models[0], tmp_path / "out", ratios=[1, 2])
    with pytest.raises(TypeError, match="expected paths"):
        ckpt.merge(ckpt.open(models[0][0]), tmp_path / "out")


def test_an_extraction_says_what_it_kept(models, tmp_path):
    paths, _, change = models
    result = ckpt.extract_lora(*paths, tmp_path / "lora", rank=2, view="stored")
    assert [(it.name, it.whole, round(it.kept, 4)) for it in result.changes] == [("linear.weight", False, 1)]
    assert "adapter_config.json" in repr(result)
    factors = ckpt.load_file(tmp_path / "lora/adapter_model.safetensors")
    up, down = (factors[f"base_model.model.linear.lora_{side}.weight"] for side in "BA")
    np.testing.assert_allclose(up @ down, change, atol=1e-5)
