"""Calls by the minute, and the periods that follow from them."""

import time
from dataclasses import dataclass
from typing import Self

import numpy as np

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.query.sql import ALL_TIMES, FAILED
from inferlog.pipeline.report.periods import MAX_DAYS, MINUTE_MS, Period, cut
from inferlog.pipeline.report.summaries import Share
from inferlog.schemas.calls.times import DAY_MS, HOUR_MS

_MAX_PAUSE = 3 * HOUR_MS


@dataclass
class Traffic:
    minutes: np.ndarray  # each one's start, in order
    sums: np.ndarray  # up to each minute: the calls' weights, their squares, failed calls' weights, and rows

    @classmethod
    def read(cls, rows: SelectedRows) -> Self:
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
        """A minute that the range cuts counts if the range has its start."""
        first, last = np.searchsorted(self.minutes, (times.start, times.stop))
        return list(map(float, self.sums[:, last] - self.sums[:, first]))

    def failures(self, times: range) -> Share:
        """Its whole is the number of calls."""
        return Share(*self._between(times)[:3])

    def rows(self, times: range) -> int:
        return round(self._between(times)[3])


def choose_periods(now: Traffic, times: range, baseline: Traffic | None) -> tuple[list[Period], list[str]]:
    """The baseline's periods, then those that are judged; and notes on what was left out.

    The report ends with the last call, since a day that has just begun is no drop in volume. Only an
    --until that has passed says that the silence before it is real.
    """
    until = times.stop if times.stop < ALL_TIMES.stop and times.stop <= time.time() * 1000 else None
    sides = [side for side in (baseline, now) if side and len(side.minutes)]
    by_hour = len(now.minutes) and _is_one_day(np.concatenate([side.minutes for side in sides]), until)
    length, periods, notes = HOUR_MS if by_hour else DAY_MS, [], []
    for side in sides:
        busy = np.unique(side.minutes // length)[-MAX_DAYS:] * length
        first = int(side.minutes[np.searchsorted(side.minutes, busy[0])])
        if first > side.minutes[0]:
            notes.append(f"Only the last {MAX_DAYS} days with calls are read; --until chooses earlier ones.")
        stop = int(side.minutes[-1]) + MINUTE_MS
        stop = max(stop, until // MINUTE_MS * MINUTE_MS) if until and side is now else stop
        periods += cut(busy.tolist(), range(first, stop), length, side is baseline)
    if not len(now.minutes):
        silent = range(times.start, until or round(time.time() * 1000))
        if not silent:
            raise SetupError("the time range has not begun")
        periods += cut([], silent, length)
    return periods, notes


def _is_one_day(minutes: np.ndarray, until: int | None) -> bool:
    """One date, or a run of up to 24 hours across midnight, whose two dates would share no time of day."""
    marks = np.sort(np.append(minutes, until - 1) if until else minutes)
    is_run = marks[-1] - marks[0] <= DAY_MS and np.diff(marks).max(initial=0) <= _MAX_PAUSE
    return bool(marks[0] // DAY_MS == marks[-1] // DAY_MS or is_run)
