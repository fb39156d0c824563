"""Train the README's example with real DeepSpeed, on two CPU processes.

    .venv/bin/python examples/make_tiny_llama_zero2.py

`scripts/test --interop` creates that environment.
"""

import os
import shutil
import tempfile
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
from transformers import LlamaConfig, LlamaForCausalLM

RUN = Path(__file__).with_name("tiny-llama-zero2")
RANKS, STEPS, VOCABULARY = 2, 20, 64


def train(rank: int, rendezvous: str) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    torch.distributed.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=RANKS)
    # Plain gloo, so that nothing has to be compiled.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    torch.manual_seed(0)
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=40,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
    )
    model = LlamaForCausalLM(config)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=3e-3),
        config={"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": True}, "zero_optimization": {"stage": 2}},
    )
    torch.manual_seed(rank)
    for _ in range(STEPS):
        counting = (torch.randint(VOCABULARY, (4, 1)) + torch.arange(16)) % VOCABULARY
        engine.backward(engine(counting, labels=counting).loss)
        engine.step()
    engine.save_checkpoint(str(RUN))
    if rank == 0:
        config.save_pretrained(RUN)


def main() -> None:
    shutil.rmtree(RUN, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(train, (f"file://{scratch}/rendezvous",), RANKS)
    # DeepSpeed copies its own scripts into every checkpoint.
    for script in RUN.glob("*.py"):
        script.unlink()


if __name__ == "__main__":
    main()
