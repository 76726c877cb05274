"""A metric is the mean of a loss in each period, such as the share of wrong answers or the cost of a call."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from inferlog.pipeline.report.changes import Change
from inferlog.pipeline.report.findings import Finding
from inferlog.pipeline.report.formatting import direction
from inferlog.pipeline.report.periods import Period
from inferlog.pipeline.report.runs import RunFinder, Scale, Sums, mean_of, z_for_runs

# The chance of a false alarm in the metrics of one kind of finding: accuracy, its estimate, or cost.
_FALSE_ALARMS = 0.003
_MAX_TOLD = 3  # metrics in one sentence


@dataclass
class Metric:
    """`sums` are those of the loss. Where higher is better, the figure that users know is 1 - loss."""

    name: str  # as a sentence has it
    sums: Sums
    scale: Scale
    format: Callable[[float], str]
    higher_is_better: bool = False

    def value(self, indexes: Sequence[int]) -> float | None:
        """Return the figure for these periods together, or None if they have no rows."""
        loss = float(f"{mean_of(self.sums[:, list(indexes)].sum(1)):.10g}")  # sums come in any order
        if math.isnan(loss):
            return None
        return (
            math.expm1(loss) if self.scale.measure == "logs" else 1 - loss if self.higher_is_better else loss
        )

    @property
    def values(self) -> list[float | None]:
        return [self.value([at]) for at in range(self.sums.shape[1])]

    def finding(self, kind: str, column: str | None, change: Change, periods: list[Period]) -> Finding:
        """Return the finding for a run, with the figures of all its periods together."""
        now, before = self.value(change.during) or 0, self.value(change.usual) or 0
        new, old = self.format(now), self.format(before)
        is_share = self.scale.measure == "cohens_h"
        return Finding(
            kind,
            column,
            f"{self.name} was {new}, {direction(now, before)} from {old}",
            change,
            periods,
            "cohens_h" if is_share else "log_ratio",
            math.sqrt(abs(now - before)) if is_share else 1 - math.exp(-change.effect.size),
            headline=f"{self.name} {'rose' if now > before else 'fell'} from {old} to {new}",
            subject=self.name,
        )


def check_metrics(
    periods: list[Period], kind: str, column: str | None, metrics: list[Metric]
) -> Iterator[Finding]:
    """Yield a finding for each run in which metrics got worse. The one that did so first tells it."""
    z = z_for_runs(_FALSE_ALARMS / max(len(metrics), 1), len(periods))
    found: list[Finding] = []
    for metric in metrics:
        for change in RunFinder(periods, metric.sums, metric.scale, z).changes():
            own = metric.finding(kind, column, change, periods)
            others = [one for one in found if one.subject != metric.name and one.change.overlaps(change)]
            if kind == "cost":  # prompts and answers grow for causes of their own
                others = [one for one in others if one.change.starts & change.starts]
            if first := next((one for one in others if one.change.covers(change)), None):
                _add_to(first, own)
                continue
            # It showed sooner in this metric, which then tells it.
            for later in [one for one in others if one.change.during[-1] <= change.during[-1]][:1]:
                found.remove(later)
                _add_to(own, later)
            found.append(own)
    yield from found


def _add_to(finding: Finding, other: Finding) -> None:
    finding.harm = max(finding.harm, other.harm)
    if not (other.change.is_over or finding.change.has_next):
        later = [at for at in other.change.during if at > finding.change.during[-1]]
        finding.change = replace(finding.change, during=finding.change.during + later, is_over=False)
    if other.subject not in finding.text and finding.text.count("; ") < _MAX_TOLD - 1:
        finding.text += f"; {other.text}"
