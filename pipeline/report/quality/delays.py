"""Tells which periods are too early to judge, because some kinds of label take longer to come than others.

A kind is a true class, together with whether the model was right. Numbers count as low, middle or high,
and as right if their error is below the median.
How long each kind takes, and how common it is, are learnt from the oldest third of the labelled periods.
"""

from dataclasses import dataclass

import numpy as np

from inferlog.pipeline.query.sql import literals
from inferlog.pipeline.report.quality.judged import Judged
from inferlog.pipeline.report.rows import PeriodRows
from inferlog.pipeline.report.summaries import Floats
from inferlog.schemas.calls.times import DAY_MS

_MAX_CLASSES = 20  # rarer ones count as one
_LEAST_LABELS = 10  # of a kind, to learn its delay from
# The slowest kind's labels that must have come, as a share of the quickest's. It can move an accuracy by
# at most 0.08 in Cohen's h, which is less than the least that matters.
_EVEN = 0.85
_OVERDUE = 3 * DAY_MS  # a long weekend without labels is no news


@dataclass
class Delays:
    """What is known of how long labels take."""

    labelled: list[int]  # the rows with a label, in each period
    too_early: list[int]  # indexes of periods
    stopped: list[int]  # the last periods, if they have no label long after theirs used to come
    are_overdue: bool  # the periods that are too early lack a kind of label that used to come far sooner
    wait: int  # milliseconds after a period's end until the slowest class has come; 0 if unknown


