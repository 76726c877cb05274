"""The mly layout: one flat line for a whole call, in which a batch has a list for each output."""

from typing import Any

import msgspec
from msgspec import UNSET, Raw

from inferlog.agents.logs.layouts.flat import check_cells, flat_line
from inferlog.agents.logs.layouts.lines import Lines
from inferlog.schemas.calls.body import (
    LIST,
    REQUEST,
    Body,
    Members,
    as_members,
    decode_items,
    decode_value,
    encode,
    first_byte,
    holds_object,
    scalar,
)
from inferlog.schemas.calls.call import Call
from inferlog.schemas.calls.protocols import splits
from inferlog.schemas.calls.rows import only_row, rows, unpack_tensors
from inferlog.schemas.errors import Rejected
from inferlog.schemas.files.line_notes import Hints
from inferlog.schemas.json_text import PastLimit, on_one_line
from inferlog.schemas.limits import MAX_OUTPUT_ROWS

LONG = 128  # bytes; a shorter tensor is quicker to parse than to reshape as text
_decode = msgspec.json.Decoder().decode


def mly_lines(call: Call) -> Lines:
    """Write any call in the mly layout. The request stays whole, so a reader splits it again with `rows`."""
    outputs, batch_size, hints = _captured_outputs(call) if call.is_captured else _event_outputs(call)
    line, note = flat_line(call, call.request.members, outputs, batch_size, hints)
    return Lines(line, 1, [note])


def _event_outputs(call: Call) -> tuple[dict[str, Any], int | None, Hints]:
    unpack_tensors(call.outputs)
    size, is_batch = call.batch_size, call.states_batch_size
    try:
        outputs = _shaped_outputs(call.outputs, is_batch)
    except Rejected:
        if not (size := rows(call).batch_size):  # the request's own form may show that it is a batch
            raise
        outputs = _shaped_outputs(call.outputs, is_batch := True)
    shown = scalar(call.request.members["batch_size"]) if "batch_size" in call.request.members else size
    is_hidden = size != call.batch_size or (size is not None and shown != size)
    hints = Hints(
        batch_size=call.batch_size if is_hidden else UNSET,
        rows_from=call.rows_from,
        empty=tuple(name for name, value in outputs.items() if value is UNSET),
        one_row=() if is_batch else misleading_outputs(call.request, call.outputs.members, call.rows_from),
    )
    return {name: value for name, value in outputs.items() if value is not UNSET}, size, hints


def _captured_outputs(call: Call) -> tuple[dict[str, Any], int | None, Hints]:
    _, outputs, batch_size = rows(call)
    hints = Hints(is_split=True, batch_size=batch_size, rows_from=call.rows_from)
    check_cells(outputs.count * (len(outputs.columns) + len(outputs.shared)))
    each = list(map(as_members, outputs.each()))
    if len(each) == 1:
        return each[0], batch_size, hints
    names = dict.fromkeys(name for row in each for name in row)
    check_cells(len(each) * len(names))
    columns = {name: [row.get(name) for row in each] for name in names}
    for name, column in columns.items():
        if any(encode(value)[0] == LIST for value in column):
            columns[name] = [{"output": value} for value in column]
    return columns, batch_size, hints


def misleading_outputs(request: Body, outputs: Members, rows_from: str | None) -> tuple[str, ...]:
    """Return the names of a single call's outputs whose one row could be misread as several.

    The line has [[0.1, 0.9]] as [0.1, 0.9], which beside a request of two rows reads as a value for each.
    """
    counts = {one.count for one in splits(request, REQUEST, Body(outputs), rows_from)} - {1}
    changed = {name: only_row(value) for name, value in outputs.items() if counts}
    lists = {
        name: row for name, row in changed.items() if row is not outputs[name] and first_byte(row) == LIST
    }
    return tuple(name for name, row in lists.items() if len(decode_items(row)) in counts)


def _shaped_outputs(outputs: Body, is_batch: bool) -> dict[str, Any]:
    shaped, count = {}, 0
    for name, value in outputs.members.items():
        if text := reshaped_text(bytes(value), is_batch) if len(value) > LONG else None:
            shaped[name] = text
        elif holds_object(value):
            shaped[name] = value
        else:
            try:
                tensor = _decode(value)
            except msgspec.ValidationError:
                # Some JSON writers spell infinity as 1e+9999. msgspec refuses that, and writes it as null.
                tensor = decode_value(value)
                outputs.non_finite += encode(tensor).count(b"null") - bytes(value).count(b"null")
            count += len(tensor) if is_batch and type(tensor) is list else 0
            if count > MAX_OUTPUT_ROWS:
                raise PastLimit(f"the outputs are past the limit of {MAX_OUTPUT_ROWS} rows together")
            shaped[name] = reshaped(tensor, value, is_batch)
    return shaped


def reshaped(tensor: Any, text: Raw | bytes, is_batch: bool) -> Any:
    """Return an output, decoded from this text, as the line has it, or UNSET if it has no rows."""
    if type(tensor) is not list:
        return [tensor] if is_batch else tensor
    if not tensor:
        return UNSET
    if list in (kinds := set(map(type, tensor))) and len(kinds) > 1:  # no tensor, so it stays as it is
        return Raw(on_one_line(bytes(text)))
    if list not in kinds:
        return tensor if is_batch or len(tensor) > 1 else tensor[0]
    has_one_value = set(map(len, tensor)) == {1}
    if is_batch:
        return [row[0] if has_one_value else {"output": row} for row in tensor]
    if len(tensor) > 1:
        raise Rejected("missing_batch_size", f"an output has {len(tensor)} rows, but there is no batch_size")
    return tensor[0][0] if has_one_value else tensor[0]


def reshaped_text(text: bytes, is_batch: bool) -> Raw | None:
    """Do what `reshaped` does without parsing, for a list or a matrix of finite numbers. Else return None."""
    if text[0] != LIST or ord('"') in text:
        return None
    text = text.replace(b" ", b"")
    # A positive exponent stays in, and so fails the comparisons: it could stand for infinity.
    skeleton = text.translate(None, b"0123456789.").replace(b"e-", b"").replace(b"-", b"")
    commas = skeleton.count(b",", 0, skeleton.find(b"]"))
    row = b"[" + b"," * commas + b"]"
    if skeleton == row:
        return Raw(text) if commas else None
    count = len(skeleton) // (len(row) + 1)
    if skeleton != b"[" + b",".join([row] * count) + b"]" or (count > 1 and not is_batch):
        return None
    inner = text[1:-1]
    if not commas:
        return Raw(b"[%b]" % inner.translate(None, b"[]")) if is_batch and b"[]" not in inner else None
    return Raw(b"[%b]" % inner.replace(b"[", b'{"output":[').replace(b"]", b"]}") if is_batch else inner)
