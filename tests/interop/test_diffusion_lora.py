"""A LoRA of a diffusion model merges as diffusers' `fuse_lora` does, in every spelling and into every base.

What the original code calls each module is not written here. diffusers' converters are given tensors that
say where they came from, and so tell it.
"""

import copy
import functools
import inspect
import itertools
import re

import diffusers
import peft
import pytest
import torch
import transformers as hf
from diffusers.loaders import lora_conversion_utils, single_file_utils
from safetensors.torch import load_file, save_file
from support import assert_same, run

WIDTH = 16
FAMILIES = ["sd", "sdxl", "flux"]
KOHYA = {"unet": "lora_unet_", "transformer": "lora_unet_", "text_encoder": "lora_te1_", "text_encoder_2": "lora_te2_"}


def at_our_width(module, name):
    """One of diffusers' converters for FLUX, which have the real model's width written in them."""
    source = inspect.getsource(getattr(module, name)).replace("3072", str(WIDTH)).replace("12288", str(4 * WIDTH))
    scope = dict(vars(module))
    exec(source, scope)
    return scope[name]


@pytest.fixture(autouse=True)
def narrow_flux(monkeypatch):
    torch.manual_seed(0)
    name = "_convert_kohya_flux_lora_to_diffusers"
    monkeypatch.setattr(diffusers.loaders.lora_pipeline, name, at_our_width(lora_conversion_utils, name))


def clip(kind=hf.CLIPTextModel):
    sizes = {"hidden_size": WIDTH, "projection_dim": WIDTH, "intermediate_size": 24, "vocab_size": 32}
    return kind(hf.CLIPTextConfig(**sizes, num_hidden_layers=2, num_attention_heads=2, bos_token_id=0, eos_token_id=2))


def unet(attends, **settings):
    return diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16, 16),
        down_block_types=["CrossAttnDownBlock2D" if it else "DownBlock2D" for it in attends],
        up_block_types=["CrossAttnUpBlock2D" if it else "UpBlock2D" for it in reversed(attends)],
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=WIDTH,
        sample_size=64,
        **settings,
    )


@functools.cache
def pipeline(family):
    common = {"vae": None, "tokenizer": None, "text_encoder": clip()}
    if family == "flux":
        transformer = diffusers.FluxTransformer2DModel(
            in_channels=4,
            num_layers=2,
            num_single_layers=2,
            attention_head_dim=WIDTH // 2,
            num_attention_heads=2,
            joint_attention_dim=WIDTH,
            pooled_projection_dim=WIDTH,
            guidance_embeds=True,
            axes_dims_rope=(2, 2, 4),
        )
        t5 = hf.T5EncoderModel(hf.T5Config(vocab_size=32, d_model=WIDTH, d_kv=8, d_ff=24, num_layers=1, num_heads=2))
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        return diffusers.FluxPipeline(
            **common, scheduler=scheduler, transformer=transformer, text_encoder_2=t5, tokenizer_2=None
        )
    common["scheduler"] = diffusers.EulerDiscreteScheduler(steps_offset=1)
    if family == "sd":
        unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        return diffusers.StableDiffusionPipeline(**common, **unchecked, unet=unet([True, True, False]))
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 2}
    denoiser = unet([False, True, True], **added, projection_class_embeddings_input_dim=28, use_linear_projection=True)
    second = clip(hf.CLIPTextModelWithProjection)
    return diffusers.StableDiffusionXLPipeline(**common, unet=denoiser, text_encoder_2=second, tokenizer_2=None)


def models(pipe):
    return {name: model for name, model in pipe.components.items() if isinstance(model, torch.nn.Module)}


def plain(name):
    return name.replace("text_model.", "")


def state(pipe):
    every = ((f"{part}.{name}", it) for part, model in models(pipe).items() for name, it in model.state_dict().items())
    return {plain(name): tensor for name, tensor in every if "embed_tokens" not in name}


