"""The rows layout: one line per row of a batch, each in the shape of a single call."""

from typing import Any

from msgspec import Raw

from inferlog.agents.logs.exchange import Exchange
from inferlog.agents.logs.line import Lines, our_members, shape_rows
from inferlog.agents.logs.outputs import TensorRows
from inferlog.agents.logs.request import field_value
from inferlog.agents.logs.spread import check_size, check_width
from inferlog.schemas.calls.body import LIST, Members, beside, decode_items, encode, opener
from inferlog.schemas.calls.protocols.frames import column_names, frame_rows
from inferlog.schemas.calls.protocols.open_inference import is_tensor_list, tensor_rows
from inferlog.schemas.errors import DataError
from inferlog.schemas.json_text import on_one_line
from inferlog.schemas.limits import MAX_ROWS
from inferlog.schemas.messages.event import Event


class _Column(list[Any]):
    """A value for each row, where any other member of the line is the same in all."""


def batch_size(event: Event, request: Members) -> int:
    size = field_value(request, "batch_size") if "batch_size" in request else event.batch_size
    if type(size) is not int or not 1 <= size <= MAX_ROWS:
        raise DataError(f"the rows layout needs a batch_size from 1 to {MAX_ROWS}")
    return size


def row_lines(
    event: Event,
    exchange: Exchange,
    time_ms: int,
    rate: float,
    outputs: dict[str, TensorRows | Raw],
    size: int | None,
) -> Lines:
    """`size` is None for a single call, whose request stays as it is."""
    line: dict[str, Any] = (
        _request(exchange.request.members, size) if size else dict(exchange.request.members)
    )
    values = [(name, _output(rows, size)) for name, rows in outputs.items() if rows]
    numbers = _Column()  # filled once the size has passed
    ours, roles = our_members(event, time_ms, rate, line, values, exchange.context, numbers)
    line |= ours
    columns = [(key, value) for key, value in line.items() if type(value) is _Column]
    if size and size > 1:
        check_size(size, len(encode(line | {key: 0 for key, _ in columns})))
    numbers += range(size or 1)
    lines = []
    for row in numbers:
        for key, column in columns:
            line[key] = column[row]
        lines.append(on_one_line(encode(line)) + b"\n")
    return Lines(b"".join(lines), len(lines), [roles] * len(lines) if roles else ())


def _request(members: Members, size: int) -> dict[str, Any]:
    """Tensors and column names come in lists too, but are not dealt out: their values are."""
    check_width(members)
    own: tuple[str, ...] = ()
    readings = []
    if "inputs" in members and is_tensor_list(members["inputs"]):
        own, readings = ("inputs", "outputs"), tensor_rows(members, "inputs")
    elif column_names(members):
        own, readings = ("columns", "data"), frame_rows(members, {})
    line = {key: value if key in own else _spread(value, size) for key, value in members.items()}
    if not readings or readings[0].count != size:
        return line
    rows = readings[0]
    named: dict[str, Any] = {name: _Column(values) for name, values in rows.columns.items()}
    named |= {name: value for name, value in rows.shared.items() if name not in members}
    return beside(
        named, {key: value for key, value in line.items() if key not in (*own, *named.keys() & {"index"})}
    )


def _spread(value: Raw, size: int) -> Any:
    items = decode_items(value) if opener(value) == LIST else [value]
    if len(items) == 1:
        return items[0]
    return _Column(items) if len(items) == size else value


def _output(rows: TensorRows | Raw, size: int | None) -> Any:
    if isinstance(rows, Raw):
        return _spread(rows, size) if size else rows
    if size is None or len(rows) == 1:
        return shape_rows(rows, batch=False)
    if len(rows) != size:
        raise DataError(f"an output has {len(rows)} rows in a batch of {size}")
    return _Column([row[0] if type(row) is list and len(row) == 1 else row for row in rows])
