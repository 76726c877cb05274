"""Computes metrics by group, weighted for sampling. A metric that is undefined for a group is None."""

import sys
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.evaluation.ranking import CALL, GAIN, RANKING_METRICS, ranking_query
from inferlog.pipeline.evaluation.rule import Rule
from inferlog.pipeline.query.fields import Field, find_scalar, narrowed
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.query.sql import literal, literals
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.tables.columns import GROWING
from inferlog.schemas.errors import DataError

METRICS = ("accuracy", "precision", "recall", "f1", "roc_auc", "log_loss", "mae", "rmse")
_RANKING_FIGURES = ("calls", "none_relevant", *RANKING_METRICS)
MAX_GROUPS = 10_000
_ALIASES = {"day": "date", "version": "model_version"}
_EPSILON = sys.float_info.epsilon  # a certain and wrong answer has a finite loss, as in scikit-learn
Group = dict[str, Any]


def group_keys(schema: Any, by: list[str]) -> dict[str, Field]:
    """Return the fields of --by under the user's names, or by full path where a metric has that name."""
    fields = {name: find_scalar(schema, _ALIASES.get(name, name)) for name in by}
    return {
        str(field) if name in ("rows", *METRICS, *_RANKING_FIGURES) else name: field
        for name, field in fields.items()
    }


def measure(
    rows: SelectedRows, rule: Rule, keys: dict[str, Field], k: int | None = None
) -> tuple[list[Group], int]:
    """Return each group's keys and metrics in order, and the number of labelled rows with no prediction.

    `k` is the number of places that count in a ranking.
    """
    workspace = rows.workspace
    fields = narrowed(workspace, rows.view, list(keys.values()))
    members = ", ".join(f"k{at}: {_key(field)}" for at, field in enumerate(fields)) or "k: 0"
    of_ranking = f", {CALL} AS call, {GAIN} AS gain" if rule.task == "ranking" else ""
    query = f"""
        SELECT {{{members}}} AS part, weight, {rule.truth} AS truth, {rule.predicted} AS predicted,
               {rule.scores or "NULL"} AS scores {of_ranking}
        FROM {rows.view} WHERE label IS NOT NULL
    """
    judged = workspace.create_table("judged", query)
    parts, unanswered = workspace.row(
        f"SELECT count(DISTINCT part), count(*) - count(predicted) FROM {judged}"
    )
    if parts > MAX_GROUPS:
        raise SetupError(f"--by makes {parts:,} groups; the limit is {MAX_GROUPS:,}")
    groups: dict[tuple[Any, ...], Group] = {}
    answered = f"WITH answered AS NOT MATERIALIZED (FROM {judged} WHERE predicted IS NOT NULL)"
    for query in _ranking_queries(workspace, judged, k) if of_ranking else _queries(rule):
        for figures in workspace.records(f"{answered} FROM ({query}) ORDER BY part"):
            part = tuple(figures.pop("part").values())
            groups.setdefault(part, dict(zip(keys, part, strict=False))).update(figures)
    workspace.db.execute(f"DROP TABLE {judged}")
    return list(groups.values()), unanswered


def _key(field: Field) -> str:
    if field.names[0] in GROWING and (field.depth or field.may_be_rescued or field.type == pa.string()):
        return field.text
    return f"{field.sql}::VARCHAR" if pa.types.is_temporal(field.type) else field.sql


def _mean(value: str) -> str:
    return f"fsum(weight * ({value})::DOUBLE) / fsum(weight)"


def metric_names(rule: Rule) -> list[str]:
    """Return the metrics that suit a rule, in the order in which they are shown."""
    if rule.task == "ranking":
        return [*RANKING_METRICS, "roc_auc"]
    has_classes = rule.task != "numbers"
    return [
        *["accuracy"] * (has_classes or rule.are_whole),
        *["precision", "recall", "f1"] * has_classes,
        *["roc_auc"] * bool(rule.scores),
        *["log_loss"] * rule.are_probabilities,
        *["mae", "rmse"] * (not has_classes or rule.are_whole),
    ]


def _queries(rule: Rule) -> Iterator[str]:
    """Yield a query on `answered` for each metric that suits the rule. `part` has a row's group keys."""
    yield "SELECT part, count(*) AS rows FROM answered GROUP BY part"
    names = metric_names(rule)
    if "accuracy" in names:
        yield f"SELECT part, {_mean('truth = predicted')} AS accuracy FROM answered GROUP BY part"
    if "f1" in names:
        yield _precision_and_recall(rule.positive)
    if "roc_auc" in names:
        yield _roc_auc(rule.classes)
    if "log_loss" in names:
        yield f"SELECT part, {_mean(log_loss(rule.classes))} AS log_loss FROM answered GROUP BY part"
    if "mae" in names:
        miss = "truth::DOUBLE - predicted::DOUBLE"
        figures = f"{_mean(f'abs({miss})')} AS mae, sqrt({_mean(f'({miss}) ** 2')}) AS rmse"
        yield f"SELECT part, {figures} FROM answered GROUP BY part"


