"""Fails if anything that tests/surface records of the last release is gone or changed."""

import argparse
import importlib
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

from . import commands, exit_codes, json_fields, python, record, rust

REPOSITORY = Path(__file__).resolve().parents[2]
TARGET = REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target")
CORPUS = REPOSITORY / "tests/corpus"


@cache
def program() -> Path:
    subprocess.run(["cargo", "build", "--workspace", "--locked", "--quiet"], cwd=REPOSITORY, check=True)
    return TARGET / "debug/ckpt"


SURFACES: dict[str, Callable[[], set[str]]] = {
    "rust": lambda: rust.of_workspace(REPOSITORY, TARGET),
    "python": lambda: python.facts([importlib.import_module(name) for name in python.MODULES]),
    "commands": lambda: commands.facts(program()),
    "json": lambda: json_fields.facts(program(), CORPUS),
    "exit-codes": lambda: exit_codes.facts(program(), CORPUS),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/check-surface", description=__doc__)
    parser.add_argument("--only", action="append", choices=SURFACES, help="look at this surface alone; repeatable")
    parser.add_argument("--renew", action="store_true", help="at a release, add what is new to the record")
    args = parser.parse_args()
    verdicts = [
        record.hold(REPOSITORY / f"tests/surface/{name}.txt", SURFACES[name](), args.renew)
        for name in args.only or SURFACES
    ]
    return 0 if all(verdicts) else 1


sys.exit(main())
