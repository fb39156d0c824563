"""Writes the tensors that each of transformers' classes makes of a config, from the installed transformers.

    .venv/bin/python scripts/tables/transformers_tensors.py [CLASS...]

It takes a few minutes, and names the classes that it cannot trace. With classes, it only prints theirs.
`arch/transformers/trace.rs` explains the rows.
"""

import gc
import json
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import tracing
import transformers
from tracing import UNKNOWN, Count, Guard, Trace
from transformers import PreTrainedModel
from transformers_facts import FILLINGS, Facts, default_config, public_classes, sections, stated, write

SETTING = re.compile(r"\{(.*?)\}")
PLAIN_NAME = re.compile(r"[\w.]+\.(weight|bias)")
# More comparisons of the same settings than this are with the number of each layer.
MAX_COMPARISONS = 3


def under(name: str, path: str) -> bool:
    return not path or name == path or name.startswith(f"{path}.")


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def spelled(values: Any) -> list[Any]:
    """JSON has no infinity. ckpt spells a bare one as text, and transformers 5 writes it as an object."""
    text = json.dumps(values)
    spellings = dict.fromkeys(text.replace("Infinity", it) for it in ('"Infinity"', '{"__float__": "Infinity"}'))
    return [value for spelling in spellings for value in json.loads(spelling)]


def block_of(pattern: str) -> str:
    """The module directly inside a layer."""
    stack, _, rest = pattern.partition(".*.")
    return f"{stack}.*.{rest.split('.')[0]}"


