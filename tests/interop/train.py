"""Train a tiny Llama on three CPU ranks, and save it with the logits that it then gives.

python train.py {zero1,zero2,zero3,fsdp2} FOLDER
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

RANKS, VOCABULARY = 3, 37
PROMPT = torch.arange(12).view(2, 6)


def batches(rank):
    return torch.randint(VOCABULARY, (3, 2, 8), generator=torch.Generator().manual_seed(rank))


def with_deepspeed(model, stage, rank, folder):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model.model.norm.requires_grad_(False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.05)
    zero = {"stage": stage, "reduce_bucket_size": 4096}
    config = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True}, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for tokens in batches(rank):
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()
    engine.save_checkpoint(folder / "run")
    return engine


def with_fsdp(model, rank, folder):
    for module in (*model.model.layers, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    for tokens in batches(rank):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder / "run")
    return model


def main(rank, how, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/meet", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 25, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **sizes)
    model = LlamaForCausalLM(config)
    trained = with_fsdp(model, rank, folder) if how == "fsdp2" else with_deepspeed(model, int(how[-1]), rank, folder)
    with torch.no_grad():
        logits = trained(PROMPT).logits
    if rank == 0:
        config.save_pretrained(folder / "run")
        torch.save({"prompt": PROMPT, "logits": logits}, folder / "answer.pt")
    torch.distributed.barrier()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (sys.argv[1], Path(sys.argv[2])), RANKS, start_method="fork")
