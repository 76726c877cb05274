"""Blocks of records to and from arrays.

`scan` finds the fields of many records at once: each step along the message is one NumPy call for all.
It knows only the order in which protobuf libraries write a Record. The library itself rewrites any other
into that order, and a property test holds the result to what the library reads.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from inferlog.schemas.errors import DataError
from inferlog.schemas.files import record
from inferlog.schemas.files.record import decode_varints, varint, varint_rows
from inferlog.schemas.files.recordio import HEADER_BYTES, MAX_PAYLOAD, Frames, payload
from inferlog.schemas.tensor import Array, ValueType

_ENTRY_KEY = np.frombuffer(record.ENTRY_KEY, np.uint8)
_ENTRY_VALUE = 0x12
_VALUE_TAGS = [tag[0] for tag in record.VALUE_TAGS.values()]
MAX_WIDTH = 2**63 - 1  # SciPy's indices are signed
_TYPES = {tag[0]: name for name, tag in record.VALUE_TAGS.items()}


class Spans(NamedTuple):
    """One field's content in each record. Where the field is absent, the span is empty."""

    present: Array
    start: Array
    stop: Array

    def pieces(self, data: bytes) -> list[bytes]:
        return [data[start:stop] for start, stop in zip(self.start.tolist(), self.stop.tolist(), strict=True)]

    def joined(self, data: bytes) -> Array:
        """Return the spans' bytes, one after the other, in memory of their own."""
        sizes = self.stop - self.start
        if (sizes == sizes[0]).all():
            windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(data, np.uint8), int(sizes[0]))
            return np.ravel(windows[self.start])
        return np.frombuffer(bytearray().join(self.pieces(data)), np.uint8)


class TensorSpans(NamedTuple):
    tag: Array  # of the value's type; 0 where there is no tensor
    values: Spans
    keys: Spans
    shape: Spans


class Scan(NamedTuple):
    data: bytes
    features: TensorSpans
    label: TensorSpans
    uid: Spans
    metadata: Spans


def scan(frames: Frames, name: str) -> Scan:
    lengths_tops = np.frombuffer(frames.data, np.uint8)[np.array(frames.bounds[:-1]) + HEADER_BYTES - 1]
    if lengths_tops.max() <= MAX_PAYLOAD >> 24:  # no record is multipart
        found, usual = _scan(frames.data, frames.bounds)
        if usual.all():
            return found
    rewritten = []
    for start in frames.bounds[:-1]:
        try:
            rewritten.append(record.encode_row(record.decode_row(payload(frames.data, start))))
        except DataError as error:
            raise DataError(f"{name}: byte {frames.base + start}: {error}") from None
    return _scan(b"".join(rewritten), [0, *itertools.accumulate(map(len, rewritten))])[0]


