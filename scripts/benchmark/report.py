"""Markdown tables, and their places in the docs."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from .job import Job
from .measure import Command, Runs, Timing

TIMING_COLUMNS = ["Job", "Program", "Warm:", "Cold:", "Peak memory:", "ckpt's ratio", "Goal"]
MEMORY_COLUMNS = ["Job", "Program", "Input:", "Output:", "Peak memory:", "Goal"]


def markdown(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A column whose name ends in a colon is set to the right."""
    rule = ["--:" if name.endswith(":") else "---" for name in columns]
    lines = [[name.removesuffix(":") for name in columns], rule, *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def verdict(goal: str, is_met: bool) -> str:
    return f"{goal}: {'met' if is_met else '**missed**'}"


def memory_cells(job: Job, peak_mib: float) -> tuple[str, str]:
    """The peak, and the verdict on it."""
    return f"{peak_mib:,.0f} MiB", verdict(f"{job.max_mib} MiB", peak_mib <= job.max_mib) if job.max_mib else ""


def timing_rows(job: Job, timings: dict[str, Timing]) -> list[list[str]]:
    """A row for each program. `timings` are by label."""

    def cells(command: Command) -> list[str]:
        timing = timings[command.label]
        return [command.label, _duration(timing.warm), _duration(timing.cold), f"{timing.peak_mib:,.0f} MiB"]

    ours = timings[job.ours.label]
    goals = [memory_cells(job, ours.peak_mib)[1]] if job.max_mib else []
    if job.max_seconds:
        goals.insert(0, verdict(f"{job.max_seconds * 1000:,.0f} ms", ours.warm <= job.max_seconds))
    rows = [[job.title, *cells(job.ours), "", "; ".join(goals)]]
    if job.peer:
        speedup = timings[job.peer.label].warm / ours.warm
        goal = verdict(f"{job.speedup:g}×", speedup >= job.speedup) if job.speedup else ""
        rows.append(["", *cells(job.peer), f"{_figure(speedup)}× as fast", goal])
    if job.floor:
        slowdown = ours.warm / timings[job.floor.label].warm
        goal = verdict(f"{job.within:g}×", slowdown <= job.within) if job.within else ""
        rows.append(["", *cells(job.floor), f"{_figure(slowdown)}× the time", goal])
    return rows


def method(runs: Runs) -> str:
    """The line under a table. Each has its own, since each can be renewed by itself."""
    return f"\nA warm time is the median of {runs.usual} runs, or of {runs.slow} for a program that takes seconds.\n"


def machine() -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [os.uname().machine]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cores = len(os.sched_getaffinity(0))
    return f"Measured on Linux, with {cores} cores ({processor[0]}) and {memory:.0f} GiB of memory.\n"


def fill(page: Path, name: str, text: str) -> None:
    """Replaces what stands between `<!-- bench NAME -->` and `<!-- end -->`."""
    before, start, rest = page.read_text().partition(f"<!-- bench {name} -->\n")
    _, end, after = rest.partition("<!-- end -->")
    if not end:
        raise SystemExit(f"{page} has no place for the table {name}")
    page.write_text(f"{before}{start}\n{text}\n{end}{after}")


def _duration(seconds: float) -> str:
    return f"{_figure(seconds * 1000)} ms" if seconds < 0.1 else f"{_figure(seconds)} s"


def _figure(number: float) -> str:
    return f"{number:,.{0 if number >= 100 else 1 if number >= 10 else 2}f}"
