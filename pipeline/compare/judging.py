"""Reads both models' answers and the labels as the metrics of `evaluate`."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from inferlog.pipeline.compare.estimates import Metric, Paired, mean, of_classes, roc_auc, root_mean_square
from inferlog.pipeline.compare.outputs import columns_of
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.evaluation.metrics import log_loss, metric_names
from inferlog.pipeline.evaluation.ranking import GAIN, RANKING_METRICS, calls_query
from inferlog.pipeline.evaluation.rule import OutputHints, Rule, Task, find_rule
from inferlog.pipeline.query.fields import Field
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.query.sql import LABEL_NUMBER, literal
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.report.summaries import LARGEST, Floats
from inferlog.schemas.errors import DataError

_SCORES_AT_ONCE = 2**23
_WILD = 10  # times the range of the labels and the current answers, beyond its ends


def rule_like(other: Rule, rows: SelectedRows, output: Field, hints: OutputHints, whose: str) -> Rule:
    """Return the rule for one model's output, for the same task as the `other` model's wherever that fits."""
    is_one_value = not (output.depth or pa.types.is_struct(output.type))
    task: Task | None = other.task if other.task in ("numbers", "ranking") else None
    # One that says only 0 or 1 is a poor score, and must not escape the metrics of scores.
    is_score = other.task == "scores" and other.positive is not None and is_one_value
    if is_one_value and (task or is_score):
        numbers = rows.workspace.create_view("numbers", f"FROM {rows.view} WHERE {output.number} NOTNULL")
        if rows.workspace.row(f"FROM {numbers} WHERE label NOTNULL LIMIT 1"):
            rows, task = replace(rows, view=numbers), task or "scores"
    if is_one_value and output.type != pa.float64() and hints.threshold is None:
        task = task or "classes"
    own = replace(
        hints,
        output=str(output),
        task=task,
        positive=hints.positive or (other.positive if task == "scores" else None),
        classes=() if is_one_value else hints.classes,
    )
    try:
        return find_rule(rows, own)
    except (DataError, SetupError) as error:
        flags = str(error).replace("--threshold", "--candidate-threshold") if whose == "candidate" else error
        kind = DataError if isinstance(error, DataError) else SetupError
        raise kind(f"of the {whose}'s answers: {flags}") from None


def wild_values(
    sides: list[SelectedRows], fields: tuple[Field, Field], rule: Rule | None, hints: OutputHints
) -> str:
    """Return the condition that the candidate's number is one that the current model could never give.

    One such number would swamp a metric and its interval alike. If most are, the scale has changed instead.
    """
    (current, candidate), (own, theirs) = sides, (one.number for one in fields)
    if not fields[0].holds_numbers or (rule and rule.task in ("classes", "ranking")):
        return "false"
    label = LABEL_NUMBER if rule and rule.task == "numbers" else "NULL"
    low, high = current.workspace.row(
        f"SELECT least(min({own}), min({label})), greatest(max({own}), max({label})) FROM {current.view}"
    )
    if low is None:
        return "false"
    reach = _WILD * (max(high - low, abs(low), abs(high)) or math.inf)
    low, high = (
        (0, 1) if rule and rule.are_probabilities and hints.threshold is None else (low - reach, high + reach)
    )
    is_wild = f"{theirs} NOT BETWEEN '{low!r}'::DOUBLE AND '{high!r}'::DOUBLE"
    (share,) = candidate.workspace.row(f"SELECT avg(({is_wild})::INTEGER) FROM {candidate.view}")
    return is_wild if share and share < 0.25 else "false"


def other_lengths(sides: list[SelectedRows], fields: tuple[Field, Field]) -> str:
    """Return the condition that the candidate's list of numbers lacks the length that all others have."""
    if not all(one.depth and one.holds_numbers for one in fields):
        return "false"
    own, theirs = (f"len({one.items})" for one in fields)
    low, high = sides[0].workspace.row(f"SELECT min({own}), max({own}) FROM {sides[0].view}")
    return f"{theirs} > 1 AND {theirs} <> {low}" if low == high and (low or 0) > 1 else "false"


def paired_metrics(sides: list[SelectedRows], rules: list[Rule], labelled: str, k: int | None) -> Paired:
    """Return the metrics that suit both rules, on the rows of the view `labelled`, ordered by `n`."""
    names = [name for name in metric_names(rules[0]) if name in metric_names(rules[1])]
    # Where one model has a positive class and the other has none, both get the mean over the classes.
    positive = rules[0].positive if rules[0].positive == rules[1].positive else None
    judged = [_Judged(side, rule, labelled, positive, k) for side, rule in zip(sides, rules, strict=True)]
    metrics = {name: (judged[0].metric(name), judged[1].metric(name)) for name in names}
    return paired_on(sides[0].workspace, labelled, metrics)


