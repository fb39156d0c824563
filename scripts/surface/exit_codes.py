"""How the command ends, in success and in each kind of failure."""

from pathlib import Path

from . import scenarios


def facts(program: Path, corpus: Path) -> set[str]:
    return {f"ckpt {line} exits {done.returncode}" for line, done in scenarios.run_all(program, corpus)}
