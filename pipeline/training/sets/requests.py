"""A request's rows at serving time, found by the code that finds them when the request is logged."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from inferlog.agents.logs.exchange import Exchange
from inferlog.agents.logs.request import any_request
from inferlog.agents.logs.spread import spread
from inferlog.schemas.calls.body import Body, encode
from inferlog.schemas.errors import DataError
from inferlog.schemas.json_text import sound_json

Row = dict[str, Any]


def request_rows(
    request: Any, batch_size: int | None, rows_from: str | None, is_one_row: Callable[[Row], bool]
) -> list[Row]:
    """Return the rows of a list of rows, an array, a data frame, a body, or whatever else the client logs."""
    if isinstance(request, list) and all(isinstance(row, Mapping) for row in request):
        return [_decoded(_body(row).members) for row in request]
    if batch_size is None and getattr(request, "ndim", 0) > 1:
        batch_size = len(request)
    body = _body(request)
    if batch_size is None and is_one_row(whole := _decoded(body.members)):
        return [whole]
    rows, _ = spread(Exchange(body, Body({})), batch_size, rows_from)
    if batch_size not in (None, rows.count):
        raise DataError(f"the request has no {batch_size} rows")
    return [_decoded(row) for row in rows.each()]


def _body(request: Any) -> Body:
    # The client brings aiokafka, which a program that only reads shards should not load.
    from inferlog.client.errors import Unloggable
    from inferlog.client.json_text import dumps
    from inferlog.client.messages import request_field

    try:
        sent = request.decode() if isinstance(request, bytes) else request
        text = dumps(sent if isinstance(sent, str) else request_field(sent, sys.maxsize), sys.maxsize)
        return any_request(msgspec.Raw(sound_json(text)[0]))
    except (Unloggable, UnicodeDecodeError) as error:
        raise DataError(f"the request can't be read: {error}") from None


def _decoded(row: Any) -> Row:
    return msgspec.json.Decoder(Row, float_hook=float).decode(encode(row))
