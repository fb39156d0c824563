"""A tensor that stays in its files until its values are asked for."""

import json
import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _arrays, _html, _job, _native, _records
from ._errors import CheckpointError, RequestError
from ._text import size
from .results import Stats

if TYPE_CHECKING:
    import torch

    from ._checkpoint import Checkpoint

_HEAT_MAP_CELLS = 48, 96
_HISTOGRAM_BINS = 48
# Showing a tensor reads it three times, so a larger one waits to be asked.
_MAX_SHOWN_BYTES = 4 << 30


class _DTypeName(str):
    """A name that also equals NumPy's and torch's dtype of that name, so that such a test is not quietly false."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        try:
            return _native.dtype_name(_arrays.dtype_name(other)) == str(self) and other is not None
        except (TypeError, ValueError):
            return str.__eq__(self, other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class Tensor:
    """A dtype, a shape, and a way to the values. Indexing it reads only what the index takes.

    >>> import ckpt
    >>> tensor = ckpt.open("examples/tiny-llama-zero2")["lm_head.weight"]
    >>> tensor[0, :5].shape
    (5,)

    BF16, FP8, FP6 and FP4 come as the types of `ml_dtypes`, and GGUF's quantized blocks as float32.
    """

    __slots__ = ("_native", "_checkpoint", "_reopening")
    __module__ = "ckpt"

    def __init__(
        self, native: _native.Tensor, checkpoint: "Checkpoint", reopening: tuple[Callable[..., Any], tuple[Any, ...]]
    ) -> None:
        self._native = native
        self._checkpoint = checkpoint
        # The call that finds it again where it is unpickled.
        self._reopening = reopening

    @property
    def name(self) -> str:
        """Its name in the view."""
        return self._native.name

    @property
    def dtype(self) -> str:
        """The stored type, as safetensors and ggml spell it: `BF16`, `F8_E4M3`, `Q4_K`.

        It compares equal to that type's other names, and to NumPy's and torch's dtype for it.
        """
        return _DTypeName(self._native.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis, outermost first."""
        return tuple(self._native.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._native.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._native.shape)

    @property
    def nbytes(self) -> int:
        """The size of its values in the stored type."""
        return self._native.nbytes

    def numpy(self) -> NDArray[Any]:
        """Reads it into a new array."""
        return self._read(..., as_torch=False)  # type: ignore[no-any-return]

    def torch(self, device: Any = None) -> "torch.Tensor":
        """Reads it into a new torch tensor, on the CPU unless `device` is given."""
        tensor = self._read(..., as_torch=True)
        return tensor if device is None else tensor.to(device)

    def stats(self, *, bins: int | None = None, progress: _job.Progress = None) -> Stats:
        """Its range, spread, zeros and NaN, with a histogram if `bins` is given. It needs no memory."""
        call = partial(self._native.stats, {"by": None, "bins": bins})
        return _records.result(Stats, _job.run(call, None, progress))

    def __getitem__(self, index: Any) -> Any:
        """Reads a part, as NumPy would index it. An index with a list or an array reads the whole."""
        return self._read(index, as_torch=False)

    def _read(self, index: Any, as_torch: bool) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        basic = [_spelled(part) for part in parts if part is not None]
        if index is ... or not basic or None in basic:
            whole = _arrays.read([self._native], as_torch)[0]
            return whole if index is ... else whole[index]
        self._native.require_values()
        try:
            part = self._native.slice(",".join(map(str, basic)))
        except RequestError as error:
            raise IndexError(str(error)) from None
        array = _arrays.read([part], as_torch)[0]
        # What is left of the index: it adds the new axes, and makes a scalar where NumPy would.
        return array[tuple(slice(None) if isinstance(p, slice) else p for p in parts if not _is_integer(p))]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def item(self) -> Any:
        """Its one value, as a Python number."""
        if self.size != 1:
            raise ValueError(f"it has {self.size:,} values, and not one")
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Tensor) and other._native.identity == self._native.identity:
            return True
        if isinstance(other, Tensor | Number | list) or _arrays.is_array(other):
            raise TypeError("a lazy tensor does not compare its values; compare .numpy(), or use ckpt.diff")
        return False

    def __hash__(self) -> int:
        return self._native.identity

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reopening

    def __repr__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        return f"<ckpt.Tensor{name} {self.dtype} {list(self.shape)}, {size(self.nbytes)}>"

    def _repr_html_(self) -> str:
        title = _html.title(self.name, f"{self.dtype} {list(self.shape)}, {size(self.nbytes)}")
        try:
            first = _html.first_values(self._native.values(6), self.size)
            if self.nbytes > _MAX_SHOWN_BYTES:
                return _html.view(title, first, _html.remark("It is too large to read unasked; .stats() does."))
            stats = self.stats(bins=_HISTOGRAM_BINS)
            cells = json.loads(_job.run(partial(self._native.heat_map, *_HEAT_MAP_CELLS), None, None)[0])
        except CheckpointError as error:
            return _html.view(title, _html.remark(str(error)))
        return _html.view(title, first, _html.pictures(stats, cells))


def _is_integer(part: object) -> bool:
    return isinstance(part, int | np.integer) and not isinstance(part, bool)


def _spelled(part: Any) -> str | None:
    """One part of a basic index as the library reads it, or `None` for anything else."""
    if isinstance(part, slice):
        # Python clamps a slice's bounds, however far out they are.
        bounds = part.start, part.stop, part.step
        return ":".join("" if b is None else str(max(-(2**62), min(operator.index(b), 2**62))) for b in bounds)
    if part is ...:
        return "..."
    return str(part) if _is_integer(part) else None
