"""Weighs the failures, the metrics and the segments, and says in one sentence what follows from them."""

import math
from dataclasses import dataclass
from typing import Literal

from scipy import special

from inferlog.pipeline.compare.estimates import LOSSES, Difference
from inferlog.pipeline.compare.segments import Segment
from inferlog.pipeline.evaluation.rule import Task
from inferlog.pipeline.observe.counts import counted, listed
from inferlog.pipeline.report.formatting import number, percent

Verdict = Literal["better", "worse", "same", "unknown"]
# An equal model is called worse at most 5% of the time, which these three ways share.
_METRICS_ALPHA, SEGMENTS_ALPHA, _FAILURES_ALPHA = 0.035, 0.01, 0.005
DECIDING: dict[Task, tuple[str, ...]] = {
    "classes": ("accuracy", "f1"),
    "scores": ("roc_auc", "accuracy", "f1"),
    "numbers": ("mae", "rmse"),
    "ranking": ("ndcg",),
}
# It decides only where the others show no difference, since a better model may well be less calibrated.
TIEBREAK = "log_loss"
_NAMES = {"roc_auc": "ROC AUC", "log_loss": "log loss", "recall_at_k": "recall at k"}
_NAMES |= {name: name.upper() for name in ("f1", "mae", "rmse", "ndcg", "mrr")}


@dataclass(frozen=True)
class Failures:
    """The calls that the candidate failed and the current model answered."""

    causes: dict[str, int]  # the commonest first
    calls: int  # that the candidate was asked
    repeats: bool  # one of them failed for a reason that is no chance
    of_current: int  # calls that the current model failed through no fault of the caller's,
    among: float  # and of how many

    @property
    def count(self) -> int:
        return sum(self.causes.values())

    @property
    def are_new(self) -> bool:
        """Whether the current model would hardly have failed in this way."""
        rate = self.of_current / self.among
        if not self.count or (self.repeats and self.calls * rate * rate < _FAILURES_ALPHA):
            return bool(self.count)
        # If both fail equally often, each of all the failures is the candidate's by its share of the calls.
        chance = special.bdtrc(
            self.count - 1, self.count + self.of_current, self.calls / (self.calls + self.among)
        )
        return bool(chance < _FAILURES_ALPHA)

    def __str__(self) -> str:
        causes = listed((f"{count:,} with {cause}" for cause, count in self.causes.items()), 3)
        calls = counted(self.calls, "call")
        return f"failed {self.count:,} of {calls} that the current model answered ({causes})"


@dataclass(frozen=True)
class Evidence:
    """All that a verdict rests on."""

    failures: Failures
    deciding: list[Difference]
    tiebreak: Difference | None
    segments: list[Segment]
    agreement: float | None
    is_identical: bool  # every output of every call
    tolerance: float

    def verdict(self) -> tuple[Verdict, str]:
        """Return the verdict and its sentence."""
        alpha = _METRICS_ALPHA / max(len(self.deciding) + bool(self.tiebreak), 1)
        sides = [(one, one.side(self.tolerance, alpha)) for one in self.deciding]
        if self.tiebreak and not any(side for _, side in sides):
            sides.append((self.tiebreak, self.tiebreak.side(self.tolerance, alpha)))
        better, worse = ([one for one, side in sides if side == wanted] for wanted in (1, -1))
        although = f", although {_moved(better[0])}" if better else ""
        if self.failures.are_new:
            return "worse", f"The candidate is worse: it {self.failures}{although}."
        if worse:
            return "worse", f"The candidate is worse: {_moved(worse[0])}{although}."
        if segment := next((one for one in self.segments if one.is_worse), None):
            where = f"where {segment.condition}, which is {percent(segment.share)} of the rows"
            overall = f", although over all rows {_moved(better[0])}" if better else ""
            return "worse", f"The candidate is worse {where}: {_moved(segment.difference)}{overall}."
        if better:
            return "better", f"The candidate is better: {_moved(better[0])}."
        calls = self.failures.calls - self.failures.count
        # By the rule of three: if none of n calls differs, hardly more than 3 in n of all calls would.
        if self.is_identical and calls * self.tolerance >= 3 - 1e-9:
            return (
                "same",
                f"The candidate is the same: it gave the current model's answer to all {calls:,} calls.",
            )
        unsure = [one for one in self.deciding if not one.is_within(self.tolerance)]
        if self.deciding and not unsure:
            names = " and ".join(", ".join(name_of(one.name) for one in self.deciding).rsplit(", ", 1))
            return (
                "same",
                f"The candidate is the same, within the tolerance of {self.tolerance:g}, in {names}.",
            )
        return "unknown", f"It is unknown which is better: {self._doubt(unsure, calls)}."

    def _doubt(self, unsure: list[Difference], calls: int) -> str:
        if self.is_identical:
            few = counted(calls, "call is", "calls are")
            return f"they gave the same answers, but {few} too few to show that they always do"
        if not unsure:
            share = (
                "" if self.agreement is None else f"they agree on {percent(self.agreement)} of the rows, and "
            )
            return f"{share}no labels say which is right"
        first = max(unsure, key=lambda one: abs(one.gain) / (one.error or math.inf))
        return f"{_moved(first)}, which is too little evidence for a difference, or for none"


def name_of(metric: str) -> str:
    return _NAMES.get(metric, metric)


def figure(metric: str, value: float, spread: float = 0, sign: str = "") -> str:
    """Return a metric's value, or with the `sign` "+" a difference in it."""
    if metric not in LOSSES:
        return f"{value:{sign}.4f}".replace("-0.0000", f"{sign}0.0000")
    return (sign if value >= 0 else "") + number(value, spread)


def interval_text(one: Difference) -> str:
    return " to ".join(figure(one.name, end, sign="+") for end in one.interval)


def _moved(one: Difference) -> str:
    current, candidate = (figure(one.name, x, abs(one.difference)) for x in (one.current, one.candidate))
    course = f"stays at {current}" if current == candidate else f"goes from {current} to {candidate}"
    return f"{name_of(one.name)} {course} (95% interval of the difference: {interval_text(one)})"
