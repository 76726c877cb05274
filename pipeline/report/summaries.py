"""Small summaries of a period's rows. They are weighted for sampling, and can be pooled over periods.

A value or a prediction's error beyond LARGEST counts as LARGEST. A number that no double holds, such as
1e999, never gets here: the table rescues it, and it becomes a `type` finding.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
POINTS = 250  # of a sketch, whose ranks are then right to 0.2%
# A larger number counts as this one, so that sums, squares and chart axes stay finite.
LARGEST = 1e100


@dataclass(slots=True)
class Summary(ABC):
    """What every summary knows: how many rows it stands for."""

    whole: float  # the sum of the rows' weights
    squares: float  # and of their squares

    @property
    def n(self) -> float:
        """Kish's effective sample size: the number of equally weighted rows that would tell as much."""
        return self.whole**2 / self.squares if self.squares else 0.0

    @classmethod
    @abstractmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        """Return the summary of all the parts' rows together."""


def _totals(parts: Sequence[Summary]) -> tuple[float, float]:
    return sum(one.whole for one in parts), sum(one.squares for one in parts)


@dataclass(slots=True)
class Share(Summary):
    """The share of rows that have some property. `part` is their weight."""

    part: float

    @property
    def value(self) -> float:
        return min(self.part / self.whole, 1.0) if self.whole else 0.0

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        return cls(*_totals(parts), sum(one.part for one in parts))


@dataclass(slots=True)
class Mix(Summary):
    """The weight of each common value of a category. What is left of `whole` belongs to all other values."""

    weights: dict[str, float]

    def share(self, value: str) -> Share:
        return Share(self.whole, self.squares, self.weights.get(value, 0.0))

    @property
    def others(self) -> Share:
        return Share(self.whole, self.squares, max(self.whole - sum(self.weights.values()), 0.0))

    def only(self, values: Sequence[str]) -> "Mix":
        """Return the mix with exactly these values, and all the rest among the others."""
        return Mix(self.whole, self.squares, {value: self.weights.get(value, 0.0) for value in values})

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        weights: dict[str, float] = {}
        for one in parts:
            for value, weight in one.weights.items():
                weights[value] = weights.get(value, 0.0) + weight
        return cls(*_totals(parts), weights)


@dataclass(slots=True)
class Sketch(Summary):
    """A distribution as sorted, weighted numbers: every row's if there are few, else POINTS quantiles."""

    values: Floats
    weights: Floats

    @classmethod
    def of(cls, values: Floats, weights: Floats, squares: float) -> Self:
        """Return the sketch of unsorted values."""
        whole = float(weights.sum())
        if len(values) > POINTS and weights.min() == weights.max():  # a plain sort is many times faster
            if len(values) > 1.5 * len(_DRAWN):
                values = values[(_DRAWN * len(values)).astype(np.int64)]
            kept = np.sort(values)[(_RANKS * len(values)).astype(np.int64)].clip(-LARGEST, LARGEST)
            return cls(whole, squares, kept, np.broadcast_to(whole / POINTS, POINTS))
        order = np.argsort(values)
        return cls(whole, squares, values[order].clip(-LARGEST, LARGEST), weights[order]).thinned()

    def thinned(self) -> Self:
        """Return the sketch with at most POINTS values."""
        if len(self.values) <= POINTS:
            return self
        weights = np.broadcast_to(self.whole / POINTS, POINTS)
        return type(self)(self.whole, self.squares, self.quantiles(_RANKS), weights)

    def quantiles(self, ranks: Floats | Sequence[float]) -> Floats:
        reached = np.cumsum(self.weights)
        return np.asarray(self.values[np.searchsorted(reached, np.multiply(ranks, reached[-1]))])

    def quantile(self, rank: float) -> float:
        return float(self.quantiles([rank])[0])

    def up_to(self, limits: Floats | Sequence[float]) -> Floats:
        """Return the share of the weight at or below each limit."""
        reached = np.concatenate(([0.0], np.cumsum(self.weights)))
        return np.asarray(reached[np.searchsorted(self.values, limits, "right")] / reached[-1])

    def shares_of(self, values: Floats) -> Floats:
        """Return the share of the weight at exactly each value."""
        return self.up_to(values) - self.up_to(np.nextafter(values, -np.inf))

    def outside(self, low: float, high: float) -> Share:
        """Return the share of the weight below `low` or above `high`."""
        beyond = self.weights[(self.values < low) | (self.values > high)]
        return Share(self.whole, self.squares, float(beyond.sum()))

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        values = np.concatenate([np.empty(0), *(one.values for one in parts)])
        weights = np.concatenate([np.empty(0), *(one.weights for one in parts)])
        order = np.argsort(values)
        return cls(*_totals(parts), values[order], weights[order])


_RANKS = (np.arange(POINTS) + 0.5) / POINTS
# Of more values, only these places are sorted: one by chance from each stretch, so that no rhythm shows.
_DRAWN = (np.arange(20_000) + np.random.default_rng(0).random(20_000)) / 20_000
