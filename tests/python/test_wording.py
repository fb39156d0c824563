"""Options are named as keywords, and nothing else in a message is touched."""

import inspect
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import ckpt

TABLE = Path(__file__).resolve().parents[2] / "crates/ckpt/src/wording/setting.rs"


def saved(path, *names):
    safetensors.numpy.save_file({name: np.ones(2, np.float32) for name in names}, path)
    return path


def test_a_name_from_a_file_is_not_reworded(tmp_path):
    source = saved(tmp_path / "in.safetensors", "--force", "b")
    with pytest.raises(ckpt.UnknownKeyError) as unknown:
        ckpt.open(source)["--forse"]
    assert unknown.value.help == "did you mean --force?"

    with pytest.raises(ckpt.RequestError) as collision:
        ckpt.convert(source, tmp_path / "out.safetensors", rename={"^b$": "--force"})
    assert 'would both be named "--force"' in str(collision.value)
    assert collision.value.help == "rename= or exclude= one of them"


def test_warnings_and_notes_name_keywords(tmp_path):
    source = saved(tmp_path / "in.safetensors", "a")
    with pytest.warns(ckpt.CheckpointWarning) as warned:
        result = ckpt.convert(source, tmp_path / "out.safetensors", rename={r"--add\.": ""}, dedup=True)
    unmatched = r"rename='--add\\.' matches no name"
    assert [str(warning.message) for warning in warned] == [unmatched]
    assert {unmatched, "dedup=True found no equal tensors"} <= {note.message for note in result.notes}


def test_a_keyword_need_not_be_spelled_as_its_flag(tmp_path):
    source = saved(tmp_path / "in.safetensors", "a")
    with pytest.raises(ckpt.RequestError) as refusal:
        ckpt.convert(source, tmp_path / "out", as_="hf", dedup=True)
    assert refusal.value.help == "leave it out; as_='hf' stores a tied weight once"


def test_the_notes_of_opening_name_keywords(corpus):
    run = corpus / "deepspeed/stage1-bf16-dp2-two-tags"
    assert any("(tag= picks one)" in note.message for note in ckpt.open(run).notes)
    assert any("(tag= picks one)" in note.message for note in ckpt.open(run).info().notes)


def test_findings_name_keywords(tmp_path):
    saved(tmp_path / "model.safetensors", "a")
    (tmp_path / ".ckpt-resume").mkdir()
    assert any(finding.message.endswith("again with resume=True") for finding in ckpt.check(tmp_path).findings)


def test_each_setting_is_a_flag_and_a_keyword():
    def options(command):
        return subprocess.check_output([sys.executable, "-m", "ckpt", command, "--help"], text=True)

    commands = re.findall(r"^  (\w[\w-]*)  ", options("--quiet").partition("Options:")[0], re.M)
    flags = set(re.findall(r"(?<!\S)-[\w-]+", "".join(options(name) for name in commands if name != "help")))
    calls = [getattr(ckpt, name) for name in dir(ckpt)] + list(vars(ckpt.Checkpoint).values())
    keywords = {name for call in filter(inspect.isfunction, calls) for name in inspect.signature(call).parameters}
    rows = re.findall(r'"(-[\w-]+)", +"(\w+)";', TABLE.read_text())
    assert len(rows) > 20
    assert [row for row in rows if row[0] not in flags or row[1] not in keywords] == []


def test_a_workers_error_names_keywords(tmp_path, monkeypatch):
    source, out = saved(tmp_path / "in.safetensors", "a"), tmp_path / "out"

    def run_here(perform, task, **_):
        # What the driver has begun gives way to other files, which only the worker sees.
        shutil.rmtree(out)
        ckpt.convert(source, out)
        return [pickle.loads(pickle.dumps(perform))(task, "1/1", 1)]

    monkeypatch.setattr("ckpt._ray.run", run_here)
    with pytest.raises(ckpt.ExistsError) as refusal:
        ckpt.convert(source, out, executor="ray")
    assert refusal.value.help == "replace it with force=True"
