"""The label: what a call's right answer turned out to be."""

from codecs import BOM_UTF8
from datetime import datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from inferlog.schemas.calls.times import MAX_TIME_MS
from inferlog.schemas.errors import DataError
from inferlog.schemas.json_text import check_text
from inferlog.schemas.limits import MAX_ROWS
from inferlog.schemas.messages.event import Name
from inferlog.schemas.messages.wrapping import check_not_nested, unwrapped

MAX_LABEL_BYTES = 2**20
# From 2017 to 2096. Read as milliseconds, such a correction would lose to the label that it corrects.
_SECONDS = range(1_500_000_000, 4_000_000_000)
_Ms = Annotated[int, Meta(ge=0, le=MAX_TIME_MS)] | Annotated[float, Meta(ge=0, le=MAX_TIME_MS)]


class Label(msgspec.Struct, omit_defaults=True, gc=False):
    """The right answer to a call, or to one row of it. A label of null withdraws the earlier ones."""

    model: Name
    id: Annotated[str, Meta(min_length=1)] | int | float
    label: Any
    row: Annotated[int, Meta(ge=0, lt=MAX_ROWS)] | None = None
    time_ms: _Ms | Annotated[datetime, Meta(tz=True)] | None = None


class StoredLabel(msgspec.Struct, omit_defaults=True, gc=False):
    """A line below labels/. It is also a message that can be sent again."""

    model: str
    id: str
    label: Any
    row: int | None = None
    # Of two labels for one row, the greater in these three, in this order, is the later.
    time_ms: int | None = None
    kafka_ms: int | None = None
    offset: int | None = None


# Not strict, since protobuf's JSON writes every int64 as a string.
_decode = msgspec.json.Decoder(Label, strict=False).decode
_split_list = msgspec.json.Decoder(list[msgspec.Raw]).decode
_split_lines = msgspec.json.Decoder(msgspec.Raw).decode_lines
decode_stored = msgspec.json.Decoder(StoredLabel).decode
_encode = msgspec.json.Encoder().encode


def decode_label(value: bytes) -> StoredLabel:
    value = unwrapped(value)
    if len(value) > MAX_LABEL_BYTES:
        raise DataError(f"the label has {len(value)} bytes; the limit is {MAX_LABEL_BYTES}")
    check_text(value)
    try:
        return checked(_decode(value))
    except msgspec.ValidationError:
        check_not_nested(value)
        raise


def decode_labels(body: bytes) -> list[StoredLabel]:
    """One label, a list of them, or one a line."""
    check_text(body := body.removeprefix(BOM_UTF8))
    labels: list[StoredLabel] = []
    try:
        is_list = body.lstrip().startswith(b"[")
        for part in _split_list(body) if is_list else _split_lines(body):
            labels.append(decode_label(bytes(part)))
    except (DataError, msgspec.DecodeError) as error:
        raise DataError(f"label {len(labels) + 1}: {error}") from None
    if not (labels or is_list):
        raise DataError("the body is empty")
    return labels


def checked(label: Label) -> StoredLabel:
    """With the id as text and the time in whole milliseconds."""
    key, time = label.id, label.time_ms
    if isinstance(key, float):  # as pandas writes a column of integers that has a gap
        if not (key.is_integer() and abs(key) < 2**53):
            raise DataError("the id is a fraction, or a number that may have been rounded; send it as text")
        key = int(key)
    if isinstance(time, datetime):
        time = round(time.timestamp() * 1000)
    time_ms = None if time is None else int(time)
    if time_ms is not None and (time_ms < 0 or time_ms in _SECONDS):
        raise DataError("the time is before March 1970: time_ms must be in milliseconds, not seconds")
    return StoredLabel(label.model, str(key), label.label, label.row, time_ms)


def encode_label(label: StoredLabel) -> bytes:
    return _encode(label) + b"\n"
