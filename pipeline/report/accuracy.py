"""Measures how right a model was in each period, in the way that `evaluate` does."""

from dataclasses import dataclass, replace

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.evaluation.rule import OutputHints, Rule, find_rule, predictions_of
from inferlog.pipeline.query.labels import OnlyPositives
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.report.periods import Period
from inferlog.pipeline.report.summaries import LARGEST, Mean, Share
from inferlog.schemas.errors import DataError

_MAX_OUTPUTS = 8


@dataclass
class Accuracy:
    """For each period, the share of `hits` if the output is a class, or else the mean of its `misses`."""

    column: str
    hits: list[Share]
    misses: list[Mean]

    @property
    def merit(self) -> tuple[bool, float]:
        """A key that sorts outputs by how well they agree with the labels, with classes above numbers."""
        return (
            (True, Share.pooled(self.hits).value) if self.hits else (False, -Mean.pooled(self.misses).value)
        )


def accuracy_of(rows: SelectedRows, hints: OutputHints, periods: list[Period]) -> Accuracy:
    """Return the accuracy of the output that is named, or else of the one that best fits the labels."""
    outputs = [str(one) for one in predictions_of(rows.schema)]
    if hints.output or not 1 < len(outputs) <= _MAX_OUTPUTS:
        return _measured(rows, find_rule(rows, hints), periods)
    found, causes = [], []
    for output in outputs:
        try:
            rule = find_rule(rows, replace(hints, output=output))
            found.append(_measured(rows, rule, periods))
        except OnlyPositives:
            raise
        except (DataError, SetupError) as error:
            causes.append(error)
    if not found:
        raise causes[0]
    return max(found, key=lambda one: one.merit)


def _measured(rows: SelectedRows, rule: Rule, periods: list[Period]) -> Accuracy:
    value = rule.correct or f"abs({rule.truth} - {rule.predicted})"
    within = (f"WHEN ms >= {p.times.start} AND ms < {p.times.stop} THEN {at}" for at, p in enumerate(periods))
    found = rows.workspace.rows(f"""
        WITH judged AS MATERIALIZED (  -- or each use of x would plan and run the rule again
            SELECT epoch_ms(time) AS ms, weight, ({value})::DOUBLE AS x FROM {rows.view}
            WHERE label IS NOT NULL
        )
        SELECT CASE {" ".join(within)} END, sum(weight), sum(weight * weight),
               sum(weight * x), sum(weight * x * x)
        FROM (SELECT ms, weight, least(x, {LARGEST}) AS x FROM judged WHERE x IS NOT NULL) GROUP BY 1
    """)
    sums = {at: Mean(*figures) for at, *figures in found}
    means = [sums.get(at, Mean(0, 0, 0, 0)) for at in range(len(periods))]
    if rule.correct:
        return Accuracy(str(rule.output), [Share(one.whole, one.squares, one.total) for one in means], [])
    return Accuracy(str(rule.output), [], means)
