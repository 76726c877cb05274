"""Which journal segments hold logs or labels of which model, so that a sync reads only the new ones.

It also counts the events that never became logs, so that a report reads no journal for those.
`tables/_index.json` follows from the journals alone. Any sync may overwrite it, and it may be deleted.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.catalog.segments import Segments
from inferlog.pipeline.store.shared_files import models_in
from inferlog.pipeline.streams import DEAD_LETTERS, LABELS, LOGS, Stream
from inferlog.pipeline.tables.extra import TABLES
from inferlog.schemas.calls.times import HOUR_MS
from inferlog.schemas.journal.commit_pb2 import Commit, File
from inferlog.schemas.journal.members import files_of

_PATH = f"{TABLES}/_index.json"
_READ_AHEAD = 64
_LONGEST_LOSS = 31 * 24  # hours
T = TypeVar("T")


class Missing(msgspec.Struct, omit_defaults=True):
    """A model's events of one hour that are not in its logs."""

    lost: float = 0  # dropped by their senders
    rejected: dict[str, float] = {}  # by reason


_Spans = dict[str, dict[str, tuple[int, int]]]  # by model and journal: a first segment, and one past the last


class _Saved(msgspec.Struct):
    # An index without these two is of an earlier release, and is made again.
    missing: dict[str, dict[int, Missing]]  # by model, and by the hour since 1970
    labels: _Spans
    read: dict[str, int] = {}  # by journal, the number of its next segment
    models: _Spans = {}

    def spans(self, stream: Stream) -> _Spans:
        return self.labels if stream == LABELS else self.models


class Index:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._saved = catalog, _Saved({}, {})
        with suppress(msgspec.DecodeError):
            self._saved = msgspec.json.decode(catalog.store.read(_PATH) or b"", type=_Saved)
        self.changed = False
        self._cache = Segments(catalog)  # each model's sync asks for the same ones

    @property
    def models(self) -> list[str]:
        return sorted(self._saved.models)

    @property
    def labelled_models(self) -> list[str]:
        """The models that labels were stored for, whether they have logs or not."""
        return sorted(self._saved.labels)

    @property
    def position(self) -> dict[str, int]:
        """The number of each journal's next segment."""
        return self._saved.read

    def spans(self, model: str, stream: Stream = LOGS) -> dict[str, range]:
        return {folder: range(*span) for folder, span in self._saved.spans(stream).get(model, {}).items()}

    @property
    def missing(self) -> dict[str, dict[int, Missing]]:
        """By model and hour. The name is empty where the model is not known."""
        return self._saved.missing

    def update(self) -> None:
        def unread(folder: str) -> range:
            journal, start = self._catalog.journal_in(folder), self._saved.read.get(folder, 0)
            return range(start, journal.length_after(start)) if start else journal.span()

        folders = [journal.folder for journal in self._catalog.required_journals()]
        for folder, numbers in zip(folders, self._catalog.store.each(unread, folders), strict=True):
            for number, commits in self._segments(folder, numbers, self._cache.commits):
                for stream in (LOGS, LABELS):
                    files = (file for commit in commits for file in commit.files if file.kind == stream.name)
                    for name in {name for file in files for name in models_in(file)}:
                        spans = self._saved.spans(stream).setdefault(name, {})
                        spans[folder] = spans.get(folder, (number,))[0], number + 1
                for commit in commits:
                    self._count_missing(commit)
                self._saved.read[folder], self.changed = number + 1, True

    def _count_missing(self, commit: Commit) -> None:
        def of(model: str, hour: int) -> Missing:
            return self._saved.missing.setdefault(model, {}).setdefault(hour, Missing())

        for loss in commit.lost if commit.agent == LOGS.name else ():
            last = loss.last_ms // HOUR_MS
            hours = range(max(min(loss.first_ms // HOUR_MS, last), last - _LONGEST_LOSS), last + 1)
            for hour in hours:
                of(loss.name, hour).lost += loss.count / len(hours)
        for counts in commit.counts:
            for reason in counts.rejected.keys() & LOGS.reasons:
                for hour, share in _hours_of_rejects(commit, counts.name).items():
                    rejected = of(counts.name, hour).rejected
                    rejected[reason] = rejected.get(reason, 0) + counts.rejected[reason] * share

    def save(self) -> None:
        self._catalog.store.write(_PATH, msgspec.json.encode(self._saved))
        self.changed = False

    def files(
        self, model: str, folder: str, numbers: range, stream: Stream = LOGS
    ) -> Iterator[tuple[int, int, list[File]]]:
        """Yield each segment's number and time, and the model's files of a stream that have not expired."""
        expiry = self._catalog.expiry
        for number, (time_ms, files) in self._segments(folder, numbers, partial(self._cache.files, model)):
            kept = [f for f in files if f.kind == stream.name and not expiry.covers(folder, number, f)]
            yield number, time_ms, kept

    def committed_since(self, model: str, stream: Stream, time_ms: int) -> list[File] | None:
        """Return a model's files that were committed at or after a time, or None if that is all of them."""
        spans = self.spans(model, stream).items()
        firsts = (next(self.files(model, folder, numbers[:1], stream)) for folder, numbers in spans)
        if all(committed_ms >= time_ms for _, committed_ms, _ in firsts):
            return None
        found = []
        for folder, numbers in spans:
            for _, committed_ms, files in self.files(model, folder, numbers[::-1], stream):
                if 0 < committed_ms < time_ms:  # a segment that `mend` has filled in has no time
                    break
                found += files if committed_ms else []
        return found

    def commits_of(self, model: str, paths: set[str]) -> Iterator[tuple[File, Commit]]:
        """Yield these log files of a model with their commits. It reads back from the newest commit."""
        journals = (
            (
                commit
                for _, commits in self._segments(folder, numbers[::-1], self._cache.commits)
                for commit in reversed(commits)
            )
            for folder, numbers in self.spans(model).items()
        )
        newest_first, left = heapq.merge(*journals, key=lambda commit: -commit.committed_ms), set(paths)
        while left and (commit := next(newest_first, None)):
            yield from ((file, commit) for file in files_of(model, commit.files) if file.path in left)
            left.difference_update(file.path for file in commit.files)

    def _segments(
        self, folder: str, numbers: range, read: Callable[[str, int], T]
    ) -> Iterator[tuple[int, T]]:
        """Yield segments, and read further ahead the more have been taken, since a caller may stop early."""
        start = 0
        while some := numbers[start : start + min(start // 4 + 1, _READ_AHEAD)]:
            yield from zip(some, self._catalog.store.each(partial(read, folder), some), strict=True)
            start += len(some)


def _hours_of_rejects(commit: Commit, model: str) -> dict[int, float]:
    """Return the share of a commit's rejected events that each hour gets.

    Their own times are not on record, and a backlog or an import reaches Kafka long after its calls. So they
    go by the model's other events in the commit, and only without those by their time in Kafka.
    """
    files = [
        file for file in (files_of(model, commit.files) if model else commit.files) if file.kind == LOGS.name
    ]
    records = Counter[int]()
    for file in files or (file for file in commit.files if file.kind == DEAD_LETTERS):
        records[file.min_time_ms // HOUR_MS] += max(file.records, 1)
    return {hour: count / records.total() for hour, count in records.items()}
