"""NumPy's arrays and torch's tensors as the library's tensors, which read the same memory."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from . import _native
from ._arrays import dtype_name


def lend(array: Any) -> _native.Tensor:
    """It is copied only if the library cannot read it where it lies, as on a GPU."""
    if isinstance(array, np.ndarray):
        return _view(np.asarray(array), _native.dtype_name(dtype_name(array.dtype)))
    dtype = _native.dtype_name(dtype_name(array.dtype))
    bits = _bits(array)
    if dtype == "F4":
        # torch's element is a byte that holds two values, the first in its low half.
        bits = np.atleast_1d(bits)
        bits = np.stack([bits & 15, bits >> 4], axis=-1).reshape(*bits.shape[:-1], 2 * bits.shape[-1])
    return _view(bits, dtype)


def place(array: Any) -> Hashable:
    """What two arrays have in common if they are tied: the same elements of the same memory."""
    if isinstance(array, np.ndarray):
        return array.ctypes.data, array.dtype, array.shape, array.strides
    import torch

    if array.layout != torch.strided or not array.data_ptr():
        return id(array)
    return array.device, array.data_ptr(), array.dtype, array.shape, array.stride(), array.is_conj(), array.is_neg()


def _bits(tensor: Any) -> Any:
    """A NumPy array with the bits of a torch tensor, whose dtype NumPy may lack."""
    import torch

    tensor = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integers.get(tensor.element_size(), tensor.dtype)).numpy()


def _view(array: NDArray[Any], dtype: str) -> _native.Tensor:
    if not array.size:
        return _native.lend(b"", dtype, array.shape, 0, [0] * array.ndim)
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    # A field of an array of records can have strides that are not whole elements.
    if any(stride % array.itemsize for stride in array.strides):
        array = array.copy()
    strides = [stride // array.itemsize for stride in array.strides]
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, strides, strict=True)]
    # The memory is lent from the lowest address in the view to the highest.
    corner = [slice(-1, None) if stride < 0 else slice(1) for stride in strides]
    lowest = array[(*corner, ...)].reshape(1).view(np.uint8)
    length = (1 + sum(map(abs, reaches))) * array.itemsize
    offset = sum(-reach for reach in reaches if reach < 0)
    return _native.lend(as_strided(lowest, (length,), (1,), writeable=False), dtype, array.shape, offset, strides)
