"""Makes a `Call` of what Kafka carries: an event, or the two halves of a captured call."""

import re
from codecs import BOM_UTF8

import msgspec
from msgspec import Raw

from inferlog.schemas.calls import protocols
from inferlog.schemas.calls.body import (
    OBJECT,
    REQUEST,
    RESPONSE,
    STRING,
    Body,
    Members,
    Side,
    decode_members,
    decode_value,
    first_byte,
    raw,
    scalar,
)
from inferlog.schemas.calls.call import Call, has_failed, status_name
from inferlog.schemas.calls.protocols import llm
from inferlog.schemas.calls.protocols.json_body import json_body
from inferlog.schemas.calls.protocols.open_inference import is_tensor_list
from inferlog.schemas.calls.text import is_text
from inferlog.schemas.calls.times import MAX_TIME_MS, parse_time
from inferlog.schemas.errors import DataError, Rejected
from inferlog.schemas.inflate import inflated
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_ERROR_BYTES, MAX_NAME_BYTES, MAX_TENSORS
from inferlog.schemas.messages.event import Event
from inferlog.schemas.messages.half import Half

Outcome = tuple[int | None, str | None, str | None, Members | None]  # status, error, route and tags
_STATUSES = {spelling: status for status in range(100, 1000) for spelling in (status, str(status))}
_IS_ERROR_FLAG_OR_LIST = re.compile(rb'true|\[\s*+(?:"[^"]|\{\s*+")')  # a number may well be a residual
_LARGE_BYTES = 1_000_000  # a larger body that is past a limit on values becomes a file
_HEADERLESS = "text/csv; header=absent"
_UNFINISHED = "the stream ended before the answer was finished"
_ADVICE = 'this layout needs a JSON object, and layout = "envelope" takes any request'


def call_of_event(event: Event, kafka_ms: int, needs_object: bool) -> Call:
    """Return an event's call, or raise DataError. With `needs_object`, its request must be a JSON object."""
    duration = event.eval_duration_us
    call = Call(
        request=Body({}),
        outputs=Body({}),
        model=event.model,
        time_ms=event_time(event, kafka_ms),
        id=event.id,
        model_version=event.model_version,
        eval_duration_us=None if duration is None else int(duration),
        dict_hash=event.dict_hash,
        batch_size=event.batch_size,
        sample_pct=event.sample_pct,
        sample_salt=event.sample_salt,
        sample_key=event.sample_key,
    )
    if event.http_status or event.error or event.route or event.tags:
        call.http_status, call.error, call.route, call.tags = event_outcome(event)
        call.error_may_quote = call.error is not None
    if len(event.request) > 4 or bytes(event.request) not in (b"", b"null", b'""'):
        call.request = request_body(event.request, needs_object)
    elif not call.failed:
        raise Rejected("no_data", "the request is empty or missing")
    if type(outputs := event.outputs) is dict:
        if len(outputs) > MAX_TENSORS:
            raise PastLimit(f"there are more outputs than the limit of {MAX_TENSORS}")
        call.outputs.members = outputs
    elif outputs is None and not call.failed:
        raise DataError("the event has no `outputs`")
    elif outputs not in (None, []):
        key = RESPONSE.tensors if is_tensor_list(value := raw(outputs)) else RESPONSE.nameless
        call.outputs = Body({key: value}, is_list=type(outputs) is list)
    if not call.request.text and _took_row_for_header(call.request, REQUEST, call.outputs):
        call.request = protocols.read_text(_string_bytes(event.request), REQUEST, _HEADERLESS)
    return call


def event_time(event: Event, kafka_ms: int) -> int:
    """Return the event's time in milliseconds. The Kafka record's timestamp is the default."""
    return min(max(kafka_ms, 0), MAX_TIME_MS) if event.time_ms is None else parse_time(event.time_ms)


