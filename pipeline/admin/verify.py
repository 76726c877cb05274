"""Checks a store against its journals: each commit, and each file. It is safe beside running workers.

With `--since`, stray files are looked for only in the folders that the range's commits wrote to.
"""

import functools
import hashlib
import posixpath
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import BinaryIO, cast

from inferlog.pipeline.catalog.catalog import Catalog, Journal
from inferlog.pipeline.catalog.expiry import Expiry
from inferlog.pipeline.catalog.rewrites import REWRITES, is_deleted
from inferlog.pipeline.kafka.offsets import Lag
from inferlog.pipeline.store.layout import JOURNALS, file_origin
from inferlog.pipeline.store.shared_files import scan_members
from inferlog.pipeline.store.store import Store, StoreError
from inferlog.pipeline.streams import DEAD_LETTERS, TRAINING
from inferlog.schemas.calls.attachments import FILES
from inferlog.schemas.calls.times import DAY_MS
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.recordio import read_frames
from inferlog.schemas.inflate import PieceStream, decompressed
from inferlog.schemas.journal.commit import ENDS, describe_loss, records_ended
from inferlog.schemas.journal.commit_pb2 import Commit, File
from inferlog.schemas.journal.members import by_model

_BLOCK = 2**20
_READ_AHEAD = 64


@dataclass
class Finding:
    kind: str
    path: str
    detail: str


def commit_events(url: str, commit: Commit) -> Iterator[Finding]:
    """Yield the truncations and mended gaps of a commit, which are worth knowing but no faults."""
    where, start, end = f"{commit.topic}/{commit.partition}", commit.start_offset, commit.end_offset
    if commit.truncated_from:
        detail = f"Kafka's log of {where} was cut back from offset {commit.truncated_from} to {start}"
        detail += "; the records that it lost are stored, and so are the new ones"
        yield Finding("truncated", url, detail)
    if commit.journal_gap and commit.lost_segments:
        detail = f"commits of {where} before offset {end} were lost; {len(commit.files)} files are kept"
        yield Finding("journal_gap", url, detail)


def _offsets(commit: Commit, start: int, end: int) -> str:
    return f"offsets {start} to {end - 1} of {commit.topic}/{commit.partition}"


def commit_losses(url: str, commit: Commit, expiry: Expiry) -> Iterator[Finding]:
    """Yield what a commit records as lost, but for what `expire` would have deleted by now anyway."""
    for lost in commit.expired:
        if commit.committed_ms >= expiry.first_day(None) * DAY_MS:
            waited = lost.end_offset <= (commit.truncated_from or commit.start_offset)
            when = "while they waited" if waited else "before they were read"
            offsets = _offsets(commit, lost.start_offset, lost.end_offset)
            yield Finding("expired", url, f"Kafka deleted {offsets} {when}")
    for loss in commit.lost:
        model = None if commit.agent == TRAINING.name else loss.name
        if loss.last_ms >= expiry.first_day(model) * DAY_MS:
            yield Finding("lost", url, describe_loss(loss))


def commit_problems(url: str, commit: Commit, previous: Commit | None) -> Iterator[Finding]:
    """Yield the gaps, overlaps and wrong counts of a commit that follows `previous`."""
    offsets = functools.partial(_offsets, commit)
    start, end = commit.start_offset, commit.end_offset
    joins_at = commit.truncated_from or start
    if previous and previous.end_offset < joins_at:
        yield Finding("gap", url, f"no commit holds {offsets(previous.end_offset, joins_at)}")
    if previous and previous.end_offset > joins_at:
        yield Finding("overlap", url, f"two commits hold {offsets(start, min(end, previous.end_offset))}")
    if commit.journal_gap:  # its counts were lost
        return
    written = sum(counts.written for counts in commit.counts)
    sampled_out = sum(counts.sampled_out for counts in commit.counts)
    rejected = sum(sum(counts.rejected.values()) for counts in commit.counts)
    letters = sum(file.records for file in commit.files if file.kind == DEAD_LETTERS)
    kept = sum(file.records for file in commit.files) - letters
    ended = sum(map(records_ended, commit.counts)) + commit.lost_halves + commit.loss_notices + commit.pieces
    waited = commit.waited
    if previous and not previous.journal_gap:
        waited = len(previous.waiting)
    adds_up = ended + len(commit.waiting) - waited == commit.records_read <= end - start
    if not adds_up or (kept, letters) != (written, rejected):
        detail = (
            f"{offsets(start, end)}: {commit.records_read} read, but {written} written ({kept} in files), "
            f"{sampled_out} sampled out and {rejected} rejected ({letters} in files)"
        )
        if waited or commit.waiting:
            detail += f"; {waited} halves waited before, and {len(commit.waiting)} after"
        yield Finding("wrong_counts", url, detail)


