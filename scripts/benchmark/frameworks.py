"""What pre-training frameworks save, beside what torch offers for it."""

import math
import sys
from pathlib import Path

from .checks import holds, prints
from .inputs import megatron
from .job import Bench, Job, copy
from .measure import Command


def megatron_to_hf(bench: Bench) -> Job:
    plan = megatron.dense(bench.size)
    run = bench.input("megatron", megatron.torch_dist, plan)
    ours = bench.command("convert", run, "model/", "--as", "hf", check=holds(plan.as_llama))
    peer = _with_dcp("dcp_to_torch_save", "format_utils.dcp_to_torch_save(sys.argv[1], 'model.pt')", run)
    return Job("Megatron, TP 4 and PP 2, to Hugging Face", ours, peer, copy(run), within=1.25)


def open_mixture(bench: Bench) -> Job:
    plan = megatron.mixture(bench.size)
    run = bench.input("megatron-mixture", megatron.torch_dist, plan)
    parameters = sum(map(math.prod, plan.model.shapes.values()))
    ours = bench.command("info", run, "--json", check=prints([str(parameters), "mixtral"]))
    peer = _with_dcp("read_metadata", "FileSystemReader(sys.argv[1]).read_metadata()", run)
    return Job(f"Open {parameters / 1e9:.0f}B parameters of experts on 512 ranks", ours, peer, max_mib=None)


def _with_dcp(label: str, call: str, run: Path) -> Command:
    script = f"import sys; from torch.distributed.checkpoint import FileSystemReader, format_utils; {call}"
    return Command(f"torch's `{label}`", [sys.executable, "-c", script, run / "iter_0001000"], [run], is_slow=True)
