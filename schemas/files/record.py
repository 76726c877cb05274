"""SageMaker's Record message, to and from rows whose arrays are still bytes.

The protobuf library copies floats one at a time. Here the values are spliced in whole, and a property
test holds the result to the library's bytes.
"""

import functools
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np
from google.protobuf.message import DecodeError

from inferlog.schemas.errors import DataError
from inferlog.schemas.files import record_pb2
from inferlog.schemas.files.recordio import around, frame
from inferlog.schemas.limits import MAX_DIMENSIONS
from inferlog.schemas.tensor import Array, ValueType

VALUE_TAGS: dict[ValueType, bytes] = {"float32": b"\x12", "float64": b"\x1a", "int32": b"\x3a"}
DTYPES = {name: np.dtype(name).newbyteorder("<") for name in VALUE_TAGS}
FEATURES, LABEL, UID, METADATA = b"\x0a", b"\x12", b"\x1a", b"\x22"
VALUES, KEYS, SHAPE = b"\x0a", b"\x12", b"\x1a"
ENTRY_KEY = b"\x0a\x06values"


class RawTensor(msgspec.Struct, gc=False):
    """A tensor whose three arrays are each the content of a packed protobuf field."""

    value_type: ValueType
    values: bytes
    keys: bytes = b""
    shape: bytes = b""


class Row(msgspec.Struct, gc=False):
    features: RawTensor
    label: RawTensor | None = None
    uid: str | None = None
    metadata: str | None = None


class Layout(NamedTuple):
    """A frame's bytes apart from its values, keys, label and texts, which follow in this order."""

    head: bytes
    before_keys: bytes
    before_label: bytes
    padding: bytes


def encode_row(row: Row) -> bytes:
    """Return the row as one record in its recordIO frame."""
    features, label = row.features, row.label
    texts = b"" if row.uid is None else text_field(UID, row.uid)
    if row.metadata is not None:
        texts += text_field(METADATA, row.metadata)
    label_type, label_values = None, b""
    if label is not None:
        if label.keys or label.shape:
            return frame(*_entry(FEATURES, features), *_entry(LABEL, label), texts)
        label_type, label_values = label.value_type, label.values
    values, keys = features.values, features.keys
    head, before_keys, before_label, padding = layout(
        features.value_type, features.shape, label_type, len(values), len(keys), len(label_values), len(texts)
    )
    return b"".join((head, values, before_keys, keys, before_label, label_values, texts, padding))


@functools.lru_cache(maxsize=4096)
def layout(
    value_type: ValueType,
    shape: bytes,
    label_type: ValueType | None,
    values: int,
    keys: int,
    label: int,
    texts: int,
) -> Layout:
    """Return the fixed bytes for rows whose parts have these sizes, so that one join encodes such a row."""
    head, before_keys, before_label = _entry_layout(FEATURES, value_type, values, keys, shape)
    if label_type:
        before_label += _entry_layout(LABEL, label_type, label, 0, b"")[0]
    header, padding = around(len(head) + values + len(before_keys) + keys + len(before_label) + label + texts)
    return Layout(header + head, before_keys, before_label, padding)


def _entry(tag: bytes, tensor: RawTensor) -> tuple[bytes, ...]:
    values, keys = tensor.values, tensor.keys
    head, before_keys, tail = _entry_layout(tag, tensor.value_type, len(values), len(keys), tensor.shape)
    return head, values, before_keys, keys, tail


def _entry_layout(
    tag: bytes, value_type: ValueType, values: int, keys: int, shape: bytes
) -> tuple[bytes, ...]:
    """Return the bytes of a map entry before its values, before its keys, and after them."""
    head = VALUES + varint(values) if values else b""
    before_keys = KEYS + varint(keys) if keys else b""
    tail = SHAPE + varint(len(shape)) + shape if shape else b""
    rest = values + len(before_keys) + keys + len(tail)
    head = VALUE_TAGS[value_type] + varint(len(head) + rest) + head
    head = ENTRY_KEY + b"\x12" + varint(len(head) + rest) + head
    return tag + varint(len(head) + rest) + head, before_keys, tail


def text_field(tag: bytes, text: str | None) -> bytes:
    if text is None:
        return b""
    data = text.encode()
    return tag + varint(len(data)) + data


def encode_values(values: Sequence[float] | Array, value_type: ValueType) -> bytes:
    """Return the values as a packed field. Floats round or overflow; int32 takes only exact values."""
    if value_type == "float32" and isinstance(values, list):
        try:
            return _float32s(len(values))(*values)
        except OverflowError:
            pass
    array = convert(np.asarray(values), value_type).ravel()
    if value_type == "int32":
        # In parts, since a list of integers takes ten times the array's memory.
        parts = (array[start : start + 2**16] for start in range(0, len(array), 2**16))
        return b"".join(varints(part.astype(np.uint64).tolist()) for part in parts)
    return array.tobytes()


