"""Looks for what the metrics don't show: other outputs, rows without a label, and where calls fail."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from inferlog.pipeline.compare.calls import Calls
from inferlog.pipeline.compare.judging import paired_on
from inferlog.pipeline.compare.outputs import columns_of
from inferlog.pipeline.compare.pairs import Pairs
from inferlog.pipeline.compare.segments import dividing_columns, sums_by_condition
from inferlog.pipeline.observe.counts import listed
from inferlog.pipeline.report.formatting import percent
from inferlog.pipeline.report.segments.sample import Condition
from inferlog.pipeline.report.summaries import LARGEST

_LESS_AGREEMENT = 0.1
_LEAST_CALLS, _CLEAR_Z = 30, 3.5
_LEAST_FAILED, _MOST = 10, 0.9


def changed_outputs(pairs: Pairs, agreement: float) -> Iterator[str]:
    """Yield a clause for each output that the candidate lacks, or that moved far more than the judged one."""
    if pairs.lacking:
        yield f"it has no {listed(pairs.lacking, 5)}"
    for output in pairs.others:
        if (output.agreement or 0) < agreement - _LESS_AGREEMENT:
            yield f"{output.name} agrees in only {percent(output.agreement or 0)} of the rows"


def differ_more_without_labels(calls: Calls, pairs: Pairs) -> bool:
    """Return whether the models are clearly further apart on the rows without a label than on the others."""
    output = pairs.outputs[0]
    is_amount = pairs.rules[0].task == "numbers"
    gap = f"least(abs(candidate - current), {LARGEST})" if is_amount else "1 - agrees::INTEGER"
    groups = calls.workspace.rows(f"""
        SELECT avg(gap), var_pop(gap) / count(*) FROM (
            SELECT is_judged, avg({gap}) AS gap FROM {output.table} JOIN {pairs.answered} USING (n)
            GROUP BY is_judged, unit)
        WHERE gap NOTNULL GROUP BY is_judged HAVING count(*) >= {_LEAST_CALLS} ORDER BY is_judged
    """)
    if len(groups) < 2:
        return False
    (without, one), (labelled, other) = groups
    is_large = without > 2 * labelled + (0 if is_amount else _LESS_AGREEMENT / 2)
    return bool(is_large and without - labelled > _CLEAR_Z * (one + other) ** 0.5)


def where_calls_fail(calls: Calls, pairs: Pairs, count: int) -> Condition | None:
    """Return the smallest segment that has nearly all of the `count` failed calls, if it is small enough."""
    if not _LEAST_FAILED <= count <= calls.count / 2:
        return None
    workspace = calls.workspace
    (failed,) = columns_of(workspace, f"SELECT (failure NOTNULL)::DOUBLE FROM {pairs.table} ORDER BY n")
    view = workspace.create_view("inputs", f"FROM {calls.view} SEMI JOIN {pairs.table} USING (n)")
    found = []
    for column in dividing_columns(replace(calls.rows, view=view), paired_on(workspace, view, {}), False):
        sizes, hits = (sums_by_condition(column, one) / one.sum() for one in (np.ones(len(failed)), failed))
        for at in np.flatnonzero((hits >= _MOST) & (sizes <= 0.5)):
            found.append((sizes[at], Condition(column, range(*(ends[at] for ends in column.ranges)))))
    return min(found, key=lambda one: one[0])[1] if found else None
