"""The halves of one partition that wait for their other half, and the pieces that wait for their record.

The sink commits their offsets.
"""

import itertools
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator

import msgspec

from inferlog.agents.pages import Page, Pager
from inferlog.agents.record import KafkaRecord, PlainRecord
from inferlog.schemas.messages.half import Half, decode_half

MAX_HALVES = 100_000
# How long a half waits whose sender has promised the other. It may be down, with that one in its spool.
FOLLOWED_MS = 24 * 3_600_000
_OBJECT_BYTES = 2000  # a record, its headers and its half, with their entries here
_PAGED_BYTES = 900  # what is left of those once the record is on disk
_OVER = -1  # as the start of a wait that is over, though the half is not written yet
_ANY_ID = object()
# A key, whether these are its responses, and their bodies' id.
_Slot = tuple[bytes, bool, object]


class Held(msgspec.Struct, gc=False):
    """A half that waits, with its Kafka record. While it has a `page`, both lack all but what pairs them."""

    record: KafkaRecord
    half: Half
    since_ms: int = 0
    size: int = 0
    page: Page | None = None

    def slots(self) -> tuple[_Slot, ...]:
        key, side, body_id = self.half.key, self.half.is_response, self.half.body_id
        return ((key, side, None),) if body_id is None else ((key, side, body_id), (key, side, _ANY_ID))


