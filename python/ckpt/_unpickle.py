"""From a pickle's inert graph to Python's objects.

Python's unpickler never sees the file, and no name in it is ever imported or looked up. A recorded
call is made only if this module has its own function for it; any other becomes an `Object`.
"""

import argparse
import collections
import datetime
import decimal
import os
import pathlib
import re
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from . import _native
from ._arrays import Batch
from ._errors import CheckpointError
from ._values import Object, Symbol

_FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (list, dict, set, int, float, str, bool, tuple)}
_FACTORIES["collections.OrderedDict"] = collections.OrderedDict
_WITH_ATTRIBUTES = collections.OrderedDict, argparse.Namespace, types.SimpleNamespace
# Windows cannot make a `PosixPath`.
_POSIX_PATH = pathlib.PurePosixPath if os.name == "nt" else pathlib.PosixPath
_PLAIN_DTYPE = re.compile(r"[<>|=]([biufcSU]\d{1,9}|[Mm]8\[\w+\])|\|O\d*")


class _Key(np.ndarray[Any, Any]):
    """An array that can be the key of a dict, as a parameter is in an optimizer's state."""

    __hash__ = object.__hash__  # type: ignore[assignment]


def _only(*kinds: type) -> Callable[[Any], Any]:
    """Refuses arguments such as the count in `bytearray(10**12)`, which would cost more than the file does."""

    def checked(value: Any) -> Any:
        if not isinstance(value, kinds):
            raise TypeError
        return value

    return checked


_items, _bytes, _text = _only(list, tuple, set, frozenset, dict), _only(bytes, bytearray), _only(str)


def _encode(text: str, codec: str) -> bytes:
    return _text(text).encode({"latin1": "latin-1", "latin-1": "latin-1"}[codec])  # type: ignore[no-any-return]


def _dtype(code: str, order: str, *state: Any) -> np.dtype[Any]:
    """Only from text that is checked: NumPy's own `__setstate__` believes whatever it is given."""
    if code in ("M8", "m8"):
        unit, count = state[-1][1][:2]
        code += f"[{count}{_bytes(unit).decode()}]"
    if not _PLAIN_DTYPE.fullmatch(order + code):
        raise ValueError
    return np.dtype(object if code.startswith("O") else order + code)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": _encode,
    "argparse.Namespace": argparse.Namespace,
    "builtins.bytearray": lambda data=b"", codec=None: bytearray(_encode(data, codec) if codec else _bytes(data)),
    "builtins.bytes": lambda data=b"": bytes(_bytes(data)),
    "builtins.complex": complex,
    "builtins.dict": lambda items=(): dict(_items(items)),
    "builtins.frozenset": lambda items=(): frozenset(_items(items)),
    "builtins.list": lambda items=(): list(_items(items)),
    "builtins.range": range,
    "builtins.set": lambda items=(): set(_items(items)),
    "builtins.slice": slice,
    "builtins.tuple": lambda items=(): tuple(_items(items)),
    "builtins.xrange": range,
    "collections.Counter": lambda counts=(): collections.Counter(_items(counts)),
    "collections.OrderedDict": lambda items=(): collections.OrderedDict(_items(items)),
    "collections.defaultdict": lambda factory=None: collections.defaultdict(_FACTORIES.get(factory)),
    "collections.deque": lambda items=(), limit=None: collections.deque(_items(items), limit),
    "datetime.date": datetime.date,
    "datetime.datetime": datetime.datetime,
    "datetime.timedelta": datetime.timedelta,
    "datetime.timezone": datetime.timezone,
    "decimal.Decimal": decimal.Decimal,
    "numpy.multiarray.scalar": lambda dtype, data: np.frombuffer(_bytes(data), _only(np.dtype)(dtype))[0],
    "numpy.numeric._frombuffer": lambda data, dtype, shape, order: _odd_array(shape, dtype, order == "F", data),
    "pathlib.PosixPath": _POSIX_PATH,
    "pathlib._local.PosixPath": _POSIX_PATH,
    "torch.Size": lambda sizes: tuple(_items(sizes)),
    "torch.device": lambda *parts: ":".join(map(str, parts)),
    "torch.serialization._get_layout": Symbol,
    "types.SimpleNamespace": types.SimpleNamespace,
    **{
        f"torch.jit._pickle.{name}": lambda value, *_: value
        for name in ("build_intlist", "build_doublelist", "build_boollist", "build_tensorlist", "restore_type_tag")
    },
}


