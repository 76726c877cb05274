"""A request's rows at serving time, found by the code that finds them when the request is logged."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from inferlog.schemas.calls.body import ANY_COUNT, Body, Rows, encode
from inferlog.schemas.calls.call import Call
from inferlog.schemas.calls.decoding import request_body
from inferlog.schemas.calls.rows import rows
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
    answer = Body({}, rows=Rows(ANY_COUNT))  # there is none yet, so it agrees with any number of rows
    found = rows(
        Call(request=body, outputs=answer, batch_size=batch_size, rows_from=rows_from, is_captured=True)
    ).requests
    if batch_size not in (None, 1) and not (found.columns or found.records):
        raise DataError(f"the request has no {batch_size} rows")
    return [_decoded(row) for row in found.each()]


def _body(request: Any) -> Body:
    # The client brings aiokafka, which a program that only reads shards should not load.
    from inferlog.client.json_text import Unloggable, dumps
    from inferlog.client.messages import request_field

    try:
        sent = request.decode() if isinstance(request, bytes) else request
        text = dumps(sent if isinstance(sent, str) else request_field(sent, sys.maxsize), sys.maxsize)
        return request_body(msgspec.Raw(sound_json(text)[0]))
    except (Unloggable, UnicodeDecodeError) as error:
        raise DataError(f"the request can't be read: {error}") from None


def _decoded(row: Any) -> Row:
    return msgspec.json.Decoder(Row, float_hook=float).decode(encode(row))
