"""The machinery of results: typed objects from the library's JSON, and tables of them."""

import dataclasses
import json
import types
from collections.abc import Callable
from functools import cache
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Self,
    SupportsIndex,
    TypeVar,
    cast,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
    overload,
)

from . import _html
from ._errors import CheckpointError, warn
from ._text import aligned, cell, counted

_SHOWN_ROWS = 40
_WARNED_ERRORS = 10

T = TypeVar("T")
Row = TypeVar("Row", bound="Record")


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record:
    """A result, or a part of one. Each subclass is a frozen dataclass."""

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, repr=False, kw_only=True)(cls)

    def to_dict(self) -> dict[str, Any]:
        """Its fields, as plain dicts and lists all the way down."""
        return {field.name: _plain(getattr(self, field.name)) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        fields = ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))
        shown = (f"{name}={_brief(value)}" for name, value in fields if value is not None and value != [])
        return f"{type(self).__name__}({', '.join(shown)})"


class Table(list[Row]):
    """A list of records that prints as a table, and that `pandas.DataFrame` takes as it is."""

    def to_dict(self) -> dict[str, list[Any]]:
        """A list of values for each column."""
        rows = [row.to_dict() for row in self]
        return {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}

    @overload
    def __getitem__(self, index: SupportsIndex, /) -> Row: ...
    @overload
    def __getitem__(self, index: slice, /) -> Self: ...
    def __getitem__(self, index: SupportsIndex | slice, /) -> Row | Self:
        return type(self)(super().__getitem__(index)) if isinstance(index, slice) else super().__getitem__(index)

    def _cells(self) -> list[list[str]]:
        """The heading and the first rows, without the columns that are empty."""
        names = [field.name for field in dataclasses.fields(self[0]) if field.repr]
        columns = [[name, *(cell(getattr(row, name)) for row in self[:_SHOWN_ROWS])] for name in names]
        return [list(row) for row in zip(*(column for column in columns if any(column[1:])), strict=True)]

    def _rest(self) -> list[str]:
        return [f"… and {counted(len(self) - _SHOWN_ROWS, 'more row')}"] if len(self) > _SHOWN_ROWS else []

    def __repr__(self) -> str:
        return "\n".join([aligned(self._cells()), *self._rest()]) if self else "[]"

    # IPython would otherwise print it as the list that it is.
    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str | None:
        return _html.view(_html.table(self._cells()), *map(_html.remark, self._rest())) if self else None


def _brief(value: object) -> str:
    if isinstance(value, Table):
        return f"<{counted(len(value), 'row')}>"
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def _plain(value: object) -> Any:
    if isinstance(value, Record):
        return value.to_dict()
    return [_plain(item) for item in value] if isinstance(value, list) else value


def result(kind: type[T], outcome: tuple[str, list[CheckpointError]]) -> T:
    """What `_native` has returned, as a `kind`. The errors that did not stop the call become warnings."""
    text, errors = outcome
    for error in errors[:_WARNED_ERRORS]:
        warn(error)
    return build(kind, json.loads(text))


def build(kind: type[T], data: Any) -> T:
    """`data`, from JSON, as a `kind`."""
    return cast(T, _builder(cast(Any, kind))(data))


@cache
def _builder(kind: Any) -> Callable[[Any], Any]:
    origin, args = get_origin(kind), get_args(kind)
    if origin is types.UnionType:
        return lambda data: None if data is None else _builder(args[0])(data)
    if origin in (list, tuple, Table):
        return lambda data: origin(map(_builder(args[0]), data))
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        # `class` cannot be the name of a field.
        fields = [(name, name.replace("class_name", "class"), hint) for name, hint in get_type_hints(kind).items()]
        return lambda data: kind(**{name: _builder(hint)(data.get(key, _absent(hint))) for name, key, hint in fields})
    # JSON has "NaN" and "Infinity" as strings.
    return float if kind is float else lambda data: data


def _absent(kind: Any) -> Any:
    return () if get_origin(kind) in (list, Table) else None
