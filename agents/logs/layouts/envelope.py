"""The envelope layout: a line per row, with the request and the outputs under keys of their own."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import msgspec
from msgspec import Raw

from inferlog.agents.logs.layouts.lines import HOLE, Lines, filled, row_numbers, template
from inferlog.agents.logs.signs import Signs, patterns_of_keys
from inferlog.schemas.calls.body import LIST, OBJECT, REQUEST, RESPONSE, Members, encode, key_refuser, merged
from inferlog.schemas.calls.call import Call, has_failed, tag_texts
from inferlog.schemas.calls.decoding import Outcome, is_version
from inferlog.schemas.calls.protocols import MARKS
from inferlog.schemas.calls.protocols.json_body import plain_object
from inferlog.schemas.calls.protocols.llm import ANSWER_KEYS
from inferlog.schemas.calls.protocols.one_row import may_be_one_row, read_one_row
from inferlog.schemas.calls.ranking import tensors_may_pair
from inferlog.schemas.calls.rows import SIGNS_OF_ROWS, forms_of, only_row, rows
from inferlog.schemas.calls.tensors import is_packed
from inferlog.schemas.calls.times import TimeWriter
from inferlog.schemas.errors import DataError
from inferlog.schemas.inflate import inflated
from inferlog.schemas.json_text import PastLimit, on_one_line
from inferlog.schemas.limits import MAX_TENSORS
from inferlog.schemas.messages.envelope import Envelope
from inferlog.schemas.messages.event import Event
from inferlog.schemas.messages.form import Form
from inferlog.schemas.messages.half import Half

_TIMES = TimeWriter("T", "Z")


def envelope_lines(call: Call) -> Lines:
    """Write any call in the envelope layout."""
    found = requests, outputs, batch_size = rows(call)
    outcome = call.http_status, call.error, call.route, call.tags
    line = _envelope(call, call.position, call.time_ms, call.sample_pct, outcome, None, None)
    line.batch_size, line.response_id = batch_size, call.response_id
    first_form, other_form = (cast(Form | None, form) for form in forms_of(call, requests))
    if requests.count == 1:
        [line.request], [line.outputs], line.form = requests.each(), outputs.each(), first_form
        return Lines(_text(line))
    line.form = other_form
    try:
        found.check_size(len(encode(line)))
    except PastLimit:  # repeating the form must not cost the call its lines
        line.form = other_form = None
        found.check_size(len(encode(line)))
    (line.request, inputs), (line.outputs, results) = template(requests), template(outputs)
    line.row = cast(int, HOLE)
    numbers = row_numbers(requests.count)
    text = filled(encode(line), requests.count, [numbers, *inputs, *results])
    if first_form is not other_form:
        text = text.replace(b"}\n", b',"form":%b}\n' % on_one_line(encode(first_form)), 1)
    return Lines(text, requests.count)


def _envelope(
    call: Call | Event,
    position: str,
    time_ms: int,
    pct: float,
    outcome: Outcome | None,
    request: Any,
    outputs: Any,
) -> Envelope:
    duration = call.eval_duration_us
    line = Envelope(
        id=position if call.id is None else str(call.id),
        row=0,
        time=_TIMES.text(time_ms),
        model=call.model,
        eval_duration_us=duration if duration is None or type(duration) is int else int(duration),
        dict_hash=call.dict_hash,
        request=request,
        outputs=outputs,
    )
    if call.model_version is not None:
        line.model_version = str(call.model_version)
    if pct < 100.0:
        line.sample_pct = pct
    if outcome:
        _add_outcome(line, outcome)
    return line


def _add_outcome(line: Envelope, outcome: Outcome) -> None:
    line.http_status, line.error, route, tags = outcome
    line.route, line.tags = route or None, tag_texts(tags) if tags else None


def _text(line: Envelope) -> bytes:
    text = encode(line)
    return (on_one_line(text) if 10 in text or 13 in text else text) + b"\n"


# The fast paths below write a single call whose bodies are in no form that holds rows. For any other call
# they return nothing. Property tests hold them to `envelope_lines`.

_SHORT_RESPONSE = 2**12  # bytes, which cost little to read a second time
_REQUEST_SIGNS = SIGNS_OF_ROWS | {"model_version"}
_RESPONSE_SIGNS = MARKS[RESPONSE] | {"model_version", "error"}
_one_value = re.compile(rb"\[\s*+\[\s*+([^\[\]{},]*[^\[\]{},\s])\s*+\]\s*+\]").fullmatch
_refuse_rows = key_refuser(SIGNS_OF_ROWS)
# JSON has no zero byte, so that can stand before each request, to tell whether it is an object.
_signs_of_rows = Signs([*patterns_of_keys(sorted(SIGNS_OF_ROWS)), rb"\x00[^{]"])
_decode_one_values = msgspec.json.Decoder(list[tuple[tuple[Raw]]]).decode


def fast_event_line(
    event: Event, request: Raw | Members, outputs: Members, time_ms: int, pct: float, outcome: Outcome | None
) -> bytes:
    """For an event with no batch size. `request` is its JSON, or members that redaction has checked."""
    if event.id is None or len(outputs) > MAX_TENSORS or not ANSWER_KEYS.isdisjoint(outputs):
        return b""
    if type(request) is Raw and not _has_no_rows(request):
        return b""
    row = {}
    for name, value in outputs.items():
        if found := _one_value(value):
            row[name] = Raw(found[1])
        elif OBJECT in (text := bytes(value)) and (
            not MARKS[RESPONSE].isdisjoint(outputs) or (text[0] == OBJECT and is_packed(value))
        ):
            return b""
        else:
            row[name] = only_row(value)
    return _text(_envelope(event, "", time_ms, pct, outcome, request, row))


def simple_event_lines(
    events: Sequence[Any],
    requests: Sequence[Any],
    outputs: Mapping[str, Sequence[Raw]],
    outcomes: Mapping[int, Outcome],
) -> list[bytes]:
    """Do what `fast_event_line` does for events that have their `time_ms`, and outputs of the same names.

    `outputs` has each output's values, and `outcomes` is by an event's index.
    """
    texts = [encode(values) for values in outputs.values()]
    if len(outputs) > MAX_TENSORS or not ANSWER_KEYS.isdisjoint(outputs) or OBJECT in b"".join(texts):
        return [b""] * len(events)
    rows: list[Members] = [{} for _ in events]
    for (name, values), text in zip(outputs.items(), texts, strict=True):
        for row, value in zip(rows, _only_rows(values, text), strict=True):
            row[name] = value
    times = _TIMES.texts([event.time_ms for event in events])
    envelopes = [
        Envelope(
            id=str(event.id),
            row=0,
            time=time,
            model=event.model,
            model_version=None if event.model_version is None else str(event.model_version),
            eval_duration_us=event.eval_duration_us,
            sample_pct=event.sample_pct if event.sample_pct < 100.0 else None,
            dict_hash=event.dict_hash,
            request=request,
            outputs=row,
        )
        for event, time, request, row in zip(events, times, requests, rows, strict=True)
    ]
    for at, outcome in outcomes.items():
        _add_outcome(envelopes[at], outcome)
    texts = list(map(encode, envelopes))
    if 10 in (joined := b"".join(texts)) or 13 in joined:
        texts = list(map(on_one_line, texts))
    are_single = type(requests[0]) is dict or _none_has_rows(requests)
    return [
        text + b"\n" if request and event.id is not None and (are_single or _has_no_rows(request)) else b""
        for text, event, request in zip(texts, events, requests, strict=True)
    ]


def _only_rows(values: Sequence[Raw], text: bytes) -> Iterable[Raw]:
    """Return `only_row` of each of these values, which hold no object. `text` is the JSON of their list."""
    if text.rfind(LIST) == 0:
        return values
    try:
        return [value for ((value,),) in _decode_one_values(text)]
    except msgspec.ValidationError:
        return map(only_row, values)


def _none_has_rows(requests: Sequence[Raw]) -> bool:
    """Return True only if `_has_no_rows` would for each. One search spares parsing them."""
    text = b"\0" + b"\0".join(requests)
    return all(requests) and not _signs_of_rows.occur_in(text)


def _has_no_rows(request: Raw) -> bool:
    try:
        _refuse_rows(request)
    except msgspec.DecodeError:
        return False
    return True


def fast_captured_line(request: Half, response: Half) -> bytes:
    """Only for a call that succeeded, with a JSON object on both sides, or tensors of one row."""
    if (
        has_failed(response.status, response.error)
        or response.duration_us is None
        or not (response.first_token_us is None and response.sha256 is None and request.sha256 is None)
        or (request.cut_off or response.cut_off or request.content_encoding)
        # MLServer compresses all but its shortest answers.
        or ((encoding := response.content_encoding) and len(response.body) > _SHORT_RESPONSE)
    ):
        return b""
    line = Envelope(
        id=str(request.id),
        row=0,
        time=_TIMES.text(request.time_us // 1000),
        model=request.model,
        model_version=request.model_version or response.model_version or None,
        eval_duration_us=response.duration_us,
        sample_pct=request.sample_pct if request.sample_pct < 100.0 else None,
        http_status=response.status,
        route=request.route or None,
        tags=response.tags | (request.tags or {}) if response.tags else request.tags or None,
        request=None,
        outputs=None,
    )
    try:
        answer = inflated(response.body, encoding) if encoding else response.body
        is_filled = may_be_one_row(answer) and _fill_with_tensors(line, request.body, answer)
        return _text(line) if is_filled or _fill_with_objects(line, request.body, answer) else b""
    except DataError:
        return b""


def _fill_with_objects(line: Envelope, request: bytes, response: bytes) -> bool:
    """The response comes first: it is the shorter, and shows a form as well as the request does."""
    if (
        len(response) > _SHORT_RESPONSE
        or not ((answered := plain_object(response)) and _RESPONSE_SIGNS.isdisjoint(answered.members))
        or not ((asked := plain_object(request)) and _REQUEST_SIGNS.isdisjoint(asked.members))
    ):
        return False
    line.request, line.outputs = asked.members, answered.members
    return True


def _fill_with_tensors(line: Envelope, request: bytes, response: bytes) -> bool:
    if not (answered := read_one_row(response, RESPONSE)) or not (asked := read_one_row(request, REQUEST)):
        return False
    if tensors_may_pair(asked.tensors, answered.tensors):
        return False
    line.request = merged(asked.tensors, asked.shared)
    line.outputs, line.form = merged(answered.tensors, answered.shared), asked.form
    for version in (asked.model_version, answered.model_version):
        if line.model_version is None and version is not None and is_version(version):
            line.model_version = str(version)
    return True
