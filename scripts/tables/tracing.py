"""Builds a model of transformers once, and sees how its tensors follow from its config.

Each number in the config is replaced by one that remembers how it was worked out, so a tensor's axes come out as
formulas. Where the code branches on a setting, that is a guard: what was seen holds for the configs that branch alike.
"""

import contextlib
import itertools
import linecache
import operator
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from unittest import mock

import torch
from transformers import PreTrainedConfig, PreTrainedModel

UNKNOWN = "?"
# A larger number in a formula is likely to have come from a setting, by a way that cannot be followed.
MAX_CONSTANT = 8
# Settings that are read on the way to every tensor, and that decide nothing about one.
IDLE = re.compile(
    r"^_|_token_(id|index)$|dropout|^rope_|^sliding_window|softcap|dtype$|^use_cache$|^output_|^is_causal$|^id2label$"
    r"|^label2id$|^architectures$|^name_or_path$|^problem_type$|^transformers_version$|^return_dict$|^loss_type$"
    r"|^scale_(embedding|attn)|^auto_map$"
)
# A line that looks an activation up by its name.
ACTIVATION = re.compile(r"ACT2FN\[|get_activation\(|isinstance\(config\.\w+, str\)")
ATTENTIONS = ["full_attention", "sliding_attention"]


@dataclass
class Guard:
    """Either `formula` was true, or the setting `key` was one of `among`."""

    module: Any
    time: int
    formula: str | None = None
    key: str | None = None
    among: list[Any] | None = None
    # The place in the code of a formula's branch, and which way it went.
    branch: tuple[Any, bool] | None = None


@dataclass
class Trace:
    clock: Iterator[int] = field(default_factory=itertools.count)
    settings: dict[str, Any] = field(default_factory=dict)
    guards: list[Guard] = field(default_factory=list)
    # What the code raises an error without, with the module that does.
    requirements: list[tuple[Any, str]] = field(default_factory=list)
    # Each `range` over a setting: the module, the time and the number.
    ranges: list[tuple[Any, int, "Count"]] = field(default_factory=list)
    # By the id of a module and a name in it, when the tensor was made and its axes.
    tensors: dict[tuple[int, str], tuple[int, list[str]]] = field(default_factory=dict)
    # By the id of a linear layer, the setting that gives it a bias.
    biases: dict[int, str] = field(default_factory=dict)
    last_sizes: tuple[Any, ...] = ()

    def guard(self, **facts: Any) -> None:
        self.guards.append(Guard(module_being_built(), next(self.clock), **facts))


trace = Trace()


def module_being_built() -> Any:
    frame: FrameType | None = sys._getframe(2)
    while frame:
        if frame.f_code.co_name == "__init__" and isinstance(own := frame.f_locals.get("self"), torch.nn.Module):
            return own
        frame = frame.f_back
    return None


def source_line(frame: FrameType, offset: int = 0) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno + offset).strip()


def formula_of(number: Any) -> str:
    """Settings are in braces, by their paths from the top of the config."""
    if isinstance(number, Traced):
        return number.formula
    return repr(number) if type(number) in (int, float) and abs(number) <= MAX_CONSTANT else UNKNOWN


class Traced:
    formula: str
    plain: Any

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def branched(self, test: str, outcome: bool) -> bool:
        caller = sys._getframe(2)
        condition = re.sub(r" and not hasattr\(.*\)", "", source_line(caller))
        is_alone = re.fullmatch(r"if (?!.* (and|or) ).*:", condition)
        held = test if outcome else f"not ({test})"
        if is_alone and source_line(caller, 1).startswith("raise "):
            trace.requirements.append((module_being_built(), held))
        elif "_token_id}" not in test:
            trace.guard(formula=held, branch=((caller.f_code, caller.f_lasti), outcome))
        return outcome

    def __bool__(self) -> bool:
        return self.branched(f"{self.formula} != 0", bool(self.plain))

    def __hash__(self) -> int:
        return hash(self.plain)


class Count(Traced, int):
    pass


class Real(Traced, float):
    pass


class Flag(Traced, int):
    def __bool__(self) -> bool:
        module = module_being_built()
        if type(module) is torch.nn.Linear:
            trace.biases[id(module)] = self.formula
            return True
        if not source_line(sys._getframe(1), 1).startswith("logger."):
            trace.guard(key=self.formula, among=[True] if self.plain else [False, None])
        return bool(self.plain)


def traced(plain: Any, formula: str) -> Any:
    number = {int: Count, float: Real, bool: Flag}[type(plain)](plain)
    number.plain, number.formula = plain, formula
    return number