def learn_delays(calls: PeriodRows, judged: Judged, succeeded: Floats) -> Delays:
    """Return the periods that are too early to judge. `succeeded` has the rows that could get a label."""
    periods, length = calls.periods, calls.periods[0].length
    starts = np.array([period.start for period in periods])
    # The labels are as old as their newest, but one with a wrong clock must not count.
    middle = "median(loss)" if judged.rule.task == "numbers" else "0"
    newest, usual_loss = calls.workspace.row(
        f"SELECT quantile_disc(label_ms, 0.999), {middle} FROM {judged.table}"
    )
    found = calls.workspace.rows(f"""
        SELECT period, {_class_number(calls, judged)},
               coalesce(loss > '{usual_loss or 0!r}'::DOUBLE, false)::INTEGER,
               greatest({newest or 0} - coalesce(label_ms, 0), 0) // {length}
               + 1000000 * (label_ms IS NULL)::INTEGER, count(*)
        FROM {judged.table} GROUP BY ALL
    """)
    # `since` counts the periods from a label's time to the newest. One without a time was always there.
    period, truth, wrong, since, count = np.array(found, np.int64).reshape(-1, 5).T
    counts = np.zeros((len(periods), truth.max(initial=0) + 1, 2))
    np.add.at(counts, (period, truth, wrong), count)
    labelled = counts.sum((1, 2))
    filled = sorted(np.flatnonzero(labelled).tolist(), key=lambda at: starts[at])
    old = filled[: max(len(filled) // 3, 1)]
    later = [at for at in np.argsort(-starts).tolist() if old and starts[at] > starts[old[-1]]]
    usual = counts[old].sum(0)
    due = _labels_due(labelled, succeeded, old) if old else labelled
    early, is_recent, is_old = [], True, np.isin(period, old)
    for at in later:
        expected = usual / usual.sum() * due[at]
        # The old periods' labels that had come when those periods were as young as this one is now.
        had_come = is_old & (since >= (starts[at] - starts[period]) // length)
        come = np.zeros_like(usual)
        np.add.at(come, (truth[had_come], wrong[had_come]), count[had_come])
        lacks_labels = succeeded[at] and (not labelled[at] or _lacks_a_kind(counts[at], expected))
        if _is_uneven(come, usual, counts[at], expected) or (is_recent and lacks_labels):
            early.append(at)
        elif succeeded[at] and labelled[at] >= expected.sum() / 2:
            is_recent = False
    wait, bare = _wait(calls, judged, early), [at for at in early if starts[at] > starts[filled[-1]]]

    def overdue(indexes: list[int]) -> list[int]:
        is_long = indexes and wait is not None and np.ptp(starts[indexes]) > 2 * wait + _OVERDUE
        return sorted(indexes) if is_long else []

    stopped = overdue(bare)
    early = sorted({*early} - {*stopped})
    return Delays(labelled.astype(int).tolist(), early, stopped, bool(overdue(early)), wait or 0)


def _labels_due(labelled: Floats, succeeded: Floats, old: list[int]) -> Floats:
    """Return how many labels each period gets in the end: a share of its rows, or a steady number."""
    counts, shares = labelled[old], labelled[old] / succeeded[old].clip(1)
    if counts.std() / counts.mean() < shares.std() / shares.mean():
        return np.asarray(np.minimum(np.quantile(counts, 0.25), succeeded))
    return np.asarray(np.quantile(shares, 0.25) * succeeded)


def _class_number(calls: PeriodRows, judged: Judged) -> str:
    """Return SQL for a small number that stands for a row's true class."""
    if judged.rule.task == "numbers":
        ((low, high),) = calls.workspace.row(
            f"SELECT quantile_disc(truth, [1 / 3, 2 / 3]) FROM {judged.table}"
        )
        return f"coalesce((truth > '{low!r}'::DOUBLE)::INTEGER + (truth > '{high!r}'::DOUBLE)::INTEGER, 0)"
    commonest = f"SELECT truth FROM {judged.table} GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT {_MAX_CLASSES}"
    return f"coalesce(list_position({literals(one for (one,) in calls.workspace.rows(commonest))}, truth), 0)"


def _is_uneven(come: Floats, usual: Floats, seen: Floats, expected: Floats) -> bool:
    """Return whether, by the labels' times, one kind is still on its way while another has come."""
    if not (known := usual >= _LEAST_LABELS).any():
        return False
    shares = come[known] / usual[known]
    # Labels that were loaded in bulk have misleading times, so those that are due must really be missing.
    are_missing = seen[known] < (shares + 1) / 2 * expected[known]
    return bool(((shares < _EVEN * shares.max()) & are_missing).any())


def _lacks_a_kind(seen: Floats, expected: Floats) -> bool:
    """Return whether labels are missing and those of one kind most of all, which needs no times to tell."""
    missing = expected.sum() - seen.sum()
    if missing <= 0:
        return False
    least_z = 2 if missing > expected.sum() / 4 else 3
    for axis in (1, 0):  # by true class, and then by whether the model was right
        own, full = seen.sum(axis), expected.sum(axis)
        shares = full / full.sum()
        short = (shares * own.sum() - own) / np.sqrt(own.sum() * shares * (1 - shares) + 1e-9)
        # Late labels can't make wrong answers more numerous than they usually get.
        has_grown = not axis and (own > 1.15 * full + 2.5 * np.sqrt(full)).any()
        if short.max() > least_z and missing >= 0.6 * (full - own).clip(0).sum() and not has_grown:
            return True
    return False


def _wait(calls: PeriodRows, judged: Judged, early: list[int]) -> int | None:
    by_class = f"""
        SELECT period, quantile_disc(label_ms, {_EVEN}) AS ms FROM {judged.table} WHERE label_ms NOTNULL
        GROUP BY period, {_class_number(calls, judged)}
    """
    found = calls.workspace.rows(f"SELECT period, max(ms) FROM ({by_class}) GROUP BY 1")
    found = [one for one in found if one[0] not in early]
    ends, arrivals = np.array([(calls.periods[at].times.stop, ms) for at, ms in found]).reshape(-1, 2).T
    if len(found) < 2 or np.ptp(arrivals) < np.ptp(ends) / 4:  # all were loaded at once
        return None
    return max(int(np.median(arrivals - ends)), 0)
