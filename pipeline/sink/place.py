"""How far a partition is read, with all that the next owner needs to go on from there."""

from collections.abc import Sequence

from inferlog.pipeline.kafka.reader import Bookmark
from inferlog.pipeline.kafka.truncation import before
from inferlog.schemas.journal.commit_pb2 import Commit, Epoch


class Place:
    def __init__(self, last: Commit | None) -> None:
        # None, with no journal, until Kafka has said where the partition begins.
        self.offset = self.began_at = last.end_offset if last else None
        last = last or Commit()
        self.epochs: Sequence[Epoch] = list(last.epochs)
        self._truncations, self._reused_until, self._truncated_from = last.truncations, last.reused_until, 0

    def bookmark(self) -> Bookmark:
        return Bookmark(self.offset, before(self.epochs, self.offset or 0))

    def go_back(self, offset: int) -> None:
        assert self.offset is not None
        self._truncations += 1
        self._truncated_from, self._reused_until = self.offset, max(self._reused_until, self.offset)
        self.offset, self.epochs = offset, before(self.epochs, offset)

    def next_commit(self) -> Commit:
        """What is known of a commit when its buffer opens."""
        commit = Commit(start_offset=self.offset, end_offset=self.offset, truncations=self._truncations)
        if commit.start_offset < self._reused_until:
            commit.reused_until = self._reused_until
        commit.truncated_from, self._truncated_from = self._truncated_from, 0
        return commit

    def sign(self, commit: Commit) -> None:
        """Add what is known only at the cut."""
        commit.epochs.extend(before(self.epochs, commit.end_offset))