def measure(store: Store, file: File) -> tuple[str, int]:
    """Read a file once, and return its SHA-256 and its number of rows."""
    url, digest = store.url(file.path), hashlib.sha256()

    def hashed_blocks() -> Iterator[bytes]:
        while block := source.read(_BLOCK):
            digest.update(block)
            yield block

    if file.kind == FILES:
        with store.open(file.path) as source:
            deque(hashed_blocks(), 0)
        return digest.hexdigest(), 1
    with (
        store.open(file.path) as source,
        decompressed(cast(BinaryIO, PieceStream(hashed_blocks())), url) as content,
    ):
        if file.kind == TRAINING.name:
            rows = sum(1 for _ in read_frames(content, url))
        else:
            rows = sum(block.count(b"\n") for block in iter(lambda: content.read(_BLOCK), b""))
    return digest.hexdigest(), rows


def content_problem(store: Store, file: File) -> Finding | None:
    url = store.url(file.path)
    try:
        digest, rows = measure(store, file)
    except DataError as error:
        return Finding("wrong_content", url, str(error).removeprefix(f"{url}: "))
    if digest != file.sha256:
        return Finding("wrong_content", url, f"expected SHA-256 {file.sha256}, found {digest}")
    if rows != file.rows:
        return Finding("wrong_content", url, f"expected {file.rows} rows, found {rows}")
    return None


@dataclass
class Report:
    ok: bool = True
    journals: int = 0
    commits: int = 0
    records_read: int = 0
    written: int = 0
    sampled_out: int = 0
    rejected: int = 0
    paired: int = 0
    unpaired: int = 0
    repeated: int = 0
    erased: int = 0
    lost: int = 0
    waiting: int = 0
    files: int = 0
    bytes: int = 0
    problems: list[Finding] = field(default_factory=list)
    events: list[Finding] = field(default_factory=list)
    unpublished: list[str] = field(default_factory=list)
    lag: list[Lag] | None = None
    tables: int = 0
    notes: list[str] = field(default_factory=list)  # no faults, but worth knowing


