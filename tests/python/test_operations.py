import doctest
import inspect
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from html.parser import HTMLParser

import numpy as np
import pandas
import pytest
import safetensors.numpy

import ckpt


def command(*args):
    return subprocess.run([sys.executable, "-m", "ckpt", *map(str, args)], capture_output=True, text=True)


def test_results_have_the_fields_of_the_commands_json(run):
    assert ckpt.open(run).info().to_dict() == json.loads(command("info", run, "--json").stdout)
    printed = json.loads(command("stats", run, "--bins", 4, "--json").stdout)["tensors"]
    assert json.loads(json.dumps([row.to_dict() for row in ckpt.stats(run, bins=4)])) == printed
    failed = command("ls", run / "nothing")
    assert failed.returncode == 2 and "no such file" in failed.stderr


def test_tables_go_into_pandas(run):
    checkpoint = ckpt.open(run)
    frame = pandas.DataFrame(checkpoint.stats("attn")).set_index("name")
    name = frame.index[0]
    assert len(frame) == 16 and frame.loc[name, "std"] == pytest.approx(checkpoint[name].numpy().std())
    assert pandas.DataFrame(checkpoint.ls())["bytes"].sum() == checkpoint.info().bytes
    assert list(checkpoint.stats("layers", by="layer").to_dict()["name"]) == [f"model.layers.{n}" for n in range(4)]
    with pytest.raises(KeyError):
        checkpoint.stats("no-such-layer")


def test_diff_by_layer_and_against_several(run, tmp_path):
    for dtype in ("bf16", "f16", "f32"):
        ckpt.convert(run, tmp_path / f"{dtype}.safetensors", dtype=dtype)
    found = ckpt.diff(run, tmp_path / "f32.safetensors", by="layer", same=True)
    assert "model.layers.0" in [group.name for group in found.groups]
    assert len(found.unchanged) == found.same == sum(group.tensor_count for group in found.groups)
    whole, coarse, fine = ckpt.diff_each(run, [tmp_path / f"{dtype}.safetensors" for dtype in ("bf16", "f16", "f32")])
    assert (whole.bits_per_weight, coarse.bits_per_weight, whole.diff.equal) == (32, 16, True)
    assert 0 == whole.rel_l2 < fine.rel_l2 < coarse.rel_l2


def test_diff_transposes(tmp_path):
    a, b = tmp_path / "torch.npz", tmp_path / "keras.npz"
    dense, conv = np.arange(9.0).reshape(3, 3), np.arange(120.0).reshape(2, 3, 4, 5)
    np.savez(a, dense=dense, conv=conv)
    np.savez(b, dense=dense.T, conv=conv.transpose(2, 3, 1, 0))
    assert [change.name for change in ckpt.diff(a, b, transpose="conv").changed] == ["dense"]
    for transpose in ["conv", "dense"], {"dense": None, "conv": (3, 2, 0, 1)}, ["dense", "conv=>3,2,0,1"]:
        assert ckpt.diff(a, b, transpose=transpose).equal
        assert ckpt.diff_each(a, [b], transpose=transpose, view="stored")[0].diff.equal
    assert not ckpt.diff(a, b, transpose={"dense": None, "conv": (2, 3, 0, 1)}).equal
    with pytest.raises(ckpt.RequestError, match="no order of axes"):
        ckpt.diff(a, b, transpose={"conv": (0, 0)})
    with pytest.warns(ckpt.CheckpointWarning, match="transpose='kernel'"):
        ckpt.diff(a, b, transpose="kernel")


def test_convert_diff_and_reshard(run, tmp_path):
    written = ckpt.convert(run, tmp_path / "out", dtype="bf16", max_shard_size="10kB", rename={r"^model\.": ""})
    assert sum(len(file.tensors) for file in written.files) == 39
    with pytest.raises(FileExistsError, match="force=True"):
        ckpt.convert(run, tmp_path / "out")
    difference = ckpt.diff(run, tmp_path / "out", rename={r"^model\.": ""}, metadata=False)
    assert not difference.equal and 0 < difference.changed[0].rel_l2 < 2**-8
    assert pandas.DataFrame(difference.changed).shape[0] == 39
    ckpt.reshard(run, tmp_path / "three", 3)
    assert ckpt.open(tmp_path / "three").info().distribution.world_size == 3
    assert ckpt.diff(run, tmp_path / "three", view="optimizer", metadata=False).equal


@pytest.mark.filterwarnings("ignore::ckpt.CheckpointWarning")
def test_edit(run, tmp_path):
    row = np.arange(16, dtype=">f8")
    values = {"*.state.*.step": 2600, "global_steps": np.int64(7), "lm_head.weight[3]": row, "ds_version": "@1=2"}
    ckpt.edit(run, values | {"extra": {"name": "007", "raw": b"\xff", "sizes": (1, 2.5)}}, in_place=True, add=True)
    checkpoint = ckpt.open(run)
    assert set(checkpoint.get_value("*.state.*.step").values()) == {2600}
    assert [checkpoint.get_value(key) for key in ("global_steps", "ds_version")] == [7, "@1=2"]
    assert checkpoint.get_value("extra") == {"name": "007", "raw": b"\xff", "sizes": [1, 2.5]}
    assert checkpoint["lm_head.weight"][3].tolist() == row.tolist()
    assert ckpt.check(run).sound and ckpt.recover(run, dry_run=True) == ckpt.recover(run) == []

    with pytest.raises(ValueError, match="say where"):
        ckpt.edit(run, {"global_steps": 1})
    with pytest.raises(ckpt.RequestError, match="integer"):
        ckpt.edit(run, {"global_steps": "12"}, dry_run=True)
    with pytest.raises(TypeError, match="set"):
        ckpt.edit(run, {"global_steps": {1}}, dry_run=True)
    ckpt.edit(run, {"global_steps:float": 0.5}, output=tmp_path / "copy")
    assert ckpt.open(tmp_path / "copy").get_value("global_steps") == 0.5


