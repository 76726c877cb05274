"""Finds changes in the number of calls, hours without any, and a model that has fallen silent.

Hours without calls are a finding if chance can't explain them, judging by the same hours of other days. With
four weeks of calls, that takes about four hours. Hours that are also empty in other weeks are no finding.
"""

import math
import statistics
from collections.abc import Callable, Iterator

import numpy as np

from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.report import measures
from inferlog.pipeline.report.changes import USUAL_PERIODS, Change, find_changes
from inferlog.pipeline.report.checks import LEAST_VOLUME, Checks
from inferlog.pipeline.report.findings import Finding, condition
from inferlog.pipeline.report.formatting import direction, rounded
from inferlog.pipeline.report.measures import Effect
from inferlog.pipeline.report.periods import MAX_DAYS, Traffic, in_weekend
from inferlog.pipeline.report.profiles import MIN_CALLS
from inferlog.pipeline.report.row_choice import RowChoice
from inferlog.pipeline.report.summaries import Share
from inferlog.schemas.calls.times import DAY_MS, HOUR_MS, MINUTE_MS, moment_of

# Night and day, or a weekday and the only weekend, can differ by this ratio with nothing wrong.
_LEAST_VOLUME_UNLIKE = 6
_USUAL_HOURS = 3
# A model is silent after this many times its longest pause, and this much more.
_LONGER_PAUSE, _LEAST_SILENCE = 1.5, 30 * MINUTE_MS
_FALSE_OUTAGES = 0.003  # the chance that a report takes a pause for an outage
_LEAST_OUTAGE = 2 * HOUR_MS
_WEEK_MS, _WEEKS = 7 * DAY_MS, 8
HISTORY_MS = 100 * DAY_MS  # enough for two pauses of a monthly job
# Reads the report's calls and those of the HISTORY_MS before, which tell when the model usually pauses.
History = Callable[[], Traffic]


def check_traffic(
    checks: Checks, traffic: list[Traffic], history: History, calls_per_visit: float, end: int | None
) -> list[Finding]:
    """Return the findings of the kind `volume`.

    `traffic` has the calls that each period belongs to. Silence is judged up to `end`, which can lie far
    beyond the last period.
    """
    falls = list(_check_volume(checks, traffic, history, calls_per_visit))
    if checks.periods[0].length == DAY_MS and traffic[-1].longest_pauses([])[0] > _LEAST_OUTAGE:
        falls += list(_check_outages(checks, history(), calls_per_visit, falls))
    return [
        *falls,
        *_check_silence(checks, traffic[-1], history, end or checks.periods[-1].times.stop, falls),
    ]


def _check_volume(
    checks: Checks, traffic: list[Traffic], history: History, calls_per_visit: float
) -> Iterator[Finding]:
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
        usual = statistics.median(one.whole for one in before)
        weight = both.squares / both.whole * calls_per_visit
        return measures.of_counts(now.whole, usual, len(before), weight, least, checks.alpha)

    memory = USUAL_PERIODS if by_day else _USUAL_HOURS
    empty = (at for at, period in enumerate(periods) if not traffic[at].rows(period.times))
    off = {at for at in empty if _is_time_off(periods[at].times, history())}
    for change in find_changes(periods, compare, weekly=True, memory=memory, skipped=off):
        seen, before, _ = counts(at := change.during[0], change.usual)
        now, usual = seen.whole, statistics.median(one.whole for one in before)
        text = counted(round(now), "call") if now else "no calls"
        text += f", {direction(now, usual)} from a usual {usual:,.0f}"
        text += "" if periods[at].is_whole else f" in that part of the {'day' if by_day else 'hour'}"
        harm = 1 - now / usual if now < usual else (1 - usual / now) / 2
        yield checks.finding("volume", None, text, change, "log_ratio", harm)


def _is_time_off(times: range, history: Traffic) -> bool:
    """Return whether these times had no calls in most other weeks, as between the runs of a weekly job."""
    minutes, are_empty = history.minutes, []
    own_pause = np.searchsorted(minutes, times.start)
    for shift in (sign * ms for ms in range(_WEEK_MS, HISTORY_MS, _WEEK_MS) for sign in (-1, 1)):
        first, last = np.searchsorted(minutes, (times.start + shift, times.stop + shift))
        # A long pause doesn't excuse itself, and the times before and after all calls tell nothing.
        if first < last or first not in (0, own_pause, len(minutes)):
            are_empty.append(first == last)
    nearest = are_empty[:_WEEKS]
    return any(nearest[:2]) and 2 * sum(nearest) > len(nearest)  # the weeks before a launch excuse nothing


