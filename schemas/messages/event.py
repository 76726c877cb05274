"""The inference event, as model servers put it on Kafka."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw

from inferlog.schemas.calls.body import Members, decode_members, encode, raw, scalar
from inferlog.schemas.calls.times import MAX_TIME_MS, parse_time
from inferlog.schemas.errors import Rejected
from inferlog.schemas.json_text import check_text, mended
from inferlog.schemas.limits import MAX_NAME_BYTES
from inferlog.schemas.messages.wrapping import check_not_nested, unwrapped

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_BYTES)]
Scalar = str | int | float | bool | None
_TimeMs = Annotated[int, Meta(ge=0, le=MAX_TIME_MS)] | Annotated[float, Meta(ge=0, le=MAX_TIME_MS)]
# Protobuf's JSON writes every int64 as a string.
INTEGER_FIELDS = ("time_ms", "eval_duration_us", "dict_hash", "batch_size")
INTEGER_TEXT = r"-?[0-9]{1,20}"


_ABSENT: Any = None  # quicker to test for than an empty Raw, and msgspec can't decode `Raw | None`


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
    http_status: Raw = _ABSENT
    error: Raw = _ABSENT
    route: Raw = _ABSENT
    tags: Raw = _ABSENT


# The raw JSON in its result may be used only once the text has passed `check_text`.
decode_unchecked = msgspec.json.Decoder(Event).decode


def decode_event(value: bytes | None) -> tuple[Event, int]:
    """Return a record's event, and how many bare NaN and Infinity tokens in it became null."""
    if not value:
        raise Rejected("no_data", "the record has no value")
    text = value if value.startswith(b'{"') else unwrapped(value)
    check_text(text)
    non_finite = 0
    try:
        try:
            return decode_unchecked(text), 0
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            text, non_finite = mended(text)
            return decode_unchecked(text), non_finite
    except msgspec.ValidationError:
        check_not_nested(text)
        if not text[:64].lstrip().startswith(b"{"):
            raise
    if not non_finite:
        text, non_finite = mended(text)
    return decode_unchecked(encode(_converted(decode_members(text)))), non_finite


class _Named(msgspec.Struct):
    model: Name


def model_named_in(value: bytes | None) -> str:
    """Return the model of an event that is JSON but can't be decoded, or "" if it names none."""
    try:
        return msgspec.json.decode(value or b"", type=_Named).model
    except (ValueError, RecursionError):
        return ""


def _converted(fields: Members) -> Members:
    """Convert the fields that some serialisers write with another type, such as numbers in strings."""
    for name in INTEGER_FIELDS:
        if type(text := scalar(fields.get(name))) is str and re.fullmatch(INTEGER_TEXT, text):
            fields[name] = raw(int(text))
    if type(number := scalar(fields.get("id"))) is float and number.is_integer() and abs(number) < 2**53:
        fields["id"] = raw(int(number))
    if type(scalar(fields.get("model_version"))) is float:
        fields["model_version"] = raw(bytes(fields["model_version"]).decode())  # 1.10 is not 1.1
    if type(time := scalar(fields.get("time_ms"))) in (str, int, float):
        fields["time_ms"] = raw(parse_time(time, needs_zone=True))
    return fields
