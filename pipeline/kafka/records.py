"""One record batch of Kafka's as records, in pieces of a bounded size whatever the batch holds.

The usual batch goes through aiokafka's C decoder. One that is large, has gaps or is refused there is read
record by record here. A property test holds the two together.
"""

import io
import struct
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, BinaryIO, NamedTuple

from aiokafka.record.default_records import DefaultRecordBatch
from aiokafka.record.memory_records import MemoryRecords

from inferlog.agents.record import KafkaRecord, PlainRecord
from inferlog.pipeline.kafka.inflate import inflated
from inferlog.schemas.limits import MAX_MESSAGE_BYTES

HEAD = struct.Struct(">qiibIhiqqq6xi")
PIECE_BYTES = 2**19
# A larger record is not held in memory, even for its dead letter.
MAX_RECORD_BYTES = MAX_MESSAGE_BYTES + 2**20
MAX_HEADERS = 2**16
_WHOLE_BYTES = 2**21
_RECORD_BYTES = 100  # what one costs beside its value
_offset = attrgetter("offset")
_CODEC, _APPEND_TIME = 0x07, 0x08


class Head(NamedTuple):
    offset: int
    length: int  # of what follows this field
    epoch: int
    version: int
    crc: int
    flags: int
    last_delta: int
    first_ms: int
    max_ms: int
    producer: int
    records: int


class Unread(NamedTuple):
    """A record that can only become a dead letter, without its content."""

    record: PlainRecord
    why: str


# Records and their size. An empty piece lets the event loop run while a huge record is skipped.
Piece = tuple[list[KafkaRecord], int] | Unread


def read_batch(head: Head | None, batch: bytes, start: int) -> Iterator[Piece]:
    """Yield a batch's records from offset `start` on. Formats from before Kafka 0.11 have no head."""
    if head is None:
        old = [record for record in MemoryRecords(batch).next_batch() if record.offset >= start]
        yield old, sum(len(record.value or b"") + _RECORD_BYTES for record in old)
        return
    try:
        records, size = _whole(head, batch)
    except Exception:  # the plain reader knows what to make of it
        yield from plain_pieces(head, batch, start)
    else:
        yield records[max(start - head.offset, 0) :], size + _RECORD_BYTES * len(records)


def _whole(head: Head, batch: bytes) -> tuple[list[Any], int]:
    if head.records > _WHOLE_BYTES // _RECORD_BYTES or head.records != head.last_delta + 1:
        raise ValueError("many records, or gaps")
    if codec := head.flags & _CODEC:
        body = inflated(codec, batch[HEAD.size :]).read(_WHOLE_BYTES)
        changed = head._replace(flags=head.flags & ~_CODEC, length=HEAD.size - 12 + len(body))
        batch = HEAD.pack(*changed) + body
    if len(batch) >= _WHOLE_BYTES:
        raise ValueError("large")
    records = list(DefaultRecordBatch(batch))
    if [*map(_offset, records)] != [*range(head.offset, head.offset + head.records)]:
        raise ValueError("offsets out of order")
    return records, len(batch)


def plain_pieces(head: Head, batch: bytes, start: int) -> Iterator[Piece]:
    """Yield the same as `read_batch`, decoding record by record in bounded memory."""
    records: list[KafkaRecord] = []
    size, last = 0, head.offset - 1
    try:
        body: Any = io.BufferedReader(inflated(head.flags & _CODEC, batch[HEAD.size :]))
        for _ in range(head.records):
            length = _varint(body)
            data = io.BytesIO(_take(body, length if length <= MAX_RECORD_BYTES else 32))
            data.read(1)
            delta_ms, offset = _varint(data), head.offset + _varint(data)
            if not last < offset <= head.offset + head.last_delta:
                raise ValueError("offsets out of order")
            record = PlainRecord(
                offset, head.max_ms if head.flags & _APPEND_TIME else head.first_ms + delta_ms
            )
            why = None
            if length > MAX_RECORD_BYTES:
                why = f"the record has {length} bytes; the limit is {MAX_MESSAGE_BYTES}"
                for left in range(length - 32, 0, -PIECE_BYTES):
                    _take(body, min(left, PIECE_BYTES))
                    yield [], 0
            elif offset >= start and not _fill(record, data):
                why = f"the record has more than {MAX_HEADERS} headers"
            del data
            last, size = offset, size + length + _RECORD_BYTES * (1 + len(record.headers))
            if offset >= start and not why:
                records.append(record)
            if size >= PIECE_BYTES or why:
                yield records, size
                records, size = [], 0
            if offset >= start and why:
                yield Unread(record, why)
    except Exception as error:  # each codec has errors of its own
        # The checksum held, so Kafka has it this way, and asking again would not help.
        yield records, size
        end = head.offset + head.last_delta
        if (first := max(last + 1, start)) <= end:
            why = f"Kafka's batch can't be read from here up to offset {end} ({type(error).__name__})"
            yield Unread(PlainRecord(first, head.max_ms), why)
    else:
        yield records, size


def _fill(record: PlainRecord, data: BinaryIO) -> bool:
    key, value, count = _bytes(data), _bytes(data), _varint(data)
    if count > MAX_HEADERS:
        return False
    record.key, record.value = key, value
    # Kafka doesn't check that a name is UTF-8.
    record.headers = [((_bytes(data) or b"").decode(errors="replace"), _bytes(data)) for _ in range(count)]
    return True


def _varint(data: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = data.read(1)[0]
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number >> 1 ^ -(number & 1)
    raise ValueError("a varint is too long")


def _bytes(data: BinaryIO) -> bytes | None:
    return None if (size := _varint(data)) < 0 else _take(data, size)


def _take(data: BinaryIO, size: int) -> bytes:
    if not 0 <= size <= MAX_RECORD_BYTES or len(found := data.read(size)) < size:
        raise EOFError
    return found
