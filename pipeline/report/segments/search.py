"""Searches one or two conditions at a time for the segments in which a loss rose while it held elsewhere.

Every single condition is screened at once from running sums. Second conditions are screened inside the most
promising ones, as SliceLine does. The best are then judged one by one, like the model as a whole. Each
condition has its part of the chance of a false alarm, whether or not the search got as far as trying it.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from inferlog.pipeline.report.changes import Change
from inferlog.pipeline.report.periods import Period
from inferlog.pipeline.report.profiles import MIN_CALLS
from inferlog.pipeline.report.runs import RunFinder, Scale, Sums, mean_of, size_of, z_for_runs
from inferlog.pipeline.report.segments.sample import Column, Condition, Sample
from inferlog.pipeline.report.summaries import Floats

_MAX_SEGMENTS = 5
_PARENTS, _CANDIDATES = 10, 30
_AT_ONCE = 8  # columns that are screened together, which saves calls and bounds the memory
_MAX_SHARE = 0.8  # of the rows; a larger segment is the model as a whole
_MAX_REST = 1 / 3  # how far the other rows may have moved, beside the segment
_OPEN_END = 4  # how much less a range may explain, if it then has no limit at one end
# A rough z that a condition needs to be tested in full. A weak single one may be the parent of a clear pair.
_ROUGH_Z_OF_SINGLE, _ROUGH_Z_OF_PAIR = 2, 3
_MAX_BLOCKS = 32  # a longer report is screened in blocks of several periods
_LENGTHS = (1, 2, 3, 5, 8, 13, 21)  # of the runs that are screened, beside those that last to the end
Conditions = tuple[Condition, ...]


@dataclass
class Segment:
    """Rows that got worse during a run of periods."""

    conditions: Conditions
    change: Change
    sums: Sums  # its own; before a new segment came, those of the rows that it is compared with
    rest: Sums
    before_new: np.ndarray  # for each period, whether the segment was yet to come
    margin: float  # by how much its z² passes the one that it needs

    @property
    def is_new(self) -> bool:
        return bool(self.before_new[self.change.usual].all())

    @property
    def share(self) -> float:
        """Its share of the rows, during its run."""
        own, rest = (one[0, self.change.during].sum() for one in (self.sums, self.rest))
        return float(own / (own + rest))


class Search:
    """The search in one loss of a sample. `alpha` is its chance of a false alarm."""

    def __init__(
        self, sample: Sample, loss: Floats, repeats: float, periods: list[Period], scale: Scale, alpha: float
    ) -> None:
        self._sample, self._periods, self._scale, self._alpha = sample, periods, scale, alpha
        self._usable = ~np.isnan(loss)
        weights, loss = sample.weights, np.nan_to_num(loss)
        self._weights, self._repeats, self._loss = weights, repeats, loss
        # The baseline is one block, and the last block ends with the report.
        baseline = sum(period.is_baseline for period in periods)
        size = math.ceil((len(periods) - baseline) / _MAX_BLOCKS)
        blocks = (np.arange(len(periods)) - len(periods)) // size
        blocks[:baseline] = blocks[baseline] - 1
        self._block, self._blocks = (blocks - blocks[0])[sample.periods], int(blocks[-1] - blocks[0]) + 1
        runs = {
            (start, min(start + n, self._blocks)) for start in range(1, self._blocks) for n in (*_LENGTHS, 99)
        }
        self._starts, self._stops = np.array(sorted(runs), int).reshape(-1, 2).T
        self._usual_stops = np.ones_like(self._starts) if baseline else self._starts

    def segments(self) -> list[Segment]:
        """Return the segments, the clearest first. Rows that one explains are no evidence for the next."""
        if not len(self._starts) or self._usable.sum() < 2 * MIN_CALLS:
            return []
        rows = np.flatnonzero(self._usable)
        whole = self._terms(rows).totals(self._block[rows], self._blocks)[..., None]
        singles = self._screen((), whole)
        parents = [found for _, found, is_new in singles if not is_new][:_PARENTS]
        pairs = [one for parent in parents for one in self._screen(parent, whole)]
        ranked = sorted(singles + pairs, key=lambda one: self._needs(one[1]) - one[0])
        left = [found for z, found, _ in ranked[:_CANDIDATES] if z >= 0.8 * self._needs(found)]
        segments: list[Segment] = []
        everything = self._usable
        for _ in range(_MAX_SEGMENTS):
            if not (judged := [one for conditions in left for one in self._judged(conditions)]):
                break
            best = self._refined(self._widened(max(judged, key=lambda one: one.margin)))
            own = everything & self.rows(best.conditions) & np.isin(self._sample.periods, best.change.during)
            is_own = 2 * self._usable[own].sum() > own.sum()  # and not what an earlier one left at its edge
            if is_own and (measured := self._measured(best, everything)).share <= _MAX_SHARE:
                segments.append(measured)
            self._usable = self._usable & ~own
            left = list(dict.fromkeys(one.conditions for one in judged))
        return segments

    def rows(self, conditions: Conditions) -> np.ndarray:
        """Return which rows of the sample meet the conditions."""
        return np.asarray(np.logical_and.reduce([np.ones_like(self._usable), *(c.rows for c in conditions)]))

    def _terms(self, rows: np.ndarray) -> "_Terms":
        return _Terms(self._weights[rows], self._loss[rows], self._repeats)

    def _needs(self, conditions: Conditions) -> float:
        """Return the z that a segment needs. Half of alpha is for single conditions, and half for pairs."""
        choices = math.prod(len(self._sample.columns) * len(one.column.ranges[0]) for one in conditions)
        return z_for_runs(self._alpha / 2 * len(conditions) / choices, len(self._periods))

    def _screen(self, parent: Conditions, whole: Sums) -> list[tuple[float, Conditions, bool]]:
        """Return each column's best conditions inside the parent, with their z and whether they are new."""
        rows = np.flatnonzero(self._usable & self.rows(parent))
        terms, blocks = self._terms(rows), self._block[rows]
        inside = terms.totals(blocks, self._blocks)[..., None]
        columns = [one for one in self._sample.columns if not parent or one is not parent[0].column]
        least, found = _ROUGH_Z_OF_PAIR if parent else _ROUGH_Z_OF_SINGLE, []
        for start in range(0, len(columns), _AT_ONCE):
            some = columns[start : start + _AT_ONCE]
            own = np.concatenate(
                [_by_condition(terms, blocks, self._blocks, one, rows) for one in some], axis=2
            )
            filled, is_new = _filled(own, inside)
            scores, first = self._best_runs(filled, np.where(is_new, whole, whole - own), least), 0
            for column in some:
                starts, stops = column.ranges
                z = scores[first : first + len(starts)]
                # Ranges that overlap are much the same segment, whereas each category is another.
                for at in np.argsort(-z)[: _MAX_SEGMENTS if column.numbers is None and not parent else 1]:
                    condition = Condition(column, range(starts[at], stops[at]))
                    found.append((float(z[at]), (*parent, condition), bool(is_new[:, first + at].any())))
                first += len(starts)
        return sorted((one for one in found if one[0] > 0), key=lambda one: -one[0])

    def _best_runs(self, own: Sums, rest: Sums, least: float) -> Floats:
        """Return each condition's highest z in any run, given its sums and those of the rest by block."""
        own, rest = (np.concatenate([one[:, :1] * 0, one.cumsum(1)], axis=1) for one in (own, rest))
        with np.errstate(all="ignore"):
            mean = mean_of(own)
            usual, variance = mean[self._usual_stops], (own[3] / own[0] - mean * mean)[self._usual_stops]
            # A rough test passes over the many that are plainly as usual.
            weight, squares, loss = (one[self._stops] - one[self._starts] for one in own[:3])
            rise = loss - usual * weight
            runs, at = np.nonzero((rise > 0) & (rise * rise > least * least * variance * squares))
        starts, stops, usual_stops = self._starts[runs], self._stops[runs], self._usual_stops[runs]
        now, rest_now = (one[:, stops, at] - one[:, starts, at] for one in (own, rest))
        z = self._excess(now, own[:, usual_stops, at], rest_now, rest[:, usual_stops, at])
        best = np.zeros(own.shape[2])
        np.maximum.at(best, at, z)
        return best

    def _excess(self, now: Sums, before: Sums, rest: Sums, rest_before: Sums) -> Floats:
        """Return the z of the part of a segment's rise that the other rows don't share."""
        sides = np.stack([now, rest], axis=1), np.stack([before, rest_before], axis=1)
        ((gap, shared), (z, _)), (n, m) = self._scale.compare(*sides), map(size_of, sides)
        own, others = 1 / n.clip(1) + 1 / m.clip(1)
        counts = (z > 0) & (n[0] >= MIN_CALLS) & (now[0] <= _MAX_SHARE * (now[0] + rest[0]))
        return np.where(counts, z * (1 - shared.clip(0) / gap.clip(1e-9)) / np.sqrt(1 + others / own), 0)

    def _series(self, conditions: Conditions, usable: np.ndarray) -> tuple[Sums, Sums, np.ndarray]:
        """Return a segment's sums and those of the rest by period, and the periods before it was new."""
        rows, count = np.flatnonzero(usable), len(self._periods)
        is_inside = self.rows(conditions[:-1])[rows]
        depth = is_inside.astype(np.int8) + (is_inside & conditions[-1].rows[rows])
        sums = (
            self._terms(rows).totals(self._sample.periods[rows] * 3 + depth, count * 3).reshape(4, count, 3)
        )
        own, inside, whole = sums[..., 2], sums[..., 1:].sum(2), sums.sum(2)
        filled, is_new = _filled(own[..., None], inside[..., None])
        return filled[..., 0], whole - own, is_new[:, 0]

    def _judged(self, conditions: Conditions) -> list[Segment]:
        """Return a segment for each run in which the conditions' rows clearly got worse, and they alone."""
        sums, rest, is_new = self._series(conditions, self._usable)
        needs, found = self._needs(conditions), []
        for change in RunFinder(self._periods, sums, self._scale, needs).changes():
            sides = [
                one[:, at].sum(1, keepdims=True)
                for one in (sums, rest)
                for at in (change.during, change.usual)
            ]
            (z,), (rest_gap,) = self._excess(*sides), self._scale.compare(*sides[2:])[0]
            if z < needs or rest_gap > _MAX_REST * change.effect.size:
                continue
            if self._holds_in_same_hours(conditions, change):
                found.append(Segment(conditions, change, sums, rest, is_new, z * z - needs * needs))
        return found

    def _holds_in_same_hours(self, conditions: Conditions, change: Change) -> bool:
        """Return whether a change that rests on a part of a day holds against those hours of the others."""
        times = self._sample.time_of_day
        for side in (change.during, change.usual):
            if not all(self._periods[at].is_part_of_day for at in side):
                continue
            parts = (self._periods[at].part for at in side)
            hours = np.any([(times >= part.start) & (times < part.stop) for part in parts], axis=0)
            own, rest, _ = self._series(conditions, self._usable & hours)
            sides = change.during, change.usual
            if min(size_of((own + rest)[:, at].sum(1)) for at in sides) < MIN_CALLS:
                continue  # the other days have no calls in those hours to compare with
            gap, z = self._scale.between(own, *sides)
            if gap < change.effect.size / 2 or z < 3:
                return False
        return True

    def _refined(self, segment: Segment) -> Segment:
        """Return the segment with the ends of its ranges moved to where the change begins and ends."""
        conditions, change = list(segment.conditions), segment.change
        side = np.full(len(self._periods), 2)
        side[change.during], side[change.usual] = 0, 1
        for at, condition in enumerate(conditions):
            if condition.column.numbers is None or segment.is_new:
                continue
            column, others = condition.column.finer(), (*conditions[:at], *conditions[at + 1 :])
            rows = np.flatnonzero(self._usable & self.rows(others))
            own = _by_condition(self._terms(rows), side[self._sample.periods[rows]], 3, column, rows)
            starts, stops = column.ranges
            with np.errstate(all="ignore"):
                now, before = own[:, 0], own[:, 1]
                # Least squares: the range that explains most of the rise, in units of the loss's variance.
                rise = np.nan_to_num(mean_of(now) - mean_of(before)).clip(0)
                whole = segment.sums[:, change.during].sum(1)
                variance = max(whole[3] / whole[0] - mean_of(whole) ** 2, 1e-12)
                explained = size_of(now) * rise * rise / variance
            # An end that is nearly as good at the edge of the values is more likely to be there.
            open_ends = (starts == 0) * 1 + (stops == len(column.values))
            is_large = np.minimum(size_of(now), size_of(before)) >= MIN_CALLS
            if is_large.any():
                best = ((explained + _OPEN_END * open_ends) * is_large).argmax()
                conditions[at] = Condition(column, range(starts[best], stops[best]))
        return replace(segment, conditions=tuple(conditions))

    def _widened(self, segment: Segment) -> Segment:
        """Return one condition of a pair in its place, if the rest of that condition's rows got worse too."""
        inside, change = self.rows(segment.conditions), segment.change
        for condition in segment.conditions if len(segment.conditions) > 1 else ():
            sums = self._series((condition,), self._usable & ~inside)[0]
            gap, z = self._scale.between(sums, change.during, change.usual)
            wider = self._judged((condition,)) if gap >= self._scale.least and z >= 3 else []
            if same := [one for one in wider if one.change.covers(change) or change.covers(one.change)]:
                return same[0]
        return segment

    def _measured(self, segment: Segment, usable: np.ndarray) -> Segment:
        """Return the segment with the figures of all its rows, which are those that its conditions select."""
        (sums, rest, before_new), change = self._series(segment.conditions, usable), segment.change
        gap, _ = self._scale.between(sums, change.during, change.usual)
        change = replace(change, effect=change.effect._replace(size=gap))
        return Segment(segment.conditions, change, sums, rest, before_new, segment.margin)


