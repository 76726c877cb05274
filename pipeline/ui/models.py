"""The page of all models and the page of one, both made from reports."""

import threading
import time
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from markupsafe import Markup

from inferlog.pipeline.query.selection import Selection
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.report.findings import Finding
from inferlog.pipeline.report.fleet import fleet_models, last_busy_day
from inferlog.pipeline.report.formatting import duration, percent
from inferlog.pipeline.report.incidents import RELEASES
from inferlog.pipeline.report.output import STATES, current_quality
from inferlog.pipeline.report.page import calls_chart, chart_periods, render
from inferlog.pipeline.report.report import NoCalls, Report, make_report
from inferlog.pipeline.report.summaries import Share, Sketch
from inferlog.pipeline.streams import LABELS, LOGS
from inferlog.pipeline.ui.address import Address
from inferlog.pipeline.ui.conditions import calls_of
from inferlog.pipeline.ui.failures import refusal_for
from inferlog.pipeline.ui.jobs import Job, Jobs, wait_for
from inferlog.pipeline.ui.losses import event_losses, other_losses
from inferlog.pipeline.ui.reader import Reading, Refusal, removals
from inferlog.pipeline.ui.templating import render_page, report_template
from inferlog.schemas.calls.times import MAX_TIME_MS, moment_of

PATIENCE = 2  # seconds that a page waits for reports, before it says that it is busy
_ORDER = (*dict.fromkeys(("unreadable", "failing", *STATES)), "working")
_REMEMBERED_SECONDS = 60


@dataclass
class Summary:
    """A model as the page of all models has it."""

    model: str
    state: str  # one of `_ORDER`
    message: str = ""  # why there is no report, or what to doubt in it
    seriousness: float = 0
    figures: list[tuple[str, str]] = field(default_factory=list)  # each name and value
    incidents: list[tuple[str, str]] = field(default_factory=list)  # the open ones' sentences and URLs
    chart: dict[str, Any] | None = None
    ranks_as: str = ""  # another state, whose place in the order it takes


@dataclass
class MadeReport:
    """What the pages keep of a report, which itself would take megabytes for each model."""

    summary: Summary
    html: Markup = field(default_factory=Markup)
    output: str | None = None  # that was judged
    is_wrong: str | None = None  # SQL for whether a labelled row's answer is wrong
    notes: list[str] = field(default_factory=list)


class Busy(Refusal):
    """A report is still being made. The page asks again by itself."""

    def __init__(self, message: str) -> None:
        super().__init__(202, "Working…", f"{message} This page loads by itself when that is done.")


def check_model(model: str, known: list[str]) -> None:
    """Refuse a name that none of the store's models has."""
    if model not in known:
        message = "If its events were rejected, `inferlog status` says why."
        raise Refusal(404, "No model of this name has calls", message)


