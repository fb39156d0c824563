"""What `edit` and `recover` return."""

from typing import Any

from .._records import Record, Table
from .._text import joined_lines
from ._note import Note


class Change(Record):
    """One change to one key. The kind is `set`, `unchanged`, `add`, `delete` or `rename`."""

    kind: str
    key: str
    file: str | None
    old: Any
    new: Any
    first_values: list[Any] | None


class EditedFile(Record):
    """One file of an edit. The method is `patched`, `rewritten` (for its `reason`) or `copied`."""

    path: str
    bytes: int
    method: str
    bytes_changed: int
    reason: str | None


class Edited(Record):
    """What an edit did, or would do."""

    changes: Table[Change]
    files: Table[EditedFile]
    notes: list[Note]

    def __repr__(self) -> str:
        return joined_lines(self.changes, self.files, *self.notes)


class Recovery(Record):
    """An edit that had been cut short, and is now `rolled-back` or `completed`."""

    outcome: str
    files: list[str]
