"""Open any model checkpoint, see what is inside, check it, edit it and convert it.

>>> import ckpt
>>> run = ckpt.open("examples/tiny-llama-zero2")
>>> run["lm_head.weight"].shape, run.get_value("global_steps")
((64, 16), 20)

Nothing from a file ever runs, and torch is imported only when its tensors are asked for.

A function that takes a `source` takes a path, or an open `Checkpoint` for the options that only `open` has.
Those that read in bulk also take `threads`, and `progress`: False, True, or a function of a task's name,
the bytes done and the total. By default a bar shows in a terminal or a notebook.
"""

# The `ckpt` command starts here too, so nothing is imported until it is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import results as results
    from ._check import check as check
    from ._checkpoint import Checkpoint as Checkpoint
    from ._checkpoint import open as open
    from ._compatible import load_file as load_file
    from ._compatible import safe_open as safe_open
    from ._convert import convert as convert
    from ._diff import diff as diff
    from ._diff import diff_each as diff_each
    from ._edit import edit as edit
    from ._edit import recover as recover
    from ._errors import AccessError as AccessError
    from ._errors import CheckpointError as CheckpointError
    from ._errors import CheckpointWarning as CheckpointWarning
    from ._errors import DamagedError as DamagedError
    from ._errors import ExistsError as ExistsError
    from ._errors import MissingFileError as MissingFileError
    from ._errors import RequestError as RequestError
    from ._errors import StorageError as StorageError
    from ._errors import UnknownKeyError as UnknownKeyError
    from ._errors import UnsupportedError as UnsupportedError
    from ._load import load as load
    from ._merge import extract_lora as extract_lora
    from ._merge import merge as merge
    from ._reshard import reshard as reshard
    from ._runs import history as history
    from ._runs import prune as prune
    from ._runs import saves as saves
    from ._scan import scan as scan
    from ._stats import stats as stats
    from ._tensor import Tensor as Tensor
    from ._values import Object as Object
    from ._values import Symbol as Symbol

    __version__: str
else:
    _HOMES = {
        "_check": "check",
        "_checkpoint": "Checkpoint open",
        "_compatible": "load_file safe_open",
        "_convert": "convert",
        "_diff": "diff diff_each",
        "_edit": "edit recover",
        "_errors": "AccessError CheckpointError CheckpointWarning DamagedError ExistsError MissingFileError "
        "RequestError StorageError UnknownKeyError UnsupportedError",
        "_load": "load",
        "_merge": "extract_lora merge",
        "_reshard": "reshard",
        "_runs": "history prune saves",
        "_scan": "scan",
        "_stats": "stats",
        "_tensor": "Tensor",
        "_values": "Object Symbol",
    }
    _MODULES = {name: module for module, names in _HOMES.items() for name in names.split()}
    # `from ckpt import *` must not hide the built-in `open`.
    __all__ = sorted(set(_MODULES) - {"open"})

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name == "__version__":
            return import_module("._native", __name__).VERSION
        if name in ("numpy", "results", "torch"):
            return import_module(f".{name}", __name__)
        if name not in _MODULES:
            raise AttributeError(f"module 'ckpt' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f".{_MODULES[name]}", __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*_MODULES, "results", "__version__"]


del TYPE_CHECKING
