"""The inference event, as model servers put it on Kafka."""

import re
from typing import Annotated

import msgspec
from msgspec import Meta, Raw

from inferlog.schemas.calls.body import Members, decode_members, encode, raw, scalar
from inferlog.schemas.calls.times import MAX_TIME_MS, parse_time
from inferlog.schemas.errors import Rejected
from inferlog.schemas.json_text import check_text, mended
from inferlog.schemas.limits import MAX_NAME_BYTES, MAX_PARTS
from inferlog.schemas.messages.wrapping import check_not_nested, unwrapped

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_BYTES)]
Scalar = str | int | float | bool | None
_TimeMs = Annotated[int, Meta(ge=0, le=MAX_TIME_MS)] | Annotated[float, Meta(ge=0, le=MAX_TIME_MS)]
# Protobuf's JSON writes every int64 as a string.
INTEGER_FIELDS = ("time_ms", "eval_duration_us", "dict_hash", "batch_size")
INTEGER_TEXT = r"-?[0-9]{1,20}"


class Event(msgspec.Struct, gc=False):
    """One call of a model."""

    model: Name
    # Left as text: the request is copied as spelled, and a sampled-out event's outputs are never read.
    request: Raw = Raw()
    outputs: dict[str, Raw] | list[Raw] | Scalar = None
    eval_duration_us: int | float | None = None
    time_ms: _TimeMs | None = None
    dict_hash: int | None = None
    id: str | int | None = None
    model_version: str | int | None = None
    batch_size: Annotated[int, Meta(ge=0)] | None = None
    # Set by a producer that has sampled already. With the salt it says that it used our formula.
    sample_pct: Annotated[float, Meta(gt=0, le=100)] = 100.0
    sample_salt: str | None = None
    sample_key: str | None = None
    # A value of another type is ignored, since a producer may use these names for something else.
    http_status: Raw = Raw()
    error: Raw = Raw()
    route: Raw = Raw()
    tags: Raw = Raw()


_decode = msgspec.json.Decoder(Event).decode


class EventMessage(msgspec.Struct, gc=False):
    """An event, and what decoding has found out about its message."""

    model: str
    event: Event
    non_finite: int = 0  # how many bare NaN and Infinity tokens became null
    # Text that must pass `check_text` before the event's raw JSON is used. Sampling out spares that check.
    unchecked: bytes = b""


def decode_event(value: bytes | None) -> EventMessage:
    """Decode a Kafka record's value, or raise DataError or msgspec's DecodeError."""
    if not value:
        raise Rejected("no_data", "the record has no value")
    if len(value) <= MAX_PARTS:  # too short to hold too many values
        try:
            return EventMessage((event := _decode(value)).model, event, 0, value)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            pass
    event, non_finite = _decode_unusual(unwrapped(value))
    return EventMessage(event.model, event, non_finite)


def _decode_unusual(text: bytes) -> tuple[Event, int]:
    check_text(text)
    non_finite = 0
    try:
        try:
            return _decode(text), 0
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            text, non_finite = mended(text)
            return _decode(text), non_finite
    except msgspec.ValidationError:
        check_not_nested(text)
        if not text[:64].lstrip().startswith(b"{"):
            raise
    if not non_finite:
        text, non_finite = mended(text)
    return _decode(encode(_converted(decode_members(text)))), non_finite


def _converted(fields: Members) -> Members:
    """Convert the fields that some serialisers write with another type, such as numbers in strings."""
    for name in INTEGER_FIELDS:
        if type(text := scalar(fields.get(name))) is str and re.fullmatch(INTEGER_TEXT, text):
            fields[name] = raw(int(text))
    if type(scalar(fields.get("model_version"))) is float:
        fields["model_version"] = raw(bytes(fields["model_version"]).decode())  # 1.10 is not 1.1
    if type(time := scalar(fields.get("time_ms"))) in (str, int, float):
        fields["time_ms"] = raw(parse_time(time, needs_zone=True))
    return fields
