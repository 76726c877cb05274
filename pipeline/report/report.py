"""Makes a report: the findings about a model's rows, their incidents, and all that the page shows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.evaluation.rule import OutputHints
from inferlog.pipeline.observe.counts import counted, listed
from inferlog.pipeline.query.fields import fields_of
from inferlog.pipeline.query.labels import NoLabels, NoLabelsYet, OnlyPositives, has_stored_labels
from inferlog.pipeline.query.selection import SelectedRows, Selection
from inferlog.pipeline.query.unsplit import unsplit_warning
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.report.call_checks import check_errors, check_versions
from inferlog.pipeline.report.checks import Checks
from inferlog.pipeline.report.column_checks import check_type
from inferlog.pipeline.report.findings import Finding
from inferlog.pipeline.report.formatting import percent
from inferlog.pipeline.report.incidents import RELEASES, Incident, incidents_of
from inferlog.pipeline.report.llm_checks import check_prompts, cost_metrics, has_messages
from inferlog.pipeline.report.lost_calls import check_missing, missing_events, of_no_model
from inferlog.pipeline.report.metrics import Metric, check_metrics
from inferlog.pipeline.report.partial_days import check_rows
from inferlog.pipeline.report.periods import (
    MAX_DAYS,
    Period,
    Traffic,
    choose_periods,
    passed_end,
    periods_in,
)
from inferlog.pipeline.report.profiles import (
    MIN_CALLS,
    PeriodSummary,
    Profile,
    features_of,
    is_personal,
    latency_of,
    profiles_of,
    scan,
)
from inferlog.pipeline.report.quality.estimate import BLIND_SPOT
from inferlog.pipeline.report.quality.judged import columns_to_judge, judge
from inferlog.pipeline.report.quality.quality import Quality, measure_quality
from inferlog.pipeline.report.rows import PeriodRows
from inferlog.pipeline.report.segments.findings import find_segments, with_segments
from inferlog.pipeline.report.segments.sample import MAX_COLUMNS, dividing
from inferlog.pipeline.report.summaries import Mix, Share, Sketch
from inferlog.pipeline.report.visits import find_visits
from inferlog.pipeline.report.volume_checks import HISTORY_MS, check_traffic
from inferlog.pipeline.tables.index import Missing
from inferlog.schemas.calls.times import DAY_MS, HOUR_MS, MINUTE_MS, moment_of
from inferlog.schemas.errors import DataError

if TYPE_CHECKING:  # it loads SciPy, which other reports can do without
    from inferlog.pipeline.report.training_data import TrainingData

# The chance of any false alarm in the comparisons of single periods, which is shared out among them.
FALSE_ALARMS = 0.02
UNCOMMITTED_MS = 30 * MINUTE_MS  # calls this recent may still be on their way to the store
ONLY_POSITIVES = "needs --missing-label"


class NoCalls(DataError):
    """The model has no calls to report on."""


@dataclass
class Report:
    """The findings, and the summaries behind them. Each list of summaries has an item for each period."""

    model: str
    periods: list[Period]
    rows: list[int]  # as logged
    last_call: int | None  # the minute's start
    calls: list[Share]  # `whole` is their number, and `part` those that failed
    latency: list[Sketch]
    versions: list[Mix]
    profiles: list[Profile]
    training: str = ""  # the name of the training data, if that is the baseline
    quality: Quality | None = None
    unjudged: str = ""  # why its labels tell nothing, or nothing of late
    costs: list[Metric] = field(default_factory=list)
    has_messages: bool = False
    misfits: dict[str, list[Share]] = field(default_factory=dict)  # rescued values, by column
    findings: list[Finding] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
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
        return self.periods[0].unit

    @property
    def has_enough(self) -> bool:
        """Whether there are rows enough to compare any period with something."""
        return sum(count >= MIN_CALLS for count in self.rows) + bool(self.training) > 1

    @property
    def state(self) -> str:
        """A word or three for a fleet's table. A new version or prompt alone is no trouble."""
        if any(one.kind == "volume" and one.harm == 1 and not one.change.is_over for one in self.findings):
            return "silent"
        if next((one.value > 0.5 for one in reversed(self.calls) if one.n >= MIN_CALLS), False):
            return "failing"  # which is no change, and so no finding, if it always did
        if troubles := [one for one in self.incidents if one.lead.kind not in RELEASES]:
            return "recovered" if all(one.is_over for one in troubles) else "incident"
        return "ok" if self.has_enough else "too little data"

    @property
    def verdict(self) -> str:
        """What to say of a report without findings."""
        return "No change was found." if self.has_enough else "There is too little data to compare anything."

    def span(self, indexes: list[int]) -> str:
        """Return the extent of these periods as text, such as "5 Jan to 18 Jan"."""
        if indexes == [len(self.periods)]:
            return "training data"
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
        inputs = f", and its inputs with the training data, {self.training}" if self.training else ""
        return f"Each {self.unit} is compared with {against}{inputs}. Times are in UTC."