@functools.lru_cache(maxsize=1024)
def _float32s(count: int) -> Callable[..., bytes]:
    # The machine's own order takes a quicker way through struct than the same order asked for by name.
    return struct.Struct(f"{'@' if sys.byteorder == 'little' else '<'}{count}f").pack


def convert(array: Array, value_type: ValueType) -> Array:
    """Return the array in a record's value type, little-endian."""
    if array.dtype == DTYPES[value_type]:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(DTYPES[value_type])
    if value_type == "int32" and not np.array_equal(converted, array):
        raise DataError("an int32 tensor takes only whole numbers from -2147483648 to 2147483647")
    return converted


def decode_values(data: bytes, value_type: ValueType) -> Array:
    if value_type == "int32":
        return decode_varints(data).astype(np.int32)
    dtype = DTYPES[value_type]
    if len(data) % dtype.itemsize:
        raise DataError(f"{len(data)} bytes are no whole number of {value_type} values")
    return np.frombuffer(data, dtype)


@functools.lru_cache(maxsize=64)
def decode_shape(data: bytes) -> tuple[int, ...]:
    shape = decode_varints(data)
    if len(shape) > MAX_DIMENSIONS:
        raise DataError(f"the shape has {len(shape)} dimensions; the limit is {MAX_DIMENSIONS}")
    return tuple(shape.tolist())


def decode_row(payload: bytes) -> Row:
    try:
        view = record_pb2.RecordView.FromString(payload)
        view.DiscardUnknownFields()
        if view.ByteSize() != len(payload):
            # Protobuf also allows an array unpacked or in pieces; the library puts it in one piece.
            whole = record_pb2.Record.FromString(payload).SerializeToString()
            view = record_pb2.RecordView.FromString(whole)
    except DecodeError:
        raise DataError("the payload is not a Record message") from None
    label = view.label
    return Row(
        _only_tensor(view.features, "features"),
        _only_tensor(label, "label") if label else None,
        _utf8(view.uid) if view.HasField("uid") else None,
        _utf8(view.metadata) if view.HasField("metadata") else None,
    )


def _only_tensor(entries: Any, what: str) -> RawTensor:
    if len(entries) == 1 and (entry := entries[0]).key == "values":
        value = entry.value
        if value_type := value.WhichOneof("value"):
            tensor = getattr(value, value_type)
            return RawTensor(cast(ValueType, value_type), tensor.values, tensor.keys, tensor.shape)
    raise DataError(f'expected the record\'s {what} to be one numeric tensor named "values"')


def _utf8(text: str | bytes) -> str:
    if isinstance(text, bytes):  # proto2 hands back a string that is not UTF-8 as bytes
        raise DataError("the record's uid or metadata is not UTF-8")
    return text


@functools.lru_cache(maxsize=4096)
def varint(number: int) -> bytes:
    return varints([number])


def varints(numbers: Sequence[int]) -> bytes:
    """Return the numbers as varints, one after the other. Raises ValueError if one doesn't fit."""
    field, start = record_pb2.Int32Tensor(keys=numbers).SerializeToString(), 2
    while field and field[start - 1] >= 0x80:  # past the tag and the length
        start += 1
    return field[start:]


def varint_rows(numbers: Array, offsets: Array) -> tuple[bytes, Array]:
    """Return the varints of many rows, and where each row starts in them. A negative one takes ten bytes.

    This is a fast path, about nine times as fast as calling `varints` for each row.
    """
    numbers = numbers.astype(np.uint64)
    longest = len(varint(int(numbers.max(initial=0))))
    octets = np.empty((len(numbers), longest), np.uint8)
    used = np.ones(octets.shape, bool)
    lengths = np.ones(len(numbers) + 1, np.uint8)
    lengths[0] = 0
    for index in range(longest - 1):
        low = numbers.astype(np.uint8)
        numbers >>= np.uint64(7)
        used[:, index + 1] = more = numbers != 0
        lengths[1:] += more
        octets[:, index] = low | (more.view(np.uint8) * np.uint8(0x80))
    octets[:, -1] = numbers
    return octets[used].tobytes(), lengths.cumsum(dtype=np.int64)[offsets]


def decode_varints(data: bytes) -> Array:
    try:
        tensor = record_pb2.Int32Tensor.FromString(b"\x12" + varint(len(data)) + data)
    except DecodeError:
        raise DataError("a packed integer is damaged") from None
    return np.array(tensor.keys, np.uint64)
