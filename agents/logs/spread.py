"""Finds the rows on which a request and its outputs agree. Where there are none, the call is one row."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from inferlog.agents.logs.exchange import Exchange
from inferlog.schemas.calls.body import LIST, OBJECT, Body, Members, Rows, decode_items, opener, without
from inferlog.schemas.calls.protocols import openai
from inferlog.schemas.calls.protocols.forms import beside_lost_rows, request_rows, response_rows
from inferlog.schemas.calls.protocols.instances import listed_rows, rows_at
from inferlog.schemas.calls.protocols.open_inference import is_tensor_list
from inferlog.schemas.calls.tensors import Allowance, array_text, is_packed
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_ROWS, MAX_ROWS_LAYOUT_BYTES, MAX_TENSORS

# The start of any list that has one value, and of some others.
_find_single = re.compile(rb'\[(?![^\[\]{",]*+,)').search
_one_value = re.compile(rb"\[\s*+\[\s*+([^\[\]{},]++)\]\s*+\]").fullmatch
_decode_singles = msgspec.json.Decoder(list[tuple[Raw]]).decode


def spread(exchange: Exchange, batch_size: int | None, rows_from: str | None) -> tuple[Rows, Rows]:
    """The rows of the request and of the outputs, as many of one as of the other."""
    asked, answered = _agreed(exchange, batch_size, rows_from)
    if exchange.first_token_us is not None and exchange.outputs.members:
        answered.shared = answered.shared | {"first_token_us": exchange.first_token_us}
    return asked, answered


def _agreed(exchange: Exchange, batch_size: int | None, rows_from: str | None) -> tuple[Rows, Rows]:
    request, outputs = exchange.request, exchange.outputs
    asked = request_rows(request, rows_from, openai.is_answer(outputs.members))
    is_response = exchange.is_captured or _is_response(outputs, rows_from)
    answered = response_rows(outputs, rows_from, request.members) if is_response else []
    if not is_response:
        outputs.members = _unpacked(outputs)
    # A side that rules have left no column has as many rows as the other.
    if (rest := beside_lost_rows(request)) is not None:
        asked = [Rows(batch_size or (answered[0].count if answered else 1), rest)]
    if is_response and (rest := beside_lost_rows(outputs)) is not None:
        answered = [Rows(rows.count, rest) for rows in asked] or [Rows(batch_size or 1, rest)]
    if batch_size is not None:
        candidates = [
            rows for rows in asked or [Rows(batch_size, request.members)] if rows.count == batch_size
        ]
    elif not request.members and exchange.is_captured and answered:
        candidates = [Rows(answered[0].count)]
    else:
        candidates = asked or [Rows(1, request.members)]
    for rows in candidates:
        if not rows.count:
            continue
        if answered:
            results = next((one for one in answered if one.count == rows.count), None)
        elif is_response or not outputs.members:
            results = _plain_rows(
                outputs.members, rows.count, are_lists_rows=rows_from is not None and bool(asked)
            )
        else:
            results = _tensor_rows(outputs.members, rows.count, batch_size is not None, bool(asked))
        if results is None:
            continue
        dealt = rows if batch_size is None else _dealt(rows)
        if dealt.count == 1 or dealt.columns or dealt.records or results.columns or results.records:
            return dealt, results
    whole = _whole(outputs, answered) if is_response else Rows(1, _only_rows(outputs.members))
    return _whole(request, asked), whole


def check_size(count: int, each: int) -> None:
    """By arithmetic, before any line is built. `each` is the least that a line takes."""
    if count > MAX_ROWS:
        raise PastLimit(f"the call is past the limit of {MAX_ROWS} rows")
    if count > 1 and count * each > MAX_ROWS_LAYOUT_BYTES:
        raise PastLimit(f"the batch's lines are past the limit of {MAX_ROWS_LAYOUT_BYTES} bytes")


def check_width(members: Members) -> None:
    if len(members) > MAX_ROWS:
        raise PastLimit(f"a batch's request is past the limit of {MAX_ROWS} members")


def single_outputs(outputs: Members) -> Members | None:
    """A single call's tensors, each as its one row. None if one is packed."""
    row = {}
    for name, value in outputs.items():
        if found := _one_value(value):
            row[name] = Raw(found[1])
        elif opener(value) == OBJECT and is_packed(value):
            return None
        else:
            row[name] = _only_row(value)
    return row