class _Terms:
    """Adds up some rows' weights and losses. Most of a search's time goes here, so no sum is taken twice."""

    def __init__(self, weights: Floats, loss: Floats, repeats: float) -> None:
        self._weights, self._repeats, self._losses = weights, repeats, weights * loss
        self._is_even = not len(weights) or weights.min() == weights.max()
        self._squares = None if ((loss == 0) | (loss == 1)).all() else self._losses * loss

    def totals(self, groups: np.ndarray, count: int) -> Sums:
        total = np.bincount(groups, self._losses, count)
        squares = total if self._squares is None else np.bincount(groups, self._squares, count)
        if self._is_even:
            whole = np.bincount(groups, minlength=count) * (weight := self._weights[:1].sum())
            return np.array([whole, whole * weight * self._repeats, total, squares])
        whole, spread = (np.bincount(groups, one, count) for one in (self._weights, self._weights**2))
        return np.array([whole, spread * self._repeats, total, squares])


def _by_condition(terms: _Terms, groups: np.ndarray, count: int, column: Column, rows: np.ndarray) -> Sums:
    """Return the sums of these rows for each of `count` groups, and for each condition of the column."""
    width = len(column.values) + 2
    cells = terms.totals(groups * width + column.codes[rows] + 1, count * width)
    running, (starts, stops) = cells.reshape(4, count, width).cumsum(2), column.ranges
    return np.asarray(running[..., stops] - running[..., starts])


def _filled(own: Sums, others: Sums) -> tuple[Sums, np.ndarray]:
    """Return the sums with those of `others` in the periods before a segment was new, and those periods.

    A new version or category has no past, so it is held to that of the rows which it joined.
    """
    is_before = own[0].cumsum(0) <= 1e-9
    share = own[0].sum(0) / (others[0] * ~is_before).sum(0).clip(1e-9)
    is_before &= (size_of(others) * is_before).sum(0) * share >= MIN_CALLS  # else it is absent by chance
    return np.where(is_before, others, own), is_before
