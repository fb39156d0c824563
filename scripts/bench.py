"""Time the release build on checkpoints that this script makes, beside DeepSpeed's exporter, `cp` and `dd`.

    cargo build --release && .venv/bin/python scripts/bench.py SCRATCH

It needs the environment of `scripts/test --interop`, GNU time, and 12 GB in SCRATCH. Each figure is
the median of whole processes, with the input in the page cache. It prints a Markdown table.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import OrderedDict
from pathlib import Path

import safetensors.torch
import torch

CKPT = Path(__file__).resolve().parents[1] / "target/release/ckpt"
RUNS = 5
Shapes = dict[str, tuple[int, ...]]


def transformer(layers: int, width: int) -> Shapes:
    shapes: Shapes = {"embed.weight": (10 * width, width), "head.weight": (10 * width, width)}
    block = {"qkv": (3 * width, width), "out": (width, width), "up": (4 * width, width), "down": (width, 4 * width)}
    for layer in range(layers):
        shapes |= {f"layers.{layer}.{name}.weight": shape for name, shape in block.items()}
        shapes[f"layers.{layer}.norm.weight"] = (width,)
    return shapes


def save_zero(folder: Path, shapes: Shapes, stage: int, ranks: int) -> None:
    """Write the files of a ZeRO save, with random masters and no moments."""
    tag = folder / "step"
    tag.mkdir(parents=True)
    (folder / "latest").write_text(tag.name)
    masters = {name: torch.randn(shape) for name, shape in shapes.items()}
    flat = [master.flatten() for master in masters.values()]
    if stage == 3:
        parts = torch.cat([torch.nn.functional.pad(one, (0, -len(one) % ranks)).view(ranks, -1) for one in flat], 1)
    else:
        parts = torch.cat(flat).view(ranks, -1)
    model = {
        "module": {name: torch.empty(0) if stage == 3 else master.half() for name, master in masters.items()},
        "param_shapes": [OrderedDict((name, master.shape) for name, master in masters.items())],
        "buffer_names": [],
        "shared_params": {},
        "dp_world_size": ranks,
    }
    groups = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    for rank, part in enumerate(parts):
        zero = {"zero_stage": stage, "partition_count": ranks, groups: [part.clone()]}
        torch.save({"optimizer_state_dict": zero}, tag / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        if stage == 3 or rank == 0:
            torch.save(model, tag / f"{f'zero_pp_rank_{rank}_' if stage == 3 else ''}mp_rank_00_model_states.pt")


def measure(job: str, out: Path, *command: str | Path) -> None:
    seconds, peaks = [], []
    for _ in range(RUNS):
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        # What an earlier run left to be written must not be charged to this one.
        os.sync()
        started = time.perf_counter()
        limited: list[str | Path] = ["sh", "-c", 'ulimit -n 256 && exec time -f %M "$@"', "sh", *command]
        done = subprocess.run(limited, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        seconds.append(time.perf_counter() - started)
        peaks.append(int(done.stderr.split()[-1]) / 1024)
    print(f"| {job} | {statistics.median(seconds):.3f} s | {statistics.median(peaks):,.0f} MiB |", flush=True)


def main() -> None:
    os.environ["DS_ACCELERATOR"] = "cpu"
    torch.manual_seed(0)
    print("| Job | Time | Peak memory |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as name:
        run, ours, theirs, out = (Path(name, part) for part in ("run", "ours", "theirs", "out"))
        save_zero(run, transformer(layers=2, width=3200), stage=2, ranks=2)
        measure("`ckpt info`, ZeRO-2", out, CKPT, "info", run)
        measure("`ckpt convert`, ZeRO-2, 1.8 GB out", ours, CKPT, "convert", run, ours)
        script = [sys.executable, "-m", "deepspeed.utils.zero_to_fp32", "--safe_serialization"]
        measure("`zero_to_fp32.py`, the same", theirs, *script, run, theirs)
        found, wanted = (safetensors.torch.load_file(folder / "model.safetensors") for folder in (ours, theirs))
        assert found.keys() == wanted.keys() and all(torch.equal(found[key], wanted[key]) for key in wanted)
        measure("`cp` of the result", out, "cp", ours / "model.safetensors", out)
        model = ours / "model.safetensors"
        measure("`dd bs=1M` of the result", out, "dd", f"if={model}", "of=/dev/null", "bs=1M")
        measure("`ckpt stats` of the result", out, CKPT, "stats", model)
        measure("`ckpt stats --threads 1`", out, CKPT, "stats", model, "--threads", "1")
        measure("`ckpt diff` of the run and the result", out, CKPT, "diff", run, model)
        measure("`ckpt check` of the run", out, CKPT, "check", run)
        measure("`ckpt convert --dtype bf16`", out, CKPT, "convert", run, out, "--dtype", "bf16")
        measure("`ckpt zero-to-fp32`, to `.bin`", out, CKPT, "zero-to-fp32", run, out)
        for ranks in (64, 256, 1024):
            shutil.rmtree(run)
            save_zero(run, transformer(layers=32, width=512), stage=3, ranks=ranks)
            measure(f"`ckpt convert`, ZeRO-3, 162 tensors, 0.4 GB, {ranks:,} ranks", out, CKPT, "convert", run, out)


if __name__ == "__main__":
    main()
