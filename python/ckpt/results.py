"""What the calls return. The fields are those of the command's `--json`; `None` means not known."""

from dataclasses import dataclass, field
from typing import Any

from . import _html
from ._records import Record, Table
from ._text import aligned, cell, counted, printable, size

__all__ = [
    "Adapter",
    "Alarm",
    "Architecture",
    "Candidate",
    "Change",
    "Checked",
    "Conversion",
    "Diff",
    "Diffusion",
    "Distribution",
    "Edited",
    "EditedFile",
    "Finding",
    "Fitting",
    "Flag",
    "GroupChange",
    "Histogram",
    "History",
    "LayerHistory",
    "Listed",
    "Memory",
    "Note",
    "Optimizer",
    "Outline",
    "OutlineValue",
    "Loads",
    "Pickles",
    "Pruned",
    "Pruning",
    "Quantization",
    "Recovery",
    "Report",
    "Resumes",
    "Run",
    "RunSave",
    "Save",
    "Scanned",
    "ScannedModel",
    "Stats",
    "Summary",
    "Table",
    "TensorChange",
    "TensorType",
    "Token",
    "Tokenizer",
    "Totals",
    "Training",
    "ValueChange",
    "Written",
]


def _lines(*parts: object) -> str:
    return "\n".join(str(part) for part in parts if part)


@dataclass(frozen=True, repr=False, kw_only=True)
class Note(Record):
    """What was chosen, inferred or left out. The severity is `note` or `warning`."""

    severity: str
    message: str

    def __str__(self) -> str:
        return f"{self.severity}: {printable(self.message)}"


@dataclass(frozen=True, repr=False, kw_only=True)
class Listed(Record):
    """One tensor of a listing. `values` are its first, if any were asked for."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    file: str | None
    values: list[Any] | None


@dataclass(frozen=True, repr=False, kw_only=True)
class TensorType(Record):
    """A tensor's dtype, shape and size."""

    dtype: str | None
    shape: tuple[int, ...] | None
    bytes: int | None

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape or ())}"


@dataclass(frozen=True, repr=False, kw_only=True)
class Totals(Record):
    """The tensors of one dtype or role."""

    name: str
    tensor_count: int
    parameters: int
    bytes: int


@dataclass(frozen=True, repr=False, kw_only=True)
class Architecture(Record):
    """The model's shape, from its config, or `inferred` from its tensors."""

    family: str | None
    name: str | None
    layers: int | None
    width: int | None
    heads: int | None
    kv_heads: int | None
    feed_forward: int | None
    experts: int | None
    experts_used: int | None
    context: int | None
    vocabulary: int | None
    stacks: list[dict[str, Any]]
    inferred: bool


@dataclass(frozen=True, repr=False, kw_only=True)
class Training(Record):
    """How far training had come."""

    step: int | None
    optimizer_step: int | None
    skipped_steps: int | None
    epoch: float | None
    samples: int | None
    learning_rate: float | None
    betas: list[float] | None
    eps: float | None
    weight_decay: float | None
    loss_scale: float | None
    saved_by: str | None


@dataclass(frozen=True, repr=False, kw_only=True)
class Distribution(Record):
    """How training was spread over processes. `tag` is the save that was opened."""

    world_size: int | None
    zero_stage: int | None
    tensor_parallel: int | None
    pipeline_parallel: int | None
    expert_parallel: int | None
    tag: str | None
    tags: list[str]


@dataclass(frozen=True, repr=False, kw_only=True)
class Adapter(Record):
    """An adapter, such as a LoRA. `rank` is that of most of its modules."""

    method: str
    rank: int | None
    ranks: list[int]
    alpha: float | None
    targets: list[str]
    module_count: int
    base: str | None
    trigger_words: list[str]
    tags: list[str]
    includes_base: bool


@dataclass(frozen=True, repr=False, kw_only=True)
class Diffusion(Record):
    """A diffusion model, such as `SDXL`, and which of its parts are there."""

    name: str
    parts: list[str]
    latent_channels: int | None


