"""Numbers and names as people read them."""

import re
from collections.abc import Sequence

# Control characters, the marks that reorder the text around them, and what UTF-8 cannot hold.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a file, such that it cannot act on a terminal."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.95 or unit == "TB":
            break
        count /= 1000
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def cell(value: object) -> str:
    """One value of a table."""
    match value:
        case None:
            return ""
        case float():
            return f"{value:.4g}"
        case {"__tensor__": {"dtype": dtype, "shape": shape}}:
            return printable(f"{dtype} {shape}")
        case [list() as before, list() as after]:
            return f"[{cell(before)}], [{cell(after)}]"
        case list():
            return ", ".join(map(cell, value[:8])) + (", …" if value[8:] else "")
        case _:
            return printable(str(value))


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def joined_lines(*parts: object) -> str:
    """The parts that are not empty, one below the other."""
    return "\n".join(str(part) for part in parts if part)
