"""The outbox of the client, the proxy and the collector. It outlasts its process, and tells of what it drops.

A message's stamp and partition follow from its position in the backlog and from a plan that is saved before
the message is first sent. So whoever sends it again, this process or the one that adopts its spool, sends the
same record to the same partition, and the worker knows it.
"""

import marshal
import math
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import orjson

from .backlog import Backlog, Reading
from .halves import Headers, partition_of
from .naming import is_name
from .outbox import Batch, OnSettled, Outbox, Record, Stats
from .spool import PARKED, Spool, framed, frames, senders_in
from .stamps import LOSSES, OFFSET_BITS, stamp_header

# A record as its key, value and headers.
Message = tuple[bytes | None, bytes, Headers]
ANY_PARTITION, BY_KEY = -1, -2
# So many bits of a position go to one partition, which makes batches large enough to compress well.
_STICKY_BITS = 14
_LOOK_SECONDS = 2.0
_NOTICE_SECONDS = 1.0
_MAX_ADOPTED = 16
_MAX_LOSSES = 32


class Plan(NamedTuple):
    """How the messages from the position `start` on are stamped and partitioned."""

    start: int
    sender: int
    partitions: int
    down: list[int]  # had no leader, and so take no message that may go anywhere


class Losses(dict[tuple[str, str], list[int]]):
    """By name and reason: a count, and the first and the last time in milliseconds."""

    def add(self, name: str, reason: str, count: int, first_ms: int, last_ms: int) -> None:
        if (name, reason) not in self and len(self) >= _MAX_LOSSES:
            name = ""
        known, first, last = self.get((name, reason), (0, first_ms, last_ms))
        self[name, reason] = [known + count, min(first, first_ms), max(last, last_ms)]

    def add_all(self, rows: Iterable[list[Any]]) -> None:
        for row in rows:
            self.add(*row)

    def rows(self) -> list[list[Any]]:
        return [[*key, *numbers] for key, numbers in self.items()]


def _payload(name: str | None, partition: int, messages: Any) -> bytes:
    # Every Python 3 reads version 2 of marshal's format.
    return marshal.dumps((name, partition, messages), 2)


