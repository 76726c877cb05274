"""Metrics by group, weighted for sampling. One that a group doesn't define is None."""

import sys
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.evaluation.join import Joined, one_row
from inferlog.pipeline.evaluation.rule import Rule
from inferlog.pipeline.query.fields import Field, find_scalar, narrowed
from inferlog.pipeline.query.tables import Tables, literal
from inferlog.pipeline.tables.columns import GROWING

METRICS = ("accuracy", "precision", "recall", "f1", "roc_auc", "log_loss", "mae", "rmse")
MAX_GROUPS = 10_000
_ALIASES = {"day": "date", "version": "model_version"}
_EPSILON = sys.float_info.epsilon  # a certain and wrong answer has a finite loss, as in scikit-learn
Group = dict[str, Any]


def group_keys(joined: Joined, by: list[str]) -> dict[str, Field]:
    """Under the names as given, unless a figure has that name."""
    keys = {}
    for name in by:
        field = find_scalar(joined.calls.schema, _ALIASES.get(name, name))
        keys[str(field) if name in ("rows", *METRICS) else name] = field
    return keys


def measure(tables: Tables, joined: Joined, rule: Rule, keys: dict[str, Field]) -> tuple[list[Group], int]:
    """The groups in the order of their keys, and the number of labelled rows that have no prediction."""
    fields = narrowed(tables.db, joined.calls.view, list(keys.values()))
    members = ", ".join(f"k{at}: {_key(field)}" for at, field in enumerate(fields)) or "k: 0"
    tables.db.execute(f"""
        CREATE OR REPLACE TEMP TABLE judged AS
        SELECT {{{members}}} AS part, weight, {rule.truth} AS truth, {rule.predicted} AS predicted,
               {rule.scores or "NULL"} AS scores
        FROM {joined.view} WHERE label IS NOT NULL;
        CREATE OR REPLACE TEMP VIEW answered AS FROM judged WHERE predicted IS NOT NULL
    """)
    parts, unanswered = one_row(
        tables, "SELECT count(DISTINCT part), count(*) - count(predicted) FROM judged"
    )
    if parts > MAX_GROUPS:
        raise SetupError(f"--by makes {parts:,} groups; the limit is {MAX_GROUPS:,}")
    groups: dict[tuple[Any, ...], Group] = {}
    for sql in ("SELECT part, count(*) AS rows FROM answered GROUP BY part ORDER BY part", *_queries(rule)):
        result = tables.db.execute(sql)
        names = [column[0] for column in result.description[1:]]
        for part, *figures in result.fetchall():
            group = groups.setdefault(tuple(part.values()), dict(zip(keys, part.values(), strict=False)))
            group.update(zip(names, figures, strict=True))
    tables.db.execute("DROP TABLE judged")
    return list(groups.values()), unanswered


def _key(field: Field) -> str:
    if field.names[0] in GROWING and (field.depth or field.may_be_rescued or field.type == pa.string()):
        return field.text
    return f"{field.sql}::VARCHAR" if pa.types.is_temporal(field.type) else field.sql


def _mean(value: str) -> str:
    return f"fsum(weight * ({value})::DOUBLE) / fsum(weight)"


def _queries(rule: Rule) -> Iterator[str]:
    if rule.task != "numbers" or rule.are_whole:
        yield f"SELECT part, {_mean('truth = predicted')} AS accuracy FROM answered GROUP BY part"
    if rule.task != "numbers":
        yield _precision_and_recall(rule.positive)
    if rule.scores:
        yield _roc_auc(rule.classes)
    if rule.are_probabilities:
        yield _log_loss(rule.classes)
    if rule.task == "numbers" or rule.are_whole:
        miss = "truth::DOUBLE - predicted::DOUBLE"
        figures = f"{_mean(f'abs({miss})')} AS mae, sqrt({_mean(f'({miss}) ** 2')}) AS rmse"
        yield f"SELECT part, {figures} FROM answered GROUP BY part"


def _precision_and_recall(positive: str | None) -> str:
    """Of the positive class, or else the mean over the group's classes, where 0 of 0 counts as 0."""
    ratios = {"precision": "hit / nullif(said, 0)", "recall": "hit / nullif(was, 0)"}
    ratios["f1"] = "2 * hit / (said + was)"
    mean = "avg(coalesce(%s, 0))" if positive is None else "any_value(CASE WHEN is_positive THEN %s END)"
    return f"""
        WITH cells AS (SELECT part, truth, predicted, fsum(weight) AS weight FROM answered GROUP BY ALL),
        classes AS (
            SELECT part, class = {literal(positive or "")} AS is_positive, fsum(hit) AS hit,
                   fsum(said) AS said, fsum(was) AS was
            FROM (SELECT part, truth AS class, weight * (truth = predicted)::INTEGER AS hit, 0 AS said,
                         weight AS was FROM cells
                  UNION ALL SELECT part, predicted, 0, weight, 0 FROM cells)
            GROUP BY part, class)
        SELECT part, {", ".join(f'{mean % ratio} AS "{name}"' for name, ratio in ratios.items())}
        FROM classes GROUP BY part
    """


def _roc_auc(classes: tuple[str, ...]) -> str:
    """The chance that a class's row outscores another's, ties counting half; then the classes' mean."""
    return f"""
        WITH levels AS (
            SELECT part, class, score, sum(weight * (truth = class)::INTEGER) AS own,
                   sum(weight * (truth <> class)::INTEGER) AS other
            FROM (SELECT part, weight, truth, unnest(scores) AS score, unnest({_listed(classes)}) AS class
                  FROM answered)
            GROUP BY ALL),
        ranked AS (
            SELECT *, sum(other) OVER (PARTITION BY part, class ORDER BY score ROWS UNBOUNDED PRECEDING)
                AS up_to FROM levels),
        areas AS (
            SELECT part, fsum(own * (up_to - other / 2)) / nullif(fsum(own) * fsum(other), 0) AS area
            FROM ranked GROUP BY part, class)
        SELECT part, avg(area) AS roc_auc FROM areas GROUP BY part
    """


def _log_loss(classes: tuple[str, ...]) -> str:
    given = f"coalesce(scores[list_position({_listed(classes)}, truth)], 1 - scores[1])"
    loss = f"-ln(least(greatest({given}, {_EPSILON}), 1 - {_EPSILON}))"
    return f"SELECT part, {_mean(loss)} AS log_loss FROM answered GROUP BY part"


def _listed(classes: tuple[str, ...]) -> str:
    return f"[{', '.join(map(literal, classes))}]"
