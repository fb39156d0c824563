"""What the calls that write a new checkpoint return."""

from .._records import Record, Table
from .._text import aligned, counted, joined_lines, printable, size
from ._contents import Listed
from ._note import Note


class Written(Record):
    """One file of a conversion. An index or a config has no tensors."""

    path: str
    bytes: int
    tensors: Table[Listed]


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
        return joined_lines(aligned(rows), *self.notes)


class KeptChange(Record):
    """How much of one tensor's change an adapter has, as a share of its sum of squares.

    `kept` is None where this process has not worked the factors out, as after a dry run.
    """

    name: str
    whole: bool
    kept: float | None


class Extraction(Conversion):
    """What `extract_lora` wrote, or would, and each tensor that the fine-tune changed."""

    changes: Table[KeptChange]

    def __repr__(self) -> str:
        return joined_lines(repr(self.changes), super().__repr__())
