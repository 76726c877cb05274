"""The days or hours that a report compares."""

from dataclasses import dataclass
from itertools import pairwise

from inferlog.schemas.calls.times import DAY_MS, moment_of

MINUTE_MS = 60_000
MAX_DAYS = 366
_MAX_GAP = 31  # empty periods in a row; one call with a wrong clock must not add decades of them


@dataclass(frozen=True)
class Period:
    """One day or one hour."""

    start: int  # in milliseconds
    length: int
    times: range  # the part of it that the report covers
    is_baseline: bool = False

    @property
    def is_whole(self) -> bool:
        return len(self.times) == self.length

    @property
    def part(self) -> range:
        """The milliseconds that the report covers, counted from the period's own start."""
        return range(self.times.start - self.start, self.times.stop - self.start)

    @property
    def is_weekend(self) -> bool:
        return self.length == DAY_MS and moment_of(self.start).weekday() >= 5

    def __str__(self) -> str:
        start = moment_of(self.start)
        return f"{start.day} {start:%b}" + ("" if self.length == DAY_MS else f" {start:%H:%M}")


def periods_in(busy: list[int], times: range, length: int, is_baseline: bool = False) -> list[Period]:
    """Return the periods that cover `times`, skipping long gaps. `busy` has a time in each one with calls."""
    marks = [*sorted({ms // length for ms in (times.start, *busy)}), (times.stop - 1) // length + 1]
    starts = [n * length for one, then in pairwise(marks) for n in range(one, min(then, one + 1 + _MAX_GAP))]
    return [
        Period(start, length, range(max(start, times.start), min(start + length, times.stop)), is_baseline)
        for start in starts
    ]


def span(periods: list[Period]) -> str:
    """Return the periods' extent as text, such as "5 Jan to 18 Jan"."""
    first, last = min(periods, key=lambda one: one.start), max(periods, key=lambda one: one.start)
    end = f"{moment_of(last.start):%H:%M}" if first.start // DAY_MS == last.start // DAY_MS else str(last)
    return str(first) if first.start == last.start else f"{first} to {end}"
