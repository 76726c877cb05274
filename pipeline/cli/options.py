"""Options and arguments that several commands share."""

import re
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from inferlog.schemas.calls.times import MAX_TIME_MS
from inferlog.schemas.limits import MAX_NAME_BYTES

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_TIME_HELP = "ISO 8601 (UTC unless it says otherwise), or an age such as 30m, 12h or 7d."


def parse_time(text: str) -> int:
    """Epoch milliseconds."""
    if age := re.fullmatch(r"([0-9]+)([smhd])", text):
        return max(int((time.time() - int(age[1]) * _UNIT_SECONDS[age[2]]) * 1000), 0)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(f"expected {_TIME_HELP}") from None
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)


def check_name(text: str | None) -> str | None:
    if text is not None and not (text.isprintable() and 0 < len(text.encode()) <= MAX_NAME_BYTES):
        raise typer.BadParameter(f"expected 1 to {MAX_NAME_BYTES} bytes of printable text")
    return text


def time_range(since: int | None, until: int | None) -> range:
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
    int | None, typer.Option(parser=parse_time, metavar="TIME", help=f"From this time: {_TIME_HELP}")
]
Until = Annotated[int | None, typer.Option(parser=parse_time, metavar="TIME", help="Up to this time.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