def comparison(sign: str, compare: Callable[[Any, Any], bool]) -> Any:
    def method(self: Traced, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        outcome = compare(self.plain, getattr(other, "plain", other))
        return self.branched(f"{self.formula} {sign} {formula_of(other)}", outcome)

    return method


def arithmetic(sign: str, compute: Callable[[Any, Any], int], is_reflected: bool) -> Any:
    def method(self: Count, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        pair = (other, self) if is_reflected else (self, other)
        left, right = (f"({text})" if " " in text else text for text in map(formula_of, pair))
        return traced(compute(*(getattr(side, "plain", side) for side in pair)), f"{left} {sign} {right}")

    return method


for name, sign in dict(eq="==", ne="!=", lt="<", le="<=", gt=">", ge=">=").items():
    setattr(Traced, f"__{name}__", comparison(sign, getattr(operator, name)))
for name, sign in dict(add="+", sub="-", mul="*", floordiv="//", mod="%").items():
    setattr(Count, f"__{name}__", arithmetic(sign, getattr(operator, name), False))
    setattr(Count, f"__r{name}__", arithmetic(sign, getattr(operator, name), True))


def mark(config: Any, with_flags: bool, path: str = "") -> None:
    settings = vars(config)
    for key, value in list(settings.items()):
        trace.settings[f"{{{path}{key}}}"] = value
        if isinstance(value, PreTrainedConfig):
            mark(value, with_flags, f"{path}{key}.")
        elif type(value) in (int, float) or (with_flags and type(value) is bool and not IDLE.search(key)):
            settings[key] = traced(value, f"{{{path}{key}}}")
    settings["_traced_path"] = path


def read_setting(original: Any) -> Any:
    """What cannot be traced is a guard as soon as it is read."""

    def read(config: Any, name: str) -> Any:
        settings = object.__getattribute__(config, "__dict__")
        if name.startswith("_") or "_traced_path" not in settings:
            return original(config, name)
        own = type(config).attribute_map.get(name, name)
        key = f"{{{settings['_traced_path']}{own}}}"
        if own == "num_labels":
            return traced(len(settings["id2label"]), key)
        value = settings.get(own)
        is_setting = own in settings or not hasattr(type(config), own)
        line = source_line(sys._getframe(1))
        if isinstance(value, Flag) and re.search(r" is (not )?(True|False)", line):
            trace.guard(key=value.formula, among=[value.plain])
            return value.plain
        is_as_stated = not isinstance(value, Traced | PreTrainedConfig) and value == trace.settings.get(key)
        if is_setting and is_as_stated and not IDLE.search(own) and not ACTIVATION.search(line):
            trace.guard(key=key, among=alike(own, value))
        return original(config, name)

    return read


def alike(name: str, value: Any) -> list[Any]:
    """The values that make the same tensors as `value`. Of a list of layers' kinds, its items."""
    if name.endswith("layer_types") and value:
        return sorted({*value, *(ATTENTIONS if set(value) & set(ATTENTIONS) else [])})
    return [False, None] if value is False else [value]


def sized(original: Any) -> Any:
    def make(*args: Any, **keywords: Any) -> Any:
        trace.last_sizes = tuple(args[0]) if args and isinstance(args[0], tuple | list) else args
        # torch's own default device does not reach a function that has been replaced.
        return original(*args, **keywords | {"device": "meta"})

    return make


def registered(module: Any, name: str, tensor: Any) -> None:
    if tensor is None:
        return
    sizes, trace.last_sizes = trace.last_sizes, ()
    is_its = [getattr(size, "plain", size) for size in sizes] == list(tensor.shape)
    axes = [size.formula if isinstance(size, Count) else UNKNOWN for size in sizes]
    trace.tensors[id(module), name] = next(trace.clock), axes if is_its else [UNKNOWN] * tensor.ndim


def counted_range(*bounds: Any) -> range:
    counts = [bound for bound in bounds if isinstance(bound, Count)]
    if counts and len(bounds) == 1:
        trace.ranges.append((module_being_built(), next(trace.clock), counts[0]))
    elif counts:
        trace.guard(formula=" and ".join(f"{count.formula} == {count.plain}" for count in counts))
    return range(*bounds)


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    with contextlib.ExitStack() as patches:

        def patch(owner: Any, name: str, new: Any) -> None:
            patches.enter_context(mock.patch.object(owner, name, new))

        patch(PreTrainedConfig, "__getattribute__", read_setting(PreTrainedConfig.__getattribute__))
        # These read every setting, and make no tensor.
        patch(PreTrainedModel, "__init__", bare_init)
        patch(PreTrainedModel, "post_init", lambda model: None)
        for layer in (torch.nn.Linear, torch.nn.Embedding, torch.nn.LayerNorm, torch.nn.modules.conv._ConvNd):
            patch(layer, "reset_parameters", lambda layer: None)
        for name in ("empty", "zeros", "ones", "randn", "rand", "full"):
            patch(torch, name, sized(getattr(torch, name)))
        patches.enter_context(torch.nn.modules.module.register_module_parameter_registration_hook(registered))
        patches.enter_context(torch.nn.modules.module.register_module_buffer_registration_hook(registered))
        yield


def bare_init(model: Any, config: Any, *args: Any, **keywords: Any) -> None:
    torch.nn.Module.__init__(model)
    model.config = config
    config._attn_implementation_internal = "eager"
    vars(sys.modules[type(model).__module__])["range"] = counted_range


def build(model_class: Any, config: Any, with_flags: bool) -> tuple[Any, Trace]:
    """Within `tracing`. Some classes take nothing but a real `bool`, and are built without `with_flags`."""
    global trace
    trace = Trace()
    mark(config, with_flags)
    with contextlib.suppress(Exception):
        config.validate_architecture()
    trace.guards.clear()
    with torch.device("meta"):
        model = model_class(config)
    finished, trace = trace, Trace()
    return model, finished
