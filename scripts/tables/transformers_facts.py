"""Writes what ckpt knows of transformers' classes, from the installed transformers.

    .venv/bin/python scripts/tables/transformers_facts.py

It builds every model class once, with no weights, which takes a few minutes, and names those that it
cannot build. Some need scipy, timm and torchvision.
"""

import functools
import json
import math
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel, conversion_mapping
from transformers import core_model_loading as loading
from transformers.models.auto import modeling_auto as auto
from transformers.pytorch_utils import Conv1D

TABLES = Path(__file__).resolve().parents[2] / "crates/ckpt/src/arch/transformers/tables"
# PEFT's names for the tasks.
TASKS = {
    "FEATURE_EXTRACTION": auto.MODEL_MAPPING_NAMES,
    "CAUSAL_LM": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_2_SEQ_LM": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_CLS": auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "TOKEN_CLS": auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "QUESTION_ANS": auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
}
# These have no default config. Any two models show where their parts are.
PAIRS = {
    "encoder-decoder": ("bert", "gpt2"),
    "vision-encoder-decoder": ("vit", "gpt2"),
    "speech-encoder-decoder": ("wav2vec2", "gpt2"),
}
# No other size of a default model is this, so it shows which weight has a row for each label.
LABELS = 37
DEPTHS = ("num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers", "depth")
# Settings that some default configs leave empty, though their models need them. No name depends on these.
FILLINGS = {
    "head_dim": 64,
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 1,
    "prediction_length": 4,
    "vocab_size": 64,
    "vocabulary_map": {},
}

Facts = dict[str, Any]


def stated(facts: Facts) -> Facts:
    return {key: value for key, value in facts.items() if value}


def operation(step: Any) -> Any:
    match step:
        case loading.MergeModulelist(dim=0):
            return "stack"
        case loading.Concatenate(num_shards_attribute=None):
            return {"concatenate": step.dim}
        case loading.Chunk(num_shards_attribute=None):
            return {"chunk": step.dim}
        case loading.Interleave(inverse=False):
            return {"deinterleave": step.dim}
        case loading.Transpose(check_dims=True):
            return "either-way"
        case loading.Transpose():
            return {"transpose": [step.dim0, step.dim1]}
    return {"unknown": type(step).__name__}


def patterns(transform: Any) -> Facts:
    return {"from": transform.source_patterns, "to": transform.target_patterns}


def conversion(transform: Any) -> Facts:
    facts = {"load": patterns(transform), "save": patterns(transform.reverse_transform())}
    kind = type(transform)
    if isinstance(transform, loading.WeightConverter):
        return facts | {"kind": "tensors", "steps": [operation(step) for step in transform.operations]}
    kinds = {loading.WeightRenaming: "rename", loading.PrefixChange: "prefix", loading.GroupWeightRename: "group"}
    return facts | {"kind": kinds.get(kind, "unknown")}


def conversions() -> Facts:
    """Keys with the same rules point to the first of them."""
    table: Facts = {}
    first: dict[str, str] = {}
    for key, transforms in conversion_mapping._build_checkpoint_conversion_mapping().items():
        rules = [conversion(transform) for transform in transforms]
        owner = first.setdefault(json.dumps(rules), key)
        table[key] = rules if owner == key else owner
    return table


def sections(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if isinstance(section := getattr(config, key, None), transformers.PreTrainedConfig):
            yield from sections(section)


def default_config(model_class: Any) -> Any:
    config_class = model_class.config_class
    if pair := PAIRS.get(config_class.model_type):
        return config_class.from_encoder_decoder_configs(*map(transformers.AutoConfig.for_model, pair))
    return config_class()


def shrink(config: Any) -> None:
    """Few layers are built much faster."""
    config.num_labels = LABELS
    for section in sections(config):
        for key in DEPTHS:
            if isinstance(vars(section).get(key), int):
                setattr(section, key, min(4, getattr(section, key)))


def fill(config: Any) -> None:
    config.num_labels = LABELS
    for section in sections(config):
        settings = vars(section)
        settings |= {key: value for key, value in FILLINGS.items() if settings.get(key, 0) is None}
        if settings.get("layer_types", 0) is None:
            section.layer_types = ["full_attention"] * section.num_hidden_layers
        if "hidden_size" in settings and isinstance(settings.get("num_attention_heads"), int):
            section.num_attention_heads = math.gcd(section.hidden_size, section.num_attention_heads)


def built(model_class: Any) -> Any:
    for prepare in (shrink, fill, lambda config: None):
        try:
            config = default_config(model_class)
            prepare(config)
            with torch.device("meta"):
                return model_class(config)
        except Exception as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())
    print(f"left out {model_class.__name__}: {reason[:80]}", file=sys.stderr)
    return None


