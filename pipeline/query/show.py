"""One call, found by its id."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from inferlog.pipeline.query.labels import labels_of
from inferlog.pipeline.query.selection import select_each
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.tables.delta import FIRST_DAY
from inferlog.pipeline.tables.draft import day_of
from inferlog.pipeline.tables.rows import as_logged
from inferlog.schemas.calls.times import DAY_MS, iso_time, moment_of
from inferlog.schemas.errors import DataError
from inferlog.schemas.messages.label import StoredLabel

_OF_A_ROW = ("row", "request", "outputs", "line")


class FoundCall(msgspec.Struct):
    """What `show` prints. Callers can reuse an id, so the rows may be those of several calls."""

    id: str
    rows: list[dict[str, Any]]  # as they were logged, each with its file and line
    files: list[str]  # URLs
    labels: list[StoredLabel]  # oldest first


def find_call(workspace: Workspace, call_id: str, models: list[str], times: range) -> FoundCall:
    """Return the rows and labels that have this id in any of the models, or raise DataError."""
    rows = [
        as_logged(row, selected.schema) | {"time": iso_time(row["time"]), "date": str(row["date"])}
        for selected in select_each(workspace, models, times)
        for row in workspace.records(
            f"FROM {selected.view} WHERE id = ? ORDER BY time, file, line, row", call_id
        )
    ]
    if not rows:
        raise DataError(f"no call has this id; {_why_absent(workspace, models, times)}")
    catalog = workspace.tables.catalog
    files = [catalog.store.url(path) for path in dict.fromkeys(row["file"] for row in rows)]
    return FoundCall(call_id, rows, files, labels_of(catalog, {row["model"] for row in rows}, call_id))


def _why_absent(workspace: Workspace, models: list[str], times: range) -> str:
    tables = workspace.tables
    days = [tables.catalog.expiry.first_day(model) for model in models]
    days += [table.mark(FIRST_DAY) for table in map(tables.stored, models) if table]
    if (first_ms := max(days, default=0) * DAY_MS) > max(times.start, 0):
        return f"it may have expired, as calls from before {day_of(first_ms)} have, or not be stored yet"
    return "it may have been sampled out, or not be committed yet"


def as_lines(found: FoundCall) -> Iterator[str]:
    """Yield the call as lines for people. Values are JSON, to keep control characters off the terminal."""
    last = None
    for row in found.rows:
        call = {key: value for key, value in row.items() if key not in (*_OF_A_ROW, "date")}
        if call != last or not row["row"]:
            yield from [""] if last else []
            yield from (f"{key:<17}{to_json(value)}" for key, value in call.items())
        last = call
        yield f"row {row['row']}, in line {row['line'] + 1} of the file"
        yield from (f"  {key:<15}{to_json(row.get(key, {}))}" for key in ("request", "outputs"))
    yield from [""] if found.labels else []
    for label in found.labels:
        whose = "label" if label.row is None else f"label of row {label.row}"
        whose = whose if label.item is None else f"label of item {to_json(label.item)}"
        time = iso_time(moment_of(label.time_ms or 0))
        yield f"{whose:<16} {to_json(label.label)} at {time}"


def to_json(value: Any) -> str:
    """Return the value as JSON in which every control character is escaped."""
    text = msgspec.json.encode(value).decode()
    return re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", text)
