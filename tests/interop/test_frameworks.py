"""Models of random sizes, cut over random numbers of ranks as each framework cuts them.

The corpus has saves of the real frameworks. These take the same rules to other sizes.
"""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support import hashes, run, run_json

META_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
    **{f"mlp.{name}_proj": f"feed_forward.w{number}" for number, name in enumerate(["gate", "down", "up"], 1)},
}


def test_torchtitan():
    """In a process of its own, since importing torchtitan patches torch and takes stand-ins for packages."""
    tests = Path(__file__).with_name("with_torchtitan.py")
    done = subprocess.run([sys.executable, "-m", "pytest", "--quiet", tests], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def saved_model(folder, seed, model_type, **settings):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for parameter in model.parameters():
        # Few bits, so that shares of a bias add up exactly.
        parameter.data = torch.randint(-64, 64, parameter.shape) / 256
    model.save_pretrained(folder)
    return model.eval()


def assert_exports_as(source, model, folder):
    run("convert", source, folder / "out", "--as", "hf")
    assert hashes(folder / "out") == hashes(folder / "hf")
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder / "out")
    tokens = torch.arange(16)[None]
    assert torch.equal(exported(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("seed", range(8))
def test_metas_files(seed, tmp_path):
    pick, ranks = random.Random(seed).choice, 2 ** (seed % 4)
    heads, head_dim, layers = pick([8, 16]), pick([4, 6]), pick([1, 11])
    kv_heads, width, theta = pick([2, 4, 8]), heads * head_dim, pick([1e4, 5e5])
    sizes = {"hidden_size": width, "intermediate_size": pick([24, 40]), "vocab_size": pick([32, 56])}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    model = saved_model(tmp_path / "hf", seed, "llama", **sizes, rope_theta=theta, rms_norm_eps=1e-5)

    files, axis_of_embedding = [{} for _ in range(ranks)], pick([0, 1])
    for name, tensor in model.state_dict().items():
        for old, new in META_NAMES.items():
            name = name.replace(old, new)
        module = name.split(".")[-2]
        if module in ("wq", "wk"):
            tensor = tensor.view(-1, 2, head_dim // 2, width).transpose(1, 2).reshape(tensor.shape)
        if module in ("wk", "wv") and ranks > kv_heads:
            tensor = tensor.view(kv_heads, -1).repeat_interleave(ranks // kv_heads, 0).view(-1, width)
        axis = {"wo": 1, "w2": 1, "tok_embeddings": axis_of_embedding}.get(module, 0)
        for file, piece in zip(files, [tensor] * ranks if "norm" in name else tensor.chunk(ranks, axis), strict=True):
            file[name] = piece.clone()
    (tmp_path / "meta").mkdir()
    for rank, file in enumerate(files):
        torch.save(file, tmp_path / f"meta/consolidated.{rank:02}.pth")
    params = {"dim": width, "n_layers": layers, "n_heads": heads, "n_kv_heads": kv_heads, "vocab_size": -1}
    (tmp_path / "meta/params.json").write_text(json.dumps(params | {"rope_theta": theta, "norm_eps": 1e-5}))
    assert_exports_as(tmp_path / "meta", model, tmp_path)


def neox_modules(model):
    """The state of each module of GPT-NeoX's list, by its number."""
    trunk, layers = model.gpt_neox, model.config.num_hidden_layers
    head = "word_embeddings" if model.config.tie_word_embeddings else "final_linear"
    return {
        0: {"word_embeddings.weight": trunk.embed_in.weight.data},
        **{number: layer.state_dict() for number, layer in enumerate(trunk.layers, 2)},
        layers + 3: trunk.final_layer_norm.state_dict(prefix="norm."),
        layers + 4: {f"{head}.weight": model.get_output_embeddings().weight.data},
    }


def neox_piece(name, tensor, rank, ranks, is_parallel):
    is_row_parallel = ".dense." in name or "4h_to_h" in name
    if "norm" in name:
        return tensor
    if is_row_parallel and name.endswith("bias"):
        return tensor / ranks if is_parallel else tensor
    return tensor.chunk(ranks, int(is_row_parallel))[rank].clone()


@pytest.mark.parametrize("seed", range(9))
def test_gpt_neox_saves(seed, tmp_path):
    pick, ranks, stages = random.Random(seed).choice, 2 ** (seed % 3), [0, 1, 3][seed // 3]
    layers, heads, is_parallel = pick([3, 10]), pick([4, 8]), seed % 2 == 0
    is_tied, rotary = stages > 0 and pick([False, True]), pick([0.25, 1.0])
    sizes = {"hidden_size": heads * 8, "num_attention_heads": heads, "max_position_embeddings": 64}
    settings = {"use_parallel_residual": is_parallel, "tie_word_embeddings": is_tied, "rotary_pct": rotary}
    settings |= {"num_hidden_layers": layers, "intermediate_size": heads * 32, "vocab_size": 48, "layer_norm_eps": 1e-3}
    model = saved_model(tmp_path / "hf", seed, "gpt_neox", **sizes, **settings, rotary_emb_base=500)

    save = tmp_path / "run/global_step7"
    (save / "configs").mkdir(parents=True)
    (tmp_path / "run/latest").write_text(save.name)
    (save / "configs/model.yml").write_text(
        f"# Old configs have dashes.\npos-emb: rotary\nrotary-pct: {rotary}\nrotary-emb-base: 500\n"
        f"gpt-j-residual: {is_parallel}\nno-weight-tying: {not is_tied}\nlayernorm-epsilon: 1e-3\n"
    )
    (save / "configs/setup.yml").write_text('{\n  # Flow style\n  "seq_length": 64,\n  "train_iters": 10,\n}\n')
    args = sizes | {"num_layers": layers, "padded_vocab_size": 48, "model_parallel_size": ranks}
    state = {"buffer_names": [], "param_shapes": None, "global_steps": 7, "dp_world_size": 1, "args": args}
    state |= {"mp_world_size": ranks * max(stages, 1), "optimizer": None, "module": None}
    for rank in range(ranks):
        sequential = {}
        for number, module in neox_modules(model).items():
            own = {name: neox_piece(name, tensor, rank, ranks, is_parallel) for name, tensor in module.items()}
            sequential |= {f"sequential.{number}.{name}": tensor for name, tensor in own.items()}
            if stages:
                torch.save(own, save / f"layer_{number:02}-model_{rank:02}-model_states.pt")
        for stage in range(max(stages, 1)):
            file = save / f"mp_rank_{stage * ranks + rank:02}_model_states.pt"
            torch.save(state if stages else state | {"module": sequential}, file)
    assert_exports_as(tmp_path / "run", model, tmp_path)
    assert run_json("info", tmp_path / "run")["architecture"]["layers"] == layers
