"""The queue of one topic's messages, from the caller until Kafka confirms them. It is bounded in bytes."""

import threading
from bisect import insort_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import cast

from .halves import Keyed, partition_of, without_body

REASONS = ("queue_full", "too_large", "invalid", "closed", "unsent", "refused")
# What Python spends on each queued message besides its text.
OVERHEAD_BYTES = 64
# What it spends on the objects of a Record, its key and its headers.
_RECORD_BYTES = 400
_MAX_IN_FLIGHT = 8
# Sorting messages into batches holds the GIL, so a backlog is sorted a part at a time.
_SORT_AT_ONCE = 8192
# Called in the sender's thread, with None once Kafka has the record, or with the reason for dropping it.
OnSettled = Callable[[str | None], object]
_first = attrgetter("first")


@dataclass(frozen=True)
class Stats:
    """This process's calls so far. Each is in one of `sent`, `sampled_out`, `queued` and `dropped`."""

    sent: int
    sampled_out: int
    queued: int
    queued_bytes: int
    dropped: dict[str, int]


@dataclass(slots=True)
class Record:
    """A message with more than a value. Unless it names a partition, its key chooses one."""

    key: bytes | None
    value: bytes
    headers: Sequence[tuple[str, bytes | None]] = ()
    on_settled: OnSettled | None = None
    partition: int | None = None
    timestamp_ms: int | None = None
    may_drop_body: bool = False  # if it is half of a call, and too large for the topic
    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = len(self.key or b"") + len(self.value) + _RECORD_BYTES
        for name, value in self.headers:
            self.size += len(name) + len(value or b"")

    def __len__(self) -> int:
        return self.size


@dataclass(slots=True, eq=False)
class Batch:
    """Messages that go to Kafka in one request. Events are plain bytes, which cost a caller least."""

    first: int  # at least this many messages were accepted before any in this batch
    partition: int | None  # None if any will do
    partitions: int  # how many the topic had
    messages: list[bytes | Record] = field(default_factory=list)
    size: int = 0

    def numbered(self) -> Iterator[tuple[int, bytes | Record]]:
        return ((self.first, message) for message in self.messages)


_Queues = defaultdict[int | None, list[Batch]]


