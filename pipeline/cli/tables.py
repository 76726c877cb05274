"""Commands on tables: table sync, query and show."""

import functools
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from inferlog.pipeline.cli.failures import EXPECTED, exit_status, restored_interrupts
from inferlog.pipeline.cli.options import AsJson, Config, Since, StoreUrl, Until, time_range
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.observe.progress import console, progress
from inferlog.pipeline.settings import load_settings
from inferlog.pipeline.store.store import open_store
from inferlog.pipeline.streams import LABELS, LOGS, Stream
from inferlog.pipeline.tables.extra import require_extra
from inferlog.pipeline.tasks import Executor

if TYPE_CHECKING:
    from inferlog.pipeline.query.tables import Tables
    from inferlog.pipeline.query.workspace import Workspace
    from inferlog.pipeline.tables.sync import Synced

table = typer.Typer(help="Typed Delta tables, made from the logs.", no_args_is_help=True)
Models = Annotated[
    list[str] | None, typer.Option("--model", metavar="NAME", help="Use only this model. Repeatable.")
]
NoSync = Annotated[bool, typer.Option("--no-sync", help="Read the tables without updating them first.")]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Run on this Dask cluster, such as tcp://dask:8786."),
]


def opened_executor(scheduler: str | None) -> AbstractContextManager[Executor]:
    """Return what runs a command's tasks: the cluster of --scheduler, or else this process."""
    if scheduler is None:
        return nullcontext(Executor())
    if not find_spec("distributed"):
        raise SetupError("--scheduler needs more libraries: pip install 'inferlog[dask]'")
    from inferlog.pipeline.cluster import connected

    return connected(scheduler, console.print)


@contextmanager
def opened_tables(store: str, config: Path | None, scheduler: str | None = None) -> Iterator["Tables"]:
    """Yield a store's tables, with a progress bar for their syncs until the block ends."""
    require_extra()
    from inferlog.pipeline.query.tables import Tables

    storage = (settings := load_settings(config)).storage
    with opened_executor(scheduler) as executor, progress("rows") as bar:
        advance = functools.partial(bar.advance, bar.add_task("syncing", total=None))
        yield Tables(open_store(store, storage), storage, console.print, advance, settings.prices, executor)


@contextmanager
def opened_workspace(
    store: str, config: Path | None, no_sync: bool, scheduler: str | None = None
) -> Iterator["Workspace"]:
    with opened_tables(store, config, scheduler) as tables:
        from inferlog.pipeline.query.workspace import Workspace

        with Workspace(tables, sync=not no_sync) as workspace:
            yield workspace


@table.command()
def sync(
    store: StoreUrl,
    model: Models = None,
    follow: Annotated[bool, typer.Option("--follow", help="Keep syncing until stopped.")] = False,
    interval: Annotated[
        float, typer.Option(min=0.1, metavar="SECONDS", help="The pause between syncs with --follow.")
    ] = 60,
    keep_days: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="From now on keep only the last N days in the tables; 0 keeps all."
        ),
    ] = None,
    scheduler: Scheduler = None,
    config: Config = None,
) -> None:
    """Add new calls and labels to each model's tables, and compact the tables."""
    if not follow:
        raise typer.Exit(_sync_once(store, config, model or [], keep_days, follow, scheduler))
    require_extra()
    load_settings(config)
    opened_executor(scheduler)  # so that a missing extra is an error, and not a line for each round
    # As a container's first process, it would ignore the signal without a handler.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), restored_interrupts():
        while True:
            try:
                _sync_once(store, config, model or [], keep_days, follow, scheduler)
            except EXPECTED as error:  # the store may be down, or have no journal yet
                console.print(f"inferlog: {error}")
            time.sleep(interval)


