"""Chooses the output to judge, and puts its answers beside the labels in one table.

Up to eight outputs are tried, and the one that agrees best with the labels is judged. Labels that the output
can't have, such as `maybe` among 0 and 1, are set apart if they are under a tenth of all labels, or if they
began later than the others.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.evaluation.ranking import GAIN
from inferlog.pipeline.evaluation.rule import (
    NoProbability,
    OddLabels,
    OutputHints,
    Rule,
    find_rule,
    output_of,
    predictions_of,
)
from inferlog.pipeline.query.fields import Field, members_of
from inferlog.pipeline.query.labels import OnlyPositives
from inferlog.pipeline.query.matching import CALL_COLUMNS
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.query.sql import LABEL_CLASS, literal, literals, quoted
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.report.profiles import MIN_CALLS
from inferlog.pipeline.report.rows import ROW_KEY, PeriodRows
from inferlog.pipeline.report.summaries import LARGEST
from inferlog.schemas.calls.field_names import names_confidence, names_score
from inferlog.schemas.calls.ranking import RANK
from inferlog.schemas.errors import DataError

_JUDGED_COLUMNS = ("weight", "rescued")
_MAX_OUTPUTS, _RULE_ROWS = 8, 20_000
_MAX_ODD = 0.1  # the share of labels that may be set apart; with more, the output is the wrong one
_MAX_ODD_KINDS = 3  # such as lists, words among numbers, and another letter case


@dataclass
class Judged:
    """One output of the labelled rows, in `table`.

    It has `period`, `weight`, `call`, `visitor`, `key`, `label_ms`, `truth`, `predicted`, `scores`,
    `certainty`, `gain` and `loss`. The loss is 1 for a wrong class, or the absolute error, and null for a
    score that only ranks.
    """

    rule: Rule
    table: str
    has_classes: bool  # so that an answer is right or wrong
    ranks: bool  # a call's rows are candidates that the score puts in order
    certainty: str | None  # SQL for a number that tells how sure the model was, which needs no label
    odd: int  # labels that were set apart, as they can't be compared with the output
    merit: tuple[int, float, bool]  # sorts outputs by how well they agree with the labels
    is_wrong: str | None  # SQL on a row and its `label`; null if it is not judged. None without classes.
    earlier_output: Field | None = None  # its name before a renaming, in the rows that lack this output


def columns_to_judge(hints: OutputHints, calls: PeriodRows) -> tuple[str, ...]:
    """Return all that `judge` needs of the rows beside their labels, as for SELECT."""
    members: dict[str, dict[str, str]] = {}
    for root, *below in (
        one.names
        for one in _outputs(calls.schema, hints)
        if one.names[0] not in (*CALL_COLUMNS, *_JUDGED_COLUMNS)
    ):
        members.setdefault(root, {}).update({name: f"{root}[{literal(name)}]" for name in below[:1]})
    packed = [
        f"struct_pack({', '.join(f'{quoted(name)} := {sql}' for name, sql in some.items())}) AS {root}"
        if some
        else quoted(root)
        for root, some in members.items()
    ]
    return (*_JUDGED_COLUMNS, calls.units, f"{ROW_KEY} AS key", *packed)


def _outputs(schema: Any, hints: OutputHints) -> list[Field]:
    """Return every output that `judge` may read."""
    tried, beside = _candidates(schema, hints)
    outputs = [*beside]
    for one in tried:
        with suppress(SetupError):  # `judge` says so, if there are labels that fit
            outputs.append(output_of(schema, one))
    return outputs


def _candidates(schema: Any, hints: OutputHints) -> tuple[list[OutputHints], list[Field]]:
    """Return hints for each output to try, and the outputs that could be a score beside a class."""
    outputs = predictions_of(schema)
    tried = [hints]
    if not hints.output and 1 < len(outputs) <= _MAX_OUTPUTS:
        tried = [replace(hints, output=str(one)) for one in outputs]
    return tried, [one for one in outputs if one.holds_numbers and not one.depth][:_MAX_OUTPUTS]


def judge(rows: SelectedRows, hints: OutputHints, calls: PeriodRows) -> Judged:
    """Return the output that is named, or else the one that best fits the labels."""
    tried, beside = _candidates(rows.schema, hints)
    read = {one.names[0] for one in _outputs(rows.schema, hints)}
    unused = [name for name in CALL_COLUMNS if name not in read]
    query = f"SELECT * EXCLUDE ({', '.join(unused)}) FROM {PeriodRows.of([rows], calls.periods).view}"
    labelled = replace(rows, view=rows.workspace.create_table("labelled", f"{query} WHERE label NOTNULL"))
    found, causes = [], []
    for one in tried:
        try:
            found.append(_judged(labelled, one, beside, is_alone=len(tried) == 1))
        except OnlyPositives:
            raise
        except (DataError, SetupError) as error:
            causes.append(error)
    if not found:
        raise causes[0]
    best = max(found, key=lambda one: one.merit)
    joined = (_joined_if_renamed(rows.workspace, best, one) for one in found if one is not best)
    best = next(filter(None, joined), best)
    for table in {labelled.view, *(one.table for one in found)} - {best.table}:
        rows.workspace.db.execute(f"DROP TABLE {table}")
    return best


def _joined_if_renamed(workspace: Workspace, one: Judged, other: Judged) -> Judged | None:
    """Return two outputs as one, if they are judged alike and no row has both, as after a renaming.

    The result has the name of the one that was served last.
    """
    kinds = {(own.rule.task, own.rule.classes, own.rule.positive, own.has_classes) for own in (one, other)}
    if len(kinds) > 1:
        return None
    first, second = (f"(FROM {own.table} WHERE predicted NOTNULL)" for own in (one, other))
    if workspace.row(f"FROM {first} SEMI JOIN {second} USING (key) LIMIT 1"):
        return None
    ends = [workspace.row(f"SELECT coalesce(max(period), -1) FROM {own}")[0] for own in (first, second)]
    if min(ends) < 0:
        return None
    both = f"FROM {one.table} ANTI JOIN {second} USING (key) UNION ALL FROM {second}"
    later, earlier = (other, one) if ends[1] > ends[0] else (one, other)
    is_wrong = later.is_wrong and f"coalesce({later.is_wrong}, {earlier.is_wrong})"
    table = workspace.create_table("judged", both)
    return replace(later, table=table, is_wrong=is_wrong, earlier_output=earlier.rule.output)


def _judged(rows: SelectedRows, hints: OutputHints, beside: list[Field], is_alone: bool) -> Judged:
    workspace, output = rows.workspace, output_of(rows.schema, hints)
    rows, rule, has_classes, odd, fits = _rule(rows, hints, is_alone or names_confidence(output.keys[-1]))
    certainty = None
    if has_classes and rule.scores:
        certainty = _certainty(rule)
    elif has_classes:
        rule, certainty = _with_score_beside(rows, rule, [one for one in beside if one != output])
    loss = "(truth <> predicted)::DOUBLE" if has_classes else "NULL::DOUBLE"
    if rule.task == "numbers":
        loss = f"CASE WHEN truth - predicted NOTNULL THEN least(abs(truth - predicted), {LARGEST}) END"
    ranks = rule.task == "ranking" or (rule.classes == ("1",) and bool(rows.join and rows.join.item))
    query = f"""
        WITH answers AS MATERIALIZED (  -- or each use of an answer would plan and run the rule again
            SELECT period, weight, call, visitor, key, label_ms, {rule.truth} AS truth,
                   {rule.predicted} AS predicted, {rule.scores or "NULL"} AS scores,
                   ({certainty or "NULL"})::DOUBLE AS certainty, {GAIN if ranks else "NULL"} AS gain
            FROM {rows.view})
        SELECT *, {loss} AS loss FROM answers
    """
    table = workspace.create_table("judged", query)
    (mean,) = workspace.row(
        f"SELECT coalesce(sum(weight * loss) / sum(weight * (loss NOTNULL)::INT), 0) FROM {table}"
    )
    # The class that the model served, beside the score that it cut it from, beats a guess at that cut.
    is_served = rule.task == "classes" and bool(rule.scores)
    merit = 2 + is_served if has_classes else int(rule.task != "scores"), -round(mean, 4), bool(rule.scores)
    is_wrong = f"{rule.truth} <> {rule.predicted}"
    is_wrong = f"CASE WHEN {' AND '.join(fits)} THEN {is_wrong} END" if fits else f"({is_wrong})"
    return Judged(rule, table, has_classes, ranks, certainty, odd, merit, is_wrong if has_classes else None)


class _Fitted(NamedTuple):
    """A rule, and the rows that it can judge."""

    rows: SelectedRows
    rule: Rule
    has_classes: bool
    odd: int  # the rows that were set apart
    fits: list[str]  # the conditions that the other rows' labels meet


def _rule(rows: SelectedRows, hints: OutputHints, may_be_score: bool) -> _Fitted:
    """Return the rule for these rows, after setting apart a few labels that no rule could take."""
    (count,) = rows.workspace.row(f"SELECT count(*) FROM {rows.view}")
    kept, met = count, list[str]()
    for _ in range(_MAX_ODD_KINDS):
        sample = _sample_for_rule(rows, kept)
        try:
            rule = _rule_or_ranking(sample, hints)
            return _Fitted(rows, rule, bool(rule.correct), count - kept, met)
        except NoProbability:
            if not may_be_score:
                raise
            score = output_of(rows.schema, hints).number
            if _holds_at_first(rows, f"coalesce({score} BETWEEN 0 AND 1, true)", 1):  # and then it broke
                return _Fitted(
                    rows, find_rule(sample, replace(hints, threshold=0.5)), True, count - kept, met
                )
            # Without a threshold such a score has no accuracy, but it has an ROC AUC.
            return _Fitted(rows, find_rule(sample, replace(hints, threshold=0)), False, count - kept, met)
        except OddLabels as error:
            fits = f"{LABEL_CLASS} NOT IN (SELECT unnest({literals(error.labels)}))"
            met.append(fits)
            fitted_at_first, last = _holds_at_first(rows, fits, 1 - _MAX_ODD), error
            rows = replace(rows, view=rows.workspace.create_view("usable", f"FROM {rows.view} WHERE {fits}"))
            (kept,) = rows.workspace.row(f"SELECT count(*) FROM {rows.view}")
            if kept < (1 - _MAX_ODD) * count and not fitted_at_first:
                break
    raise last


def _holds_at_first(rows: SelectedRows, condition: str, share: float) -> bool:
    """Return whether this share of the rows meet the condition in the first period that has enough rows."""
    query = f"""
        SELECT avg(({condition})::INTEGER) >= {share} FROM {rows.view}
        GROUP BY period HAVING count(*) >= {MIN_CALLS} ORDER BY period LIMIT 1
    """
    return any(rows.workspace.row(query))


def _sample_for_rule(rows: SelectedRows, count: int) -> SelectedRows:
    """Return enough rows for `find_rule`: a sample, and a row for each rare label."""
    if count <= _RULE_ROWS:
        return rows
    query = f"""
        FROM {rows.view} WHERE key % {count // _RULE_ROWS + 1} = 0 OR key IN (
            SELECT min(key) FROM {rows.view} GROUP BY label
            ORDER BY try_cast(label::VARCHAR AS DOUBLE) NOTNULL, 1 LIMIT {_RULE_ROWS})
    """
    return replace(rows, view=rows.workspace.create_table("sample", query))


def _rule_or_ranking(rows: SelectedRows, hints: OutputHints) -> Rule:
    """Return the rule. A ranker's score is read as a ranking, unless it is the probability of a click."""
    has_rank = any(one.keys[-1] == RANK for one in members_of(rows.schema, ("outputs",)))
    has_items = rows.join and rows.join.item and names_score(output_of(rows.schema, hints).keys[-1])
    if not (has_rank or has_items) or hints != OutputHints(hints.output):
        return find_rule(rows, hints)
    with suppress(DataError):
        if (rule := find_rule(rows, hints)).task == "scores" and not has_rank:
            return rule
    return find_rule(rows, replace(hints, task="ranking"))