@dataclass(frozen=True, repr=False, kw_only=True)
class Optimizer(Record):
    """A file of an optimizer's state, with no model."""

    name: str
    fields: list[str]
    tensor_count: int


@dataclass(frozen=True, repr=False, kw_only=True)
class Token(Record):
    """A special token."""

    id: int
    text: str | None


@dataclass(frozen=True, repr=False, kw_only=True)
class Tokenizer(Record):
    """The tokenizer inside a GGUF."""

    kind: str | None
    pre_tokenizer: str | None
    token_count: int
    bos: Token | None
    eos: Token | None
    eot: Token | None
    template: str | None
    template_format: str | None


@dataclass(frozen=True, repr=False, kw_only=True)
class Quantization(Record):
    """A model in one of llama-quantize's mixes. `total` includes the cache."""

    name: str
    weights: int
    total: int
    largest_context: int


@dataclass(frozen=True, repr=False, kw_only=True)
class Fitting(Record):
    """How a model fits in `budget` bytes."""

    budget: int
    fits: bool
    largest_context: int
    best_quantization: str | None
    quantizations: Table[Quantization]


@dataclass(frozen=True, repr=False, kw_only=True)
class Memory(Record):
    """The bytes for the weights and for one sequence of `context` tokens, before a program's own buffers."""

    weights: int
    kv_cache: int
    kv_padding: int
    total: int
    context: int
    cache_dtype: str
    fit: Fitting | None


@dataclass(frozen=True, repr=False, kw_only=True)
class ScannedModel(Record):
    """One model that `scan` found. Its safety is `inert`, `unknown` or `unsafe`."""

    path: str
    kind: str
    name: str | None
    format: str | None
    bytes: int
    training_bytes: int
    safety: str
    same_files_as: str | None
    problem: str | None


@dataclass(frozen=True, repr=False, kw_only=True)
class Scanned(Record):
    """The models under a folder, and the paths of each set whose weights are equal."""

    models: Table[ScannedModel]
    duplicates: list[list[str]]
    notes: list[Note]


@dataclass(frozen=True, repr=False, kw_only=True)
class Summary(Record):
    """What a checkpoint is, as `ckpt info` says it. A tied tensor counts once."""

    kind: str
    format: str
    format_detail: str | None
    layout: str
    layout_detail: str
    pinned_url: str | None
    file_count: int
    file_bytes: int
    stored_tensor_count: int
    stored_bytes: int | None
    view: str
    tensor_count: int
    tied_count: int
    parameters: int | None
    active_parameters: int | None
    bytes: int | None
    bits_per_weight: float | None
    dtypes: Table[Totals]
    roles: Table[Totals]
    quantization: str | None
    architecture: Architecture
    adapter: Adapter | None
    diffusion: Diffusion | None
    optimizer: Optimizer | None
    tokenizer: Tokenizer | None
    memory: Memory | None
    training: Training
    distribution: Distribution
    spread: dict[str, Any] | None
    wrapper_prefixes: list[str]
    mirrors: list[dict[str, Any]]
    graph: dict[str, Any] | None = None
    notes: list[Note]

    def _facts(self) -> list[list[str]]:
        def known(record: Record) -> str:
            fields = ((name, value) for name, value in record.to_dict().items() if name not in ("stacks", "inferred"))
            return ", ".join(
                value if name in ("family", "name") else f"{name.replace('_', ' ')} {value}"
                for name, value in fields
                if value
            )

        parameters = "unknown" if self.parameters is None else f"{self.parameters:,}"
        facts = {
            "format": self.format + (f" ({self.format_detail})" if self.format_detail else ""),
            "layout": self.layout_detail,
            "on disk": f"{size(self.file_bytes)} in {counted(self.file_count, 'file')}",
            "architecture": known(self.architecture),
            "parameters": f"{parameters} in {counted(self.tensor_count, 'tensor')}",
            "dtypes": ", ".join(f"{group.name} {size(group.bytes)}" for group in self.dtypes),
            "quantization": self.quantization,
            "training": known(self.training),
        }
        return [[label, printable(text)] for label, text in facts.items() if text]

    def __repr__(self) -> str:
        return _lines(aligned(self._facts()), *self.notes)

    def _repr_html_(self) -> str:
        return _html.view(_html.facts(self._facts()), *(_html.remark(str(note)) for note in self.notes))


