"""The inference event, as model servers put it on Kafka."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

import msgspec
from msgspec import Meta, Raw

from inferlog.schemas.calls.body import Members, decode_members, encode, raw, scalar
from inferlog.schemas.calls.times import MAX_TIME_MS
from inferlog.schemas.errors import DataError
from inferlog.schemas.json_text import check_text, mended
from inferlog.schemas.limits import MAX_NAME_BYTES, MAX_PARTS
from inferlog.schemas.messages.wrapping import check_not_nested, unwrapped

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_BYTES)]
Scalar = str | int | float | bool | None
_TimeMs = Annotated[int, Meta(ge=0, le=MAX_TIME_MS)] | Annotated[float, Meta(ge=0, le=MAX_TIME_MS)]
# Protobuf's JSON writes every int64 as a string.
INTEGER_FIELDS = ("time_ms", "eval_duration_us", "dict_hash", "batch_size")
INTEGER_TEXT = r"-?[0-9]{1,20}"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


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
    # Any value will do for these, because some producers had fields of these names before we did.
    http_status: Raw = Raw()
    error: Raw = Raw()
    route: Raw = Raw()
    tags: Raw = Raw()


_decode = msgspec.json.Decoder(Event).decode


def decode_event(value: bytes) -> tuple[Event, int, bytes]:
    """The event, how many bare NaN and Infinity tokens in it became null, and what is still unchecked.

    The parts left as text are fit to use only once the last has passed check_text, which the caller can
    spare an event that it doesn't keep.
    """
    if len(value) <= MAX_PARTS:  # too short to hold too many values
        try:
            return _decode(value), 0, value
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            pass
    text = unwrapped(value)
    check_text(text)
    non_finite = 0
    try:
        try:
            return _decode(text), 0, b""
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            text, non_finite = mended(text)
            return _decode(text), non_finite, b""
    except msgspec.ValidationError:
        check_not_nested(text)
        if not text[:64].lstrip().startswith(b"{"):
            raise
    if not non_finite:
        text, non_finite = mended(text)
    return _decode(encode(_respelled(decode_members(text)))), non_finite, b""


def _respelled(fields: Members) -> Members:
    """Fields in the other spellings that serialisers have for them."""
    for name in INTEGER_FIELDS:
        if type(text := scalar(fields.get(name))) is str and re.fullmatch(INTEGER_TEXT, text):
            fields[name] = raw(int(text))
    if type(scalar(fields.get("model_version"))) is float:
        fields["model_version"] = raw(bytes(fields["model_version"]).decode())  # 1.10 is not 1.1
    time = scalar(fields.get("time_ms"))
    if type(time) is str:
        fields["time_ms"] = raw(_milliseconds(time))
    elif type(time) in (int, float) and MAX_TIME_MS < time <= MAX_TIME_MS * 10**6:
        unit = "microseconds" if time <= MAX_TIME_MS * 1000 else "nanoseconds"
        raise DataError(f"time_ms is past the year 9999: it looks like {unit}, and must be milliseconds")
    return fields


def _milliseconds(text: str) -> int:
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        raise DataError("time_ms is neither milliseconds nor an ISO 8601 time") from None
    if moment.tzinfo is None:
        raise DataError("time_ms is a time with no zone: add Z or an offset such as +02:00")
    return (moment - _EPOCH) // timedelta(milliseconds=1)
