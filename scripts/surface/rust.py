"""The items that a crate exports, from rustdoc's JSON. Hidden items are not in that."""

import json
import os
import subprocess
import tomllib
from collections.abc import Iterator
from pathlib import Path

from .rust_syntax import Json, Syntax, tagged

RUSTDOC = Path(__file__).with_name("rustdoc")
JSON_FLAGS = "-Z unstable-options --output-format json"
# No stable program can name these.
UNSTABLE_TRAITS = {"Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"}


def of_workspace(repository: Path, target: Path) -> set[str]:
    # The same selection as the documentation's check, so that the two share their dependencies.
    command = ["cargo", "doc", "--workspace", "--no-deps", "--locked", "--quiet"]
    settings = {"RUSTDOC": str(RUSTDOC), "RUSTDOCFLAGS": JSON_FLAGS}
    subprocess.run(command, cwd=repository, env=os.environ | settings, check=True)
    features = tomllib.loads((repository / "crates/ckpt/Cargo.toml").read_text())["features"]
    return (
        facts(target / "doc", "ckpt")
        | {f"feature {name}" for name in features}
        | {f"feature {name} is on by default" for name in features["default"]}
    )


def facts(folder: Path, crate: str) -> set[str]:
    """Of the crate whose JSON is in `folder`, beside that of any crate that it re-exports from."""
    docs = _Docs(folder)
    exports = list(docs.exports(docs.load(crate), docs.load(crate)["root"], crate))
    # Items go by their public names, so that moving or renaming one in private changes nothing.
    names = {tuple(doc["paths"][str(item["id"])]["path"]): name for name, doc, item in sorted(exports, key=_length)}
    return {fact for name, doc, item in exports for fact in _Item(doc, names, name).facts(item)}


def _length(export: tuple[str, Json, Json]) -> tuple[int, str]:
    """Of several names for one item, the shortest comes last."""
    return -len(export[0]), export[0]


class _Docs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.loaded: dict[str, Json] = {}

    def load(self, crate: str) -> Json:
        if crate not in self.loaded:
            self.loaded[crate] = json.loads((self.folder / f"{crate}.json").read_bytes())
        return self.loaded[crate]

    def find(self, doc: Json, number: int) -> tuple[Json, Json]:
        """An item and the crate that defines it."""
        if str(number) in doc["index"]:
            return doc, doc["index"][str(number)]
        path = doc["paths"][str(number)]["path"]
        home = self.load(path[0])
        return home, next(home["index"][key] for key, known in home["paths"].items() if known["path"] == path)

    def exports(self, doc: Json, module: int, prefix: str) -> Iterator[tuple[str, Json, Json]]:
        for number in doc["index"][str(module)]["inner"]["module"]["items"]:
            home, item = self.find(doc, number)
            name = f"{prefix}::{item['name']}"
            if use := item["inner"].get("use"):
                name = prefix if use["is_glob"] else f"{prefix}::{use['name']}"
                home, item = self.find(doc, use["id"])
            if "module" in item["inner"]:
                yield from self.exports(home, item["id"], name)
            else:
                yield name, home, item


class _Item:
    """The facts about one exported item."""

    def __init__(self, doc: Json, names: dict[tuple[str, ...], str], name: str) -> None:
        self.doc = doc
        self.name = name
        self.syntax = Syntax(doc["paths"], names, name)

    def items(self, numbers: list[int | None]) -> list[Json]:
        return [self.doc["index"][str(number)] for number in numbers if number is not None]

    def facts(self, item: Json) -> Iterator[str]:
        kind, inner = tagged(item["inner"])
        if kind not in ("struct", "enum", "trait"):
            yield from self.member(self.name, item)
            return
        yield f"{self.name} is {'an' if kind == 'enum' else 'a'} {kind}{self.syntax.generics(inner['generics'])}"
        if kind == "struct":
            yield from self.fields(self.name, item, inner["kind"])
        elif kind == "enum":
            yield from self.variants(item, inner)
        else:
            yield from self.trait(inner)
        for block in self.items(inner["implementations" if kind == "trait" else "impls"]):
            yield from self.implementation(block["inner"]["impl"])

    def fields(self, owner: str, item: Json, shape: Json) -> Iterator[str]:
        kind, inner = tagged(shape)
        numbers = inner["fields"] if isinstance(inner, dict) else inner or []
        has_private = inner["has_stripped_fields"] if isinstance(inner, dict) else None in numbers
        fields = self.items(numbers)
        for field in fields:
            yield f"{owner}.{field['name']}: {self.syntax.type(field['inner']['struct_field'])}"
        # A program may build it, or match it, by naming every field.
        if not has_private and _is_exhaustive(item):
            names = ", ".join(sorted(field["name"] for field in fields))
            yield f"{owner} has exactly the fields {names}" if fields else f"{owner} has no fields ({kind})"

    def variants(self, item: Json, enum: Json) -> Iterator[str]:
        variants = self.items(enum["variants"])
        for variant in variants:
            name = f"{self.name}::{variant['name']}"
            shape = variant["inner"]["variant"]["kind"]
            if shape == "plain" and _is_exhaustive(variant):
                yield f"{name} is a unit variant"
            else:
                yield f"{name} is a variant"
                yield from self.fields(name, variant, shape)
        if not enum["has_stripped_variants"] and _is_exhaustive(item):
            yield f"{self.name} has exactly the variants {', '.join(sorted(it['name'] for it in variants))}"

    def trait(self, trait: Json) -> Iterator[str]:
        members = self.items(trait["items"])
        for member in members:
            yield from self.member(f"{self.name}::{member['name']}", member)
        required = sorted(member["name"] for member in members if not _has_default(member))
        yield f"{self.name} requires exactly the items {', '.join(required) or '(none)'}"
        yield f"{self.name} requires exactly the traits {self.syntax.bounds(trait['bounds']) or '(none)'}"
        if trait["is_dyn_compatible"]:
            yield f"{self.name} can be dyn"

    def implementation(self, block: Json) -> Iterator[str]:
        if block["blanket_impl"] or block["is_negative"]:
            return
        members = self.items(block["items"])
        if block["trait"] is None:
            for member in members:
                yield from self.member(f"{self.name}::{member['name']}", member)
            return
        trait = self.syntax.path(block["trait"])
        if trait not in UNSTABLE_TRAITS:
            head = f"{self.syntax.type(block['for'])} implements {trait}{self.syntax.generics(block['generics'])}"
            yield head
            for member in members:
                if associated := member["inner"].get("assoc_type"):
                    yield f"{head} with {member['name']} = {self.syntax.type(associated['type'])}"

    def member(self, name: str, item: Json) -> Iterator[str]:
        kind, inner = tagged(item["inner"])
        if kind == "function":
            yield f"{name}: {self.syntax.function(inner)}"
            if inner["header"]["is_const"]:
                yield f"{name} is const"
        elif kind in ("constant", "assoc_const", "static"):
            yield f"{name}: {self.syntax.type(inner['type'])}"
        elif kind == "type_alias":
            yield f"{name}{self.syntax.generics(inner['generics'])} = {self.syntax.type(inner['type'])}"
        elif kind == "assoc_type":
            yield f"{name} is a type: {self.syntax.bounds(inner['bounds'])}"
        else:
            raise NotImplementedError(f"{name} is a {kind}, which has no wording yet")


def _is_exhaustive(item: Json) -> bool:
    return "non_exhaustive" not in item["attrs"]


def _has_default(member: Json) -> bool:
    kind, inner = tagged(member["inner"])
    return bool(inner[{"function": "has_body", "assoc_const": "value", "assoc_type": "type"}[kind]])