def _is_response(outputs: Body, rows_from: str | None) -> bool:
    """Whether an event's outputs are a server's whole response, and not tensors by name."""
    members = outputs.members
    if outputs.is_list or openai.is_answer(members) or (rows_from and rows_at(members, rows_from)):
        return True
    if "outputs" in members and is_tensor_list(members["outputs"]):
        return True
    if members.keys() != {"predictions"} or opener(members["predictions"]) != LIST:
        return False
    return bool(listed_rows("predictions", members["predictions"], {}).records)


def _unpacked(outputs: Body) -> Members:
    allowance, members = Allowance(), {}
    for name, value in outputs.members.items():
        array = allowance.unpacked(value) if opener(value) == OBJECT else None
        members[name] = value if array is None else Raw(array_text(array))
    outputs.non_finite += allowance.non_finite
    return members


def _only_rows(tensors: Members) -> Members:
    return {name: _only_row(value) for name, value in tensors.items()}


def _only_row(tensor: Raw) -> Raw:
    """A list of objects is no tensor, so it stays a list however short it is."""
    if opener(tensor) != LIST or len(rows := decode_items(tensor)) != 1 or opener(rows[0]) == OBJECT:
        return tensor
    return _row(rows[0])


def _row(row: Raw) -> Raw:
    if opener(row) == LIST and len(values := decode_items(row)) == 1 and opener(values[0]) != OBJECT:
        return values[0]
    return row


def _rows(tensor: Raw, items: list[Raw]) -> list[Raw]:
    """`_row` of each of the tensor's items, with no step in Python for the usual kinds."""
    if not _find_single(tensor, 1):
        return items
    if OBJECT not in bytes(tensor):
        with suppress(msgspec.ValidationError):
            return [value for (value,) in _decode_singles(tensor)]
    return list(map(_row, items))


def _tensor_rows(tensors: Members, count: int, is_batch: bool, has_rows: bool) -> Rows | None:
    if not (is_batch or has_rows):
        return Rows(1, _only_rows(tensors))
    rows, cells = Rows(count), 0
    for name, value in tensors.items():
        items = decode_items(value) if opener(value) == LIST else []
        if len(items) == count:
            cells += count
            check_size(count, 0)
            if cells > 4 * MAX_ROWS:
                raise PastLimit(f"the outputs are past the limit of {4 * MAX_ROWS} rows together")
            rows.columns[name] = _rows(value, items)
        elif not items or (is_batch and len(items) == 1):
            rows.shared[name] = _row(items[0]) if items else value
        else:
            return None
    return rows if rows.columns or is_batch or count == 1 else None


def _plain_rows(members: Members, count: int, are_lists_rows: bool) -> Rows | None:
    """A response in no known form. Its lists are taken for rows only for a model with `rows_from`."""
    if are_lists_rows and len(members) <= MAX_TENSORS:
        lists = {name: decode_items(value) for name, value in members.items() if opener(value) == LIST}
        columns: dict[str, Any] = {name: items for name, items in lists.items() if len(items) == count}
        if len(columns) == 1:
            [name] = columns
            return listed_rows(name, members[name], without(members, name))
        if columns:
            return Rows(count, {key: value for key, value in members.items() if key not in columns}, columns)
    return Rows(count, members) if count == 1 or not members else None


def _dealt(rows: Rows) -> Rows:
    """With a batch_size, a list of that length has an item for each row, and a list of one for all."""
    check_width(rows.shared)
    dealt = Rows(rows.count, {}, dict(rows.columns), rows.records)
    for name, value in rows.shared.items():
        items = decode_items(value) if type(value) is Raw and opener(value) == LIST else []
        if len(items) == rows.count and name not in dealt.columns:
            dealt.columns[name] = items
        else:
            dealt.shared[name] = items[0] if len(items) == 1 else value
    return dealt


def _whole(body: Body, readings: list[Rows]) -> Rows:
    if readings and readings[0].are_tensors:
        return Rows(1, readings[0].shared, records=[readings[0].columns])
    return Rows(1, body.members)
