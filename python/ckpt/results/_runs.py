"""What `history`, `saves` and `prune` return."""

from .._records import Record, Table
from .._text import size


class Alarm(Record):
    """A layer that stands out. The kind is `non-finite`, `layer-jump`, `layer-outlier` or `tensor-jump`."""

    step: int
    layer: str
    tensor: str
    kind: str
    factor: float | None


class Save(Record):
    """One save of a run. It is `complete` if all its weights could be read. The gravest alarm comes first."""

    step: int
    path: str
    sound: bool
    complete: bool
    norm: float | None
    update: float | None
    alarms: Table[Alarm]


class LayerHistory(Record):
    """One layer's figures at each save. An update is `‖w - w_before‖ / ‖w_before‖`."""

    name: str
    norms: list[float | None]
    updates: list[float | None]


class History(Record):
    """What `history` found. `last_sound` is the path of the last sound, complete save before any alarm."""

    saves: Table[Save]
    layers: Table[LayerHistory]
    alarm: Alarm | None
    diverged: Alarm | None
    last_sound: str | None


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


class Pruned(Record):
    """One save, whose `fate` is `keep`, `strip` or `remove`. `reason` says why it is kept."""

    path: str
    step: int | None
    bytes: int
    fate: str
    reason: str | None
    bytes_freed: int


class Pruning(Record):
    """What pruning would do, or if it is `applied`, has done."""

    path: str
    saves: Table[Pruned]
    bytes_freed: int
    applied: bool

    def __repr__(self) -> str:
        outcome = "freed" if self.applied else "nothing was changed; yes=True would free"
        return f"{self.saves!r}\n{outcome} {size(self.bytes_freed)}"
