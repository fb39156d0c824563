"""The reading half of the safetensors package, for every format and layout."""

from importlib import import_module
from typing import Any, Self

from . import _arrays
from ._arguments import Path
from ._checkpoint import Checkpoint
from ._tensor import Tensor

# The module and the function that take a NumPy array.
_OTHER_FRAMEWORKS = {
    "tf": ("tensorflow", "convert_to_tensor"),
    "tensorflow": ("tensorflow", "convert_to_tensor"),
    "jax": ("jax.numpy", "asarray"),
    "flax": ("jax.numpy", "asarray"),
    "mlx": ("mlx.core", "array"),
    "paddle": ("paddle", "to_tensor"),
}


class safe_open:
    """As `safetensors.safe_open`, on the model view of anything that `ckpt.open` opens.

    `backend` is taken and has no effect: bytes are always read, and never mapped.
    """

    __module__ = "ckpt"

    def __init__(self, filename: Path, framework: str, device: Any = "cpu", *, backend: str = "mmap") -> None:
        self._other = _OTHER_FRAMEWORKS.get(framework)
        self._as_torch = not self._other and _arrays.is_torch(framework)
        self._device = None if device is None or str(device) == "cpu" else device
        if self._device is not None and not self._as_torch:
            raise ValueError(f"only torch's tensors can be put on {device!r}")
        if backend not in ("mmap", "pread"):
            raise ValueError(f'backend is "mmap" or "pread", and not {backend!r}')
        self._checkpoint = Checkpoint(filename, {})
        self._checkpoint._require_whole()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def keys(self) -> list[str]:
        """The names, sorted."""
        return sorted(self._checkpoint)

    def offset_keys(self) -> list[str]:
        """The names, in the checkpoint's own order."""
        return list(self._checkpoint)

    def metadata(self) -> dict[str, str] | None:
        """The text in a safetensors header, or `None` if there is none."""
        try:
            found = self._checkpoint.get_value("__metadata__")
        except KeyError:
            return None
        return found if isinstance(found, dict) else None

    def get_tensor(self, name: str) -> Any:
        """Reads one tensor."""
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, Any]:
        """Reads them all."""
        arrays = self._checkpoint.state_dict("torch" if self._as_torch else "numpy")
        if not self._other and self._device is None:
            return arrays
        return {name: self._delivered(array) for name, array in arrays.items()}

    def get_slice(self, name: str) -> "Slice":
        """A tensor that is read when it is indexed."""
        return Slice(self, self._checkpoint[name])

    def _delivered(self, array: Any) -> Any:
        if self._other:
            module, function = self._other
            return getattr(import_module(module), function)(array)
        return array if self._device is None else array.to(self._device)


class Slice:
    """What `safe_open.get_slice` gives."""

    def __init__(self, file: safe_open, tensor: Tensor) -> None:
        self._file = file
        self._tensor = tensor

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def get_dtype(self) -> str:
        return self._tensor.dtype

    def __getitem__(self, index: Any) -> Any:
        return self._file._delivered(self._tensor._read(index, self._file._as_torch))


def load_file(
    filename: Path, device: Any = None, *, backend: str = "mmap", framework: str | None = None
) -> dict[str, Any]:
    """Reads the model view of any checkpoint: as NumPy arrays, or given a `device`, as torch tensors.

    `ckpt.numpy.load_file` and `ckpt.torch.load_file` stand in for the safetensors functions exactly.
    """
    framework = framework or ("numpy" if device is None else "torch")
    return safe_open(filename, framework, device, backend=backend).get_tensors()
