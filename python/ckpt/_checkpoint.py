"""An open checkpoint."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, KeysView, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Literal, TypeAlias

from . import _arrays, _html, _job, _native, _records
from ._arguments import OPENING, Path, View, anchored, byte_size, optional_dtype
from ._errors import CheckpointError, make, warn, warn_of
from ._tensor import Tensor
from ._text import counted, printable
from .results import Listed, Note, Outline, Stats, Summary, Table


def open(
    path: Path,
    view: View = "model",
    *,
    root: str | None = None,
    dequantize: bool = False,
    int8_as: Literal["int8", "fp8"] | None = None,
    variant: str | None = None,
    tag: str | None = None,
    weights: Literal["master", "half"] | None = None,
    merge_rules: Path | None = None,
    salvage: bool = False,
) -> "Checkpoint":
    """Opens a file, an index, a folder or a URL, and reads only its headers.

    Args:
        view: `model` is the state dict, with shards and ranks joined. `optimizer` is the optimizer's
            state in each parameter's shape. `stored` is every tensor in the files.
        root: A subtree to take as the whole, such as `ema`.
        dequantize: Give FP8, int8, GPTQ, AWQ and other quantized weights as the numbers they stand for.
        int8_as: What I8 weights are, if neither the config nor their values tell. Implies `dequantize`.
        variant: In a folder, the variant of the weights, such as `fp16`.
        tag: In a DeepSpeed run's folder, the save, in place of the one that `latest` names.
        weights: Of a DeepSpeed run, the fp32 masters or the 16-bit copy.
        merge_rules: A JSON file that says how tensor-parallel pieces merge.
        salvage: Open a PyTorch file that has lost its end.
    """
    options = {name: value for name, value in locals().items() if name != "path"}
    checkpoint = Checkpoint(path, options)
    warn_of(checkpoint.notes)
    if problems := checkpoint.problems:
        warn(problems[0])
    return checkpoint


class Checkpoint(Mapping[str, Tensor]):
    """A read-only mapping from the names of a view to lazy tensors. `ckpt.open` makes one.

    It can be used from several threads and after a fork. Pickled, it is its path and options, and
    opens again where it is unpickled. If a file is overwritten, reading it raises `StorageError`;
    `ckpt.edit` and `save_file` keep the checkpoints that they write over up to date.
    """

    __module__ = "ckpt"

    def __init__(self, path: Path, options: dict[str, Any]) -> None:
        self._path = os.fsdecode(path)
        # A notebook's working folder changes, and the files that are meant must not change with it.
        self._anchored = anchored(path)
        rules = options.get("merge_rules")
        self._options: dict[str, Any] = OPENING | options | {"merge_rules": rules and anchored(rules)}
        self._native = _native.Checkpoint(self._anchored, self._options)

    def _refresh(self) -> None:
        """Opens the files again. If they no longer open, the next read says so."""
        with suppress(CheckpointError):
            self._native = _native.Checkpoint(*self._pinned())
            vars(self).pop("_tensors", None)

    @property
    def path(self) -> str:
        """What was opened."""
        return self._path

    @property
    def notes(self) -> list[Note]:
        """What was chosen or passed over in opening it."""
        return _notes(self._native.notes())

    @property
    def problems(self) -> list[CheckpointError]:
        """Damage that leaves the rest readable, such as a truncated or missing shard."""
        return self._native.problems()

    @cached_property
    def _tensors(self) -> dict[str, _native.Tensor]:
        tensors, remarks = self._native.tensors()
        warn_of(_notes(remarks))
        named = {tensor.name: tensor for tensor in tensors}
        if len(named) == len(tensors):
            return named
        # In the stored view, each rank's file has the same names.
        uses = Counter(tensor.name for tensor in tensors)
        return {f"{t.file}: {t.name}" if uses[t.name] > 1 else t.name: t for t in tensors}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise self._unknown(name)
        return Tensor(self._tensors[name], self, (Checkpoint.__getitem__, (self, name)))

    def _unknown(self, name: object) -> CheckpointError:
        try:
            self._native.get(str(name), lambda tensor: None)
        except KeyError as error:
            return error  # type: ignore[return-value]
        except CheckpointError:
            pass
        message = f"{self._path}: there is no tensor {name!r} in the {self._options['view']} view"
        return make("unknown-key", message, self._path, str(name), "get_value() reads values and subtrees")

    def get(self, name: str, default: Any = None, /) -> Any:
        """The tensor of that name, or `default`. For plain values, see `get_value`."""
        return self[name] if name in self else default

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def keys(self) -> KeysView[str]:
        """The names, in the checkpoint's own order."""
        return self._tensors.keys()

    def __len__(self) -> int:
        return len(self._tensors)

    # A mapping's own comparison would be of lazy tensors, which says nothing: see `ckpt.diff`.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def get_value(self, key: str) -> Any:
        """The value or subtree at a dotted key, from the view or else from what is stored.

        A tensor with no axes, such as Adam's step, comes as a number, and any other as a lazy
        `Tensor`. For a glob, or where ranks' files disagree, it is a dict by key or by file.
        """
        return self._value(key, [])

    def _value(self, key: str, tensors: list[Tensor]) -> Any:
        def lazy(tensor: _native.Tensor) -> Any:
            if not tensor.shape and tensor.nbytes:
                return complex(*value) if isinstance(value := tensor.values(1)[0], list) else value
            tensors.append(Tensor(tensor, self, (Checkpoint._tensor_under, (self, key, len(tensors)))))
            return tensors[-1]

        found = self._native.get(key, lazy)
        return found[0][1] if found[0][0] is None else dict(found)

    def _tensor_under(self, key: str, position: int) -> Tensor:
        tensors: list[Tensor] = []
        self._value(key, tensors)
        return tensors[position]

    def state_dict(
        self, framework: _arrays.Framework = "numpy", *, threads: int | None = None, progress: _job.Progress = None
    ) -> dict[str, Any]:
        """Reads the whole view into memory, as NumPy arrays or torch tensors. Tied names share one."""
        as_torch = _arrays.is_torch(framework)
        self._require_whole()
        return dict(zip(self._tensors, _arrays.read(self._tensors.values(), as_torch, threads, progress), strict=True))

    def _require_whole(self) -> None:
        if problems := self.problems:
            raise problems[0]

    def info(self, *, context: int | None = None, fit: float | str | None = None, cache_dtype: Any = None) -> Summary:
        """What it is: kind, format, architecture, parameters and training state. Only headers are read.

        Args:
            context: Give the `memory` for the weights and the KV cache of so many tokens.
            fit: Give the largest context, or the best quantization, that fits in these bytes, or such as `"24GB"`.
            cache_dtype: The type of the KV cache, such as `"q8_0"`. The default is `"f16"`.
        """
        memory = {"context": context, "fit": byte_size(fit), "cache_dtype": optional_dtype(cache_dtype)}
        is_asked_for = any(value is not None for value in memory.values())
        return _records.result(Summary, self._native.summary(memory if is_asked_for else None))

    def ls(self, *patterns: str, regex: bool = False, values: int = 0) -> Table[Listed]:
        """The tensors that match any of the patterns, or all, with the first `values` of each.

        A pattern is a name, a part of one, or a glob.
        """
        return Table(
            Listed(
                name=tensor.name,
                dtype=tensor.dtype,
                shape=tuple(tensor.shape),
                bytes=tensor.nbytes,
                file=tensor.file,
                values=tensor.values(values) if values else None,
            )
            for tensor in self._native.ls({"patterns": patterns, "regex": regex})
        )

    def tree(self, key: str = "", *, view: View = "stored", depth: int | None = None, fold: bool = True) -> Outline:
        """The nested structure under `key`, with plain values too, and with repeated layers folded."""
        options = self._options | {"view": view, "depth": depth, "fold": fold}
        return _records.result(Outline, self._native.outline(key, options))

    def stats(
        self,
        *patterns: str,
        regex: bool = False,
        by: Literal["layer", "kind"] | None = None,
        bins: int | None = None,
        threads: int | None = None,
        progress: _job.Progress = None,
        executor: _job.Executor = None,
    ) -> Table[Stats]:
        """The statistics of the tensors that match, or of all. One that cannot be read gives a warning.

        Args:
            by: Sum the tensors up for each layer, or for each kind across layers.
            bins: Add a histogram, which takes a second pass.
        """
        options = {"patterns": patterns, "regex": regex, "by": by, "bins": bins}
        return _records.result(Table[Stats], _job.run(self._call("stats", options), threads, progress, executor))

    def _call(self, method: str, *args: Any) -> Callable[[_job.Job], Any]:
        """A call of one of the native checkpoint's methods, which can be pickled to a worker."""
        return partial(Checkpoint._call_native, self, method, args)

    def _call_native(self, method: str, args: tuple[Any, ...], job: _job.Job) -> Any:
        return getattr(self._native, method)(*args, job)

    def _pinned(self) -> tuple[str, dict[str, Any]]:
        """A path and options that open the same save, even if `latest` or a branch has moved on."""
        path = self._native.pinned_url or self._anchored
        return path, self._options | {"tag": self._options["tag"] or self._native.tag}

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, self._pinned()

    def __repr__(self) -> str:
        try:
            contents = counted(len(self), "tensor")
        except CheckpointError:
            contents = "no tensors that can be put together"
        return f"<ckpt.Checkpoint {self._path!r}: {self._native.format}, {self._native.layout}, {contents}>"

    def _repr_html_(self) -> str:
        parts = [_html.title(self._path, "")]
        remarks = [str(problem) for problem in self.problems[:3]]
        view = self._options["view"]
        try:
            summary = self.info()
            parts += [_html.facts(summary._facts()), _html.tree(self.tree(view=view), f"{view} view")]
            remarks += map(str, summary.notes)
        except CheckpointError as error:
            remarks.append(printable(str(error)))
        if view != "stored":
            parts.append(_html.tree(self.tree(), "all that is stored", is_open=False))
        return _html.view(*parts, *map(_html.remark, remarks))


def _notes(remarks: list[tuple[bool, str]]) -> list[Note]:
    return [Note(severity="warning" if is_grave else "note", message=text) for is_grave, text in remarks]


Source: TypeAlias = Path | Checkpoint


def opened(source: Source, **options: Any) -> Checkpoint:
    """`source` with those of `open`'s options that are set. An open checkpoint keeps its others."""
    given = {name: value for name, value in options.items() if value}
    if not isinstance(source, Checkpoint):
        return Checkpoint(source, given)
    path, own = source._pinned()
    return Checkpoint(path, own | given) if given else source
