"""rustdoc's JSON for types and signatures, as Rust spells them."""

from collections.abc import Iterable
from typing import Any, TypeAlias

Json: TypeAlias = Any


def tagged(value: Json) -> tuple[str, Json]:
    """The name and the contents of an enum's variant."""
    return (value, None) if isinstance(value, str) else next(iter(value.items()))


def _angled(parts: Iterable[str]) -> str:
    text = ", ".join(parts)
    return f"<{text}>" if text else ""


class Syntax:
    """Leaves out what no caller can depend on: the names of arguments, and private paths."""

    def __init__(self, paths: Json, public_names: dict[tuple[str, ...], str], own_name: str) -> None:
        self.paths = paths
        self.public_names = public_names
        self.own_name = own_name

    def path(self, path: Json) -> str:
        known = self.paths.get(str(path["id"]))
        parts = tuple(known["path"] if known else path["path"].split("::"))
        # The standard library moves its items between private modules too.
        return self.public_names.get(parts, parts[-1]) + self.arguments(path["args"])

    def arguments(self, arguments: Json) -> str:
        if arguments is None:
            return ""
        kind, inner = tagged(arguments)
        if kind == "parenthesized":
            return self.call(map(self.type, inner["inputs"]), inner["output"])
        return _angled([*map(self.argument, inner["args"]), *map(self.constraint, inner["constraints"])])

    def argument(self, argument: Json) -> str:
        kind, inner = tagged(argument)
        return self.type(inner) if kind == "type" else str(inner["expr"] if kind == "const" else inner)

    def constraint(self, constraint: Json) -> str:
        kind, inner = tagged(constraint["binding"])
        limit = f" = {self.argument(inner)}" if kind == "equality" else f": {self.bounds(inner)}"
        return f"{constraint['name']}{limit}"

    def call(self, inputs: Iterable[str], output: Json) -> str:
        return f"({', '.join(inputs)})" + (f" -> {self.type(output)}" if output else "")

    def bounds(self, bounds: Json) -> str:
        return " + ".join(sorted(map(self.bound, bounds)))

    def bound(self, bound: Json) -> str:
        kind, inner = tagged(bound)
        if kind == "trait_bound":
            return ("?" if inner["modifier"] == "maybe" else "") + self.path(inner["trait"])
        return str(inner) if kind == "outlives" else f"use{_angled(str(tagged(it)[1]) for it in inner)}"

    def type(self, value: Json) -> str:
        kind, inner = tagged(value)
        match kind:
            case "resolved_path":
                return self.path(inner)
            case "generic" | "primitive":
                return self.own_name if inner == "Self" else str(inner)
            case "borrowed_ref":
                lifetime = f"{inner['lifetime']} " if inner["lifetime"] else ""
                return f"&{lifetime}{'mut ' if inner['is_mutable'] else ''}{self.type(inner['type'])}"
            case "tuple":
                return f"({', '.join(map(self.type, inner))}{',' if len(inner) == 1 else ''})"
            case "slice":
                return f"[{self.type(inner)}]"
            case "array":
                return f"[{self.type(inner['type'])}; {inner['len']}]"
            case "impl_trait":
                return f"impl {self.bounds(inner)}"
            case "dyn_trait":
                traits = sorted(self.path(each["trait"]) for each in inner["traits"])
                return "dyn " + " + ".join(filter(None, [*traits, inner["lifetime"]]))
            case "qualified_path":
                return f"{self.type(inner['self_type'])}::{inner['name']}"
            case "function_pointer":
                return f"fn{self.signature(inner['sig'])}"
        raise NotImplementedError(f"a {kind} type has no wording yet")

    def generics(self, generics: Json) -> str:
        parameters = _angled(filter(None, map(self.parameter, generics["params"])))
        clauses = [tagged(clause)[1] for clause in generics["where_predicates"]]
        where = sorted(f"{self.type(it['type'])}: {self.bounds(it['bounds'])}" for it in clauses)
        return parameters + (f" where {', '.join(where)}" if where else "")

    def parameter(self, parameter: Json) -> str:
        kind, inner = tagged(parameter["kind"])
        name: str = parameter["name"]
        if kind == "lifetime":
            return name
        if kind == "const":
            return f"const {name}: {self.type(inner['type'])}"
        # It stands for an `impl Trait`, which the argument shows.
        if inner["is_synthetic"]:
            return ""
        bounds = f": {self.bounds(inner['bounds'])}" if inner["bounds"] else ""
        return name + bounds + (f" = {self.type(inner['default'])}" if inner["default"] else "")

    def signature(self, signature: Json) -> str:
        inputs = (("self: " if name == "self" else "") + self.type(kind) for name, kind in signature["inputs"])
        return self.call(inputs, signature["output"])

    def function(self, function: Json) -> str:
        words = [word for word in ("async", "unsafe") if function["header"][f"is_{word}"]]
        return " ".join([*words, "fn"]) + self.generics(function["generics"]) + self.signature(function["sig"])