def make_report(
    workspace: Workspace,
    selection: Selection,
    hints: OutputHints,
    baseline: "range | TrainingData | None" = None,
    end: int | None = None,
    labels_must_fit: bool = True,
    joined: SelectedRows | None = None,
) -> Report:
    """Return what changed in the selected rows, compared with `baseline` or else with earlier periods.

    The report ends with the last call, unless it has an `end`, up to which silence is a finding.
    Labels that were asked for and don't fit are an error, unless `labels_must_fit` is false.
    A caller that has joined the same calls and labels can pass them as `joined`.
    """
    usual, training = (baseline, None) if isinstance(baseline, range) else (None, baseline)
    times = _after_baseline(selection.times, usual)
    missing = missing_events(workspace.tables, selection.model, times)
    if missing and selection.model not in workspace.tables.models():
        return _of_missing_alone(selection.model, missing)
    # The baseline's rows, if it is a range of calls, and then the rows that are judged.
    parts = [replace(selection, times=one, labels=None).run(workspace) for one in (usual, times) if one]
    traffic = [Traffic.read(rows) for rows in parts]
    if not len(traffic[0].minutes) and (usual or not (end and 0 < times.start < end)):
        if missing and not usual:
            return _of_missing_alone(selection.model, missing)
        raise NoCalls(f"{selection.model!r} has no calls in {'the baseline' if usual else 'this time range'}")
    periods, notes = choose_periods(traffic[-1], times, traffic[0] if usual else None, end, bool(training))
    own_traffic = [traffic[0 if period.is_baseline else -1] for period in periods]
    features = features_of(parts)
    sizes = [one.rows(period.times) for one, period in zip(own_traffic, periods, strict=True)]
    visits = find_visits(parts[-1], periods, sizes)
    read = partial(scan, parts, periods, visits)
    scanned = read(features, range(DAY_MS))
    report = Report(
        selection.model,
        periods,
        sizes,
        int(traffic[-1].minutes[-1]) if len(traffic[-1].minutes) else None,
        [one.failures(period.times) for one, period in zip(own_traffic, periods, strict=True)],
        latency_of(scanned),
        [Mix.pooled(one.versions.values) for one in scanned],
        profiles_of(features, scanned),
        notes=notes,
    )
    calls, note, findings = PeriodRows.of(parts, periods, visits), notes.append, list[Finding]()
    _add_quality(report, calls, scanned, selection, hints, labels_must_fit, joined)
    if (warning := unsplit_warning(workspace, parts[-1].view, calls.schema)) and warning not in notes:
        note(warning)
    if training:
        report.training = training.name
        findings += training.compare(parts[0], periods, features, report.profiles, scanned, note)
    hidden = _leave_out_rare_columns(report)
    checks = Checks(periods, FALSE_ALARMS / (len(report.judged) * (2 * len(report.profiles) + 5)))
    findings += check_rows(_up_to_last_call(checks, report.last_call), report.latency, report.profiles, read)
    earlier = replace(selection, times=range(max(times.start - HISTORY_MS, 0), times.stop), labels=None)
    history = cache(lambda: Traffic.read(earlier.run(workspace)) if times.start else traffic[-1])
    findings += check_traffic(checks, own_traffic, history, calls.calls_per_visit, passed_end(times) or end)
    findings += check_errors(checks, report.calls, calls, features, scanned)
    findings += check_versions(checks, report.versions)
    findings += _check_types(report, checks, calls.schema, scanned, hidden)
    findings += check_missing(periods, [one.whole for one in report.calls], missing, note)
    notes += of_no_model(workspace.tables, times)
    report.costs = cost_metrics(calls)
    findings += check_metrics(periods, "cost", None, report.costs)
    report.has_messages = has_messages(calls)
    findings += check_prompts(calls, note) if report.has_messages else []
    findings += report.quality.findings if report.quality else []
    _conclude(report, calls, findings)
    return report


