"""One call, found by its id."""

import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import msgspec

from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.tables.rows import as_logged
from inferlog.schemas.calls.times import EPOCH, iso_time
from inferlog.schemas.messages.label import StoredLabel

_OF_A_ROW = ("row", "request", "outputs", "line")


class Shown(msgspec.Struct):
    id: str
    rows: list[dict[str, Any]]  # as they were logged, each with its file and line
    files: list[str]  # URLs
    labels: list[StoredLabel] = []  # oldest first


def find_call(tables: Tables, call_id: str, models: list[str], times: range, sync: bool) -> Shown:
    """Callers can reuse an id, so the rows may be those of several calls."""
    rows = []
    for table in tables.each_table(models, sync):
        calls = tables.view(table, times, "calls")
        for row in tables.fetch(f"FROM {calls.view} WHERE id = ? ORDER BY time, file, line, row", [call_id]):
            rows.append(
                as_logged(row, calls.schema) | {"time": iso_time(row["time"]), "date": str(row["date"])}
            )
    return Shown(
        call_id, rows, [tables.store.url(path) for path in dict.fromkeys(row["file"] for row in rows)]
    )


def described(shown: Shown) -> Iterator[str]:
    """For people. Values are JSON, which also keeps a caller's control characters off the terminal."""
    last = None
    for row in shown.rows:
        call = {key: value for key, value in row.items() if key not in (*_OF_A_ROW, "date")}
        if call != last or not row["row"]:
            yield from [""] if last else []
            yield from (f"{key:<17}{as_json(value)}" for key, value in call.items())
        last = call
        yield f"row {row['row']}, in line {row['line'] + 1} of the file"
        yield from (f"  {key:<15}{as_json(row.get(key, {}))}" for key in ("request", "outputs"))
    yield from [""] if shown.labels else []
    for label in shown.labels:
        whose = "label" if label.row is None else f"label of row {label.row}"
        time = iso_time(EPOCH + timedelta(milliseconds=label.time_ms or 0))
        yield f"{whose:<16} {as_json(label.label)} at {time}"


def as_json(value: Any) -> str:
    text = msgspec.json.encode(value).decode()
    return re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", text)
