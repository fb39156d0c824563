"""The commands, as functions.

Each takes a path, or an open `Checkpoint` for the options that only `ckpt.open` has. Those that
read in bulk also take `threads`, and `progress`: False, True, or a function of a task's name, the
bytes done and the total. By default a bar shows in a terminal or a notebook.
"""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from . import _arrays, _job, _native, _records
from ._checkpoint import DEFAULTS, Checkpoint, Path, View, expanded
from ._errors import CheckpointError, warn
from ._job import Executor, Progress
from ._tensor import Tensor
from .results import Candidate, Conversion, Diff, Edited, Extraction, Recovery, Report, Stats, Table

Source: TypeAlias = Path | Checkpoint
Patterns: TypeAlias = str | Iterable[str]
Renames: TypeAlias = Mapping[str, str] | Patterns
Transposes: TypeAlias = str | Iterable[str] | Mapping[str, Iterable[int] | None]

Result = TypeVar("Result", Conversion, Extraction, Diff, Edited)


def convert(
    source: Source,
    destination: Path,
    *,
    as_: Literal["hf", "adapter", "llama.cpp", "megatron", "torchtitan"] | None = None,
    config: Path | None = None,
    tokenizer: Path | None = None,
    quantize: str | None = None,
    imatrix: Path | None = None,
    tensor_type: Mapping[str, str] | None = None,
    dtype: Any = None,
    view: View | None = None,
    root: str | None = None,
    tag: str | None = None,
    dequantize: bool = False,
    merge_lora: Path | Iterable[Path] = (),
    lora_scale: float | Iterable[float] = (),
    layers: str | Iterable[int] | None = None,
    vocab_size: int | None = None,
    include: Patterns | None = None,
    exclude: Patterns = (),
    regex: bool = False,
    strip_prefix: Patterns = (),
    rename: Renames = (),
    dedup: bool = False,
    salvage: bool = False,
    format: Literal["safetensors", "pytorch", "gguf", "npz", "dcp"] | None = None,
    max_shard_size: float | str | None = None,
    resume: bool = False,
    part: str | None = None,
    dry_run: bool = False,
    force: bool = False,
    sync: bool = False,
    threads: int | None = None,
    progress: Progress = None,
    executor: Executor = None,
) -> Conversion:
    """Exports to a file, whose extension picks the format, or to a folder that transformers loads.

    Args:
        as_: Write what transformers (`"hf"`), PEFT (`"adapter"`), `"llama.cpp"`, `"megatron"` or `"torchtitan"`
            loads, or fail.
        config: A `config.json`, or a folder with one and a tokenizer, to take in place of the source's.
        tokenizer: A folder with a tokenizer, or its `tokenizer.json` or `tokenizer.model`, to take likewise.
        quantize: One of llama-quantize's mixes, such as `"Q4_K_M"`, for a GGUF.
        imatrix: The importance matrix to quantize by.
        tensor_type: From regular expressions to the types of the tensors that they match, in place of the mix's.
        dtype: Cast floats to `"bf16"`, `"f16"`, `"f32"` or `"f64"`. NumPy's and torch's dtypes do too.
        view, root, tag, dequantize: As for `open`.
        merge_lora: LoRA adapters to fold into the weights.
        lora_scale: What their updates are multiplied by: one number for all, or one for each.
        layers: The layers to keep, in their new order: numbers, or such as `"0..3,7"`, which includes 3.
        vocab_size: Trim the embedding and the head to so many rows, or grow them with rows that are the mean.
        include, exclude: Names, prefixes or globs, or with `regex`, regular expressions.
        strip_prefix: Take this off the front of the names that have it.
        rename: From regular expressions to their replacements, in which `$1` or `\\1` is a group.
        dedup: Store equal tensors once.
        salvage: Export what is intact in a damaged checkpoint, and list the rest in `lost`.
        max_shard_size: Bytes, or such as `"2GB"`.
        resume: Keep each shard once it is finished, and skip those that an earlier such call finished.
        part: `"I/N"`: write only that share of the shards. The part that ends last writes the index.
        dry_run: Work everything out, and write nothing.
        force: Replace files that exist.
        sync: Wait until the new files are on disk.
        executor: `"ray"` writes the shards on a Ray cluster that shares these files.
    """
    options = dict(locals())
    checkpoint = _opened(source, view=view, root=root, tag=tag, dequantize=dequantize, salvage=salvage)
    outcome = checkpoint._run("convert", (expanded(destination), _exporting(options)), threads, progress, executor)
    return _result(Conversion, outcome)


