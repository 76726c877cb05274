"""The checks of a report. Each one finds one kind of change, and puts it into words."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from inferlog.pipeline.observe.counts import listed
from inferlog.pipeline.report import measures
from inferlog.pipeline.report.accuracy import Accuracy
from inferlog.pipeline.report.findings import (
    DOWN,
    UP,
    USUAL_PERIODS,
    Change,
    Compare,
    Finding,
    comparing,
    find_changes,
    pool,
)
from inferlog.pipeline.report.formatting import direction, duration, number, percent, printable
from inferlog.pipeline.report.measures import Effect
from inferlog.pipeline.report.periods import Period, Traffic
from inferlog.pipeline.report.profiles import (
    MIN_CALLS,
    Feature,
    PeriodSummary,
    Profile,
    latency_of,
    profiles_of,
)
from inferlog.pipeline.report.summaries import Mix, Share, Sketch
from inferlog.schemas.calls.times import DAY_MS

# The smallest effects that matter. Those for shares are in Cohen's h, where 0% to 1% is 0.2.
LEAST_DISTANCE, LEAST_NULLS, LEAST_VALUE, LEAST_OUTLIERS, LEAST_MISFITS = 0.1, 0.2, 0.2, 0.3, 0.06
LEAST_ERRORS, LEAST_ACCURACY = 0.1, 0.1  # Cohen's h: 1% to 2.2%, and 90% to 87%
LEAST_VOLUME, LEAST_LATENCY, LEAST_MISS = 1.8, 1.4, 1.25  # ratios
# Night and day, or a weekday and the only weekend, can differ by this ratio with nothing wrong.
_LEAST_VOLUME_UNLIKE = 6
_USUAL_HOURS = 3
# Scans the rows again for these features, in this part of each day.
Read = Callable[[list[Feature], range], list[PeriodSummary]]
_NEARLY_WHOLE = 0.98 * DAY_MS


@dataclass
class Checks:
    """What all checks of one report share."""

    periods: list[Period]
    alpha: float  # the chance of a false alarm that each comparison may have
    skipped: frozenset[int] = frozenset()  # periods that are neither judged nor usual

    def changes(self, compare: Compare, weekly: bool = False, better: int = 0) -> list[Change]:
        return find_changes(self.periods, compare, weekly, skipped=self.skipped, better=better)

    def of_share(
        self, series: list[Share], least: float, weekly: bool = False, better: int = 0
    ) -> Iterator[tuple[Change, float, float]]:
        """Yield each change of a share, with its value in the change's first period and its usual value."""
        if len({one.value for one in series if one.whole}) > 1:
            compare = comparing(series, lambda now, then: measures.of_shares(now, then, least, self.alpha))
            for change in self.changes(compare, weekly, better):
                yield change, series[change.during[0]].value, pool(series, change.usual).value

    def finding(
        self, kind: str, column: str | None, text: str, change: Change, measure: str, harm: float
    ) -> Finding:
        return Finding(kind, column, text, change, self.periods, measure, harm)


def moved(now: float, before: float, of: str = "rows") -> str:
    """Return words such as "12% of rows, up from 3%"."""
    return f"{percent(now)} of {of}, {direction(now, before)} from {percent(before)}"


def check_column(checks: Checks, profile: Profile) -> Iterator[Finding]:
    """Yield changes in a column's nulls, its distribution and its set of values."""
    column = profile.feature.column
    if profile.feature.keys:
        for change, now, before in checks.of_share(profile.nulls, LEAST_NULLS, weekly=True, better=DOWN):
            text = f"{column.removeprefix('request.')} was null in {moved(now, before)}"
            yield checks.finding("nulls", column, text, change, "cohens_h", max(now - before, 0))
    if profile.numbers:
        yield from _shifts_of_numbers(checks, profile)
    if profile.mixes:
        values = list(_new_and_gone(checks, profile))
        reported = {at for finding in values for at in finding.change.during}
        yield from values
        yield from (one for one in _shifts_of_mix(checks, profile) if one.change.during[0] not in reported)


