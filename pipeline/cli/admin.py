"""Commands on a whole store: verify, expire, replay, mend and status."""

import functools
import re
import time
from typing import TYPE_CHECKING, Annotated, get_args

import msgspec
import typer
from rich.console import Console
from rich.live import Live

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.catalog.expiry import first_kept_day
from inferlog.pipeline.cli.options import (
    AsJson,
    BrokerAddress,
    Config,
    LagBroker,
    Since,
    StoreUrl,
    Until,
    time_range,
)
from inferlog.pipeline.kafka.connection import run_loop
from inferlog.pipeline.kafka.offsets import partition_lags, read_group_offset, read_log_end
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.observe.progress import progress
from inferlog.pipeline.settings import load_settings
from inferlog.pipeline.store.layout import Source
from inferlog.pipeline.store.store import StorageSettings, Store, open_store
from inferlog.pipeline.tables.extra import TABLES, has_extra
from inferlog.schemas.calls.times import DAY_MS
from inferlog.schemas.errors import Reason

if TYPE_CHECKING:
    from inferlog.pipeline.admin.verify import Report

_REASONS = ", ".join(get_args(Reason))
_WATCH_SECONDS = 5
_PIPE_COLUMNS = 1000  # a row that is folded can't be found by grep


def verify(
    store: StoreUrl,
    deep: Annotated[
        bool, typer.Option("--deep", help="Also read every file, and check its SHA-256 and rows.")
    ] = False,
    since: Since = None,
    until: Until = None,
    broker: LagBroker = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Check that nothing in the store is lost, duplicated, changed or stray. Times refer to commits."""
    from inferlog.pipeline.admin.verify import Audit

    settings, times = load_settings(config, broker=broker), time_range(since, until)
    with progress("files") as bar:
        task = bar.add_task("verifying", total=None)
        opened = open_store(store, settings.storage)
        audit = Audit(opened, times, deep, lambda n: bar.advance(task, n))
        report = audit.run()
        _check_tables(opened, settings.storage, times, deep, report)
    if broker:
        report.lag = partition_lags(settings, audit.last_commits)
    if as_json:
        print(msgspec.json.encode(report).decode())
    else:
        for problem in report.events + report.problems:
            path = problem.path if problem.path.isprintable() else ascii(problem.path)
            print(f"{problem.kind}: {path}: {problem.detail}")
        for url in report.unpublished:
            print(f"committed, and published as soon as a worker runs: {url}")
        for note in report.notes:
            print(note)
        for lag in report.lag or ():
            print(f"{lag.topic}/{lag.partition} is {counted(lag.behind, 'offset')} behind")
        if report.paired or report.unpaired or report.waiting:
            print(
                f"Halves of calls: {report.paired:,} paired, {report.unpaired:,} unpaired, "
                f"{report.waiting:,} waiting"
            )
        if report.repeated or report.erased:
            print(f"Left out: {report.repeated:,} repeated, {report.erased:,} covered by an erasure")
        print(
            f"{'OK' if report.ok else f'FAILED, {len(report.problems):,} found'}: "
            f"{counted(report.commits, 'commit')} in {counted(report.journals, 'journal')}, "
            f"{counted(report.files, 'file')}; {counted(report.records_read, 'record')} read, "
            f"{report.written:,} written, "
            f"{report.sampled_out:,} sampled out, {report.rejected:,} rejected"
        )
    if not report.ok:
        raise typer.Exit(1)


def _check_tables(store: Store, storage: StorageSettings, times: range, deep: bool, report: "Report") -> None:
    from inferlog.pipeline.admin.verify import Finding

    if not store.folders(TABLES):
        return
    if not has_extra() or any(problem.kind.endswith("_segment") for problem in report.problems):
        report.notes.append("The tables were not checked, which needs inferlog[tables] and whole journals.")
        return
    from inferlog.pipeline.admin.verify_tables import table_problems
    from inferlog.pipeline.query.tables import Tables

    tables = Tables(store, storage)
    for table in tables.all_stored():
        report.tables += 1
        report.problems += [Finding(*problem) for problem in table_problems(tables, table, times, deep)]
        if not tables.sync.unapplied(table) and (lag := tables.lag(table)):
            report.notes.append(f"The {table.title} {lag}.")
    report.ok = not report.problems


def expire(
    store: StoreUrl,
    keep_days: Annotated[
        int, typer.Option(metavar="N", help="Keep today and the N - 1 days before it, in UTC.")
    ],
    model: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Delete only this model's data.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and delete nothing.")] = False,
    config: Config = None,
) -> None:
    """Delete old logs, files, labels, dead letters and table rows."""
    from inferlog.pipeline.admin.expire import Expirer

    if keep_days < 1:
        raise typer.BadParameter("expected 1 or more; 1 keeps only today", param_hint="--keep-days")
    if model and len(model) > 1:
        raise typer.BadParameter("give one model, or none for all", param_hint="--model")
    storage = load_settings(config).storage
    opened = open_store(store, storage)
    with progress("files") as bar:
        task = bar.add_task("expiring", total=None)
        expirer = Expirer(opened, storage, lambda n: bar.advance(task, n))
        plan = expirer.plan(first_kept_day(keep_days, time.time()), model[0] if model else None)
        if not dry_run:
            bar.update(task, total=len(plan.files) + len(plan.members))
            expirer.run(plan)
    if plan.files or plan.members or any(plan.table_rows.values()):
        print(f"{'Would delete' if dry_run else 'Deleted'}, from before {plan.first_date}:")
    else:
        print(f"Nothing to delete from before {plan.first_date}.")
    for line in plan.summary():
        print(line)
    if model:
        print("Dead letters belong to no model, and expire only without --model.")
    if any(map(opened.folders, ("training", "manifests"))):
        print("Training shards, snapshots and sets stay.")


def replay(
    store: StoreUrl,
    reason: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help=f"Send only records rejected for this reason: {_REASONS}. Repeatable."
        ),
    ] = None,
    since: Since = None,
    until: Until = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and send nothing.")] = False,
    again: Annotated[
        bool,
        typer.Option("--again", help="Include records whose earlier replay was rejected or interrupted."),
    ] = False,
    broker: BrokerAddress = None,
    config: Config = None,
) -> None:
    """Send dead letters (rejected records) back to their topic, once. Times refer to the Kafka records."""
    from inferlog.pipeline.admin.replay import LetterFilter, Replay

    if set(reason or ()) - set(get_args(Reason)):
        raise typer.BadParameter(f"expected one of {_REASONS}", param_hint="--reason")
    settings = load_settings(config, broker=broker)
    selection = LetterFilter(reason or (), time_range(since, until), again)
    run = Replay(settings, open_store(store, settings.storage), selection)
    try:
        run_loop(run.run(dry_run))
    finally:
        for (topic, cause, outcome), count in sorted(run.outcomes.items()):
            print(f"{topic}, {cause}: {count:,} {outcome}")
    if not run.outcomes:
        print("No dead letters match.")
    if any(outcome.failed for _, _, outcome in run.outcomes):
        raise typer.Exit(1)


def mend(
    store: StoreUrl,
    offset: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TOPIC/PARTITION=N",
            help="Resume at this offset instead of the consumer group's. Repeatable.",
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Accept an --offset that the files or the group contradict.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, and change nothing.")] = False,
    broker: BrokerAddress = None,
    config: Config = None,
) -> None:
    """Let workers resume after journal files were deleted.

    Stop the workers first, and use their settings.
    """
    from inferlog.pipeline.admin.mend import Mender

    settings, offsets = load_settings(config, broker=broker), {}
    for text in offset or ():
        if not (found := re.fullmatch(r"([^~]+)(?:~([0-9]{1,9}))?/([0-9]{1,9})=([0-9]{1,18})", text)):
            raise typer.BadParameter("expected TOPIC/PARTITION=N", param_hint="--offset")
        topic, generation, partition = found[1], found[2], int(found[3])
        source = (
            Source(topic, partition, int(generation)) if generation else settings.source(topic, partition)
        )
        offsets[source] = int(found[4])
    catalog = Catalog(open_store(store, settings.storage))
    kafka = functools.partial(read_group_offset, settings), functools.partial(read_log_end, settings)
    with progress("gaps") as bar:
        reading = bar.add_task("reading", total=None)
        mender = Mender(catalog, settings, *kafka)
        fillings = mender.plan(offsets, force)
        bar.remove_task(reading)
        for filling in bar.track(fillings, description="mending"):
            if not dry_run:
                mender.fill(filling)
            print(filling)
    if not fillings:
        catalog.required_journals()
    print("No segment is missing." if not fillings else "Nothing was changed." if dry_run else "Mended.")


def status(
    store: StoreUrl,
    since: Since = None,
    until: Until = None,
    broker: LagBroker = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every 5 seconds until Ctrl-C.")] = False,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Show what was stored for each model and dataset, by default in the last 24 hours."""
    from inferlog.pipeline.admin.status import Status, as_tables, json_text

    settings, now_ms = load_settings(config, broker=broker), int(time.time() * 1000)
    if since is None:
        since = max((now_ms if until is None else min(until, now_ms)) - DAY_MS, 0)
    elif since > now_ms:
        raise typer.BadParameter("--since lies in the future")
    found = Status(open_store(store, settings.storage), time_range(since, until))
    with progress("commits") as bar:
        task = bar.add_task("Reading the journals", total=None)
        found.refresh(lambda: bar.advance(task))
    output = Console()
    if not output.is_terminal:
        output.width = _PIPE_COLUMNS
    live = Live(console=output, auto_refresh=False)
    try:
        while True:
            lags = partition_lags(settings, found.last_commits.values()) if broker else None
            if as_json:
                print(json_text(found, lags), flush=True)
            elif watch and output.is_terminal:
                live.start()
                live.update(as_tables(found, lags, output.width), refresh=True)
            else:
                output.print(as_tables(found, lags, output.width))
            if not watch:
                return
            time.sleep(_WATCH_SECONDS)
            found.refresh()
    except KeyboardInterrupt:
        if not watch:
            raise
    finally:
        live.stop()
