"""Real training runs, exported and loaded again; and zero-to-fp32 beside the script that it replaces."""

import json
import resource
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import safetensors.torch
import torch
from deepspeed.utils import zero_to_fp32
from support import BUILD, CORPUS, assert_same, exported, run, run_json
from transformers import AutoModelForCausalLM


@pytest.mark.parametrize("how", ["zero1", "zero2", "zero3", "fsdp2"])
def test_an_export_gives_the_logits_of_the_trained_weights(tmp_path, how):
    subprocess.run([sys.executable, Path(__file__).with_name("train.py"), how, tmp_path], check=True, timeout=300)
    answer = torch.load(tmp_path / "answer.pt")
    run("convert", tmp_path / "run", tmp_path / "out", "--dtype", answer["logits"].dtype)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="auto", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    torch.testing.assert_close(model(answer["prompt"]).logits, answer["logits"])


def read_folder(folder):
    readers = {".bin": torch.load, ".safetensors": safetensors.torch.load_file}
    read = lambda path: readers.get(path.suffix, lambda path: json.loads(path.read_text()))(path)  # noqa: E731
    return {path.name: read(path) for path in folder.iterdir()}


@pytest.mark.parametrize("case", ["stage2-fp16-dp3-frozen-tied", "stage3-fp16-dp3-subgroups"])
@pytest.mark.parametrize(
    "options",
    [{}, {"max_shard_size": "0.5KB"}, {"max_shard_size": "1KB", "safe_serialization": True}]
    + [{"exclude_frozen_parameters": True, "tag": "global_step3"}],
)
def test_zero_to_fp32_writes_what_the_script_writes(tmp_path, case, options):
    source = CORPUS / "deepspeed" / case
    zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(source, tmp_path / "script", **options)
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    run("zero-to-fp32", source, tmp_path / "ours", *flags)
    found, wanted = read_folder(tmp_path / "ours"), read_folder(tmp_path / "script")
    assert sorted(found) == sorted(wanted)
    for name in wanted:
        if name.endswith(".json"):
            assert found[name] == wanted[name]
        else:
            assert_same(found[name], wanted[name])


def test_a_thousand_ranks_need_few_open_files(tmp_path):
    ranks, weights = 1024, {"big": torch.randn(100, 50), "small": torch.randn(7)}
    padded = [torch.nn.functional.pad(w.flatten(), (0, -w.numel() % ranks)).view(ranks, -1) for w in weights.values()]
    for rank, flat in enumerate(torch.cat(padded, dim=1)):
        shapes = OrderedDict((name, tensor.shape) for name, tensor in weights.items())
        model = {"module": {name: torch.empty(0) for name in weights}, "param_shapes": [shapes], "dp_world_size": ranks}
        zero = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [flat.clone()]}
        torch.save(model, tmp_path / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        torch.save({"optimizer_state_dict": zero}, tmp_path / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    subprocess.run([BUILD / "ckpt", "convert", tmp_path, tmp_path / "out.pt"], check=True, preexec_fn=limit)
    assert_same(torch.load(tmp_path / "out.pt"), weights)
    tree = run_json("tree", tmp_path)
    assert [(files["name"][:22], files["tensor_count"]) for files in tree["children"]] == [
        ("zero_pp_rank_{0..1023}", 2 * ranks),
        ("zero_pp_rank_{0..1023}", ranks),
    ]


def trained(groups):
    torch.manual_seed(0)
    layers = [torch.nn.Embedding(5, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 5, bias=False)]
    model = torch.nn.Sequential(*layers)
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(groups(model))
    model(torch.arange(5)).square().sum().backward()
    optimizer.step()
    moments = ("exp_avg", "exp_avg_sq")
    state = {f"{n}.{key}": optimizer.state[p][key] for n, p in model.named_parameters() for key in moments}
    return {"G": model.state_dict(), "opt": optimizer.state_dict()}, state


@pytest.mark.parametrize(
    "groups",
    [lambda model: model.parameters(), lambda model: [{"params": [one]} for one in [*model.named_parameters()][::-1]]],
    ids=["by order", "by param_names"],
)
def test_an_ordinary_optimizer_gets_names(tmp_path, groups):
    checkpoint, wanted = trained(groups)
    torch.save(checkpoint, tmp_path / "c.pt")
    assert_same(exported(tmp_path / "c.pt", "--view", "optimizer"), wanted)
    assert_same(exported(tmp_path / "c.pt"), checkpoint["G"])


@pytest.mark.parametrize(
    "groups",
    [lambda model: [{"params": [one]} for one in model.parameters()], lambda model: list(model.parameters())[::-1]],
    ids=["several groups", "another order"],
)
def test_an_optimizer_that_cannot_be_matched_keeps_its_numbers(tmp_path, groups):
    torch.save(trained(groups)[0], tmp_path / "c.pt")
    assert "keeps its numbers" in run("ls", tmp_path / "c.pt", "--view", "optimizer").stderr
    assert run_json("ls", tmp_path / "c.pt", "--view", "optimizer")["tensors"][0]["name"] == "0.exp_avg"
