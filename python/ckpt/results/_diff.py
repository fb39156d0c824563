"""What `diff` and `diff_each` return."""

from dataclasses import field
from typing import Any

from .._records import Record, Table
from .._text import cell, joined_lines
from ._note import Note


class TensorType(Record):
    """A tensor's dtype, shape and size."""

    dtype: str | None
    shape: tuple[int, ...] | None
    bytes: int | None

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape or ())}"


class TensorChange(Record):
    """A tensor that differs. The figures are `None` if the shapes do, or if no values were read."""

    name: str
    name_b: str | None
    a: TensorType
    b: TensorType
    max_abs: float | None
    rel_l2: float | None
    cosine: float | None
    share_changed: float | None
    non_finite: int | None


class GroupChange(Record):
    """How a layer or a kind of tensor differs. `unchanged` counts those with the same values, whatever their dtypes."""

    name: str
    tensor_count: int
    changed: int
    unchanged: int
    max_abs: float | None
    rel_l2: float | None
    cosine: float | None
    share_changed: float | None
    non_finite: int | None


class ValueChange(Record):
    """A plain value that differs. It is `None` on a side that lacks it."""

    key: str
    a: Any
    b: Any


class Diff(Record):
    """How two checkpoints differ. `changed` has the worst first."""

    equal: bool
    only_a: list[str]
    only_b: list[str]
    changed: Table[TensorChange]
    same: int
    rel_l2: float | None
    uncompared: list[str]
    metadata: Table[ValueChange]
    notes: list[Note]
    unchanged: list[str] | None = None
    groups: Table[GroupChange] = field(default_factory=Table)

    def __bool__(self) -> bool:
        raise TypeError("a diff is neither true nor false: ask for .equal")

    def __repr__(self) -> str:
        names = {"only in a": self.only_a, "only in b": self.only_b, "not compared": self.uncompared}
        names["unchanged"] = self.unchanged or []
        return joined_lines(
            f"{'equal' if self.equal else 'different'}: {self.same:,} the same, {len(self.changed):,} changed",
            self.groups or self.changed,
            *(f"{label} ({len(some):,}): {cell(some[:5])}" for label, some in names.items() if some),
            self.metadata,
            *self.notes,
        )


class Candidate(Record):
    """One of several checkpoints that were compared with one reference."""

    path: str
    bytes: int
    bits_per_weight: float | None
    rel_l2: float | None
    diff: Diff = field(repr=False)
