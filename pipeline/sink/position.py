"""How far a partition is read, with all that the next owner needs to go on from there."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from inferlog.agents.contract import KafkaRecord
from inferlog.agents.waiting import Held, Waiting
from inferlog.pipeline.kafka.feed import Bookmark, epochs_before
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal.commit_pb2 import Commit, Epoch
from inferlog.schemas.messages.half import decode_half, is_half


class Position:
    def __init__(self, last: Commit | None, pair_timeout: float) -> None:
        # None, with no journal, until Kafka has said where the partition begins.
        self.offset = self.began_at = last.end_offset if last else None
        last = last or Commit()
        self.epochs: Sequence[Epoch] = list(last.epochs)
        self._truncations, self._reused_until, self._truncated_from = last.truncations, last.reused_until, 0
        self.waiting = Waiting(int(pair_timeout * 1000))
        # Halves that wait, and are not fetched again yet: since when, by offset. No commit holds their bytes.
        self._missing = OrderedDict(zip(last.waiting, last.waiting_since_ms, strict=True))
        self._waited, self._lowest_waited = len(last.waiting), min(last.waiting, default=None)

    @property
    def halves(self) -> int:
        """The number of halves that wait, fetched again or not."""
        return len(self.waiting) + len(self._missing)

    @property
    def first_missing(self) -> int | None:
        return next(iter(self._missing), None)

    def bookmark(self) -> Bookmark:
        return Bookmark(self.offset, epochs_before(self.epochs, self.offset or 0), self.first_missing)

    def restore(self, records: Iterable[KafkaRecord]) -> None:
        """Let the halves among these records wait again, as they did at the last commit."""
        missing = self._missing
        for record in records:
            if record.offset in missing and is_half(record.headers):
                with suppress(DataError):
                    half = decode_half(record.headers, record.value)
                    self.waiting.hold(Held(record, half, missing.pop(record.offset)))

    def give_up(self, start: int, end: int) -> list[int]:
        """Stop expecting the halves in this range that were not fetched again, and return their offsets."""
        lost = [offset for offset in self._missing if start <= offset < end]
        for offset in lost:
            del self._missing[offset]
        return lost

    def go_back(self, offset: int) -> None:
        assert self.offset is not None
        self._truncations += 1
        self._truncated_from, self._reused_until = self.offset, max(self._reused_until, self.offset)
        self.offset, self.epochs = offset, epochs_before(self.epochs, offset)

    def next_commit(self) -> Commit:
        """Return a commit with the fields that are known when its buffer opens."""
        commit = Commit(start_offset=self.offset, end_offset=self.offset, truncations=self._truncations)
        lowest = commit.start_offset if self._lowest_waited is None else self._lowest_waited
        if lowest < self._reused_until:
            commit.reused_until = self._reused_until
        commit.truncated_from, self._truncated_from = self._truncated_from, 0
        commit.waited = self._waited
        return commit

    def complete(self, commit: Commit) -> None:
        """Add the fields that are known only at the cut: the epochs and the waiting halves."""
        commit.epochs.extend(epochs_before(self.epochs, commit.end_offset))
        halves = sorted(
            [*((held.record.offset, held.since_ms) for held in self.waiting), *self._missing.items()]
        )
        commit.waiting.extend([offset for offset, _ in halves])
        commit.waiting_since_ms.extend([since_ms for _, since_ms in halves])
        self._waited, self._lowest_waited = len(halves), halves[0][0] if halves else None
