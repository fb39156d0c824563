"""Which jobs make up each table, and how a table is measured."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from . import awkward, everyday, frameworks, merging, other_frameworks, package, report, shipping
from .inputs.model import Size
from .job import Bench, Job, gigabytes
from .library import scan_many
from .many_tensors import large_vocabulary, list_many, many_globs, rename_many
from .measure import measure, run

Jobs = dict[str, Callable[[Bench], Job]]

LISTINGS: Jobs = {"ls-gguf": everyday.list_gguf, "ls-safetensors": everyday.list_safetensors, "tree": everyday.tree}
STREAMS: Jobs = {
    "consolidate": everyday.consolidate,
    "pytorch": everyday.from_pytorch,
    "bf16": everyday.to_bf16,
    "dequantize": everyday.dequantize,
    "stats": everyday.stats,
    "set": everyday.set_step,
}
AWKWARD: Jobs = {
    "tensor-parallel": awkward.tensor_parallel,
    "transposed": awkward.transposed,
    "zero3": awkward.zero3,
    "dcp": awkward.dcp,
    "megatron": frameworks.megatron_to_hf,
    "gptq": partial(awkward.gptq, desc_act=False),
    "gptq-desc-act": partial(awkward.gptq, desc_act=True),
    "diff": awkward.diff,
    "check": awkward.check,
    "reshard": awkward.reshard,
}
SHIPPING: Jobs = {"f16-gguf": shipping.to_f16, "q4-k-m": shipping.to_q4_k_m}
SHIPPING |= {scheme: partial(shipping.to_folder, scheme=scheme) for scheme in ("fp8", "int4", "nvfp4")}
MERGING: Jobs = {"merge-linear": merging.linear, "merge-ties": merging.ties}
FRAMEWORKS: Jobs = {
    f"{verb}-{framework.name.lower()}": partial(job, framework=framework)
    for framework in other_frameworks.FRAMEWORKS
    for verb, job in (("ls", other_frameworks.listing), ("from", other_frameworks.to_safetensors))
}
MANY: Jobs = {f"ranks-{ranks}": partial(awkward.many_ranks, ranks=ranks) for ranks in (256, 1024)}
MANY |= {f"ls-many-{extension}": partial(list_many, extension=extension) for extension in ("safetensors", "pt")}
MANY |= {"vocabulary": large_vocabulary}
MANY |= {"globs": many_globs, "rename": rename_many, "scan": scan_many}
MANY |= {"megatron-600b": frameworks.open_mixture}
JOBS: dict[str, Jobs] = {
    "everyday": LISTINGS | STREAMS,
    "awkward": AWKWARD,
    "shipping": SHIPPING,
    "merging": MERGING,
    "frameworks": FRAMEWORKS,
    "many": MANY,
    "python": {"load": package.load_large, "load-many": package.load_many, "start-up": package.start_up},
    "tenfold": {f"tenfold-{name}": make for name, make in (STREAMS | AWKWARD | SHIPPING | MERGING).items()},
}


def timings(bench: Bench, jobs: Iterable[Callable[[Bench], Job]]) -> str:
    rows = []
    for make in jobs:
        job = _announced(make(bench))
        # The floor comes first, so that the cold runs of the others leave what they read in the cache.
        commands = [command for command in (job.floor, job.peer, job.ours) if command]
        labels = [command.label for command in commands]
        rows += report.timing_rows(job, dict(zip(labels, measure(commands, bench.out, bench.runs), strict=True)))
    return report.markdown(report.TIMING_COLUMNS, rows) + report.method(bench.runs)


def tenfold(bench: Bench, jobs: Iterable[Callable[[Bench], Job]]) -> str:
    """The memory of one run of each job, on sparse inputs of ten times the size."""
    bench, rows = replace(bench, size=Size(10 * bench.size.scale, is_sparse=True)), []
    for make in jobs:
        job = _announced(make(bench))
        _, peak_mib = run(job.ours, bench.out)
        sizes = gigabytes(*job.ours.reads), gigabytes(bench.out)
        rows.append([job.title, job.ours.label, *sizes, *report.memory_cells(job, peak_mib)])
        bench.clear()
    return report.markdown(report.MEMORY_COLUMNS, rows)


def _announced(job: Job) -> Job:
    print(f"{job.title} …", file=sys.stderr, flush=True)
    return job
