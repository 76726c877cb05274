"""Searches the inputs and tags for sizeable segments on which the candidate does worst."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from inferlog.pipeline.compare.estimates import LOSSES, Difference, Paired
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.query.sql import LABEL_CLASS
from inferlog.pipeline.report.profiles import MAX_VALUE_LENGTH, Feature, features_of
from inferlog.pipeline.report.segments.sample import MAX_COLUMNS, VERSION, Column, Condition
from inferlog.pipeline.report.summaries import Floats

_MIN_SHARE, _MAX_SHARE, _MIN_CALLS = 0.03, 0.8, 30
# Any retraining gains a little in one place and loses a little in another. So a segment is worse only if it
# has clearly lost more than the tolerance, and is estimated to have lost this many times as much.
# Two equally good fits of a linear model can differ by 10% in the MAE of a segment.
_TOLERANCES, _TOLERANCES_OF_LOSS = 5, 15
CUTS = np.array([0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95])
_TESTED, SHOWN = 30, 5
_ROUTE = Feature("route", "text", "route", title="the route", plain_sql="route")
_LABEL = Feature("label", "text", "label", title="the label", plain_sql="label")


@dataclass(frozen=True)
class Segment:
    condition: Condition
    rows: int
    share: float  # of the weight
    difference: Difference
    is_worse: bool  # clearly, also after allowing for how many segments there are to choose from


def worst_segments(
    columns: list[Column], paired: Paired, metrics: list[str], tolerance: float, alpha: float
) -> list[Segment]:
    """Return the segments in which one of these metrics falls most clearly, with few rows in common.

    Each column, and each of its conditions, gets an equal part of `alpha`, which is the chance of finding
    any segment clearly worse by mistake.
    """
    weights = paired.weights
    gains = {name: parts for name in metrics if (parts := _gains(paired, name)) is not None}
    screened = []
    for column in columns:
        starts, stops = column.ranges
        shares = sums_by_condition(column, weights) / weights.sum()
        sizeable = np.flatnonzero((shares >= _MIN_SHARE - 1e-9) & (shares <= _MAX_SHARE))
        for name, own in gains.items():
            # A rough z for every condition at once. The best are then tested as the whole is.
            z = sums_by_condition(column, own) / np.sqrt(sums_by_condition(column, own * own).clip(1e-300))
            for at in sizeable[np.argsort(z[sizeable], kind="stable")[:3]]:
                own_alpha = alpha / len(columns) / len(sizeable) / len(gains)
                screened.append((z[at], Condition(column, range(starts[at], stops[at])), name, own_alpha))
    tested = []
    for _, condition, name, own_alpha in sorted(screened, key=lambda one: one[0])[:_TESTED]:
        inside = np.flatnonzero(condition.rows)
        found = paired.difference(name, inside)
        if found and found.calls >= _MIN_CALLS and -found.gain > found.tolerated(tolerance):
            share = float(weights[inside].sum() / weights.sum())
            lost, tolerated = -found.gain, found.tolerated(tolerance)
            times = _TOLERANCES_OF_LOSS if name in LOSSES else _TOLERANCES
            is_worse = lost - found.margin(own_alpha) > tolerated and lost >= times * tolerated
            tested.append(Segment(condition, len(inside), share, found, is_worse))
    tested.sort(key=lambda one: (not one.is_worse, one.difference.gain / (one.difference.error or 1e-300)))
    return list(_distinct(tested))[:SHOWN]


def lost_classes(labels: Column, paired: Paired, alpha: float) -> Iterator[Segment]:
    """Yield each true class of which the candidate clearly finds under half as much, however rare it is."""
    hits = [
        one.influence + one.value * paired.weights / paired.weights.sum()
        for one in paired.estimates("accuracy")
    ]
    current, candidate = (sums_by_condition(labels, one) for one in hits)
    for code in np.flatnonzero(2 * candidate < current).tolist():
        condition = Condition(labels, range(code, code + 1))
        found = paired.difference("accuracy", inside := np.flatnonzero(condition.rows))
        if found and found.calls >= _MIN_CALLS and found.side(0, alpha / len(labels.values)) < 0:
            share = float(paired.weights[inside].sum() / paired.weights.sum())
            yield Segment(condition, len(inside), share, found, True)


def sums_by_condition(column: Column, values: Floats) -> Floats:
    """Return the sum of the rows' values for each of the column's conditions."""
    running = np.concatenate([[0], np.bincount(column.codes, values, len(column.values)).cumsum()])
    return np.asarray(running[column.ranges[1]] - running[column.ranges[0]])


def _gains(paired: Paired, name: str) -> Floats | None:
    """Return each row's part in the candidate's gain in a metric, or None if that is undefined."""
    current, candidate = paired.estimates(name)
    shares = paired.weights / paired.weights.sum()
    parts = candidate.influence - current.influence + (candidate.value - current.value) * shares
    return (-parts if name in LOSSES else parts) if np.isfinite(parts).all() else None


def _distinct(segments: list[Segment]) -> Iterator[Segment]:
    """Yield the segments but for those that have much the same rows as an earlier one."""
    taken: Any = False
    for segment in segments:
        inside = segment.condition.rows
        if 2 * (inside & taken).sum() < min(segment.rows, np.sum(taken) or np.inf):
            taken = taken | inside
            yield segment


def dividing_columns(rows: SelectedRows, paired: Paired, by_call: bool) -> Iterator[Column]:
    """Yield the columns that divide the rows of `paired`. As in a report, none is an id or a rare value.

    With `by_call`, a column must be the same throughout each call.
    """
    workspace, first_rows = rows.workspace, _first_rows(paired)
    rows = replace(rows, schema=pa.schema(one for one in rows.schema if one.name != "outputs"))
    features = [one for one in features_of([rows]) if one.form != "id"]
    for feature in [VERSION, _ROUTE, *sorted(features, key=lambda one: one.form != "text")[:MAX_COLUMNS]]:
        sql = feature.sql
        varies = f"SELECT 1 FROM {rows.view} GROUP BY call HAVING min({sql}) <> max({sql}) LIMIT 1"
        if by_call and workspace.row(varies):
            continue
        if feature.form == "text":
            sql = f"if(length({sql}) <= {MAX_VALUE_LENGTH}, {sql}, NULL)"
        values = _values(rows, sql)
        if values.null_count == len(values):
            continue
        if feature.form == "text":
            column = Column.of_text(feature, values, first_rows, set())
        else:
            column = Column.of_numbers(feature, values.to_numpy(), CUTS)
            column.numbers = np.empty(0)  # which only finer ranges would need, and takes most of the memory
        if len(column.ranges[0]) and np.ptp(column.codes):
            yield column


def label_column(rows: SelectedRows, paired: Paired) -> Column:
    """Return the true classes of the rows of `paired`."""
    return Column.of_text(_LABEL, _values(rows, LABEL_CLASS), _first_rows(paired), set())


def _values(rows: SelectedRows, sql: str) -> Any:
    return rows.workspace.arrow(f"SELECT {sql} FROM {rows.view} ORDER BY n").column(0)


def _first_rows(paired: Paired) -> np.ndarray:
    """Return which rows are the first of their call."""
    is_first = np.zeros(len(paired.units), bool)
    is_first[np.unique(paired.units, return_index=True)[1]] = True
    return is_first