def parts(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The models directly inside a model."""
    for name, child in module.named_children():
        if isinstance(child, PreTrainedModel):
            yield path + name, child
        else:
            yield from parts(child, f"{path}{name}.")


def own_modules(model: Any) -> Iterator[tuple[str, Any]]:
    inside = tuple(f"{path}." for path, _ in parts(model))
    return ((name, module) for name, module in model.named_modules() if not f"{name}.".startswith(inside))


def part(model: Any, path: str, child: Any) -> Facts:
    config, wanted = model.config, child.config
    keys = [key for key in config.sub_configs if type(getattr(config, key, None)) is type(wanted)]
    keys.sort(key=lambda key: getattr(config, key) is not wanted)
    return stated({"path": path, "class": type(child).__name__, "section": keys[0] if keys else None})


def module_name(model: Any, getter: str) -> str | None:
    try:
        wanted = getattr(model, getter)()
    except (AttributeError, NotImplementedError):
        return None
    is_one = isinstance(wanted, torch.nn.Embedding | torch.nn.Linear)
    return next((name for name, module in model.named_modules() if module is wanted and is_one), None)


def tying(model: Any) -> str | None:
    config_class = type(model.config)
    if config_class.model_type in PAIRS or not getattr(model.config, "tie_word_embeddings", False):
        return None
    return "always" if config_class(tie_word_embeddings=False).tie_word_embeddings else "by-default"


def facts_of(model: Any) -> Facts:
    weights = model.state_dict()
    ties = model._tied_weights_keys if isinstance(model._tied_weights_keys, dict) else {}
    labelled = [name for name, weight in weights.items() if weight.ndim == 2 and len(weight) == LABELS]
    # Each is a pattern, and most are plain names.
    ties = {copy: original.removesuffix("$") for copy, original in ties.items()}
    ties = {copy: original for copy, original in ties.items() if copy in weights and original in weights}
    modules = list(own_modules(model))
    return stated(
        {
            "model_type": model.config.model_type,
            "trunk": model.base_model_prefix,
            "modules": list(dict.fromkeys(name.split(".")[0] for name in weights)),
            "parts": [part(model, path, child) for path, child in parts(model)],
            "ties": ties,
            "tying": tying(model) if ties else None,
            "embedding": module_name(model, "get_input_embeddings"),
            "head": module_name(model, "get_output_embeddings"),
            "labels": labelled[0] if len(labelled) == 1 else None,
            "conv1d": sorted({name.rpartition(".")[2] for name, module in modules if isinstance(module, Conv1D)}),
            "transposes_experts": any(getattr(module, "is_transposed", False) is True for _, module in modules),
        }
    )


@functools.cache
def public_classes() -> list[str]:
    mappings = [mapping for name, mapping in vars(auto).items() if name.endswith("_MAPPING_NAMES") and "MODEL" in name]
    listed = (names for mapping in mappings for names in mapping.values())
    return sorted({name for names in listed for name in ([names] if isinstance(names, str) else names)})


def models() -> Iterator[Any]:
    """One of each public class that can be built, and of each class inside those."""
    seen: set[str] = set()
    # A public class may build only as a part of another.
    as_parts: dict[str, Any] = {}
    for name in public_classes():
        model_class = getattr(transformers, name, None)
        if model_class is None or (model := built(model_class)) is None:
            continue
        for module in model.modules():
            if isinstance(module, PreTrainedModel) and type(module).__name__ not in seen:
                if module is model or type(module).__name__ not in public_classes():
                    seen.add(type(module).__name__)
                    yield module
                else:
                    as_parts.setdefault(type(module).__name__, module)
    yield from (module for name, module in as_parts.items() if name not in seen)


def tasks() -> Facts:
    table: Facts = {}
    for task, mapping in TASKS.items():
        for model_type, names in mapping.items():
            table.setdefault(model_type, {})[task] = names if isinstance(names, str) else names[0]
    return table


def write(name: str, table: Facts, script: str = "transformers_facts") -> None:
    lines = (json.dumps([key, table[key]], separators=(",", ":"), allow_nan=False) for key in sorted(table))
    credit = f"# From transformers {transformers.__version__} (Apache-2.0), by scripts/tables/{script}.py"
    (TABLES / f"{name}.jsonl").write_text("\n".join([credit, *lines, ""]))


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    write("conversions", conversions())
    write("tasks", tasks())
    write("classes", {type(model).__name__: facts_of(model) for model in models()})


if __name__ == "__main__":
    main()