def paired_on(workspace: Workspace, view: str, metrics: dict[str, tuple[Metric, Metric]]) -> Paired:
    weights, units = columns_of(workspace, f"SELECT weight, unit FROM {view} ORDER BY n")
    return Paired(weights, np.unique(units, return_inverse=True)[1], metrics)


class _Judged:
    """One model's predictions and scores beside the labels."""

    def __init__(
        self, side: SelectedRows, rule: Rule, labelled: str, positive: str | None, k: int | None
    ) -> None:
        self._workspace, self._rule, self._positive, self._k = side.workspace, rule, positive, k
        gain = GAIN if rule.task == "ranking" else "NULL"
        self._table = side.workspace.create_table(
            "judged",
            f"""SELECT n, call, weight, 0 AS part, {rule.truth} AS truth, {rule.predicted} AS predicted,
                       {rule.scores or "NULL"} AS scores, {gain} AS gain
                FROM {side.view} SEMI JOIN {labelled} USING (n) ORDER BY n""",
        )

    def metric(self, name: str) -> Metric:
        miss = f"least(abs(truth::DOUBLE - predicted::DOUBLE), {LARGEST})"
        match name:
            case "accuracy":
                return mean(self._numbers("truth = predicted"))
            case "precision" | "recall" | "f1":
                return of_classes(name, *self._classes)
            case "roc_auc":
                is_small = self._count * len(self._rule.classes) <= _SCORES_AT_ONCE
                return roc_auc(functools.cache(lambda: list(self._scores())) if is_small else self._scores)
            case "log_loss":
                return mean(self._numbers(log_loss(self._rule.classes)), is_loss=True)
            case "mae":
                return mean(self._numbers(miss), is_loss=True)
            case "rmse":
                return root_mean_square(self._numbers(miss))
        return mean(self._of_rankings[name])

    def _numbers(self, value: str) -> Floats:
        return columns_of(self._workspace, f"SELECT ({value})::DOUBLE FROM {self._table} ORDER BY n")[0]

    @functools.cached_property
    def _count(self) -> int:
        return int(self._workspace.row(f"SELECT count(*) FROM {self._table}")[0])

    @functools.cached_property
    def _classes(self) -> tuple[np.ndarray, np.ndarray, int | None]:
        """The number of each row's true and predicted class, and of the positive one."""
        positive = "NULL" if self._positive is None else literal(self._positive)
        names = f"SELECT DISTINCT unnest([truth, predicted, {positive}]) AS name FROM {self._table}"
        codes = self._workspace.create_table(
            "codes",
            f"SELECT name, row_number() OVER (ORDER BY name) - 1 AS code FROM ({names}) WHERE name NOTNULL",
        )
        truth, predicted = columns_of(
            self._workspace,
            f"""SELECT a.code, b.code FROM {self._table}
                JOIN {codes} a ON a.name = truth JOIN {codes} b ON b.name = predicted ORDER BY n""",
        )
        found = self._workspace.row(f"SELECT code FROM {codes} WHERE name = {positive}")
        return truth, predicted, found[0] if found else None

    def _scores(self) -> Iterator[tuple[np.ndarray, Floats]]:
        """Yield for each class which rows are of it, and its scores. Few are in memory at once."""
        numbered, at_once = list(enumerate(self._rule.classes, 1)), max(_SCORES_AT_ONCE // self._count, 1)
        for some in (numbered[start : start + at_once] for start in range(0, len(numbered), at_once)):
            columns = ", ".join(f"truth = {literal(name)}, scores[{at}]" for at, name in some)
            found = columns_of(self._workspace, f"SELECT {columns} FROM {self._table} ORDER BY n")
            yield from zip(found[::2], found[1::2], strict=True)

    @functools.cached_property
    def _of_rankings(self) -> dict[str, Any]:
        """Each call's figures, in its first row. The other rows have NaN."""
        firsts = f"SELECT call, min(n) AS n FROM {self._table} GROUP BY call"
        calls = f"FROM ({calls_query(self._table, self._k)}) JOIN ({firsts}) USING (call)"
        names = ", ".join(RANKING_METRICS)
        query = f"SELECT {names} FROM {self._table} LEFT JOIN ({calls}) USING (n) ORDER BY n"
        return dict(zip(RANKING_METRICS, columns_of(self._workspace, query), strict=True))
