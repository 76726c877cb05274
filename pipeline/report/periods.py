"""Chooses the days or hours that a report compares, from the number of calls in each minute."""

import time
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.query.sql import ALL_TIMES
from inferlog.pipeline.report.summaries import Share
from inferlog.schemas.calls.call import FAILED
from inferlog.schemas.calls.times import DAY_MS, HOUR_MS, MINUTE_MS, moment_of

if TYPE_CHECKING:  # `--help` imports this module, and must not load DuckDB
    from inferlog.pipeline.query.selection import SelectedRows

MAX_DAYS = 366
_MAX_GAP = 31  # empty periods in a row; one call with a wrong clock must not add decades of them
_MAX_PAUSE = 3 * HOUR_MS


def in_weekend(ms: int) -> bool:
    return moment_of(ms).weekday() >= 5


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
    def is_part_of_day(self) -> bool:
        """Whether it lacks enough of a day that the hours it has may differ from whole days."""
        return self.length == DAY_MS and len(self.times) < 0.98 * DAY_MS

    @property
    def part(self) -> range:
        """The milliseconds that the report covers, counted from the period's own start."""
        return range(self.times.start - self.start, self.times.stop - self.start)

    @property
    def unit(self) -> str:
        return "day" if self.length == DAY_MS else "hour"

    @property
    def is_weekend(self) -> bool:
        return self.length == DAY_MS and in_weekend(self.start)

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


@dataclass
class Traffic:
    """Running totals by the minute, from which any time range's totals follow without another query."""

    minutes: np.ndarray  # each one's start, in order
    sums: np.ndarray  # up to each minute: the calls' weights, their squares, failed calls' weights, and rows

    @classmethod
    def read(cls, rows: "SelectedRows") -> Self:
        found = rows.workspace.db.execute(f"""
            SELECT epoch_ms(time) // {MINUTE_MS} * {MINUTE_MS} AS minute, sum(w) AS calls,
                   sum(w * w) AS squares, sum(w * failed::INTEGER) AS failed, count(*) AS rows
            FROM (SELECT time, CASE WHEN row = 0 THEN weight ELSE 0 END AS w, {FAILED} AS failed
                  FROM {rows.view})
            GROUP BY 1 ORDER BY 1
        """).fetchnumpy()
        minutes, *columns = (np.asarray(column) for column in found.values())
        return cls(minutes, np.pad(np.cumsum(np.array(columns, np.float64), axis=1), ((0, 0), (1, 0))))

    def _between(self, times: range) -> list[float]:
        """Return the four sums for the minutes that start in the range."""
        first, last = np.searchsorted(self.minutes, (times.start, times.stop))
        return list(map(float, self.sums[:, last] - self.sums[:, first]))

    def failures(self, times: range) -> Share:
        """Return the share of calls in the range that failed. Its `whole` is the number of calls."""
        return Share(*self._between(times)[:3])

    def longest_pauses(self, but: list[range]) -> tuple[int, int]:
        """Return the two longest times without a call, apart from those that reach into these ranges."""
        starts, stops = self.minutes[:-1], self.minutes[1:]
        is_usual = np.ones(len(starts), bool)
        for times in but:
            is_usual &= (stops <= times.start) | (starts >= times.stop)
        *_, second, longest = np.sort(np.append((stops - starts)[is_usual], [0, 0]))
        return int(longest), int(second)

    def rows(self, times: range) -> int:
        return round(self._between(times)[3])


def passed_end(times: range) -> int | None:
    """Return the end of a time range, if it has one that has passed."""
    return times.stop if times.stop < ALL_TIMES.stop and times.stop <= time.time() * 1000 else None


def choose_periods(
    now: Traffic, times: range, baseline: Traffic | None, end: int | None = None, by_day: bool = False
) -> tuple[list[Period], list[str]]:
    """Return the baseline's periods followed by the judged ones, and notes on what was left out.

    The report ends with the last call, since a day that has just begun is no drop in volume. Only an
    --until that has passed, or an alerting run's `end`, says that the silence before it is real.
    """
    until = passed_end(times)
    parts = [part for part in (baseline, now) if part and len(part.minutes)]
    by_hour = len(now.minutes) and _is_one_day(np.concatenate([part.minutes for part in parts]), until)
    length, periods, notes, until = HOUR_MS if by_hour and not by_day else DAY_MS, [], [], until or end
    for part in parts:
        busy = np.unique(part.minutes // length)[-MAX_DAYS:] * length
        first = int(part.minutes[np.searchsorted(part.minutes, busy[0])])
        if first > part.minutes[0]:
            notes.append(f"Only the last {MAX_DAYS} days with calls are read; --until chooses earlier ones.")
        stop = int(part.minutes[-1]) + MINUTE_MS
        stop = max(stop, until // MINUTE_MS * MINUTE_MS) if until and part is now else stop
        periods += periods_in(busy.tolist(), range(first, stop), length, part is baseline)
    if not len(now.minutes):
        silent = range(times.start, until or round(time.time() * 1000))
        if not silent:
            raise SetupError("the time range has not begun")
        periods += periods_in([], silent, length)
    return periods, notes


def _is_one_day(minutes: np.ndarray, until: int | None) -> bool:
    """Return whether the calls lie on one date, or in one run of up to 24 hours across midnight."""
    marks = np.sort(np.append(minutes, until - 1) if until else minutes)
    is_run = marks[-1] - marks[0] <= DAY_MS and np.diff(marks).max(initial=0) <= _MAX_PAUSE
    return bool(marks[0] // DAY_MS == marks[-1] // DAY_MS or is_run)
