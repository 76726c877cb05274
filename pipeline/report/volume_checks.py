"""Finds changes in the number of calls, hours without any, and a model that has fallen silent."""

import math
import statistics
from collections.abc import Iterator

import numpy as np

from inferlog.pipeline.report import measures
from inferlog.pipeline.report.changes import (
    USUAL_PERIODS,
    Change,
    find_changes,
)
from inferlog.pipeline.report.checks import (
    LEAST_VOLUME,
    Checks,
)
from inferlog.pipeline.report.findings import Finding, condition
from inferlog.pipeline.report.formatting import direction, rounded
from inferlog.pipeline.report.measures import Effect
from inferlog.pipeline.report.periods import MINUTE_MS, Period, Traffic
from inferlog.pipeline.report.profiles import (
    MIN_CALLS,
)
from inferlog.pipeline.report.summaries import Share
from inferlog.schemas.calls.times import DAY_MS, HOUR_MS, moment_of

# Night and day, or a weekday and the only weekend, can differ by this ratio with nothing wrong.
_LEAST_VOLUME_UNLIKE = 6
_USUAL_HOURS = 3
# A model is silent after this many times its longest pause, and this much more.
_LONGER_PAUSE, _LEAST_SILENCE = 1.5, 30 * MINUTE_MS
_FALSE_OUTAGES = 0.003  # the chance that a report takes a pause for an outage
_WEEK_MS = 7 * DAY_MS


def check_traffic(checks: Checks, traffic: list[Traffic]) -> list[Finding]:
    """Return the findings of the kind `volume`. `traffic` has the calls that each period belongs to."""
    falls = list(_check_volume(checks, traffic))
    falls += list(_check_outages(checks, traffic[-1], falls))
    return [*falls, *_check_silence(checks, traffic[-1], falls)]


def _check_volume(checks: Checks, traffic: list[Traffic]) -> Iterator[Finding]:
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
    for change in find_changes(
        periods, compare, weekly=True, memory=memory, skipped=_days_off(periods, traffic)
    ):
        seen, before, _ = counts(at := change.during[0], change.usual)
        now, usual = seen.whole, statistics.median(one.whole for one in before)
        text = f"{f'{now:,.0f}' if now else 'no'} calls, {direction(now, usual)} from a usual {usual:,.0f}"
        text += "" if periods[at].is_whole else f" in that part of the {'day' if by_day else 'hour'}"
        harm = 1 - now / usual if now < usual else (1 - usual / now) / 2
        yield checks.finding("volume", None, text, change, "log_ratio", harm)


def _days_off(periods: list[Period], traffic: list[Traffic]) -> set[int]:
    """Return the days without calls whose weekday mostly has none, as between the runs of a weekly job."""
    calls = np.array([one.rows(period.times) for one, period in zip(traffic, periods, strict=True)])
    starts, pauses, off = np.array([one.start for one in periods]), np.cumsum(calls > 0), set()
    for at in np.flatnonzero(calls == 0).tolist():
        # One long pause doesn't excuse itself, and nor does one that has not ended excuse an earlier one.
        counts = (calls > 0) | ((pauses != pauses[at]) & (pauses < pauses[-1]))
        peers = counts & ((starts - starts[at]) % _WEEK_MS == 0)
        if peers.any() and (calls[peers] == 0).mean() > 0.5:
            off.add(at)
    return off


def _check_outages(checks: Checks, traffic: Traffic, falls: list[Finding]) -> Iterator[Finding]:
    """Yield each pause of several hours in which other days had calls, unless `falls` has its day."""
    periods, minutes = checks.periods, traffic.minutes
    if periods[0].length != DAY_MS or not len(minutes):
        return
    judged = [at for at, period in enumerate(periods) if not period.is_baseline]
    told = {at for one in falls for at in one.change.during}
    hours = np.array(
        [ms for at in judged for ms in range(periods[at].start, periods[at].times.stop, HOUR_MS)]
    )
    hours = hours[(hours >= minutes[0]) & (hours + HOUR_MS <= minutes[-1])]
    calls = np.array([traffic.failures(range(ms, ms + HOUR_MS)).whole for ms in hours.tolist()])
    # Hours are alike if they have the same time of day, and both or neither lie in a weekend.
    kinds = hours % DAY_MS // HOUR_MS + 24 * ((hours // DAY_MS + 3) % 7 >= 5)
    for before in np.flatnonzero(np.diff(minutes) > 2 * HOUR_MS):
        pause = range(int(minutes[before]) + MINUTE_MS, int(minutes[before + 1]))
        during = [
            at for at in judged if periods[at].start < pause.stop and pause.start < periods[at].times.stop
        ]
        inside = (hours >= pause.start) & (hours + HOUR_MS <= pause.stop)
        if not inside.any() or told.intersection(during):
            continue
        seen, empty, total = (
            np.bincount(kinds[~inside], one[~inside], 48)[kinds[inside]]
            for one in (np.ones(len(hours)), calls == 0, calls)
        )
        chances = (empty + 0.5) / (seen + 1)  # that such an hour is empty
        are_missed = chances < 0.5
        usual = (total[are_missed] / seen[are_missed]).sum()
        weeks = (np.isin(hours + shift, hours[inside][are_missed]) for shift in (-_WEEK_MS, _WEEK_MS))
        is_weekly = any(same.any() and (calls[same] == 0).mean() > 0.5 for same in weeks)
        if chances[are_missed].prod() * len(hours) < _FALSE_OUTAGES and usual >= MIN_CALLS and not is_weekly:
            since, until = (_minute(ms) for ms in (pause.start, pause.stop))
            text = f"no calls from {since} to {until}, against a usual {rounded(usual):,.0f}"
            change = Change(during, [], Effect(0, 1), is_over=True, confirmed=during[-1])
            yield checks.finding(
                "volume", None, text, change, "", min(len(pause) / DAY_MS, 0.9), condition(pause)
            )


def _minute(ms: int) -> str:
    return f"{moment_of(ms).day} {moment_of(ms):%b %H:%M}"


def _check_silence(checks: Checks, traffic: Traffic, falls: list[Finding]) -> Iterator[Finding]:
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
        text = f"no calls after {_minute(last)}"
    if lasting := next((one for one in falls if not one.change.is_over), None):
        lasting.text += f"; {text}" if lasting.harm < 1 and last else ""
        lasting.harm = 1
    else:
        confirmed = next(at for at in during if periods[at].times.stop > silent_at)
        change = Change(during, [], Effect(0, 1), confirmed=confirmed)
        yield checks.finding("volume", None, text, change, "", 1)
