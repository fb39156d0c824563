"""Megatron loads what ckpt writes, and ckpt reads what Megatron saves, at random sizes."""

import importlib
import json
import os
import random
import re
import shlex
import sys
from functools import partial

import pytest
import torch
import transformers
from support import CORPUS, REPOSITORY, hashes, run

sys.path += [str(CORPUS / "make"), str(REPOSITORY / ".venv/megatron")]
common = importlib.import_module("make_trainers_common")
generator = importlib.import_module("make_megatron")

# What running on a CPU takes. Every argument that describes the model comes from ckpt.
ON_A_CPU = """--use-cpu-initialization --distributed-backend gloo --transformer-impl local --no-masked-softmax-fusion
    --no-bias-swiglu-fusion --no-rope-fusion --no-bias-dropout-fusion --no-gradient-accumulation-fusion
    --no-persist-layer-norm --no-one-logger --seq-length 32 --micro-batch-size 1 --global-batch-size 24
    --train-iters 10 --eval-interval 10 --lr 0.01 --save-interval 10 --mock-data --tokenizer-type NullTokenizer
    --make-vocab-size-divisible-by 8 --no-save-optim --no-save-rng --exit-on-missing-checkpoint"""
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
BIASES = {"attention_bias": True, "mlp_bias": True}
# The family, its further settings, the degrees (tensor, pipeline, expert), and further arguments.
CASES = {
    "llama": ("llama", {}, (2, 2, 1), ""),
    "llama-3": (
        "llama",
        {"rope_scaling": common.llama3_scaling(32.0), "max_position_embeddings": 131072, "tie_word_embeddings": True},
        (1, 2, 1),
        "--num-layers-per-virtual-pipeline-stage 1",
    ),
    "linear scaling": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, (1, 1, 1), ""),
    "biases": ("llama", BIASES, (3, 1, 1), ""),
    "mistral": ("mistral", {"sliding_window": 5}, (1, 2, 1), "--decoder-first-pipeline-num-layers 1"),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}, (2, 1, 1), ""),
    "qwen3": ("qwen3", {"num_key_value_heads": 1, "num_attention_heads": 4}, (2, 1, 1), ""),
    "mixtral": ("mixtral", {"num_local_experts": 4}, (2, 1, 2), "--expert-tensor-parallel-size 1"),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]}, (1, 2, 2), ""),
    "qwen2-moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 20}, (2, 1, 1), ""),
}


def random_model(name):
    model_type, more, (ranks, _, _), _ = CASES[name]
    pick = random.Random(name).choice
    kv_heads, head_dim = ranks * pick([1, 2]), pick([4, 8, 12])
    heads = kv_heads * pick([1, 2, 3])
    sizes = heads * head_dim, 4, heads, kv_heads, 6 * pick([2, 5, 7]), pick([37, 50, 64])
    settings = common.model(model_type, *sizes, head_dim=head_dim, rope_theta=pick([1e4, 5e5]))
    config = transformers.AutoConfig.for_model(**settings | {"max_position_embeddings": 64} | more)
    model = transformers.AutoModelForCausalLM.from_config(config, **EAGER)
    for key, parameter in model.named_parameters():
        parameter.data = common.random_weight(len(name), key, parameter.shape)
    return model.eval()


def load_run_and_save(folder, arguments, tokens, rank):
    """What pretrain_gpt.py does before its loop, with Megatron's own model builder. Then a save in each form."""
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training.argument_utils import pretrain_cfg_container_from_args

    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    torch.compiler.set_stance("force_eager")
    generator.cuda_on_cpu.install()
    generator.initialize._compile_dependencies = lambda: None
    sys.argv = ["pretrain_gpt.py", *arguments]
    args = generator.arguments.parse_and_validate_args()
    container = pretrain_cfg_container_from_args(args)
    container.model.parallel_output = False
    generator.global_vars.set_run_config(container)
    container.validate()
    generator.initialize.initialize_megatron(allow_no_cuda=True, training=True)
    kind = generator.ModelType.encoder_or_decoder
    chunks, optimizer, scheduler = generator.training.setup_model_and_optimizer(
        kind, cfg_container=container, pg_collection=ProcessGroupCollection.use_mpu_process_groups()
    )
    logits = generator.forward(chunks, tokens)
    if rank == 0:
        torch.save(logits, folder / "logits.pt")
    for form in ("torch_dist", "torch"):
        generator.checkpointing.save_checkpoint(
            7, chunks, optimizer, scheduler, 0, save=str(folder / form), ckpt_format=form
        )


@pytest.mark.parametrize("name", CASES)
def test_megatron_computes_the_same_and_its_saves_lead_back(name, tmp_path):
    _, _, (tensor, pipeline, expert), more = CASES[name]
    model = random_model(name)
    model.save_pretrained(tmp_path / "hf")
    original, tokens = hashes(tmp_path / "hf"), common.tokens(model.config.vocab_size)
    with torch.no_grad():
        wanted = model(tokens).logits

    done = run("convert", tmp_path / "hf", tmp_path / "start", "--as", "megatron")
    arguments = f"""{re.search("--num-layers .*", done.stderr)[0]} {ON_A_CPU} {more} --load {tmp_path}/start
        --tensor-model-parallel-size {tensor} --pipeline-model-parallel-size {pipeline}
        --expert-model-parallel-size {expert} --save {tmp_path}/torch_dist"""
    work = partial(load_run_and_save, tmp_path, shlex.split(arguments), tokens)
    common.run_ranks(max(tensor, expert) * pipeline, work)
    logits = torch.load(tmp_path / "logits.pt")[..., : wanted.shape[-1]]
    torch.testing.assert_close(logits, wanted, atol=5e-4, rtol=1e-4)

    for form in ("start", "torch_dist", "torch"):
        back = tmp_path / f"from-{form}"
        run("convert", tmp_path / form, back, "--as", "hf")
        assert hashes(back) == original, form
        assert json.loads((back / "config.json").read_text())["model_type"] == model.config.model_type
        with torch.no_grad():
            again = transformers.AutoModelForCausalLM.from_pretrained(back, **EAGER)
            assert torch.equal(again(tokens).logits, wanted), form
        run("check", tmp_path / form)
