"""Looks for what the metrics don't show: other outputs, and the rows without a label."""

from collections.abc import Iterator

import pyarrow as pa

from inferlog.pipeline.compare.calls import Calls
from inferlog.pipeline.compare.pairs import Pairs
from inferlog.pipeline.observe.counts import listed
from inferlog.pipeline.report.formatting import percent
from inferlog.pipeline.report.summaries import LARGEST

_LESS_AGREEMENT = 0.1
_LEAST_CALLS, _CLEAR_Z = 30, 3.5


def changed_outputs(pairs: Pairs, agreement: float, is_served: bool) -> Iterator[str]:
    """Yield a clause for each output that the candidate lacks, or that moved far more than the judged one."""
    if pairs.lacking and is_served:  # a batch job needn't write all outputs
        yield f"it has no {listed(pairs.lacking, 5)}"
    for output in pairs.others:
        if (output.agreement or 0) < agreement - _LESS_AGREEMENT:
            yield f"{output.name} agrees in only {percent(output.agreement or 0)} of the rows"


def changed_forms(pairs: Pairs) -> Iterator[str]:
    """Yield a sentence for each output that the candidate's callers would have to read in another way."""
    for old, new in pairs.fields:
        if old.names != new.names:
            yield f"The candidate has {new} where the current model has {old}."
        if old.holds_numbers and new.item == pa.string():
            yield f"The candidate has text in {new}, where the current model has numbers."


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