class Row:
    """What one model makes itself. A model inside it has a row of its own."""

    def __init__(self, model: Any, trace: Trace, table: "Table", is_root: bool) -> None:
        self.model, self.trace, self.table, self.is_root = model, trace, table, is_root
        self.section = vars(model.config).get("_traced_path")
        self.lists: dict[str, str] = {}
        self.lengths: dict[str, int] = {}
        self.open: set[str] = set()
        self.paths: dict[int, tuple[str, str]] = {}
        self.counted: set[int] = set()
        # The time, the name, the name with a `*` for the layer, and what the row says of it.
        self.items: list[tuple[int, str, str, Any]] = []
        self.by_module: dict[int, list[Guard]] = defaultdict(list)
        for guard in trace.guards:
            self.by_module[id(guard.module)].append(guard)
        self.walk(model, "", "")
        self.items.sort(key=lambda item: item[0])

    def local(self, formula: str) -> str:
        """With the settings named from the model's own section of the config."""
        keys = SETTING.findall(formula)
        if UNKNOWN in formula or self.section is None or not all(key.startswith(self.section) for key in keys):
            return UNKNOWN
        return SETTING.sub(lambda found: found[1].removeprefix(self.section), formula)

    def walk(self, module: Any, path: str, pattern: str) -> None:
        self.paths[id(module)] = path, pattern
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                self.add_tensor(module, name, joined(path, name), joined(pattern, name))
        for name, child in module._modules.items():
            inner = joined(path, name), joined(pattern, name)
            if isinstance(child, PreTrainedModel) and "*" not in pattern:
                self.add_part(child, inner[0])
            elif isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict | torch.nn.ParameterList):
                self.walk_list(module, child, *inner)
            elif isinstance(child, PreTrainedModel) or id(child) in self.paths:
                self.open.add(inner[1])
            elif child is not None:
                self.walk(child, *inner)

    def walk_list(self, owner: Any, members: Any, path: str, pattern: str) -> None:
        ranges = [(time, count) for module, time, count in self.trace.ranges if module is owner]
        fitting = {count.formula for _, count in ranges if count.plain == len(members)}
        is_plain = isinstance(members, torch.nn.ModuleList) and len({*map(id, members)}) == len(members) > 0
        if not is_plain or "*" in pattern or len(fitting) != 1 or any(isinstance(m, PreTrainedModel) for m in members):
            self.open.add(pattern)
            return
        self.counted |= {time for time, count in ranges if count.formula in fitting}
        self.lists[pattern], self.lengths[pattern] = self.local(fitting.pop()), len(members)
        for number, member in enumerate(members):
            if isinstance(member, torch.nn.ModuleList):
                self.open.add(f"{pattern}.*")
            elif member is not None:
                self.walk(member, f"{path}.{number}", f"{pattern}.*")

    def add_tensor(self, module: Any, leaf: str, name: str, pattern: str) -> None:
        tensor = getattr(module, leaf)
        time, axes = self.trace.tensors.get((id(module), leaf), (sys.maxsize, [UNKNOWN] * tensor.ndim))
        flag = self.trace.biases.get(id(module)) if leaf == "bias" else None
        is_optional = leaf in module._buffers or self.table.may_be_absent(tensor)
        condition = UNKNOWN if is_optional else flag and self.local(flag)
        self.items.append((time, name, pattern, ([self.local(axis) for axis in axes], condition)))

    def add_part(self, part: Any, path: str) -> None:
        section = vars(part.config).get("_traced_path")
        times = [self.trace.tensors.get((id(module), "weight")) for module in part.modules()]
        if section is None or self.section is None or not section.startswith(self.section) or not any(times):
            self.open.add(path)
            return
        facts = {
            "row": self.table.add(part, self.trace, is_root=False),
            "section": section.removeprefix(self.section).rstrip("."),
            "model_type": part.config.model_type if section != self.section else None,
        }
        self.items.append((min(made[0] for made in times if made), path, path, stated(facts)))

    def layers_with(self, pattern: str) -> frozenset[str]:
        """The numbers of the layers that have a tensor under `pattern`."""
        start = pattern.index("*")
        return frozenset(name[start:].split(".")[0] for _, name, own, _ in self.items if under(own, pattern))

    def is_in_every_layer(self, pattern: str) -> bool:
        return "*" not in pattern or len(self.layers_with(pattern)) == self.lengths[pattern.partition(".*")[0]]

    def tensors(self) -> Facts:
        by_pattern = defaultdict(list)
        for _, _, pattern, facts in self.items:
            by_pattern[pattern].append(facts)
        groups: dict[Any, int] = {}
        return {pattern: self.merged(pattern, each, groups) for pattern, each in by_pattern.items()}

    def merged(self, pattern: str, each: list[Any], groups: dict[Any, int]) -> Any:
        if isinstance(each[0], dict):
            return each[0]
        shapes, conditions = zip(*each, strict=True)
        if len(set(map(len, shapes))) > 1:
            self.open.add(pattern)
        axes = [sizes[0] if len(set(sizes)) == 1 else UNKNOWN for sizes in zip(*shapes, strict=False)]
        shape = ",".join(axes).replace(" ", "").replace("//1,", ",")
        is_in_all = "*" not in pattern or len(each) == self.lengths[pattern.partition(".*")[0]]
        if not any(conditions) and not is_in_all:
            group = block_of(pattern), self.layers_with(pattern)
            return f"{shape} with {groups.setdefault(group, len(groups))}"
        condition = conditions[0] if is_in_all and len(set(conditions)) == 1 else UNKNOWN
        return f"{shape} if {condition}" if condition else shape

    def filled(self, tensors: Facts) -> list[str]:
        """The modules that every layer has, though with other tensors in some than in others."""
        blocks = {block_of(pattern) for pattern, facts in tensors.items() if " with " in facts}
        return sorted(filter(self.is_in_every_layer, blocks))

    def own_guards(self) -> Iterator[Guard]:
        """A branch that some layers take and others do not is no guard, since both ways were seen."""
        guards = [guard for module in self.paths for guard in self.by_module.get(module, ())]
        ways = {(self.paths[id(guard.module)][1], guard.branch) for guard in guards if guard.branch}
        for guard in guards:
            scope, branch = self.paths[id(guard.module)][1], guard.branch
            if not (branch and "*" in scope and (scope, (branch[0], not branch[1])) in ways):
                yield guard
        for module, time, count in self.trace.ranges:
            if id(module) in self.paths and time not in self.counted:
                yield Guard(module, time, formula=f"{count.formula} == {count.plain}")

    def tests(self, guard: Guard, comparisons: dict[Any, set[str]]) -> Iterator[Facts]:
        if guard.key:
            yield {"key": self.local(guard.key), "among": spelled(guard.among)}
            return
        assert guard.formula
        keys = frozenset(SETTING.findall(guard.formula))
        if UNKNOWN in guard.formula or len(comparisons[self.paths[id(guard.module)][1], keys]) > MAX_COMPARISONS:
            for key in sorted(f"{{{key}}}" for key in keys):
                yield {"key": self.local(key), "among": spelled([self.trace.settings.get(key)])}
        else:
            yield {"holds": self.local(guard.formula)}

    def guards(self, order: list[str]) -> list[Facts]:
        guards, comparisons = list(self.own_guards()), defaultdict(set)
        for guard in guards:
            if guard.formula:
                scope = self.paths[id(guard.module)][1]
                comparisons[scope, frozenset(SETTING.findall(guard.formula))].add(guard.formula)
        positions, inside = {pattern: at for at, pattern in enumerate(order)}, defaultdict(list)
        for time, name, pattern, _ in self.items:
            steps = name.split(".")
            for depth in range(len(steps)):
                inside[".".join(steps[:depth])].append((time, positions[pattern]))
        firsts: dict[str, int] = {}
        for guard in guards:
            path, pattern = self.paths[id(guard.module)]
            # Such as a dropout layer, or a rotary embedding.
            if path not in inside:
                continue
            first = min((at for time, at in inside[path] if time > guard.time), default=len(order))
            for test in self.tests(guard, comparisons):
                key = json.dumps(stated({"within": pattern}) | test, default=str)
                firsts[key] = min(first, firsts.get(key, first))
        return [json.loads(key) | {"first": first} for key, first in firsts.items()]

    def requirements(self) -> list[str]:
        """Only those of the attention heads and the padding token, which hold whichever way the code branches."""
        found = []
        for module, formula in self.trace.requirements:
            is_own = self.is_root if module is None else id(module) in self.paths
            if is_own and re.search(r"_heads?\}", formula) and not type(module).__module__.startswith("torch."):
                found.append(formula)
        for module in self.model.modules():
            if id(module) in self.paths and isinstance(module, torch.nn.Embedding):
                if isinstance(module.padding_idx, Count) and isinstance(module.num_embeddings, Count):
                    found.append(f"{module.padding_idx.formula} < {module.num_embeddings.formula}")
        return sorted(set(map(self.local, found)) - {UNKNOWN})

    def facts(self) -> Facts:
        tensors = self.tensors()
        return stated(
            {
                "tensors": tensors,
                "lists": self.lists,
                "filled": self.filled(tensors),
                "open": sorted(self.open),
                "guards": self.guards(list(tensors)),
                "requires": self.requirements(),
                "ignores": sorted(self.model._keys_to_ignore_on_load_unexpected or []),
            }
        )


