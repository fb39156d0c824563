"""The package's public names, their signatures, and the fields of its results."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Iterator
from inspect import Parameter
from types import ModuleType
from typing import Any

MODULES = ["ckpt", "ckpt.numpy", "ckpt.results", "ckpt.torch"]
# What lets a program use an object in an expression, a loop, `with` or a pickle.
PROTOCOLS = "array bool contains enter exit float getattr getitem int iter len reduce"
SPECIAL = {f"__{name}__" for name in PROTOCOLS.split()}
# The classes that only ckpt itself constructs.
OPAQUE = {"Checkpoint", "Slice", "Tensor"}
# Those that no module exports, though a method returns them.
UNNAMED = {"Slice"}


def facts(modules: list[ModuleType]) -> set[str]:
    found: set[str] = set()
    for module in modules:
        exported = getattr(module, "__all__", [])
        # A package that imports lazily lists its names in a `__dir__` of its own.
        listed = dir(module) if "__dir__" in vars(module) else []
        for name in {*exported, *listed}:
            path = f"{module.__name__}.{name}"
            found |= {path, *_describe(path, getattr(module, name))}
        found |= {f"{module.__name__}.{name} comes with import *" for name in exported}
    return found


def _describe(path: str, value: object) -> Iterator[str]:
    if isinstance(value, type):
        yield from _class(path, value)
    elif callable(value):
        yield from _signature(path, inspect.signature(value))


def _class(path: str, cls: type) -> Iterator[str]:
    package = cls.__module__.split(".")[0]
    own = [base for base in cls.__mro__ if base.__module__.split(".")[0] == package]
    for base in cls.__mro__[1:-1]:
        if not base.__name__.startswith("_") and (base not in own or issubclass(base, BaseException)):
            yield f"{path} inherits {base.__name__}"
    if dataclasses.is_dataclass(cls):
        yield from (f"{path}.{field.name}: {_type(field.type)}" for field in dataclasses.fields(cls))
    elif cls.__name__ not in OPAQUE and any("__init__" in vars(base) for base in own):
        yield from _signature(path, inspect.signature(cls))
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    names = {name for base in own for name in [*vars(base), *inspect.get_annotations(base)]}
    for name in names - fields:
        if name in SPECIAL or not name.startswith("_"):
            yield from _member(f"{path}.{name}", inspect.getattr_static(cls, name, None))


def _member(path: str, member: Any) -> Iterator[str]:
    """A property is worded as a field is, since a program cannot tell them apart."""
    if isinstance(member, property | functools.cached_property):
        getter: Any = member.fget if isinstance(member, property) else member.func
        yield f"{path}: {_type(inspect.signature(getter).return_annotation)}"
        return
    yield path
    if inspect.isfunction(member) and not path.endswith("__"):
        signature = inspect.signature(member)
        yield from _signature(path, signature.replace(parameters=list(signature.parameters.values())[1:]))
        result = member.__globals__.get(_type(signature.return_annotation))
        if isinstance(result, type) and result.__name__ in UNNAMED:
            yield from _class(f"{path}()", result)


def _signature(path: str, signature: inspect.Signature) -> Iterator[str]:
    required = []
    for position, parameter in enumerate(signature.parameters.values()):
        default = "" if parameter.default is Parameter.empty else f" = {parameter.default!r}"
        if parameter.kind is Parameter.VAR_POSITIONAL:
            yield f"{path}() takes any further arguments from position {position}"
        elif parameter.kind is Parameter.VAR_KEYWORD:
            yield f"{path}() takes any keyword"
        elif parameter.kind is Parameter.POSITIONAL_ONLY:
            yield f"{path}() takes position {position}{default}"
            required += [] if default else [str(position)]
        else:
            yield f"{path}() takes {parameter.name}{default}"
            if parameter.kind is Parameter.POSITIONAL_OR_KEYWORD:
                yield f"{path}() takes {parameter.name} at position {position}"
            required += [] if default else [parameter.name]
    yield f"{path}() requires exactly: {', '.join(sorted(required)) or 'nothing'}"
    if signature.return_annotation not in (Parameter.empty, None):
        yield f"{path}() returns {_type(signature.return_annotation)}"


def _type(annotation: object) -> str:
    """Without modules, which are private or change with Python's and NumPy's versions."""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    bare = re.sub(r"(?:\w+\.)+(?=\w)|ForwardRef|'", "", text)
    return "ndarray" if bare.startswith(("ndarray[", "NDArray[")) else bare
