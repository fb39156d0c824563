"""Writes what a config may say, from the installed transformers.

.venv/bin/python scripts/tables/transformers_settings.py
"""

import dataclasses
import types
import typing
from collections import defaultdict
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import activations, modeling_rope_utils
from transformers_facts import Facts, stated, write

KINDS = {
    int: "integer",
    float: "float",
    bool: "flag",
    str: "text",
    list: "list",
    tuple: "list",
    dict: "map",
    type(None): "null",
}


def kinds_of(annotation: Any) -> set[str | None]:
    if isinstance(annotation, types.UnionType) or typing.get_origin(annotation) is typing.Union:
        return set().union(*map(kinds_of, typing.get_args(annotation)))
    return {KINDS.get(typing.get_origin(annotation) or annotation)}


def validated(config_class: Any) -> dict[str, str]:
    """The settings whose types the class checks, where those are kinds of JSON value."""
    found = {field.name: kinds_of(field.type) for field in dataclasses.fields(config_class)}
    checked = {name: kinds for name, kinds in found.items() if name in config_class.__validators__}
    return {name: " ".join(sorted(map(str, kinds))) for name, kinds in checked.items() if None not in kinds}


def sections_of(config_class: Any) -> dict[str, str]:
    """The `model_type` of each config inside it, where a file does not state one."""
    try:
        default = config_class() if config_class.sub_configs else None
    except (ValueError, ImportError, OSError, StrictDataclassError):
        default = None
    inner = {key: getattr(default, key, None) or own for key, own in config_class.sub_configs.items()}
    return {key: getattr(config, "model_type", "") for key, config in inner.items()}


def row_of(config_class: Any) -> Facts:
    """The names of its settings, under the kinds of value that they take, and its sections."""
    names = defaultdict(list)
    for name, kinds in validated(config_class).items():
        names[kinds].append(name)
    by_kinds = {kinds: " ".join(own) for kinds, own in sorted(names.items())}
    return stated({"kinds": by_kinds, "sections": sections_of(config_class)})


def main() -> None:
    transformers.logging.set_verbosity_error()
    dtypes = {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
    settings = {
        "activations": sorted(activations.ACT2CLS),
        "dtypes": sorted(dtypes),
        "rope_types": sorted({"default", *modeling_rope_utils.ROPE_INIT_FUNCTIONS}),
    }
    write("settings", settings, "transformers_settings")
    kinds = {model_type: row_of(config_class) for model_type, config_class in transformers.CONFIG_MAPPING.items()}
    write("setting_kinds", kinds, "transformers_settings")


if __name__ == "__main__":
    main()
