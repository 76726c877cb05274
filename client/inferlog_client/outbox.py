"""One topic's messages between the caller and Kafka's acknowledgement, bounded in bytes."""

import threading
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

REASONS = ("queue_full", "too_large", "invalid", "closed", "unsent")
# What Python spends on each queued message besides its text.
OVERHEAD_BYTES = 64


@dataclass(frozen=True)
class Stats:
    """This process's calls so far. Each is in one of `sent`, `sampled_out`, `queued` and `dropped`."""

    sent: int
    sampled_out: int
    queued: int
    queued_bytes: int
    dropped: dict[str, int]


class Parcel(NamedTuple):
    first: int
    """How many messages were accepted before this parcel's first."""
    messages: list[bytes]


class Outbox:
    """Any thread may put and drop. Only the sender's thread takes, gives back and settles."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        # Held for a few additions, never for I/O. Re-entrant, since a signal handler may log.
        self._lock = threading.RLock()
        self._waiting: deque[bytes] = deque()
        self._given_back: list[Parcel] = []
        self._unsettled: set[int] = set()
        self._taken = self._queued = self._bytes = self._sent = self._sampled_out = 0
        self._dropped = dict.fromkeys(REASONS, 0)
        self._abandoned = False
        self.details: dict[str, str] = {}
        self.accepted = 0
        # The first `settled` of the accepted messages have all been sent or dropped.
        self.settled = 0

    def put(self, message: bytes) -> None:
        size = len(message) + OVERHEAD_BYTES
        # orjson's result keeps its whole work buffer, many times the size of a small message.
        copy = b"%b" % message
        # No call is made under the lock, so no other thread and no signal handler runs while it is held.
        with self._lock:
            if self._abandoned:
                self._dropped["closed"] += 1
                return
            if self._bytes + size > self._max_bytes:
                self._dropped["queue_full"] += 1
                return
            self._bytes += size
            self._queued += 1
            self.accepted += 1
            self._waiting += (copy,)

    def drop(self, reason: str, detail: str) -> None:
        self.details[reason] = detail
        with self._lock:
            self._dropped[reason] += 1

    def sample_out(self) -> None:
        with self._lock:
            self._sampled_out += 1

    def has_waiting(self) -> bool:
        return bool(self._waiting or self._given_back)

    def take(self, max_bytes: int) -> Parcel:
        """The oldest messages, at least one. They count as queued until they are settled."""
        if self._given_back:
            first, messages = self._given_back.pop()
            rest = deque(messages)
            parcel = Parcel(first, _cut(rest, max_bytes))
            if rest:
                self.give_back(Parcel(first + len(parcel.messages), list(rest)))
        else:
            parcel = Parcel(self._taken, _cut(self._waiting, max_bytes))
            self._taken += len(parcel.messages)
        self._unsettled.add(parcel.first)
        return parcel

    def give_back(self, parcel: Parcel) -> None:
        self._unsettled.add(parcel.first)
        self._given_back.append(parcel)
        self._given_back.sort(reverse=True)

    def settle(self, parcel: Parcel, dropped_as: str | None = None) -> None:
        count = len(parcel.messages)
        size = sum(map(len, parcel.messages)) + count * OVERHEAD_BYTES
        with self._lock:
            if self._abandoned:
                return
            self._queued -= count
            self._bytes -= size
            if dropped_as:
                self._dropped[dropped_as] += count
            else:
                self._sent += count
        self._unsettled.remove(parcel.first)
        self.settled = min(self._unsettled, default=self._taken)

    def abandon(self) -> None:
        with self._lock:
            self._abandoned = True
            self._dropped["unsent"] += self._queued
            self._queued = self._bytes = 0
        self._waiting, self._given_back = deque(), []

    def stats(self) -> Stats:
        with self._lock:
            counts = self._sent, self._sampled_out, self._queued, self._bytes, {**self._dropped}
        return Stats(*counts)


def _cut(messages: deque[bytes], max_bytes: int) -> list[bytes]:
    cut = [messages.popleft()]
    room = max_bytes - len(cut[0]) - OVERHEAD_BYTES
    while messages and (room := room - len(messages[0]) - OVERHEAD_BYTES) >= 0:
        cut.append(messages.popleft())
    return cut
