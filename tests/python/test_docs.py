"""The examples in README.md and docs/ run and print what they show, and the links lead somewhere.

A page's blocks run in order, in a scratch folder that has copies of examples/ and tests/corpus/.

    console                     Each `$ command` prints the lines below it, of which `...` stands for any
    sh                          Each line succeeds
    python                      It succeeds
    COMMAND  # exits 1          The command has that exit code instead
    <!-- setup COMMANDS -->     As `sh`, and hidden from the reader
    <!-- not run: REASON -->    Of the block on the next line, only ckpt's subcommands and flags are checked
"""

import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
CKPT = Path(sys.executable).with_name("ckpt")
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
DEVELOPERS_PAGES = [REPOSITORY / "ARCHITECTURE.md", REPOSITORY / "CONTRIBUTING.md"]
BLOCK = re.compile(
    r"^<!-- setup\s(?P<setup>.*?)-->"
    r"|^(?P<not_run><!-- not run: [^\n]+ -->\n)?```(?P<language>\w*)\n(?P<body>.*?)^```$",
    re.DOTALL | re.MULTILINE,
)


def page_id(page):
    return str(page.relative_to(REPOSITORY))


def commands(language, body):
    """Each command of a block, with the output that is shown for it, or None."""
    if language != "console":
        return [(line, None) for line in body.splitlines() if line.strip() and not line.startswith("#")]
    before, *examples = re.split(r"^\$ ", body, flags=re.MULTILINE)
    assert not before, f"output with no command: {before}"
    return [example.split("\n", 1) for example in examples]


def shows(shown, printed):
    lines = (r"(?:.*\n)*" if line.strip() == "..." else re.escape(line) + "\n" for line in shown.splitlines())
    return re.fullmatch("".join(lines), printed)


def run(command, folder):
    assert not re.search(r"://|(pip|cargo) install|executor", command), f"mark it <!-- not run: REASON -->: {command}"
    environment = {"PATH": f"{CKPT.parent}:{os.environ['PATH']}", "HOME": str(folder), "LC_ALL": "C"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    shell = ["bash", "-o", "pipefail", "-c", command]
    done = subprocess.run(shell, cwd=folder, env=environment, encoding="utf-8", timeout=60, **streams)
    code = re.search(r"#.*\bexits (\d+)", command)
    assert done.returncode == (int(code[1]) if code else 0), f"$ {command}\n{done.stdout}"
    return done.stdout


@functools.cache
def usage(*subcommand):
    return subprocess.run([CKPT, *subcommand, "--help"], capture_output=True, text=True, check=True).stdout


def check_flags(command):
    program, *words = shlex.split(command, comments=True)
    if program == "ckpt":
        subcommand = "info" if "/" in words[0] else words[0]
        assert re.search(rf"^  {subcommand}  ", usage(), re.MULTILINE), command
        known = re.findall(r"^ +(?:(-\w), )?(--[\w-]+)", usage(subcommand), re.MULTILINE)
        for flag in (word.split("=")[0] for word in words if word.startswith("-")):
            assert any(flag in spellings for spellings in known), f"no {flag} in: {command}"


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_examples(page, tmp_path):
    # The README's first command builds ckpt and writes to /tmp. Here it does neither.
    text = re.sub(r"\$ cargo run .*? -- ", "$ ckpt ", page.read_text()).replace(" /tmp/", " tmp/")
    blocks = list(BLOCK.finditer(text))
    assert not re.search(r"```|~~~|<!-- *(setup|not run)", BLOCK.sub("", text)), "a block or a mark is malformed"
    for folder in ["examples", "tests/corpus"]:
        if any(f"{folder}/" in block[0] for block in blocks):
            shutil.copytree(REPOSITORY / folder, tmp_path / folder)

    for block in blocks:
        language, body = ("sh", block["setup"]) if block["setup"] else block.group("language", "body")
        if block["not_run"]:
            for command, _ in commands(language, body) if language in ("sh", "console") else []:
                check_flags(command)
        elif language in ("sh", "console"):
            for command, shown in commands(language, body):
                printed = run(command, tmp_path)
                assert shown is None or shows(shown, printed), f"$ {command}\n{printed}\nThe page shows:\n{shown}"
        elif language == "python":
            run(shlex.join([sys.executable, "-c", body]), tmp_path)
        elif language == "json":
            json.loads(body)
        else:
            # test_operations.py runs python.md as a doctest.
            assert (language, page.name) == ("pycon", "python.md"), f"nothing checks this block:\n{block[0]}"


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *DEVELOPERS_PAGES], ids=page_id)
def test_links(page):
    for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


@pytest.mark.parametrize(("index", "pages"), [("README.md", "docs/tasks/*.md"), ("docs/README.md", "docs/*.md")])
def test_every_page_is_listed(index, pages):
    index = REPOSITORY / index
    links = [page.relative_to(index.parent) for page in REPOSITORY.glob(pages) if page != index]
    assert links and [link for link in links if f"]({link})" not in index.read_text()] == []
