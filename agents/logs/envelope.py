"""The envelope layout: a line per row, with the request and the outputs under keys of their own."""

import functools
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import repeat
from typing import Any, cast

import msgspec
from msgspec import Raw

from inferlog.agents.logs.exchange import Context, Exchange
from inferlog.agents.logs.line import Lines
from inferlog.agents.logs.spread import check_size, single_outputs, spread
from inferlog.schemas.calls.body import HOLE, Absent, Members, Rows, encode
from inferlog.schemas.calls.protocols.forms import REQUEST_MARKS, RESPONSE_MARKS
from inferlog.schemas.calls.protocols.wire import usual_body
from inferlog.schemas.json_text import on_one_line
from inferlog.schemas.limits import MAX_TENSORS
from inferlog.schemas.messages.envelope import Envelope
from inferlog.schemas.messages.event import Event
from inferlog.schemas.messages.half import Half

_MILLISECONDS = [f"{ms:03d}Z" for ms in range(1000)]
_HOLE = bytes(HOLE)
_SHORT_ANSWER = 2**12  # bytes, which cost little to read twice
_SIGNS_IN_A_REQUEST, _SIGNS_IN_A_RESPONSE = (
    own | {"model_version"} for own in (REQUEST_MARKS, RESPONSE_MARKS)
)


# Builds nothing, and fails unless the request is an object that is one row as it stands.
_check_usual = msgspec.json.Decoder(
    msgspec.defstruct("Usual", [(key, Absent, None) for key in REQUEST_MARKS], gc=False)
).decode


@functools.lru_cache(maxsize=4096)
def _second_text(second: int) -> str:
    return datetime.fromtimestamp(second, UTC).strftime("%Y-%m-%dT%H:%M:%S.")


def envelope_lines(
    event: Event, exchange: Exchange, call_id: str, time_ms: int, rate: float, rows_from: str | None
) -> Lines:
    line = _line(event, exchange.context, call_id, time_ms, rate, exchange.request.members, None)
    if (row := _only_outputs(event, exchange, rows_from)) is not None:
        line.outputs = row
        return Lines(_text(line))
    line.request = None
    asked, answered = spread(exchange, event.batch_size, rows_from)
    if asked.count > 1 or event.batch_size == 1:
        line.batch_size = asked.count
    if asked.count == 1:
        [line.request], [line.outputs] = asked.each(), answered.each()
        return Lines(_text(line))
    check_size(asked.count, len(encode(line)) + asked.repeated_bytes() + answered.repeated_bytes())
    return Lines(_batch_text(line, asked, answered), asked.count)


def _only_outputs(event: Event, exchange: Exchange, rows_from: str | None) -> Members | None:
    """Those of a single call with no form to look into, as `spread` would find them. None for any other."""
    request, outputs = exchange.request, exchange.outputs
    if (
        event.batch_size is None
        and exchange.first_token_us is None
        and not (rows_from or request.is_list or outputs.is_list)
        and REQUEST_MARKS.isdisjoint(request.members)
        and RESPONSE_MARKS.isdisjoint(outputs.members)
    ):
        return outputs.members if exchange.is_captured else single_outputs(outputs.members)
    return None


def _batch_text(line: Envelope, asked: Rows, answered: Rows) -> bytes:
    """What the lines have in common is encoded once, and the rest is put into its holes."""
    (line.request, inputs), (line.outputs, results) = asked.pattern(), answered.pattern()
    line.row = cast(int, HOLE)
    *common, end = encode(line).split(_HOLE)
    parts: list[Iterable[bytes]] = []
    for same, own in zip(common, (map(encode, range(asked.count)), *inputs, *results), strict=True):
        parts += repeat(same, asked.count), own
    text = b"".join(map(b"".join, zip(*parts, repeat(end + _HOLE, asked.count), strict=True)))
    return on_one_line(text).replace(_HOLE, b"\n")  # only now, as a value can be spelled with line breaks


def usual_line(
    event: Event, request: Raw | Members, outputs: Members, context: Context | None, time_ms: int, rate: float
) -> bytes:
    """The fast path, for a single call with no form to look into. Empty for any other.

    The request is the event's text, or the members that `redact_flat` has found to have no form. A
    property test holds this to `envelope_lines`.
    """
    if event.batch_size is not None or event.id is None or not RESPONSE_MARKS.isdisjoint(outputs):
        return b""
    if type(request) is Raw:
        try:
            _check_usual(request)
        except msgspec.DecodeError:
            return b""
    if len(outputs) > MAX_TENSORS or (row := single_outputs(outputs)) is None:
        return b""
    return _text(_line(event, context, str(event.id), time_ms, rate, request, row))


def usual_call_line(request: Half, response: Half) -> bytes:
    """The fast path, for a call that went well between two JSON objects with no form. Empty for any other.

    A property test holds it to `envelope_lines`.
    """
    status, time_ms = response.status, request.time_us // 1000
    if (
        len(response.body) > _SHORT_ANSWER
        or (status is not None and status >= 400)
        or response.duration_us is None
        or (response.error, response.first_token_us, response.sha256, request.sha256) != (None,) * 4
        or (request.cut_off or response.cut_off or request.content_encoding or response.content_encoding)
        # The response comes first: it is the shorter, and shows a form as well as the request does.
        or not ((answered := usual_body(response.body)) and _SIGNS_IN_A_RESPONSE.isdisjoint(answered.members))
        or not ((asked := usual_body(request.body)) and _SIGNS_IN_A_REQUEST.isdisjoint(asked.members))
    ):
        return b""
    line = Envelope(
        id=str(request.id),
        row=0,
        time=_second_text(time_ms // 1000) + _MILLISECONDS[time_ms % 1000],
        model=request.model,
        model_version=request.model_version or response.model_version or None,
        eval_duration_us=response.duration_us,
        sample_pct=request.sample_pct if request.sample_pct < 100.0 else None,
        http_status=status,
        route=request.route or None,
        tags=response.tags | (request.tags or {}) if response.tags else request.tags or None,
        request=asked.members,
        outputs=answered.members,
    )
    return encode(line) + b"\n"


def _text(line: Envelope) -> bytes:
    text = encode(line)
    return (on_one_line(text) if 10 in text or 13 in text else text) + b"\n"


def _line(
    event: Event, context: Context | None, call_id: str, time_ms: int, rate: float, request: Any, outputs: Any
) -> Envelope:
    duration = event.eval_duration_us
    line = Envelope(
        id=call_id,
        row=0,
        time=_second_text(time_ms // 1000) + _MILLISECONDS[time_ms % 1000],
        model=event.model,
        eval_duration_us=duration if duration is None or type(duration) is int else int(duration),
        dict_hash=event.dict_hash,
        request=request,
        outputs=outputs,
    )
    if event.model_version is not None:
        line.model_version = str(event.model_version)
    if rate < 100.0:
        line.sample_pct = rate
    if context:
        line.http_status, line.error = context.http_status or None, context.error or None
        line.route, line.tags = context.route or None, (context.tags and context.tag_texts()) or None
    return line