@dataclass(frozen=True, repr=False, kw_only=True)
class OutlineValue(Record):
    """A value, or a tensor's dtype and shape. `only` says which of the folded things have it."""

    text: str
    is_tensor: bool
    only: str | None


@dataclass(frozen=True, repr=False, kw_only=True)
class Outline(Record):
    """One node of the nested structure. Braces in a name stand for several: `layers.{0..31}`."""

    name: str
    class_name: str | None
    only: str | None
    values: list[OutlineValue]
    tensor_count: int
    bytes: int
    omitted: int
    children: "list[Outline]"

    def _detail(self) -> str:
        values = (value.text + (f" in {value.only}" if value.only else "") for value in self.values)
        total = self.tensor_count and not self.values and f"{counted(self.tensor_count, 'tensor')}, {size(self.bytes)}"
        parts = [self.class_name, *values, total, self.only and f"only in {self.only}"]
        return printable("  ".join(part for part in parts if part))

    def _indented(self, indent: str) -> list[str]:
        lines = [indent + f"{printable(self.name)}  {self._detail()}".strip()]
        lines += [line for child in self.children for line in child._indented(indent + "  ")]
        return lines + ([f"{indent}  … {self.omitted:,} more"] if self.omitted else [])

    def __repr__(self) -> str:
        return "\n".join(self._indented(""))

    def _repr_html_(self) -> str:
        return _html.view(_html.tree(self))


