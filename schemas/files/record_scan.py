"""Finds the fields of many records at once: each step along the message is one NumPy call for all of them.

It knows only the order in which protobuf libraries write a Record. The library itself rewrites any other
into that order, and a property test holds the result to what the library reads.
"""

import itertools
from typing import NamedTuple

import numpy as np

from inferlog.schemas.errors import DataError
from inferlog.schemas.files import record
from inferlog.schemas.files.recordio import HEADER_BYTES, MAX_PAYLOAD, Frames, payload
from inferlog.schemas.tensor import Array

_ENTRY_KEY = np.frombuffer(record.ENTRY_KEY, np.uint8)
_ENTRY_VALUE = 0x12
_VALUE_TAGS = [tag[0] for tag in record.VALUE_TAGS.values()]


class Spans(NamedTuple):
    """One field's content in each record. Where the field is absent, the span is empty."""

    present: Array
    start: Array
    stop: Array

    def pieces(self, data: bytes) -> list[bytes]:
        return [data[start:stop] for start, stop in zip(self.start.tolist(), self.stop.tolist(), strict=True)]

    def joined(self, data: bytes) -> Array:
        """The spans' bytes, one after the other, in memory of their own."""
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
    """The fields, and which records have the usual order. The spans of the others mean nothing."""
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
    """The length-delimited field at `at`, in the records where it has this tag."""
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
