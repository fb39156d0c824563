import json
import os
import shutil
import subprocess
import sys

import pytest
from test_operations import command

import ckpt


@pytest.fixture
def trained(corpus, tmp_path):
    return shutil.copytree(corpus / "runs/trainer", tmp_path / "run", copy_function=shutil.copy)


def test_saves_and_check_agree_on_where_to_resume(trained):
    (trained / "checkpoint-8/optimizer.pt").unlink()
    run, report = ckpt.saves(trained), ckpt.check(trained)
    assert (run.trainer, run.metric, run.best) == ("Trainer", "eval_loss", str(trained / "checkpoint-2"))
    assert [(save.step, save.resumes) for save in run.saves] == [(2, True), (4, True), (6, True), (8, False)]
    assert run.resume_from == report.newest_sound == str(trained / "checkpoint-6")
    assert not report.checkpoints[-1].resumes and "optimizer.pt" in report.checkpoints[-1].resumes.reason


def test_the_results_are_the_commands(trained):
    printed = command("info", trained, "--saves", "--json").stdout
    assert ckpt.saves(trained).to_dict() | {"kind": "run"} == json.loads(printed)
    printed = command("prune", trained, "--keep", "last", "--dry-run", "--json").stdout
    assert ckpt.prune(trained, "last").to_dict() == json.loads(printed)


def test_prune_removes_nothing_without_a_yes(trained):
    plan = ckpt.prune(trained, "best,last")
    assert [save.fate for save in plan.saves] == ["keep", "remove", "remove", "keep"]
    assert "yes=True" in repr(plan) and len(list(trained.iterdir())) == 4
    with pytest.raises(TypeError):
        ckpt.prune(trained, "last", yes="no")
    with pytest.raises(ckpt.RequestError, match="keep='best,last'"):
        ckpt.prune(trained, yes=True)
    assert ckpt.prune(trained, ["best", "last"], yes=True).bytes_freed == plan.bytes_freed
    assert sorted(path.name for path in trained.iterdir()) == ["checkpoint-2", "checkpoint-8"]


def test_the_rate_is_set_everywhere_or_there_is_a_warning(trained):
    save = trained / "checkpoint-4"
    with pytest.warns(ckpt.CheckpointWarning, match="lr= on the whole save"):
        ckpt.edit(save, {"learning_rate": 3e-4}, dry_run=True)
    ckpt.edit(save, lr=3e-4, in_place=True)
    assert ckpt.open(save).get_value("base_lrs") == [3e-4, 3e-4]


@pytest.mark.parametrize(("answer", "left"), [(b"y\n", 1), (b"\n", 4), (b"no\n", 4)])
def test_a_terminal_is_asked(trained, answer, left):
    keyboard, terminal = os.openpty()
    os.write(keyboard, answer)
    command = [sys.executable, "-m", "ckpt", "prune", trained, "--keep", "last"]
    subprocess.run(command, stdin=terminal, stderr=terminal, stdout=subprocess.DEVNULL, check=True, timeout=60)
    os.close(terminal), os.close(keyboard)
    assert len(list(trained.iterdir())) == left
