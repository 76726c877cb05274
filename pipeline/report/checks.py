"""What all checks share: the smallest effects that matter, and the chance of a false alarm.

A change is reported when its effect size passes two limits: the smallest effect that matters, which is set
below, and a floor that chance alone rarely passes in a sample of that size. A p-value alone would flag
everything on large data. All floors of a report together allow a 5% chance of a false alarm. They use the
effective sample size, which is smaller where weights differ or where a batch or a visit repeats a value.

Shares are compared by Cohen's h, numbers by the Kolmogorov-Smirnov distance, categories by total variation,
and amounts such as latency by their ratio. `measures` computes these. `changes` judges one day at a time.
Quality, cost and segments are judged over runs of days by `runs`, since one day may have too few labels.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from inferlog.pipeline.report import measures
from inferlog.pipeline.report.changes import (
    Change,
    Compare,
    comparing,
    find_changes,
    pool,
)
from inferlog.pipeline.report.findings import Finding
from inferlog.pipeline.report.formatting import direction, percent
from inferlog.pipeline.report.periods import Period
from inferlog.pipeline.report.row_choice import ALL_ROWS, RowChoice
from inferlog.pipeline.report.summaries import Share, Sketch

# The smallest effects that matter. Those for shares are in Cohen's h, where 0% to 1% is 0.2.
LEAST_DISTANCE, LEAST_NULLS, LEAST_VALUE, LEAST_OUTLIERS, LEAST_MISFITS = 0.1, 0.2, 0.2, 0.3, 0.06
LEAST_ERRORS, LEAST_ACCURACY = 0.1, 0.1  # Cohen's h: 1% to 2.2%, and 90% to 87%
LEAST_RARE, LEAST_IN_SEGMENT = 0.2, 0.25  # Cohen's h: 60% to 50%, and 80% to 69%
LEAST_VOLUME, LEAST_LATENCY, LEAST_MISS = 1.8, 1.4, 1.25  # ratios
LEAST_COST, LEAST_RATIO_IN_SEGMENT = 1.25, 1.5  # ratios


@dataclass
class Checks:
    """What all checks of one report share."""

    periods: list[Period]
    alpha: float  # the chance of a false alarm that each comparison may have
    skipped: frozenset[int] = frozenset()  # periods that are neither judged nor usual
    training: bool = False  # each series ends with the training data, which is then what is usual

    def changes(self, compare: Compare, weekly: bool = False, better: int = 0) -> list[Change]:
        return find_changes(
            self.periods, compare, weekly, skipped=self.skipped, better=better, training=self.training
        )

    def of_share(
        self, series: list[Share], least: float, weekly: bool = False, better: int = 0
    ) -> Iterator[tuple[Change, float, float]]:
        """Yield each change of a share, with its value in the change's first period and its usual value."""
        if len({one.value for one in series if one.whole}) > 1:
            compare = comparing(series, lambda now, then: measures.of_shares(now, then, least, self.alpha))
            for change in self.changes(compare, weekly, better):
                yield change, series[change.during[0]].value, pool(series, change.usual).value

    def finding(
        self,
        kind: str,
        column: str | None,
        text: str,
        change: Change,
        measure: str,
        harm: float,
        rows: RowChoice = ALL_ROWS,
    ) -> Finding:
        if self.training and change.usual == [len(self.periods)]:
            text += ", unlike the training data" if kind == "category" else " in the training data"
        return Finding(kind, column, text, change, self.periods, measure, harm, rows)


def moved(now: float, before: float, of: str = "rows") -> str:
    """Return words such as "12% of rows, up from 3%"."""
    return f"{percent(now)} of {of}, {direction(now, before)} from {percent(before)}"


def far_limits(usual: Sketch) -> tuple[float, float]:
    """Return the limits for outliers: twice as far from the median as the 1st and 99th percentiles."""
    low, median, high = map(float, usual.quantiles([0.01, 0.5, 0.99]))
    return 2 * low - median, 2 * high - median
