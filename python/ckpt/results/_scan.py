"""What `scan` returns."""

from .._records import Record, Table
from ._note import Note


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


class Scanned(Record):
    """The models under a folder, and the paths of each set whose weights are equal."""

    models: Table[ScannedModel]
    duplicates: list[list[str]]
    notes: list[Note]