class Audit:
    """One run of `inferlog verify`. `advance` is called with the number of files that were just checked."""

    def __init__(self, store: Store, times: range, deep: bool, advance: Callable[[int], None]) -> None:
        self._store, self._times, self._deep, self._advance = store, times, deep, advance
        self._report = Report()
        self.last_commits: list[Commit] = []
        self._catalog = Catalog(store)
        self._whole = times.start <= 0
        # Listed before the journals are read: a file that is published by now has its commit by then.
        # With a start time, only the folders that the range's commits wrote to are listed, as they come up.
        self._unclaimed = self._catalog.stored_files() if self._whole else {}
        self._listed: set[str] = set()
        self._claimed: set[str] = set()
        # Per journal, the offsets whose commits lie before and after those that were read.
        self._unread: dict[str, tuple[range, range]] = {}

    def run(self) -> Report:
        report, catalog = self._report, self._catalog
        find_journals = catalog.journals if self._unclaimed else catalog.required_journals
        for journal in find_journals(with_expired=True, whole_files=True):
            report.journals += 1
            self._check_journal(journal)
        if not self._whole:
            self._allow_for_later_commits()
        for path in sorted(filter(self._should_be_claimed, self._unclaimed.keys() - self._claimed)):
            self._fault("stray_file", path, "no commit names this file")
        catalog.rewrites.refresh()
        if catalog.rewrites.unfinished:
            detail = "an erasure is not finished; if it is not running, run it again"
            self._fault("unfinished_erasure", REWRITES, detail)
        if catalog.expiry.refresh().unfinished:
            report.notes.append("`expire` has not finished deleting; if it is not running, run it again.")
        report.ok = not report.problems
        return report

    def _allow_for_later_commits(self) -> None:
        """Excuse the files of commits that were made between reading a journal and listing its folders."""
        for journal in self._catalog.journals(whole_files=True):
            earlier, later = self._unread.get(journal.folder, (range(0), range(0)))
            with suppress(DataError):
                if last := journal.last_commit(journal.length()):
                    self._unread[journal.folder] = earlier, range(later.start, last.end_offset)

    def _numbers(self, journal: Journal) -> Sequence[int]:
        if not self._whole:
            with suppress(DataError):  # the listing says which segments are missing
                return journal.span()
        numbers = journal.numbers()
        for before, number in zip([-1, *numbers], numbers, strict=False):
            # A listing can miss a segment that was written while it ran.
            if number > before + 1 and self._store.size(journal.path(before + 1)) is None:
                self._fault("missing_segment", journal.path(before + 1), f"missing, but {number} exists")
        return numbers

    def _check_journal(self, journal: Journal) -> None:
        numbers = self._numbers(journal)
        length = numbers[-1] + 1 if numbers else 0
        first, stop, previous, last = 0, length, None, None
        with suppress(DataError):  # reading the segments in order names the damaged one
            last = journal.last_commit(length)
            if last and last.committed_ms >= self._times.stop:
                stop = journal.first_at(self._times.stop, length)
            start = journal.first_at(self._times.start, length)
            first, previous = start, journal.last_commit(start)
        earlier = range(max(previous.end_offset, previous.reused_until) if previous else 0)
        for path, commits in self._segments(journal, [n for n in numbers if first <= n < stop]):
            for commit in commits:
                self._report.problems += commit_problems(self._store.url(path), commit, previous)
                self._report.problems += commit_losses(self._store.url(path), commit, self._catalog.expiry)
                self._report.events += commit_events(self._store.url(path), commit)
                self._count(commit)
                previous = commit
        self._report.waiting += len(previous.waiting) if previous else 0
        later = range(
            min([previous.end_offset, *previous.waiting]) if previous else 0,
            last.end_offset if last and stop < length else 0,
        )
        self._unread[journal.folder] = earlier, later
        self.last_commits += [last] if last else []

    def _segments(self, journal: Journal, numbers: list[int]) -> Iterator[tuple[str, list[Commit]]]:
        def read(number: int) -> list[Commit]:
            try:
                return journal.commits(number)
            except DataError as error:
                self._fault("damaged_segment", journal.path(number), str(error))
                return []

        for start in range(0, len(numbers), _READ_AHEAD):
            some = numbers[start : start + _READ_AHEAD]
            segments = self._store.each(read, some)
            files = [
                (number, file)
                for number, commits in zip(some, segments, strict=True)
                for commit in commits
                for file in commit.files
            ]
            if not self._whole:
                folders = {posixpath.dirname(file.path) for _, file in files} - self._listed
                self._unclaimed |= self._catalog.stored_files(folders)
                self._listed |= folders
                self._claimed.update(file.path for _, file in files)
            checked = self._store.each(lambda one: self._check_file(journal, *one), files)
            sizes = [file.bytes for (_, file), is_kept in zip(files, checked, strict=True) if is_kept]
            self._report.files += len(sizes)
            self._report.bytes += sum(sizes)
            self._advance(len(files))
            yield from zip(map(journal.path, some), segments, strict=True)

    def _count(self, commit: Commit) -> None:
        report = self._report
        report.commits += 1
        report.records_read += commit.records_read
        report.lost += sum(loss.count for loss in commit.lost)
        for counts in commit.counts:
            for name in (*ENDS, "paired", "unpaired"):
                setattr(report, name, getattr(report, name) + getattr(counts, name))
            report.rejected += sum(counts.rejected.values())

    def _check_file(self, journal: Journal, segment: int, file: File) -> bool:
        """Check a committed file, and return True, unless it has expired."""
        size, expiry = self._unclaimed.pop(file.path, None), self._catalog.expiry
        if file.members:
            return self._check_shared(journal, segment, file, size)
        if expiry.covers(journal.folder, segment, file) or (is_deleted(file) and size is None):
            return False
        try:
            problem = self._file_problem(file, size)
        except StoreError:
            if self._store.size(file.path) is not None:
                raise
            problem = self._file_problem(file, None)
        if problem:
            expiry.refresh()  # it may have begun since
            if expiry.covers(journal.folder, segment, file):
                return False
            self._report.problems.append(problem)
        return True

    def _check_shared(self, journal: Journal, segment: int, file: File, size: int | None) -> bool:
        """Do the same for a shared file. A problem counts only if no rewrite or expiry began meanwhile."""
        rewrites, expiry = self._catalog.rewrites, self._catalog.expiry
        while True:
            known = len(rewrites.done), rewrites.pending, expiry.record
            gone = expiry.members_covered(journal.folder, segment, file)
            if len(gone) == len(file.members):
                return False
            if not (problem := self._shared_problem(file, gone, size)):
                return True
            rewrites.refresh()
            if known == (len(rewrites.done), rewrites.pending, expiry.refresh()):
                self._report.problems.append(problem)
                return True

    def _shared_problem(self, file: File, gone: list[File], size: int | None) -> Finding | None:
        """Compare a shared file with its members. Those that are `gone` may be in it until `expire` ends."""
        store, url = self._store, self._store.url(file.path)
        if size is None:
            # In this order, because a worker copies the file before it deletes the staged one.
            staged, size = store.size(file.staged_path), store.size(file.path)
            if size is None and staged is not None and (staged == file.bytes or gone):
                self._report.unpublished.append(url)
                return None
        if size is None:
            return self._problem(file, None)
        if size == file.bytes and not self._deep:
            return None
        try:
            with store.open(file.path) as stream:
                detail = self._wrong_member(file, gone, list(scan_members(stream, file.path, url)))
        except DataError as error:
            detail = str(error).removeprefix(f"{url}: ")
        except OSError:
            if store.size(file.path) is not None:
                raise
            return self._problem(file, None)
        if detail and size != file.bytes:
            return Finding("wrong_size", url, f"expected {file.bytes} bytes, found {size}; {detail}")
        return Finding("wrong_content", url, detail) if detail else None

    def _wrong_member(self, file: File, gone: list[File], found: list[File]) -> str | None:
        """Return what is wrong with the members that were found in a shared file, if anything is."""
        left, optional = deque(found), {member.name for member in gone}
        for member in by_model([file]):
            versions = [(one.sha256, one.rows) for one in self._catalog.rewrites.versions(member)]
            if left and (left[0].sha256, left[0].rows) in versions:
                left.popleft()
            elif member.name not in optional and all(rows for _, rows in versions):
                return f"the member of {member.name!r} is missing, or is not what was committed"
        return f"no commit names the member at byte {left[0].offset}" if left else None

    def _file_problem(self, file: File, size: int | None) -> Finding | None:
        store = self._store
        if size is None:
            # In this order, because a worker copies the file before it deletes the staged one.
            staged, size = store.size(file.staged_path), store.size(file.path)
            if size is None and staged == file.bytes:
                self._report.unpublished.append(store.url(file.path))
                return None
        problem = self._problem(file, size)
        return problem if problem and not self._is_being_erased(file) else None

    def _problem(self, file: File, size: int | None) -> Finding | None:
        url = self._store.url(file.path)
        if size is None:
            return (
                None if is_deleted(file) else Finding("missing_file", url, "committed, but not in the store")
            )
        if size != file.bytes:
            return Finding("wrong_size", url, f"expected {file.bytes} bytes, found {size}")
        return content_problem(self._store, file) if self._deep else None

    def _is_being_erased(self, file: File) -> bool:
        """Return whether the file matches an erasure that is pending, or that came after the listing."""

        def sound(version: File) -> bool | None:
            return None if self._problem(version, self._store.size(file.path)) else True

        return bool(self._catalog.rewrites.either(file, sound))

    def _should_be_claimed(self, path: str) -> bool:
        origin = file_origin(path)
        if origin is None:
            return True
        name, partition, offset = origin
        return not any(offset in span for span in self._unread.get(f"{JOURNALS}/{name}/{partition}", ()))

    def _fault(self, kind: str, path: str, detail: str) -> None:
        self._report.problems.append(Finding(kind, self._store.url(path), detail))
