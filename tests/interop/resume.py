"""Real DeepSpeed on CPU ranks, with the corpus's tiny model. It takes jobs as JSON lines on stdin.

A job with no `load` trains three steps. One with it resumes. Each then reports its state, saves it,
and takes one more step. Importing DeepSpeed takes seconds, so one process forks for every job.
"""

import importlib
import json
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "corpus/make"))

import make_deepspeed as base  # noqa: E402
import make_distributed_common as common  # noqa: E402


def work(job, rank):
    engine = base.start_engine(base.Case("", "", world=job["world"], **job["case"]))
    if "load" in job:
        assert engine.load_checkpoint(job["load"])[0], "DeepSpeed found nothing to load"
    else:
        for _ in range(3):
            base.train_step(engine)
    report = base.gather_live(engine)
    with base.deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        report["half"] = common.describe(engine.module.state_dict())
    engine.save_checkpoint(job["save"])
    base.train_step(engine)
    report["steps"] = [int(state["step"]) for state in engine.optimizer.optimizer.state.values()]
    report["rates"] = [group["lr"] for group in engine.optimizer.optimizer.param_groups]
    report["global_steps"] = engine.global_steps
    Path(job["save"], f"report{rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    base.prepare_cpu()
    # Every rank of every job would otherwise import these for itself.
    for module in ("torch._dynamo", "deepspeed.runtime.zero.muon.muon_optimizer"):
        importlib.import_module(module)
    for line in sys.stdin:
        job = json.loads(line)
        common.run_ranks(job["world"], partial(work, job))
        print("\nfinished", flush=True)
