"""torchtitan and torch.distributed.checkpoint load what ckpt writes. test_frameworks.py runs these."""

import ast
import importlib
import random
import re
import sys
from dataclasses import replace
from functools import partial

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from support import CORPUS, REPOSITORY, assert_same, hashes, run
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

sys.path += [str(CORPUS / "make"), str(REPOSITORY / ".venv/torchtitan")]
common = importlib.import_module("make_trainers_common")
# It also stands in for the packages that torchtitan imports and that take no part here.
generator = importlib.import_module("make_torchtitan")


def random_model(model_type, seed):
    pick = random.Random(seed).choice
    kv_heads, head_dim = pick([1, 2, 3]), pick([4, 8, 12])
    heads = kv_heads * pick([1, 2, 4])
    settings = common.model(model_type, heads * head_dim, pick([1, 3]), heads, kv_heads, pick([20, 33]), pick([37, 64]))
    settings |= {"tie_word_embeddings": seed % 2 == 1, "rope_theta": pick([1e4, 5e5])}
    if model_type != "llama":
        settings |= {"head_dim": head_dim, "hidden_size": pick([16, 24]), "rms_norm_eps": 1e-6}
    elif seed % 2:
        scaling = common.llama3_scaling(32.0) | {"high_freq_factor": 2.0, "original_max_position_embeddings": 32}
        settings |= {"rope_scaling": scaling, "max_position_embeddings": 1024}
    if model_type == "qwen3_moe":
        settings |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "norm_topk_prob": True}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    for name, parameter in model.named_parameters():
        parameter.data = common.random_weight(seed, name, parameter.shape)
    return model.eval()


def titan_model(printed):
    """The model that the note of `--as torchtitan` describes, from that note alone."""
    from torchtitan.config.parallelism import ParallelismConfig

    module = re.search(r"torchtitan\.models\.\w+", printed)[0]
    said = {name: ast.literal_eval(value) for name, value in re.findall(r"(\w+)=([^,\n]+)", printed)}
    flavors = importlib.import_module(f"{module}.flavors")
    base = flavors.build_model_config("debugmodel", parallelism=ParallelismConfig(), seq_len=64, attn_backend="flex")
    rotary = {name: said.pop(name) for name in list(said) if re.search("theta|scaling|_freq_|original_", name)}
    rope = replace(base.layers[0].attention.rope, dim=said["head_dim"], **rotary)
    dim, vocabulary, is_tied = said["dim"], said.pop("vocab_size"), said.pop("enable_weight_tying")
    assert said.pop("eps") == base.norm.eps
    if module.endswith("llama3"):
        del said["head_dim"]
        build_layers = flavors._build_llama3_layers
    elif said.pop("route_norm", False):
        build_layers = partial(flavors._build_qwen3_moe_layers, enable_ep=False)
    else:
        build_layers = flavors._build_qwen3_layers
    config = replace(
        base,
        dim=dim,
        vocab_size=vocabulary,
        layers=build_layers(**said, rope=rope, attn_backend="flex", enable_sp=False),
        enable_weight_tying=is_tied,
        tok_embeddings=replace(base.tok_embeddings, num_embeddings=vocabulary, embedding_dim=dim),
        norm=replace(base.norm, normalized_shape=dim),
        lm_head=replace(base.lm_head, in_features=dim, out_features=vocabulary),
    )
    model = config.build()
    for layer in model.layers.values():
        layer.attention.inner_attention.forward = generator.causal_attention
    return model, model.state_dict_adapter_cls(config, None)


def load(model, folder):
    from torchtitan.components.checkpointer import CheckpointManager

    config = CheckpointManager.Config(initial_load_path=str(folder))
    parts = {"model_parts": [model], "optimizers": None, "lr_schedulers": None, "ema": None}
    manager = CheckpointManager(config, **parts, extra_states={}, sd_adapter=None)
    manager.folder = str(folder / "no-earlier-steps")
    assert manager.load()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "qwen3_moe"])
def test_torchtitan_loads_the_export_and_computes_the_same(model_type, seed, tmp_path):
    model = random_model(model_type, seed)
    model.save_pretrained(tmp_path / "hf")
    done = run("convert", tmp_path / "hf", tmp_path / "titan", "--as", "torchtitan", "--max-shard-size", "3kB")
    theirs, adapter = titan_model(done.stderr)
    load(theirs, tmp_path / "titan")

    saved = safetensors.torch.load_file(tmp_path / "hf/model.safetensors")
    assert_same(adapter.to_hf(theirs.state_dict()), saved)
    # torchtitan's experts compute in BF16, through a kernel for GPUs.
    if model_type != "qwen3_moe":
        tokens = common.tokens(model.config.vocab_size)
        with torch.no_grad():
            logits = theirs(tokens[0], torch.arange(tokens.shape[1]))
            torch.testing.assert_close(logits, model(tokens).logits[0], atol=2e-4, rtol=1e-4)

    dcp.save(theirs.state_dict(), checkpoint_id=tmp_path / "run/step-5")
    run("convert", tmp_path / "run", tmp_path / "back", "--as", "hf", "--config", tmp_path / "hf")
    assert hashes(tmp_path / "back") == hashes(tmp_path / "hf")


def tensors_of_all_kinds():
    torch.manual_seed(0)
    return {
        "matrix": torch.randn(37, 10),
        "stack.of.experts": torch.randn(3, 5, 9, 12).bfloat16(),
        "vector": torch.arange(700),
        "codes": torch.randn(40, 16).to(torch.float8_e4m3fn),
        "mask": torch.randn(6, 7) > 0,
        "scalar": torch.tensor(1.5, dtype=torch.float64),
        "empty": torch.zeros(0, 4),
    }


@pytest.fixture
def written(tmp_path):
    safetensors.torch.save_file(tensors_of_all_kinds(), tmp_path / "in.safetensors")
    run("convert", tmp_path / "in.safetensors", tmp_path / "out", "--format", "dcp", "--max-shard-size", "150B")
    return tmp_path / "out"


def test_torch_rebuilds_the_state_from_the_metadata_alone(written, tmp_path):
    dcp_to_torch_save(written, tmp_path / "whole.pt")
    assert_same(torch.load(tmp_path / "whole.pt"), tensors_of_all_kinds())


def load_on_a_mesh(folder, _rank):
    mesh = init_device_mesh("cpu", (2, 2))
    wanted = {name: tensors_of_all_kinds()[name] for name in ("matrix", "stack.of.experts")}
    state = {name: distribute_tensor(torch.zeros_like(it), mesh, [Shard(0), Shard(1)]) for name, it in wanted.items()}
    dcp.load(state, checkpoint_id=folder)
    assert_same({name: tensor.full_tensor() for name, tensor in state.items()}, wanted)


def test_ranks_load_their_own_boxes(written):
    common.run_ranks(4, partial(load_on_a_mesh, written))


def test_torch_reads_an_edited_value(tmp_path):
    save = CORPUS / "trainers/torchtitan-llama3-with-optimizer/checkpoint"
    run("set", save, "train_state.step=100000", "*.lr=0.5", "-o", tmp_path / "edited")
    dcp_to_torch_save(tmp_path / "edited/step-10", tmp_path / "whole.pt")
    state = torch.load(tmp_path / "whole.pt")
    assert state["train_state"] == {"step": 100000, "ntokens_seen": 320}
    assert {value for key, value in state["optimizer"].items() if key.endswith(".lr")} == {0.5}
