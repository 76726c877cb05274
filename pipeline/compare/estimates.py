"""The difference between two models in a metric, with a paired interval in which a call is the unit.

Each metric is a smooth function of the rows' weights. A row's influence is its weight times the derivative
by that weight, and the variance of a metric is the sum of the squared influences: the delta method. For a
paired interval the two models' influences are subtracted, and then added up within each call. For ROC AUC
on single rows this is DeLong's test. A test holds the values to those of `evaluate`.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from inferlog.pipeline.report.summaries import Floats

LOSSES = ("log_loss", "mae", "rmse")  # lower is better, and a tolerance is a share of the current value
# An equal model is called worse at most 5% of the time, which metrics, segments and failures share.
METRICS_ALPHA, SEGMENTS_ALPHA, FAILURES_ALPHA = 0.035, 0.01, 0.005
MIN_CALLS = 10  # from fewer, nothing is concluded
_SPREAD_OF_RANKS = 0.25  # about the standard deviation of a row's share of the other class that it outscores
# Which of the rows a figure is of.
Rows = np.ndarray | slice
ALL = slice(None)


class Estimate(NamedTuple):
    value: float  # NaN where the metric is undefined
    influence: Floats
    step: float  # by how much the value would move if the model answered one more row otherwise


# Takes which rows count, and their weights.
Metric = Callable[[Rows, Floats], Estimate]


def _share_of_one(weights: np.ndarray) -> float:
    """Return one over Kish's effective number of rows."""
    return float(weights @ weights / weights.sum() ** 2) if weights.any() else 1.0


def mean(values: Floats, is_loss: bool = False) -> Metric:
    """Return the weighted mean of these values as a metric. A row that has NaN doesn't count."""

    def estimate(rows: Rows, weights: Floats) -> Estimate:
        own = values[rows]
        weights, own = np.where(np.isnan(own), 0, weights), np.nan_to_num(own)
        if not (whole := weights.sum()):
            return Estimate(math.nan, weights, 1)
        value = float(weights @ own / whole)
        return Estimate(
            value, weights * (own - value) / whole, _share_of_one(weights) * (value if is_loss else 1)
        )

    return estimate


def root_mean_square(values: Floats) -> Metric:
    of_squares = mean(values * values)

    def estimate(rows: Rows, weights: Floats) -> Estimate:
        squared, influence, step = of_squares(rows, weights)
        value = math.sqrt(squared)
        return Estimate(value, influence / (2 * value or 1), step * value)

    return estimate


def of_classes(name: str, truth: np.ndarray, predicted: np.ndarray, positive: int | None) -> Metric:
    """Return precision, recall or F1: of the positive class, or else the mean over the classes that occur."""
    # Each is the hits over a blend of the rows that were claimed for a class and those that are of it.
    of_claimed = {"precision": 1, "recall": 0, "f1": 0.5}[name]
    count = int(max(truth.max(), predicted.max(), positive or 0)) + 1

    def estimate(rows: Rows, weights: Floats) -> Estimate:
        actual, claimed = truth[rows], predicted[rows]

        def by_class(values: Floats) -> tuple[np.ndarray, np.ndarray]:
            return np.bincount(claimed, values, count), np.bincount(actual, values, count)

        def blended(values: Floats) -> np.ndarray:
            claims, actuals = by_class(values)
            return np.asarray(of_claimed * claims + (1 - of_claimed) * actuals)

        is_hit, bases = actual == claimed, blended(weights)
        counts = np.add(*by_class(weights)) > 0 if positive is None else np.arange(count) == positive
        if positive is not None and not bases[positive]:
            return Estimate(math.nan, 0 * weights, 1)
        per_base = np.divide(counts / counts.sum(), bases, out=np.zeros(count), where=bases > 0)
        ratios = np.divide(
            np.bincount(actual, weights * is_hit, count), bases, out=np.zeros(count), where=bases > 0
        )
        costs = ratios * per_base
        gains = is_hit * per_base[actual] - of_claimed * costs[claimed] - (1 - of_claimed) * costs[actual]
        steps = np.divide(blended(weights * weights) * per_base, bases, out=np.zeros(count), where=bases > 0)
        return Estimate(float(ratios[counts].mean()), weights * gains, float(steps.max()))

    return estimate