def _of_missing_alone(model: str, missing: list[tuple[int, Missing]]) -> Report:
    """Return the report on a model none of whose events became a log."""
    hours = sorted(ms for ms, _ in missing)
    periods = periods_in(hours, range(hours[0], hours[-1] + HOUR_MS), DAY_MS)[-MAX_DAYS:]
    count = len(periods)
    empty = [Share.pooled([])] * count, [Sketch.pooled([])] * count, [Mix.pooled([])] * count
    report = Report(model, periods, [0] * count, None, *empty, [])
    report.findings += check_missing(periods, [0] * count, missing, report.notes.append)
    report.incidents += (Incident([one]) for one in report.findings)
    return report


def _conclude(report: Report, calls: PeriodRows, findings: list[Finding]) -> None:
    """Add the findings about segments, put all in order, and group them into incidents."""
    if len(columns := dividing(report.profiles)) > MAX_COLUMNS:
        report.notes.append(f"Segments are searched for in {MAX_COLUMNS} of {len(columns):,} columns.")
    findings = with_segments(findings, list(find_segments(calls, columns[:MAX_COLUMNS], report.quality)))
    for finding in findings:
        finding.wait = report.quality.delays.wait if report.quality and finding.kind == "accuracy" else 0
    report.findings = sorted(findings, key=lambda one: (-one.seriousness, one.first.start, one.column or ""))
    report.incidents = incidents_of(report.findings, calls)
    _note_blind_spots(report)


def _up_to_last_call(checks: Checks, last_call: int | None) -> Checks:
    """Return the checks with periods that end at the last call, so that a day cut short counts as a part."""
    stop = (last_call or 0) + MINUTE_MS
    periods = [
        one if one.is_baseline else replace(one, times=range(one.times.start, min(one.times.stop, stop)))
        for one in checks.periods
    ]
    is_cut = last_call is not None and checks.periods[-1].times.stop - stop > 2 * UNCOMMITTED_MS
    return replace(checks, periods=periods) if is_cut else checks


def _after_baseline(times: range, baseline: range | None) -> range:
    """Return the times to judge, without any overlap with the baseline: no call is compared with itself."""
    if not baseline or times.stop <= baseline.start:
        return times
    if not (after := range(max(times.start, baseline.stop), times.stop)):
        raise SetupError("the time range ends inside the baseline, which leaves nothing to compare with it")
    return after


