"""One topic's messages between the caller and Kafka's acknowledgement, bounded in bytes."""

import threading
from collections import deque
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

REASONS = ("queue_full", "too_large", "invalid", "closed", "unsent", "refused")
# What Python spends on each queued message besides its text.
OVERHEAD_BYTES = 64
_MAX_IN_FLIGHT = 8
Message = TypeVar("Message", bound=Sized)


@dataclass(frozen=True)
class Stats:
    """This process's calls so far. Each is in one of `sent`, `sampled_out`, `queued` and `dropped`."""

    sent: int
    sampled_out: int
    queued: int
    queued_bytes: int
    dropped: dict[str, int]


class Parcel(NamedTuple, Generic[Message]):
    first: int
    """How many messages were accepted before this parcel's first."""
    messages: list[Message]


class Outbox:
    """Any thread may put and drop. Only the sender's thread takes, gives back and settles."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        # Held for a few additions, never for I/O. Re-entrant, since a signal handler may log.
        self._lock = threading.RLock()
        self._waiting: deque[Any] = deque()
        self._given_back: list[Parcel[Any]] = []
        self._unsettled: set[int] = set()
        self._taken = self._queued = self._bytes = self._sent = self._sampled_out = 0
        self._dropped = dict.fromkeys(REASONS, 0)
        self._abandoned = False
        self.details: dict[str, str] = {}
        self.accepted = 0
        # The first `settled` of the accepted messages have all been sent or dropped.
        self.settled = 0

    def put(self, message: bytes) -> None:
        # orjson's result keeps its whole work buffer, many times the size of a small message.
        self._admit(b"%b" % message, self._max_bytes)

    def _admit(self, message: Sized, max_bytes: float) -> bool:
        size = len(message) + OVERHEAD_BYTES
        # No call is made under the lock, so no other thread and no signal handler runs while it is held.
        with self._lock:
            if self._abandoned:
                self._dropped["closed"] += 1
                return False
            if self._bytes + size > max_bytes:
                self._dropped["queue_full"] += 1
                return False
            self._bytes += size
            self._queued += 1
            self.accepted += 1
            self._waiting += (message,)
        return True

    def drop(self, reason: str, detail: str) -> None:
        self.details[reason] = detail
        with self._lock:
            self._dropped[reason] += 1

    def sample_out(self) -> None:
        with self._lock:
            self._sampled_out += 1

    def has_waiting(self) -> bool:
        return bool(self._waiting or self._given_back)

    def parcels(
        self, idle: list[int], busy: int, partitions: int, max_bytes: int
    ) -> Iterator[tuple[int, Parcel[Any]]]:
        """What to send now to each of the `idle` partitions, while `busy` others have a parcel on its way."""
        for partition in idle[: _MAX_IN_FLIGHT - busy]:
            if self.has_waiting():
                yield partition, self.take(max_bytes)

    def records(self, parcel: Parcel[Any]) -> list[Any]:
        return parcel.messages

    def take(self, max_bytes: int) -> Parcel[bytes]:
        """The oldest messages, at least one. They count as queued until they are settled."""
        if self._given_back:
            first, messages = self._given_back.pop()
            rest = deque(messages)
            parcel = Parcel(first, cut(rest, max_bytes))
            if rest:
                self.give_back(Parcel(first + len(parcel.messages), list(rest)))
        else:
            parcel = Parcel(self._taken, cut(self._waiting, max_bytes))
            self._taken += len(parcel.messages)
        self._unsettled.add(parcel.first)
        return parcel

    def give_back(self, parcel: Parcel[Any]) -> None:
        self._unsettled.add(parcel.first)
        self._given_back.append(parcel)
        self._given_back.sort(reverse=True)

    def too_large(self, parcel: Parcel[Any]) -> None:
        """Kafka will not take the parcel's one message."""
        self.settle(parcel, dropped_as="too_large")

    def settle(self, parcel: Parcel[Any], dropped_as: str | None = None) -> None:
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
        self.settled = self._first_unsettled()

    def _first_unsettled(self) -> int:
        return min(self._unsettled, default=self._taken)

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


def cut(messages: deque[Message], max_bytes: int) -> list[Message]:
    taken = [messages.popleft()]
    room = max_bytes - len(taken[0]) - OVERHEAD_BYTES
    while messages and (room := room - len(messages[0]) - OVERHEAD_BYTES) >= 0:
        taken.append(messages.popleft())
    return taken
