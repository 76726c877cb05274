"""Finds the runs of periods in which a measure was not as usual, by comparing one period at a time."""

import math
import statistics
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from inferlog.pipeline.report.measures import Effect
from inferlog.pipeline.report.periods import Period
from inferlog.pipeline.report.summaries import Summary
from inferlog.schemas.calls.times import DAY_MS

S = TypeVar("S", bound=Summary)
# Compares one period with some others, all given by index. It returns None if either has no rows.
Compare = Callable[[int, list[int]], Effect | None]
USUAL_PERIODS = 28
_WEEKS = 4
_SETTLED = 7  # periods after which a change is the level that the next one is measured from
GAINED = 3  # periods after which a change for the better is usual; a weekend is too short
_PARTLY = 1.5  # how many times larger a change is in its second period, if it filled only a part of the first
_RHYTHM = 1.4  # how many times further a weekend lies from weekdays than from other weekends
UP, DOWN = 1, -1


@dataclass
class Change:
    """A run of periods that differ from the usual ones."""

    during: list[int]  # indexes of periods
    usual: list[int]  # the periods that it is compared with
    effect: Effect  # in its first period, or of a metric in all of them
    is_over: bool = False
    other_starts: frozenset[int] = frozenset()  # periods in which it may as well have begun
    confirmed: int = 0  # the period that made it clear, if that came after the first
    has_next: bool = False  # it is over only because a further change took its place

    @property
    def starts(self) -> frozenset[int]:
        return self.other_starts | {self.during[0]}

    def overlaps(self, other: "Change") -> bool:
        return self.during[0] <= other.during[-1] and other.during[0] <= self.during[-1]

    def covers(self, other: "Change") -> bool:
        """Return whether the two overlap, and this one may have begun no later than the other."""
        return self.overlaps(other) and min(self.starts) <= max(other.starts)


def pool(series: Sequence[S], indexes: Sequence[int]) -> S:
    """Return one summary of the periods with these indexes."""
    return type(series[0]).pooled([series[at] for at in indexes])


def comparing(series: Sequence[S], measure: Callable[[S, S], Effect]) -> Compare:
    """Return a function that measures one period of the series against other periods, pooled."""

    def compare(at: int, others: list[int]) -> Effect | None:
        if not series[at].whole or not (before := pool(series, others)).whole:
            return None
        return measure(series[at], before)

    return compare


def find_changes(
    periods: list[Period],
    compare: Compare,
    weekly: bool = False,
    memory: int = USUAL_PERIODS,
    skipped: Container[int] = (),
    better: int = 0,
    training: bool = False,
) -> list[Change]:
    """Return the changes of each period from the baseline, or else from the last `memory` unchanged ones.

    A changed period never becomes a usual one, so a lasting change is reported once. With `weekly`, what
    recurs every week is no change. Where UP or DOWN is `better`, losing a lasting gain is a change too.
    With `training`, the baseline is the training data, whose index is the one after the last period's.
    """
    search = partial(_changes, periods, compare, weekly, memory, skipped, better, training)
    changes = search(0)
    if changes and weekly and (rhythm := _rhythm(periods, compare)):
        changes = search(rhythm)
    for change in changes:
        # What begins late in a period shows in some measures only in the next one.
        later = compare(change.during[1], change.usual) if change.during[1:] else None
        if later and later.size > _PARTLY * change.effect.size:
            change.other_starts = frozenset(change.during[1:2])
        # And a slight change can stay just below the floor in its first period.
        *others, last = change.usual
        earlier = compare(last, others) if others and last == change.during[0] - 1 else None
        if earlier and earlier.sign == change.effect.sign and _PARTLY * earlier.size > change.effect.size:
            change.other_starts |= {last}
    return changes


