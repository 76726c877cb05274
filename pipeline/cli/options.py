"""Options and arguments that several commands share.

Each dataclass is a group for `with_flag_groups`. What needs `inferlog[tables]` is imported only when used.
"""

import functools
import inspect
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from inferlog.agents.labels.items import item_redactor
from inferlog.agents.logs.settings import settings_of
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.tables.extra import require_extra
from inferlog.schemas.calls.times import MAX_TIME_MS, parse_time
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.cells import is_missing
from inferlog.schemas.limits import MAX_NAME_BYTES

if TYPE_CHECKING:
    from inferlog.pipeline.evaluation.file import LabelFile
    from inferlog.pipeline.evaluation.rule import OutputHints
    from inferlog.pipeline.query.selection import Selection

_TIME_HELP = "ISO 8601 (UTC unless it says otherwise), or an age such as 30m, 12h or 7d."


def with_flag_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """Return the command with each parameter that is a dataclass replaced by that class's fields.

    Typer has no groups of options, so without this every command would list the flags that it shares.
    """
    parameters, groups = list[inspect.Parameter](), {}
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = with_flag_groups(parameter.annotation)  # type: ignore[arg-type]
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @functools.wraps(command, updated=())
    def run(**values: Any) -> Any:
        for name, group in groups.items():
            values[name] = group(**{flag: values.pop(flag) for flag in inspect.signature(group).parameters})
        return command(**values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def time_option(text: str) -> int:
    """Return the milliseconds since 1970 that an option's time or age stands for."""
    try:
        return parse_time(text, now_ms=round(time.time() * 1000))
    except DataError:
        raise typer.BadParameter(f"expected a time from 1970 on: {_TIME_HELP}") from None


def size_option(text: str | int, least: int = 1, expected: str = "a size such as 150MB or 128MiB") -> int:
    """Return the number of bytes that an option such as 150MB stands for."""
    with suppress(ValidationError):
        if (size := int(TypeAdapter(ByteSize).validate_python(text))) >= least:
            return size
    raise typer.BadParameter(f"expected {expected}")


def split_commas(text: str | None) -> list[str]:
    """Return the items of an option such as "a, b,c"."""
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def check_name(text: str | None) -> str | None:
    """Return the name of a model, dataset or snapshot, if a store can hold it."""
    if text is not None and not (text.isprintable() and 0 < len(text.encode()) <= MAX_NAME_BYTES):
        raise typer.BadParameter(f"expected 1 to {MAX_NAME_BYTES} bytes of printable text")
    return text


def read_token(path: Path) -> str:
    """Return the token in a --token-file."""
    if not (token := path.read_text("utf-8-sig", "replace").strip()):
        raise SetupError(f"{path} is empty; it must hold the token")
    return token


def time_range(since: int | None, until: int | None) -> range:
    """Return the milliseconds from --since up to --until."""
    if since is not None and until is not None and since >= until:
        raise typer.BadParameter("--since must be before --until")
    return range(since or 0, MAX_TIME_MS + 1 if until is None else until)


Config = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", envvar="INFERLOG_CONFIG", help="The settings file, in TOML."),
]
BrokerAddress = Annotated[
    str | None,
    typer.Option("--broker", metavar="HOST:PORT", help="Kafka's address.", show_default="127.0.0.1:9092"),
]
LagBroker = Annotated[
    str | None,
    typer.Option("--broker", metavar="HOST:PORT", help="Also ask Kafka how far each partition is behind."),
]
StoreUrl = Annotated[str, typer.Argument(metavar="STORE", help="A folder or an fsspec URL.")]
InputFile = Annotated[str, typer.Argument(metavar="FILE", help="A path, a URL, or - for standard input.")]
ShardOutput = Annotated[
    str, typer.Option("--output", "-o", metavar="SHARD", help="The shard to write, or - for standard output.")
]
Since = Annotated[
    int | None,
    typer.Option(
        parser=time_option, metavar="TIME", help="Start at this time, such as 2026-01-31T09:00 (UTC) or 7d."
    ),
]
Until = Annotated[int | None, typer.Option(parser=time_option, metavar="TIME", help="End before this time.")]
Where = Annotated[
    str | None,
    typer.Option(metavar="SQL", help="Use only rows that match FIELD=VALUE, or SQL such as label > 3."),
]
Again = Annotated[bool, typer.Option("--again", help="Store the records even if this file was sent before.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _of_file(metavar: str | None, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel="File columns", **more)


def _of_labels(metavar: str, text: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Labels", **more)


def _of_output(metavar: str | None, text: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Model output", **more)


@dataclass
class LabelFileFlags:
    """How a file of labels names its columns and writes its cells."""

    id_column: Annotated[str | None, _of_file("NAME", "The column of ids.", show_default="id")] = None
    row_column: Annotated[
        str | None, _of_file("NAME", "The column with a label's row in its batch.", show_default="row")
    ] = None
    label_column: Annotated[str | None, _of_file("NAME", "The column of labels.", show_default="label")] = (
        None
    )
    time_column: Annotated[str | None, _of_file("NAME", "The column of times.", show_default="time")] = None
    time_format: Annotated[
        str | None, _of_file("FORMAT", "How times are written, such as %d/%m/%Y.", show_default="ISO 8601")
    ] = None
    decimal: Annotated[
        Literal[".", ","] | None, _of_file("MARK", "The decimal mark, a point or a comma.")
    ] = None
    no_header: Annotated[
        bool,
        _of_file(
            None,
            "The CSV has no header, so its columns are named 1, 2, 3… "
            "A file of labels with two columns is read as id, label.",
            "--no-header",
        ),
    ] = False
    item_column: Annotated[
        str | None, _of_file("NAME", "The column of ranked items.", show_default="item or item_id")
    ] = None

    def open(
        self, url: str | None, settings: Settings, model: str | None, item_field: str | None = None
    ) -> "LabelFile | None":
        """Return a reader for the file at `url`, or None if there is no URL."""
        from inferlog.pipeline.evaluation.file import FileOptions, LabelFile

        if url is None and any(astuple(self)):
            raise typer.BadParameter("the options for columns, times and numbers need a file of labels")
        options = replace(FileOptions(*astuple(self)), item_field=item_field)
        return None if url is None else LabelFile(url, settings.storage, model, options)


@dataclass
class SelectionFlags:
    """Which calls are read, and where their labels come from."""

    file_flags: LabelFileFlags
    since: Since = None
    until: Until = None
    labels: Annotated[
        str | None,
        _of_labels("FILE", "Read labels from this CSV, JSONL or Parquet file instead of the store."),
    ] = None
    join_on: Annotated[
        str | None, _of_labels("FIELD", "Match the labels' ids to this field, such as request.order_id.")
    ] = None
    label_field: Annotated[
        str | None, _of_labels("NAME", "Use this member of labels that are JSON objects.")
    ] = None
    item: Annotated[
        str | None,
        _of_labels("FIELD", "The field that holds the ranked items' ids.", show_default="detected"),
    ] = None
    missing_label: Annotated[
        str | None, _of_labels("VALUE", "Give unlabelled rows this label, such as 0 if only clicks are sent.")
    ] = None

    def selection(self, model: str, settings: Settings) -> "Selection":
        """Return the model's calls and labels that these flags select."""
        require_extra()
        from inferlog.pipeline.evaluation.file import label_of
        from inferlog.pipeline.query.labels import LabelSource
        from inferlog.pipeline.query.selection import Selection

        if (missing := self.missing_label) is not None and is_missing(missing := missing.strip()):
            raise typer.BadParameter("expected a label, such as 0", param_hint="--missing-label")
        labels = LabelSource(
            file=self.file_flags.open(self.labels, settings, model, self.item),
            join_on=self.join_on,
            member=self.label_field,
            sample_salt=settings_of(settings.models, model).sample_salt,
            item=self.item,
            missing=None if missing is None else label_of(missing, self.file_flags.decimal, ","),
            stored_item=item_redactor(settings.models, model, settings.read_hmac_key),
        )
        return Selection(model, time_range(self.since, self.until), labels=labels)


@dataclass
class OutputFlags:
    """Which output is judged, and what its values mean."""

    output: Annotated[str | None, _of_output("NAME", "The output to evaluate, if the model has several.")] = (
        None
    )
    task: Annotated[
        Literal["classes", "scores", "numbers", "ranking"] | None,
        _of_output(None, "What the output holds.", show_default="detected"),
    ] = None
    positive: Annotated[
        str | None, _of_output("CLASS", "The class that scores, precision and recall refer to.")
    ] = None
    threshold: Annotated[
        float | None, _of_output(None, "The lowest score that means the positive class.", show_default="0.5")
    ] = None
    classes: Annotated[
        str | None,
        _of_output("A,B,C", "The classes that a list of scores refers to, in order.", show_default="0,1,2…"),
    ] = None

    def check_ranking(self, k: int | None) -> None:
        if k and self.task != "ranking":
            raise typer.BadParameter("--k does nothing without --task ranking")

    def check_is_no_page(self) -> None:
        if (self.output or "").lower().endswith(".html"):
            raise typer.BadParameter("--output names one of the model's outputs; the page's file follows -o")

    def hints(self) -> "OutputHints":
        from inferlog.pipeline.evaluation.rule import OutputHints

        classes = tuple(split_commas(self.classes))
        return OutputHints(self.output, self.task, self.positive, self.threshold, classes)
