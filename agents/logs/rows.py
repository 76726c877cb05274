"""The rows layout: one line per row of a batch, each in the shape of a single call."""

from typing import Any

from msgspec import Raw

from inferlog.agents.logs.line import encode, our_members, shape_rows
from inferlog.agents.logs.outputs import Rows
from inferlog.agents.logs.request import Members, decode_items, field_value, opener
from inferlog.schemas.errors import DataError
from inferlog.schemas.limits import MAX_ROWS, MAX_ROWS_LAYOUT_BYTES
from inferlog.schemas.messages.event import Event


class _Column(list[Any]):
    """A value for each row, where any other member of the line is the same in all."""


def batch_size(event: Event, request: Members) -> int:
    size = field_value(request, "batch_size") if "batch_size" in request else event.batch_size
    if type(size) is not int or not 1 <= size <= MAX_ROWS:
        raise DataError(f"the rows layout needs a batch_size from 1 to {MAX_ROWS}")
    return size


def row_lines(
    event: Event, time_ms: int, rate: float, request: Members, outputs: dict[str, Rows], size: int | None
) -> list[bytes]:
    """`size` is None for a single call, whose request stays as it is."""
    line: dict[str, Any] = {key: _spread(value, size) if size else value for key, value in request.items()}
    values = [(name, _output(rows, size)) for name, rows in outputs.items() if rows]
    line |= our_members(event, time_ms, rate, request, [*values, ("row", _Column(range(size or 1)))])
    columns = [(key, value) for key, value in line.items() if type(value) is _Column]
    lines, total = [], 0
    for row in range(size or 1):
        for key, column in columns:
            line[key] = column[row]
        lines.append(encode(line) + b"\n")
        total += len(lines[-1])
        if total > MAX_ROWS_LAYOUT_BYTES:
            raise DataError(f"the batch's lines are past the limit of {MAX_ROWS_LAYOUT_BYTES} bytes")
    return lines


def _spread(value: Raw, size: int) -> Any:
    items = decode_items(value) if opener(value) == b"[" else [value]
    if len(items) == 1:
        return items[0]
    return _Column(items) if len(items) == size else value


def _output(rows: Rows, size: int | None) -> Any:
    if size is None or len(rows) == 1:
        return shape_rows(rows, batch=False)
    if len(rows) != size:
        raise DataError(f"an output has {len(rows)} rows in a batch of {size}")
    return _Column([row[0] if type(row) is list and len(row) == 1 else row for row in rows])
