"""The queue of one topic's records in memory, in batches by partition, until Kafka confirms them."""

import threading
from bisect import insort_left
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import cast

from .halves import Keyed, partition_of, without_body

REASONS = ("queue_full", "too_large", "invalid", "closed", "unsent", "refused")
# What Python spends on the objects of a Record, its key and its headers.
_RECORD_BYTES = 300
_MAX_IN_FLIGHT = 8
# Sorting records into batches holds the GIL, so a backlog is sorted a part at a time.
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
    """A Kafka record. Unless it names a partition, its key chooses one, and with no key any will do."""

    key: bytes | None
    value: bytes
    headers: Sequence[tuple[str, bytes | None]] = ()
    on_settled: OnSettled | None = None
    partition: int | None = None
    timestamp_ms: int | None = None
    may_drop_body: bool = False  # if it is half of a call, and too large for the topic
    number: int = 0  # which rises from each record of an outbox to the next
    name: str | None = None  # the model or dataset that loses a call with it
    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = len(self.key or b"") + len(self.value) + _RECORD_BYTES
        for name, value in self.headers:
            self.size += len(name) + len(value or b"")


@dataclass(slots=True, eq=False)
class Batch:
    """Records that go to Kafka in one request."""

    first: int  # the number of its first record
    partition: int | None  # None if any will do
    records: list[Record] = field(default_factory=list)
    size: int = 0


class Outbox:
    """Any thread may add and drop records. Only the sender's thread takes, gives back and settles batches.

    Each partition has a queue of its own, so one without a leader holds up no other. Its batches leave one at
    a time and in order, which stamps rely on.
    """

    def __init__(self) -> None:
        # Re-entrant, since a signal handler may log.
        self._lock = threading.RLock()
        self._incoming: deque[Record] = deque()
        self._queues: defaultdict[int | None, list[Batch]] = defaultdict(list)
        self._in_flight: set[Batch] = set()
        self._queued = self._sent = self._sampled_out = 0
        self._dropped = dict.fromkeys(REASONS, 0)
        self._abandoned = False
        self.details: dict[str, str] = {}  # the latest explanation of each reason for dropping
        self.memory = 0  # the size of the records that it holds
        # Every record has a number below `accepted`. Those below `settled` have been sent or dropped.
        self.accepted = self.settled = self._sorted = 0
        self.bodies_refused = 0  # halves that were sent without their body, which Kafka found too large

    def add(self, record: Record) -> None:
        with self._lock:
            record.number, self.accepted = self.accepted, self.accepted + 1
            self.memory += record.size
            self._queued += 1
            self._incoming.append(record)

    def sample_out(self, messages: int = 1) -> None:
        with self._lock:
            self._sampled_out += messages

    @property
    def disk_trouble(self) -> str | None:
        """Why records that should be on disk are only in memory, if they are."""
        return None

    def tend(self) -> None:
        """Do what is due whether Kafka answers or not. The sender calls this at every tick."""

    def with_adopted(self) -> Sequence["Outbox"]:
        """Return this outbox, and any whose sender has died and whose records are to be sent now."""
        return [self]

    def has_waiting(self) -> bool:
        return bool(self._incoming) or any(self._queues.values())

    def missing_partitions(self, partitions: int) -> list[int]:
        """Return the partitions that records wait for, and that a topic with so many lacks."""
        waiting = (number for number, queue in self._queues.items() if queue)
        return [number for number in waiting if number is not None and number >= partitions]

    def take(
        self, idle: list[int], led: Collection[int], partitions: int, max_bytes: int, has_shrunk: bool = False
    ) -> Iterator[tuple[int, Batch]]:
        """Yield each `idle` partition that has work, with its oldest batch. That counts as queued still.

        The topic has so many `partitions`, and those in `led` have a leader. Records for a higher partition
        wait, unless the topic `has_shrunk`. Our count may be out of date, and a record that a dead sender had
        sent there would be stored twice if it went to another partition now.
        """
        if not partitions:
            return
        self._sort(self._new_records(led, partitions), partitions, max_bytes)
        self._update_settled()
        gone = self.missing_partitions(partitions) if has_shrunk else []
        for partition in idle:
            own = [partition, *(number for number in gone if number % partitions == partition)]
            shared = [None] if len(self._in_flight) < _MAX_IN_FLIGHT else []
            if queues := [queue for number in (*own, *shared) if (queue := self._queues[number])]:
                queue = min(queues, key=lambda queue: queue[0].first)
                # The limit falls when Kafka refuses a batch.
                if (batch := queue[0]).size > max_bytes and len(batch.records) > 1:
                    parts: list[Batch] = []
                    for record in batch.records:
                        _append(parts, record, batch.partition, max_bytes)
                    queue[:1] = parts
                self._in_flight.add(batch := queue.pop(0))
                yield partition, batch

    def _new_records(self, led: Collection[int], partitions: int) -> Iterable[Record]:
        new = [self._incoming.popleft() for _ in range(min(len(self._incoming), _SORT_AT_ONCE))]
        self._sorted += len(new)
        return new

    def _sort(self, records: Iterable[Record], partitions: int, max_bytes: int) -> None:
        for record in records:
            if (partition := record.partition) is None and record.key is not None:
                partition = partition_of(record.key, partitions)
            _append(self._queues[partition], record, partition, max_bytes)

    def give_back(self, batch: Batch) -> None:
        """Queue a batch again, ahead of all later records."""
        self._in_flight.remove(batch)
        insort_left(self._queues[batch.partition], batch, key=_first)

    def too_large(self, batch: Batch) -> None:
        """Drop the batch's one record, which Kafka refuses. Half of a call is queued without its body."""
        [record] = batch.records
        if not (record.may_drop_body and (smaller := without_body(cast(Keyed, record)))):
            return self.settle(batch, dropped_as="too_large")
        batch.records[0] = replace(record, value=smaller.value, headers=smaller.headers)
        saved = record.size - batch.records[0].size
        with self._lock:
            self.memory -= saved
        batch.size -= saved
        self.bodies_refused += 1
        self.give_back(batch)

    def settle(self, batch: Batch, dropped_as: str | None = None) -> None:
        """Count a batch as sent, or as dropped for that reason, and free its room."""
        with self._lock:
            if self._abandoned:
                return
            count = self._forget(batch, dropped_as)
            self._queued -= count
            self.memory -= batch.size
            if dropped_as:
                self._dropped[dropped_as] += count
            else:
                self._sent += count
        for record in batch.records:
            if record.on_settled:
                record.on_settled(dropped_as)
        self._in_flight.remove(batch)
        self._update_settled()

    def _forget(self, batch: Batch, dropped_as: str | None) -> int:
        """Return how many of a settled batch's records count in `Stats`."""
        return len(batch.records)

    def _update_settled(self) -> None:
        oldest = [*self._in_flight, *(queue[0] for queue in self._queues.values() if queue)]
        self.settled = min(map(_first, oldest), default=self._sorted)

    def abandon(self) -> None:
        """Count all that is queued as unsent, and settle no more."""
        with self._lock:
            self._abandoned = True
            self._dropped["unsent"] += self._queued
            self._queued = self.memory = 0

    def stats(self) -> Stats:
        with self._lock:
            return Stats(self._sent, self._sampled_out, self._queued, self.memory, {**self._dropped})


def _append(queue: list[Batch], record: Record, partition: int | None, max_bytes: int) -> None:
    """Append the record to the queue's last batch, or to a new one if that is full."""
    if not queue or (batch := queue[-1]).size + record.size > max_bytes:
        queue.append(batch := Batch(record.number, partition))
    batch.records.append(record)
    batch.size += record.size