def original_unet_names():
    """More names than any of these UNets has. The converter picks the true ones."""
    resnet = ["in_layers.0", "in_layers.2", "emb_layers.1", "out_layers.0", "out_layers.3", "skip_connection"]
    attention = [f"attn{n}.{layer}" for n in (1, 2) for layer in ("to_q", "to_k", "to_v", "to_out.0")]
    attention = ["proj_in", "proj_out"] + [
        f"transformer_blocks.0.{it}" for it in [*attention, "ff.net.0.proj", "ff.net.2"]
    ]
    yield from ["time_embed.0", "time_embed.2", "label_emb.0.0", "label_emb.0.2", "input_blocks.0.0", "out.2"]
    yield from ["input_blocks.3.0.op", "input_blocks.6.0.op", "output_blocks.5.2.conv"]
    yield from (f"middle_block.2.{it}" for it in resnet)
    blocks = [f"input_blocks.{n}" for n in (1, 2, 4, 5, 7, 8)] + [f"output_blocks.{n}" for n in range(9)]
    for block in [*blocks, "middle_block"]:
        yield from (f"{block}.0.{it}" for it in resnet)
        yield from (f"{block}.1.{it}" for it in attention)


def original_flux_shapes():
    yield from {"img_in": (WIDTH, 4), "txt_in": (WIDTH, WIDTH), "final_layer.linear": (4, WIDTH)}.items()
    yield "final_layer.adaLN_modulation.1", (2 * WIDTH, WIDTH)
    for name, inputs in {"time_in": 256, "guidance_in": 256, "vector_in": WIDTH}.items():
        yield from {f"{name}.in_layer": (WIDTH, inputs), f"{name}.out_layer": (WIDTH, WIDTH)}.items()
    double = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
    layers = {f"double_blocks.*.{side}_{name}": it for side in ("img", "txt") for name, it in double.items()}
    layers |= {"single_blocks.*.modulation.lin": (3, 1), "single_blocks.*.linear1": (7, 1)}
    layers |= {"single_blocks.*.linear2": (1, 5)}
    for layer, (name, (rows, columns)) in itertools.product("01", layers.items()):
        yield name.replace("*", layer), (rows * WIDTH, columns * WIDTH)


@functools.cache
def original_shapes(family):
    """The shape of each weight of the denoiser that a LoRA can change, by its module's original name."""
    if family == "flux":
        return dict(original_flux_shapes())
    model = pipeline(family).unet
    names = [*original_unet_names(), f"output_blocks.2.{1 if family == 'sd' else 2}.conv"]
    marked = {f"model.diffusion_model.{name}.{leaf}": name for name in names for leaf in ("weight", "bias")}
    origins = single_file_utils.convert_ldm_unet_checkpoint(marked, model.config)
    return {origins[name]: tensor.shape for name, tensor in model.state_dict().items() if tensor.ndim > 1}


def single_file(family):
    """Random weights under the original names."""
    tensors = {}
    for name, shape in original_shapes(family).items():
        prefix = "" if family == "flux" else "model.diffusion_model."
        tensors[f"{prefix}{name}.weight"] = torch.randn(shape)
        if not name.endswith(("to_q", "to_k", "to_v")):
            tensors[f"{prefix}{name}.bias"] = torch.randn(shape[0])
    if family == "flux":
        blocks = ["double_blocks.{}.img_attn", "double_blocks.{}.txt_attn", "single_blocks.{}"]
        for block, layer, norm in itertools.product(blocks, "01", ["query", "key"]):
            tensors[f"{block.format(layer)}.norm.{norm}_norm.scale"] = torch.randn(WIDTH // 2)
        return tensors
    prefix = "cond_stage_model" if family == "sd" else "conditioner.embedders.0"
    tensors |= {f"{prefix}.transformer.text_model.{plain(name)}": it for name, it in clip().state_dict().items()}
    if family == "sdxl":
        prefix = "conditioner.embedders.1.model"
        tensors[f"{prefix}.text_projection"] = torch.randn(WIDTH, WIDTH)
        shapes = {"attn.in_proj_weight": (3 * WIDTH, WIDTH), "attn.out_proj.weight": (WIDTH, WIDTH)}
        shapes |= {"mlp.c_fc.weight": (24, WIDTH), "mlp.c_proj.weight": (WIDTH, 24)}
        for layer, (name, shape) in itertools.product("01", shapes.items()):
            tensors[f"{prefix}.transformer.resblocks.{layer}.{name}"] = torch.randn(shape)
    return tensors


def converted(family, tensors):
    """A single file's tensors, as diffusers converts them."""
    pipe = pipeline(family)
    if family == "flux":
        convert = at_our_width(single_file_utils, "convert_flux_transformer_checkpoint_to_diffusers")
        parts = {"transformer": convert(dict(tensors))}
    else:
        parts = {"unet": single_file_utils.convert_ldm_unet_checkpoint(tensors, pipe.unet.config)}
        parts["text_encoder"] = single_file_utils.convert_ldm_clip_checkpoint(tensors)
    if family == "sdxl":
        prefix = "conditioner.embedders.1.model."
        parts["text_encoder_2"] = single_file_utils.convert_open_clip_checkpoint(pipe.text_encoder_2, tensors, prefix)
    return {plain(f"{part}.{name}"): it for part, found in parts.items() for name, it in found.items()}


def shapes(family):
    """The part, name and shape of each module that diffusers adapts."""
    for part, model in models(pipeline(family)).items():
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear | torch.nn.Conv2d) and not isinstance(model, hf.T5EncoderModel):
                if not part.startswith("text"):
                    yield part, name, module.weight.shape
                elif "layers" in name:
                    yield part, f"text_model.{plain(name)}", module.weight.shape


