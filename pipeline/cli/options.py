"""Options and arguments that several commands share."""

import functools
import inspect
import time
from collections.abc import Callable
from dataclasses import is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from inferlog.schemas.calls.times import MAX_TIME_MS, parse_time
from inferlog.schemas.errors import DataError
from inferlog.schemas.limits import MAX_NAME_BYTES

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


def split_commas(text: str | None) -> list[str]:
    """Return the items of an option such as "a, b,c"."""
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def check_name(text: str | None) -> str | None:
    """Return the name of a model, dataset or snapshot, if a store can hold it."""
    if text is not None and not (text.isprintable() and 0 < len(text.encode()) <= MAX_NAME_BYTES):
        raise typer.BadParameter(f"expected 1 to {MAX_NAME_BYTES} bytes of printable text")
    return text


def time_range(since: int | None, until: int | None) -> range:
    """Return the milliseconds from --since up to --until."""
    if since is not None and until is not None and since >= until:
        raise typer.BadParameter("--since must be before --until")
    return range(since or 0, MAX_TIME_MS + 1 if until is None else until)


Config = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", envvar="INFERLOG_CONFIG", help="A TOML settings file."),
]
BrokerAddress = Annotated[
    str | None,
    typer.Option("--broker", metavar="HOST:PORT", help="Kafka's address; 127.0.0.1:9092 unless set."),
]
LagBroker = Annotated[
    str | None,
    typer.Option("--broker", metavar="HOST:PORT", help="Also show how far each partition is behind."),
]
StoreUrl = Annotated[str, typer.Argument(metavar="STORE", help="A folder or an fsspec URL.")]
InputFile = Annotated[
    str, typer.Argument(metavar="FILE", help="JSONL: a path, a URL, or - for standard input.")
]
Since = Annotated[
    int | None, typer.Option(parser=time_option, metavar="TIME", help=f"From this time: {_TIME_HELP}")
]
Until = Annotated[int | None, typer.Option(parser=time_option, metavar="TIME", help="Up to this time.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
