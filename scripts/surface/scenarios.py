"""Command lines to run on the corpus, for their exit codes and their JSON."""

import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Each line runs in a fresh folder, with copies of the cases that it names.
CASES = {
    "RUN": "deepspeed/stage1-bf16-dp2-two-tags",
    "SHARDS": "safetensors/transformers-sharded",
    "SAVE": "pytorch/training-checkpoint",
    "CYCLE": "pytorch/self-reference",
    "MODULE": "pytorch/whole-module",
    "TOKENS": "gguf/non-utf8-tokens",
    "UNINDEXED": "safetensors/transformers-sharded",
    "CUT": "damaged/truncated-safetensors-data",
    "NAN": "damaged/nan-and-inf",
    "PAGE": "damaged/html-page",
    "UNSAFE": "unsafe/os-system",
}

LINES = """
--help
--version
--no-such-flag
SHARDS
absent
info SHARDS
info PAGE/model.safetensors
ls SHARDS
ls SHARDS no-such-name
ls CUT/model.safetensors
tree RUN
tree RUN --depth 1
get RUN global_steps
get RUN no_such_key
get CYCLE/model.pt --view stored
get MODULE/model.pt --view stored
get TOKENS/model.gguf tokenizer.ggml.tokens
get SHARDS model.norm.weight -o w.npy
stats SHARDS --by layer
stats SHARDS --sort absmax
stats NAN/model.safetensors
stats CUT/model.safetensors
diff SHARDS SHARDS
diff SHARDS RUN
diff SHARDS absent
diff SHARDS SHARDS --rename 'input_layernorm=>mlp.up_proj'
diff RUN/global_step9 RUN/global_step10
diff RUN/global_step9 RUN/global_step10 --structure
check RUN
check CUT/model.safetensors
check NAN/model.safetensors
check UNSAFE/model.pt
check absent
browse SHARDS
report SHARDS -o page.html
report RUN -o page.html
report SHARDS SHARDS -o page.html
report absent -o page.html
set RUN global_steps=9 -o out
set RUN global_steps=9 --in-place
set RUN global_steps=9 --dry-run
set RUN no_such_key=9 --in-place
set RUN --recover
set RUN global_steps=10 --dry-run
set SHARDS 'model.norm.weight[:]=2' -o out
set SHARDS 'model.norm.weight[0]=2' --in-place
set SHARDS --delete model.layers.1 --rename 'model.norm=>norm' -o out
set SAVE/checkpoint.pth.tar --add note=1 --in-place
convert RUN out/ --max-shard-size 1kB
convert RUN out/ --max-shard-size 2GiB --dry-run
convert RUN out/ --part 1/2
convert RUN out.gguf --dtype bf16
convert RUN out.npz --dtype F32
convert RUN out.pt --dtype float16
convert RUN out/ --dtype i8
convert RUN out/ --include no-such-name
convert RUN SHARDS/
convert RUN SHARDS/ --force
convert CUT/model.safetensors out/
convert CUT/model.safetensors out/ --salvage
reshard RUN out --world-size 3
reshard SHARDS out --world-size 3
index SHARDS
index UNINDEXED
index RUN
zero-to-fp32 RUN out
zero-to-fp32 RUN out --max-shard-size 1GB --safe-serialization --exclude-frozen-parameters
zero-to-fp32 SHARDS out
completions bash
man
"""


def run_all(program: Path, corpus: Path, *flags: str) -> Iterator[tuple[str, subprocess.CompletedProcess[bytes]]]:
    for line in LINES.strip().splitlines():
        with tempfile.TemporaryDirectory() as folder:
            for name, case in CASES.items():
                if name in line:
                    shutil.copytree(corpus / case, Path(folder, name))
            Path(folder, "UNINDEXED/model.safetensors.index.json").unlink(missing_ok=True)
            yield line, run(program, Path(folder), [*shlex.split(line), *flags])


def run(program: Path, folder: Path, args: list[str]) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run([program, *args], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
