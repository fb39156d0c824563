"""`scripts/check-surface` fails at what would break a program, and at nothing else."""

import json
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))

from surface import commands, exit_codes, json_fields, python, record, rust, scenarios  # noqa: E402

RUST = """
mod inner {
    #[derive(Clone)]
    #[non_exhaustive]
    pub struct Options { pub depth: u32, /* option */ }
    pub struct Point { pub x: u8, /* axis */ }
    pub struct Handle { cell: u8 }
    pub enum Closed { A, /* closed */ }
    #[non_exhaustive]
    pub enum Open { B(u8), /* open */ }
    pub trait Runner { fn run(&self); /* method */ }
    impl Handle { pub fn read(&self, options: &Options) -> Option<u8> { None } }
}
pub use inner::{Closed, Handle, Open, Options, Point, Runner};
#[doc(hidden)]
pub fn secret() {}
"""

PYTHON = """
from dataclasses import dataclass
__all__ = ["load", "Result", "Missing"]
def load(path, view="model", *, force=False): ...
@dataclass
class Result:
    size: int
    def show(self, width=80): ...
class Missing(KeyError): ...
"""


def verdicts(compatible, breaking):
    """Changes to try, each as the old text and the new."""
    return pytest.mark.parametrize(
        ("old", "new", "holds"), [(*pair, True) for pair in compatible] + [(*pair, False) for pair in breaking]
    )


@pytest.fixture
def holds_after(tmp_path):
    def compare(facts_of, text, old, new):
        assert old in text
        path = tmp_path / "record.txt"
        path.touch()
        assert record.hold(path, facts_of(text), renew=True)
        return record.hold(path, facts_of(text.replace(old, new)))

    return compare


@verdicts(
    [
        ("inner", "moved"),
        ("secret", "other"),
        ("options:", "renamed:"),
        ("/* option */", "pub width: u32"),
        ("/* open */", "C"),
        ("/* method */", "fn stop(&self) {}"),
    ],
    [
        ("pub fn read", "fn read"),
        ("pub fn read", "#[doc(hidden)] pub fn read"),
        ("&self, options", "&mut self, options"),
        ("Option<u8>", "Option<u16>"),
        ("depth: u32", "depth: u64"),
        ("#[derive(Clone)]", ""),
        ("cell: u8", "cell: std::rc::Rc<u8>"),
        ("B(u8)", "B(i8)"),
        ("/* axis */", "y: u8"),
        ("/* closed */", "C"),
        ("/* method */", "fn stop(&self);"),
        ("Point, Runner", "Runner"),
    ],
)
def test_rust(holds_after, tmp_path, old, new, holds):
    def facts_of(source):
        (tmp_path / "sample.rs").write_text(source)
        command = [rust.RUSTDOC, "sample.rs", "--edition=2024", "--out-dir=.", *rust.JSON_FLAGS.split()]
        subprocess.run(command, cwd=tmp_path, check=True)
        return rust.facts(tmp_path, "sample")

    assert holds_after(facts_of, RUST, old, new) == holds


@verdicts(
    [("force=False", "sync=False, force=False"), ("size: int", "count: int\n    size: int")],
    [
        ('"load", ', ""),
        ("force=False", "replace=False"),
        ("force=False", "force=True"),
        ("force=False", "force=False, mode"),
        ("path, view", "path, root=None, view"),
        ("size: int", "bytes: int"),
        ("size: int", "size: str"),
        ("width=80", "columns=80"),
        ("KeyError", "ValueError"),
    ],
)
def test_python(holds_after, monkeypatch, old, new, holds):
    def facts_of(source):
        module = ModuleType("sample")
        monkeypatch.setitem(sys.modules, "sample", module)
        exec(source, vars(module))
        return python.facts([module])

    assert holds_after(facts_of, PYTHON, old, new) == holds


@verdicts(
    [("      --regex\n", "      --new\n          New\n\n      --regex\n"), ("The order", "An order")],
    [
        ("--regex", "--regexp"),
        ("--regex", "--regex <REGEX>"),
        ("-q, --quiet", "    --quiet"),
        ("- optimizer", "- optim"),
        ("[default: name]", "[default: size]"),
        ("[PATTERN]...", "<PATTERN>..."),
        ("[PATTERN]...", "[PATTERN]"),
    ],
)
def test_commands(holds_after, old, new, holds):
    command = [sys.executable, "-m", "ckpt", "ls", "--help"]
    page = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    assert holds_after(lambda text: set(commands.of_help("ckpt ls", text)), page, old, new) == holds


@verdicts(
    [('"bytes": 4', '"bytes": 8, "new": 1'), ('"w"', '"v"')],
    [('"bytes"', '"size"'), ("4", '"4"'), ('"single"', '"one"'), ("[2]", "2")],
)
def test_json(holds_after, old, new, holds):
    printed = json.dumps({"layout": "single", "tensors": [{"name": "w", "shape": [2], "bytes": 4}]})
    assert holds_after(lambda text: json_fields.of_output("ls", text.encode()), printed, old, new) == holds


@verdicts([("exit", "echo reworded; exit")], [("1", "2")])
def test_exit_codes(holds_after, monkeypatch, tmp_path, corpus, old, new, holds):
    def facts_of(script):
        (tmp_path / "program").write_text(script)
        (tmp_path / "program").chmod(0o755)
        return exit_codes.facts(tmp_path / "program", corpus)

    monkeypatch.setattr(scenarios, "LINES", "check CUT")
    assert holds_after(facts_of, "#!/bin/sh\nexit 1\n", old, new) == holds


def test_renewing_drops_nothing_and_an_empty_record_proves_nothing(tmp_path):
    path = tmp_path / "record.txt"
    path.write_text("kept\n")
    assert not record.hold(path, {"new"}, renew=True) and path.read_text() == "kept\n"
    path.write_text("")
    assert not record.hold(path, {"new"})
