"""Finds changes in the calls' number, errors, latency and versions, and puts them into words."""

import math
import statistics
from collections.abc import Iterator

from inferlog.pipeline.observe.counts import listed
from inferlog.pipeline.query.sql import literal
from inferlog.pipeline.report import measures
from inferlog.pipeline.report.changes import (
    DOWN,
    UP,
    USUAL_PERIODS,
    Change,
    comparing,
    find_changes,
    pool,
)
from inferlog.pipeline.report.checks import (
    LEAST_ERRORS,
    LEAST_LATENCY,
    LEAST_OUTLIERS,
    LEAST_VOLUME,
    Checks,
    far_limits,
    moved,
)
from inferlog.pipeline.report.findings import Finding, Trend
from inferlog.pipeline.report.formatting import direction, duration, percent, printable, rounded
from inferlog.pipeline.report.measures import Effect
from inferlog.pipeline.report.periods import MINUTE_MS, Traffic
from inferlog.pipeline.report.profiles import (
    MIN_CALLS,
    Feature,
    PeriodSummary,
)
from inferlog.pipeline.report.summaries import Mix, Share, Sketch
from inferlog.schemas.calls.call import FAILED
from inferlog.schemas.calls.times import DAY_MS, moment_of

# Night and day, or a weekday and the only weekend, can differ by this ratio with nothing wrong.
_LEAST_VOLUME_UNLIKE = 6
_USUAL_HOURS = 3
# A model is silent after this many times its longest pause, and this much more.
_LONGER_PAUSE, _LEAST_SILENCE = 1.5, 30 * MINUTE_MS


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
        if not before:
            return None
        if not (both := Share.pooled([now, *before])).whole:
            return Effect(0, math.inf)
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
            yield checks.finding("errors", None, text, change, "cohens_h", math.sqrt(now - before), FAILED)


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
        shared.append("lacked " + ", ".join(one.title.removeprefix("request.") for one in lacked))
    return f"; most of them {' and '.join(shared)}" if shared else ""


def check_latency(checks: Checks, series: list[Sketch]) -> Iterator[Finding]:
    """Yield rises in the median latency, or in the share of very slow calls."""

    def of_medians(now: Sketch, before: Sketch) -> Effect:
        is_clear = measures.of_numbers(now, before, 0, checks.alpha).is_change
        gap = measures.log_ratio(now.quantile(0.5) + 1, before.quantile(0.5) + 1)
        return Effect(abs(gap), math.log(LEAST_LATENCY) if is_clear else math.inf, UP if gap > 0 else DOWN)

    def slow(now: Sketch, before: Sketch) -> tuple[float, Share, Share]:
        limit = rounded(max(far_limits(before)[1], 2 * before.quantile(0.5)))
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
            rows = f"eval_duration_us > {limit:.0f}"
            finding = checks.finding(
                "latency", "eval_duration_us", text, change, "cohens_h", late.value, rows
            )
            shares = [one.outside(-math.inf, limit).value if one.whole else None for one in series]
            finding.trend = Trend(f"calls that took over {duration(limit)}", {"slow": shares}, percent)
            yield finding


def check_versions(checks: Checks, series: list[Mix]) -> Iterator[Finding]:
    """Yield a finding for each period in which a model version first appears, or a usual one is gone."""
    known: set[str] = set()
    arrivals = []
    for at, (period, mix) in enumerate(zip(checks.periods, series, strict=True)):
        new = sorted(mix.weights.keys() - known, key=lambda one: (-mix.weights[one], one))
        known.update(new)
        if new and at and not period.is_baseline:
            share = sum(mix.share(one).value for one in new)
            text = f"{_versions(new)} first seen, {percent(share)} of rows"
            rows = f"model_version IN ({', '.join(map(literal, new))})"
            arrivals.append(checks.finding("version", "model_version", text, arrival(at), "", 0, rows))
    yield from arrivals
    for at, gone in _gone_versions(checks, series).items():
        share = sum(pool(series, range(max(at - 3, 0), at)).share(one).value for one in gone)
        text = f"{_versions(gone)} no longer seen, after {percent(share)} of rows"
        # A version that replaces another is one event.
        if replacing := next((one for one in arrivals if at in one.change.starts), None):
            replacing.text += f", in place of {_versions(gone)}"
        else:
            change = Change([at], [], Effect(0, 1), True, frozenset({at - 1}))
            yield checks.finding("version", "model_version", text, change, "", 0)


def arrival(at: int) -> Change:
    """Return the change for something first seen in this period, which may tell only in the next one."""
    return Change([at], [], Effect(0, 1), True, frozenset({at + 1}))


def _versions(names: list[str]) -> str:
    return f"version{'s' * (len(names) > 1)} {listed(map(printable, names), 3)}"


def _gone_versions(checks: Checks, series: list[Mix]) -> dict[int, list[str]]:
    """Return, by the first period without them, the versions that chance doesn't explain the absence of."""
    gone: dict[int, list[str]] = {}
    for name in Mix.pooled(series).weights:
        last = max(at for at, mix in enumerate(series) if name in mix.weights)
        later = [
            at
            for at in range(last + 1, len(series))
            if series[at].whole and not checks.periods[at].is_baseline
        ]
        share = pool(series, range(max(last - 2, 0), last + 1)).share(name).value
        is_long = sum(len(checks.periods[at].times) for at in later) >= 0.9 * checks.periods[0].length
        if is_long and share * pool(series, later).n >= MIN_CALLS:
            gone.setdefault(later[0], []).append(name)
    return gone


def check_silence(checks: Checks, traffic: Traffic, falls: list[Finding]) -> Iterator[Finding]:
    """Yield a finding if the calls stopped for longer than they ever pause, and `falls` has none for that."""
    periods, end = checks.periods, checks.periods[-1].times.stop
    last = int(traffic.minutes[-1]) if len(traffic.minutes) else None
    if last is None:
        during = [at for at, period in enumerate(periods) if not period.is_baseline]
        text, silent_at = "no calls", 0
    else:
        ended = [one.times for one in falls if one.change.is_over]
        silent_at = last + round(_LONGER_PAUSE * traffic.longest_pause(ended)) + _LEAST_SILENCE
        if end <= silent_at:
            return
        during = [at for at, period in enumerate(periods) if period.times.stop > last + MINUTE_MS]
        text = f"no calls after {moment_of(last).day} {moment_of(last):%b %H:%M}"
    if lasting := next((one for one in falls if not one.change.is_over), None):
        lasting.text += f"; {text}" if lasting.harm < 1 and last else ""
        lasting.harm = 1
    else:
        confirmed = next(at for at in during if periods[at].times.stop > silent_at)
        change = Change(during, [], Effect(0, 1), confirmed=confirmed)
        yield checks.finding("volume", None, text, change, "", 1)
