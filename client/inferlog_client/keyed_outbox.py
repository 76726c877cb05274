"""An outbox whose records go to the partition of their key, so that the halves of a call meet."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .halves import Keyed, partition_of, without_body
from .outbox import Outbox, Parcel, cut

# What Python spends on a record's key and headers, besides their values.
_RECORD_BYTES = 500
# Told, in the sender's thread, why the record was dropped, or None once Kafka has it.
Settled = Callable[[str | None], object]


@dataclass(slots=True)
class _Entry:
    record: Keyed
    size: int
    on_settled: Settled | None
    number: int = 0

    def __len__(self) -> int:
        return self.size


class KeyedOutbox(Outbox):
    """Each partition has a lane of its own, so one without a leader holds up no other."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes)
        self._lanes: defaultdict[int, deque[_Entry]] = defaultdict(deque)
        self._partitions = 1
        # Halves whose body Kafka refused as too large.
        self.bodies_refused = 0

    def put_keyed(self, record: Keyed, share: float = 1, on_settled: Settled | None = None) -> bool:
        """False if it was dropped, since the queue would then be fuller than `share` of its bound."""
        return self._admit(_Entry(record, _size(record), on_settled), self._max_bytes * share)

    def has_waiting(self) -> bool:
        return any(self._lanes.values())

    def parcels(
        self, idle: list[int], busy: int, partitions: int, max_bytes: int
    ) -> Iterator[tuple[int, Parcel[_Entry]]]:
        if not partitions:
            return
        if partitions != self._partitions:
            dealt = sorted((entry for lane in self._lanes.values() for entry in lane), key=lambda e: e.number)
            self._lanes, self._partitions = defaultdict(deque), partitions
            for entry in dealt:
                self._lane(entry).append(entry)
        waiting = self._waiting
        for _ in range(len(waiting)):
            entry = waiting.popleft()
            entry.number, self._taken = self._taken, self._taken + 1
            self._lane(entry).append(entry)
        for partition in idle:
            if lane := self._lanes.get(partition):
                parcel = Parcel(lane[0].number, cut(lane, max_bytes))
                self._unsettled.add(parcel.first)
                yield partition, parcel

    def records(self, parcel: Parcel[_Entry]) -> list[Keyed]:
        return [entry.record for entry in parcel.messages]

    def give_back(self, parcel: Parcel[_Entry]) -> None:
        for entry in reversed(parcel.messages):
            self._lane(entry).appendleft(entry)
        self._unsettled.remove(parcel.first)

    def too_large(self, parcel: Parcel[_Entry]) -> None:
        [entry] = parcel.messages
        if not (smaller := without_body(entry.record)):
            return super().too_large(parcel)
        size = _size(smaller)
        with self._lock:
            self._bytes -= 0 if self._abandoned else entry.size - size
        entry.record, entry.size = smaller, size
        self.bodies_refused += 1
        self.give_back(parcel)

    def settle(self, parcel: Parcel[_Entry], dropped_as: str | None = None) -> None:
        super().settle(parcel, dropped_as)
        for entry in parcel.messages:
            if entry.on_settled:
                entry.on_settled(dropped_as)

    def abandon(self) -> None:
        super().abandon()
        self._lanes = defaultdict(deque)

    def _first_unsettled(self) -> int:
        return min([super()._first_unsettled(), *(lane[0].number for lane in self._lanes.values() if lane)])

    def _lane(self, entry: _Entry) -> deque[_Entry]:
        return self._lanes[partition_of(entry.record.key, self._partitions)]


def _size(record: Keyed) -> int:
    return len(record.value) + sum([len(value) for _, value in record.headers]) + _RECORD_BYTES