class SpoolingOutbox(Outbox):
    def __init__(self, backlog: Backlog, max_memory: int, tells_of_losses: bool = True) -> None:
        """It reads up to `max_memory` of the backlog ahead of Kafka."""
        super().__init__()
        self.backlog, self._max_memory, self._lock = backlog, max_memory, backlog.lock
        self._tells_of_losses = tells_of_losses
        self._plans: list[Plan] = []
        self._callbacks: dict[int, OnSettled] = {}  # by position
        self._losses = Losses()
        self._notices: dict[int, list[list[Any]]] = {}  # those that Kafka has not confirmed, by position
        self._noticed_at = self._looked_at = -math.inf
        self._adopted: list[SpoolingOutbox] = []
        # By each call that is under way, what to call at every tick. It may `park` the call.
        self.under_way: dict[bytes, Callable[[], None]] = {}

    def put(
        self,
        name: Any,
        messages: Sequence[Message],
        partition: int = ANY_PARTITION,
        share: float = 1,
        on_settled: OnSettled | None = None,
    ) -> bool:
        """Queue the messages of one call, label or example of the model or dataset `name`, all or none.

        Return False if they were dropped, as they would fill over `share` of the room.
        """
        name = name if is_name(name) else ""
        payload = _payload(name, partition, messages)
        with self._lock:
            position = self.backlog.append(payload, 1, len(messages), share)
            if position is None:
                self.drop(name, "closed" if self.backlog.is_closed else "queue_full", "", len(messages))
                return False
            if on_settled:
                self._callbacks[position] = on_settled
            self._queued += len(messages)
            self.accepted = self.backlog.end
            if self.backlog.trouble:
                self._save()
        return True

    def drop(self, name: Any, reason: str, detail: str, messages: int = 1) -> None:
        """Count a call, label or example of so many messages that could not be queued."""
        self.details[reason] = detail
        with self._lock:
            self._dropped[reason] += messages
            self._lose(name if is_name(name) else "", reason, 1)
            if self.backlog.spool or self.backlog.opened():
                self._save()

    def park(self, key: bytes, name: str, messages: Sequence[Message]) -> Callable[[], None]:
        """Store what is to be sent for a call if this process dies. Return the function that undoes it."""
        frame = framed(self.backlog.sender, _payload(name, ANY_PARTITION, messages))
        size = len(frame) * self.backlog.store(key.decode(), PARKED, frame)
        return partial(self.backlog.discard, key.decode(), PARKED, size)

    def tell_of_losses(self) -> None:
        """Queue a notice of what was dropped since the last one, even if there is no room."""
        with self._lock:
            if rows := self._losses.rows():
                notice = None, orjson.dumps(rows), [(LOSSES, b"1")]
                payload = _payload(None, ANY_PARTITION, [notice])
                if (position := self.backlog.append(payload, 0, 1, math.inf)) is not None:
                    self._losses.clear()
                    self._notices[position], self.accepted = rows, self.backlog.end
                    self._save()

    def tend(self) -> None:
        now = time.monotonic()
        for at_tick in self.under_way.copy().values():
            at_tick()
        # While Kafka is away, losses add up in the state file, and don't fill the spool with notices.
        if self._losses and not self._notices and now > self._noticed_at + _NOTICE_SECONDS:
            self._noticed_at = now
            self.tell_of_losses()
        self.backlog.replace_deleted()
        self._save()
        self.backlog.release(self._save)
        if not self.backlog.is_adopted:
            self._tend_adopted(now)
        elif not self.backlog.segments:  # all is read, so what is still counted was not found
            with self._lock:
                self._lose("", "damaged", max(self.backlog.frames, 0))
                self.backlog.frames = 0

    def _tend_adopted(self, now: float) -> None:
        for adopted in self._adopted[:1]:
            adopted.tend()
            if not (adopted.backlog.segments or adopted._losses):
                adopted.abandon()
                self.adopt()  # before the list is empty, which would end a flush
                self._adopted.remove(adopted)
        if now > self._looked_at + _LOOK_SECONDS:
            self._looked_at = now
            self.adopt()

    def adopt(self) -> None:
        """Lock the spools of dead senders, to send what they left, and measure those of all senders."""
        self.backlog.measure()
        for path in senders_in(self.backlog.shared):
            if len(self._adopted) >= _MAX_ADOPTED or self._abandoned:
                break
            if path.endswith(self.backlog.sender.hex()):
                continue
            with suppress(OSError, ImportError):
                spool = Spool(path)
                try:
                    self._adopted.append(self._left_in(spool))
                except OSError:
                    spool.unlock()

    def _left_in(self, spool: Spool) -> "SpoolingOutbox":
        state, backlog = spool.load(), Backlog(self.backlog.shared, 2**62, self._max_memory)
        left = SpoolingOutbox(backlog, self._max_memory)
        left.settled = left._sorted = state.get("done", 0)
        backlog.adopt(spool, left.settled, *state.get("frames", (0, 0)))
        left.accepted = backlog.end
        left._plans = [Plan(*plan) for plan in state.get("plans", ())]
        left._losses.add_all(state.get("losses", ()))
        return left

    @property
    def disk_trouble(self) -> str | None:
        return self.backlog.trouble

    def with_adopted(self) -> Sequence[Outbox]:
        return [self, *self._adopted[:1]]

    def has_waiting(self) -> bool:
        return self.backlog.unread_bytes > 0 or super().has_waiting()

    def _new_records(self, led: Collection[int], partitions: int) -> Iterable[Record]:
        if self.memory >= self._max_memory or not self.backlog.unread_bytes:
            return []
        self._plan(partitions, sorted(set(range(partitions)).difference(led)) if led else [])
        if not (reading := self.backlog.read()):
            return []
        records = list(self._records(reading))
        calls = sum(record.name is not None for record in records)
        with self._lock:
            self.backlog.mark_read(reading, calls, len(records))
            self.memory += sum(record.size for record in records)
            end = reading.segment.start + min(reading.end, 2**OFFSET_BITS)
            if (missing := reading.records - len(records)) > 0:  # someone has deleted or changed the file
                self._lose("", "damaged", reading.calls - calls)
                for position in self._notices.keys() - {record.number for record in records}:
                    if self._sorted <= position < end:
                        missing -= 1
                        self._losses.add_all(self._notices.pop(position))
                self._queued -= missing
                self._dropped["unsent"] += missing
            self._sorted = max(self._sorted, end)
        return records

    def _plan(self, partitions: int, down: list[int]) -> None:
        """Route what is not read yet by the topic as it is now, and save that before any of it is sent.

        An adopted spool keeps its plans, since its dead owner may have sent any of its messages.
        """
        if not self._plans:
            self._plans.append(Plan(0, int.from_bytes(os.urandom(8)), partitions, down))
        if self._plans[-1][2:] == (partitions, down) or self.backlog.is_adopted:
            self._save()
        else:
            self._plans.append(Plan(self._sorted, self._plans[-1].sender, partitions, down))
            # A new owner that followed the old plan would break the order of a partition's numbers.
            if not self._save():
                self._plans.pop()

    def _records(self, reading: Reading) -> Iterator[Record]:
        plan, first, segment = None, self._sorted, reading.segment
        for offset, payload in frames(self.backlog.sender, reading.data):
            position = segment.start + reading.start + offset
            if payload is None:
                if position > max(first, self.backlog.frames_end):  # earlier frames are counted exactly
                    with self._lock:
                        self._lose("", "damaged", 1)
                continue
            if self.backlog.is_adopted and position < self.backlog.frames_end:
                segment.frames += 1
            if plan is None or plan is not self._plans[-1]:
                plan = next((one for one in reversed(self._plans) if one.start <= position), self._plans[0])
                led = [number for number in range(plan.partitions) if number not in plan.down]
            name, partition, messages = marshal.loads(payload)
            if partition == ANY_PARTITION:
                partition = led[(segment.index + (position >> _STICKY_BITS)) % len(led)]
            elif partition == BY_KEY:
                partition = partition_of(messages[0][0], plan.partitions)
            for number, (key, value, headers) in enumerate(messages, position):
                if number < first:  # an earlier owner has seen it confirmed
                    continue
                # With an id for each partition, it does no harm if two partitions' records end up on one.
                headers = [*headers, stamp_header(plan.sender + partition, number)]
                record = Record(key, value, headers, None, partition, None, True, number)
                if number == position + len(messages) - 1:
                    record.name, record.on_settled = name, self._callbacks.pop(position, None)
                yield record

    def _forget(self, batch: Batch, dropped_as: str | None) -> int:
        count = len(batch.records)
        for record in batch.records:
            segment = self.backlog.segments[record.number >> OFFSET_BITS]
            segment.open_records -= 1
            if record.name is not None:
                segment.open_calls -= 1
                if dropped_as:
                    self._lose(record.name, dropped_as, 1)
            elif self._notices.pop(record.number, None):
                count -= 1
        self.backlog.release(self._save)
        return count

    def _lose(self, name: str, reason: str, count: int) -> None:
        if count and self._tells_of_losses:
            now_ms = time.time_ns() // 1_000_000
            self._losses.add(name, reason, count, now_ms, now_ms)

    def _save(self) -> bool:
        """Save what a new owner of the spool must know. Return False if that failed."""
        with self._lock:
            if self._abandoned or not (spool := self.backlog.spool):
                return True
            while len(self._plans) > 1 and self._plans[1].start <= self.settled:
                del self._plans[0]
            losses = self._losses.rows()
            # What is only in memory is lost if this process dies.
            for segment in self.backlog.in_memory():
                if calls := segment.unread_calls + segment.open_calls:
                    losses.append(["", "unsent", calls, segment.index, time.time_ns() // 10**9 * 1000 + 999])
                for position, rows in self._notices.items():
                    losses += rows if position >> OFFSET_BITS == segment.index else []
            state = {"done": self.settled, "plans": list(map(list, self._plans)), "losses": losses}
            state["frames"] = [self.backlog.frames, self.backlog.frames_end]
            try:
                spool.save(state)
            except OSError:
                return False
            return True

    def abandon(self) -> None:
        """Leave what is on disk to the next process, and count what is only in memory as unsent."""
        for adopted in self._adopted[:]:
            adopted.abandon()
        with self._lock:
            if self._abandoned:
                return
            self.backlog.close()
            self.backlog.release(self._save)
            self._save()
            self._abandoned, in_memory = True, self.backlog.in_memory()
            unsent = sum(segment.unread_records + segment.open_records for segment in in_memory)
            unsent -= sum(number >> OFFSET_BITS == one.index for number in self._notices for one in in_memory)
            self._dropped["unsent"] += unsent
            self._queued -= unsent
            if spool := self.backlog.spool:
                with suppress(OSError):
                    is_owing = self.backlog.segments or self.backlog.frames > 0 or self._losses
                    if not (is_owing or spool.sizes(PARKED)):
                        spool.remove()
                spool.unlock()

    def stats(self) -> Stats:
        with self._lock:
            stats = super().stats()
            return replace(stats, queued_bytes=self.memory + self.backlog.unread_bytes if stats.queued else 0)