class Waiting:
    """Waits are timed by the partition's record timestamps, so reading a backlog times nothing out.

    Most halves meet their other half a few records later. So a half that is alone with its key is only noted
    by that key, and is filed in the queues if it still waits when anything else needs them.
    """

    def __init__(self, timeout_ms: int) -> None:
        # Both by whether a half `is_followed`. Each of these dictionaries is by offset, oldest first.
        self._timeouts_ms = timeout_ms, max(timeout_ms, FOLLOWED_MS)
        self._queues: tuple[OrderedDict[int, Held], ...] = OrderedDict(), OrderedDict()
        self._by_slot: dict[_Slot, OrderedDict[int, Held]] = {}
        self._in_memory: OrderedDict[int, Held] = OrderedDict()
        self._ending: deque[Held] = deque()
        self._filed_by_key: Counter[bytes] = Counter()
        self._filed = 0
        self._unfiled: dict[bytes, Held] = {}  # by key, oldest first; all are newer than the filed ones
        self._pager, self._clock_ms = Pager(), 0
        self.memory = 0  # of the filed halves, which after `advance` are all
        self.crowded_out = 0  # so many have ended before their time

    def __len__(self) -> int:
        return self._filed + len(self._unfiled) + len(self._ending)

    def __iter__(self) -> Iterator[Held]:
        self._file()
        return itertools.chain(self._ending, *(queue.values() for queue in self._queues))

    def pair(self, new: Held) -> Held | None:
        """Return the matching half, or None if this one now waits.

        That is the oldest of the key's other side. Where both bodies have an id, they must have the same.
        """
        half, timestamp = new.half, new.record.timestamp
        if (first := self._unfiled.get(key := half.key)) is not None:
            own = first.half
            due = first.since_ms + self._timeouts_ms[own.is_followed]
            is_in_time = timestamp < due and self._clock_ms < due
            if is_in_time and own.is_response != half.is_response and own.body_id == half.body_id:
                del self._unfiled[key]
                return first
            self._file()
        if (is_shared := key in self._filed_by_key) and (first := self._take_match(half, timestamp)):
            return first
        now_ms = time.time_ns() // 1_000_000
        if timestamp > now_ms or half.is_replayed:
            new.since_ms = now_ms
        else:
            if timestamp > self._clock_ms:
                self._clock_ms = timestamp
            new.since_ms = self._clock_ms
        if is_shared or self._filed + len(self._unfiled) >= MAX_HALVES:
            self.hold(new)
        else:
            self._unfiled[key] = new
        return None

    def _take_match(self, half: Half, timestamp: int) -> Held | None:
        for body_id in (None, _ANY_ID) if half.body_id is None else (half.body_id, None):
            while others := self._by_slot.get((half.key, not half.is_response, body_id)):
                first = next(iter(others.values()))
                # Callers reuse keys, so one that is overdue must not take a later call's half.
                due = first.since_ms + self._timeouts_ms[first.half.is_followed]
                if due <= self._clock_ms or (due <= timestamp and due <= _past(timestamp)):
                    self._end(first)
                else:
                    self._remove(first)
                    return self._released(first)
        return None

    def _file(self) -> None:
        unfiled, self._unfiled = self._unfiled, {}
        for held in unfiled.values():
            self.hold(held)

    def take_piece(self, piece_id: bytes) -> Held | None:
        """Return the piece of a large record that has this id, or None if it doesn't wait."""
        self._file()
        if not (found := self._by_slot.get((piece_id, False, None))):
            return None
        self._remove(held := next(iter(found.values())))
        return self._released(held)

    def hold(self, held: Held) -> None:
        """Let a half wait without looking for its match."""
        if self._unfiled:
            self._file()
        record = held.record
        size = _OBJECT_BYTES + len(held.half.body) + len(record.key or b"")
        for name, value in record.headers:
            size += 200 + len(name) + 3 * len(value or b"")
        held.size = size
        self.memory += size
        if held.since_ms == _OVER:
            return self._ending.append(held)
        self._in_memory[record.offset] = self._queues[held.half.is_followed][record.offset] = held
        for slot in held.slots():
            if (alike := self._by_slot.get(slot)) is None:
                alike = self._by_slot[slot] = OrderedDict()
            alike[record.offset] = held
        self._filed += 1
        self._filed_by_key[held.half.key] += 1
        if self._filed > MAX_HALVES:
            self.crowd_out(1)

    def advance(self, time_ms: int) -> None:
        """Move the clock to a record's time, or to when the partition was caught up, and end old waits."""
        self._file()
        self._clock_ms = max(self._clock_ms, _past(time_ms))
        for queue, timeout_ms in zip(self._queues, self._timeouts_ms, strict=True):
            while queue and (held := next(iter(queue.values()))).since_ms + timeout_ms <= self._clock_ms:
                self._end(held)

    def page_out(self, size: int) -> bool:
        """Move records to a temporary file until `size` bytes are free. Return False if none could go."""
        self._file()
        goal, before = self.memory - size, self.memory
        while self.memory > goal and self._in_memory:
            held = next(iter(self._in_memory.values()))
            record, half = held.record, held.half
            if not (page := self._pager.write(record)):
                break
            del self._in_memory[record.offset]
            held.page, held.record = page, PlainRecord(record.offset, record.timestamp)
            held.half = Half("", 0, 0, is_followed=half.is_followed, body_id=half.body_id)
            held.half.key, held.half.is_response = half.key, half.is_response
            self.memory -= held.size - _PAGED_BYTES
            held.size = _PAGED_BYTES
        return self.memory < before

    def crowd_out(self, size: int) -> None:
        """End the oldest waits early, until `size` bytes will be freed."""
        self._file()
        for queue in self._queues:
            while size > 0 and queue:
                self._end(held := next(iter(queue.values())))
                size -= held.size
                self.crowded_out += 1

    def end_from(self, offset: int) -> None:
        self._file()
        for held in [held for queue in self._queues for at, held in queue.items() if at >= offset]:
            self._end(held)

    @property
    def has_ending(self) -> bool:
        """Whether some waits are over, so that the agent must write those halves unpaired."""
        return bool(self._ending)

    def next_ending(self) -> Held:
        return self._released(self._ending.popleft())

    def clear(self) -> None:
        self._queues = OrderedDict(), OrderedDict()
        for holder in (self._by_slot, self._in_memory, self._ending, self._filed_by_key, self._unfiled):
            holder.clear()
        self.memory, self._filed, self._pager = 0, 0, Pager()

    def _released(self, held: Held) -> Held:
        """Return a half that has stopped waiting, with its whole record."""
        self.memory -= held.size
        if held.page:
            record = held.page.read()
            held.record, held.half, held.page = record, decode_half(record.headers, record.value), None
        return held

    def _end(self, held: Held) -> None:
        self._remove(held)
        held.since_ms = _OVER
        self._ending.append(held)

    def _remove(self, held: Held) -> None:
        offset = held.record.offset
        del self._queues[held.half.is_followed][offset]
        self._in_memory.pop(offset, None)
        self._filed -= 1
        if others := self._filed_by_key.pop(held.half.key) - 1:
            self._filed_by_key[held.half.key] = others
        for slot in held.slots():
            if len(alike := self._by_slot[slot]) == 1:
                del self._by_slot[slot]
            else:
                del alike[offset]


def _past(time_ms: int) -> int:
    """Return the time, or 0 if it is in the future: a producer's wrong clock must not end all waits."""
    return time_ms if time_ms * 1_000_000 <= time.time_ns() else 0
