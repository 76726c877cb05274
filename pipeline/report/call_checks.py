"""Finds changes in the calls' errors, latency and versions, and puts them into words."""

import math
from collections.abc import Iterator
from dataclasses import replace

from inferlog.pipeline.observe.counts import listed
from inferlog.pipeline.report import measures
from inferlog.pipeline.report.changes import (
    DOWN,
    UP,
    Change,
    comparing,
    pool,
)
from inferlog.pipeline.report.checks import (
    LEAST_ERRORS,
    LEAST_LATENCY,
    LEAST_OUTLIERS,
    Checks,
    far_limits,
    moved,
)
from inferlog.pipeline.report.findings import Finding, Trend
from inferlog.pipeline.report.formatting import duration, percent, printable, rounded
from inferlog.pipeline.report.measures import Effect
from inferlog.pipeline.report.profiles import (
    MIN_CALLS,
    Feature,
    PeriodSummary,
)
from inferlog.pipeline.report.row_choice import RowChoice
from inferlog.pipeline.report.rows import PeriodRows
from inferlog.pipeline.report.summaries import Mix, Share, Sketch
from inferlog.schemas.calls.call import FAILED


def check_errors(
    checks: Checks,
    failures: list[Share],
    calls: PeriodRows,
    features: list[Feature],
    scanned: list[PeriodSummary],
) -> Iterator[Finding]:
    """Yield rises in the share of calls that failed."""
    repeats = calls.repeats_of_calls(FAILED)
    failures = [replace(one, squares=one.squares * repeats) for one in failures]
    for change, now, before in checks.of_share(failures, LEAST_ERRORS, better=DOWN):
        if now > before:
            text = f"{percent(now)} of calls failed, up from {percent(before)}"
            text += _cause(features, scanned[change.during[0]])
            yield checks.finding(
                "errors", None, text, change, "cohens_h", math.sqrt(now - before), RowChoice(FAILED)
            )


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
            rows = RowChoice.comparing("eval_duration_us", "eval_duration_us", "above", round(limit))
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
            rows = RowChoice.among("model_version", "model_version", new)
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
