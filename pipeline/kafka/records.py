"""Turns the bytes of a fetch into committed records, in pieces of a bounded size whatever a batch holds.

The usual batch goes through aiokafka's C decoder. One that is large, has gaps or is refused there is read
record by record here. A property test holds the two together.
"""

import io
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, BinaryIO, Literal, NamedTuple, cast

import cramjam
import google_crc32c
import lz4.frame
import zstandard
from aiokafka import TopicPartition
from aiokafka.record.default_records import DefaultRecordBatch
from aiokafka.record.memory_records import MemoryRecords
from isal import igzip

from inferlog.agents.record import KafkaRecord, PlainRecord
from inferlog.pipeline.errors import Stop
from inferlog.schemas.inflate import PieceStream
from inferlog.schemas.journal.commit_pb2 import Epoch
from inferlog.schemas.limits import MAX_MESSAGE_BYTES

_XERIAL_MAGIC = b"\x82SNAPPY\0"
# Snappy's blocks are inflated at once up to this size. Its compressors look back 64 KiB at most.
_SNAPPY_BLOCK_BYTES = 8 * 2**20
_SNAPPY_WINDOW = 2**20
HEAD = struct.Struct(">qiibIhiqqq6xi")
PIECE_BYTES = 2**19
# Smaller batches are joined up to this size, as slices of 512 KiB would cost the worker 6 to 13% more.
_JOINED_BYTES = 2**21
# A larger record is not held in memory, even for its dead letter.
MAX_RECORD_BYTES = MAX_MESSAGE_BYTES + 2**20
MAX_HEADERS = 2**16
_WHOLE_BYTES = 2**21
_RECORD_BYTES = 100  # what one costs beside its value
_offset = attrgetter("offset")
_CODEC, _APPEND_TIME = 0x07, 0x08
_FRONT = struct.Struct(">qi4xb")
_BEFORE_LENGTH_COUNTS, _BEFORE_CRC_COUNTS = 12, 21
_TRANSACTIONAL, _CONTROL, _CLEANED = 0x10, 0x20, 0x40
_ABORT_MARKER = b"\0\0"


def _snappy_pieces(data: bytes) -> Iterator[Any]:
    """Yield decompressed data. Java frames its blocks as xerial does; librdkafka sends one bare block."""
    framed = data.startswith(_XERIAL_MAGIC)
    at = 16 if framed else 0
    while at < len(data):
        size = struct.unpack_from(">I", data, at)[0] if framed else len(data)
        at += 4 * framed
        block, at = data[at : at + size], at + size
        if cramjam.snappy.decompress_raw_len(block) <= _SNAPPY_BLOCK_BYTES:
            yield cramjam.snappy.decompress_raw(block)
        else:
            yield from _large_snappy_block(block)