def check_type(
    checks: Checks, column: str, own_type: str, misfits: list[Counter[str]], series: list[Share]
) -> Iterator[Finding]:
    """Yield findings on values that don't fit a column, given their types (`misfits`) and their share."""

    def subject(at: int) -> str:
        name, (found, _) = column.removeprefix("request."), misfits[at].most_common(1)[0]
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
        yield checks.finding("type", column, text, change, "cohens_h", abs(now - before))
    during = [at for at, one in enumerate(series) if one.part]
    if not changes and not checks.periods[during[0]].is_baseline:
        text = f"{subject(during[0])} in {percent(series[during[0]].value)} of rows"
        change = Change(during, [], Effect(0, 1), is_over=during[-1] < len(series) - 1)
        yield checks.finding("type", column, text, change, "", series[during[0]].value - 0.5)


def far_limits(usual: Sketch) -> tuple[float, float]:
    """Return the limits for outliers: twice as far from the median as the 1st and 99th percentiles."""
    low, median, high = map(float, usual.quantiles([0.01, 0.5, 0.99]))
    return 2 * low - median, 2 * high - median


def _shifts_of_numbers(checks: Checks, profile: Profile) -> Iterator[Finding]:
    def outliers(now: Sketch, before: Sketch) -> tuple[Share, Share]:
        limits = far_limits(before)
        return now.outside(*limits), before.outside(*limits)

    def measure(now: Sketch, before: Sketch) -> Effect:
        """Also look at outliers, since a few wild values such as -999 hardly move the distribution."""
        whole = measures.of_numbers(now, before, LEAST_DISTANCE, checks.alpha)
        # The limits are taken from the usual rows, so with few of those, new rows pass them by chance.
        if whole.is_change or before.n < 200:
            return whole
        far = measures.of_shares(*outliers(now, before), LEAST_OUTLIERS, checks.alpha)
        return Effect(whole.size, whole.size) if far.is_change and whole.size else whole

    name, series = profile.feature.name, profile.numbers
    for change in checks.changes(comparing(series, measure), weekly=True):
        now, before = series[change.during[0]], pool(series, change.usual)
        if measures.of_numbers(now, before, LEAST_DISTANCE, checks.alpha).is_change:
            text = f"{name} {_how_moved(now, before)}"
        else:
            text = f"{name} was far out of its usual range in about "
            far, was_far = outliers(now, before)
            text += moved(far.value, was_far.value)
        yield checks.finding("shift", profile.feature.column, text, change, "ks", change.effect.size)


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
    def measure(now: Mix, before: Mix) -> Effect:
        return measures.of_mixes(now, before, LEAST_DISTANCE, checks.alpha)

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
    found: dict[int, list[tuple[bool, float, str, Change]]] = {}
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
            found.setdefault(change.during[0], []).append((now > 0, abs(now - before), text, change))
    for together in found.values():
        _, harm, text, change = max(together, key=lambda one: one[:2])
        more = f"; {len(together) - 1} more came or went" if len(together) > 1 else ""
        text = f"{profile.feature.name} {text}{more}"
        yield checks.finding("category", profile.feature.column, text, change, "cohens_h", harm)


def check_volume(checks: Checks, traffic: list[Traffic]) -> Iterator[Finding]:
    """Yield changes in the number of calls. A part of a day is compared with that part of other days."""
    periods, by_day = checks.periods, checks.periods[0].length == DAY_MS

    def counts(at: int, others: list[int]) -> tuple[Share, list[Share], bool]:
        own, found = periods[at], {}
        for n in others:
            other = periods[n]
            part = range(other.start + own.part.start, other.start + own.part.stop)
            # The first day may begin with its first call. Where that is early, little is missing.
            covered = range(max(part.start, other.times.start), min(part.stop, other.times.stop))
            if len(covered) >= 0.9 * len(part):
                found[n] = traffic[n].failures(part)
        alike = [one for n, one in found.items() if periods[n].is_weekend == own.is_weekend]
        return traffic[at].failures(own.times), alike or list(found.values()), bool(alike)

    def compare(at: int, others: list[int]) -> Effect | None:
        now, before, are_alike = counts(at, others)
        if not before or not (both := Share.pooled([now, *before])).whole:
            return None
        least = LEAST_VOLUME if are_alike and by_day else _LEAST_VOLUME_UNLIKE
        usual, weight = statistics.median(one.whole for one in before), both.squares / both.whole
        return measures.of_counts(now.whole, usual, len(before), weight, least, checks.alpha)

    memory = USUAL_PERIODS if by_day else _USUAL_HOURS
    for change in find_changes(periods, compare, weekly=True, memory=memory):
        seen, before, _ = counts(at := change.during[0], change.usual)
        now, usual = seen.whole, statistics.median(one.whole for one in before)
        text = f"{f'{now:,.0f}' if now else 'no'} calls, {direction(now, usual)} from a usual {usual:,.0f}"
        text += "" if periods[at].is_whole else f" in that part of the {'day' if by_day else 'hour'}"
        harm = 1 - now / usual if now < usual else (1 - usual / now) / 2
        yield checks.finding("volume", None, text, change, "log_ratio", harm)