class Outbox:
    """Any thread may put and drop messages. Only the sender's thread takes, gives back and settles batches.

    Each partition has a queue of its own, so one without a leader holds up no other.
    """

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes = max_bytes
        # Held for a few additions, never for I/O. Re-entrant, since a signal handler may log.
        self._lock = threading.RLock()
        self._incoming: deque[bytes | Record] = deque()
        self._queues: _Queues = defaultdict(list)
        self._in_flight: set[Batch] = set()
        self._partitions = self._sorted = self._queued = self._sent = self._sampled_out = 0
        self._dropped = dict.fromkeys(REASONS, 0)
        self._abandoned = False
        self.details: dict[str, str] = {}  # the latest explanation of each reason for dropping
        self.accepted = self.queued_bytes = 0
        self.settled = 0  # the first so many of the accepted messages have all been sent or dropped
        self.bodies_refused = 0  # halves that were sent without their body, which Kafka found too large

    def put(self, message: bytes) -> None:
        """Queue a value with no key, for any partition."""
        # orjson's result keeps its whole work buffer, many times the size of a small message.
        self.admit(b"%b" % message, self._max_bytes)

    def put_keyed(self, record: Keyed, share: float = 1, on_settled: OnSettled | None = None) -> bool:
        """Queue a record. Return False if it was dropped, as it would fill over `share` of the queue."""
        return self.admit(Record(*record, on_settled, may_drop_body=True), self._max_bytes * share)

    def admit(self, message: bytes | Record, max_bytes: float) -> bool:
        """Queue a message unless the queue would then pass `max_bytes`, and return whether it was queued."""
        size = len(message) + OVERHEAD_BYTES
        # No call is made under the lock, so no other thread and no signal handler runs while it is held.
        with self._lock:
            if self._abandoned:
                self._dropped["closed"] += 1
                return False
            if self.queued_bytes + size > max_bytes:
                self._dropped["queue_full"] += 1
                return False
            self.queued_bytes += size
            self._queued += 1
            self.accepted += 1
            self._incoming += (message,)
        return True

    def drop(self, reason: str, detail: str) -> None:
        """Count a message that was dropped before it could be queued."""
        self.details[reason] = detail
        with self._lock:
            self._dropped[reason] += 1

    def sample_out(self) -> None:
        with self._lock:
            self._sampled_out += 1

    def has_waiting(self) -> bool:
        return bool(self._incoming) or any(self._queues.values())

    def take(self, idle: list[int], partitions: int, max_bytes: int) -> Iterator[tuple[int, Batch]]:
        """Yield each `idle` partition that has work, with its oldest batch. That counts as queued still."""
        if not partitions:
            return
        self._sort(partitions, max_bytes)
        for partition in idle:
            shared = self._queues[None] if len(self._in_flight) < _MAX_IN_FLIGHT else []
            if queues := [queue for queue in (self._queues[partition], shared) if queue]:
                queue = min(queues, key=lambda queue: queue[0].first)
                # The limit falls when Kafka refuses a batch.
                if (batch := queue[0]).size > max_bytes and len(batch.messages) > 1:
                    parts: _Queues = defaultdict(list)
                    _add(parts, batch.numbered(), partitions, max_bytes)
                    queue[:1] = parts[batch.partition]
                self._in_flight.add(batch := queue.pop(0))
                yield partition, batch

    def _sort(self, partitions: int, max_bytes: int) -> None:
        """Move new messages to their partitions' queues, and all of them if the topic has changed."""
        queues, incoming = self._queues, self._incoming
        if partitions != self._partitions:
            batches = sorted((batch for queue in queues.values() for batch in queue), key=_first)
            self._partitions = partitions
            queues.clear()
            for batch in batches:
                _add(queues, batch.numbered(), partitions, max_bytes)
        new = [incoming.popleft() for _ in range(min(len(incoming), _SORT_AT_ONCE))]
        _add(queues, enumerate(new, self._sorted), partitions, max_bytes)
        self._sorted += len(new)

    def give_back(self, batch: Batch) -> None:
        """Queue a batch again, ahead of all later messages."""
        self._in_flight.remove(batch)
        insort_left(self._queues[batch.partition], batch, key=_first)
        if batch.partitions != self._partitions:  # the topic changed meanwhile, so all is sorted again
            self._partitions = 0

    def too_large(self, batch: Batch) -> None:
        """Drop the batch's one message, which Kafka refuses. Half of a call is queued without its body."""
        [record] = batch.messages
        if isinstance(record, bytes) or not record.may_drop_body:
            return self.settle(batch, dropped_as="too_large")
        if not (smaller := without_body(cast(Keyed, record))):
            return self.settle(batch, dropped_as="too_large")
        batch.messages[0] = Record(*smaller, record.on_settled)
        saved = len(record) - len(batch.messages[0])
        with self._lock:
            self.queued_bytes -= 0 if self._abandoned else saved
        batch.size -= saved
        self.bodies_refused += 1
        self.give_back(batch)

    def settle(self, batch: Batch, dropped_as: str | None = None) -> None:
        """Count a batch as sent, or as dropped for that reason, and free its room."""
        count = len(batch.messages)
        with self._lock:
            if self._abandoned:
                return
            self._queued -= count
            self.queued_bytes -= batch.size
            if dropped_as:
                self._dropped[dropped_as] += count
            else:
                self._sent += count
        for message in batch.messages:
            if not isinstance(message, bytes) and message.on_settled:
                message.on_settled(dropped_as)
        self._in_flight.remove(batch)
        oldest = [*self._in_flight, *(queue[0] for queue in self._queues.values() if queue)]
        self.settled = min(map(_first, oldest), default=self._sorted)

    def abandon(self) -> None:
        """Count all that is queued as unsent, and accept no more."""
        with self._lock:
            self._abandoned = True
            self._dropped["unsent"] += self._queued
            self._queued = self.queued_bytes = 0
        self._incoming, self._queues = deque(), defaultdict(list)

    def stats(self) -> Stats:
        with self._lock:
            counts = self._sent, self._sampled_out, self._queued, self.queued_bytes, {**self._dropped}
        return Stats(*counts)


def _partition(record: Record, partitions: int) -> int | None:
    if record.partition is not None and record.partition < partitions:
        return record.partition
    return None if record.key is None else partition_of(record.key, partitions)


def _add(
    queues: _Queues, numbered: Iterable[tuple[int, bytes | Record]], partitions: int, max_bytes: int
) -> None:
    """Append each message to the last batch for its partition, or to a new one if that is full."""
    for number, message in numbered:
        partition = None if isinstance(message, bytes) else _partition(message, partitions)
        queue, size = queues[partition], len(message) + OVERHEAD_BYTES
        if not queue or (batch := queue[-1]).size + size > max_bytes:
            queue.append(batch := Batch(number, partition, partitions))
        batch.messages.append(message)
        batch.size += size
