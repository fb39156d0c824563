"""Exporting a checkpoint, and the options that all exports share."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from . import _job, _records
from ._arguments import (
    OPENING,
    Path,
    Patterns,
    Renames,
    View,
    byte_size,
    expanded,
    included,
    listed,
    numbers,
    optional_dtype,
    optional_path,
    paths,
    rename_rules,
)
from ._checkpoint import Source, opened
from ._errors import warn_of
from ._job import Executor, Progress
from .results import Conversion


def convert(
    source: Source,
    destination: Path,
    *,
    as_: Literal["hf", "adapter", "llama.cpp", "megatron", "torchtitan"] | None = None,
    config: Path | None = None,
    tokenizer: Path | None = None,
    quantize: str | None = None,
    imatrix: Path | None = None,
    tensor_type: Mapping[str, Any] | None = None,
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
    checkpoint = opened(source, view=view, root=root, tag=tag, dequantize=dequantize, salvage=salvage)
    call = checkpoint._call("convert", expanded(destination), exporting(options))
    return written(_job.run(call, threads, progress, executor))


# Its options that are for the library, with their defaults.
EXPORTING: dict[str, Any] = {
    name: default
    for name, default in (convert.__kwdefaults__ or {}).items()
    if name not in (*OPENING, "threads", "progress", "executor")
}


def exporting(options: dict[str, Any]) -> dict[str, Any]:
    """`convert`'s and `open`'s options, in the few types that `_native` takes."""
    given = OPENING | EXPORTING | options
    layers = given["layers"]
    plain = {name: given[name] for name in OPENING | EXPORTING}
    plain |= {name: optional_path(given[name]) for name in ("config", "tokenizer", "imatrix")}
    return plain | {
        "dtype": optional_dtype(given["dtype"]),
        "tensor_type": [(pattern, optional_dtype(dtype)) for pattern, dtype in (given["tensor_type"] or {}).items()],
        "merge_lora": paths(given["merge_lora"]),
        "lora_scale": numbers(given["lora_scale"]),
        "layers": layers if layers is None or isinstance(layers, str) else ",".join(map(str, layers)),
        "include": included(given["include"]),
        "exclude": listed(given["exclude"]),
        "strip_prefix": listed(given["strip_prefix"]),
        "rename": rename_rules(given["rename"]),
        "max_shard_size": byte_size(given["max_shard_size"]),
    }


def written(outcome: Any) -> Conversion:
    conversion = _records.result(Conversion, outcome)
    warn_of(conversion.notes)
    return conversion