def check_errors(
    checks: Checks, failures: list[Share], features: list[Feature], scanned: list[PeriodSummary]
) -> Iterator[Finding]:
    """Yield rises in the share of calls that failed."""
    for change, now, before in checks.of_share(failures, LEAST_ERRORS, better=DOWN):
        if now > before:
            text = f"{percent(now)} of calls failed, up from {percent(before)}"
            text += _cause(features, scanned[change.during[0]])
            yield checks.finding("errors", None, text, change, "cohens_h", math.sqrt(now - before))


def _cause(features: list[Feature], period: PeriodSummary) -> str:
    """Return what most failed calls have in common. Error texts may quote a request, so they are not used."""
    statuses = Mix.pooled(period.statuses.values)
    most = statuses.whole / 2
    shared = [f"had status {status}" for status, weight in statuses.weights.items() if weight > most]
    usual = [
        (one, seen)
        for one, seen in zip(features, period.features, strict=True)
        if one.keys[:1] == ("request",) and seen.filled >= MIN_CALLS and Share.pooled(seen.nulls).value < 0.1
    ]
    lacked = [one for one, seen in usual if seen.null_in_failed > most and one.keys not in period.misfits]
    if 0 < len(lacked) <= min(3, len(usual) / 2):  # else the requests weren't logged, or couldn't be read
        shared.append("lacked " + ", ".join(one.column.removeprefix("request.") for one in lacked))
    return f"; most of them {' and '.join(shared)}" if shared else ""


def check_latency(checks: Checks, series: list[Sketch]) -> Iterator[Finding]:
    """Yield rises in the median latency, or in the share of very slow calls."""

    def of_medians(now: Sketch, before: Sketch) -> Effect:
        is_clear = measures.of_numbers(now, before, 0, checks.alpha).is_change
        gap = measures.log_ratio(now.quantile(0.5) + 1, before.quantile(0.5) + 1)
        return Effect(abs(gap), math.log(LEAST_LATENCY) if is_clear else math.inf, UP if gap > 0 else DOWN)

    def slow(now: Sketch, before: Sketch) -> tuple[float, Share, Share]:
        limit = max(far_limits(before)[1], 2 * before.quantile(0.5))
        return limit, now.outside(-math.inf, limit), before.outside(-math.inf, limit)

    def measure(now: Sketch, before: Sketch) -> Effect:
        if (medians := of_medians(now, before)).is_change or before.n < 200:
            return medians
        tail = measures.of_shares(*slow(now, before)[1:], LEAST_OUTLIERS, checks.alpha)
        return tail if tail.is_change else medians

    for change in checks.changes(comparing(series, measure), weekly=True, better=DOWN):
        now, before = series[change.during[0]], pool(series, change.usual)
        new, old = now.quantile(0.5), before.quantile(0.5)
        limit, late, was_late = slow(now, before)
        if (by_medians := of_medians(now, before).is_change) and new > old:
            text = f"the median call took {duration(new)}, up from {duration(old)}"
            harm = 0.7 * (1 - old / new)
            yield checks.finding("latency", "eval_duration_us", text, change, "log_ratio", harm)
        elif not by_medians and late.value > was_late.value:
            text = f"latency was over {duration(limit)} in about {moved(late.value, was_late.value, 'calls')}"
            yield checks.finding("latency", "eval_duration_us", text, change, "cohens_h", late.value)


