"""What `ls` and `tree` return."""

from typing import Any

from .. import _html
from .._records import Record
from .._text import counted, printable, size


class Listed(Record):
    """One tensor of a listing. `values` are its first, if any were asked for."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    file: str | None
    values: list[Any] | None


class OutlineValue(Record):
    """A value, or a tensor's dtype and shape. `only` says which of the folded things have it."""

    text: str
    is_tensor: bool
    only: str | None


class Outline(Record):
    """One node of the nested structure. Braces in a name stand for several: `layers.{0..31}`."""

    name: str
    class_name: str | None
    only: str | None
    values: list[OutlineValue]
    tensor_count: int
    bytes: int
    omitted: int
    children: "list[Outline]"

    def _detail(self) -> str:
        parts = [self.class_name]
        parts += [value.text + (f" in {value.only}" if value.only else "") for value in self.values]
        if self.tensor_count and not self.values:
            parts.append(f"{counted(self.tensor_count, 'tensor')}, {size(self.bytes)}")
        if self.only:
            parts.append(f"only in {self.only}")
        return printable("  ".join(filter(None, parts)))

    def _indented(self, indent: str) -> list[str]:
        own = indent + f"{printable(self.name)}  {self._detail()}".strip()
        inner = [line for child in self.children for line in child._indented(indent + "  ")]
        return [own, *inner] + ([f"{indent}  … {self.omitted:,} more"] if self.omitted else [])

    def __repr__(self) -> str:
        return "\n".join(self._indented(""))

    def _repr_html_(self) -> str:
        return _html.view(_html.tree(self))