def factors(name, shape, down=".lora_down.weight", up=".lora_up.weight", alpha=None, rank=2):
    ones = [1] * (len(shape) - 2)
    tensors = {name + down: torch.randn(rank, *shape[1:]), name + up: torch.randn(shape[0], rank, *ones)}
    return tensors | ({f"{name}.alpha": torch.tensor(alpha)} if alpha else {})


def kohya(family, is_original):
    modules = [it for it in shapes(family) if not is_original or it[0].startswith("text")]
    if is_original:
        # Of FLUX, diffusers takes only the blocks from kohya.
        found = original_shapes(family).items()
        modules += [("unet", *it) for it in found if family != "flux" or "blocks" in it[0]]
        # It takes an upsampler that follows no attention for attention, and so passes it over.
        modules = [it for it in modules if it[1] != "output_blocks.2.1.conv"]
    else:
        # kohya trains SDXL under the original names, and diffusers knows this module only by those.
        modules = [it for it in modules if "add_embedding" not in it[1]]
    tensors = {}
    for part, name, shape in modules:
        prefix = "lora_te_" if (family, part) == ("sd", "text_encoder") else KOHYA[part]
        is_kernel = len(shape) == 4 and "proj" not in name
        settings = {"alpha": 1.0, "rank": 4} if is_kernel else {"alpha": 3.0}
        tensors |= factors(prefix + name.replace(".", "_"), shape, **settings)
    return tensors


def dotted(family, spelling):
    tensors = {}
    for part, name, shape in shapes(family):
        is_text = part.startswith("text")
        if spelling == "peft":
            tensors |= factors(f"{part}.{name}", shape, ".lora_A.weight", ".lora_B.weight")
        elif spelling == "older" and "attn" in name:
            layer = "lora_linear_layer" if is_text else "lora"
            tensors |= factors(f"{part}.{name}", shape, f".{layer}.down.weight", f".{layer}.up.weight")
        elif spelling == "processor" and "attn" in name:
            name = re.sub(r"(\w+)_proj$", r"to_\1", name) if is_text else name.replace(".to_", ".processor.to_")
            tensors |= factors(f"{part}.{name.removesuffix('.0')}", shape, "_lora.down.weight", "_lora.up.weight")
    return tensors


def write_with_settings(family, path):
    pipe = copy.deepcopy(pipeline(family))
    part = "transformer" if family == "flux" else "unet"
    patterns = {"rank_pattern": {"to_k": 2}, "alpha_pattern": {"to_v": 1}}
    configs = {
        part: {"target_modules": ["to_q", "to_k", "to_v", "conv1"], "use_rslora": True, "lora_alpha": 6} | patterns,
        "text_encoder": {"target_modules": ["q_proj", "fc1"], "lora_alpha": 12},
    }
    arguments = {}
    for name, settings in configs.items():
        config = peft.LoraConfig(r=4, init_lora_weights=False, **settings)
        getattr(pipe, name).add_adapter(config)
        arguments[f"{name}_lora_layers"] = peft.get_peft_model_state_dict(getattr(pipe, name))
        arguments[f"{name}_lora_adapter_metadata"] = config.to_dict()
    pipe.save_lora_weights(path.parent, weight_name=path.name, **arguments)


