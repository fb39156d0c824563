import json
import os
import subprocess
import sys

import numpy as np
import pandas
import pytest
import safetensors.numpy

import ckpt


def test_history_names_the_blow_up_and_the_save_to_go_back_to(tmp_path):
    paths = {step: tmp_path / f"step_{step}.safetensors" for step in range(0, 60, 10)}
    for step, path in paths.items():
        weights = {f"h.{layer}.w": np.full(64, 1 + step / 1000, np.float32) for layer in range(4)}
        weights["h.3.w"] *= np.nan if step == 50 else 10 if step >= 40 else 1
        safetensors.numpy.save_file(weights, path)
    os.truncate(paths[30], paths[30].stat().st_size - 4)

    history = ckpt.history(tmp_path)
    assert (history.alarm.step, history.alarm.layer, history.alarm.kind) == (40, "h.3", "layer-jump")
    assert (history.diverged.step, history.last_sound) == (50, str(paths[20]))
    assert list(pandas.DataFrame(history.saves)["complete"]) == [True, True, True, False, True, True]
    updates = [update and round(update, 4) for update in history.layers[3].updates]
    assert updates == [None, 0.01, 0.0099, None, round(10.4 / 1.02 - 1, 4), None]
    assert ckpt.history(reversed(paths.values())) == history
    command = [sys.executable, "-m", "ckpt", "report", tmp_path, "-o", tmp_path / "page.html", "--json"]
    printed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert history.alarm.to_dict() == printed["alarm"]
    for no_run in paths[0], []:
        with pytest.raises(ckpt.RequestError, match="folder of steps"):
            ckpt.history(no_run)
    with pytest.raises(KeyError):
        ckpt.history(tmp_path, root="ema")
