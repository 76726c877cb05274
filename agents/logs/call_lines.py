"""A captured call in the mly and rows layouts, for a model that is set to one of them."""

from typing import Any

from msgspec import Raw

from inferlog.agents.logs.exchange import Exchange
from inferlog.agents.logs.line import Lines, join_line, our_members
from inferlog.agents.logs.spread import check_size, spread
from inferlog.schemas.calls.body import LIST, Rows, as_members, encode, opener
from inferlog.schemas.json_text import PastLimit, on_one_line
from inferlog.schemas.limits import MAX_PARTS, MAX_TENSORS
from inferlog.schemas.messages.event import Event


def call_lines(
    event: Event, exchange: Exchange, time_ms: int, rate: float, rows_from: str | None, by_row: bool
) -> Lines:
    asked, answered = spread(exchange, None, rows_from)
    event.batch_size = asked.count if asked.count > 1 else None

    def line(request: dict[str, Any], outputs: list[tuple[str, Any]], row: int | None) -> tuple[bytes, str]:
        if len(outputs) > MAX_TENSORS:
            raise PastLimit(f"there are more outputs than the limit of {MAX_TENSORS}")
        ours, roles = our_members(event, time_ms, rate, request, outputs, exchange.context, row)
        return join_line(on_one_line(encode(request)), ours), roles

    least = asked.repeated_bytes() + len(line({}, [], 0)[0]) if by_row else 0
    check_size(asked.count, answered.repeated_bytes() + least)
    if not by_row:
        text, roles = line(exchange.request.members, _by_name(answered), None)
        return Lines(text, 1, [roles])
    _check_cells(answered.count * (8 + len(answered.columns) + len(answered.shared)))
    pairs = zip(map(as_members, asked.each()), map(as_members, answered.each()), strict=True)
    lines = [line(request, list(outputs.items()), row) for row, (request, outputs) in enumerate(pairs)]
    return Lines(b"".join([text for text, _ in lines]), len(lines), [roles for _, roles in lines])


def _by_name(answered: Rows) -> list[tuple[str, Any]]:
    _check_cells(answered.count * (len(answered.columns) + len(answered.shared)))
    rows = list(map(as_members, answered.each()))
    if len(rows) == 1:
        return list(rows[0].items())
    names = dict.fromkeys(name for row in rows for name in row)
    _check_cells(len(rows) * len(names))
    columns = [(name, [row.get(name) for row in rows]) for name in names]
    return [(name, [{"output": v} for v in own] if any(map(_is_list, own)) else own) for name, own in columns]


def _is_list(value: Any) -> bool:
    return opener(value) == LIST if type(value) is Raw else type(value) is list


def _check_cells(count: int) -> None:
    if count > MAX_PARTS:
        raise PastLimit(f"the call's rows are past this layout's limit of {MAX_PARTS} members")
