"""The command report, which says what changed in one model or in all of them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from inferlog.pipeline.cli.options import (
    AsJson,
    Config,
    LabelFileFlags,
    OutputFlags,
    SelectionFlags,
    StoreUrl,
    split_commas,
    time_option,
    time_range,
    with_flag_groups,
)
from inferlog.pipeline.cli.tables import NoSync, Scheduler, opened_tables
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.observe.progress import console
from inferlog.pipeline.report.findings import KINDS
from inferlog.pipeline.report.formatting import printable
from inferlog.pipeline.settings import Settings, load_settings
from inferlog.pipeline.store.user_files import check_apart, open_output
from inferlog.schemas.calls.times import DAY_MS
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.cells import DecimalMark

if TYPE_CHECKING:
    from inferlog.pipeline.query.tables import Tables
    from inferlog.pipeline.report.notify import Notifier
    from inferlog.pipeline.report.report import Report
    from inferlog.pipeline.report.training_data import TrainingData


@dataclass
class AlertFlags:
    """What an alerting run fails on, and whom it tells."""

    fail_on: Annotated[
        str | None,
        typer.Option(
            metavar="KINDS", help=f"Exit with 1 on these findings: any, or some of {', '.join(KINDS)}."
        ),
    ] = None
    fail_since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Fail only on findings that are new since this time."),
    ] = None
    notify: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Post each new incident to this webhook, in Slack's format."),
    ] = None


class _Alerts:
    """Posts the reports' incidents, and keeps what decides the exit status."""

    def __init__(self, flags: AlertFlags) -> None:
        self._flags, self._kinds = flags, _kinds(flags.fail_on)
        if flags.fail_since is not None and not self._kinds:
            raise typer.BadParameter("--fail-since does nothing without --fail-on")
        self._recent = 0 if flags.fail_since is None else time_option(flags.fail_since)
        self.are_wanted = bool(self._kinds) or flags.notify is not None
        self.notifier: Notifier | None = None
        self.matches: list[str] = []
        self.failures: list[str] = []

    def add(self, made: "Report", prefix: str = "") -> None:
        for kind, needs, is_there in (
            ("accuracy", "labels", made.quality),
            ("estimate", "labels, and an output that is a score", made.quality and made.quality.has_scores),
            ("latency", "eval_duration_us", any(one.whole for one in made.latency)),
            ("version", "model_version", any(one.weights for one in made.versions)),
            ("cost", "an LLM's token counts", made.costs),
            ("prompt", "an LLM's messages", made.has_messages),
        ):
            if kind in split_commas((self._flags.fail_on or "").lower()) and not is_there:
                made.notes.append(f"--fail-on {kind} does nothing without {needs}.")
        failing = (one for one in made.findings if one.kind in self._kinds and one.noticed > self._recent)
        self.matches += (prefix + one.sentence for one in failing)
        try:
            if self.notifier:
                self.notifier.tell(made.model, made.incidents)
        except (SetupError, OSError) as error:
            self.failures.append(f"--notify can't keep its record in the store: {error}")

    def finish(self) -> None:
        """Exit with 1 if a finding matches --fail-on, and else with 2 if a post or a report failed."""
        if notifier := self.notifier:
            console.print(f"Posted {counted(notifier.posted, 'new incident')}.")
            if notifier.failed:
                self.failures.append(f"{counted(notifier.failed, 'incident')} will be posted at the next run")
        for failure in self.failures:
            console.print(f"inferlog: {failure}.")
        if self.matches:
            console.print(
                f"inferlog: --fail-on matches {counted(len(self.matches), 'finding')}. {self.matches[0]}"
            )
        if self.matches or self.failures:
            raise typer.Exit(1 if self.matches else 2)


