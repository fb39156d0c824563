"""The fields that `--json` prints, and their types, over the whole corpus."""

import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from . import scenarios

ON_EACH_CASE = ["info", "ls --sha256 --values 1", "tree", "stats --histogram", "check"]
# Fields whose values are words that a program compares.
WORDS = {"format", "kind", "layout", "method", "outcome", "severity", "verdict", "view"}
# Fields that hold a checkpoint's own values, and those whose keys are its own names.
DATA = re.compile(
    r"^set \.changes\[\]\.(old|new|first_values)$|^diff \.metadata\[\]\.[ab]$|^ls \.tensors\[\]\.values$|\.globals$"
)
TYPES = {bool: "a boolean", int: "a number", float: "a number", str: "a string", list: "a list", dict: "an object"}


def facts(program: Path, corpus: Path) -> set[str]:
    def of_case(expected: Path) -> set[str]:
        path = json.loads(expected.read_bytes())["open"]
        found = set()
        for command, *flags in map(str.split, ON_EACH_CASE):
            done = scenarios.run(program, expected.parent, [command, path, *flags, "--json"])
            found |= of_output(command, done.stdout)
        return found

    with ThreadPoolExecutor(4) as pool:
        found: set[str] = set().union(*pool.map(of_case, corpus.glob("*/*/expected.json")))
    for line, done in scenarios.run_all(program, corpus, "--json"):
        command = line.split()[0]
        if command not in scenarios.CASES:
            found |= of_output(f"{command} -o" if line.startswith("get") and " -o " in line else command, done.stdout)
    return found


def of_output(command: str, printed: bytes) -> set[str]:
    if not printed.startswith((b"{", b"[")):
        return set()
    value = json.loads(printed)
    return set(_markers(value) if command == "get" else _fields(f"{command} ", value))


def _fields(path: str, value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _field(f"{path}[]", item)
    elif isinstance(value, dict):
        for name, item in value.items():
            # The nodes of a tree are alike at any depth.
            yield from _field(f"{path}.{name}".replace(".children[].", "."), item)


def _field(path: str, value: Any) -> Iterator[str]:
    if not path.endswith("[]"):
        yield path
    if value is None or DATA.search(path):
        return
    yield f"{path} can be {TYPES[type(value)]}"
    if isinstance(value, str) and path.rsplit(".", 1)[-1] in WORDS:
        yield f'{path} can be "{value}"'
    yield from _fields(path, value)


def _markers(value: Any) -> Iterator[str]:
    """`get` prints a checkpoint's own keys. Only the marks for what JSON lacks are ckpt's."""
    if isinstance(value, dict):
        for name in value.keys() & {"__bytes__", "__class__", "__cycle__", "__tensor__"}:
            yield from _field(f"get .{name}", value[name])
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _markers(item)
