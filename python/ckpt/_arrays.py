"""Tensors' bytes as NumPy's arrays and as torch's tensors."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, Literal, TypeAlias

import numpy as np

from . import _job, _native
from ._errors import make

Framework: TypeAlias = Literal["numpy", "np", "torch", "pt", "pytorch"]

# These are packed in files, and take a byte each in ml_dtypes.
_NARROW_TYPES = {
    "F4": "float4_e2m1fn",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "I4": "int4",
    "U4": "uint4",
}
_NARROW_NAMES = {numpy_name: name for name, numpy_name in _NARROW_TYPES.items()}


def is_torch(framework: str) -> bool:
    if framework not in ("numpy", "np", "torch", "pt", "pytorch"):
        raise ValueError(f'framework is "numpy" or "torch", and not {framework!r}')
    return framework not in ("numpy", "np")


@cache
def _numpy_dtype(name: str) -> np.dtype[Any]:
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(_attribute(ml_dtypes, name))
    return dtype


def _attribute(module: Any, name: str) -> Any:
    if not hasattr(module, name):
        message = f"{module.__name__} {module.__version__} has no {name}"
        raise make("unsupported", message, help=f"a later {module.__name__} may have it")
    return getattr(module, name)


class Batch:
    """Arrays that are made one by one, and then all filled at once. Tied tensors share one."""

    def __init__(self) -> None:
        self._reads: list[tuple[_native.Tensor, Any]] = []
        self._afterwards: list[Callable[[], object]] = []
        # NumPy's and torch's, by identity. That lasts only as long as a tensor does, so those are kept.
        self._made: tuple[dict[int, Any], dict[int, Any]] = {}, {}
        self._kept: list[_native.Tensor] = []

    def add(self, tensor: _native.Tensor, as_torch: bool) -> Any:
        """The array of `tensor`, which has no values until `read`."""
        made = self._made[as_torch]
        identity = tensor.identity
        if identity not in made:
            tensor.require_values()
            self._kept.append(tensor)
            made[identity] = self._torch(tensor) if as_torch else self._numpy(tensor)
        return made[identity]

    def _numpy(self, tensor: _native.Tensor) -> Any:
        if tensor.is_packed:
            wide = self._numpy(tensor.slice("..."))
            if tensor.dtype not in _NARROW_TYPES:
                return wide
            narrow = np.empty(tensor.shape, _numpy_dtype(_NARROW_TYPES[tensor.dtype]))
            self._afterwards.append(partial(np.copyto, narrow, wide, casting="unsafe"))
            return narrow
        array = np.empty(tensor.shape, _numpy_dtype(tensor.torch_name or tensor.dtype))
        self._reads.append((tensor, (array if array.ndim else array.reshape(1)).view(np.uint8)))
        return array

    def _torch(self, tensor: _native.Tensor) -> Any:
        import torch

        shape = tensor.shape
        if tensor.dtype == "F4" and shape and shape[-1] % 2 == 0:
            shape[-1] //= 2  # torch's element is a byte that holds two values
        elif tensor.is_packed:
            tensor = tensor.slice("...")
        dtype = _attribute(torch, tensor.torch_name or tensor.dtype)
        if not tensor.nbytes:
            return torch.empty(shape, dtype=dtype, device="cpu")
        # NumPy asks for huge pages, which are much quicker to fill.
        buffer = np.empty(tensor.nbytes, np.uint8)
        self._reads.append((tensor, buffer))
        return torch.from_numpy(buffer).view(dtype).reshape(shape)

    def read(self, threads: int | None = None, progress: _job.Progress = None) -> None:
        reads, self._reads = self._reads, []
        afterwards, self._afterwards = self._afterwards, []
        _job.run(partial(_native.read, reads), threads, progress)
        for step in afterwards:
            step()


def read(
    tensors: Iterable[_native.Tensor], as_torch: bool, threads: int | None = None, progress: _job.Progress = None
) -> list[Any]:
    batch = Batch()
    arrays = [batch.add(tensor, as_torch) for tensor in tensors]
    batch.read(threads, progress)
    return arrays


def dtype_name(dtype: Any) -> str:
    """A name that the library knows, for a name, a NumPy dtype or one of torch's."""
    name = str(dtype) if isinstance(dtype, str) or _is_torch_object(dtype) else np.dtype(dtype).name
    return _NARROW_NAMES.get(name, name)


def _is_torch_object(value: object) -> bool:
    return any(cls.__module__ == "torch" for cls in type(value).__mro__)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or (_is_torch_object(value) and hasattr(value, "detach"))
