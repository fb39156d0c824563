"""Stock DeepSpeed resumes what `set` and `reshard` write."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import hashes, raw, run, run_json

RICH = {"groups": 2, "tied": True, "buffers": True, "frozen": ["layers.0.up.weight"]}
STAGES = {
    "stage 1": {"stage": 1, **RICH},
    "stage 2": {"stage": 2, "dtype": "fp16", **RICH},
    "stage 3": {"stage": 3, "zero": {"sub_group_size": 100}, **RICH},
}
SETTINGS = {
    "round robin, aligned": {"stage": 2, "zero": {"round_robin_gradients": True, "parameter_alignment": True}},
    "BF16_Optimizer": {"stage": 1, "config": {"data_types": {"grad_accum_dtype": "fp32"}}},
}


@pytest.fixture(scope="module")
def deepspeed(tmp_path_factory):
    """Runs a job, and returns the folder that it saved with each rank's report."""
    script = Path(__file__).with_name("resume.py")
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def job(case, world, load=None):
            save = tmp_path_factory.mktemp("run")
            request = {"case": case, "world": world, "save": str(save)} | ({"load": str(load)} if load else {})
            print(json.dumps(request), file=server.stdin, flush=True)
            assert "finished\n" in server.stdout, "DeepSpeed failed"
            return save, [json.loads((save / f"report{rank}.json").read_text()) for rank in range(world)]

        yield job


def sha256(tensor):
    return hashlib.sha256(raw(tensor)).hexdigest()


@pytest.mark.parametrize("case", STAGES.values(), ids=STAGES)
def test_after_a_step_edit_and_a_weight_edit(deepspeed, tmp_path, case):
    save, (before, _) = deepspeed(case, 2)
    new = {
        "lm_head.weight": torch.randn(13, 9),
        "layers.0.up.weight": torch.randn(15, 9),
        "norm.running_mean": torch.randn(9),
    }
    for name, tensor in new.items():
        np.save(tmp_path / f"{name}.npy", tensor.numpy())
    run("set", save, "*.state.*.step=2600", "global_steps=70000", "*.loss_scaler.cur_scale:float=64", "--in-place")
    run("set", save, *(f"{name}=@{tmp_path / name}.npy" for name in new), "-o", tmp_path / "edited")

    half = torch.float16 if case.get("dtype") == "fp16" else torch.bfloat16
    new["embed.weight"] = new["lm_head.weight"]
    before["weights"]["embed.weight"]["sha256"] = sha256(new["embed.weight"])
    for name, tensor in new.items():
        before["half"][name]["sha256"] = sha256(
            tensor.to(torch.float32 if before["half"][name]["dtype"] == "F32" else half)
        )
    for after in deepspeed(case, 2, tmp_path / "edited")[1]:
        assert (set(after["steps"]), after["global_steps"]) == ({2601}, 70001)
        assert [after[part] for part in ("weights", "optimizer", "half")] == [
            before[part] for part in ("weights", "optimizer", "half")
        ]


@pytest.mark.parametrize("name", [*STAGES, *SETTINGS])
def test_after_a_reshard_from_2_to_3_and_from_3_to_2(deepspeed, tmp_path, name):
    case = (STAGES | SETTINGS)[name]
    original, (before, _) = deepspeed(case, 2)
    save = original
    for world in (3, 2):
        run("reshard", save, tmp_path / str(world), "--world-size", world)
        save, reports = deepspeed(case, world, tmp_path / str(world))
        for after in reports:
            assert (set(after["steps"]), after["global_steps"], after["half"]) == ({4}, 4, before["half"])
            # With a round robin, DeepSpeed's own accessors return scrambled values.
            if "round robin" not in name:
                assert (after["weights"], after["optimizer"]) == (before["weights"], before["optimizer"])
        for view in ("model", "optimizer"):
            assert hashes(save, "--view", view) == hashes(original, "--view", view)
        for file in (save / "global_step3").glob("*.pt"):
            ours, theirs = (
                description(folder / file.name, name) for folder in (tmp_path / f"{world}/global_step3", file.parent)
            )
            assert ours == theirs, file.name


@pytest.mark.parametrize("stage", [2, 3])
def test_after_a_new_rate(deepspeed, stage):
    case = {"stage": stage, "groups": 2, "config": {"scheduler": {}}}
    save, _ = deepspeed(case, 2)
    run("set", save, "--lr", "3e-4", "--in-place")
    for after in deepspeed(case, 2, save)[1]:
        assert (after["rates"], after["global_steps"]) == ([3e-4, 3e-4], 4)


def description(file, name):
    """What a file holds, less what DeepSpeed itself saves otherwise once it has resumed."""
    root = run_json("get", file)
    fields = root.get("optimizer_state_dict", {})
    if "round robin" in name:
        fields.pop("param_slice_mappings", None)
    root.pop("shared_params", None)
    return json.dumps(root, indent=1).splitlines()
