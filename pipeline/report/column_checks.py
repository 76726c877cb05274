"""Finds changes in a column's nulls, type and values, and puts them into words."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby, pairwise

import numpy as np

from inferlog.pipeline.query.fields import Field
from inferlog.pipeline.report import measures
from inferlog.pipeline.report.changes import (
    DOWN,
    Change,
    S,
    comparing,
    pool,
)
from inferlog.pipeline.report.checks import (
    LEAST_DISTANCE,
    LEAST_MISFITS,
    LEAST_NULLS,
    LEAST_OUTLIERS,
    LEAST_VALUE,
    Checks,
    far_limits,
    moved,
)
from inferlog.pipeline.report.findings import Finding, Trend
from inferlog.pipeline.report.formatting import direction, number, percent, printable
from inferlog.pipeline.report.measures import Effect
from inferlog.pipeline.report.periods import Period
from inferlog.pipeline.report.profiles import (
    MIN_CALLS,
    Profile,
    moved_at_first,
    title_of,
    type_of,
)
from inferlog.pipeline.report.row_choice import ALL_ROWS, FieldTest, RowChoice
from inferlog.pipeline.report.summaries import Mix, Share, Sketch

_LEAST_STEPS = 5  # from one period to the next, to tell how far a column usually moves
_STEPS_APART = 6  # how many of its usual steps such a column must be from its usual values


def check_column(checks: Checks, profile: Profile) -> Iterator[Finding]:
    """Yield changes in a column's nulls, its distribution and its set of values."""
    for finding in _changes_of(replace(checks, training=profile.has_training), profile):
        finding.subject = profile.feature.name
        yield finding


def _changes_of(checks: Checks, profile: Profile) -> Iterator[Finding]:
    feature = profile.feature
    if feature.keys:
        for change, now, before in checks.of_share(profile.nulls, LEAST_NULLS, weekly=True, better=DOWN):
            text = f"{feature.title.removeprefix('request.')} was null in {moved(now, before)}"
            nulls = RowChoice(f"{feature.plain_sql} IS NULL", (FieldTest(feature.key, "null"),))
            rows = nulls if now > before else ALL_ROWS
            yield checks.finding(
                "nulls", feature.column, text, change, "cohens_h", max(now - before, 0), rows
            )
    if not profile.has_training:
        yield from _stops(checks, profile)
    if profile.numbers:
        yield from _shifts_of_numbers(checks, profile)
    if profile.mixes:
        values = list(_new_and_gone(checks, profile))
        reported = {at for finding in values for at in finding.change.during}
        yield from values
        yield from (one for one in _shifts_of_mix(checks, profile) if one.change.during[0] not in reported)


def check_type(
    checks: Checks, field: Field, misfits: list[Counter[str]], series: list[Share]
) -> Iterator[Finding]:
    """Yield findings on values that don't fit a column, given their types (`misfits`) and their share."""
    name, own_type = title_of(field).removeprefix("request."), type_of(field)

    def finding(text: str, change: Change, measure: str, harm: float, has_risen: bool) -> Finding:
        rescued = RowChoice(f"{field.rescued} IS NOT NULL", (FieldTest(str(field), "misfit"),))
        rows = rescued if has_risen else ALL_ROWS
        return replace(checks.finding("type", str(field), text, change, measure, harm, rows), subject=name)

    def subject(at: int) -> str:
        found, _ = misfits[at].most_common(1)[0]
        if found != own_type:
            return f"{name} was {found}, not {own_type},"
        return (
            f"{name} had keys that fit no column" if found == "an object" else f"{name} didn't fit its column"
        )

    changes = list(checks.of_share(series, LEAST_MISFITS))
    for change, now, before in changes:
        # The column's type is that of the first value that was synced, which need not be the oldest.
        at = change.during[0] if now > before else max(change.usual, key=lambda n: series[n].part)
        text = f"{subject(at)} in {moved(now, before)}"
        yield finding(text, change, "cohens_h", abs(now - before), now > before)
    during = [at for at, one in enumerate(series) if one.part]
    if not changes and not checks.periods[during[0]].is_baseline:
        text = f"{subject(during[0])} in {percent(series[during[0]].value)} of rows"
        change = Change(during, [], Effect(0, 1), is_over=during[-1] < len(series) - 1)
        yield finding(text, change, "", series[during[0]].value - 0.5, True)


