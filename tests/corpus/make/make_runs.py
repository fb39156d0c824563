"""Make runs/: a folder of saves from each of Trainer, accelerate and Lightning.

Needs tests/interop/requirements.txt. Run `python make_runs.py`.
"""

import os
import shutil
import sys
from pathlib import Path

CORPUS = Path(__file__).resolve().parents[1]
sys.path.append(str(CORPUS.parent / "interop"))

if __name__ == "__main__":
    import trainers

    shutil.rmtree(CORPUS / "runs", ignore_errors=True)
    (CORPUS / "runs").mkdir()
    os.chdir(CORPUS / "runs")  # the saves record their paths
    evaluated = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
    trainers.with_trainer("trainer", model=trainers.new_model(num_hidden_layers=1), **evaluated)
    shutil.rmtree("trainer/checkpoint-10")
    trainers.with_accelerate("accelerate")
    for step in (6, 8, 10):
        shutil.rmtree(f"accelerate/step_{step}")
    trainers.with_lightning("/tmp/lightning", save_last=True)  # it makes its paths absolute
    shutil.move("/tmp/lightning", "lightning")
