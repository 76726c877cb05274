"""Measures how far apart two summaries are, and how far they must be for that to be a change.

Each `of_` function compares a period (`now`) with its usual ones (`before`) and returns an Effect. The
effect's floor is the larger of `least`, the smallest size that matters, and the size that chance alone
would pass with the probability `alpha` in samples this small.
"""

import math
from functools import cache
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from inferlog.pipeline.report.summaries import Floats, Mix, Share, Sketch, Summary


class Effect(NamedTuple):
    """The size of a difference, and the floor that it must reach to be a change."""

    size: float
    floor: float
    sign: int = 0  # 1 for up and -1 for down, where a change has such a direction

    @property
    def is_change(self) -> bool:
        return self.size >= self.floor


def _gaps(one: Sketch, other: Sketch) -> Floats:
    points = np.concatenate((one.values, other.values))
    return one.up_to(points) - other.up_to(points)


def ks_distance(one: Sketch, other: Sketch) -> float:
    """Return the Kolmogorov-Smirnov distance: the largest gap between the cumulative distributions."""
    return float(np.abs(_gaps(one, other)).max())


def total_variation(one: Mix, other: Mix) -> float:
    """Return the share of rows that would have to change their value. Both mixes name the same values."""
    gaps = [abs(one.share(value).value - other.share(value).value) for value in one.weights]
    return (sum(gaps) + abs(one.others.value - other.others.value)) / 2


def cohens_h(one: Share, other: Share) -> float:
    """Return the gap between two shares, on a scale where 0% to 1% is as far as 50% to 60%."""
    return 2 * abs(math.asin(math.sqrt(one.value)) - math.asin(math.sqrt(other.value)))


def g_statistic(share: Any, n: Any, other: Any, m: Any) -> Floats:
    """Return the G statistic for two shares of n and m rows being equal, or for arrays of them.

    Unlike a z-test, it holds for shares near 0.
    """
    both = (share * n + other * m) / (n + m)
    cells = ((n, share, both), (n, 1 - share, 1 - both), (m, other, both), (m, 1 - other, 1 - both))
    terms = (
        size * seen * np.log(np.maximum(seen, 1e-300) / np.maximum(due, 1e-300)) for size, seen, due in cells
    )
    return np.asarray(2 * np.maximum(sum(terms), 0))


def _z_of_shares(one: Share, other: Share) -> float:
    return math.sqrt(g_statistic(one.value, one.n, other.value, other.n))


@cache
def critical_z(alpha: float) -> float:
    return -NormalDist().inv_cdf(alpha / 2)


def chance_gap(one: Summary, other: Summary, alpha: float) -> float:
    """Return the KS distance that two samples of one distribution pass with the probability alpha."""
    return math.sqrt(math.log(2 / alpha) / 2 * (1 / one.n + 1 / other.n))


def _floored(gap: float, least: float, z: float, alpha: float) -> Effect:
    """Return the effect of a gap, up or down, that is `z` standard errors wide."""
    floor = max(least, abs(gap) * critical_z(alpha) / z) if z > 0 else math.inf
    return Effect(abs(gap), floor, int(np.sign(gap)))


def of_shares(now: Share, before: Share, least: float, alpha: float) -> Effect:
    size = cohens_h(now, before)
    by_count = critical_z(alpha) * math.sqrt(1 / now.n + 1 / before.n)
    if size < least / 2:
        return Effect(size, max(least, by_count))
    return _floored(math.copysign(size, now.value - before.value), least, _z_of_shares(now, before), alpha)


def of_numbers(now: Sketch, before: Sketch, least: float, alpha: float) -> Effect:
    """Compare two distributions by KS distance. One that only spreads or narrows has no direction."""
    gaps = _gaps(now, before)
    up, down = float(-gaps.min()), float(gaps.max())
    sign = (up > 4 * down) - (down > 4 * up)
    return Effect(max(down, up), max(least, chance_gap(now, before, alpha)), sign)


def of_mixes(now: Mix, before: Mix, least: float, alpha: float) -> Effect:
    """Compare two mixes by total variation. The floor grows with the values, unless one clearly moved."""
    size, both = total_variation(now, before), Mix.pooled([now, before])
    shares = [both.share(value).value for value in both.weights] + [both.others.value]
    usual = sum(math.sqrt(p * (1 - p) * (1 / now.n + 1 / before.n) / math.tau) for p in shares)
    floor = usual + chance_gap(now, before, alpha)
    if least / 2 < size < floor:
        for value in now.weights:
            one, other = now.share(value), before.share(value)
            if abs(one.value - other.value) >= least / 2:
                z = _z_of_shares(one, other)
                floor = min(floor, _floored(size, least, z, alpha / len(shares)).floor)
    return Effect(size, max(least, floor))


def log_ratio(now: float, before: float) -> float:
    return math.log(max(now, 1e-12) / max(before, 1e-12))


def of_counts(now: float, usual: float, days: int, weight: float, least_ratio: float, alpha: float) -> Effect:
    """Compare a number of calls with the usual one of `days` days. Each logged call stands for `weight`."""
    seen, expected = now / weight, usual / weight
    z = 2 * abs(math.sqrt(seen + 3 / 8) - math.sqrt(expected + 3 / 8)) / math.sqrt(1 + 1 / days)
    return _floored(log_ratio(seen + 1, expected + 1), math.log(least_ratio), z, alpha)
