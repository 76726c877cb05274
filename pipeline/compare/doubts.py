"""Looks for what the metrics don't show: other outputs, and the rows without a label."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from inferlog.pipeline.compare.matching import varies
from inferlog.pipeline.compare.pairs import Pairs
from inferlog.pipeline.observe.counts import listed
from inferlog.pipeline.report.formatting import percent
from inferlog.pipeline.report.summaries import LARGEST

_LESS_AGREEMENT = 0.1
_LEAST_CALLS, _CLEAR_Z = 30, 3.5


def changed_outputs(pairs: Pairs, agreement: float, is_served: bool) -> Iterator[tuple[str, bool]]:
    """Yield a clause for each other output that has changed, and whether that rules out `better`.

    A changed amount doesn't, since any retraining moves it.
    """
    if pairs.lacking and is_served:  # a batch job needn't write all outputs
        yield f"it has no {listed(pairs.lacking, 5)}", True
    for output in pairs.others:
        if (output.agreement or 0) < agreement - _LESS_AGREEMENT:
            share = percent(output.agreement or 0)
            yield f"{output.name} agrees in only {share} of the rows", output.form == "class"
    if pairs.skipped and not any(varies(pairs.sides[0], own.sql) for own, _ in pairs.fields):
        yield f"that value never varies, and {listed(pairs.skipped, 3)} was not compared", False


def changed_forms(pairs: Pairs) -> Iterator[str]:
    """Yield a sentence for each output that the candidate's callers would have to read in another way."""
    for old, new in pairs.fields:
        if old.names != new.names:
            yield f"The candidate has {new} where the current model has {old}."
        if old.holds_numbers and new.item == pa.string():
            yield f"The candidate has text in {new}, where the current model has none."


def doubts_of_labels(pairs: Pairs) -> Iterator[str]:
    """Yield a clause for each reason not to trust what the labels say of the candidate."""
    rows = replace(pairs.sides[0], view=f"{pairs.outputs[0].table} SEMI JOIN {pairs.answered} USING (n)")
    if varies(rows, "current") and not varies(rows, "candidate"):
        yield "it gives every call the same answer"
    if _differ_more_without_labels(pairs):
        yield "the models differ far more on the calls that have no label"


def _differ_more_without_labels(pairs: Pairs) -> bool:
    output = pairs.outputs[0]
    is_amount = pairs.rules[0].task == "numbers"
    gap = f"least(abs(candidate - current), {LARGEST})" if is_amount else "1 - agrees::INTEGER"
    groups = pairs.sides[0].workspace.rows(f"""
        SELECT avg(gap), var_pop(gap) / count(*) FROM (
            SELECT has_label, avg({gap}) AS gap FROM {output.table} JOIN {pairs.answered} USING (n)
            WHERE current NOTNULL GROUP BY has_label, unit)
        WHERE gap NOTNULL GROUP BY has_label HAVING count(*) >= {_LEAST_CALLS} ORDER BY has_label
    """)
    if len(groups) < 2:
        return False
    (without, one), (labelled, other) = groups
    is_large = without > 2 * labelled + (0 if is_amount else _LESS_AGREEMENT / 2)
    return bool(is_large and without - labelled > _CLEAR_Z * (one + other) ** 0.5)
