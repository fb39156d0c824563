"""Make the verl-* cases with verl's FSDPCheckpointManager. `pip install --no-deps verl omegaconf`."""

from __future__ import annotations

import importlib.metadata
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import absent_packages
import make_trainers_common as common
import torch
import transformers
from make_trainers_common import model
from omegaconf import OmegaConf
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

absent_packages.pretend("ray", "tensordict", "codetiming", "verl.protocol", "verl.workers")
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager  # noqa: E402

STEP = 20


@dataclass(frozen=True)
class Case:
    name: str
    about: str
    config: dict[str, Any]
    world: int


def write(case: Case, rank: int) -> None:
    config = transformers.AutoConfig.for_model(**case.config, dtype="bfloat16")
    actor = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    actor.config.architectures, actor.config.dtype = [type(actor).__name__], torch.bfloat16  # as the base model said
    for name, parameter in actor.named_parameters():
        parameter.data = common.random_weight(len(case.about), name, parameter.shape)
    if rank == 0:
        with tempfile.TemporaryDirectory() as folder:
            actor.save_pretrained(folder)
            tensors = load_file(f"{folder}/model.safetensors")
        actor.config.dtype = torch.bfloat16
    mesh = init_device_mesh("cpu", (case.world,), mesh_dim_names=("fsdp",))
    for module in (*actor.model.layers, actor):
        fully_shard(module, mesh=mesh)
    contents = OmegaConf.create({"save_contents": ["model", "extra"], "load_contents": ["model"]})
    manager = FSDPCheckpointManager(actor, checkpoint_config=contents)
    manager.save_checkpoint(f"checkpoints/global_step_{STEP}/actor", global_step=STEP)
    with torch.no_grad():
        logits = actor(common.tokens(case.config["vocab_size"])).logits
    if rank == 0:
        Path("checkpoints/latest_checkpointed_iteration.txt").write_text(str(STEP))
        producer = f"verl {importlib.metadata.version('verl')} (FSDPCheckpointManager), {common.TORCH}, FSDP2 on CPU"
        producer += " over gloo; the trainer's folder names and tracker file simulated"
        reference = "the sharded actor; the tensors are its save_pretrained before sharding"
        target = f"checkpoints/global_step_{STEP}/actor"
        own = f"{target}/huggingface/config.json"
        common.write_expected(case.about, producer, target, tensors, case.config, logits, reference, own_config=own)


def build(case: Case) -> None:
    common.run_ranks(case.world, partial(write, case))


# fmt: off
CASES = [
    Case("trainers/verl-qwen2-fsdp2",
         "The config is in huggingface/ and says bfloat16, but the weights are fp32. The tied head is stored twice.",
         model("qwen2", 32, 2, 4, 2, 40, 51, tie_word_embeddings=True), world=2),
    Case("trainers/verl-qwen3-moe-fsdp2",
         "In memory transformers 5 fuses the experts (experts.gate_up_proj); "
         "save_pretrained writes one tensor for each.",
         model("qwen3_moe", 32, 2, 4, 2, 40, 41, head_dim=8, num_local_experts=4, num_experts_per_tok=2,
               moe_intermediate_size=12), world=2),
]
# fmt: on

if __name__ == "__main__":
    common.build_all(CASES, build)
