"""Makes a report: the findings about a model's rows, and all that the page shows."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.evaluation.rule import OutputHints
from inferlog.pipeline.observe.counts import counted, listed
from inferlog.pipeline.query.fields import fields_of
from inferlog.pipeline.query.labels import NoLabels, OnlyPositives, has_stored_labels
from inferlog.pipeline.query.selection import Selection
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.report.accuracy import Accuracy, accuracy_of
from inferlog.pipeline.report.call_checks import check_accuracy, check_errors, check_versions, check_volume
from inferlog.pipeline.report.checks import Checks
from inferlog.pipeline.report.column_checks import check_type
from inferlog.pipeline.report.findings import Finding
from inferlog.pipeline.report.formatting import percent, printable
from inferlog.pipeline.report.partial_days import check_rows
from inferlog.pipeline.report.periods import Period, Traffic, choose_periods
from inferlog.pipeline.report.profiles import (
    MIN_CALLS,
    PeriodSummary,
    Profile,
    features_of,
    is_personal,
    latency_of,
    profiles_of,
    scan,
    type_of,
)
from inferlog.pipeline.report.summaries import Mix, Share, Sketch
from inferlog.schemas.calls.times import DAY_MS, moment_of
from inferlog.schemas.errors import DataError

# The chance of any false alarm in a report, which is shared out among its comparisons.
FALSE_ALARMS = 0.02


@dataclass
class Report:
    """The findings, and the summaries behind them. Each list of summaries has an item for each period."""

    model: str
    periods: list[Period]
    rows: int  # as logged, not counting the baseline's
    calls: list[Share]  # `whole` is their number, and `part` those that failed
    latency: list[Sketch]
    versions: list[Mix]
    profiles: list[Profile]
    accuracy: Accuracy | None = None
    misfits: dict[str, list[Share]] = field(default_factory=dict)  # rescued values, by column
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def judged(self) -> list[int]:
        """The indexes of the periods that are checked, which are all but the baseline's."""
        return [at for at, period in enumerate(self.periods) if not period.is_baseline]

    @property
    def baseline(self) -> list[int]:
        return [at for at, period in enumerate(self.periods) if period.is_baseline]

    @property
    def unit(self) -> str:
        return "day" if self.periods[0].length == DAY_MS else "hour"

    def span(self, indexes: list[int]) -> str:
        """Return the extent of these periods as text, such as "5 Jan to 18 Jan"."""
        periods = [self.periods[at] for at in indexes]
        first, last = min(periods, key=lambda one: one.start), max(periods, key=lambda one: one.start)
        end = f"{moment_of(last.start):%H:%M}" if first.start // DAY_MS == last.start // DAY_MS else str(last)
        return str(first) if first.start == last.start else f"{first} to {end}"

    @property
    def method(self) -> str:
        """A sentence on what is compared with what."""
        against = (
            f"the baseline, {self.span(self.baseline)}" if self.baseline else f"the {self.unit}s before it"
        )
        return f"Each {self.unit} is compared with {against}. Times are in UTC."


def make_report(
    workspace: Workspace, selection: Selection, hints: OutputHints, baseline: range | None
) -> Report:
    """Return what changed in the selected rows, compared with `baseline` or else with earlier periods."""
    times = _after_baseline(selection.times, baseline)
    # The baseline's rows, if there is a baseline, and then the rows that are judged.
    ranges = [baseline, times] if baseline else [times]
    parts = [replace(selection, times=one, labels=None).run(workspace) for one in ranges]
    traffic = [Traffic.read(rows) for rows in parts]
    if not len(traffic[0].minutes):
        raise DataError(
            f"{selection.model!r} has no calls in {'the baseline' if baseline else 'this time range'}"
        )
    periods, notes = choose_periods(traffic[-1], times, traffic[0] if baseline else None)
    own_traffic = [traffic[0 if period.is_baseline else -1] for period in periods]
    features = features_of(parts)
    read = partial(scan, parts, periods)
    scanned = read(features, range(DAY_MS))
    report = Report(
        selection.model,
        periods,
        traffic[-1].rows(range(periods[-1].start + periods[-1].length)),
        [one.failures(period.times) for one, period in zip(own_traffic, periods, strict=True)],
        latency_of(scanned),
        [Mix.pooled(one.versions.values) for one in scanned],
        profiles_of(features, scanned),
        notes=notes,
    )
    _add_accuracy(report, workspace, selection, hints)
    hidden = _leave_out_rare_columns(report)
    checks = Checks(periods, FALSE_ALARMS / (len(report.judged) * (2 * len(report.profiles) + 5)))
    report.findings += check_rows(checks, report.latency, report.profiles, read)
    report.findings += check_volume(checks, own_traffic)
    report.findings += check_errors(checks, report.calls, features, scanned)
    report.findings += check_versions(checks, report.versions)
    if report.accuracy:
        report.findings += check_accuracy(checks, report.accuracy)
    _check_types(report, checks, parts[0].schema, scanned, hidden)
    report.findings.sort(key=lambda one: (-one.seriousness, one.first.start, one.column or ""))
    _note_blind_spots(report)
    return report