class Unpickler:
    def __init__(self, pickle: _native.Pickle, batch: Batch, as_torch: bool) -> None:
        self.pickle = pickle
        self.batch = batch
        self.made: dict[int, Any] = {}
        self.torch = None
        if as_torch:
            from . import _torch_objects

            self.torch = _torch_objects

    def load(self) -> Any:
        return self.value(self.pickle.root())

    def value(self, item: Any) -> Any:
        """`item` is a node, or a value that needs no building."""
        if not isinstance(item, _native.Node):
            return self.torch.constant(item) if self.torch and isinstance(item, Symbol) else item
        if item.index in self.made:
            return self.made[item.index]
        kind, parts = self.pickle.open(item)
        # A mutable container is known before its items are, so that they can refer to it.
        made: Any
        match kind:
            case "list":
                made = self.made[item.index] = []
                made.extend(map(self.value, parts))
            case "dict":
                made = self.made[item.index] = {}
                self.fill(made, parts)
            case "tuple":
                made = tuple(map(self.value, parts))
            case "set" | "frozenset":
                made = (set if kind == "set" else frozenset)(map(self.key, parts))
            case "persistent" if storage := self.pickle.tensor(item):
                made = self.batch.add(storage, bool(self.torch))
            case "persistent":
                made = self.made[item.index] = Object("<persistent id>")
                made[0] = self.value(parts[0])
            case _:
                made = self.call(item, *parts)
        return self.made.setdefault(item.index, made)

    def key(self, item: Any) -> Any:
        return _hashable(self.value(item))

    def fill(self, mapping: Any, keys_and_values: list[Any]) -> None:
        for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
            mapping[self.key(key)] = self.value(value)

    def call(self, node: _native.Node, function: Any, args: Any, added: Any, items: Any, states: Any) -> Any:
        # Stands in while the arguments are built, which in a damaged file may lead back here.
        unknown = self.made[node.index] = Object(function if isinstance(function, str) else str(self.value(function)))
        name = re.sub(r"^numpy\._?core\.", "numpy.", unknown.class_name)
        raw = self.pickle.open(args)[1] if isinstance(args, _native.Node) else [args]
        tensor = self.pickle.tensor(node)
        # An array of dates or of records is no tensor, and must not spoil the rest.
        if tensor and not (tensor.is_unsupported and name.startswith("numpy.")):
            if self.torch and name.startswith("torch."):
                self.made[node.index] = self.torch.tensor(self, name, raw, tensor)
            else:
                self.made[node.index] = self.batch.add(tensor, False)
            return self.made[node.index]
        arguments = list(map(self.value, raw))
        if name == "copyreg.__newobj__" and arguments:
            unknown.class_name = str(arguments.pop(0))
        elif name == "copyreg._reconstructor" and arguments:
            # Its arguments are the class, a built-in base, and that base's value or None.
            unknown.class_name = str(arguments[0])
            arguments = [argument for argument in arguments[2:] if argument is not None]
        try:
            made = self.made[node.index] = self.known(name, arguments, states)
            if added:
                (made.update if isinstance(made, set) else made.extend)(map(self.value, added))
            self.fill(made, items)
            return self.with_attributes(made, states) if isinstance(made, _WITH_ATTRIBUTES) else made
        except CheckpointError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
            self.made[node.index] = unknown
        unknown.update(enumerate([*arguments, *map(self.value, added)]))
        self.fill(unknown, items)
        for state in states:
            unknown.update(_fields(self.value(state)))
        return unknown

    def with_attributes(self, made: Any, states: list[Any]) -> Any:
        """None may hide what the class has, such as a method that the caller will call."""
        for state in states:
            fields = _fields(self.value(state)).items()
            vars(made).update((name, value) for name, value in fields if not hasattr(type(made), str(name)))
        return made

    def known(self, name: str, arguments: list[Any], states: list[Any]) -> Any:
        """Fails with one of Python's own errors if the call is not one of ours, or is malformed."""
        if name == "numpy.dtype":
            return _dtype(arguments[0], *self.value(states[-1])[1:])
        if name == "numpy.multiarray._reconstruct":
            return _odd_array(*self.value(states[-1])[-4:])
        if self.torch and name in self.torch.BUILDERS:
            return self.torch.BUILDERS[name](*arguments)
        return _BUILDERS[name](*arguments)


def _odd_array(shape: tuple[int, ...], dtype: np.dtype[Any], is_fortran: bool, data: Any) -> Any:
    """An array of text, dates or objects, which is no tensor."""
    if _only(np.dtype)(dtype).hasobject:
        return np.fromiter(_items(data), object).reshape(shape)
    return np.frombuffer(_bytes(data), dtype).reshape(shape, order="F" if is_fortran else "C").copy()


def _hashable(key: Any) -> Any:
    """With NumPy, a tensor is no longer a key as it is. A list or a dict never was one."""
    try:
        hash(key)
    except TypeError:
        if isinstance(key, np.ndarray):
            return key.view(_Key)
        return tuple(map(_hashable, key)) if isinstance(key, tuple) else repr(key)
    return key


def _fields(state: Any) -> dict[Any, Any]:
    """The attributes that a state sets: it is a dict, or a pair of dicts when there are slots."""
    parts = state if isinstance(state, tuple) and len(state) == 2 else (state,)
    if all(part is None or isinstance(part, dict) and not isinstance(part, Object) for part in parts):
        return {key: value for part in parts for key, value in (part or {}).items()}
    return {"__state__": state}
