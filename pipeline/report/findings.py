"""A finding: one change, in words, with how serious it is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from inferlog.pipeline.report.changes import Change
from inferlog.pipeline.report.periods import Period
from inferlog.pipeline.report.row_choice import ALL_ROWS, RowChoice
from inferlog.schemas.calls.times import DAY_MS, moment_of

# The kinds of finding, each with how serious its slightest case is.
KINDS = {
    "accuracy": 6.0,
    "errors": 5.0,
    "lost": 5.0,
    "estimate": 4.5,
    "type": 4.0,
    "nulls": 3.5,
    "cost": 3.0,
    "volume": 2.5,
    "shift": 2.0,
    "category": 2.0,
    "latency": 2.0,
    "prompt": 1.5,
    "version": 1.0,
}


class Trend(NamedTuple):
    """Lines with a value for each period, for a finding that no other chart shows."""

    title: str
    lines: dict[str, list[float | None]]
    format: Callable[[float], str]


@dataclass(eq=False)
class Finding:
    """One change in one column, in a segment, or in the calls as a whole."""

    kind: str
    column: str | None
    text: str  # says what was seen in the change's first period, or for a metric in all of them
    change: Change
    periods: list[Period]  # all of the report's, which `change` has indexes into
    measure: str = ""
    harm: float = 0  # from 0 to 1
    rows: RowChoice = ALL_ROWS  # of its periods
    subject: str = ""  # the name of the feature or the metric that it is about
    headline: str = ""  # the words with which it leads an incident, if not `text`
    segment: dict[str, Any] | None = None
    place: str = ""  # the segment in words
    explains: Callable[[Change], bool] | None = None  # whether the rows outside its segment held in a change
    trend: Trend | None = None
    wait: int = 0  # milliseconds that its labels took

    @property
    def first(self) -> Period:
        return self.periods[self.change.during[0]]

    @property
    def last(self) -> Period:
        return self.periods[self.change.during[-1]]

    @property
    def times(self) -> range:
        """Its extent. One that is not over includes the last periods, even if they can't be judged yet."""
        last = self.last if self.change.is_over else self.periods[-1]
        return range(self.first.start, last.start + last.length)

    @property
    def noticed(self) -> int:
        """The time at which there was first enough to tell it by."""
        return self.periods[max(self.change.confirmed, self.change.during[0])].times.stop + self.wait

    @property
    def seriousness(self) -> float:
        """A rank for sorting. A large change of a lesser kind comes before a slight one of a worse kind."""
        is_output = (self.column or "").startswith("outputs")
        return KINDS[self.kind] + 4 * min(self.harm, 1) + is_output / 2 + (not self.change.is_over)

    @property
    def course(self) -> str:
        """A sentence on how long the change lasted, or nothing if it took one period."""
        if self.change.has_next:
            return f"It changed again after {self.last}."
        if len(self.change.during) == 1:
            return ""
        return f"It lasted until {self.last}." if self.change.is_over else "It has lasted since."

    @property
    def sentence(self) -> str:
        return f"{self.first}: {self.text}. {self.course}".strip()

    @property
    def where(self) -> str:
        """A condition in SQL that selects its rows."""
        return condition(self.times, self.rows.sql)

    def as_json(self) -> dict[str, Any]:
        """Return the finding as `report --json` prints it."""
        return {
            "kind": self.kind,
            "date": moment_of(self.first.start).date(),
            "column": self.column,
            "segment": self.segment,
            "sentence": self.sentence,
            "since": moment_of(self.times.start),
            "until": moment_of(self.times.stop),
            "ongoing": not self.change.is_over,
            "measure": self.measure or None,
            "effect": round(self.change.effect.size, 4) if self.measure else None,
            "where": self.where,
        }


def condition(times: range, rows: str = "") -> str:
    """Return SQL, as a user would write it, for the rows in a time range that meet the condition `rows`."""
    since, until = (
        f"{moment_of(ms):%Y-%m-%d %H:%M:%S}+00" if ms % DAY_MS else f"{moment_of(ms):%Y-%m-%d}"
        for ms in (times.start, times.stop)
    )
    return f"time >= '{since}' AND time < '{until}'" + (f" AND {rows}" if rows else "")