def test_an_edit_goes_to_the_files_that_were_opened_and_shows_in_them(run, tmp_path, monkeypatch):
    shutil.copytree(run, tmp_path / "elsewhere/run")
    monkeypatch.chdir(tmp_path)
    checkpoint = ckpt.open("run")
    monkeypatch.chdir("elsewhere")
    for step in 8, 9:
        ckpt.edit(checkpoint, {"global_steps": step}, in_place=True)
    assert [opened.get_value("global_steps") for opened in (checkpoint, ckpt.open(run), ckpt.open("run"))] == [9, 9, 20]


def test_an_edit_in_place_can_swap_two_of_its_own_tensors(run, tmp_path):
    names = ["model.layers.0.mlp.up_proj.weight", "model.layers.1.mlp.up_proj.weight"]
    ckpt.convert(run, tmp_path / "model.safetensors")
    for checkpoint in ckpt.open(run), ckpt.open(tmp_path / "model.safetensors"):
        before = [checkpoint[name].numpy().tolist() for name in names]
        edited = ckpt.edit(checkpoint, {names[0]: checkpoint[names[1]], names[1]: checkpoint[names[0]]}, in_place=True)
        assert [checkpoint[name].numpy().tolist() for name in names] == before[::-1] != before
        assert "F32 [40, 16]" in repr(edited) and "__tensor__" not in repr(edited)


def test_parts_say_when_the_output_is_complete(run, tmp_path):
    parts = [ckpt.convert(run, tmp_path / "out", max_shard_size=1e4, part=f"{n}/2") for n in range(2)]
    assert [part.complete for part in parts] == [False, True]
    with pytest.raises(ValueError, match="include is empty"):
        ckpt.convert(run, tmp_path / "none", include=[])


def test_check(corpus):
    report = ckpt.check(corpus / "damaged/nan-and-inf")
    assert not report and "non-finite" in set(pandas.DataFrame(report.findings)["kind"])
    assert "not sound" in repr(report)


def test_check_says_whether_it_loads(corpus):
    model, adapter = corpus / "unloadable/healthy-model/model", corpus / "unloadable/healthy-adapter/adapter"
    loads = ckpt.check(adapter, base=model).checkpoints[0].loads
    assert (loads.by, loads.verdict, loads.unchecked) == ("PEFT", "yes", [])
    report = ckpt.check(model, config=corpus / "unloadable/more-layers-than-stated/model")
    assert report.checkpoints[0].loads.verdict == "no" and report.findings[0].kind == "extra-weight"


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_names_stay_text(tmp_path):
    name, path = "</style><img src=x onerror=a>$1$\x1b[2J", tmp_path / "a.safetensors"
    safetensors.numpy.save_file({name: np.array([[1, np.nan], [-3, 0]], "f4")}, path, {name: name})
    checkpoint = ckpt.open(path)
    for shown in checkpoint, checkpoint[name], checkpoint.ls(), checkpoint.stats(), checkpoint.tree():
        page = Tags(shown._repr_html_())
        assert "img" not in page.tags and name.replace("\x1b", r"\x1b") in page.text
        assert "\x1b" not in repr(shown)
    assert "svg" in Tags(checkpoint[name]._repr_html_()).tags and "details" in Tags(checkpoint._repr_html_()).tags
    assert "\x1b" not in repr(ckpt.check(path))


def test_progress_is_reported_to_the_end(run, capsys):
    seen = []
    ckpt.stats(run, progress=lambda *report: seen.append(report), threads=1)
    assert seen[-1] == ("reading", 51776, 51776)
    ckpt.stats(run, progress=True)
    assert "51.8 kB" in capsys.readouterr().err


def test_other_threads_run_meanwhile_and_ctrl_c_stops_it(huge):
    started = threading.Event()
    threading.Thread(target=lambda: started.wait() and os.kill(os.getpid(), signal.SIGINT), daemon=True).start()
    # A background job is started with SIGINT ignored, and Python then installs no handler.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ckpt.stats(huge, progress=lambda *report: started.set())
    finally:
        signal.signal(signal.SIGINT, inherited)


def test_a_closed_pipe_hides_no_failure_of_the_command(run):
    reader, writer = os.pipe()
    os.close(reader)
    checked = subprocess.run([sys.executable, "-m", "ckpt", "check", run, run, run / "missing"], stdout=writer)
    os.close(writer)
    assert checked.returncode == 2


def test_all_that_is_public_is_documented(monkeypatch, corpus):
    monkeypatch.chdir(corpus.parents[1])
    public = [getattr(ckpt, name) for name in ["open", *ckpt.__all__]]
    members = [member for cls in public if inspect.isclass(cls) for name, member in vars(cls).items() if name[0] != "_"]
    assert [item for item in public + members if callable(item) and not item.__doc__] == []
    examples = [doctest.testmod(ckpt), doctest.testfile("docs/python.md", module_relative=False)]
    assert all(result.attempted and not result.failed for result in examples)