def event_outcome(event: Event) -> Outcome:
    """Return the event's status, error, route and tags. A field of the wrong type is ignored."""
    status, route, error, tags = scalar(event.http_status), scalar(event.route), None, None
    status = _STATUSES.get(status)
    if event.error and first_byte(event.error) == STRING:
        error = _shortened(decode_value(event.error))
    elif event.error and first_byte(event.error) == OBJECT:  # as OpenAI's and Google's APIs have it
        error = _shortened(_complaint(Body(decode_members(event.error)), is_error=False))
    elif event.error and _IS_ERROR_FLAG_OR_LIST.match(event.error):
        error = status_name(status) if scalar(event.error) else _shortened(bytes(event.error).decode())
    if event.tags and first_byte(event.tags) == OBJECT:
        tags = decode_members(event.tags)
        if len(tags) > MAX_TENSORS:
            raise PastLimit(f"there are more tags than the limit of {MAX_TENSORS}")
    error = error or (status_name(status) if has_failed(status) else None)
    return status, error, route if type(route) is str else None, tags


def request_body(request: Raw, needs_object: bool = False) -> Body:
    """Read an event's request. A string may hold JSON, CSV or other text."""
    if first_byte(request) != STRING:
        if needs_object and first_byte(request) != OBJECT:
            raise Rejected("bad_request", f"the request is a list or a bare value: {_ADVICE}")
        return json_body(request, REQUEST)
    text = _string_bytes(request)
    if needs_object and b"}" not in text:
        what = "has no closing brace" if text.lstrip().startswith(b"{") else f"is text: {_ADVICE}"
        raise Rejected("no_end", f"the request {what}")
    if is_text(text):
        body = protocols.read_text(text, REQUEST)
    else:
        body = Body({REQUEST.nameless: request}, prose=text, is_garbled=b"{" in text, form={"format": "text"})
    if needs_object and body.text is None:
        raise Rejected("bad_request", f"the request is text that is not a JSON object: {_ADVICE}")
    return body


def _string_bytes(string: Raw) -> bytes:
    return msgspec.json.decode(string, type=str).encode().removeprefix(BOM_UTF8)


def call_of_halves(request: Half | None, response: Half | None) -> Call:
    """Return a captured call, of which one half may be missing. Raises DataError for an unreadable body."""
    first = request or response
    assert first
    call = Call(
        request=Body({}),
        outputs=Body({}),
        model=first.model,
        time_ms=first.time_ms,
        id=first.id,
        model_version=first.model_version or None,
        is_captured=True,
        sample_pct=first.sample_pct,
        sample_salt=first.sample_salt,
        sample_key=first.sample_key,
        route=first.route,
    )
    tags, cut_off = first.tags or {}, first.cut_off
    if response:
        tags, cut_off = (response.tags or {}) | tags, cut_off or response.cut_off
        call.http_status, call.error = response.status, _shortened(response.error or "") or None
        call.model_version = call.model_version or response.model_version or None
        call.first_token_us, call.eval_duration_us = response.first_token_us, response.duration_us
        if response.duration_us is None and response.time_us > first.time_us:
            call.eval_duration_us = response.time_us - first.time_us
    call.tags = {name: raw(text) for name, text in tags.items()} if tags else None

    may_be_damaged = call.failed or cut_off or not response
    if request:
        call.request = _half_body(request, REQUEST, may_be_damaged, cut_off)
    if response:
        call.outputs = _half_body(response, RESPONSE, may_be_damaged, cut_off)
    if request and response and not (call.request.text and call.outputs.text):
        call.outputs = _corrected(response, RESPONSE, call.outputs, call.request)
        call.request = _corrected(request, REQUEST, call.request, call.outputs)
    if has_failed(call.http_status):
        _take_refusal(call)
    elif take_answer(call):
        cut_off = cut_off and not (response and response.error)  # which has been weighed by now
    elif "error" in call.outputs.members and (call.outputs.is_stream or _is_json_lines(response)):
        _take_stream_error(call, call.outputs.members.pop("error"))
        call.outputs.text = None
    if not call.error and (cut_off or not (request and response)):
        call.error = "no response" if not response else "cut off" if request else "no request"
    for body in (call.request, call.outputs):
        if call.model_version is None and "model_version" in body.members:
            version = scalar(body.members["model_version"])
            call.model_version = version if is_version(version) else None
    return call


def is_version(value: object) -> bool:
    """Return whether a body's `model_version`, decoded, names one."""
    return type(value) in (str, int) and value != ""