def _large_snappy_block(block: bytes) -> Iterator[bytes]:
    """Decompress a block in pieces. Libraries do it only at once, which can take 20 times its size."""
    at, output = next(n for n, byte in enumerate(block, 1) if byte < 0x80), bytearray()
    while at < len(block):
        kind, size = block[at] & 3, (block[at] >> 2) + 1
        width = (max(size - 60, 0), 1, 2, 4)[kind]
        number = int.from_bytes(block[at + 1 : at + 1 + width], "little")
        if kind == 1:
            size, number = (size - 1 & 7) + 4, block[at] >> 5 << 8 | number
        at += 1 + width
        if kind == 0:
            size = number + 1 if width else size
            output += block[at : at + size]
            at += size
        elif not 0 < number <= len(output):
            raise ValueError("a snappy block looks back too far")
        else:
            start = len(output) - number
            output += (output[start : start + size] * (size // number + 1))[:size]
        if len(output) > 2 * _SNAPPY_WINDOW:
            yield bytes(output[:-_SNAPPY_WINDOW])
            del output[:-_SNAPPY_WINDOW]
    yield bytes(output)


_CODECS: dict[int, Callable[[bytes], Any]] = {
    0: io.BytesIO,
    1: lambda data: igzip.GzipFile(fileobj=io.BytesIO(data)),
    2: lambda data: io.BufferedReader(PieceStream(_snappy_pieces(data))),
    3: lambda data: lz4.frame.open(io.BytesIO(data)),
    4: lambda data: zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True),
}


def inflated(codec: int, data: bytes) -> BinaryIO:
    """Return a stream of the decompressed data. Reading damaged data raises each library's own error."""
    return cast(BinaryIO, _CODECS[codec](data))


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


class Damaged(Stop):
    """A batch failed its checksum. Another try, or another broker, may send it whole."""


@dataclass
class Fetched:
    """A partition's committed batches, still compressed, from offset `start` up to `end`."""

    start: int
    end: int
    batches: list[tuple[Head | None, bytes]] = field(default_factory=list)
    epochs: Sequence[Epoch] = ()  # the leader epochs met up to `end`
    jump: Literal["expired", "truncated"] | None = None  # why the log goes on at `end`, with no records
    caught_up_ms: int = 0  # a moment at which the partition had no more

    def slices(self) -> Iterator[Piece]:
        """Yield the records in pieces of about 2 MiB at most: small batches are joined, large ones split."""
        records: list[KafkaRecord] = []
        size = 0
        self.batches.reverse()
        while self.batches:
            for piece in read_batch(*self.batches.pop(), self.start):
                if not isinstance(piece, Unread):
                    records += piece[0]
                    size += piece[1]
                if (
                    isinstance(piece, Unread)
                    or size >= _JOINED_BYTES
                    or piece[1] >= PIECE_BYTES
                    or not piece[0]
                ):
                    yield records, size
                    records, size = [], 0
                if isinstance(piece, Unread):
                    yield piece
        if records:
            yield records, size


def checked_batches(key: TopicPartition, data: bytes, start: int) -> Iterator[tuple[Head | None, bytes, int]]:
    """Yield each batch's head, bytes and next offset. A fetch can end in a partial one, which is skipped."""
    at = 0
    while at + _FRONT.size <= len(data):
        offset, length, version = _FRONT.unpack_from(data, at)
        batch = data[at : (at := at + _BEFORE_LENGTH_COUNTS + max(length, 0))]
        if at > len(data):
            return
        head = Head._make(HEAD.unpack_from(batch)) if version == 2 and len(batch) >= HEAD.size else None
        # aiokafka's own CRC-32C is ten times as slow.
        if not (
            google_crc32c.value(batch[_BEFORE_CRC_COUNTS:]) == head.crc
            if head
            else _old_checksum_holds(batch)
        ):
            raise Damaged(f"Kafka sent damaged data for {key.topic}/{key.partition} at offset {start}")
        start = max(start, offset + (head.last_delta if head else 0) + 1)
        yield head, batch, start


def _old_checksum_holds(batch: bytes) -> bool:
    """Return whether the checksum holds for a batch in a format from before Kafka 0.11."""
    return len(batch) >= 26 and batch[16] < 2 and zlib.crc32(batch[16:]).to_bytes(4) == batch[12:16]


def epoch_of(head: Head) -> Epoch:
    """Return a batch's leader epoch. Its time is left out if compaction may have changed it."""
    untouched = head.records == head.last_delta + 1 and not head.flags & _CLEANED
    return Epoch(number=head.epoch, start_offset=head.offset, batch_ms=head.max_ms if untouched else 0)


def committed_batches(
    key: TopicPartition, data: bytes, aborted: Sequence[Sequence[int]], start: int
) -> Fetched:
    """Return the batches without markers and `aborted` transactions, each a (producer, first offset)."""
    waiting = sorted(aborted, key=lambda transaction: -transaction[1])
    aborting: set[int] = set()
    epochs: list[Epoch] = []
    fetched, number = Fetched(start, start, epochs=epochs), -1
    for head, batch, fetched.end in checked_batches(key, data, start):
        if head and head.epoch > number:
            epochs.append(epoch_of(head))
            number = head.epoch
        while waiting and waiting[-1][1] < fetched.end:
            aborting.add(waiting.pop()[0])
        if head and head.flags & _CONTROL:
            markers = (piece[0] for piece in read_batch(head, batch, 0) if not isinstance(piece, Unread))
            if any((marker.key or b"")[2:4] == _ABORT_MARKER for some in markers for marker in some):
                aborting.discard(head.producer)
        elif not (head and head.flags & _TRANSACTIONAL and head.producer in aborting):
            fetched.batches.append((head, batch))
    return fetched
