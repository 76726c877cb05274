"""The command compare, which tries a candidate model on logged calls."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from inferlog.agents.logs.settings import settings_of
from inferlog.pipeline.cli.evaluate import Places
from inferlog.pipeline.cli.options import (
    AsJson,
    Config,
    OutputFlags,
    SelectionFlags,
    StoreUrl,
    Where,
    split_commas,
    with_flag_groups,
)
from inferlog.pipeline.cli.tables import NoSync, check_result_file, opened_tables
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.settings import load_settings
from inferlog.pipeline.store.user_files import check_apart, open_output
from inferlog.schemas.errors import DataError

if TYPE_CHECKING:
    from inferlog.pipeline.compare.sources import Servers


def _of_servers(metavar: str, text: str, **limits: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Servers", **limits)


@dataclass
class ServerFlags:
    """Where the logged requests are sent, and how fast."""

    candidate: Annotated[
        str | None, _of_servers("URL", "The new model's server (http, https, grpc or grpcs).")
    ] = None
    against: Annotated[
        str | None, _of_servers("URL", "Ask the current model's server instead of using its logged answers.")
    ] = None
    candidate_model: Annotated[
        str | None, _of_servers("NAME", "Put this model name in the new model's requests and routes.")
    ] = None
    header: Annotated[
        list[str] | None,
        _of_servers("'NAME: VALUE'", "Send this header. $NAME is read from the environment. Repeatable."),
    ] = None
    against_header: Annotated[
        list[str] | None, _of_servers("'NAME: VALUE'", "Send this header to --against instead of --header.")
    ] = None
    concurrency: Annotated[
        int | None, _of_servers("N", "The number of simultaneous calls.", show_default="4", min=1, max=1000)
    ] = None
    rate: Annotated[float | None, _of_servers("N", "Limit the calls per second to each server.")] = None
    timeout: Annotated[
        float | None, _of_servers("SECONDS", "How long to wait for an answer.", show_default="60")
    ] = None

    def servers(self, rows_from: str | None) -> "Servers":
        from inferlog.pipeline.compare.replay import Pace
        from inferlog.pipeline.compare.servers import Address
        from inferlog.pipeline.compare.sources import Servers

        for flag, value in (("--rate", self.rate), ("--timeout", self.timeout)):
            if value is not None and not 0 < value < math.inf:
                raise typer.BadParameter("expected a number above 0", param_hint=flag)
        if self.against_header and self.against is None:
            raise typer.BadParameter("--against-header does nothing without --against")
        headers, against = self.header or [], None
        candidate = Address.parse("--candidate", self.candidate or "", headers, self.candidate_model)
        if self.against is not None:
            against = Address.parse("--against", self.against, self.against_header or headers)
        return Servers(
            candidate, against, Pace(self.concurrency or 4, self.rate, self.timeout or 60), rows_from
        )


@contextmanager
def _keeping_status_1() -> Iterator[None]:
    """Give bad data the status 2, so that a CI job can tell it from a candidate that is worse."""
    try:
        yield
    except DataError as error:
        raise SetupError(str(error)) from None


@with_flag_groups
def compare(
    store: StoreUrl,
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    *,
    server_flags: ServerFlags,
    predictions: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Read the new model's outputs, by id and row, from CSV, Parquet or JSONL.",
        ),
    ] = None,
    where: Where = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=0, help="How many calls to compare; 0 means all.", show_default="1,000 with a server"
        ),
    ] = None,
    trained_on: Annotated[
        list[str] | None,
        typer.Option(metavar="SET", help="Skip the calls in this set's train split. Repeatable."),
    ] = None,
    tolerance: Annotated[
        float,
        typer.Option(help="Smaller differences count as none. For MAE, RMSE and log loss it is relative."),
    ] = 0.01,
    metric: Annotated[
        str | None, typer.Option(metavar="NAMES", help="The metrics that decide, such as roc_auc,recall.")
    ] = None,
    selection_flags: SelectionFlags,
    output_flags: OutputFlags,
    candidate_output: Annotated[
        str | None, typer.Option(metavar="NAME", help="The new model's output, if its name differs.")
    ] = None,
    candidate_threshold: Annotated[
        float | None, typer.Option(help="The new model's threshold, if it differs.")
    ] = None,
    k: Places = None,
    ignore_outputs: Annotated[
        str | None, typer.Option(metavar="NAMES", help="Outputs that are allowed to differ.")
    ] = None,
    no_labels: Annotated[
        bool, typer.Option("--no-labels", help="Compare without the store's labels.")
    ] = False,
    as_json: AsJson = False,
    page: Annotated[str | None, typer.Option("-o", metavar="FILE", help="Write an HTML page.")] = None,
    differences: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write the rows where the models disagree, as .csv, .jsonl or .parquet."
        ),
    ] = None,
    no_sync: NoSync = False,
    config: Config = None,
) -> None:
    """Try a new model on logged calls, and say whether it is better. Exits with 1 if it is worse."""
    if (server_flags.candidate is None) == (predictions is None):
        raise typer.BadParameter("give either --candidate URL or --predictions FILE")
    if predictions is not None and server_flags != ServerFlags():
        raise typer.BadParameter("the options for servers do nothing with --predictions")
    if not 0 <= tolerance < 1:
        raise typer.BadParameter(
            "expected a number from 0 to below 1, such as 0.01", param_hint="--tolerance"
        )
    output_flags.check_ranking(k)
    output_flags.check_is_no_page()
    if differences:
        check_result_file(differences, differences.suffix.lower().lstrip("."), "--differences")
    if page and "://" not in page and not Path(page).parent.is_dir():  # now, and not after a long replay
        raise typer.BadParameter("expected a file in a folder that exists", param_hint="-o")
    settings, columns = load_settings(config), replace(selection_flags.file_flags)
    check_apart([page, str(differences or "")], [selection_flags.labels, predictions], settings.storage)
    if predictions and not selection_flags.labels:  # these are then for the predictions alone
        selection_flags.file_flags = replace(
            columns, id_column=None, time_column=None, time_format=None, decimal=None
        )
    selection = replace(selection_flags.selection(model, settings), where=where)
    if no_labels:
        if selection.labels and selection.labels.is_explicit:
            raise typer.BadParameter("the options for labels do nothing with --no-labels")
        selection = replace(selection, labels=None)
    from inferlog.pipeline.compare import comparison, presentation
    from inferlog.pipeline.compare.options import Options
    from inferlog.pipeline.compare.page import render
    from inferlog.pipeline.compare.predictions import PredictionsFile
    from inferlog.pipeline.compare.sources import BatchJob
    from inferlog.pipeline.imports.table import TableOptions
    from inferlog.pipeline.query.workspace import Workspace

    of_file = TableOptions(columns.id_column, None, columns.time_column, columns.time_format, columns.decimal)
    source = (
        server_flags.servers(settings_of(settings.models, model).rows_from)
        if predictions is None
        else BatchJob(PredictionsFile(predictions, settings.storage, of_file, candidate_output))
    )
    metrics = tuple(dict.fromkeys(split_commas((metric or "").lower())))
    options = Options(
        output_flags.hints(),
        candidate_output,
        candidate_threshold,
        k,
        metrics,
        tolerance,
        limit,
        tuple(trained_on or ()),
        ignored=tuple(split_commas(ignore_outputs)),
        keeps_versions="model_version" in (where or "").lower(),
    )
    with _keeping_status_1(), opened_tables(store, config) as tables:
        workspace = Workspace(tables, sync=not no_sync, read_only=True)
        workspace.table_of(model)
    with _keeping_status_1(), workspace:  # after the progress bar of the sync
        made = comparison.compare(workspace, selection, source, options, settings.storage)
        if as_json:
            print(msgspec.json.encode(presentation.as_json(made)).decode())
        else:
            presentation.print_text(made)
        if differences:
            presentation.write_differences(workspace, made, differences)
    if page:
        with open_output(page, settings.storage) as file:
            file.write(render(made))
    raise typer.Exit(1 if made.verdict == "worse" else 0)
