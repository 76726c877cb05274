"""What became of some records, by model or dataset."""

from collections import Counter

from inferlog.schemas.journal.commit import COUNTED
from inferlog.schemas.journal.commit_pb2 import Counts


class Tally:
    def __init__(self) -> None:
        # By name, and by one of COUNTED or a reason for rejection.
        self.outcomes: Counter[tuple[str, str]] = Counter()
        self.matches: Counter[tuple[str, str]] = Counter()  # by name and redaction rule

    def __len__(self) -> int:
        return len(self.outcomes) + len(self.matches)

    @property
    def rejected(self) -> int:
        return sum(number for (_, outcome), number in self.outcomes.items() if outcome not in COUNTED)

    def add(self, other: "Tally") -> None:
        self.outcomes.update(other.outcomes)
        self.matches.update(other.matches)

    def counts(self) -> list[Counts]:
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
