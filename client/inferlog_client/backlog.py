"""A sender's log of frames that Kafka has not confirmed: in its spool, or in memory where the disk fails."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from .spool import BODY, PARKED, SEGMENT, Spool, bytes_in, framed, senders_in, write_all
from .stamps import OFFSET_BITS

_SEGMENT_BYTES = 2**20
# A segment can only be deleted whole, so one of which Kafka has something is closed
# at this age, or when room is short.
_SEGMENT_SECONDS = 1.0


@dataclass(slots=True)
class Segment:
    index: int  # the time at which it was begun in milliseconds, or more, so that later ones are higher
    memory: bytearray | None = None  # its content, if it is not on disk
    size: int = 0
    read: int = 0  # so many of its bytes
    # Of what this process has appended and not read yet: the calls, labels or examples, and their records.
    unread_calls: int = 0
    unread_records: int = 0
    # The same of what is read and not confirmed.
    open_calls: int = 0
    open_records: int = 0
    frames: int = 0  # its share of the backlog's count

    @property
    def start(self) -> int:
        return self.index << OFFSET_BITS


class Reading(NamedTuple):
    segment: Segment
    start: int
    end: int
    data: bytes
    calls: int  # that this process wrote there
    records: int


class Backlog:
    """Any thread may append. Only the sender's thread reads and releases."""

    def __init__(self, shared: str | None, max_bytes: int, max_memory: int) -> None:
        """`max_bytes` is for all senders in the folder `shared` together. With no folder, memory is used."""
        self.shared, self._max_bytes, self._max_memory = shared, max_bytes, max_memory
        self.sender = os.urandom(8)
        self.spool: Spool | None = None
        # Re-entrant, since a signal handler may log.
        self.lock = threading.RLock()
        self.segments: dict[int, Segment] = {}  # oldest first
        self.end = 0  # the position after the last frame
        self.unread_bytes = 0
        # The number of frames on disk, which all begin before the position `frames_end`.
        # A new owner that finds fewer knows of a loss.
        self.frames = self.frames_end = 0
        self.is_adopted = False
        self.trouble: str | None = None  # why the disk is not being used
        self.is_closed = False
        self._last: Segment | None = None  # the one that takes new frames
        self._descriptor, self._index, self._begun_at, self._failed_at = -1, 0, 0.0, -math.inf
        self._disk_bytes = self._memory_bytes = self._other_bytes = 0

    def adopt(self, spool: Spool, done: int, frames: int, frames_end: int) -> None:
        """Take over a dead sender's frames. The calls that it had under way become the last segments."""
        self.spool, self.sender, self.is_adopted = spool, spool.sender, True
        self.frames, self.frames_end = frames, frames_end
        sizes = {int(name): size for name, size in spool.sizes(SEGMENT).items() if name.isdecimal()}
        self._index = max([max(done, frames_end) >> OFFSET_BITS, *sizes])
        for name, size in spool.sizes(PARKED).items():
            os.rename(spool.file(name, PARKED), spool.file(self._next_index(), SEGMENT))
            sizes[self._index] = size
        for name in spool.sizes(BODY):
            spool.delete(name, BODY)
        for index, size in sorted(sizes.items()):
            self.segments[index] = Segment(index, size=size)
            self.end = (index << OFFSET_BITS) + 1 if size else self.end
        self.unread_bytes = self._disk_bytes = sum(sizes.values())

    def append(self, payload: bytes, calls: int, records: int, share: float) -> int | None:
        """Add a frame and return its position, or None if it would fill over `share` of the room."""
        frame = framed(self.sender, payload)
        size = len(frame)
        with self.lock:
            if self.is_closed or (self.shared and not self.has_room(size, share)):
                return None
            if (segment := self._on_disk(frame) or self._in_memory(frame, share)) is None:
                return None
            position = segment.start + segment.size
            segment.size += size
            segment.unread_calls += calls
            segment.unread_records += records
            self.unread_bytes += size
            self.end = max(self.end, position + records)
            if segment.memory is None and not self.is_adopted:
                segment.frames += 1
                self.frames, self.frames_end = self.frames + 1, position + 1
            if segment.size >= _SEGMENT_BYTES:
                self._seal()
            return position

    def has_room(self, size: int, share: float = 1) -> bool:
        return self._disk_bytes + self._other_bytes + size <= self._max_bytes * share

    def opened(self) -> Spool | None:
        """Return the spool, which is made at first use, or None if the disk failed in the last second."""
        with self.lock:
            if self.is_closed or not self.shared or time.monotonic() < self._failed_at + _SEGMENT_SECONDS:
                return None
            try:
                if not self.spool or self.spool.is_deleted:
                    if self.spool:
                        self.spool.unlock()
                    is_there = os.path.isdir(path := os.path.join(self.shared, self.sender.hex()))
                    self.spool = Spool(path) if is_there else Spool.create(self.shared, self.sender)
            except (OSError, ValueError, ImportError) as error:
                self._note_failure(error)
                return None
            return self.spool

    def replace_deleted(self) -> None:
        """Stop writing to files that someone has deleted, which the system would let us do."""
        with self.lock, suppress(OSError):
            if self.spool:
                self.opened()
            if self._descriptor >= 0 and not os.fstat(self._descriptor).st_nlink:
                self._seal()

    def store(self, name: str, suffix: str, data: bytes | bytearray) -> bool:
        """Append to a file of a call that is under way. Return False if there is no room or no disk."""
        if not (self.has_room(len(data)) and (spool := self.opened())):
            return False
        try:
            spool.append(name, suffix, data)
        except OSError as error:
            self._note_failure(error)
            return False
        self._other_bytes += len(data)
        return True

    def discard(self, name: str, suffix: str, size: int) -> None:
        """Delete a file that `store` has written `size` bytes to."""
        if self.spool:
            self.spool.delete(name, suffix)
            self._other_bytes = max(self._other_bytes - size, 0)

    def measure(self) -> None:
        """Count what other senders, and the calls that are under way, take of the shared room."""
        with suppress(OSError):
            self._other_bytes = max(sum(map(bytes_in, senders_in(self.shared))) - self._disk_bytes, 0)

    def read(self) -> Reading | None:
        """Return the oldest bytes that are not yet marked as read."""
        with self.lock:
            segment = next((one for one in self.segments.values() if one.read < one.size), None)
            if segment is None or self.is_closed:
                return None
            start, end = segment.read, segment.size
            found = Reading(segment, start, end, b"", segment.unread_calls, segment.unread_records)
            if segment.memory is not None:
                return found._replace(data=bytes(segment.memory[start:end]))
        assert self.spool
        try:
            return found._replace(data=self.spool.read(segment.index, SEGMENT, start, end))
        except FileNotFoundError:
            return found
        except OSError as error:  # such as too many open files, which passes
            self._note_failure(error)
            return None

    def mark_read(self, reading: Reading, calls: int, records: int) -> None:
        """Keep the segment until the calls and records that were found in these bytes are settled."""
        with self.lock:
            segment = reading.segment
            segment.read = reading.end
            segment.unread_calls -= reading.calls
            segment.unread_records -= reading.records
            segment.open_calls += calls
            segment.open_records += records
            self.unread_bytes -= reading.end - reading.start
            if records < reading.records and segment is self._last:  # its file was changed, or is gone
                self._seal()

    def release(self, save_count: Callable[[], object]) -> None:
        """Delete the segments of which Kafka has everything, once they are out of the count of frames."""
        with self.lock:
            is_old = time.monotonic() > self._begun_at + _SEGMENT_SECONDS
            is_tight = not self.has_room(0, 0.5) or self._memory_bytes > self._max_memory // 2
            if (is_old or is_tight) and self._last and self._last.read and not self._last.open_records:
                self._seal()
            done = [
                one
                for one in self.segments.values()
                if one is not self._last and one.read == one.size and not one.open_records
            ]
            for segment in done:
                del self.segments[segment.index]
                self.frames -= segment.frames
                if segment.memory is None:
                    self._disk_bytes -= segment.size
                else:
                    self._memory_bytes -= segment.size
        if done:
            save_count()
        for segment in done:
            if self.spool and segment.memory is None:
                self.spool.delete(segment.index, SEGMENT)

    def in_memory(self) -> list[Segment]:
        with self.lock:
            return (
                [one for one in self.segments.values() if one.memory is not None]
                if self._memory_bytes
                else []
            )

    def close(self) -> None:
        """Take no more frames."""
        with self.lock:
            self.replace_deleted()
            self.is_closed = True
            self._seal()

    def _on_disk(self, frame: bytes) -> Segment | None:
        try:
            if self._descriptor < 0:
                if not (spool := self.opened()):
                    return None
                self._seal()
                self._descriptor = spool.open(self._next_index(), SEGMENT)
                self._begin(Segment(self._index))
            segment = self._last
            write_all(self._descriptor, frame)
        except OSError as error:
            self._note_failure(error)
            self._seal()  # its end may be torn
            return None
        self._disk_bytes += len(frame)
        self.trouble = None
        return segment

    def _in_memory(self, frame: bytes, share: float) -> Segment | None:
        if self._memory_bytes + len(frame) > self._max_memory * share:
            return None
        segment = self._last or self._begin(Segment(self._next_index(), bytearray()))
        assert segment.memory is not None
        segment.memory += frame
        self._memory_bytes += len(frame)
        return segment

    def _next_index(self) -> int:
        self._index = max(self._index + 1, time.time_ns() // 1_000_000)
        return self._index

    def _begin(self, segment: Segment) -> Segment:
        self._last = self.segments[segment.index] = segment
        self._begun_at = time.monotonic()
        return segment

    def _seal(self) -> None:
        descriptor, self._descriptor, self._last = self._descriptor, -1, None
        if descriptor >= 0:
            with suppress(OSError):
                os.close(descriptor)

    def _note_failure(self, error: Exception) -> None:
        self._failed_at = time.monotonic()
        self.trouble = f"{self.shared}: {getattr(error, 'strerror', None) or error}"
