"""What any call may have to say besides its result."""

from .._records import Record
from .._text import printable


class Note(Record):
    """What was chosen, inferred or left out. The severity is `note` or `warning`."""

    severity: str
    message: str

    def __str__(self) -> str:
        return f"{self.severity}: {printable(self.message)}"
