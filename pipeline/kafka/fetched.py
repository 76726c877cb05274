"""What one fetch brought for one partition: checked, without aborted transactions, and not yet inflated."""

import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import google_crc32c
from aiokafka import TopicPartition

from inferlog.agents.contract import KafkaRecord
from inferlog.pipeline.errors import Stop
from inferlog.pipeline.kafka.records import HEAD, PIECE_BYTES, Head, Piece, Unread, read_batch
from inferlog.schemas.journal.commit_pb2 import Epoch

_FRONT = struct.Struct(">qi4xb")
_BEFORE_LENGTH_COUNTS, _BEFORE_CRC_COUNTS = 12, 21
_TRANSACTIONAL, _CONTROL, _CLEANED = 0x10, 0x20, 0x40
_ABORT_MARKER = b"\0\0"


class Damaged(Stop):
    """A batch failed its checksum. Another try, or another broker, may send it whole."""


@dataclass
class Fetched:
    """The offsets from `start` up to `end`, gaps and all."""

    start: int
    end: int
    batches: list[tuple[Head | None, bytes]] = field(default_factory=list)
    epochs: Sequence[Epoch] = ()  # the leader epochs met up to `end`
    jump: Literal["expired", "truncated"] | None = None  # why the log goes on at `end`, with no records
    caught_up_ms: int = 0  # a moment at which the partition had no more

    def slices(self) -> Iterator[Piece]:
        """Yield the records in pieces of about 512 KiB, joining small batches and splitting large ones."""
        records: list[KafkaRecord] = []
        size = 0
        self.batches.reverse()
        while self.batches:
            for piece in read_batch(*self.batches.pop(), self.start):
                if not isinstance(piece, Unread):
                    records += piece[0]
                    size += piece[1]
                if isinstance(piece, Unread) or size >= PIECE_BYTES or not piece[0]:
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