def write_lora(family, spelling, path):
    if spelling == "settings":
        write_with_settings(family, path)
    elif spelling == "comfy":
        blocks = (it for it in original_shapes(family).items() if "blocks" in it[0])
        pairs = (factors(f"diffusion_model.{name}", shape, alpha=3.0) for name, shape in blocks)
        save_file({name: tensor for pair in pairs for name, tensor in pair.items()}, path)
    elif spelling.startswith("kohya"):
        save_file(kohya(family, spelling == "kohya original"), path)
    else:
        save_file(dotted(family, spelling), path)
    return path


def updates(family, lora, scale=1.0):
    """What `fuse_lora` adds to each tensor."""
    pipe = copy.deepcopy(pipeline(family))
    # Only SDXL's pipeline passes on by itself the config that places the original block names.
    config = {"unet_config": pipe.unet.config} if family == "sd" else {}
    pipe.load_lora_weights(lora.parent, weight_name=lora.name, **config)
    pipe.fuse_lora(components=pipe._lora_loadable_modules, lora_scale=scale)
    pipe.unload_lora_weights()
    before = state(pipeline(family))
    added = {name: tensor - before[name] for name, tensor in state(pipe).items()}
    assert any(tensor.any() for tensor in added.values())
    return added


def read_pipeline(folder):
    files = folder.glob("*/*.safetensors")
    return {plain(f"{file.parent.name}.{name}"): it for file in files for name, it in load_file(file).items()}


def assert_added(after, before, *added):
    assert sorted(after) == sorted(before)
    for name, tensor in before.items():
        wanted = tensor + sum(it[name] for it in added)
        torch.testing.assert_close(after[name], wanted, atol=2e-5, rtol=1e-5, msg=lambda text, at=name: f"{at}: {text}")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for family in FAMILIES:
        pipeline(family).save_pretrained(folder / family)
        save_file(single_file(family), folder / f"{family}.safetensors")
    return folder


def merged_file(base, tmp_path, *flags):
    run("convert", base, tmp_path / "out.safetensors", "--force", *flags)
    return load_file(tmp_path / "out.safetensors")


SPELLINGS = [
    *itertools.product(FAMILIES, ["kohya original", "peft", "settings"]),
    *itertools.product(["sd", "sdxl"], ["kohya", "older", "processor"]),
    ("flux", "comfy"),
]


@pytest.mark.parametrize(("family", "spelling"), SPELLINGS)
def test_every_spelling_into_every_base(bases, tmp_path, family, spelling):
    lora = write_lora(family, spelling, tmp_path / "lora.safetensors")
    added = updates(family, lora, 0.7)
    flags = ["--merge-lora", lora, "--lora-scale", 0.7]
    run("convert", bases / family, tmp_path / "out", *flags)
    assert_added(read_pipeline(tmp_path / "out"), read_pipeline(bases / family), added)
    base = bases / f"{family}.safetensors"
    assert_added(converted(family, merged_file(base, tmp_path, *flags)), converted(family, load_file(base)), added)


@pytest.mark.parametrize("part", ["unet", "text_encoder", "text_encoder_2"])
def test_one_model_of_a_pipeline(bases, tmp_path, part):
    lora = write_lora("sdxl", "kohya original", tmp_path / "lora.safetensors")
    added = updates("sdxl", lora)
    before = {name: it for name, it in read_pipeline(bases / "sdxl").items() if name.startswith(f"{part}.")}
    for at, source in enumerate([[bases / "sdxl" / part], [bases / "sdxl", "--root", part]]):
        done = run("convert", *source, tmp_path / str(at) / part, "--merge-lora", lora)
        assert done.stderr.count("are left out") == 2
        assert_added(read_pipeline(tmp_path / str(at)), before, added)


def test_what_diffusers_passes_over_in_flux(bases, tmp_path):
    """The layers around the blocks, and T5. The same update under the original names is the measure."""
    tensors, changed = {}, load_file(bases / "flux.safetensors")
    for name, shape in original_shapes("flux").items():
        pair = factors("lora_unet_" + name.replace(".", "_"), shape, alpha=3.0)
        down, up, _ = pair.values()
        changed[f"{name}.weight"] = changed[f"{name}.weight"] + 1.5 * up @ down
        tensors |= pair
    before = converted("flux", load_file(bases / "flux.safetensors"))
    added = {name: torch.zeros(()) for name in state(pipeline("flux"))}
    added |= {name: tensor - before[name] for name, tensor in converted("flux", changed).items()}
    pair = factors("lora_te3_encoder_block_0_layer_0_SelfAttention_q", (WIDTH, WIDTH))
    down, up = pair.values()
    added["text_encoder_2.encoder.block.0.layer.0.SelfAttention.q.weight"] = up @ down
    save_file(tensors | pair, tmp_path / "lora.safetensors")
    run("convert", bases / "flux", tmp_path / "out", "--merge-lora", tmp_path / "lora.safetensors")
    assert_added(read_pipeline(tmp_path / "out"), read_pipeline(bases / "flux"), added)