def _scan(data: bytes, bounds: list[int]) -> tuple[Scan, Array]:
    """Return the fields, and which records have the usual order. The spans of the others mean nothing."""
    octets = np.frombuffer(data, np.uint8)
    at = np.array(bounds[:-1]) + HEADER_BYTES
    end = at + np.frombuffer(data, "<u4", bounds[-1] // 4)[at // 4 - 1]
    entry = _field(octets, record.FEATURES[0], at, end)
    features, usual = _tensor(octets, entry)
    entry = _field(octets, record.LABEL[0], entry.stop, end)
    label, usual_label = _tensor(octets, entry)
    uid = _field(octets, record.UID[0], entry.stop, end)
    metadata = _field(octets, record.METADATA[0], uid.stop, end)
    usual &= (usual_label | ~entry.present) & (metadata.stop == end)
    return Scan(data, features, label, uid, metadata), usual


def _tensor(octets: Array, entry: Spans) -> tuple[TensorSpans, Array]:
    end = entry.stop
    key = octets.take(entry.start[:, None] + np.arange(len(_ENTRY_KEY)), mode="clip")
    value = _field(octets, _ENTRY_VALUE, np.minimum(entry.start + len(_ENTRY_KEY), end), end)
    tag = octets.take(value.start, mode="clip") * value.present
    tensor = _field(octets, tag, value.start, end)
    values = _field(octets, record.VALUES[0], tensor.start, end)
    keys = _field(octets, record.KEYS[0], values.stop, end)
    shape = _field(octets, record.SHAPE[0], keys.stop, end)
    usual = (key.view(np.uint64)[:, 0] == _ENTRY_KEY.view(np.uint64)) & tensor.present
    usual &= np.isin(tag, _VALUE_TAGS) & (value.stop == end) & (tensor.stop == end) & (shape.stop == end)
    return TensorSpans(tag, values, keys, shape), usual


def _field(octets: Array, tag: int | Array, at: Array, end: Array) -> Spans:
    """Return the length-delimited field at `at`, in the records where it has this tag."""
    present = (at < end) & (octets.take(at, mode="clip") == tag)
    start, size, more = at + present, np.zeros_like(at), present
    for shift in range(0, 35, 7):
        if not more.any():
            break
        octet = octets.take(start, mode="clip") * more
        size |= (octet & 0x7F).astype(np.int64) << shift
        start, more = start + more, octet >= 0x80
    # A length of more than five bytes ends past any record, which makes the record unusual.
    return Spans(present, start, start + size + more * 2**35)


class Form(NamedTuple):
    """What all rows of a training set must have in common."""

    value_type: ValueType
    width: int
    sparse: bool
    label_type: ValueType | None
    label_width: int

    def __str__(self) -> str:
        label = f"a label of {self.label_width} {self.label_type}" if self.label_width else "no label"
        return f"{'sparse' if self.sparse else 'dense'} {self.value_type} of width {self.width} with {label}"


class Ragged(NamedTuple):
    """Rows of any lengths: row i is flat[offsets[i]:offsets[i + 1]]."""

    flat: Array
    offsets: Array

    @classmethod
    def of(cls, matrix: Array) -> "Ragged":
        return cls(matrix.ravel(), np.arange(len(matrix) + 1) * matrix.shape[1])

    def rows_with(self, wanted: Array) -> Array:
        """Return the row of each value that a mask over `flat` selects."""
        return np.searchsorted(self.offsets, np.flatnonzero(wanted), "right") - 1


@dataclass(frozen=True)
class Location:
    """Where a block's records are in their shard, so that an error can name the byte."""

    name: str
    frames: Frames

    def __len__(self) -> int:
        return len(self.frames.bounds) - 1

    def error(self, row: int, cause: object) -> DataError:
        return DataError(f"{self.name}: byte {self.frames.base + self.frames.bounds[row]}: {cause}")

    def refuse(self, rows: Array, cause: str) -> None:
        """Raise for the first of these rows, given by number or as a mask."""
        if len(rows := np.flatnonzero(rows) if rows.dtype == bool else rows):
            raise self.error(rows[0], cause)


@dataclass(frozen=True)
class Block:
    location: Location
    form: Form
    values: Ragged
    keys: Array  # one per value if sparse, and else none
    labels: Array  # rows by label_width
    _scan: Scan

    def has_matrices(self) -> bool:
        """Return whether any row's shape has several dimensions."""
        return bool(_varint_counts(self.location, self._scan.data, self._scan.features.shape).max() > 1)

    def uids(self) -> list[str | None]:
        return self._texts(self._scan.uid)

    def metadata(self) -> list[str | None]:
        return self._texts(self._scan.metadata)

    def _texts(self, spans: Spans) -> list[str | None]:
        texts: list[str | None] = [None] * len(self.location)
        if spans.present.any():
            pieces = spans.pieces(self._scan.data)
            for row in np.flatnonzero(spans.present).tolist():
                try:
                    texts[row] = pieces[row].decode()
                except UnicodeDecodeError:
                    raise self.location.error(row, "the record's uid or metadata is not UTF-8") from None
        return texts


def decode_block(frames: Frames, name: str, form: Form | None = None) -> Block:
    """Return the records as arrays. Raises DataError unless all rows have `form`, or the first row's."""
    location, found = Location(name, frames), scan(frames, name)
    data, features, label = found.data, found.features, found.label
    location.refuse(label.keys.stop > label.keys.start, "the label is sparse")
    counts = _counts(location, data, features.values, features.tag)
    label_counts = _counts(location, data, label.values, label.tag)
    key_counts = _varint_counts(location, data, features.keys)
    shaped = features.shape.stop > features.shape.start
    location.refuse((key_counts > 0) & ~shaped, "a sparse row has no shape")
    sparse = shaped & ((key_counts > 0) | (counts == 0))
    widths = np.where(shaped, _widths(location, data, features.shape), counts) if shaped.any() else counts
    location.refuse(sparse & (key_counts != counts), "a sparse row has not one key for each value")
    location.refuse(
        ~sparse & (widths != counts), "a dense row has not the number of values that its shape says"
    )

    forms = np.stack([features.tag, widths, sparse, label.tag * (label_counts > 0), label_counts], axis=1)
    form = form or _form(forms[0])
    for row in (0, int((forms != forms[0]).any(axis=1).argmax())):
        if _form(forms[row]) != form:
            raise location.error(row, f"the row is {_form(forms[row])}; those before it are {form}")

    values = Ragged(_values(location, data, features.values, form.value_type), np.append(0, counts.cumsum()))
    keys = _varints(location, data, features.keys)
    location.refuse(values.rows_with(keys >= form.width), f"a key is not below the width, {form.width}")
    labels = _values(location, data, label.values, form.label_type or "float32")
    return Block(location, form, values, keys, labels.reshape(len(location), form.label_width), found)


def _form(numbers: Array) -> Form:
    tag, width, sparse, label_tag, label_width = numbers.tolist()
    return Form(_TYPES[tag], width, bool(sparse), _TYPES.get(label_tag), label_width)


def _counts(location: Location, data: bytes, spans: Spans, tags: Array) -> Array:
    counts, rest = np.divmod(
        spans.stop - spans.start, np.where(tags == record.VALUE_TAGS["float64"][0], 8, 4)
    )
    integers = tags == record.VALUE_TAGS["int32"][0]
    location.refuse((rest > 0) & ~integers, "the bytes of a tensor are no whole number of values")
    if integers.any():
        only = spans._replace(stop=np.where(integers, spans.stop, spans.start))
        return np.where(integers, _varint_counts(location, data, only), counts)
    return counts


def _varint_counts(location: Location, data: bytes, spans: Spans) -> Array:
    sizes = spans.stop - spans.start
    counts = np.zeros_like(sizes)
    if len(rows := np.flatnonzero(sizes)):
        last, ends = spans.joined(data) < 0x80, sizes.cumsum()[rows]
        location.refuse(rows[~last[ends - 1]], "a packed integer is damaged")
        counts[rows] = np.add.reduceat(last, ends - sizes[rows], dtype=np.int32)
    return counts


def _widths(location: Location, data: bytes, shapes: Spans) -> Array:
    pieces, widths = shapes.pieces(data), {}
    for shape in dict.fromkeys(pieces):
        try:
            widths[shape] = math.prod(record.decode_shape(shape))
            if widths[shape] > MAX_WIDTH:
                raise DataError(f"the row is wider than an array's limit of {MAX_WIDTH}")
        except DataError as error:
            raise location.error(pieces.index(shape), error) from None
    return np.array([widths[shape] for shape in pieces], np.int64)


def _varints(location: Location, data: bytes, spans: Spans) -> Array:
    try:
        return decode_varints(spans.joined(data).tobytes())
    except DataError:
        for row, piece in enumerate(spans.pieces(data)):
            try:
                decode_varints(piece)
            except DataError as error:
                raise location.error(row, error) from None
        raise


def _values(location: Location, data: bytes, spans: Spans, value_type: ValueType) -> Array:
    if value_type == "int32":
        return _varints(location, data, spans).astype(np.int32)
    return spans.joined(data).view(record.DTYPES[value_type])


def encode_block(
    form: Form,
    values: Ragged,
    keys: Array | None,
    labels: Array | None,
    uids: Sequence[str | None] | None = None,
    metadata: str | list[str] | None = None,
) -> bytes:
    """Return the framed records of many rows. Values are converted at once, and each row takes a slice."""
    nothing: Iterable[Any] = itertools.repeat(b"")
    value_pieces = _value_pieces(values, form.value_type)
    key_pieces = nothing if keys is None else _pieces(*varint_rows(keys, values.offsets))
    label_pieces = nothing if labels is None else _value_pieces(Ragged.of(labels), form.label_type or "int32")
    uid_fields = nothing if uids is None else (record.text_field(record.UID, uid) for uid in uids)
    metadata_of = functools.cache(functools.partial(record.text_field, record.METADATA))
    notes = (
        map(metadata_of, metadata) if isinstance(metadata, list) else itertools.repeat(metadata_of(metadata))
    )
    layout: Callable[[int, int, int, int], record.Layout] = functools.partial(
        record.layout, form.value_type, varint(form.width) if form.sparse else b"", form.label_type
    )
    parts: list[bytes | memoryview] = []
    rows = zip(value_pieces, key_pieces, label_pieces, uid_fields, notes, strict=False)
    for value, key, label, uid, metadata_field in rows:
        head, before_keys, before_label, padding = layout(
            len(value), len(key), len(label), len(uid) + len(metadata_field)
        )
        parts += head, value, before_keys, key, before_label, label, uid, metadata_field, padding
    return b"".join(parts)


def encode_alike(form: Form, values: Array, labels: Array | None, uids: Array, metadata: str | None) -> Array:
    """Encode as `encode_block` does, for dense floats and ids of one length. Return a row of bytes each."""
    note = record.text_field(record.METADATA, metadata)
    count, before_uid = len(values), record.UID + varint(uids.shape[1])

    def as_bytes(array: Array, value_type: ValueType) -> Array:
        return np.ascontiguousarray(record.convert(array, value_type)).view(np.uint8).reshape(count, -1)

    value = as_bytes(values, form.value_type)
    label = uids[:, :0] if labels is None else as_bytes(labels, form.label_type or form.value_type)
    rest = len(before_uid) + uids.shape[1] + len(note)
    head, before_keys, before_label, padding = record.layout(
        form.value_type, b"", form.label_type, value.shape[1], 0, label.shape[1], rest
    )
    parts = head, value, before_keys + before_label, label, before_uid, uids, note + padding
    arrays = (np.frombuffer(part, np.uint8) if isinstance(part, bytes) else part for part in parts)
    return np.hstack([np.broadcast_to(part, (count, part.shape[-1])) for part in arrays])


def _value_pieces(values: Ragged, value_type: ValueType) -> list[memoryview]:
    flat = np.ascontiguousarray(record.convert(values.flat, value_type))
    if value_type == "int32":
        return _pieces(*varint_rows(flat, values.offsets))
    return _pieces(flat.view(np.uint8).data, values.offsets.astype(np.int64) * flat.itemsize)


def _pieces(data: bytes | memoryview, offsets: Array) -> list[memoryview]:
    view = memoryview(data)
    return [view[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]