class Reports:
    """Makes the reports behind the pages, and keeps each until its model has new calls or labels."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs, self._lock = jobs, threading.Lock()
        self._end: tuple[float, list[str], int | None] = 0, [], None  # when and for which models it was found

    def all_models(self, reading: Reading, address: Address) -> str:
        """Return the page of all models. It shows those whose report is done, and waits for the others."""
        tables, address = self._tables(reading), address.only("since", "until")
        names = fleet_models(tables, times := address.times())
        self._jobs.make_room(len(names) + 1)
        jobs = {name: self._job(tables, replace(address, model=name), False) for name in names}
        others = self._jobs.get("other losses", tables.index.position, other_losses, False)
        wait_for([*jobs.values(), others], PATIENCE)
        summaries = [_summary_of(name, job) for name, job in jobs.items()]
        summaries.sort(key=lambda one: (_ORDER.index(one.ranks_as or one.state), -one.seriousness))
        waiting = sum(job.result is None for job in jobs.values())
        return render_page(
            "models",
            address=address,
            summaries=summaries,
            data={"cards": [one.chart or {"charts": []} for one in summaries]},
            waiting=waiting,
            is_busy=bool(waiting) or others.result is None,
            losses=list(event_losses(tables, names, times)),
            others=others.result,
            made=_oldest(list(jobs.values())),
        )

    def one_model(self, reading: Reading, address: Address) -> str:
        """Return a model's report, with a link from each finding to its calls."""
        tables, address = self._tables(reading), address.of_report
        check_model(address.model, fleet_models(tables, range(MAX_TIME_MS)))
        address.times()  # so that a wrong time is refused at once
        job = self._job(tables, address, True)
        made = _awaited(job, "The report is being made.")
        return render_page("model", address=address, report=made, made=_oldest([job]), notes=made.notes)

    def judging(self, tables: Tables, address: Address, must_know: bool) -> MadeReport | None:
        """Return the report that says which answers are wrong for this address, or why none is.

        Without `must_know`, it is returned only if it has been made already.
        """
        self._jobs.forget_unless(removals(tables))
        if not must_know:
            made: MadeReport | None = self._jobs.latest(address.judging_report)
            return made if made and made.is_wrong else None
        job = self._job(tables, address.judging_report, True)
        return _awaited(job, "The model's report is being made, to learn which answers are wrong.")

    def _tables(self, reading: Reading) -> Tables:
        self._jobs.forget_unless(removals(tables := reading.tables))
        return tables

    def _job(self, tables: Tables, address: Address, is_urgent: bool) -> Job[MadeReport]:
        index, model = tables.index, address.model
        inputs = [index.spans(model, stream) for stream in (LOGS, LABELS)], index.missing.get(model)
        return self._jobs.get(address, inputs, partial(self._make, address), is_urgent)

    def _make(self, address: Address, reading: Reading) -> MadeReport:
        tables = reading.tables
        selection = Selection(address.model, address.times(), labels=address.labels(reading.reader.settings))
        with reading.workspace(address.model) as workspace:
            try:
                report = make_report(workspace, selection, address.hints(), end=self._silence_ends(tables))
            except NoCalls:
                return MadeReport(
                    Summary(address.model, "no calls", "There are no calls in this time range.")
                )
        quality = report.quality
        is_wrong = quality.is_wrong if quality else None

        def calls_url(finding: Finding) -> str:
            """Events that were lost or rejected are no calls of the table, so they get no link."""
            return "" if finding.kind == "lost" else calls_of(finding, address, bool(is_wrong)).url("/calls")

        html = Markup(render(report, report_template(calls_url=calls_url)).decode())
        summary = _summarized(report)
        summary.incidents = [
            (one.sentence, calls_url(one.lead))
            for one in report.incidents
            if not one.is_over and one.lead.kind not in RELEASES
        ]
        notes = list(dict.fromkeys(reading.notes))
        return MadeReport(summary, html, quality.column if quality else None, is_wrong, notes)

    def _silence_ends(self, tables: Tables) -> int | None:
        """Return the time up to which a model's silence is a finding, as in `report` on all models."""
        with self._lock:
            if time.time() - self._end[0] > _REMEMBERED_SECONDS or tables.models() != self._end[1]:
                end = last_busy_day(tables, sync=True)
                self._end = time.time(), tables.models(), end
            return self._end[2]


def _awaited(job: Job[MadeReport], message: str) -> MadeReport:
    wait_for([job], PATIENCE)
    if (result := job.result) is None:
        raise Busy(message)
    if result.error:
        raise refusal_for(result.error)
    assert result.value
    return result.value


def _oldest(jobs: list[Job[MadeReport]]) -> str | None:
    """Return when the oldest report that may be out of date was begun, or None if there is none."""
    times = [job.result.started for job in jobs if job.result and (job.is_outdated or job.is_old)]
    return f"{moment_of(round(min(times) * 1000)):%Y-%m-%d %H:%M:%S} UTC" if times else None


def _summary_of(model: str, job: Job[MadeReport]) -> Summary:
    if (result := job.result) is None:
        return Summary(model, "working", "Its report is being made.")
    if result.error:
        return Summary(model, "unreadable", str(refusal_for(result.error)))
    assert result.value
    return result.value.summary


def _summarized(report: Report) -> Summary:
    calls, latency = Share.pooled(report.calls), Sketch.pooled(report.latency)
    last_call = "none" if report.last_call is None else f"{moment_of(report.last_call):%Y-%m-%d %H:%M}"
    name, value, since = current_quality(report) or ("quality", "not judged", "")
    quality = f"{name} since {since}" if since else name, value
    figures = [
        ("calls", f"{calls.whole:,.0f}"),
        ("failed", percent(calls.value)),
        ("median latency", duration(latency.quantile(0.5)) if latency.whole else "not logged"),
        ("quality", report.unjudged) if report.unjudged else quality,
        ("last call, UTC", last_call),
    ]
    chart = chart_periods(report) | {"charts": [calls_chart(report)], "marks": []}
    seriousness = max((one.seriousness for one in report.findings), default=0)
    ranks_as = "too little data" if report.state == "silent" and not report.has_enough else ""
    warnings = " ".join(note for note in report.notes if note.startswith("Warning:"))
    return Summary(report.model, report.state, warnings, seriousness, figures, chart=chart, ranks_as=ranks_as)
