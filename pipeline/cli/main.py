"""The `inferlog` command."""

import atexit
import gc
import signal
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from inferlog.pipeline.cli import admin, compare, convert, erase, evaluate, report, run, tables, training, ui
from inferlog.pipeline.cli.failures import EXPECTED, exit_status, restored_interrupts
from inferlog.pipeline.observe.logs import quiet_libraries
from inferlog.pipeline.observe.progress import console

_METAVARS = {"<path>": "PATH", "<int>": "N", "<int range>": "N", "<float>": "N", "<float range>": "N"}


class Commands(TyperGroup):
    """Puts --help in the user's terms, and lets an interrupted query end like any interrupted command.

    Typer would show Python's types, such as <bool> by a flag.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        _name_values(self)

    def invoke(self, ctx: Any) -> Any:
        with restored_interrupts():
            return super().invoke(ctx)


def _name_values(command: Any) -> None:
    context = command.context_class(command)
    for parameter in command.get_params(context):
        if parameter.param_type_name == "argument":
            # Its metavar is its name. Typer has no setting for the type beside that.
            parameter.display_type = lambda *_, **__: ""
        elif parameter.is_flag:
            parameter.metavar = ""
        elif parameter.metavar is None:
            shown = parameter.display_type(context)
            choices = shown.strip("<>") if "|" in shown else None
            parameter.metavar = choices or _METAVARS.get(shown, parameter.name.rpartition("_")[2].upper())
    for below in getattr(command, "commands", {}).values():
        _name_values(below)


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
for command in (run.proxy, run.collect):
    app.command(rich_help_panel="Capture")(command)
for command in (convert.send, convert.shape, convert.encode, convert.cat, convert.journal):
    app.command(rich_help_panel="Files")(command)
for command in (admin.verify, admin.status, admin.expire, admin.replay, admin.mend):
    app.command(rich_help_panel="Store")(command)
app.add_typer(tables.table, name="table", rich_help_panel="Tables")
for command in (report.report, ui.ui, tables.query, tables.show, erase.erase):
    app.command(rich_help_panel="Tables")(command)
for command in (evaluate.evaluate, training.dataset, compare.compare, training.manifest):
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
    # Python's last searches for garbage would go through every module, which is slow for a short command.
    atexit.register(gc.freeze)
    try:
        app(prog_name="inferlog")
    except EXPECTED as error:
        console.print(f"inferlog: {error}")
        sys.exit(exit_status(error))
