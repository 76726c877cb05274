"""The label: what a call's right answer turned out to be."""

from codecs import BOM_UTF8
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from inferlog.schemas.calls.times import MAX_TIME_MS, parse_time
from inferlog.schemas.errors import DataError
from inferlog.schemas.json_text import check_text
from inferlog.schemas.limits import MAX_ROWS
from inferlog.schemas.messages.event import Name
from inferlog.schemas.messages.wrapping import check_not_nested, unwrapped

MAX_LABEL_BYTES = 2**20
_Ms = Annotated[int, Meta(ge=0, le=MAX_TIME_MS)] | Annotated[float, Meta(ge=0, le=MAX_TIME_MS)]
_Id = Annotated[str, Meta(min_length=1)] | int | float
_IsoTime = Annotated[str, Meta(extra_json_schema={"format": "date-time"})]


class Label(msgspec.Struct, omit_defaults=True, gc=False):
    """The right answer to a call, or to one row or item of it. A label of null withdraws the earlier ones."""

    model: Name
    id: _Id
    label: Any
    row: Annotated[int, Meta(ge=0, lt=MAX_ROWS)] | None = None
    item: _Id | None = None
    time_ms: _Ms | _IsoTime | None = None
    call_time_ms: _Ms | _IsoTime | None = None


class StoredLabel(msgspec.Struct, omit_defaults=True, gc=False):
    """A line below labels/. It is also a message that can be sent again."""

    model: str
    id: str
    label: Any
    row: int | None = None
    item: str | None = None  # the value that the row has in the model's item field; never beside `row`
    # These three, compared in this order, tell which of two labels for one row is the later.
    time_ms: int | None = None
    kafka_ms: int | None = None
    offset: int | None = None
    call_time_ms: int | None = None  # chooses among the calls that have this id; never beside `item`


# Not strict, since protobuf's JSON writes every int64 as a string.
_decode = msgspec.json.Decoder(Label, strict=False).decode
_split_list = msgspec.json.Decoder(list[msgspec.Raw]).decode
_split_lines = msgspec.json.Decoder(msgspec.Raw).decode_lines
decode_stored = msgspec.json.Decoder(StoredLabel).decode
_encode = msgspec.json.Encoder().encode


def decode_label(value: bytes) -> StoredLabel:
    """Return the label in a Kafka record's value. Raises DataError or msgspec's DecodeError."""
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
    """Return the labels in an HTTP body, which holds one label, a JSON list of them, or one per line."""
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
    """Return the label as it is stored, with its id and item as text and its times in whole milliseconds.

    A row is exact, so an item beside it is left out. An item is found by the id alone, with no call's time.
    """
    item = None if label.item is None or label.row is not None else _as_text(label.item, "item")
    time_ms = None if label.time_ms is None else parse_time(label.time_ms, needs_zone=True)
    stored = StoredLabel(label.model, _as_text(label.id, "id"), label.label, label.row, item, time_ms)
    if label.call_time_ms is not None and item is None:
        stored.call_time_ms = parse_time(label.call_time_ms, needs_zone=True)
    return stored


def _as_text(key: str | int | float, what: str) -> str:
    if isinstance(key, float):  # as pandas writes a column of integers that has a gap
        if not (key.is_integer() and abs(key) < 2**53):
            raise DataError(
                f"the {what} is a fraction, or a number that may have been rounded; send it as text"
            )
        key = int(key)
    return str(key)


def encode_label(label: StoredLabel) -> bytes:
    """Return the label as a line of JSON."""
    return _encode(label) + b"\n"
