"""Where `scripts/bench` installs the peers, and how ckpt itself is built."""

import json
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
VENV = CHECKOUT / ".venv"
ANAMNESIS = VENV / "anamnesis/bin/anamnesis"
GGUF_DUMP = VENV / "bin/gguf-dump"
GGML_KERNELS = VENV / "ggml-kernels.so"
LLAMA_QUANTIZE = VENV / "llama.cpp/bin/llama-quantize"
GNU_TIME = VENV / "time/bin/time"
PEERS = Path(__file__).resolve().parent / "peers"
WITH_TORCH: list[str | Path] = [sys.executable, PEERS / "with_torch.py"]


def build(*target: str) -> Path:
    """Makes the release build of a program, for any processor of this architecture."""
    command = ["cargo", "build", "--release", "--locked", "--message-format=json-render-diagnostics", *target]
    messages = subprocess.run(command, cwd=CHECKOUT, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return Path([path for line in messages if (path := json.loads(line).get("executable"))][-1])


def gguf_converter() -> Path:
    source = subprocess.check_output([CHECKOUT / "scripts/llama-cpp-source"], text=True)
    return Path(source.strip()) / "convert_hf_to_gguf.py"


def install_package(source: Path, folder: Path) -> None:
    """Installs the Python package in a folder of its own, from a wheel or from the checkout."""
    command: list[str | Path] = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
    subprocess.run([*command, "--target", folder, source], check=True)
