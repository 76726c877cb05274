"""The halves of one partition that wait for their other half. The sink commits their offsets."""

import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator

import msgspec

from inferlog.agents.record import KafkaRecord
from inferlog.schemas.files.dead_letter import is_replayed
from inferlog.schemas.messages.half import Half

MAX_HALVES = 50_000
_OBJECT_BYTES = 2000  # a record, its headers and its half, with their entries here
_OVER = -1  # as the start of a wait that is over, though the half is not written yet
_Identity = tuple[int, bytes, str | None]


class Held(msgspec.Struct, gc=False):
    """A half that waits, with its Kafka record."""

    record: KafkaRecord
    half: Half
    since_ms: int = 0
    size: int = 0

    @property
    def identity(self) -> _Identity:
        return self.half.time_us, self.half.body, self.half.sha256


class Waiting:
    """Waits are timed by the partition's record timestamps, so reading a backlog times nothing out."""

    def __init__(self, timeout_ms: int) -> None:
        self._timeout_ms, self._clock_ms = timeout_ms, 0
        self._by_offset: OrderedDict[int, Held] = OrderedDict()
        # By key, then first in, first out. Only one side of a key ever waits.
        self._by_key: dict[bytes, OrderedDict[_Identity, Held]] = {}
        self._ending: deque[Held] = deque()
        self.memory = 0
        self.crowded_out = 0  # so many have ended before their time

    def __len__(self) -> int:
        return len(self._by_offset) + len(self._ending)

    def __iter__(self) -> Iterator[Held]:
        return itertools.chain(self._ending, self._by_offset.values())

    def pair(self, new: Held) -> Held | None:
        """Return the matching half, or `new` itself if it repeats a waiting one, or None if it now waits."""
        own, timestamp = self._by_key.get(new.half.key), new.record.timestamp
        while own:
            first = next(iter(own.values()))
            # Callers reuse keys, so one that is overdue must not take a later call's half.
            due = first.since_ms + self._timeout_ms
            if due <= self._clock_ms or (due <= timestamp and due <= _past(timestamp)):
                self._end(first)
            elif first.half.is_response != new.half.is_response:
                self._remove(first)
                self.memory -= first.size
                return first
            elif new.identity in own:
                return new
            else:
                break
        now_ms = time.time_ns() // 1_000_000
        if timestamp > now_ms or is_replayed(new.record.headers):
            new.since_ms = now_ms
        else:
            new.since_ms = self._clock_ms = max(self._clock_ms, timestamp)
        self.hold(new)
        return None

    def hold(self, held: Held) -> None:
        """Let a half wait without looking for its match."""
        record = held.record
        size = _OBJECT_BYTES + len(held.half.body) + len(record.key or b"")
        for name, value in record.headers:
            size += 200 + len(name) + 3 * len(value or b"")
        held.size = size
        self.memory += size
        if held.since_ms == _OVER:
            return self._ending.append(held)
        self._by_offset[record.offset] = held
        own = self._by_key.get(held.half.key)
        if own is None:
            own = self._by_key[held.half.key] = OrderedDict()
        own[held.identity] = held
        if len(self._by_offset) > MAX_HALVES:
            self.crowd_out(1)

    def advance(self, time_ms: int) -> None:
        """Move the clock to a record's time, or to when the partition was caught up, and end old waits."""
        self._clock_ms = max(self._clock_ms, _past(time_ms))
        latest = self._clock_ms - self._timeout_ms
        self._end_all(itertools.takewhile(lambda held: held.since_ms <= latest, self._by_offset.values()))

    def crowd_out(self, size: int) -> None:
        """End the oldest waits early, until `size` bytes will be freed."""
        while size > 0 and self._by_offset:
            held = next(iter(self._by_offset.values()))
            self._end(held)
            size -= held.size
            self.crowded_out += 1

    def end_from(self, offset: int) -> None:
        self._end_all(held for held in self._by_offset.values() if held.record.offset >= offset)

    @property
    def has_ending(self) -> bool:
        """Whether some waits are over, so that the agent must write those halves unpaired."""
        return bool(self._ending)

    def next_ending(self) -> Held:
        held = self._ending.popleft()
        self.memory -= held.size
        return held

    def clear(self) -> None:
        for holder in (self._by_offset, self._by_key, self._ending):
            holder.clear()
        self.memory = 0

    def _end_all(self, some: Iterable[Held]) -> None:
        for held in list(some):
            self._end(held)

    def _end(self, held: Held) -> None:
        self._remove(held)
        held.since_ms = _OVER
        self._ending.append(held)

    def _remove(self, held: Held) -> None:
        del self._by_offset[held.record.offset]
        own = self._by_key[held.half.key]
        if len(own) == 1:
            own.clear()
            del self._by_key[held.half.key]
        else:
            del own[held.identity]


def _past(time_ms: int) -> int:
    """Return the time, or 0 if it is in the future: a producer's wrong clock must not end all waits."""
    return time_ms if time_ms * 1_000_000 <= time.time_ns() else 0
