"""The `inferlog` command."""

import signal
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from inferlog.pipeline.cli import (
    admin,
    capture,
    convert,
    dataset,
    erase,
    evaluate,
    report,
    run,
    status,
    tables,
    training,
)
from inferlog.pipeline.cli.failures import EXPECTED, exit_status
from inferlog.pipeline.cli.help import Commands
from inferlog.pipeline.observe.logs import quiet_libraries
from inferlog.pipeline.observe.progress import console

app = typer.Typer(
    cls=Commands,
    help="Inference events and training examples from Kafka to object storage, exactly once.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, and so payloads
)
command: Callable[..., None]
for command in (run.demo, run.broker, run.worker):
    app.command(rich_help_panel="Run")(command)
for command in (capture.proxy, capture.collect):
    app.command(rich_help_panel="Capture")(command)
for command in (convert.send, convert.shape, convert.encode, convert.cat, convert.journal):
    app.command(rich_help_panel="Files")(command)
for command in (admin.verify, status.status, admin.replay, admin.mend):
    app.command(rich_help_panel="Store")(command)
app.add_typer(tables.table, name="table", rich_help_panel="Tables")
for command in (report.report, tables.query, tables.show, erase.erase):
    app.command(rich_help_panel="Tables")(command)
for command in (evaluate.evaluate, dataset.dataset, training.manifest):
    app.command(rich_help_panel="Training")(command)
app.add_typer(training.idx, name="idx", rich_help_panel="Training")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"inferlog {version('inferlog')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    quiet_libraries()
    # So that a terminated command, like an interrupted one, stops what it started and leaves no partial file.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


def main() -> None:
    try:
        app(prog_name="inferlog")
    except EXPECTED as error:
        console.print(f"inferlog: {error}")
        sys.exit(exit_status(error))
