"""What goes wrong. Each error is also the built-in exception that a Python program would expect."""

import errno
import os
import sys
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ._text import printable

if TYPE_CHECKING:
    from .results import Note

_PACKAGE = os.path.dirname(__file__)


class CheckpointError(Exception):
    """The base of all that ckpt raises about a checkpoint.

    Attributes:
        kind: The cause, such as `truncated` or `unknown-key`.
        file: The file at fault, if there is one.
        key: The tensor or value at fault, if there is one.
        help: What to do next, if there is something.
    """

    kind: str = ""
    file: str | None = None
    key: str | None = None
    help: str | None = None

    def __str__(self) -> str:
        lines = [*map(str, self.args), *([f"help: {self.help}"] if self.help else [])]
        return "\n".join(map(printable, lines))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self.args, vars(self))


class MissingFileError(CheckpointError, FileNotFoundError):
    """A file or folder is not there."""


class ExistsError(CheckpointError, FileExistsError):
    """The output would replace something."""


class AccessError(CheckpointError, PermissionError):
    """A server has refused access, or there are no credentials to ask it with."""


class StorageError(CheckpointError, OSError):
    """The disk, the network or the cluster has failed. The checkpoint may well be sound."""


class UnknownKeyError(CheckpointError, KeyError):
    """No tensor or value has the key, or a pattern matches nothing."""


class DamagedError(CheckpointError, ValueError):
    """The file is truncated, corrupt, half edited, or no checkpoint at all."""


class UnsupportedError(CheckpointError, ValueError):
    """The input may be sound, but this version cannot handle it, or the values are not in it."""


class RequestError(CheckpointError, ValueError):
    """The request makes no sense for this checkpoint."""


class CheckpointWarning(UserWarning):
    """The result may not be what is wanted."""


# Tracebacks and pickles should name them where users import them from.
for _public in CheckpointError, CheckpointWarning, *CheckpointError.__subclasses__():
    _public.__module__ = "ckpt"

_CLASSES: dict[str, type[CheckpointError]] = {
    "missing-file": MissingFileError,
    "already-exists": ExistsError,
    "access-denied": AccessError,
    "unknown-key": UnknownKeyError,
    "no-match": UnknownKeyError,
    "not-a-checkpoint": DamagedError,
    "truncated": DamagedError,
    "damaged": DamagedError,
    "unfinished-edit": DamagedError,
    "unsupported": UnsupportedError,
    "no-data": UnsupportedError,
    "invalid-request": RequestError,
}


def _restore(cls: type[CheckpointError], args: tuple[Any, ...], fields: dict[str, Any]) -> CheckpointError:
    error = cls(*args)
    vars(error).update(fields)
    if isinstance(error, MissingFileError | ExistsError):
        error.errno = errno.ENOENT if isinstance(error, MissingFileError) else errno.EEXIST
        error.filename = error.file
    return error


def make(
    kind: str, message: str, file: str | None = None, key: str | None = None, help: str | None = None
) -> CheckpointError:
    fields = {"kind": kind, "file": file, "key": key, "help": help}
    return _restore(_CLASSES.get(kind, StorageError), (message,), fields)


def warn(message: object) -> None:
    """Warns at the line of the caller's own code."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    text = str(message) if isinstance(message, CheckpointError) else printable(str(message))
    warnings.warn(text, CheckpointWarning, stacklevel=level)


def warn_of(notes: "Iterable[Note]") -> None:
    """Warns once of each note that the command would print as a warning."""
    for message in dict.fromkeys(note.message for note in notes if note.severity == "warning"):
        warn(message)
