"""What became of some records, by model or dataset."""

from collections import defaultdict

from inferlog.schemas.journal.commit import COUNTED
from inferlog.schemas.journal.commit_pb2 import Counts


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
