"""Weighs the failures, the metrics and the segments, and says in one sentence what follows from them.

Both models are judged on the same rows, weighted for sampling. `estimates` gives each difference a paired
interval. The rows of a batch, a call and its retries, and calls that share a label count as one piece of
evidence. The first of these rules that applies decides:

- `worse`, if the candidate fails calls that the current model answered (see `failures`).
- `worse`, if a deciding metric is clearly worse, by more than the tolerance.
- `worse`, if a segment has clearly lost far more than the tolerance, or if the recall of a class has clearly
  dropped to under half in a model without a positive class (see `segments`).
- `unknown`, if there is a reason to distrust the metrics. The candidate's answer may never vary, the models
  may differ far more on the calls without a label, or another output may have changed (see `doubts`). A
  candidate may also gain in one deciding metric and seem to lose over 5 points or 5% in another.
- `better`, if a deciding metric is clearly better, by more than the tolerance.
- `same`, if each deciding metric's 95% interval lies within the tolerance, or if all answers were identical
  in at least 3 / tolerance calls.
- `unknown` in every other case.

"Clearly" is stricter than the 95% interval that is shown. There are several ways to be worse, and together
they may call an equal model worse only 5% of the time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from inferlog.pipeline.compare.estimates import LOSSES, METRICS_ALPHA, MIN_CALLS, Difference
from inferlog.pipeline.compare.failures import Failures
from inferlog.pipeline.compare.segments import Segment
from inferlog.pipeline.evaluation.rule import Task
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.report.formatting import number, percent

Verdict = Literal["better", "worse", "same", "unknown"]
DECIDING: dict[Task, tuple[str, ...]] = {
    "classes": ("accuracy", "f1"),
    "scores": ("roc_auc", "accuracy", "f1"),
    "numbers": ("mae", "rmse"),
    "ranking": ("ndcg",),
}
# It decides only where the others show no difference, since a better model may well be less calibrated.
TIEBREAK = "log_loss"
_MAX_TRADE_OFF = 0.05  # the most that a better candidate may seem to lose in another deciding metric
_NAMES = {"roc_auc": "ROC AUC", "log_loss": "log loss", "recall_at_k": "recall at k"}
_NAMES |= {name: name.upper() for name in ("f1", "mae", "rmse", "ndcg", "mrr")}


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
    caveats: Sequence[str] = ()  # clauses on changes that the metrics don't show, which rule out `same`
    doubts: Sequence[str] = ()  # clauses on graver ones, which rule out `better` too

    def verdict(self) -> tuple[Verdict, str]:
        """Return the verdict and its sentence."""
        alpha = METRICS_ALPHA / max(len(self.deciding) + bool(self.tiebreak), 1)
        sides = [(one, one.side(self.tolerance, alpha)) for one in self.deciding]
        caveats, doubts = list(self.caveats), list(self.doubts)
        if self.tiebreak and (side := self.tiebreak.side(self.tolerance, alpha)):
            if not any(side for _, side in sides):
                sides.append((self.tiebreak, side))
            elif side < 0:
                caveats.append(_moved(self.tiebreak))
        better, worse = ([one for one, side in sides if side == wanted] for wanted in (1, -1))
        if why := self._why_worse(worse):
            overall = "over all rows " if why.startswith(" where") else ""
            although = f", although {overall}{_moved(better[0])}" if better else ""
            return "worse", f"The candidate is worse{why}{although}."
        if better:
            doubts += (_moved(one) for one in self.deciding if -one.gain > one.tolerated(_MAX_TRADE_OFF))
        but = " and ".join([*doubts, *caveats])
        finding = _moved(better[0]) if better else self._why_same()
        if finding and (doubts or (but and not better)):
            return "unknown", f"It is unknown which is better: {finding}, but {but}."
        if better:
            return "better", f"The candidate is better: {finding}{f', although {but}' if but else ''}."
        if finding:
            return "same", f"The candidate is the same: {finding}."
        also = f" Also, {but}." if but else ""
        return "unknown", f"It is unknown which is better: {self._why_unknown()}.{also}"

    def _why_worse(self, worse: list[Difference]) -> str | None:
        if self.failures.are_new:
            return f": it {self.failures}"
        if worse:
            return f": {_moved(worse[0])}"
        if segment := next((one for one in self.segments if one.is_worse), None):
            share = percent(segment.share)
            return f" where {segment.condition}, which is {share} of the rows: {_moved(segment.difference)}"
        return None

    def _why_same(self) -> str | None:
        calls = self.failures.calls - self.failures.count
        # By the rule of three: if none of n calls differs, hardly more than 3 in n of all calls would.
        if self.is_identical and calls * self.tolerance >= 3 - 1e-9:
            return f"it gave the current model's value in all {calls:,} calls"
        if self.deciding and all(one.is_within(self.tolerance) for one in self.deciding):
            names = " and ".join(", ".join(name_of(one.name) for one in self.deciding).rsplit(", ", 1))
            return f"any difference in {names} is within the tolerance of {self.tolerance:g}"
        return None

    def _why_unknown(self) -> str:
        if self.is_identical:
            few = counted(self.failures.calls - self.failures.count, "call is", "calls are")
            return f"they gave the same answers, but {few} too few to show that they always do"
        if not (unsure := [one for one in self.deciding if not one.is_within(self.tolerance)]):
            share = (
                "" if self.agreement is None else f"they agree on {percent(self.agreement)} of the rows, and "
            )
            return share + ("labels decide nothing here" if self.doubts else "no labels say which is right")
        first = max(unsure, key=lambda one: abs(one.gain) / (one.error or math.inf))
        if first.calls < MIN_CALLS:
            return f"{_moved(first)}, but fewer than {MIN_CALLS} calls prove nothing"
        if abs(first.gain) <= first.margin():
            return f"{_moved(first)}, which is too little evidence for a difference, or for none"
        if abs(first.gain) <= first.tolerated(self.tolerance):
            return f"{_moved(first)}, which may or may not be within the tolerance of {self.tolerance:g}"
        return f"{_moved(first)}, and chance alone may move one of several metrics that far"


def name_of(metric: str) -> str:
    return _NAMES.get(metric, metric)


def figure(metric: str, value: float, spread: float = 0, sign: str = "") -> str:
    """Return a metric's value, or with the `sign` "+" a difference in it."""
    if metric not in LOSSES:
        return f"{value:{sign}.4f}".replace("-0.0000", f"{sign}0.0000")
    return (sign if value >= 0 else "") + number(value, spread)


def interval_text(one: Difference) -> str:
    return " to ".join(figure(one.name, end, sign="+") for end in one.interval)


def values_text(one: Difference) -> tuple[str, str]:
    """Return both models' values, with enough digits to show their difference."""
    spread = abs(one.difference)
    return figure(one.name, one.current, spread), figure(one.name, one.candidate, spread)


def _moved(one: Difference) -> str:
    current, candidate = values_text(one)
    course = f"stays at {current}" if current == candidate else f"goes from {current} to {candidate}"
    return f"{name_of(one.name)} {course} (95% interval of the difference: {interval_text(one)})"
