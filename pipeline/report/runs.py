"""Finds the runs of periods in which the mean of a loss was higher than usual.

A few hundred labels a day, or one segment's share of them, are too few to judge a day alone. So the periods
are first cut into stretches of one level each (circular binary segmentation), and those are compared.

`Sums` is an array whose first axis has the sums of w, w², w·x and w·x², for rows of weight w and loss x.
Its second axis, if it has one, goes over periods.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from inferlog.pipeline.report.changes import GAINED, UP, USUAL_PERIODS, Change
from inferlog.pipeline.report.measures import Effect, critical_z, g_statistic
from inferlog.pipeline.report.periods import Period
from inferlog.pipeline.report.summaries import Floats
from inferlog.schemas.calls.times import DAY_MS

Sums = Floats
_RECOVERED = 2.5  # standard errors by which a stretch must be better than a run, to end it
_LIKELY_START = 6  # the most that z² may lose if a run is taken to start a period or two away


def mean_of(sums: Sums) -> Floats:
    """Return the mean loss, or NaN where there are no rows."""
    with np.errstate(all="ignore"):
        return np.asarray(sums[2] / sums[0])


def size_of(sums: Sums) -> Floats:
    """Return the effective number of rows, as `Summary.n` does."""
    with np.errstate(all="ignore"):
        return np.where(sums[1] > 1e-6, sums[0] ** 2 / sums[1], 0)


@dataclass(frozen=True)
class Scale:
    """How two means of a loss are compared, and the smallest gap between them that matters.

    `cohens_h` is for losses from 0 to 1, `log_ratio` for amounts, and `logs` for logarithms of amounts.
    """

    measure: Literal["cohens_h", "log_ratio", "logs"]
    least: float

    def compare(self, now: Sums, before: Sums) -> tuple[Floats, Floats]:
        """Return the gap, and how many standard errors wide it is. Both are 0 where a side has no rows."""
        with np.errstate(all="ignore"):
            n, m, mean, was = size_of(now), size_of(before), mean_of(now), mean_of(before)
            variances = now[3] / now[0] - mean * mean, before[3] / before[0] - was * was
            if self.measure == "cohens_h":
                mean, was = mean.clip(0, 1), was.clip(0, 1)
                gap = 2 * (np.arcsin(np.sqrt(mean)) - np.arcsin(np.sqrt(was)))
                # A loss between 0 and 1 varies less than one that is always 0 or 1.
                spread = np.maximum(variances[0] / (mean - mean * mean), variances[1] / (was - was * was))
                squared = g_statistic(mean, n, was, m) / np.fmin(spread, 1).clip(0.25)
            else:
                if self.measure == "log_ratio":
                    variances = variances[0] / (mean * mean), variances[1] / (was * was)
                    mean, was = np.log(mean.clip(1e-12)), np.log(was.clip(1e-12))
                gap, freedom = mean - was, np.minimum(n, m) - 1
                t_squared = gap * gap / (np.fmax(np.fmax(*variances), 0.01) * (1 / n + 1 / m))
                squared = freedom * np.log1p(t_squared / freedom)  # Student's t, as a normal score
            has_rows = (n > 0) & (m > 0)
            return np.where(has_rows, gap, 0), np.where(
                has_rows & (squared > 0), np.sign(gap) * squared**0.5, 0
            )

    def between(self, sums: Sums, some: list[int], others: list[int]) -> tuple[float, float]:
        """Return the gap and the z of some periods of a series against others."""
        gap, z = self.compare(sums[:, some].sum(1), sums[:, others].sum(1))
        return float(gap), float(z)


def z_for_runs(alpha: float, periods: int) -> float:
    """Return the z that chance exceeds with the probability alpha in any run of this many periods."""
    return critical_z(2 * alpha / (periods * (periods + 1) / 2))


@dataclass
class RunFinder:
    """Finds the runs in one series of sums that are at least `z` standard errors worse than usual."""

    periods: list[Period]
    sums: Sums
    scale: Scale
    z: float

    def changes(self) -> list[Change]:
        """Return the runs. Each is compared with the baseline, or else with unchanged periods before it."""
        filled = np.flatnonzero(self.sums[0] > 0).tolist()
        is_fixed = self.periods[0].is_baseline
        usual = [at for at in filled if self.periods[at].is_baseline]
        changes: list[Change] = []
        last: list[int] = []
        for level in self._levels(filled):
            if not (stretch := [at for at in level if not self.periods[at].is_baseline]):
                continue
            before, last = last, stretch
            if changes and not (current := changes[-1]).is_over:
                if self._is_further_step(stretch, current, before):
                    changes.append(self._change(stretch, current.during[-USUAL_PERIODS:]))
                elif self._goes_on(stretch, current, usual):
                    current.during += stretch
                    continue
                current.is_over, current.has_next = True, changes[-1] is not current
                if current.has_next:
                    continue
            side = 0 if self._is_weekly(stretch, usual) else self._side(stretch, usual)
            if side == UP:
                changes.append(self._change(stretch, usual))
            elif not is_fixed and (not side or len(stretch) >= GAINED):
                usual = (stretch if side else usual + stretch)[-USUAL_PERIODS:]
        return changes

    def _compare(self, some: list[int], others: list[int]) -> tuple[float, float]:
        return self.scale.between(self.sums, some, others)

    def _levels(self, indexes: list[int]) -> list[list[int]]:
        """Cut out the stretch that differs most from the rest, if it clearly does, and go on in each part."""
        if len(indexes) < 2:
            return [indexes]
        running = np.pad(self.sums[:, indexes].cumsum(1), ((0, 0), (1, 0)))
        starts, stops = np.triu_indices(len(indexes) + 1, 1)
        inside = running[:, stops] - running[:, starts]
        gap, z = self.scale.compare(inside, running[:, -1:] - inside)
        z = abs(z) * (abs(gap) >= self.scale.least / 2) * (stops - starts < len(indexes))
        if z[best := z.argmax()] < self.z:
            return [indexes]
        parts = indexes[: starts[best]], indexes[starts[best] : stops[best]], indexes[stops[best] :]
        return [level for part in parts if part for level in self._levels(part)]

    def _side(self, stretch: list[int], usual: list[int]) -> int:
        """Return UP or DOWN if the stretch clearly differs from the usual periods, and else 0."""
        gap, z = self._compare(stretch, usual)
        is_clear = abs(gap) >= self.scale.least and abs(z) >= self.z * self._unrest(usual)
        return int(np.sign(gap)) if is_clear else 0

    def _unrest(self, usual: list[int]) -> float:
        """Return how many times more the usual periods differ among themselves than chance explains."""
        if (freedom := len(usual) - 1) < 3:
            return 1
        each = self.sums[:, usual]
        _, z = self.scale.compare(each, each.sum(1, keepdims=True) - each)
        squares = np.sort(z * z)[:-1].sum()  # one odd day doesn't make a restless model
        return max(1, math.sqrt(squares / (freedom + 2 * math.sqrt(2 * freedom))))

    def _goes_on(self, stretch: list[int], change: Change, usual: list[int]) -> bool:
        eased, z = self._compare(change.during, stretch)
        is_nearer = eased < self._compare(stretch, change.usual)[0]
        return is_nearer or z < _RECOVERED or self._side(stretch, usual) == UP

    def _is_further_step(self, stretch: list[int], change: Change, before: list[int]) -> bool:
        """Return whether a second, sudden change lies on top of this one. Slow growth is not a new one."""
        if len(change.during) < GAINED or self._side(stretch, change.during[1:]) != UP:
            return False
        sudden = self._compare(stretch[:1], before[-1:])[0] >= self.scale.least
        return sudden and not self._is_weekly(stretch, change.during)

    def _is_weekly(self, stretch: list[int], usual: list[int]) -> bool:
        """Return whether a weekend is just like other weekends, or some weekdays like other weekdays."""
        periods = self.periods
        weekends = sum(periods[at].is_weekend for at in stretch) / len(stretch)
        if len(stretch) > 5 or 1 / 3 < weekends < 1 / 2 or not usual:
            return False
        is_weekend, gap = weekends >= 1 / 2, abs(self._compare(stretch, usual)[0])
        peers = [at for at in usual if periods[at].is_weekend == is_weekend]
        if not peers:  # the first of its kind: the next week tells, if the days between were as usual
            week = [
                at
                for at in range(stretch[-1] + 1, len(periods))
                if periods[at].start <= periods[stretch[-1]].start + 7 * DAY_MS and self.sums[0, at]
            ]
            peers = [at for at in week if periods[at].is_weekend == is_weekend]
            between = [at for at in week if at not in peers]
            if not (peers and between) or abs(self._compare(between, usual)[0]) > gap / 2:
                return False
        return abs(self._compare(stretch, peers)[0]) < gap / 2

    def _change(self, stretch: list[int], usual: list[int]) -> Change:
        gap, z = self._compare(stretch, usual)
        first, starts = stretch[0], set[int]()
        for start in range(max(first - 2, 1), min(first + 2, stretch[-1]) + 1):
            earlier = [at for at in usual if at < start] + [at for at in stretch if at < start]
            if self._compare(list(range(start, stretch[-1] + 1)), earlier)[1] ** 2 >= z * z - _LIKELY_START:
                starts.add(start)
        _, so_far = self.scale.compare(self.sums[:, stretch].cumsum(1), self.sums[:, usual].sum(1)[:, None])
        confirmed = stretch[int(np.argmax(so_far >= min(self.z, so_far[-1])))]
        return Change(stretch, usual, Effect(gap, self.scale.least, UP), False, frozenset(starts), confirmed)
