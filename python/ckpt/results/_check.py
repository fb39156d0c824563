"""What `check` returns."""

from .._records import Record, Table
from .._text import printable


class Finding(Record):
    """Something that is wrong, or worth knowing. The severity is `error`, `warning` or `note`."""

    checkpoint: str
    severity: str
    kind: str
    file: str | None
    key: str | None
    message: str
    help: str | None


class Pickles(Record):
    """What a checkpoint's pickles would do if Python loaded them."""

    verdict: str
    globals: dict[str, str]
    weights_only: bool | None
    refusal: str | None


class Resumes(Record):
    """Whether training can go on from a checkpoint. `condition` is what the script must do for that."""

    trainer: str | None
    possible: bool
    step: int | None
    reason: str | None
    condition: str | None

    def __bool__(self) -> bool:
        return self.possible


class Loads(Record):
    """Whether the program `by` loads a checkpoint. The verdict is `yes`, `unknown`, `doubtful` or `no`."""

    by: str
    model: str | None
    verdict: str
    checked: list[str]
    unchecked: list[str]


class Checked(Record):
    """One checkpoint of a report."""

    path: str
    sound: bool
    pickles: Pickles | None
    loads: Loads | None
    resumes: Resumes | None = None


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
            if len(own) > 10:
                lines.append(f"  … and {len(own) - 10:,} more, in .findings")
        if self.newest_sound:
            lines.append(f"the newest sound step is {self.newest_sound}")
        return "\n".join(map(printable, lines))
