"""What `--dequantize` writes is a plain model to transformers, and equals what torch decodes."""

import hashlib
import json

import pytest
import safetensors.torch
import torch
from support import CORPUS, assert_same, exported, raw, run
from transformers import AutoModelForCausalLM

MODELS = [
    "awq-gemm",
    "bnb-int8",
    "bnb-nf4-double-quant",
    "ct-int4-asymmetric",
    "ct-int4-packed",
    "ct-int8",
    "ct-nvfp4",
    "fp8-block-128",
    "fp8-block-ragged",
    "fp8-per-channel",
    "fp8-per-tensor",
    "friendli-fp8-flagged",
    "gptq-int3",
    "gptq-int4-act-order",
    "gptq-v2-zeros",
    "mlx-affine-4bit",
    "mlx-affine-mixed",
    "mxfp4-gpt-oss",
]
QUANTIZATION_KEYS = {"quantization_config", "quantization", "use_fp8_e4m3"}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def load_plain(folder, dtype):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    assert not getattr(model, "is_quantized", False)
    assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all()
    return model


def settings(folder):
    config = json.loads((folder / "config.json").read_text())
    return {key: value for key, value in config.items() if key not in ("dtype", "torch_dtype")}


@pytest.mark.parametrize("name", MODELS)
def test_transformers_loads_a_dequantized_model(tmp_path, name):
    case = CORPUS / "quantized" / name
    run("convert", case / "model", tmp_path, "--dequantize")
    assert settings(tmp_path) == {k: v for k, v in settings(case / "model").items() if k not in QUANTIZATION_KEYS}
    assert not list(tmp_path.glob("quant*.json"))

    found, expected = load_plain(tmp_path, torch.float32).state_dict(), json.loads((case / "expected.json").read_text())
    assert expected["dequantized"]
    if tolerance := expected.get("tolerance"):
        wanted = safetensors.torch.load_file(case / tolerance.pop("reference"))
        torch.testing.assert_close({key: found[key] for key in wanted}, wanted, **tolerance)
    else:
        for key, tensor in expected["dequantized"].items():
            assert hashlib.sha256(raw(found[key])).hexdigest() == tensor["sha256"], key


@pytest.mark.parametrize("name", ["fp8-block-128", "gptq-int4-act-order", "bnb-nf4-double-quant"])
def test_a_dequantized_model_is_cast_and_sharded(tmp_path, name):
    source = CORPUS / "quantized" / name / "model"
    run("convert", source, tmp_path / "wide", "--dequantize")
    run("convert", source, tmp_path / "half", "--dequantize", "--dtype", "bf16", "--max-shard-size", "40KB")
    assert len(list(tmp_path.glob("half/model-*.safetensors"))) > 1
    wide, half = load_plain(tmp_path / "wide", torch.float32), load_plain(tmp_path / "half", "auto")
    assert_same(half.state_dict(), wide.bfloat16().state_dict())


@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8, torch.qint32], ids=str)
def test_torchs_quantized_tensors(tmp_path, dtype):
    torch.manual_seed(0)
    values = torch.randn(5, 7, 9)
    whole = torch.quantize_per_tensor(values, 0.0123, 3, dtype)
    tensors = {"whole": whole, "transposed": whole.transpose(0, 2), "sliced": whole[1:4, ::2]}
    for axis, size in enumerate(values.shape):
        scales, zeros = torch.rand(size, dtype=torch.float64) / 20 + 0.01, torch.randint(0, 20, (size,))
        tensors[f"axis{axis}"] = torch.quantize_per_channel(values, scales, zeros, axis, dtype)
    torch.save(tensors, tmp_path / "q.pt")
    wanted = {name: tensor.dequantize() for name, tensor in tensors.items()}
    assert_same(exported(tmp_path / "q.pt", "--dequantize"), wanted)


def test_torchs_channels_with_float_zero_points(tmp_path):
    torch.manual_seed(0)
    tensor = torch.quantize_per_channel(
        torch.randn(6, 16), torch.rand(6) / 20 + 0.01, torch.rand(6) * 99, 0, torch.quint8
    )
    assert tensor.qscheme() == torch.per_channel_affine_float_qparams
    torch.save({"weight": tensor}, tmp_path / "q.pt")
    assert_same(exported(tmp_path / "q.pt", "--dequantize"), {"weight": tensor.dequantize()})


@pytest.mark.parametrize("qconfig", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig"])
def test_a_dynamically_quantized_model_loads_as_the_plain_one(tmp_path, qconfig):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.LayerNorm(24), torch.nn.Linear(24, 8, bias=False))
    spec = {torch.nn.Linear: getattr(torch.ao.quantization, qconfig)}
    quantized = torch.ao.quantization.quantize_dynamic(plain, spec)
    torch.save(quantized.state_dict(), tmp_path / "q.pt")
    wanted = plain.state_dict() | {f"{at}.weight": quantized[at].weight().dequantize() for at in (0, 2)}
    assert_same(exported(tmp_path / "q.pt", "--dequantize"), wanted)