def roc_auc(columns: Callable[[], Iterable[tuple[np.ndarray, Floats]]]) -> Metric:
    """Return the mean ROC AUC of classes. `columns` gives for each which rows are of it, and its scores."""

    def estimate(rows: Rows, weights: Floats) -> Estimate:
        areas, influence, step = [], np.zeros(len(weights)), 0.0
        for is_own, scores in ((is_own[rows], scores[rows]) for is_own, scores in columns()):
            scored = np.where(np.isnan(scores), 0, weights)
            own, other = scored * is_own, scored * ~is_own
            if not (own.any() and other.any()):
                continue
            levels = np.unique(scores, return_inverse=True)[1]
            owns, others = np.bincount(levels, own) / own.sum(), np.bincount(levels, other) / other.sum()
            beats, beaten = others.cumsum() - others / 2, 1 - owns.cumsum() + owns / 2
            areas.append(area := float(owns @ beats))
            influence += own / own.sum() * (beats[levels] - area) + other / other.sum() * (
                beaten[levels] - area
            )
            step = max(step, _SPREAD_OF_RANKS * _share_of_one(own), _SPREAD_OF_RANKS * _share_of_one(other))
        count = len(areas) or math.nan
        return Estimate(sum(areas) / count, influence / count, step / count)

    return estimate


@dataclass(frozen=True)
class Difference:
    """How the candidate differs from the current model in one metric."""

    name: str
    current: float
    candidate: float
    error: float  # the standard error of the difference
    calls: float  # Kish's effective number

    @property
    def difference(self) -> float:
        return self.candidate - self.current

    @property
    def gain(self) -> float:
        """The difference, with the sign that makes it positive if the candidate is better."""
        return -self.difference if self.name in LOSSES else self.difference

    def margin(self, alpha: float = 0.025) -> float:
        """Return how far chance alone takes the difference to one side, but in a share `alpha` of trials."""
        return float(self.error * special.stdtrit(max(self.calls - 1, 1), 1 - alpha))

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the difference, cut to what the metric can reach."""
        most = math.inf if self.name in LOSSES else 1
        return max(self.difference - self.margin(), -most), min(self.difference + self.margin(), most)

    def tolerated(self, tolerance: float) -> float:
        """Return the largest difference that counts as none."""
        return tolerance * (self.current if self.name in LOSSES else 1)

    def side(self, tolerance: float, alpha: float) -> int:
        """Return 1 if the candidate is clearly better and by more than the tolerance, -1 if worse, or 0."""
        is_clear = abs(self.gain) > max(self.margin(alpha), self.tolerated(tolerance))
        return int(math.copysign(1, self.gain)) if is_clear and self.calls >= MIN_CALLS else 0

    def is_within(self, tolerance: float) -> bool:
        """Return whether all of the interval counts as no difference."""
        return self.calls >= MIN_CALLS and max(map(abs, self.interval)) <= self.tolerated(tolerance)


@dataclass(frozen=True)
class Paired:
    """The rows that both models answered, and each metric of the current model and of the candidate."""

    weights: Floats
    units: np.ndarray  # the number of each row's call, from 0
    metrics: dict[str, tuple[Metric, Metric]]

    def estimates(self, name: str, rows: Rows = ALL) -> list[Estimate]:
        return [metric(rows, self.weights[rows]) for metric in self.metrics[name]]

    def difference(self, name: str, rows: Rows = ALL) -> Difference | None:
        """Return the difference in a metric on these rows, or None if it is undefined for either model."""
        current, candidate = self.estimates(name, rows)
        if not math.isfinite(current.value + candidate.value):
            return None
        units, weights = self.units[rows], self.weights[rows]

        def variance(influence: Floats) -> float:
            return float(np.square(np.bincount(units, influence)).sum())

        calls = 1 / _share_of_one(np.bincount(units, weights))
        # How many rows count as one, since those of a call tend to be right or wrong together.
        apart = sum(float(one.influence @ one.influence) for one in (current, candidate))
        together = variance(current.influence) + variance(candidate.influence)
        design_effect = max(together / apart, 1) if apart else 1 / _share_of_one(weights) / calls
        # Where the models differ in few rows or none, the rows alone would claim too much. So one call is
        # imagined in favour of each model, as Bonett and Price (2012) do for paired proportions.
        imagined = 2 * (design_effect * max(current.step, candidate.step)) ** 2
        seen = variance(candidate.influence - current.influence) * calls / max(calls - 1, 1)
        return Difference(name, current.value, candidate.value, math.sqrt(seen + imagined), round(calls, 6))