def _add_quality(
    report: Report,
    calls: PeriodRows,
    scanned: list[PeriodSummary],
    selection: Selection,
    hints: OutputHints,
    must_fit: bool,
    joined: SelectedRows | None,
) -> None:
    """Add what the labels tell. Labels that don't fit are an error only if they were asked for."""
    workspace, note = calls.workspace, report.notes.append
    if not selection.labels or not any(report.rows):
        return
    is_wanted = selection.labels.is_explicit or hints != OutputHints()
    if not is_wanted and not has_stored_labels(workspace, report.model):
        return
    times = range(min(p.times.start for p in report.periods), max(p.times.stop for p in report.periods))
    try:
        columns = columns_to_judge(hints, calls)
        labelled = replace(selection, times=times, columns=columns)
        rows = joined.with_only(columns) if joined else labelled.run(workspace, note)
        judged = judge(rows, hints, calls)
    except NoLabelsYet:
        note(
            "There is no accuracy, as no call in this time range has a label yet. "
            "An earlier --since gives an estimate."
        )
        return
    except (DataError, SetupError) as error:
        if is_wanted and must_fit:
            raise
        # The error quotes ids and labels, which a report must not.
        cause = "no label fits a call" if isinstance(error, NoLabels) else "no output fits the labels"
        report.unjudged = ONLY_POSITIVES if isinstance(error, OnlyPositives) else cause
        cause = str(error) if isinstance(error, OnlyPositives) else cause
        note(f"There is no accuracy, as {cause}; `inferlog evaluate` says more.")
        return
    unanswered, last_answer = workspace.row(
        f"SELECT count(*) - count(predicted), max(period) FILTER (predicted NOTNULL) FROM {judged.table}"
    )
    succeeded = np.array([one.succeeded for one in scanned])
    report.quality = quality = measure_quality(calls, judged, succeeded)
    assert rows.join
    counts = rows.join.counts
    gaps = {
        "Rows that got --missing-label": counts.filled,
        "Rows without a label": counts.unlabelled,
        f"Rows with a label and no {quality.column}": unanswered,
        "Labels that fit no call": counts.unknown_ids,
        "Labels counted apart, as the output can't have such a value": judged.odd,
    }
    cut = (
        f", cut at {rule.threshold:g},"
        if (rule := judged.rule).threshold is not None and judged.has_classes
        else ""
    )
    compared = counted(counts.matched - judged.odd - unanswered, "row")
    said = f"{quality.column}{cut} is compared with the labels of {compared}."
    said += f" Rows without it are judged by {judged.earlier_output}." if judged.earlier_output else ""
    note(" ".join([said, *(f"{name}: {count:,}." for name, count in gaps.items() if count)]))
    if rule.threshold is not None and not (judged.has_classes or judged.ranks):
        note(f"{quality.column} is no probability, so it has an accuracy only with --threshold.")
    _note_unjudged_periods(report, quality, last_answer or 0)


def _note_unjudged_periods(report: Report, quality: Quality, last_answer: int) -> None:
    """Add notes on the periods that labels don't judge. `last_answer` is the last one with the output."""
    note, labelled = report.notes.append, quality.delays.labelled
    if gone := [at for at in report.judged if at > last_answer and labelled[at] >= MIN_CALLS]:
        report.unjudged = f"{quality.column} is gone"
        note(
            f"Not judged, as no row has {quality.column}: {report.span(gone)}. --output names another output."
        )
    if stopped := quality.delays.stopped:
        report.unjudged = "labels have stopped"
        note(f"Labels have stopped: {report.span(stopped)} have none that fit, which used to come sooner.")
    if (early := quality.delays.too_early) and quality.delays.are_overdue:
        report.unjudged = "some labels are overdue"
        note(f"Not judged, as labels of one kind are overdue: {report.span(early)}.")
    elif early:
        note(f"Too early to judge, as labels are still to come: {report.span(early)}.")
    if (estimate := quality.estimate) and (bands := estimate.bands):
        own = list(bands)
        value, low, high = map(percent, (estimate.metric.value(own) or 0, *estimate.band(own)))
        note(f"{report.span(own)}: estimated accuracy {value}, likely {low} to {high}. {BLIND_SPOT}")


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
) -> Iterator[Finding]:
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
            yield from check_type(checks, column, misfits, series)


def _note_blind_spots(report: Report) -> None:
    """Add a note for each reason why a lack of findings may say little."""
    if (failed := Share.pooled(report.calls).value) > 0.5:
        report.notes.append(f"{percent(failed)} of calls failed. Columns are checked only in the others.")
    if names := [one.feature.name for one in report.profiles if one.role in ("id", "clock")]:
        report.notes.append(
            f"Taken for ids or times, and checked only for nulls and type: {listed(names, 5)}."
        )
    sizes = sorted(one.n for one in report.calls if one.whole)
    if not report.has_enough:
        report.notes.append(
            f"Too little data: the report needs two different {report.unit}s with {MIN_CALLS} rows each."
        )
    elif sizes[len(sizes) // 2] < 100:
        report.notes.append(
            f"With so few calls per {report.unit}, only large changes can be told from chance."
        )
