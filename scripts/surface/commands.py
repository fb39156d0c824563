"""The commands, their flags and the values of those, as `--help` gives them.

Spellings that the help leaves out are run in `scenarios.py`.
"""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

# An argument or a flag, and the more deeply indented lines that describe it.
ENTRY = re.compile(r"^ {2,6}(?P<head>[-<\[]\S*(?: \S+)*)(?P<text>.*(?:\n(?: {8}.*)?$)*)", re.MULTILINE)


def facts(program: Path) -> set[str]:
    def output(*args: str) -> str:
        return subprocess.run([program, *args], capture_output=True, encoding="utf-8", check=True).stdout

    top = output("--help")
    found = set(of_help("ckpt", top))
    for name in re.findall(r"^  (\S+)", top.split("\nOptions:\n")[0], re.MULTILINE):
        found.add(f"ckpt {name}")
        if name != "help":
            found.update(of_help(f"ckpt {name}", output(name, "--help")))
    return found | set(_repeatable(output("completions", "zsh")))


def of_help(command: str, page: str) -> Iterator[str]:
    usage, _, rest = page.split("Usage: ")[1].partition("\n")
    yield f"{command} requires exactly the flags: {', '.join(sorted(re.findall(r'--[a-z_-]+', usage))) or 'none'}"
    heads_and_texts = ENTRY.findall(rest.split("\nExamples:")[0])
    positional = [(head, text) for head, text in heads_and_texts if not head.startswith("-")]
    yield f"{command} requires exactly {sum(head.startswith('<') for head, _ in positional)} arguments"
    for position, (head, text) in enumerate(positional, 1):
        subject = f"{command} argument {position}"
        yield subject
        if head.endswith("..."):
            yield f"{subject} can be repeated"
        yield from _values(subject, text)
    for head, text in heads_and_texts:
        if head.startswith("-"):
            yield from _flag(command, head, text)


def _flag(command: str, head: str, text: str) -> Iterator[str]:
    names = re.findall(r"(?:^| )(--?\w[\w-]*)", head)
    subject = f"{command} {names[-1]}"
    yield f"{subject} takes {'a value' if '<' in head else 'no value'}"
    aliases = re.search(r"\[alias(?:es)?:\s([^\]]+)\]", text)
    for other in names[:-1] + (aliases[1].replace(",", " ").split() if aliases else []):
        yield f"{subject} is also {other}"
    yield from _values(subject, text)


def _values(subject: str, text: str) -> Iterator[str]:
    listed = re.search(r"\[possible\s+values:([^\]]+)\]", text)
    described = re.findall(r"^ +- ([\w.-]+)(?::|$)", text.partition("Possible values:")[2], re.MULTILINE)
    for value in listed[1].replace(",", " ").split() if listed else described:
        yield f"{subject} can be {value}"
    # A default of several words is prose, which may be reworded.
    if default := re.search(r"\[default:\s+([^\s\]]+)\]", text):
        yield f"{subject} is {default[1]} by default"


def _repeatable(script: str) -> Iterator[str]:
    """The help does not say which flags can be given twice, but zsh's completions do."""
    for name, body in re.findall(r"^\(([\w-]+)\)\n(.*?)^;;", script, re.MULTILINE | re.DOTALL):
        for flag in re.findall(r"^'\*(--[\w-]+)", body, re.MULTILINE):
            yield f"ckpt {name} {flag} can be repeated"