def _ranking_queries(workspace: Workspace, judged: str, k: int | None) -> Iterator[str]:
    calls = f"SELECT count(*) AS size, min(part) <> max(part) AS is_split FROM {judged} GROUP BY call"
    most, is_split = workspace.row(f"SELECT max(size), bool_or(is_split) FROM ({calls})")
    if most == 1:
        raise DataError("no call has two rows with labels, so there is no ranking to judge")
    if is_split:
        raise SetupError("a ranking is judged call by call, so --by needs fields that a call's rows share")
    yield f"SELECT part, count(*) AS rows FROM {judged} GROUP BY part"
    yield ranking_query(judged, k)
    yield f"FROM (SELECT DISTINCT part FROM {judged}) LEFT JOIN ({_roc_auc(('1',))}) USING (part)"


def _precision_and_recall(positive: str | None) -> str:
    """Return the query for the positive class, or for the mean over a group's classes, where 0/0 is 0."""
    ratios = {"precision": "hit / nullif(claimed, 0)", "recall": "hit / nullif(actual, 0)"}
    ratios["f1"] = "2 * hit / (claimed + actual)"
    mean = "avg(coalesce(%s, 0))" if positive is None else "any_value(CASE WHEN is_positive THEN %s END)"
    return f"""
        WITH cells AS (SELECT part, truth, predicted, fsum(weight) AS weight FROM answered GROUP BY ALL),
        classes AS (
            SELECT part, class = {literal(positive or "")} AS is_positive, fsum(hit) AS hit,
                   fsum(claimed) AS claimed, fsum(actual) AS actual
            FROM (SELECT part, truth AS class, weight * (truth = predicted)::INTEGER AS hit, 0 AS claimed,
                         weight AS actual FROM cells
                  UNION ALL SELECT part, predicted, 0, weight, 0 FROM cells)
            GROUP BY part, class)
        SELECT part, {", ".join(f'{mean % ratio} AS "{name}"' for name, ratio in ratios.items())}
        FROM classes GROUP BY part
    """


def _roc_auc(classes: tuple[str, ...]) -> str:
    return f"SELECT part, roc_auc FROM ({roc_auc_query('answered', classes)})"


def roc_auc_query(judged: str, classes: tuple[str, ...]) -> str:
    """Return the query for the chance that a class's row outscores another row, averaged over classes.

    `judged` has `part`, `weight`, `truth` and `scores`. Beside `roc_auc` the result has DeLong's `variance`,
    and `n`, which is about the number of rows in the smaller class.
    """
    # Numbers for the classes make the sort several times faster than their names would.
    score, number = (
        ("scores[1]", "1")
        if len(classes) == 1
        else ("unnest(scores)", f"unnest(range(1, {len(classes) + 1}))")
    )
    return f"""
        WITH levels AS (
            SELECT part, class, score, sum(weight * is_own) AS own, sum(weight * (1 - is_own)) AS other,
                   sum(weight * weight * is_own) AS own2, sum(weight * weight * (1 - is_own)) AS other2
            FROM (SELECT *, (truth = ({literals(classes)})[class])::INTEGER AS is_own FROM (
                SELECT part, weight, truth, {score} AS score, {number} AS class
                FROM {judged}))
            GROUP BY ALL),
        ranked AS (
            SELECT *, sum(other) OVER rising - other / 2 AS beats, sum(own) OVER rising - own / 2 AS beaten
            FROM levels WINDOW rising AS (PARTITION BY part, class ORDER BY score ROWS UNBOUNDED PRECEDING)),
        areas AS (
            SELECT part, nullif(fsum(own), 0) AS owns, nullif(fsum(other), 0) AS others,
                   fsum(own * beats) / (owns * others) AS area,
                   sum(own2) / owns ** 2 AS per_own, sum(other2) / others ** 2 AS per_other,
                   (sum(own * beats * beats) / (owns * others ** 2) - area ** 2) * per_own
                   + (sum(other * beaten * beaten) / (others * owns ** 2) - (1 - area) ** 2) * per_other
                   AS variance
            FROM ranked GROUP BY part, class)
        SELECT part, avg(area) AS roc_auc, avg(variance) AS variance, 1 / avg(per_own + per_other) AS n
        FROM areas GROUP BY part
    """


def log_loss(classes: tuple[str, ...]) -> str:
    """Return SQL for the loss of a row that has `truth` and `scores`."""
    of_truth = f"coalesce(scores[list_position({literals(classes)}, truth)], 1 - scores[1])"
    return f"-ln(least(greatest({of_truth}, {_EPSILON}), 1 - {_EPSILON}))"