def _after_baseline(times: range, baseline: range | None) -> range:
    """Return the times to judge, without any overlap with the baseline: no call is compared with itself."""
    if not baseline or times.stop <= baseline.start:
        return times
    if not (after := range(max(times.start, baseline.stop), times.stop)):
        raise SetupError("the time range ends inside the baseline, which leaves nothing to compare with it")
    return after


def _add_accuracy(report: Report, workspace: Workspace, selection: Selection, hints: OutputHints) -> None:
    """Add accuracy if there are labels. Labels that don't fit are an error only if they were asked for."""
    if not selection.labels:
        return
    is_wanted = selection.labels.is_explicit or hints != OutputHints()
    if not is_wanted and not has_stored_labels(workspace.tables.catalog, report.model):
        return
    times = range(min(p.times.start for p in report.periods), max(p.times.stop for p in report.periods))
    note = report.notes.append
    try:
        rows = replace(selection, times=times).run(workspace, note)
        report.accuracy = accuracy_of(rows, hints, report.periods)
        assert rows.join
        counts = rows.join.counts
        gaps = {
            "Rows that got --missing-label": counts.filled,
            "Rows without a label": counts.unlabelled,
            "Labels that fit no call": counts.unknown_ids,
        }
        said = f"{report.accuracy.column} is compared with the labels of {counted(counts.matched, 'row')}."
        note(" ".join([said, *(f"{name}: {count:,}." for name, count in gaps.items() if count)]))
    except (DataError, SetupError) as error:
        if is_wanted:
            raise
        # The error quotes ids and labels, which a report must not.
        cause = "no label fits a call" if isinstance(error, NoLabels) else "no output fits the labels"
        cause = str(error) if isinstance(error, OnlyPositives) else cause
        note(f"There is no accuracy, as {cause}; `inferlog evaluate` says more.")


def _leave_out_rare_columns(report: Report) -> set[tuple[str, ...]]:
    """Drop columns that few calls have, and return their keys. Such a key may be a user's name or id."""
    least = min(MIN_CALLS, max((one.calls for one in report.profiles), default=0) / 2)
    rare = [one for one in report.profiles if one.calls < least and one.feature.keys]
    report.profiles = [one for one in report.profiles if one.calls >= least]
    if rare:
        report.notes.append(f"Left out: {counted(len(rare), 'column')} that few calls have.")
    return {one.feature.keys for one in rare}


def _check_types(
    report: Report, checks: Checks, schema: Any, scanned: list[PeriodSummary], hidden: set[tuple[str, ...]]
) -> None:
    rows = [one.rows for one in scanned]
    columns = list(fields_of(schema))
    if personal := {one.keys for one in columns if is_personal(*one.keys)}:
        report.notes.append(f"Left out: {counted(len(personal), 'column')} named by someone's data.")
    for column in (one for one in columns if one.keys not in personal):
        misfits = [one.misfits.get(column.keys, Counter()) for one in scanned]
        # One odd value at the start makes a column that few calls have, and rescues all the rest.
        if any(misfits) and (column.keys not in hidden or sum(one.total() for one in misfits) >= MIN_CALLS):
            series = [
                Share(all.whole, all.squares, own.total()) for all, own in zip(rows, misfits, strict=True)
            ]
            report.misfits[str(column)] = series
            report.findings += check_type(checks, str(column), type_of(column), misfits, series)


def _note_blind_spots(report: Report) -> None:
    """Add a note for each reason why a lack of findings may say little."""
    if (failed := Share.pooled(report.calls).value) > 0.5:
        report.notes.append(f"{percent(failed)} of calls failed. Columns are checked only in the others.")
    if names := [printable(one.feature.name) for one in report.profiles if one.role in ("id", "clock")]:
        report.notes.append(
            f"Taken for ids or times, and checked only for nulls and type: {listed(names, 5)}."
        )
    sizes = sorted(one.n for one in report.calls if one.whole)
    if len(report.periods) < 2:
        report.notes.append(f"All calls fall in one {report.unit}, so there is nothing to compare them with.")
    elif sizes[len(sizes) // 2] < 100:
        report.notes.append(
            f"With so few calls per {report.unit}, only large changes can be told from chance."
        )