def _check_outages(
    checks: Checks, traffic: Traffic, calls_per_visit: float, falls: list[Finding]
) -> Iterator[Finding]:
    """Yield each pause of several hours in which other days had calls, unless `falls` has its day."""
    periods, minutes = checks.periods, traffic.minutes
    judged = [at for at, period in enumerate(periods) if not period.is_baseline]
    told = {at for one in falls for at in one.change.during}
    days = np.unique(
        [*(periods[at].start for at in judged), *np.unique(minutes // DAY_MS)[-MAX_DAYS:] * DAY_MS]
    )
    hours = (days[:, None] + np.arange(0, DAY_MS, HOUR_MS)).ravel()
    hours = hours[(hours >= minutes[0]) & (hours + HOUR_MS <= minutes[-1])]
    calls = np.array([traffic.failures(range(ms, ms + HOUR_MS)).whole for ms in hours.tolist()])
    # Hours are alike if they have the same time of day, and both or neither lie in a weekend.
    kinds = hours % DAY_MS // HOUR_MS + 24 * np.array([in_weekend(ms) for ms in hours.tolist()], int)
    for before in np.flatnonzero(np.diff(minutes) > _LEAST_OUTAGE):
        pause = range(int(minutes[before]) + MINUTE_MS, int(minutes[before + 1]))
        during = [
            at for at in judged if periods[at].start < pause.stop and pause.start < periods[at].times.stop
        ]
        inside = (hours >= pause.start) & (hours + HOUR_MS <= pause.stop)
        if not (inside.any() and during) or told.intersection(during):
            continue
        seen, empty, total = (
            np.bincount(kinds[~inside], one[~inside], 48)[kinds[inside]]
            for one in (np.ones(len(hours)), calls == 0, calls)
        )
        chances = (empty + 0.5) / (seen + 1)  # that such an hour is empty
        are_missed = chances < 0.5
        usual = (total[are_missed] / seen[are_missed]).sum()
        if chances[are_missed].prod() * len(hours) >= _FALSE_OUTAGES or usual < MIN_CALLS * calls_per_visit:
            continue
        missed = (range(ms, ms + HOUR_MS) for ms in hours[inside][are_missed].tolist())
        if 2 * sum(_is_time_off(one, traffic) for one in missed) <= are_missed.sum():
            since, until = (_minute(ms) for ms in (pause.start, pause.stop))
            text = f"no calls from {since} to {until}, against a usual {rounded(usual):,.0f}"
            change = Change(during, [], Effect(0, 1), is_over=True, confirmed=during[-1])
            yield checks.finding(
                "volume", None, text, change, "", min(len(pause) / DAY_MS, 0.9), RowChoice(condition(pause))
            )


def _minute(ms: int) -> str:
    return f"{moment_of(ms).day} {moment_of(ms):%b %H:%M}"


def _check_silence(
    checks: Checks, traffic: Traffic, history: History, end: int, falls: list[Finding]
) -> Iterator[Finding]:
    """Yield a finding if the calls stopped for longer than they ever pause, and `falls` has none for that."""
    periods = checks.periods
    last = int(traffic.minutes[-1]) if len(traffic.minutes) else None
    if last and end <= last + _LEAST_SILENCE:
        return
    ended, silent_at = [one.times for one in falls if one.change.is_over], 0
    if len((past := history()).minutes):
        # Before the report's range, the longest pause may have been an outage.
        pause = max(traffic.longest_pauses(ended)[0], past.longest_pauses(ended)[1])
        silent_at = int(past.minutes[-1]) + round(_LONGER_PAUSE * pause) + _LEAST_SILENCE
    if end <= silent_at:
        return
    silent = (at for at, period in enumerate(periods) if period.times.stop > (last or 0) + MINUTE_MS)
    during = [at for at in silent if not periods[at].is_baseline]
    text = f"no calls after {_minute(last)}" if last else "no calls"
    if lasting := next((one for one in falls if not one.change.is_over), None):
        lasting.text += f"; {text}" if lasting.harm < 1 and last else ""
        lasting.harm = 1
    else:
        confirmed = next((at for at in during if periods[at].times.stop > silent_at), during[-1])
        change = Change(during, [], Effect(0, 1), confirmed=confirmed)
        yield checks.finding("volume", None, text, change, "", 1)
