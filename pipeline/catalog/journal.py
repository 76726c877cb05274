"""Reads a journal: segments journal_0, journal_1, … in one folder."""

import bisect
import itertools
import re
from collections.abc import Iterator

from inferlog.pipeline.store.store import Store
from inferlog.schemas.errors import Damaged, DataError
from inferlog.schemas.journal.commit import decode_segment
from inferlog.schemas.journal.commit_pb2 import Commit

_READ_AHEAD = 64
_ONE_LISTING = 1000  # names in one answer of S3's
_PROBES = (1, 2, 4, 8, 16, *(4**power for power in range(3, 9)))


class Journal:
    def __init__(self, store: Store, folder: str) -> None:
        self._store, self.folder = store, folder

    def path(self, number: int) -> str:
        return f"{self.folder}/journal_{number}".lstrip("/")

    def read(self, number: int) -> list[Commit] | None:
        """Return a segment's commits, or None if it doesn't exist."""
        data = self._store.read(self.path(number))
        try:
            return None if data is None else decode_segment(data, self._store.url(self.path(number)))
        except Damaged as error:
            raise Damaged(f"{error}. Restore it, or delete it and run `inferlog mend STORE`.") from None

    def commits(self, number: int) -> list[Commit]:
        """Return a segment's commits, and raise DataError if it doesn't exist."""
        commits = self.read(number)
        if commits is None:
            raise self._missing(number)
        return commits

    def length(self) -> int:
        """Return the next free segment number, in O(log n) requests."""
        low, high = -1, 0
        while self._exists(high):
            low, high = high, 2 * high + 1
        length = bisect.bisect(range(high), False, lo=low + 1, key=lambda number: not self._exists(number))
        # At a hole a writer would double records, and a reader leave some out. A lifecycle rule takes the
        # oldest segments first, which a listing shows; one further on shows in probes. `verify` finds any.
        probes = (length + distance for distance in _PROBES)
        later = self.numbers() if length < _ONE_LISTING else list(filter(self._exists, probes))
        if later == list(range(len(later))):  # a listing with no hole, or no probe that found anything
            return max(length, len(later))
        if later[-1] > length:
            if not self._exists(length):
                raise self._missing(length)
            return self.length()  # another writer was at work
        return length

    def span(self) -> range:
        """Return the segment numbers, without a full listing of a long journal."""
        return range(self.length())

    def last_commit(self, length: int) -> Commit | None:
        for number in reversed(range(length)):
            if commits := self.commits(number):
                return commits[-1]
        return None

    def numbers(self) -> list[int]:
        """Return the segment numbers that a listing shows."""
        names = (path[len(self.folder) :].lstrip("/") for path in self._store.files(self.folder))
        return sorted(
            int(found[1]) for name in names if (found := re.fullmatch(r"journal_(0|[1-9][0-9]*)", name))
        )

    def segments(self) -> Iterator[tuple[str, bytes]]:
        """The URL and bytes of each segment, in order."""
        for number in range(max(self.numbers(), default=-1) + 1):
            data = self._store.read(self.path(number))
            if data is None:
                raise self._missing(number)
            yield self._store.url(self.path(number)), data

    def first_at(self, time_ms: int, length: int) -> int:
        """Return the first segment committed at or after a time."""

        def time_of(number: int) -> int:
            last = self.last_commit(number + 1)
            return last.committed_ms if last else 0

        return bisect.bisect_left(range(length), time_ms, key=time_of) if time_ms else 0

    def between(self, since_ms: int, until_ms: int, length: int) -> Iterator[Commit]:
        """Yield the commits of a time range, without reading older segments."""
        for start in range(self.first_at(since_ms, length), length, _READ_AHEAD):
            numbers = range(start, min(start + _READ_AHEAD, length))
            for commit in itertools.chain.from_iterable(self._store.each(self.commits, numbers)):
                if commit.committed_ms >= until_ms:
                    return
                if commit.committed_ms >= since_ms:
                    yield commit

    def _exists(self, number: int) -> bool:
        return self._store.size(self.path(number)) is not None

    def _missing(self, number: int) -> DataError:
        return DataError(
            f"data loss: {self._store.url(self.path(number))} is missing, but a later segment exists. "
            "Restore it, or run `inferlog mend STORE`."
        )