def test_the_projection_that_open_clip_transposes(bases, tmp_path):
    pair = factors("lora_te2_text_projection", (WIDTH, WIDTH))
    down, up = pair.values()
    save_file(pair, tmp_path / "lora.safetensors")
    base, name = bases / "sdxl.safetensors", "text_encoder_2.text_projection.weight"
    after = converted("sdxl", merged_file(base, tmp_path, "--merge-lora", tmp_path / "lora.safetensors"))
    torch.testing.assert_close(after[name], converted("sdxl", load_file(base))[name] + up @ down)


def test_adapters_add_up_and_are_rounded_once(bases, tmp_path):
    loras = [write_lora("flux", it, tmp_path / f"{it}.safetensors") for it in ("comfy", "peft")]
    half = {
        f"model.diffusion_model.{name}": it.bfloat16() for name, it in load_file(bases / "flux.safetensors").items()
    }
    base = tmp_path / "half.safetensors"
    save_file(half, base)
    flags = ["--merge-lora", loras[0], "--merge-lora", loras[1], "--lora-scale", 0.5, "--lora-scale", 2]
    exact = merged_file(base, tmp_path, *flags, "--dtype", "f32")
    before = converted("flux", {name: it.float() for name, it in half.items()})
    assert_added(converted("flux", exact), before, updates("flux", loras[0], 0.5), updates("flux", loras[1], 2))
    assert_same(merged_file(base, tmp_path, *flags), {name: it.bfloat16() for name, it in exact.items()})


def test_a_model_saves_its_own_adapter(bases, tmp_path):
    model = copy.deepcopy(pipeline("sd").unet)
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=5, target_modules=["to_q", "conv2"], init_lora_weights=False))
    model.save_lora_adapter(tmp_path / "lora")
    model.fuse_lora()
    model.unload_lora()
    after = merged_file(bases / "sd/unet", tmp_path, "--merge-lora", tmp_path / "lora")
    torch.testing.assert_close(after, dict(model.state_dict()))


MID = "lora_unet_mid_block_attentions_0_proj_in"
GOOD = factors(MID, (16, 16, 1, 1))
PEFT_ENDS = (".lora_A.weight", ".lora_B.weight")
REFUSED = {
    "LoHa": {f"{MID}.hada_w1_a": torch.ones(16, 2)},
    "LoKr": {f"{MID}.lokr_w1": torch.ones(4, 4)},
    "DoRA": GOOD | {f"{MID}.dora_scale": torch.ones(16)},
    "lora_mid": GOOD | {f"{MID}.lora_mid.weight": torch.ones(2, 2, 1, 1)},
    "whole differences": GOOD | {f"{MID}.diff_b": torch.ones(16)},
    "both of its factors": {f"{MID}.lora_down.weight": torch.ones(2, 16)},
    "finite": GOOD | {f"{MID}.alpha": torch.tensor(float("nan"))},
    "no weight for it": GOOD | factors("lora_unet_down_blocks_2_attentions_0_proj_in", (16, 16)),
    "the base has [16, 16]": factors(MID, (8, 32)),
    "two pairs": GOOD | factors("lora_unet_middle_block_1_proj_in", (16, 16)),
    "changes nothing": factors("lora_te2_text_projection", (16, 16)),
    "adapter_config.json is missing": factors("base_model.model.conv_in", (8, 4, 3, 3), *PEFT_ENDS),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusals(bases, tmp_path, words):
    save_file(REFUSED[words], tmp_path / "lora.safetensors")
    done = run("convert", bases / "sd", tmp_path / "out", "--merge-lora", tmp_path / "lora.safetensors", code=2)
    assert words in done.stderr
    assert not (tmp_path / "out").exists()
