"""Writes the order of `parameters()` in transformers' classes, by which an optimizer numbers its state.

.venv/bin/python scripts/tables/parameter_orders.py
"""

import graphlib
import itertools
import json
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import transformers
from transformers_facts import TASKS, Facts, built, write


def parameter_order(model: Any) -> list[str]:
    """The paths of its parameters in their order, less `.weight` and `.bias`, and with `*` for each number.

    Layers may differ, so the members of a module are sorted by all the pairs that are seen in any layer.
    """
    members: dict[str, dict[str, None]] = {}
    for name, _ in model.named_parameters(remove_duplicate=False):
        steps = name.removesuffix(".weight").removesuffix(".bias").split(".")
        for depth, step in enumerate(steps):
            members.setdefault(".".join(steps[:depth]), {})[step] = None
    sorters: dict[str, graphlib.TopologicalSorter[str]] = {}
    for parent, own in members.items():
        sorter = sorters.setdefault(".".join(map(starred, parent.split("."))), graphlib.TopologicalSorter())
        kinds = list(dict.fromkeys(map(starred, own)))
        sorter.add(kinds[0])
        for before, after in itertools.pairwise(kinds):
            sorter.add(after, before)

    def paths(parent: str) -> Iterator[str]:
        if parent not in sorters:
            yield parent
            return
        for member in sorters[parent].static_order():
            yield from paths(f"{parent}.{member}".lstrip("."))

    return list(paths(""))


def starred(step: str) -> str:
    return "*" if step.isdigit() else step


def orders() -> Facts:
    """For the classes that are trained most. Those with the same order point to the first of them."""
    table: Facts = {}
    first: dict[str, str] = {}
    listed = (names for task in ("CAUSAL_LM", "SEQ_2_SEQ_LM", "SEQ_CLS") for names in TASKS[task].values())
    for name in sorted({names if isinstance(names, str) else names[0] for names in listed}):
        model_class = getattr(transformers, name, None)
        if model_class is None or (model := built(model_class)) is None:
            continue
        try:
            order = parameter_order(model)
        except graphlib.CycleError:
            print(f"left out {name}: its layers disagree on the order", file=sys.stderr)
            continue
        owner = first.setdefault(json.dumps(order), name)
        table[name] = order if owner == name else owner
    return table


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    write("orders", orders())
