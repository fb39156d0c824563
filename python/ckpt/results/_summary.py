"""What `info` returns."""

from typing import Any

from .. import _html
from .._records import Record, Table
from .._text import aligned, counted, joined_lines, printable, size
from ._note import Note


class Totals(Record):
    """The tensors of one dtype or role."""

    name: str
    tensor_count: int
    parameters: int
    bytes: int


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


class Distribution(Record):
    """How training was spread over processes. `tag` is the save that was opened."""

    world_size: int | None
    zero_stage: int | None
    tensor_parallel: int | None
    pipeline_parallel: int | None
    expert_parallel: int | None
    tag: str | None
    tags: list[str]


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


class Diffusion(Record):
    """A diffusion model, such as `SDXL`, and which of its parts are there."""

    name: str
    parts: list[str]
    latent_channels: int | None


class Optimizer(Record):
    """A file of an optimizer's state, with no model."""

    name: str
    fields: list[str]
    tensor_count: int


class Token(Record):
    """A special token."""

    id: int
    text: str | None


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


class Quantization(Record):
    """A model in one of llama-quantize's mixes. `total` includes the cache."""

    name: str
    weights: int
    total: int
    largest_context: int


class Fitting(Record):
    """How a model fits in `budget` bytes."""

    budget: int
    fits: bool
    largest_context: int
    best_quantization: str | None
    quantizations: Table[Quantization]


class Memory(Record):
    """The bytes for the weights and for one sequence of `context` tokens, before a program's own buffers."""

    weights: int
    kv_cache: int
    kv_padding: int
    total: int
    context: int
    cache_dtype: str
    fit: Fitting | None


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
    graph: dict[str, Any] | None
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
        return joined_lines(aligned(self._facts()), *self.notes)

    def _repr_html_(self) -> str:
        return _html.view(_html.facts(self._facts()), *(_html.remark(str(note)) for note in self.notes))
