"""`info` names what diffusers, PEFT and torch.optim save."""

import diffusers
import peft
import pytest
import small_models
import torch
from safetensors.torch import save_file
from support import run_json

UNET = dict(
    block_out_channels=(8, 8),
    norm_num_groups=4,
    layers_per_block=1,
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
)
JOINT = dict(num_layers=2, attention_head_dim=8, num_attention_heads=2, joint_attention_dim=8, pooled_projection_dim=8)
MODELS = {
    "SD 1.5": lambda: diffusers.UNet2DConditionModel(cross_attention_dim=768, **UNET),
    "SD 2": lambda: diffusers.UNet2DConditionModel(cross_attention_dim=1024, **UNET),
    "SDXL": lambda: diffusers.UNet2DConditionModel(cross_attention_dim=2048, **UNET),
    "SD3": lambda: diffusers.SD3Transformer2DModel(caption_projection_dim=16, pos_embed_max_size=8, **JOINT),
    "FLUX": lambda: diffusers.FluxTransformer2DModel(num_single_layers=1, axes_dims_rope=(2, 2, 4), **JOINT),
    "VAE": lambda: diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, latent_channels=16),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_diffusion_model_is_named(tmp_path, name):
    MODELS[name]().save_pretrained(tmp_path)
    summary = run_json("info", tmp_path / "diffusion_pytorch_model.safetensors")
    assert (summary["kind"], summary["diffusion"]["name"]) == ("vae" if name == "VAE" else "diffusion", name)


@pytest.mark.parametrize("name", ["SD 1.5", "SDXL", "FLUX"])
@pytest.mark.parametrize("is_kohyas", [False, True])
def test_a_lora_is_named_with_its_model(tmp_path, name, is_kohyas):
    model = MODELS[name]()
    model.add_adapter(peft.LoraConfig(r=3, target_modules=["to_k", "to_q"]))
    factors = peft.get_peft_model_state_dict(model)
    factors = {f"unet.{key}": factor for key, factor in factors.items()}
    save_file(
        diffusers.utils.convert_state_dict_to_kohya(factors) if is_kohyas else factors, tmp_path / "a.safetensors"
    )
    summary = run_json("info", tmp_path / "a.safetensors")
    assert (summary["kind"], summary["diffusion"]["name"], summary["adapter"]["rank"]) == ("adapter", name, 3)
    assert {target[-4:] for target in summary["adapter"]["targets"]} == {"to_k", "to_q"}


def test_an_adapter_of_pefts_is_named(tmp_path):
    settings = peft.LoraConfig(r=4, lora_alpha=6, target_modules=["q_proj", "v_proj"], use_dora=True)
    model = peft.get_peft_model(small_models.save(tmp_path / "base", "llama"), settings)
    model.save_pretrained(tmp_path / "adapter")
    torch.save(model.state_dict(), tmp_path / "whole.pt")
    adapter = run_json("info", tmp_path / "adapter")["adapter"]
    found = [adapter[field] for field in ("method", "rank", "alpha", "targets", "module_count", "base")]
    assert found == ["DoRA", 4, 6, ["q_proj", "v_proj"], 8, str(tmp_path / "base")]
    assert run_json("info", tmp_path / "whole.pt")["kind"] == "model"


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adamax", "Adafactor", "Adagrad", "Adadelta", "RMSprop"])
def test_an_optimizer_is_named(tmp_path, name):
    model = torch.nn.Linear(3, 4)
    optimizer = getattr(torch.optim, name)(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "both.pt")
    summary = run_json("info", tmp_path / "state.pt")
    assert (summary["kind"], summary["optimizer"]["name"]) == ("optimizer", name)
    assert run_json("info", tmp_path / "both.pt")["kind"] == "model"