def _rhythm(periods: list[Period], compare: Compare) -> float:
    """Return how far weekends lie from weekdays, if they are nearer to other weekends, and else 0."""
    gaps = []
    for at in [at for at, period in enumerate(periods) if period.is_weekend][-2 * _WEEKS :]:
        days = {n: abs(one.start - periods[at].start) // DAY_MS for n, one in enumerate(periods)}
        weekdays = [n for n in days if days[n] <= 3 and not periods[n].is_weekend]
        # A change may lie between this weekend and the one before, or the one after, but hardly both.
        sides = (
            [n for n in days if 5 < days[n] < 9 and (n < at) == is_before] for is_before in (True, False)
        )
        others = [
            gap.size for side in sides if (gap := compare(at, [n for n in side if periods[n].is_weekend]))
        ]
        if others and (own := compare(at, weekdays)):
            gaps.append(own.size * (own.size > _RHYTHM * min(others)))
    return statistics.median_low(gaps) if gaps else 0


def _changes(
    periods: list[Period],
    compare_all: Compare,
    weekly: bool,
    memory: int,
    skipped: Container[int],
    better: int,
    training: bool,
    rhythm: float,
) -> list[Change]:
    """Do what `find_changes` says. With a `rhythm`, weekends and weekdays each go by their own kind."""

    def alike(at: int, others: list[int]) -> list[int]:
        return [n for n in others if n < len(periods) and periods[n].is_weekend == periods[at].is_weekend]

    def peers(at: int, others: list[int]) -> list[int]:
        return alike(at, others) or others if rhythm else others

    def compare(at: int, others: list[int]) -> Effect | None:
        effect = compare_all(at, peers(at, others))
        # Against the other kind of day, or the training data's mix of both, a change must pass the rhythm.
        return effect._replace(floor=effect.floor + rhythm) if effect and not alike(at, others) else effect

    usual = [len(periods)] if training else [at for at, period in enumerate(periods) if period.is_baseline]
    is_fixed = bool(usual)
    changes: list[Change] = []
    side = 0  # UP or DOWN: where the current change lies from the usual level
    calendar = periods if weekly and not rhythm else None
    for at, period in enumerate(periods):
        if at in skipped or period.is_baseline:
            continue
        effect = compare(at, usual) if usual else None
        current = changes[-1] if changes and not changes[-1].is_over else None
        if current:
            if effect is None or _is_too_short(period, effect, current):
                continue
            is_gain = better and side == better and not is_fixed
            if is_gain and (loss := _loss(at, current, better, compare, calendar)):
                usual, effect = current.during[1:][-memory:], loss
            elif _goes_on(at, current, side, effect, compare):
                step = _further_step(at, current, effect, compare, calendar)
                # What has eased and is still worse than usual is not over.
                if step and not (better and step.sign == better == -side):
                    current.is_over = current.has_next = True
                    changes.append(Change([at], peers(at, current.during[-memory:]), step))
                else:
                    current.during.append(at)
                continue
            current.is_over = True
        is_usual = not (effect and effect.is_change)
        if effect and not is_usual and calendar and not training:
            is_usual = _is_weekly(at, usual, effect, compare, periods)
        if effect and not is_usual:
            if not (weekly and _is_its_weekday(at, usual, effect, compare, periods)):
                changes.append(Change([at], peers(at, usual), effect))
                side = effect.sign
        elif not is_fixed:
            usual = [*usual, at][-memory:]
    return changes


def _loss(
    at: int, gain: Change, better: int, compare: Compare, periods: list[Period] | None
) -> Effect | None:
    """Return the effect if the period has fallen back from a gain that had lasted, and else None."""
    level = gain.during[1:][-USUAL_PERIODS:]
    step = compare(at, level) if len(gain.during) >= GAINED else None
    if not step or not step.is_change or step.sign != -better:
        return None
    return None if periods and _is_weekly(at, level, step, compare, periods) else step


def _is_too_short(period: Period, effect: Effect, change: Change) -> bool:
    """Return whether a part of a day has too few rows to show the change, and so can't show its end."""
    return period.is_part_of_day and not effect.is_change and 2 * change.effect.size < effect.floor < math.inf


def _goes_on(at: int, change: Change, side: int, effect: Effect, compare: Compare) -> bool:
    """Return whether a change lasts. Below the floor, it does while it is nearer than the usual level."""
    if effect.is_change:
        return effect.sign * side >= 0
    own = compare(at, change.during[-USUAL_PERIODS:])
    return own is not None and own.size < effect.size


def _further_step(
    at: int, change: Change, effect: Effect, compare: Compare, periods: list[Period] | None
) -> Effect | None:
    """Return the effect of a second, sudden change on top of this one. Slow growth is not a new change."""
    if len(change.during) < 2 or not effect.is_change:
        return None
    level = change.during[1:][-_SETTLED:]
    step = compare(at, level)
    if not step or not step.is_change or (periods and _is_weekly(at, level, step, compare, periods)):
        return None
    so_far = compare(level[-1], change.usual)
    is_sudden = (last := compare(at, level[-1:])) and last.is_change
    is_large = len(change.during) >= _SETTLED or (so_far and step.size > so_far.size)
    return step if is_sudden and is_large else None


def _is_weekly(at: int, usual: list[int], effect: Effect, compare: Compare, periods: list[Period]) -> bool:
    """Return whether a weekend day is just like other weekend days, or a weekday like other weekdays."""
    own = periods[at]
    peers = [n for n in usual if periods[n].is_weekend == own.is_weekend]
    if len(peers) == len(usual):
        return False
    if not peers or compare(at, peers) is None:
        # The first of its kind: the next week tells, if the days between went back to the usual.
        week = [
            n for n in range(at + 1, min(at + 8, len(periods))) if periods[n].start <= own.start + 7 * DAY_MS
        ]
        between = [compare(n, usual) for n in week if periods[n].is_weekend != own.is_weekend]
        peers = [n for n in week if periods[n].start == own.start + 7 * DAY_MS]
        if not peers or any(one and one.size > effect.size / 2 for one in between):
            return False
    if (beside := compare(at, peers)) is None:
        return False
    # A few peers may be too few to show a change, so the day must also be nearer to them than to all.
    nearer = 0.5 if beside.is_change else 1 if 2 * len(peers) > len(usual) else 0.75
    return beside.size < nearer * effect.size


def _is_its_weekday(
    at: int, usual: list[int], effect: Effect, compare: Compare, periods: list[Period]
) -> bool:
    """Return whether this day is alike in every week and the days between are not, as with a weekly job."""
    own = periods[at]
    peers = [n for n, one in enumerate(periods) if n != at and (one.start - own.start) % (7 * DAY_MS) == 0]
    peers = sorted(peers, key=lambda n: abs(n - at))[:_WEEKS]
    gaps = [gap for n in peers if (gap := compare(at, [n]))]
    if own.length != DAY_MS or not gaps or any(gap.size >= effect.size / 2 for gap in gaps):
        return False
    between = range(min(at, peers[0]) + 1, max(at, peers[0]))
    return sum(not (gap := compare(n, usual)) or gap.size < effect.size / 2 for n in between) >= 3
