"""What `stats` returns."""

from .._records import Record


class Flag(Record):
    """Something that stands out in a tensor's values."""

    kind: str
    message: str

    def __str__(self) -> str:
        return self.message


class Histogram(Record):
    """Counts of values in bins of one width, from `low` to `high`."""

    low: float
    high: float
    bins: list[int]

    def __str__(self) -> str:
        return "".join("·▁▂▃▄▅▆▇█"[-(-8 * count // max(1, *self.bins))] for count in self.bins)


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
