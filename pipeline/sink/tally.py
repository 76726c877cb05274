"""Counts what became of records, by model or dataset, and enforces `max_reject_pct`."""

from collections import defaultdict

from inferlog.pipeline.errors import Stop
from inferlog.schemas.journal.commit import COUNTED
from inferlog.schemas.journal.commit_pb2 import Counts

WINDOW = 1000  # records over which the share of rejects is measured


class Tally:
    def __init__(self) -> None:
        # By name, and by one of COUNTED or a reason for rejection.
        self.outcomes: dict[tuple[str, str], int] = defaultdict(int)
        self.matches: dict[tuple[str, str], int] = defaultdict(int)  # by name and redaction rule

    def __len__(self) -> int:
        return len(self.outcomes) + len(self.matches)

    @property
    def rejected(self) -> int:
        return sum(number for (_, outcome), number in self.outcomes.items() if outcome not in COUNTED)

    def add(self, other: "Tally") -> None:
        for own, others in ((self.outcomes, other.outcomes), (self.matches, other.matches)):
            for key, number in others.items():
                own[key] += number

    def counts(self) -> list[Counts]:
        """Return the counts as the journal keeps them, sorted by name."""
        counts = {
            name: Counts(name=name) for name in sorted({name for name, _ in (*self.outcomes, *self.matches)})
        }
        for (name, outcome), number in self.outcomes.items():
            if outcome in COUNTED:
                setattr(counts[name], outcome, number)
            else:
                counts[name].rejected[outcome] = number
        for (name, rule), number in self.matches.items():
            counts[name].redacted[rule] = number
        return list(counts.values())


class RejectLimit:
    """Stops the worker when so much is rejected that a producer must be broken."""

    def __init__(self, max_pct: float | None) -> None:
        self._max_pct = max_pct
        self._read = self._rejected = 0

    def note(self, topic: str, read: int, tally: Tally) -> None:
        if self._max_pct is None:
            return
        self._read += read
        self._rejected += tally.rejected
        if self._read >= WINDOW:
            if 100 * self._rejected > self._max_pct * self._read:
                raise Stop(
                    f"{self._rejected} of the last {self._read} records, the latest from {topic}, "
                    f"were rejected, which is over max_reject_pct = {self._max_pct:g}. "
                    "What is not committed stays in Kafka. "
                    "Mend the producer, then start without the limit to get past these records."
                )
            self._read = self._rejected = 0
