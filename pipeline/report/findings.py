"""A finding: one change, in words, with how serious it is."""

from dataclasses import dataclass
from typing import Any

from inferlog.pipeline.report.changes import Change
from inferlog.pipeline.report.periods import Period
from inferlog.schemas.calls.times import moment_of

# The kinds of finding, each with how serious its slightest case is.
KINDS = {
    "accuracy": 6.0,
    "errors": 5.0,
    "type": 4.0,
    "nulls": 3.5,
    "volume": 2.5,
    "shift": 2.0,
    "category": 2.0,
    "latency": 2.0,
    "version": 1.0,
}


@dataclass
class Finding:
    """One change in one column, or in the calls as a whole."""

    kind: str
    column: str | None
    text: str  # says what was seen in the change's first period
    change: Change
    periods: list[Period]  # all of the report's, which `change` has indexes into
    measure: str = ""
    harm: float = 0  # from 0 to 1

    @property
    def first(self) -> Period:
        return self.periods[self.change.during[0]]

    @property
    def last(self) -> Period:
        return self.periods[self.change.during[-1]]

    @property
    def seriousness(self) -> float:
        """A rank for sorting. A large change of a lesser kind comes before a slight one of a worse kind."""
        is_output = (self.column or "").startswith("outputs")
        return KINDS[self.kind] + 4 * min(self.harm, 1) + is_output / 2 + (not self.change.is_over)

    @property
    def course(self) -> str:
        """A sentence on how long the change lasted, or nothing if it took one period."""
        if len(self.change.during) == 1:
            return ""
        return f"It lasted until {self.last}." if self.change.is_over else "It has lasted since."

    @property
    def sentence(self) -> str:
        return f"{self.first}: {self.text}. {self.course}".strip()

    def as_json(self) -> dict[str, Any]:
        """Return the finding as `report --json` prints it."""
        return {
            "kind": self.kind,
            "date": moment_of(self.first.start).date(),
            "column": self.column,
            "sentence": self.sentence,
            "since": moment_of(self.first.start),
            "until": moment_of(self.last.start + self.last.length),
            "ongoing": not self.change.is_over,
            "measure": self.measure or None,
            "effect": round(self.change.effect.size, 4) if self.measure else None,
        }
