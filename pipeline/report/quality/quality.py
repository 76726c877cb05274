"""The metrics that suit a model's output, in the periods whose labels have come, and their findings."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from inferlog.pipeline.evaluation.metrics import roc_auc_query
from inferlog.pipeline.evaluation.ranking import calls_query
from inferlog.pipeline.query.sql import literal
from inferlog.pipeline.report.changes import USUAL_PERIODS
from inferlog.pipeline.report.checks import LEAST_ACCURACY, LEAST_MISS, LEAST_RARE
from inferlog.pipeline.report.findings import Finding
from inferlog.pipeline.report.formatting import number, percent, printable
from inferlog.pipeline.report.metrics import Metric, check_metrics
from inferlog.pipeline.report.profiles import MAX_VALUE_LENGTH, MIN_CALLS, may_show
from inferlog.pipeline.report.quality.delays import Delays, learn_delays
from inferlog.pipeline.report.quality.estimate import Estimate, check_estimate, estimate_accuracy
from inferlog.pipeline.report.quality.judged import Judged, steps_of
from inferlog.pipeline.report.rows import PeriodRows
from inferlog.pipeline.report.runs import Scale, Sums
from inferlog.pipeline.report.summaries import Floats

ACCURACY, ROC_AUC, NDCG, MAE = "accuracy", "ROC AUC", "NDCG", "the mean absolute error"
_EXACT_ROWS, _MAX_RARE = 200_000, 20
_RARE = 0.2  # a class with a smaller share hardly shows in the accuracy
_SHARE = Scale("cohens_h", LEAST_ACCURACY)


@dataclass
class RowLosses:
    """A loss for each labelled row, in which segments can be searched for."""

    metric: Metric
    query: str  # has `key` and `loss`
    repeats: float = 1  # the factor by which batches shrink the sample


@dataclass
class Quality:
    """How right one output was."""

    column: str
    has_scores: bool  # from which accuracy can be estimated
    delays: Delays
    is_wrong: str | None  # as in `Judged`
    metrics: dict[str, Metric] = field(default_factory=dict)  # the one that tells most comes first
    losses: list[RowLosses] = field(default_factory=list)
    estimate: Estimate | None = None
    findings: list[Finding] = field(default_factory=list)


def measure_quality(calls: PeriodRows, judged: Judged, succeeded: Floats) -> Quality:
    """Return the output's metrics, estimate and findings. `succeeded` has each period's number of rows."""
    delays = learn_delays(calls, judged, succeeded)
    quality = Quality(str(judged.rule.output), bool(judged.certainty), delays, judged.is_wrong)
    if early := quality.delays.too_early:
        calls.workspace.db.execute(f"DELETE FROM {judged.table} WHERE period IN {early}")
    _add_metrics(quality, calls, judged)
    periods, labelled = calls.periods, quality.delays.labelled
    quality.findings += check_metrics(periods, "accuracy", quality.column, list(quality.metrics.values()))
    wanted = [at for at, count in enumerate(labelled) if at in early or count < MIN_CALLS]
    # After a fall that lasts, the scores no longer mean what they did before it.
    changed = {at for one in quality.findings for at in one.change.during}
    unchanged = [at for at, count in enumerate(labelled) if count and at not in changed and at not in early]
    calibrating = next((one.change.during for one in quality.findings if not one.change.is_over), unchanged)
    wanted = [at for at in wanted if at not in changed]
    quality.estimate = estimate_accuracy(calls, judged, calibrating[-USUAL_PERIODS:], wanted)
    if quality.estimate:
        quality.findings += check_estimate(periods, quality.column, quality.estimate)
    return quality


def _add_metrics(quality: Quality, calls: PeriodRows, judged: Judged) -> None:
    table, rule = judged.table, judged.rule

    def add(metric: Metric, losses: str | None = None, repeats: float = 1) -> None:
        metric.sums[1] *= repeats
        if metric.sums.any():
            quality.metrics[metric.name] = metric
            quality.losses += [RowLosses(metric, losses, repeats)] if losses else []

    if judged.ranks:
        by_call = _ndcg_losses(calls, table)
        ndcg = Metric(NDCG, calls.sums(by_call), _SHARE, _decimal, True)
        add(ndcg, by_call, calls.repeats(by_call, has_batches=False))
    has_batches = bool(calls.workspace.row(f"SELECT 1 FROM {calls.view} WHERE row > 0 LIMIT 1"))
    repeats = calls.repeats(rows := f"FROM {table}", has_batches)
    if rule.task == "numbers":
        add(Metric(MAE, calls.sums(rows), Scale("log_ratio", math.log(LEAST_MISS)), number), rows, repeats)
        return
    if judged.has_classes:
        add(Metric(ACCURACY, calls.sums(rows), _SHARE, percent, True), rows, repeats)
    rare, share = _rarer_of_two(calls, table)
    if rule.scores:
        area = Metric(ROC_AUC, _roc_auc_sums(calls, judged), _SHARE, _decimal, True)
        add(area, None, repeats)
        if rare and len(rule.classes) == 1 and not judged.ranks and (share < _RARE or not judged.has_classes):
            of_rare = replace(area, name=f"the rarer class's {ROC_AUC}")
            quality.losses.append(
                RowLosses(of_rare, _outranked(judged, rare), repeats if calls.visits else 1)
            )
    if ACCURACY not in quality.metrics:
        return
    for name, own in _rare_classes(calls, table):
        for measure, column in (("recall", "truth"), ("precision", "predicted"))[: 2 if rare else 1]:
            rows = f"FROM {table} WHERE {column} = {literal(own)}"
            metric = Metric(
                f"{measure} of {name}", calls.sums(rows), Scale("cohens_h", LEAST_RARE), percent, True
            )
            add(metric, rows if rare and measure == "recall" and not rule.scores else None, repeats)
    if rare and share < _RARE:
        quality.metrics[ACCURACY] = quality.metrics.pop(ACCURACY)  # it tells least of such a model


def _rare_classes(calls: PeriodRows, table: str) -> Iterator[tuple[str, str]]:
    """Yield the commonest of the classes that are rare, each after the words by which a sentence names it."""
    found = calls.workspace.rows(f"""
        SELECT truth, count(DISTINCT call) FROM {table} WHERE truth IN (
            SELECT truth FROM {table} GROUP BY 1 HAVING count(*) >= {MIN_CALLS}
            AND sum(weight) < {_RARE} * (SELECT sum(weight) FROM {table}))
        GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {_MAX_RARE}
    """)
    for at, (truth, count) in enumerate(found, 1):
        is_shown = len(truth) <= MAX_VALUE_LENGTH and may_show(truth, count)
        yield f'class "{printable(truth)}"' if is_shown else f"rare class number {at}", truth


def _decimal(value: float) -> str:
    return f"{value:.3f}" if 0.985 < value < 1 else f"{value:.2f}"


def _rarer_of_two(calls: PeriodRows, table: str) -> tuple[str | None, float]:
    """Return the rarer true class and its share, if there are just two."""
    found = calls.workspace.rows(f"SELECT truth, sum(weight) FROM {table} GROUP BY 1 ORDER BY 2, 1 LIMIT 3")
    return (found[0][0], found[0][1] / (found[0][1] + found[1][1])) if len(found) == 2 else (None, 1)


def _ndcg_losses(calls: PeriodRows, table: str) -> str:
    """Return the query for 1 - NDCG of each call with several rows, under the key of its top row."""
    several = f"""
        SELECT call, arg_max_null(key, scores[1]) AS key, min(visitor) AS visitor
        FROM {table} GROUP BY 1 HAVING count(*) > 1
    """
    query = f"""
        SELECT part AS period, weight, key, visitor, greatest(1 - ndcg, 0) AS loss
        FROM ({calls_query(f"(SELECT *, period AS part FROM {table})", None)}) JOIN ({several}) USING (call)
        WHERE ndcg NOTNULL
    """
    return f"FROM {calls.workspace.create_table('ndcg', query)}"


def _roc_auc_sums(calls: PeriodRows, judged: Judged) -> Sums:
    """Return sums whose mean is 1 - ROC AUC, and whose standard error is DeLong's."""
    scores, rows = "scores", f"FROM {judged.table} WHERE scores[1] NOTNULL"
    count, low, high = calls.workspace.row(f"SELECT count(*), min(scores[1]), max(scores[1]) {rows}")
    if count > _EXACT_ROWS and len(judged.rule.classes) == 1 and low >= 0 and high <= 1:
        scores = f"[{steps_of('scores[1]', low, high, 200)}]"  # far less to sort, and right to 0.0001
    scored = f"(SELECT period AS part, weight, truth, {scores} AS scores {rows})"
    areas = roc_auc_query(scored, judged.rule.classes)
    n, loss, variance = calls.by_period(
        f"SELECT part, n, 1 - roc_auc, variance FROM ({areas}) WHERE roc_auc NOTNULL"
    )
    return np.array([n, n, n * loss, n * (n * variance + loss * loss)])


def _outranked(judged: Judged, rare: str) -> str:
    """Return the query for each row of the rare class, with the share of its period's others that beat it."""
    best_first = "DESC" if rare == judged.rule.classes[0] else "ASC"
    return f"""
        SELECT key, loss FROM (
            SELECT key, truth, (sum(other) OVER ahead - sum(other) OVER tied / 2)
                               / nullif(sum(other) OVER (PARTITION BY period), 0) AS loss
            FROM (SELECT *, scores[1] AS score, weight * (truth <> {literal(rare)})::INTEGER AS other
                  FROM {judged.table} WHERE scores[1] NOTNULL)
            WINDOW ahead AS (PARTITION BY period ORDER BY score {best_first}),
                   tied AS (PARTITION BY period, score))
        WHERE truth = {literal(rare)}
    """