class Table:
    """A model that is built otherwise inside another has a row with a number. Equal rows point to the first."""

    def __init__(self) -> None:
        self.rows: Facts = {}
        self.names: dict[str, str] = {}
        self.optional: set[int] = set()

    def may_be_absent(self, tensor: Any) -> bool:
        return id(tensor) in self.optional

    def add_class(self, model: Any, trace: Trace) -> None:
        seen, self.optional = set(), set()
        for _, tensor in model.named_parameters(remove_duplicate=False):
            if id(tensor) in seen:
                self.optional.add(id(tensor))
            seen.add(id(tensor))
        for part in model.modules():
            if isinstance(part, PreTrainedModel):
                ties = part._tied_weights_keys if isinstance(part._tied_weights_keys, dict) else {}
                # A tie of two plain names is in the table of classes.
                patterns = [name for tie in ties.items() for name in tie if not PLAIN_NAME.fullmatch(name)]
                if patterns := patterns + list(part._keys_to_ignore_on_load_missing or []):
                    either = re.compile("|".join(patterns))
                    self.optional |= {id(tensor) for name, tensor in part.named_parameters() if either.search(name)}
        self.add(model, trace, is_root=True)

    def add(self, model: Any, trace: Trace, is_root: bool) -> str:
        facts, name = Row(model, trace, self, is_root).facts(), type(model).__name__
        text = json.dumps(facts)
        if not is_root:
            name = self.names.get(text) or f"{name}#{sum(key.startswith(f'{name}#') for key in self.rows) + 1}"
        first = self.names.setdefault(text, name)
        self.rows[name] = facts if first == name else first
        return name


def prepared(model_class: Any, is_filled: bool) -> Any:
    config = default_config(model_class)
    for section in sections(config):
        settings = vars(section)
        if is_filled:
            settings |= {key: value for key, value in FILLINGS.items() if settings.get(key, 0) is None}
        # With a value, these show in the formulas of the classes that read them.
        if settings.get("pad_token_id", 0) is None:
            settings["pad_token_id"] = 0
        width, heads = (settings.get(key) for key in ("hidden_size", "num_attention_heads"))
        head_dim = section.attribute_map.get("head_dim", "head_dim")
        is_computed = isinstance(getattr(type(section), head_dim, None), property)
        if type(width) is int and type(heads) is int and heads and not is_computed and not settings.get(head_dim):
            settings[head_dim] = width // heads
    return config


def add_class(table: Table, model_class: Any) -> None:
    for is_filled, with_flags in ((False, True), (True, True), (True, False)):
        try:
            return table.add_class(*tracing.build(model_class, prepared(model_class, is_filled), with_flags))
        except Exception as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())
    print(f"left out {model_class.__name__}: {reason[:120]}", file=sys.stderr)


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    found = [getattr(transformers, name, None) for name in sys.argv[1:] or public_classes()]
    classes: list[Any] = [each for each in found if isinstance(each, type) and issubclass(each, PreTrainedModel)]
    table = Table()
    # A large model leaves much for the collector to go through, among all that was imported.
    gc.freeze()
    with tracing.tracing():
        for model_class in classes:
            add_class(table, model_class)
    if sys.argv[1:]:
        print(*map(json.dumps, table.rows.items()), sep="\n")
    else:
        write("tensors", table.rows, "transformers_tensors")


if __name__ == "__main__":
    main()