def _certainty(rule: Rule) -> str:
    if len(rule.classes) == 1:
        return f"({rule.scores})[1]"
    if rule.are_probabilities:
        return f"list_max({rule.scores})"
    return f"[top[1] - top[2] FOR top IN [list_reverse_sort({rule.scores})]][1]"


def _with_score_beside(rows: SelectedRows, rule: Rule, others: list[Field]) -> tuple[Rule, str | None]:
    """Return the rule with the score from which two classes were cut, if an output is that, and a certainty.

    The confidence in whichever class was predicted gives a certainty, but no score.
    """
    for other in others:
        if not names_confidence(other.keys[-1]):
            continue
        ranges = rows.workspace.rows(f"""
            SELECT {rule.predicted} AS class, min({other.number}) AS low, max({other.number})
            FROM {rows.view} GROUP BY 1 HAVING class NOTNULL AND low NOTNULL ORDER BY low LIMIT 3
        """)
        if len(ranges) == 2 and ranges[0][2] <= ranges[1][1]:
            rule = replace(rule, scores=f"[{other.number}]", classes=(ranges[1][0],))
        return rule, other.number
    return rule, None


def steps_of(score: str, low: float, high: float, fineness: int) -> str:
    """Return SQL that rounds a score from about `low` to `high` to some 20 to 40 times `fineness` steps.

    Probabilities go by their logit, which tells 0.99 from 0.999.
    """
    if low >= 0 and high <= 1:
        return f"round({fineness} * ln(greatest({score}, 1e-9) / greatest(1 - {score}, 1e-9)))"
    return f"round({20 * fineness} * least(greatest(({score} - {low!r}) / {high - low or 1!r}, -1), 2))"