def check_versions(checks: Checks, series: list[Mix]) -> Iterator[Finding]:
    """Yield a finding for each period in which a model version first appears."""
    known: set[str] = set()
    for at, (period, mix) in enumerate(zip(checks.periods, series, strict=True)):
        new = sorted(mix.weights.keys() - known, key=lambda one: (-mix.weights[one], one))
        known.update(new)
        if new and at and not period.is_baseline:
            names = listed(map(printable, new), 3)
            share = sum(mix.share(one).value for one in new)
            text = f"version{'s' * (len(new) > 1)} {names} first seen, {percent(share)} of rows"
            change = Change([at], [], Effect(0, 1), is_over=True)
            yield checks.finding("version", "model_version", text, change, "", 0)


def check_accuracy(checks: Checks, accuracy: Accuracy) -> Iterator[Finding]:
    """Yield falls in accuracy, or rises in the mean absolute error."""
    for change, now, before in checks.of_share(accuracy.hits, LEAST_ACCURACY, better=UP):
        if now < before:
            text = f"accuracy was {percent(now)}, down from {percent(before)}"
            harm = math.sqrt(before - now)
            yield checks.finding("accuracy", accuracy.column, text, change, "cohens_h", harm)
    if misses := accuracy.misses:
        compare = comparing(misses, lambda now, then: measures.of_means(now, then, LEAST_MISS, checks.alpha))
        for change in checks.changes(compare, better=DOWN):
            now, before = misses[change.during[0]].value, pool(misses, change.usual).value
            if now > before:
                text = f"the mean absolute error was {number(now)}, up from {number(before)}"
                yield checks.finding("accuracy", accuracy.column, text, change, "log_ratio", 1 - before / now)


@dataclass
class _Subject:
    """A column or the latency, with its findings."""

    series: Profile | list[Sketch]
    checks: Checks
    findings: list[Finding] = field(init=False)

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        if isinstance(self.series, Profile):
            self.findings = list(check_column(self.checks, self.series))
        else:
            self.findings = list(check_latency(self.checks, self.series))

    def resting_on(self, edge: int) -> list[Finding]:
        """Return the findings that begin in this period, or that are measured against it alone."""
        return [one for one in self.findings if one.change.during[0] == edge or one.change.usual == [edge]]


def check_rows(checks: Checks, latency: list[Sketch], profiles: list[Profile], read: Read) -> list[Finding]:
    """Return the findings about the latency and every column, allowing for an incomplete first or last day.

    Callers at night differ from those by day, so part of a day can differ from whole days with nothing wrong.
    A finding that rests on such a part is checked again, against the same hours of the other days.
    """
    subjects = [_Subject(latency, checks), *(_Subject(one, checks) for one in profiles)]
    first_judged = sum(period.is_baseline for period in checks.periods)
    ends = {at: checks.periods[at] for at in (0, first_judged, len(checks.periods) - 1)}
    edges = [
        at for at, period in ends.items() if period.length == DAY_MS and len(period.times) < _NEARLY_WHOLE
    ]
    for edge in edges:
        if doubted := [one for one in subjects if one.resting_on(edge)]:
            other = frozenset(at for at in edges if at != edge and len(checks.periods) > 2)
            _look_again(doubted, edge, replace(checks, skipped=other), read)
    return [finding for one in subjects for finding in one.findings]


def _look_again(doubted: list[_Subject], edge: int, checks: Checks, read: Read) -> None:
    """Check the subjects again on the hours that the incomplete day `edge` covers, and update them."""
    features = [one.series.feature for one in doubted if isinstance(one.series, Profile)]
    scanned = read(features, checks.periods[edge].part)
    if sum(one.rows.n for at, one in enumerate(scanned) if at != edge) < scanned[edge].rows.n / 4:
        return  # the other days have too few calls in those hours to compare with
    profiles = iter(profiles_of(features, scanned))
    for subject in doubted:
        series = next(profiles) if isinstance(subject.series, Profile) else latency_of(scanned)
        if checks.periods[edge].is_baseline:  # those hours are all that there is to go by
            subject.series = series
            subject.check()
            continue
        changed = {at for one in _Subject(series, checks).findings for at in one.change.during}
        if not any(one.change.during[0] in changed for one in subject.resting_on(edge)):
            subject.checks = replace(subject.checks, skipped=subject.checks.skipped | {edge})
            subject.check()