def _stops(checks: Checks, profile: Profile) -> Iterator[Finding]:
    """Yield each run of three periods or more in which a column that had always moved stood still."""
    steps, moved_last = profile.steps, 0
    if not moved_at_first(steps):
        return
    for is_still, run in groupby(steps, lambda at: not steps[at]):
        during = [at for at in (moved_last, *run) if not checks.periods[at].is_baseline]
        if is_still and len(during) >= 3:
            text = f"{profile.feature.name} stood still, after changing every {checks.periods[0].unit}"
            change = Change(during, [], Effect(0, 1), during[-1] < max(steps), confirmed=during[2])
            yield checks.finding("shift", profile.feature.column, text, change, "", 1)
        moved_last = during[-1] if during else moved_last


def _least_distance(periods: list[Period], series: list[S], distance: Callable[[S, S], float]) -> float:
    """Return the smallest shift that matters. It is larger for a column that moves daily, as weather does."""
    # In a short report, one odd day can decide the median, so each step must be clearer.
    steps, alpha = [], 0.1 if len(periods) >= 14 else 0.01
    for (one, period), (other, following) in pairwise(zip(series, periods, strict=False)):
        if min(one.n, other.n) >= MIN_CALLS and period.is_weekend == following.is_weekend:
            by_chance = measures.chance_gap(one, other, alpha)
            steps.append(math.sqrt(max(distance(one, other) ** 2 - by_chance**2, 0)))
    step = statistics.median_low(steps) if len(steps) >= _LEAST_STEPS else 0
    return max(LEAST_DISTANCE, 1 - (1 - min(step, 1)) ** _STEPS_APART)  # a distance is at most 1


def _shifts_of_numbers(checks: Checks, profile: Profile) -> Iterator[Finding]:
    least = _least_distance(checks.periods, profile.numbers, measures.ks_distance)

    def outliers(now: Sketch, before: Sketch) -> tuple[Share, Share]:
        limits = far_limits(before)
        return now.outside(*limits), before.outside(*limits)

    def measure(now: Sketch, before: Sketch) -> Effect:
        """Also look at outliers, since a few wild values such as -999 hardly move the distribution."""
        whole = measures.of_numbers(now, before, least, checks.alpha)
        # The limits are taken from the usual rows, so with few of those, new rows pass them by chance.
        if whole.is_change or before.n < 200:
            return whole
        far = measures.of_shares(*outliers(now, before), LEAST_OUTLIERS, checks.alpha)
        return Effect(whole.size, whole.size) if far.is_change and whole.size else whole

    name, series = profile.feature.name, profile.numbers
    for change in checks.changes(comparing(series, measure), weekly=True):
        now, before = series[change.during[0]], pool(series, change.usual)
        trend = None
        if measures.of_numbers(now, before, least, checks.alpha).is_change:
            text = f"{name} {_how_moved(now, before)}"
        else:
            text = f"{name} was far out of its usual range in about "
            far, was_far = outliers(now, before)
            text += moved(far.value, was_far.value)
            shares = [
                outliers(one, before)[0].value if one.whole else None for one in series[: len(checks.periods)]
            ]
            trend = Trend("", {"far out of range": shares}, percent)
        finding = checks.finding("shift", profile.feature.column, text, change, "ks", change.effect.size)
        yield replace(finding, trend=trend)