def _exporting(options: dict[str, Any]) -> dict[str, Any]:
    """`convert`'s arguments in the few types that `_native` takes."""
    given = SimpleNamespace(**options)
    size, layers = given.max_shard_size, given.layers
    return options | {
        "source": None,
        "progress": None,
        "dtype": None if given.dtype is None else _arrays.dtype_name(given.dtype),
        "max_shard_size": str(int(size)) if isinstance(size, int | float) else size,
        "rename": _rules(given.rename),
        "include": _included(given.include),
        "config": None if given.config is None else expanded(given.config),
        "tokenizer": None if given.tokenizer is None else expanded(given.tokenizer),
        "imatrix": None if given.imatrix is None else expanded(given.imatrix),
        "tensor_type": list((given.tensor_type or {}).items()),
        "lora_scale": list(given.lora_scale) if isinstance(given.lora_scale, Iterable) else [given.lora_scale],
        "layers": layers if layers is None or isinstance(layers, str) else ",".join(map(str, layers)),
        "merge_lora": [expanded(adapter) for adapter in _listed(given.merge_lora)],
        "exclude": _listed(given.exclude),
        "strip_prefix": _listed(given.strip_prefix),
    }


def edit(
    source: Source,
    values: Mapping[str, Any] | None = None,
    *,
    output: Path | None = None,
    in_place: bool = False,
    view: View | None = None,
    root: str | None = None,
    tag: str | None = None,
    lr: float | None = None,
    add: bool = False,
    eos: str | int | None = None,
    template: Path | None = None,
    delete: Patterns = (),
    regex: bool = False,
    rename: Renames = (),
    dry_run: bool = False,
    force: bool = False,
    sync: bool = False,
    threads: int | None = None,
    progress: Progress = None,
) -> Edited:
    """Changes values and tensors in every file that has them, all or none, and leaves the rest as it is.

    Args:
        values: From keys or globs to numbers, text, lists, arrays or tensors. A value keeps its stored
            type, unless its key ends in another, such as `:float` or `:u32`. `w[0:4]` sets a slice.
        output: Write an edited copy there.
        in_place: Change the files themselves, through a journal.
        lr: The learning rate, as a trainer is given it, in every place that a resume reads.
        add: Create the keys that do not exist.
        eos: The token, by its text or its id, that is to be the EOS of a model's folder or a GGUF.
        template: A file with the chat template that it is to have.
        delete: Remove what these keys, prefixes or globs match.
        rename: From regular expressions to their replacements.
        dry_run: List the changes, and write nothing.
    """
    options = dict(locals())
    if output is not None and in_place or not (output is not None or in_place or dry_run):
        raise ValueError("say where the result goes: output=PATH, or in_place=True, or dry_run=True to only look")
    options |= {
        "values": [(key, _plain(value)) for key, value in (values or {}).items()],
        "output": None if output is None else expanded(output),
        "eos": None if eos is None else str(eos),
        "template": None if template is None else expanded(template),
        "delete": _listed(delete),
        "rename": _rules(rename),
    }
    if lr is None and eos is None and not (template or options["values"] or options["delete"] or options["rename"]):
        raise ValueError("there is nothing to change: give values, lr, eos, template, delete or rename")
    try:
        outcome = _opened(source, view=view, root=root, tag=tag)._run("edit", (options,), threads, progress, None)
    finally:
        # An edit that was rolled back has touched the files too. If they no longer open, a read says so.
        if in_place and isinstance(source, Checkpoint):
            with suppress(CheckpointError):
                source._refresh()
    return _result(Edited, outcome)


