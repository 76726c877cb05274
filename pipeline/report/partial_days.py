"""Checks the columns and the latency, and looks again where a finding rests on a part of a day."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from inferlog.pipeline.report.call_checks import check_latency
from inferlog.pipeline.report.checks import (
    Checks,
)
from inferlog.pipeline.report.column_checks import check_column
from inferlog.pipeline.report.findings import Finding
from inferlog.pipeline.report.profiles import (
    Feature,
    PeriodSummary,
    Profile,
    latency_of,
    profiles_of,
)
from inferlog.pipeline.report.summaries import Sketch

# Scans the rows again for these features, in this part of each day.
Read = Callable[[list[Feature], range], list[PeriodSummary]]


@dataclass
class _Subject:
    """A column or the latency, with its findings."""

    series: Profile | list[Sketch]
    checks: Checks
    findings: list[Finding] = field(init=False)

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        if isinstance(self.series, Profile):
            self.findings = list(check_column(self.checks, self.series))
        else:
            self.findings = list(check_latency(self.checks, self.series))

    def resting_on(self, edge: int) -> list[Finding]:
        """Return the findings that begin in this period, or that are measured against it alone."""
        if isinstance(self.series, Profile) and self.series.has_training:
            # A skew that lasts is not in doubt, and a first day has nothing else to be compared with.
            return [
                one for one in self.findings if one.change.during == [edge] and len(self.checks.periods) > 2
            ]
        return [one for one in self.findings if one.change.during[0] == edge or one.change.usual == [edge]]


def check_rows(checks: Checks, latency: list[Sketch], profiles: list[Profile], read: Read) -> list[Finding]:
    """Return the findings about the latency and every column, allowing for an incomplete first or last day.

    Callers at night differ from those by day, so part of a day can differ from whole days with nothing wrong.
    A finding that rests on such a part is checked again, against the same hours of the other days.
    """
    subjects = [_Subject(latency, checks), *(_Subject(one, checks) for one in profiles)]
    first_judged = sum(period.is_baseline for period in checks.periods)
    last = max(at for at, period in enumerate(checks.periods) if period.times)
    edges = [at for at in sorted({0, min(first_judged, last), last}) if checks.periods[at].is_part_of_day]
    for edge in edges:
        if doubted := [one for one in subjects if one.resting_on(edge)]:
            other = frozenset(at for at in edges if at != edge and len(checks.periods) > 2)
            _look_again(doubted, edge, replace(checks, skipped=other), read)
    return [finding for one in subjects for finding in one.findings]


def _look_again(doubted: list[_Subject], edge: int, checks: Checks, read: Read) -> None:
    """Check the subjects again on the hours that the incomplete day `edge` covers, and update them."""
    features = [one.series.feature for one in doubted if isinstance(one.series, Profile)]
    scanned = read(features, checks.periods[edge].part)
    if sum(one.rows.n for at, one in enumerate(scanned) if at != edge) < scanned[edge].rows.n / 4:
        return  # the other days have too few calls in those hours to compare with
    profiles = iter(profiles_of(features, scanned))
    for subject in doubted:
        series = next(profiles) if isinstance(subject.series, Profile) else latency_of(scanned)
        if checks.periods[edge].is_baseline:  # those hours are all that there is to go by
            subject.series = series
            subject.check()
            continue
        changed = {at for one in _Subject(series, checks).findings for at in one.change.during}
        if not any(one.change.during[0] in changed for one in subject.resting_on(edge)):
            subject.checks = replace(subject.checks, skipped=subject.checks.skipped | {edge})
            subject.check()