def _how_moved(now: Sketch, before: Sketch) -> str:
    """Describe a shift by one value, the median or the spread, or else by where the two differ most."""
    (low, new, high), (was_low, old, was_high) = (one.quantiles([0.25, 0.5, 0.75]) for one in (now, before))
    distance, gap = measures.ks_distance(now, before), abs(new - old)
    values = np.unique(now.values)
    shares, were = now.shares_of(values), before.shares_of(values)
    at = (shares - were).argmax()
    is_stuck = shares[at] - were[at] >= 0.8 * distance and shares[at] * now.n >= MIN_CALLS
    if is_stuck and was_low < was_high:  # as at a default, or an empty answer
        return f"was {number(values[at], was_high - was_low)} in {moved(shares[at], were[at])}"
    if gap and max(abs(now.up_to([new, old]) - before.up_to([new, old]))) >= distance * 0.45:
        return f"had a median of {number(new, gap)}, {direction(new, old)} from {number(old, gap)}"
    spread, was = high - low, was_high - was_low
    if spread and was and abs(math.log(spread / was)) > 0.3:
        ends = [number(value, min(spread, was)) for value in (low, high, was_low, was_high)]
        how = "spread out" if spread > was else "narrowed"
        return f"{how}: its middle half was {ends[0]} to {ends[1]}, against {ends[2]} to {ends[3]}"
    limits = Sketch.pooled([now, before]).values
    limit = limits[abs(now.up_to(limits) - before.up_to(limits)).argmax()]
    above, was_above = (1 - float(side.up_to([limit])[0]) for side in (now, before))
    return f"was above {number(limit, was)} in {moved(above, was_above)}"


def _shifts_of_mix(checks: Checks, profile: Profile) -> Iterator[Finding]:
    least = _least_distance(checks.periods, profile.mixes, measures.total_variation)

    def measure(now: Mix, before: Mix) -> Effect:
        return measures.of_mixes(now, before, least, checks.alpha)

    for change in checks.changes(comparing(profile.mixes, measure), weekly=True):
        now, before = profile.mixes[change.during[0]], pool(profile.mixes, change.usual)
        shares = {
            f'"{printable(one)}"': (now.share(one).value, before.share(one).value) for one in now.weights
        }
        shares["a rare value"] = now.others.value, before.others.value
        # Of two values that trade places, the one that grew is named.
        value = max(shares, key=lambda one: abs(gap := shares[one][0] - shares[one][1]) + 1e-6 * (gap > 0))
        text = f"{profile.feature.name} was {value} in {moved(*shares[value])}"
        yield checks.finding("shift", profile.feature.column, text, change, "tv", change.effect.size)


def _new_and_gone(checks: Checks, profile: Profile) -> Iterator[Finding]:
    """Yield one finding for each period in which values of a category appeared or disappeared."""
    values = profile.mixes[0].weights
    each = replace(checks, alpha=checks.alpha / len(values))
    found: dict[int, list[tuple[bool, float, str, Change, str]]] = {}
    for value in values:
        series = [mix.share(value) for mix in profile.mixes]
        if all(one.part for one in series if one.whole):
            continue
        for change, now, before in each.of_share(series, LEAST_VALUE, weekly=True):
            if before < now / 50:
                text = f'had a new value, "{printable(value)}", in {percent(now)} of rows'
                text = text if not before else f'was "{printable(value)}" in {moved(now, before)}'
            elif not now:
                text = f'was never "{printable(value)}", which it had been in {percent(before)} of rows'
            else:
                continue
            found.setdefault(change.during[0], []).append((now > 0, abs(now - before), text, change, value))
    for together in found.values():
        _, harm, text, change, _ = max(together, key=lambda one: one[:2])
        new = [value for is_new, *_, value in together if is_new]
        more = f"; {len(together) - 1} more came or went" if len(together) > 1 else ""
        text = f"{profile.feature.name} {text}{more}"
        rows = RowChoice.among(profile.feature.key, profile.feature.plain_sql, new)
        yield checks.finding("category", profile.feature.column, text, change, "cohens_h", harm, rows)
