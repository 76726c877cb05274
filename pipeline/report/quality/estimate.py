"""Estimates accuracy where labels have not come, from how sure the model was.

This is NannyML's confidence-based performance estimation, which arXiv:2401.08348 describes. Isotonic
regression on labelled rows turns a score into the chance that the answer is wrong, and a period's estimate
is the mean of those chances.

The scores are calibrated on the last 28 judged days, or on the days since a lasting drop in accuracy. The
estimate and its band hold only while the scores mean what they meant on those days.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from inferlog.pipeline.query.sql import literal
from inferlog.pipeline.query.tasks import gathered_by_date
from inferlog.pipeline.report.checks import LEAST_ACCURACY
from inferlog.pipeline.report.findings import Finding
from inferlog.pipeline.report.formatting import percent
from inferlog.pipeline.report.metrics import Metric, check_metrics
from inferlog.pipeline.report.periods import Period
from inferlog.pipeline.report.quality.judged import Judged, steps_of
from inferlog.pipeline.report.rows import PeriodRows
from inferlog.pipeline.report.runs import Scale
from inferlog.pipeline.report.summaries import Floats
from inferlog.schemas.calls.call import FAILED

BLIND_SPOT = (
    "Estimated accuracy comes from the model's own scores, not from labels. It sees inputs that the model "
    "is less sure of. It can't see the model being confidently wrong, as when the right answers change."
)
_LEAST_LABELS = 100
_BAND = 1.96  # standard errors, for 95%
_MAX_UNKNOWN = 0.05  # the share of a period's rows that may have a predicted class that no labelled row had


@dataclass
class Estimate:
    """The expected accuracy of the periods in `bands`, and in `metric` also of those it was calibrated on."""

    metric: Metric
    bands: dict[int, tuple[float, float]]
    doubts: Floats  # for each period, the standard error that the calibration alone has

    def band(self, indexes: list[int]) -> tuple[float, float]:
        """Return the mean band of these periods, in which one period's accuracy lies 19 times in 20."""
        low, high = np.mean([self.bands[at] for at in indexes], axis=0).tolist()
        return low, high


def estimate_accuracy(
    calls: PeriodRows, judged: Judged, calibrating: list[int], wanted: list[int]
) -> Estimate | None:
    """Return an estimate for the `wanted` periods, or None if there are no scores or too few labels."""
    if not (judged.certainty and calibrating and wanted):
        return None
    workspace = calls.workspace
    known = f"FROM {judged.table} WHERE period IN {calibrating} AND loss NOTNULL AND isfinite(certainty)"
    count, low, high, first, classes = workspace.row(f"""
        SELECT count(*), min(certainty), max(certainty), min(predicted), count(DISTINCT predicted)
        {known}
    """)
    if count < _LEAST_LABELS or low == high:
        return None
    # The two classes of a binary model are calibrated apart.
    side = f"(predicted <> {literal(first)})::INTEGER" if classes <= 2 else "0::INTEGER"
    squares = f"sum(weight * weight) * {calls.calls_per_visit}::DOUBLE"
    cell = f"{side} AS side, {steps_of('certainty', low, high, 10)} AS step, sum(weight), {squares}"
    labelled = np.array(workspace.rows(f"SELECT {cell}, sum(weight * loss) {known} GROUP BY 1, 2 ORDER BY 2"))
    cells = f"""
        WITH answers AS MATERIALIZED (
            SELECT period, weight, {judged.rule.predicted} AS predicted, {judged.certainty} AS certainty
            FROM {calls.view} WHERE NOT {FAILED} AND period IN {calibrating + wanted})
        SELECT period, {cell} FROM answers WHERE predicted NOTNULL AND isfinite(certainty) GROUP BY 1, 2, 3
    """
    found = gathered_by_date(workspace, f"{cells} ORDER BY 1, 2, 3")
    return _expected(labelled, np.column_stack(found.columns).astype(float), len(calls.periods), wanted)