@with_flag_groups
def report(
    store: StoreUrl,
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="The model to report on.", show_default="all")
    ] = None,
    *,
    selection_flags: SelectionFlags,
    output_flags: OutputFlags,
    page: Annotated[
        str | None,
        typer.Option("-o", metavar="FILE", help="Write an HTML page with charts."),
    ] = None,
    as_json: AsJson = False,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="RANGE|FILE",
            help="Compare with a period (2026-01-01..2026-01-15, 30d..7d or one date), "
            "or with training data (CSV, Parquet, or a training set's name or folder).",
        ),
    ] = None,
    alert_flags: AlertFlags,
    no_sync: NoSync = False,
    scheduler: Scheduler = None,
    config: Config = None,
) -> None:
    """Report what changed in a model's calls, or summarise all models."""
    settings, alerts = load_settings(config), _Alerts(alert_flags)
    usual = None if baseline is None else _baseline_times(baseline)
    training = None if usual else baseline
    output_flags.check_is_no_page()
    check_apart([page], [selection_flags.labels, training], settings.storage)
    decimal = selection_flags.file_flags.decimal
    if training and not selection_flags.labels:  # --decimal is then for the training data alone
        selection_flags.file_flags.decimal = None
    if model is None:
        shared = SelectionFlags(LabelFileFlags())
        own = replace(selection_flags, since=None, until=None, missing_label=None)
        if page or training or own != shared or output_flags != OutputFlags():
            raise typer.BadParameter("-o, training data and the options for labels and outputs need a MODEL")
    selection_flags.selection(model or "", settings)  # so that a wrong flag is told before the store is read
    from inferlog.pipeline.query.workspace import Workspace
    from inferlog.pipeline.report import output
    from inferlog.pipeline.report.fleet import last_busy_day
    from inferlog.pipeline.report.notify import Notifier
    from inferlog.pipeline.report.page import render
    from inferlog.pipeline.report.report import UNCOMMITTED_MS, make_report

    with opened_tables(store, config, scheduler) as tables:
        if alert_flags.notify is not None:
            alerts.notifier = Notifier(tables.store, alert_flags.notify, console.print)

        end = round(time.time() * 1000) - UNCOMMITTED_MS if alerts.are_wanted else None

        def make(name: str, flags: SelectionFlags) -> "Report":
            against = usual if training is None else _training_data(training, tables, name, settings, decimal)
            with Workspace(tables, sync=not no_sync) as workspace:
                return make_report(
                    workspace, flags.selection(name, settings), output_flags.hints(), against, end
                )

        if model is None:
            end = end or last_busy_day(tables, not no_sync)
            _report_fleet(tables, selection_flags, make, alerts, as_json)
            return alerts.finish()
        alerts.add(made := make(model, selection_flags))
    if page:
        with open_output("/dev/stdout" if page == "-" else page, settings.storage) as html:
            html.write(render(made))
        console.print(f"Wrote {page}, with {counted(len(made.incidents), 'incident')}.")
    if as_json:
        print(msgspec.json.encode(output.as_json(made)).decode())
    elif not page:
        print(output.as_text(made))
    else:
        for note in made.notes:
            console.print(note)
    alerts.finish()


def _report_fleet(
    tables: "Tables",
    flags: SelectionFlags,
    make: Callable[[str, SelectionFlags], "Report"],
    alerts: _Alerts,
    as_json: bool,
) -> None:
    """Print a row for each model. One that can't be read doesn't keep the others from being judged."""
    from inferlog.pipeline.report import output
    from inferlog.pipeline.report.fleet import fleet_models
    from inferlog.pipeline.report.lost_calls import of_no_model
    from inferlog.pipeline.report.report import ONLY_POSITIVES, NoCalls

    times = time_range(flags.since, flags.until)
    if not (names := fleet_models(tables, times)):
        raise SetupError(f"{tables.store.url()} has no logs of any model")
    rows = []
    for name in names:
        try:
            made = make(name, replace(flags, missing_label=None))
            if made.unjudged == ONLY_POSITIVES and flags.missing_label is not None:
                made = make(name, flags)
            alerts.add(made, f"{printable(name)}, ")
            rows.append(output.fleet_row(made))
        except NoCalls as error:
            rows.append(output.row_without_report(name, "no calls", str(error)))
        except (SetupError, DataError, OSError) as error:
            rows.append(output.row_without_report(name, "unreadable", str(error)))
            alerts.failures.append(f"there is no report on {name!r}")
    rows.sort(key=lambda row: output.STATES.index(row.json["state"]))
    notes = of_no_model(tables, times)
    if as_json:
        print(msgspec.json.encode({"models": [row.json for row in rows], "notes": notes}).decode())
    else:
        print(output.fleet_text(rows), *notes, sep="\n")


def _training_data(
    text: str, tables: "Tables", model: str, settings: Settings, decimal: DecimalMark | None
) -> "TrainingData":
    from inferlog.pipeline.imports.table import TableOptions
    from inferlog.pipeline.report.training_data import TrainingData

    return TrainingData.find(text, tables.store, model, settings.storage, TableOptions(decimal=decimal))


def _kinds(text: str | None) -> set[str]:
    kinds = set(split_commas(text and text.lower()))
    if text is not None and not (kinds and kinds <= {*KINDS, "any", "all"}):
        raise typer.BadParameter(f"--fail-on takes any, or some of {', '.join(KINDS)}")
    return set(KINDS) if kinds & {"any", "all"} else kinds


def _baseline_times(text: str) -> range | None:
    """Return the range that --baseline gives, or None if it names no time, and so names training data."""
    start, dots, stop = text.replace("/", "..").partition("..")
    try:
        first = time_option(start) if start else 0
        times = range(first, time_option(stop) if dots else first + DAY_MS)
    except typer.BadParameter:
        return None
    if not times or not (dots or (first % DAY_MS == 0 and start)):
        raise typer.BadParameter(
            "--baseline takes a date, or FROM..UNTIL without the end, as in 2026-01-01..2026-01-15 or 30d..7d"
        )
    return times