def _sync_once(
    store: str,
    config: Path | None,
    wanted: list[str],
    keep_days: int | None,
    follow: bool,
    scheduler: str | None,
) -> int:
    """Sync each model's table and return the exit status. An error in one doesn't hold up the others."""
    status, lines = 0, []
    with opened_tables(store, config, scheduler) as tables:
        tables.sync.keep_days = keep_days
        known = {LOGS: tables.models(), LABELS: tables.index.labelled_models}
        if not follow:
            tables.models(one for one in wanted if one not in known[LABELS])  # to refuse a misspelt name
        models = dict.fromkeys(wanted or sorted({*known[LOGS], *known[LABELS]}))

        def run(job: tuple[str, Stream]) -> "Synced | Exception":
            try:
                synced = tables.sync.run(job[0], stream=job[1])
                if job[0] in known[LABELS]:  # only a join of labels looks ids up
                    tables.id_index(synced.table)
            except EXPECTED as error:
                return error
            return synced

        jobs = [(model, stream) for model in models for stream in known if model in known[stream]]
        for synced in tables.executor.map_jobs(run, jobs):
            if isinstance(synced, Exception):
                console.print(f"inferlog: {synced}")
                status = exit_status(synced)
            elif synced.added or synced.repeats or not follow:
                lines.append(_outcome(synced))
        if tables.index.changed and not status:
            tables.index.save()
    for line in lines if any(known.values()) or follow else ["No logs have been committed yet."]:
        print(line, flush=True)
    return status


def _outcome(synced: "Synced") -> str:
    table = synced.table
    name = table.model if table.model.isprintable() else ascii(table.model)
    added = counted(synced.added, "row" if table.stream == LOGS else "label")
    repeats = f", {synced.repeats:,} left out as repeats" if synced.repeats else ""
    rows = sum(part.rows for part in table.parts)
    return f"{name}: {added} added{repeats}, {rows:,} in version {table.version}"


def check_result_file(
    path: Path, form: str, flag: str, advice: str = "expected the suffix .csv, .jsonl or .parquet"
) -> None:
    """Refuse a file that the result of a query can't be written to."""
    if form not in ("jsonl", "csv", "parquet"):
        raise typer.BadParameter(advice, param_hint=flag)
    if path.is_dir() or not path.parent.is_dir():
        raise typer.BadParameter("expected a file in a local folder that exists", param_hint=flag)


def query(
    store: StoreUrl,
    sql: Annotated[
        str,
        typer.Argument(
            metavar="SQL", help="A DuckDB query. Each model has the views MODEL and MODEL_labels."
        ),
    ],
    form: Annotated[
        Literal["table", "jsonl", "csv", "parquet"] | None,
        typer.Option(
            "--format",
            metavar="FORMAT",
            help="Write table, jsonl, csv or parquet.",
            show_default="-o's suffix, or table",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="Write to a file.")
    ] = None,
    model: Models = None,
    since: Since = None,
    until: Until = None,
    no_sync: NoSync = False,
    config: Config = None,
) -> None:
    """Run SQL on the tables."""
    chosen = form or (output.suffix.lower().lstrip(".") if output else "table")
    if output:
        check_result_file(
            output, chosen, "-o", "a file needs --format jsonl, csv or parquet, or such a suffix"
        )
    if chosen == "parquet" and not output and sys.stdout.isatty():
        raise typer.BadParameter("Parquet is not for a terminal; give -o FILE")
    times = time_range(since, until)
    with opened_tables(store, config) as tables:
        from inferlog.pipeline.query.selection import create_model_views
        from inferlog.pipeline.query.statement import models_in, run_query
        from inferlog.pipeline.query.workspace import Workspace

        workspace = Workspace(tables, sync=not no_sync, limit_memory=False)
        create_model_views(
            workspace, tables.models(model) if model else models_in(sql, tables.models()), times
        )
    with workspace:  # after the progress bar, which would run into the result
        run_query(workspace, sql, chosen, output)


def show(
    store: StoreUrl,
    call_id: Annotated[str, typer.Argument(metavar="ID", help="The call's id.")],
    model: Models = None,
    since: Since = None,
    until: Until = None,
    no_sync: NoSync = False,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Print one call: its rows, its labels, and the log file that holds them."""
    times = time_range(since, until)
    with opened_workspace(store, config, no_sync) as workspace:
        from inferlog.pipeline.query.show import as_lines, find_call, to_json

        found = find_call(workspace, call_id, workspace.tables.models(model or ()), times)
    print(to_json(found) if as_json else "\n".join(as_lines(found)))