def _expected(labelled: Floats, cells: Floats, periods: int, wanted: list[int]) -> Estimate:
    """Return the estimate from the sums for each side and step: of labelled rows, and of all by period."""
    sums, scatter, doubts, unknown = np.zeros((4, periods)), *np.zeros((3, periods))
    for side in (0, 1):
        period, _, steps, weights, squares = cells[cells[:, 1] == side].T
        period = period.astype(int)
        if not len(own := labelled[labelled[:, 0] == side]):
            unknown += np.bincount(period, weights, periods)
            continue
        chances, blocks, variances = _calibrated(*own[:, 2:].T)
        wrong = np.interp(steps, own[:, 1], chances)
        sums += [
            np.bincount(period, x, periods) for x in (weights, squares, weights * wrong, weights * wrong**2)
        ]
        scatter += np.bincount(period, squares * wrong * (1 - wrong), periods)
        by_block = np.zeros((periods, len(variances)))
        np.add.at(
            by_block, (period, blocks[np.searchsorted(own[:, 1], steps).clip(max=len(own) - 1)]), weights
        )
        doubts += by_block**2 @ variances
    sums[:, unknown > _MAX_UNKNOWN * sums[0]] = 0
    metric = Metric("estimated accuracy", sums, Scale("cohens_h", LEAST_ACCURACY), percent, True)
    whole, bands = sums[0].clip(1e-9), {}
    for at in wanted:
        if (value := metric.value([at])) is not None:
            half = float(_BAND * np.sqrt(scatter[at] + doubts[at]) / whole[at])
            bands[at] = max(value - half, 0), min(value + half, 1)
    return Estimate(metric, bands, np.sqrt(doubts) / whole)


def _calibrated(weights: Floats, squares: Floats, wrong: Floats) -> tuple[Floats, np.ndarray, Floats]:
    """Return each step's chance of a wrong answer, its block of equal chances, and each block's variance."""
    fits = isotonic(wrong, weights), isotonic(wrong[::-1], weights[::-1])[::-1]
    fit = min(fits, key=lambda one: float(weights @ (one - wrong / weights) ** 2))
    blocks = np.append(0, np.cumsum(abs(np.diff(fit)) > 1e-12))
    whole, spread, total = (np.bincount(blocks, one) for one in (weights, squares, wrong))
    n = whole * whole / spread
    chance = (total / whole * n + 0.5) / (n + 1)  # a block without a wrong answer is not free of doubt
    return fit, blocks, chance * (1 - chance) / n


def isotonic(totals: Floats, weights: Floats) -> Floats:
    """Return the rising sequence nearest to `totals / weights`, by the formula of maxima of minima.

    SciPy has this too, but importing it takes a twentieth of a report on a million rows.
    """
    sums, sizes = (np.append(0, np.cumsum(one)) for one in (totals, weights))
    starts, ends = np.indices((len(totals), len(totals)))
    means = (sums[ends + 1] - sums[starts]) / np.where(
        starts <= ends, sizes[ends + 1] - sizes[starts], np.nan
    )
    least_from_here = np.fmin.accumulate(means[:, ::-1], axis=1)[:, ::-1]
    return np.asarray(np.where(starts <= ends, least_from_here, -np.inf).max(0).clip(0, 1))


def check_estimate(periods: list[Period], column: str, estimate: Estimate) -> Iterator[Finding]:
    """Yield the falls in estimated accuracy that are larger than the calibration's own error."""
    metric = estimate.metric
    for found in check_metrics(periods, "estimate", column, [metric]):
        if not (during := [at for at in found.change.during if at in estimate.bands]):
            continue
        change = replace(found.change, during=during, confirmed=max(found.change.confirmed, during[0]))
        fall = (metric.value(change.usual) or 0) - (metric.value(during) or 0)
        if fall > _BAND * np.median(estimate.doubts[during]):
            finding = metric.finding("estimate", column, change, periods)
            low, high = estimate.band(during)
            finding.text += f"; labels are likely to show {percent(low)} to {percent(high)}"
            yield finding
