"""A captured call, read into the terms of an event."""

from typing import Any

import msgspec

from inferlog.agents.logs.exchange import Context, Exchange, shortened, status_name
from inferlog.schemas.calls.body import (
    OBJECT,
    STRING,
    Body,
    decode_members,
    decode_value,
    opener,
    raw,
    scalar,
)
from inferlog.schemas.calls.protocols import openai
from inferlog.schemas.calls.protocols.forms import request_rows
from inferlog.schemas.calls.protocols.wire import REQUEST, RESPONSE, Side, digest_body, read_body
from inferlog.schemas.errors import DataError
from inferlog.schemas.limits import MAX_ERROR_BYTES
from inferlog.schemas.messages.call import Call, Captured, Digest
from inferlog.schemas.messages.event import Event


def call_exchange(call: Call) -> Exchange:
    tags = {name: raw(value) for name, value in call.tags.items()} if call.tags else None
    context = Context(call.http_status, call.error and shortened(call.error), call.route, tags)
    refused = (call.http_status or 0) >= 400
    failed = refused or call.cut_off or call.error is not None or call.response is None
    request = _body(call.request, REQUEST, failed, call.cut_off)
    outputs = _body(call.response, RESPONSE, failed, call.cut_off)
    if isinstance(call.response, Captured) and _begins_with_a_row(call.response, outputs, request):
        headless = msgspec.structs.replace(call.response, content_type="text/csv; header=absent")
        outputs = _body(headless, RESPONSE, failed, call.cut_off)
    # A stream that breaks down has long since answered 200.
    broke_down = "error" in outputs.members and (outputs.is_stream or openai.is_answer(outputs.members))
    if not context.error:
        if (refused or broke_down) and (complaint := _complaint(outputs, refused)):
            context.error, context.may_quote = shortened(complaint), True
        elif refused:
            context.error = status_name(call.http_status)
        elif call.response is None or call.request is None:
            context.error = "no response" if call.response is None else "no request"
        elif call.cut_off:
            context.error = "cut off"
    if refused:
        return Exchange(request, Body({}), context, is_captured=True)
    if broke_down:
        del outputs.members["error"]
        outputs.text = None
    return Exchange(request, outputs, context, is_captured=True, first_token_us=call.first_token_us)


def call_event(call: Call, exchange: Exchange) -> Event:
    """With no bodies. Notes the model in the call, for a dead letter to name."""
    call.model = call.model or _said(exchange, ("model", "model_name"), str)
    if not call.model:
        raise DataError("nothing in the call names its model")
    return Event(
        call.model,
        time_ms=call.time_ms,
        eval_duration_us=call.eval_duration_us,
        id=_said(exchange, ("id",), str, int) if call.id is None else call.id,
        model_version=call.model_version or _said(exchange, ("model_version",), str, int),
        sample_pct=call.sample_pct,
        sample_salt=call.sample_salt,
        sample_key=call.sample_key,
    )


def copied_fields(event: Event, exchange: Exchange) -> list[tuple[str, str]]:
    """The side and name of each field that the event has from a body. A rule on one must reach both."""
    return [
        (side, name)
        for side in ("outputs", "request")
        for name in ("id", "model_version")
        if (value := scalar(getattr(exchange, side).members.get(name))) is not None
        and str(value) == str(getattr(event, name))
    ]


def copy_fields(event: Event, exchange: Exchange, fields: list[tuple[str, str]]) -> None:
    was = {name: str(getattr(event, name)) for _, name in fields}
    for side, name in fields:
        now = scalar(getattr(exchange, side).members.get(name))
        # Dropping every output is no reason to lose the id.
        if str(now) != was[name] and (side == "request" or getattr(exchange, side).members):
            setattr(event, name, now)


def _body(captured: Captured | Digest | None, side: Side, failed: bool, cut_off: bool) -> Body:
    """What can't be read makes a dead letter, unless that may be just why the call failed."""
    if captured is None:
        return Body({})
    try:
        return read_body(captured, side, cut_off)
    except DataError as error:
        if failed and isinstance(captured, Captured):
            return digest_body(captured.data, side)
        raise DataError(f"in the {'request' if side is REQUEST else 'response'}: {error}") from None


def _begins_with_a_row(response: Captured, outputs: Body, request: Body) -> bool:
    """Whether a CSV answer of words, such as a class per row, has lost its first to a supposed header."""
    if (
        outputs.text
        or outputs.members.keys() != {"columns", "data"}
        or "header=" in (response.content_type or "")
    ):
        return False
    rows = decode_value(outputs.members["data"])
    if any(type(cell) in (int, float) for row in rows for cell in row):
        return False
    return [asked.count for asked in request_rows(request, None, False)] == [len(rows) + 1]


def _said(exchange: Exchange, keys: tuple[str, ...], *kinds: type) -> Any:
    for body in (exchange.request, exchange.outputs):
        for key in keys:
            if key in body.members and type(value := scalar(body.members[key])) in kinds and value != "":
                return value
    return None


def _complaint(body: Body, any_body: bool) -> str:
    """The message in the usual forms of an error, else the body as it is."""
    if body.prose:
        return body.prose[: 4 * MAX_ERROR_BYTES].decode(errors="ignore").strip()
    members = body.members
    if "error" in members and opener(members["error"]) == OBJECT:
        members = decode_members(members["error"])
    for key in ("error", "message", "detail"):
        if key in members and opener(members[key]) == STRING:
            return msgspec.json.decode(members[key], type=str)
    has_more = any_body or members is not body.members
    return bytes(raw(members))[: 4 * MAX_ERROR_BYTES].decode(errors="ignore") if members and has_more else ""
