"""`ckpt.load`: a whole checkpoint as Python objects."""

from typing import Any

from . import _arrays, _job
from ._checkpoint import Source, opened
from ._errors import make
from ._unpickle import Unpickler


def load(
    path: Source,
    framework: _arrays.Framework = "numpy",
    *,
    threads: int | None = None,
    progress: _job.Progress = None,
) -> Any:
    """The nested object in a file, as `torch.load` gives it, with nothing executed.

    Python's own types come as they were saved. An instance of any other class comes as an `Object`
    with its fields, and a class or a function as a `Symbol`. Tensors are NumPy arrays, or with
    `framework="torch"`, torch's tensors on the CPU.

    Any other file, and a split GGUF, gives its keys and tensors. A distributed checkpoint (DCP) gives its
    nested state, and any other folder the state dict of its model.
    """
    as_torch = _arrays.is_torch(framework)
    batch = _arrays.Batch()
    checkpoint = opened(path)
    checkpoint._require_whole()
    native = checkpoint._native
    # Tensor-parallel pieces can all be in one file, which is then loaded as it is.
    pickle = native.pickle() if native.layout in ("single", "tensor-parallel") else None
    if not pickle and native.layout not in ("single", "dcp") and native.format != "gguf":
        return checkpoint.state_dict(framework, threads=threads, progress=progress)
    if pickle:
        try:
            root = Unpickler(pickle, batch, as_torch).load()
        except RecursionError:
            raise make(
                "unsupported", f"{checkpoint.path}: it nests deeper than Python allows", checkpoint.path
            ) from None
    else:
        root = native.get("", lambda tensor: batch.add(tensor, as_torch))[0][1]
        if native.format == "safetensors":
            root.pop("__metadata__", None)
    batch.read(threads, progress)
    return root