@dataclass(frozen=True, repr=False, kw_only=True)
class Flag(Record):
    """Something that stands out in a tensor's values."""

    kind: str
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, repr=False, kw_only=True)
class Histogram(Record):
    """Counts of values in bins of one width, from `low` to `high`."""

    low: float
    high: float
    bins: list[int]

    def __str__(self) -> str:
        return "".join("·▁▂▃▄▅▆▇█"[-(-8 * count // max(1, *self.bins))] for count in self.bins)


@dataclass(frozen=True, repr=False, kw_only=True)
class Stats(Record):
    """The figures of a tensor or a group. All but the counts are of its finite values."""

    name: str
    dtype: str | None
    shape: tuple[int, ...] | None
    bytes: int | None
    count: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    l2: float
    zeros: int
    nan: int
    inf: int
    flags: list[Flag]
    histogram: Histogram | None


@dataclass(frozen=True, repr=False, kw_only=True)
class TensorChange(Record):
    """A tensor that differs. The figures are `None` if the shapes do, or if no values were read."""

    name: str
    name_b: str | None
    a: TensorType
    b: TensorType
    max_abs: float | None
    rel_l2: float | None
    cosine: float | None
    share_changed: float | None
    non_finite: int | None


@dataclass(frozen=True, repr=False, kw_only=True)
class GroupChange(Record):
    """How a layer or a kind of tensor differs. `unchanged` counts those with the same values, whatever their dtypes."""

    name: str
    tensor_count: int
    changed: int
    unchanged: int
    max_abs: float | None
    rel_l2: float | None
    cosine: float | None
    share_changed: float | None
    non_finite: int | None


@dataclass(frozen=True, repr=False, kw_only=True)
class ValueChange(Record):
    """A plain value that differs. It is `None` on a side that lacks it."""

    key: str
    a: Any
    b: Any


@dataclass(frozen=True, repr=False, kw_only=True)
class Diff(Record):
    """How two checkpoints differ. `changed` has the worst first."""

    equal: bool
    only_a: list[str]
    only_b: list[str]
    changed: Table[TensorChange]
    same: int
    rel_l2: float | None
    uncompared: list[str]
    metadata: Table[ValueChange]
    notes: list[Note]
    unchanged: list[str] | None = None
    groups: Table[GroupChange] = field(default_factory=Table)

    def __bool__(self) -> bool:
        raise TypeError("a diff is neither true nor false: ask for .equal")

    def __repr__(self) -> str:
        names = {"only in a": self.only_a, "only in b": self.only_b, "not compared": self.uncompared}
        names["unchanged"] = self.unchanged or []
        return _lines(
            f"{'equal' if self.equal else 'different'}: {self.same:,} the same, {len(self.changed):,} changed",
            self.groups or self.changed,
            *(f"{label} ({len(some):,}): {cell(some[:5])}" for label, some in names.items() if some),
            self.metadata,
            *self.notes,
        )


@dataclass(frozen=True, repr=False, kw_only=True)
class Candidate(Record):
    """One of several checkpoints that were compared with one reference."""

    path: str
    bytes: int
    bits_per_weight: float | None
    rel_l2: float | None
    diff: Diff = field(repr=False)


@dataclass(frozen=True, repr=False, kw_only=True)
class Finding(Record):
    """Something that is wrong, or worth knowing. The severity is `error`, `warning` or `note`."""

    checkpoint: str
    severity: str
    kind: str
    file: str | None
    key: str | None
    message: str
    help: str | None


@dataclass(frozen=True, repr=False, kw_only=True)
class Pickles(Record):
    """What a checkpoint's pickles would do if Python loaded them."""

    verdict: str
    globals: dict[str, str]
    weights_only: bool | None
    refusal: str | None


@dataclass(frozen=True, repr=False, kw_only=True)
class Resumes(Record):
    """Whether training can go on from a checkpoint. `condition` is what the script must do for that."""

    trainer: str | None
    possible: bool
    step: int | None
    reason: str | None
    condition: str | None

    def __bool__(self) -> bool:
        return self.possible


@dataclass(frozen=True, repr=False, kw_only=True)
class Loads(Record):
    """Whether the program `by` loads a checkpoint. The verdict is `yes`, `unknown`, `doubtful` or `no`."""

    by: str
    model: str | None
    verdict: str
    checked: list[str]
    unchecked: list[str]


@dataclass(frozen=True, repr=False, kw_only=True)
class Checked(Record):
    """One checkpoint of a report."""

    path: str
    sound: bool
    pickles: Pickles | None
    loads: Loads | None
    resumes: Resumes | None = None


@dataclass(frozen=True, repr=False, kw_only=True)
class Report(Record):
    """All that `check` found. For a folder of steps, `newest_sound` is the one to resume from."""

    sound: bool
    findings: Table[Finding]
    checkpoints: list[Checked]
    newest_sound: str | None

    def __bool__(self) -> bool:
        return self.sound

    def __repr__(self) -> str:
        lines = []
        for checked in self.checkpoints:
            own = [finding for finding in self.findings if finding.checkpoint == checked.path]
            lines += [f"{checked.path}: {'sound' if checked.sound else 'not sound'}"]
            lines += [f"  {finding.severity}: {finding.message}" for finding in own[:10]]
            lines += [f"  … and {len(own) - 10:,} more, in .findings"] if own[10:] else []
        lines += [f"the newest sound step is {self.newest_sound}"] if self.newest_sound else []
        return "\n".join(map(printable, lines))


@dataclass(frozen=True, repr=False, kw_only=True)
class Alarm(Record):
    """A layer that stands out. The kind is `non-finite`, `layer-jump`, `layer-outlier` or `tensor-jump`."""

    step: int
    layer: str
    tensor: str
    kind: str
    factor: float | None


@dataclass(frozen=True, repr=False, kw_only=True)
class Save(Record):
    """One save of a run. It is `complete` if all its weights could be read. The gravest alarm comes first."""

    step: int
    path: str
    sound: bool
    complete: bool
    norm: float | None
    update: float | None
    alarms: Table[Alarm]


@dataclass(frozen=True, repr=False, kw_only=True)
class LayerHistory(Record):
    """One layer's figures at each save. An update is `‖w - w_before‖ / ‖w_before‖`."""

    name: str
    norms: list[float | None]
    updates: list[float | None]


@dataclass(frozen=True, repr=False, kw_only=True)
class History(Record):
    """What `history` found. `last_sound` is the path of the last sound, complete save before any alarm."""

    saves: Table[Save]
    layers: Table[LayerHistory]
    alarm: Alarm | None
    diverged: Alarm | None
    last_sound: str | None


@dataclass(frozen=True, repr=False, kw_only=True)
class Written(Record):
    """One file of a conversion. An index or a config has no tensors."""

    path: str
    bytes: int
    tensors: Table[Listed]


@dataclass(frozen=True, repr=False, kw_only=True)
class Conversion(Record):
    """What was written, or would be. `lost` names the tensors that salvaging had to leave out.

    After one `part`, it is `complete` only if that part was the last to end.
    """

    complete: bool
    files: Table[Written]
    lost: list[str]
    notes: list[Note]

    def __repr__(self) -> str:
        rows = [
            [printable(file.path), size(file.bytes), counted(len(file.tensors), "tensor") if file.tensors else ""]
            for file in self.files
        ]
        return _lines(aligned(rows), *self.notes)


@dataclass(frozen=True, repr=False, kw_only=True)
class KeptChange(Record):
    """How much of one tensor's change an adapter has, as a share of its sum of squares.

    `kept` is None where this process has not worked the factors out, as after a dry run.
    """

    name: str
    whole: bool
    kept: float | None


@dataclass(frozen=True, repr=False, kw_only=True)
class Extraction(Conversion):
    """What `extract_lora` wrote, or would, and each tensor that the fine-tune changed."""

    changes: Table[KeptChange]

    def __repr__(self) -> str:
        return _lines(repr(self.changes), super().__repr__())


@dataclass(frozen=True, repr=False, kw_only=True)
class Change(Record):
    """One change to one key. The kind is `set`, `unchanged`, `add`, `delete` or `rename`."""

    kind: str
    key: str
    file: str | None
    old: Any
    new: Any
    first_values: list[Any] | None


@dataclass(frozen=True, repr=False, kw_only=True)
class EditedFile(Record):
    """One file of an edit. The method is `patched`, `rewritten` (for its `reason`) or `copied`."""

    path: str
    bytes: int
    method: str
    bytes_changed: int
    reason: str | None


@dataclass(frozen=True, repr=False, kw_only=True)
class Edited(Record):
    """What an edit did, or would do."""

    changes: Table[Change]
    files: Table[EditedFile]
    notes: list[Note]

    def __repr__(self) -> str:
        return _lines(self.changes, self.files, *self.notes)


@dataclass(frozen=True, repr=False, kw_only=True)
class Recovery(Record):
    """An edit that had been cut short, and is now `rolled-back` or `completed`."""

    outcome: str
    files: list[str]


@dataclass(frozen=True, repr=False, kw_only=True)
class RunSave(Record):
    """One save of a run. If it does not resume, `reason` says why."""

    path: str
    step: int | None
    loss: float | None
    metric: float | None
    learning_rate: float | None
    bytes: int
    loads: bool
    resumes: bool
    reason: str | None
    condition: str | None
    best: bool


@dataclass(frozen=True, repr=False, kw_only=True)
class Run(Record):
    """The saves of a run, the oldest first. `metric` names the evaluation that they are judged by."""

    path: str
    trainer: str | None
    metric: str | None
    saves: Table[RunSave]
    best: str | None
    resume_from: str | None

    def __repr__(self) -> str:
        return repr(self.saves)


@dataclass(frozen=True, repr=False, kw_only=True)
class Pruned(Record):
    """One save, whose `fate` is `keep`, `strip` or `remove`. `reason` says why it is kept."""

    path: str
    step: int | None
    bytes: int
    fate: str
    reason: str | None
    bytes_freed: int


@dataclass(frozen=True, repr=False, kw_only=True)
class Pruning(Record):
    """What pruning would do, or if it is `applied`, has done."""

    path: str
    saves: Table[Pruned]
    bytes_freed: int
    applied: bool

    def __repr__(self) -> str:
        outcome = "freed" if self.applied else "nothing was changed; yes=True would free"
        return f"{self.saves!r}\n{outcome} {size(self.bytes_freed)}"
