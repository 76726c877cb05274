"""Finds the periods in which some of a model's events never became logs, which the tables can't show.

A dead letter counts for the model that it names, at the time of that model's other calls in the same commit.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby

import numpy as np

from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.report.changes import Change
from inferlog.pipeline.report.findings import Finding, Trend
from inferlog.pipeline.report.formatting import percent
from inferlog.pipeline.report.measures import Effect
from inferlog.pipeline.report.periods import Period
from inferlog.pipeline.report.summaries import Floats
from inferlog.pipeline.tables.index import Missing
from inferlog.schemas.calls.times import DAY_MS, HOUR_MS

LEAST_REJECTED = 0.01  # of a period's events. Every lost one counts, since no dead letter has it.


def missing_events(tables: Tables, model: str, times: range) -> list[tuple[int, Missing]]:
    """Return a model's lost and rejected events in a time range, each with the start of its hour.

    Those whose model is not known go under the name "", unless the store has only one model.
    """
    known = tables.models()
    owner_of_nameless = known[0] if len(known) == 1 else ""
    names = {model} - {""} | ({""} if model == owner_of_nameless else set())
    start = max(times.start, tables.catalog.expiry.first_day(model) * DAY_MS) // HOUR_MS
    hours = (one for name in names for one in tables.index.missing.get(name, {}).items())
    return [(hour * HOUR_MS, one) for hour, one in hours if start <= hour < times.stop / HOUR_MS]


def of_no_model(tables: Tables, times: range) -> list[str]:
    """Return a note on the missing events that may be of any model, if there are such."""
    count = round(sum(one.lost + sum(one.rejected.values()) for _, one in missing_events(tables, "", times)))
    return [f"Lost or rejected, and of no known model: {counted(count, 'event')}."] * bool(count)


def check_missing(
    periods: list[Period], calls: list[float], missing: list[tuple[int, Missing]], note: Callable[[str], None]
) -> Iterator[Finding]:
    """Yield a finding for each run of periods with lost events, and for each with many rejected ones."""
    judged = [at for at, period in enumerate(periods) if not period.is_baseline]
    starts = [periods[at].start for at in judged]
    lost, reasons = np.zeros(len(periods)), [Counter[str]() for _ in periods]
    for ms, one in missing:
        at = judged[max(int(np.searchsorted(starts, ms, "right")) - 1, 0)]
        lost[at] += one.lost
        reasons[at].update(one.rejected)
    rejected = np.array([one.total() for one in reasons])
    events = np.array(calls) + lost + rejected

    def finding(counts: Floats, during: list[int], what: str, title: str) -> Finding:
        count, share = max(round(counts[during].sum()), 1), counts[during].sum() / events[during].sum()
        text = f"{counted(count, 'event was', 'events were')} {what.format(percent(share))}"
        change = Change(during, [], Effect(0, 1), is_over=bool(events[during[-1] + 1 :].any()))
        line = [float(part / whole) if whole else None for part, whole in zip(counts, events, strict=True)]
        trend = Trend(title, {"share of events": line}, percent)
        return Finding("lost", None, text, change, periods, harm=float(share), subject=title, trend=trend)

    for during in _runs(lost, events, 0):
        yield finding(lost, during, "lost on the way to the store, {} of all", "lost events")
    told = list(_runs(rejected, events, LEAST_REJECTED))
    for during in told:
        ((reason, _),) = sum((reasons[at] for at in during), Counter[str]()).most_common(1)
        yield finding(
            rejected, during, f"rejected as dead letters, {{}} of all, mostly for {reason}", "rejected events"
        )
    if few := round(rejected.sum() - sum(rejected[during].sum() for during in told)):
        note(f"Rejected as dead letters, too few for a finding: {counted(few, 'event')}.")


def _runs(counts: Floats, events: Floats, least: float) -> Iterator[list[int]]:
    """Yield the runs of periods in which the share reaches `least`, and stays above half of that."""
    busy = np.flatnonzero(events).tolist()
    for is_high, run in groupby(busy, lambda at: counts[at] > least / 2 * events[at]):
        during = list(run)
        if is_high and (counts[during] >= least * events[during]).any():
            yield during