def recover(path: Path) -> list[Recovery]:
    """Undoes or finishes each edit in place that was cut short."""
    return _records.build(list[Recovery], json.loads(_native.recover(expanded(path))[0]))


def diff(
    a: Source,
    b: Source,
    *,
    include: Patterns | None = None,
    view: View | None = None,
    root: str | None = None,
    dequantize: bool = False,
    regex: bool = False,
    rename: Renames = (),
    transpose: Transposes = (),
    atol: float = 0.0,
    rtol: float = 0.0,
    structure: bool = False,
    metadata: bool = True,
    by: Literal["layer", "kind"] | None = None,
    same: bool = False,
    threads: int | None = None,
    progress: Progress = None,
) -> Diff:
    """Compares two checkpoints of any formats and layouts. `a` is the reference, and its view is that of both.

    Args:
        include: Compare only the tensors that these names, prefixes or globs match.
        rename: Rules that pair up tensors whose names differ.
        transpose: Regular expressions for kernels that are `[..., in, out]` where their partners are `[out, in, ...]`.
            A mapping gives each its order of axes, or `None` for that usual one.
        atol, rtol: Values are the same if `|a - b| <= atol + rtol * |a|`. Dtypes may then differ.
        structure: Compare only what the headers say.
        metadata: Whether to compare plain values and configs too.
        by: Also sum the differences up, in `groups`.
        same: Also name the tensors whose values are the same, in `unchanged`.
    """
    options = locals() | {"include": _included(include), "rename": _rules(rename), "transpose": _orders(transpose)}
    first = _opened(a, view=view, root=root, dequantize=dequantize)
    return _result(Diff, first._run("diff", (_beside(first, b), options), threads, progress, None))


def diff_each(
    a: Source,
    others: Iterable[Source],
    *,
    include: Patterns | None = None,
    dequantize: bool = False,
    regex: bool = False,
    rename: Renames = (),
    transpose: Transposes = (),
    atol: float = 0.0,
    rtol: float = 0.0,
    metadata: bool = True,
    threads: int | None = None,
    progress: Progress = None,
) -> Table[Candidate]:
    """The size and the error of each of `others` against `a`, the largest first. The options are `diff`'s."""
    options = locals() | {"include": _included(include), "rename": _rules(rename), "transpose": _orders(transpose)}
    options |= {"structure": False, "by": None, "same": False}
    first = _opened(a, dequantize=dequantize)
    sources = [others] if isinstance(others, Checkpoint) else _listed(others)
    natives = [_beside(first, source) for source in sources]
    text, errors = first._run("diff_each", (natives, options), threads, progress, None)
    candidates = _records.build(Table[Candidate], json.loads(text))
    notes = [note for candidate in candidates for note in candidate.diff.notes]
    for remark in [*dict.fromkeys(note.message for note in notes if note.severity == "warning"), *errors[:10]]:
        warn(remark)
    return candidates


def _beside(first: Checkpoint, source: Source) -> _native.Checkpoint:
    """`source`, opened to be compared with `first`."""
    second = _opened(source)
    if any(second._options[name] not in (DEFAULTS[name], first._options[name]) for name in _SCOPE):
        raise ValueError("both sides are read in the view of the first; open that one as the second is opened")
    return second._native


