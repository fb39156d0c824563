"""What `ckpt.torch.save_file` writes, as safetensors, torch and transformers load it."""

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from small_models import load
from support import CORPUS, assert_same

import ckpt
from ckpt.torch import save_file


def views():
    base = torch.arange(120.0).reshape(4, 5, 6)
    waves = torch.complex(base[0], base[1])
    return {
        "whole": base,
        "permuted": base.bfloat16().permute(2, 0, 1),
        "sliced": base[1:3, ::2, 1],
        "expanded": base[0, 0].half().expand(3, 6),
        "parameter": torch.nn.Parameter(base[2]),
        "mask": (base > 50)[..., 1],
        "conjugate": waves.conj(),
        "plain": waves,
        "negated": waves.conj().imag,
        "no axes": base[1, 2, 3],
        "empty": base[:, :0],
    }


def test_safetensors_and_torch_load_views(tmp_path):
    tensors = views()
    save_file(tensors=tensors, filename=tmp_path / "a.safetensors", metadata={"format": "pt"})
    assert_same(safetensors.torch.load_file(tmp_path / "a.safetensors"), tensors)
    save_file(tensors, tmp_path / "a.pt")
    assert_same(torch.load(tmp_path / "a.pt"), tensors)
    save_file(tensors, tmp_path / "dcp", format="dcp")
    loaded = {name: torch.zeros(tensor.shape, dtype=tensor.dtype) for name, tensor in tensors.items()}
    dcp.load(loaded, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert_same(loaded, tensors)


def test_every_dtype_that_safetensors_loads_is_saved_again(tmp_path):
    tensors = safetensors.torch.load_file(next((CORPUS / "safetensors/dtypes").glob("*.safetensors")))
    tensors["four bits"] = torch.arange(24, dtype=torch.uint8).mul(9).reshape(4, 6).view(torch.float4_e2m1fn_x2)
    save_file(tensors, tmp_path / "ours.safetensors")
    safetensors.torch.save_file(tensors, tmp_path / "theirs.safetensors")
    ours, theirs = (dict(safetensors.deserialize(path.read_bytes())) for path in sorted(tmp_path.iterdir()))
    assert ours == theirs


def test_sparse_tensors_are_made_dense_and_others_are_refused(tmp_path):
    path = tmp_path / "a.safetensors"
    save_file({"a": torch.eye(3).to_sparse(), "b": torch.eye(2).to_sparse()}, path)
    assert_same(safetensors.torch.load_file(path), {"a": torch.eye(3), "b": torch.eye(2)})
    with pytest.raises(NotImplementedError, match="in the tensor 'w'"):
        save_file({"w": torch.empty(2, device="meta")}, path)


@pytest.fixture
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=64, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config).eval().requires_grad_(False)


def test_a_state_dict_with_ties(model, tmp_path):
    save_file(model.state_dict(), tmp_path / "a.pt")
    loaded = torch.load(tmp_path / "a.pt")
    assert loaded["lm_head.weight"].data_ptr() == loaded["model.embed_tokens.weight"].data_ptr()

    model.save_pretrained(tmp_path / "theirs")
    save_file(model.state_dict(), tmp_path / "ours", as_="hf", config=tmp_path / "theirs")
    assert_same(*(safetensors.torch.load_file(tmp_path / side / "model.safetensors") for side in ("ours", "theirs")))
    assert_same(load(tmp_path / "ours").state_dict(), model.state_dict())


@pytest.mark.parametrize("target", ["source", "copy"])
def test_transformers_runs_a_model_with_two_weights_replaced(model, tmp_path, target):
    model.save_pretrained(tmp_path / "source", max_shard_size="20KB")
    new = {"model.norm.weight": torch.rand(64)[::2], "model.layers.1.mlp.up_proj.weight": torch.randn(32, 48).T}
    save_file({**ckpt.open(tmp_path / "source"), **new}, tmp_path / target, max_shard_size="30kB")
    tokens = torch.arange(8)[None]
    before = model(tokens).logits
    model.load_state_dict(new, strict=False)
    after = model(tokens).logits
    assert not torch.allclose(before, after)
    torch.testing.assert_close(load(tmp_path / target)(tokens).logits, after)