def _half_body(half: Half, side: Side, may_be_damaged: bool, cut_off: bool) -> Body:
    if half.sha256 is not None:
        return protocols.digest_body(half.size or 0, half.sha256, side)
    try:
        return protocols.read_body(half.body, side, half.content_type, half.content_encoding, cut_off)
    except DataError as error:
        if isinstance(error, PastLimit) and len(half.body) > _LARGE_BYTES and not cut_off:
            data = inflated(half.body, half.content_encoding)
            return protocols.body_past_limit(data, side, half.content_type or "")
        if may_be_damaged:  # which may be just why the call failed, so it is still logged
            return protocols.digest_of(half.body, side)
        raise DataError(f"in the {'request' if side is REQUEST else 'response'}: {error}") from None


def _corrected(half: Half, side: Side, body: Body, other: Body) -> Body:
    """Return the half's body, read again if its first row was wrongly taken for a header."""
    if "header=" in (half.content_type or "") or not _took_row_for_header(body, side, other):
        return body
    return protocols.read_body(half.body, side, _HEADERLESS, half.content_encoding, True)


def _took_row_for_header(body: Body, side: Side, other: Body) -> bool:
    """Return whether a body is CSV of words alone, and has one row less than the call's other side."""
    if body.text or body.members.keys() != {"columns", "data"}:
        return False
    cells = decode_value(body.members["data"])
    if any(type(cell) in (int, float) for row in cells for cell in row):
        return False
    counts = [rows.count for rows in protocols.splits(other, RESPONSE if side is REQUEST else REQUEST, body)]
    lists = [value for value in map(decode_value, other.members.values()) if type(value) is list]
    return (counts or list(map(len, lists)))[:1] == [len(cells) + 1]


def take_answer(call: Call) -> bool:
    """If the outputs are an LLM's answer, give them the form that all providers share, and return True."""
    if not (found := llm.read_answer(call.outputs, call.request.members)):
        return False
    answer, rest, may_be_unfinished = found
    if type(answer.id) is int or _is_name(answer.id):
        call.response_id = str(answer.id)
    else:
        rest["id"] = answer.id
    if call.model_version is None and _is_name(answer.model):
        call.model_version = answer.model
    elif answer.model != call.model_version:
        rest["model"] = answer.model
    is_finished = all("finish_reason" in one for row in answer.rows for one in row.get("choices", [row]))
    if failure := rest.pop("error", None):
        _take_stream_error(call, raw(failure))
    elif may_be_unfinished and not is_finished:
        call.error = call.error or _UNFINISHED
    elif may_be_unfinished and call.is_captured:
        call.error = None  # a caller may well hang up as soon as it has the last event
    call.outputs = llm.answer_body(answer, rest)
    return True


def _is_name(value: object) -> bool:
    return type(value) is str and 0 < len(value) <= MAX_NAME_BYTES


def _take_refusal(call: Call) -> None:
    """Make the body of a response with an error status the call's error."""
    if not call.error and (complaint := _complaint(call.outputs, is_error=True)):
        call.error, call.error_may_quote = _shortened(complaint), True
    call.outputs, call.first_token_us = Body({}), None
    call.error = call.error or status_name(call.http_status)


def _take_stream_error(call: Call, failure: Raw) -> None:
    """A stream that breaks down has long since answered 200. Its own words say more than a hang-up does."""
    if complaint := _complaint(Body({"error": failure}), is_error=True):
        call.error, call.error_may_quote = _shortened(complaint), True


def _is_json_lines(response: Half | None) -> bool:
    return response is not None and "ndjson" in (response.content_type or "")


def _complaint(body: Body, is_error: bool) -> str:
    """Return the message of an error in one of its usual forms. With `is_error`, any body is a message."""
    if body.prose:
        return body.prose[: 4 * MAX_ERROR_BYTES].decode(errors="ignore").strip()
    members = body.members
    if "error" in members and first_byte(members["error"]) == OBJECT:
        members, is_error = decode_members(members["error"]), True
    for key in ("error", "message", "detail"):
        if key in members and first_byte(members[key]) == STRING:
            return msgspec.json.decode(members[key], type=str)
    return bytes(raw(members))[: 4 * MAX_ERROR_BYTES].decode(errors="ignore") if members and is_error else ""


def _shortened(error: str) -> str:
    return error[:MAX_ERROR_BYTES].encode(errors="replace")[:MAX_ERROR_BYTES].decode(errors="ignore")