def check(
    source: Source,
    *,
    quick: bool = False,
    strict: bool = False,
    config: Path | None = None,
    base: Path | None = None,
    threads: int | None = None,
    progress: Progress = None,
    executor: Executor = None,
) -> Report:
    """Says all that is wrong with a checkpoint, or with each step in a folder. Damage raises nothing.

    Args:
        quick: Read only headers and pickles.
        strict: Take a checkpoint with a warning as not sound.
        config: A config, or a folder with one and a tokenizer, to hold the weights against.
        base: For an adapter, the model that it is to be loaded with.
        executor: `"ray"` reads on a Ray cluster that shares these files.
    """
    path, opening = source._pinned() if isinstance(source, Checkpoint) else (expanded(source), DEFAULTS)
    paths = {name: None if it is None else expanded(it) for name, it in [("config", config), ("base", base)]}
    call = partial(_check, path, opening | paths | {"quick": quick, "strict": strict})
    report, findings = json.loads(_job.run(call, threads, progress, executor)[0])
    each = zip(report["checkpoints"], findings, strict=True)
    report["findings"] = [finding | {"checkpoint": checked["path"]} for checked, own in each for finding in own]
    return _records.build(Report, report | {"sound": all(checked["sound"] for checked in report["checkpoints"])})


def _check(path: Path, options: dict[str, Any], job: _job.Job) -> Any:
    return _native.check(path, options, job)


def stats(
    source: Source,
    *patterns: str,
    view: View | None = None,
    root: str | None = None,
    tag: str | None = None,
    dequantize: bool = False,
    regex: bool = False,
    by: Literal["layer", "kind"] | None = None,
    bins: int | None = None,
    threads: int | None = None,
    progress: Progress = None,
    executor: Executor = None,
) -> Table[Stats]:
    """As `Checkpoint.stats`."""
    checkpoint = _opened(source, view=view, root=root, tag=tag, dequantize=dequantize)
    return checkpoint.stats(
        *patterns, regex=regex, by=by, bins=bins, threads=threads, progress=progress, executor=executor
    )


def reshard(
    source: Source,
    destination: Path,
    world_size: int,
    *,
    tag: str | None = None,
    dry_run: bool = False,
    force: bool = False,
    sync: bool = False,
    threads: int | None = None,
    progress: Progress = None,
) -> Conversion:
    """Writes a ZeRO save, with its optimizer's state, that DeepSpeed resumes on `world_size` ranks."""
    options = dict(locals())
    if not 1 <= world_size <= 1 << 20:
        raise ValueError(f"world_size is from 1 to {1 << 20}")
    outcome = _opened(source, tag=tag)._run("reshard", (expanded(destination), options), threads, progress, None)
    return _result(Conversion, outcome)


_SCOPE = "view", "root", "dequantize", "int8_as"


def _opened(source: Source, **options: Any) -> Checkpoint:
    given = {name: value for name, value in options.items() if value}
    if not isinstance(source, Checkpoint):
        return Checkpoint(source, given)
    path, own = source._pinned()
    return Checkpoint(path, own | given) if given else source


def _result(kind: type[Result], outcome: Any) -> Result:
    text, errors = outcome
    result = _records.build(kind, json.loads(text))
    for remark in [note.message for note in result.notes if note.severity == "warning"] + errors[:10]:
        warn(remark)
    return result


def _listed(items: Any) -> list[Any]:
    return [items] if isinstance(items, str | os.PathLike) else list(items or ())


def _included(include: Patterns | None) -> list[str]:
    patterns = _listed(include)
    if include is not None and not patterns:
        raise ValueError("include is empty, so no tensor would be taken")
    return patterns


def _rules(rename: Renames) -> list[str]:
    return [f"{old}=>{new}" for old, new in rename.items()] if isinstance(rename, Mapping) else _listed(rename)


def _orders(transpose: Transposes) -> list[str]:
    if not isinstance(transpose, Mapping):
        return _listed(transpose)
    return [name if axes is None else f"{name}=>{','.join(map(str, axes))}" for name, axes in transpose.items()]


def _plain(value: Any) -> Any:
    """`value` in the few types that `_native` takes."""
    if isinstance(value, Tensor):
        return value._native
    if _arrays.is_array(value):
        return _arrays.to_native(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value
