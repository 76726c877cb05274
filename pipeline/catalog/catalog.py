"""Reads the journals, to tell which files with which checksums are committed now. Every reader asks here."""

import bisect
import hashlib
import io
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime

from inferlog.pipeline.catalog.expiry import Expiry
from inferlog.pipeline.catalog.rewrites import Rewrites, file_key
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.store.layout import DATA_FOLDERS, JOURNALS, Source, file_origin, is_shared
from inferlog.pipeline.store.shared_files import bytes_of, joined, scan_members
from inferlog.pipeline.store.store import Store
from inferlog.pipeline.streams import DEAD_LETTERS
from inferlog.schemas.calls.times import MAX_TIME_MS
from inferlog.schemas.errors import Damaged, DataError
from inferlog.schemas.journal.commit import decode_segment
from inferlog.schemas.journal.commit_pb2 import Commit, File
from inferlog.schemas.journal.members import by_model, shared_file

_READ_AHEAD = 64
_ONE_LISTING = 1000  # names in one answer of S3's
_SEGMENT_NAME = re.compile(r"journal_(0|[1-9][0-9]*)")
_PROBES = (1, 2, 4, 8, 16, *(4**power for power in range(3, 9)))


def _numbers_in(names: Iterable[str]) -> list[int]:
    return sorted(int(found[1]) for found in map(_SEGMENT_NAME.fullmatch, names) if found)


class Journal:
    """Reads one partition's segments, journal_0, journal_1, …, from their folder."""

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
        # oldest segments first, which a listing shows. Of a long journal only the part after the supposed end
        # is listed, and probes look further on. `verify` lists all of it.
        if length < _ONE_LISTING:
            later = self.numbers()
        else:
            probes = (length + distance for distance in _PROBES)
            later = sorted({*self._listed_from(length), *filter(self._exists, probes)})
        if later == list(range(len(later))):  # a listing with no hole, or nothing after the end
            return max(length, len(later))
        if later[-1] > length:
            if not self._exists(length):
                raise self._missing(length)
            return self.length()  # another writer was at work
        return length

    def length_after(self, known: int) -> int:
        """Return the length of a journal that once had `known` segments. A listing often saves the search."""
        found = self.numbers() if known < _ONE_LISTING else self._listed_from(known - 1)
        new = [number for number in found if number >= known - 1]
        if 0 < len(new) < _ONE_LISTING and new == list(range(known - 1, known - 1 + len(new))):
            return new[-1] + 1
        return self.length()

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
        return _numbers_in(path[len(self.folder) :].lstrip("/") for path in self._store.files(self.folder))

    def segments(self) -> Iterator[tuple[str, bytes]]:
        """Yield the URL and the bytes of each segment, in order."""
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

    def numbered(self, numbers: range) -> Iterator[tuple[int, list[Commit]]]:
        """Yield each of these segments' number and commits."""
        for start in range(0, len(numbers), _READ_AHEAD):
            some = numbers[start : start + _READ_AHEAD]
            yield from zip(some, self._store.each(self.commits, some), strict=True)

    def between(self, since_ms: int, until_ms: int, length: int) -> Iterator[Commit]:
        """Yield the commits of a time range, without reading older segments."""
        for _, commits in self.numbered(range(self.first_at(since_ms, length), length)):
            for commit in commits:
                if commit.committed_ms >= until_ms:
                    return
                if commit.committed_ms >= since_ms:
                    yield commit

    def _listed_from(self, first: int) -> list[int]:
        """Return segment numbers from `first` on: all on a disk, and at least the next 2,000 in a bucket."""
        prefixes = [f"journal_{first // 1000 + ahead}" for ahead in range(3)]  # of 1,000 numbers each
        return [number for number in _numbers_in(self._store.names(self.folder, prefixes)) if number >= first]

    def _exists(self, number: int) -> bool:
        return self._store.size(self.path(number)) is not None

    def _missing(self, number: int) -> DataError:
        return DataError(
            f"data loss: {self._store.url(self.path(number))} is missing, but a later segment exists. "
            "Restore it, or run `inferlog mend STORE`."
        )


def topic_journals(store: Store, source: Source) -> list[Journal]:
    """Return the journal of each partition of the source's topic, in its generation."""
    return [Journal(store, folder) for folder in store.folders(f"{JOURNALS}/{source.name}")]


class _CurrentJournal(Journal):
    """A journal whose commits describe their files as erasures and `expire` have left them."""

    def __init__(self, catalog: "Catalog", folder: str, with_expired: bool, whole_files: bool) -> None:
        super().__init__(catalog.store, folder)
        self._rewrites, self._expiry = catalog.rewrites, catalog.expiry
        self._with_expired, self._whole_files = with_expired, whole_files

    def read(self, number: int) -> list[Commit] | None:
        commits = super().read(number)
        for commit in commits or ():
            self._check_folder(commit)
            for at in reversed(range(len(commit.files))):
                if (current := self._current(number, file := commit.files[at])) is None:
                    del commit.files[at]
                elif current is not file:
                    file.CopyFrom(current)
            if not self._whole_files and any(file.members for file in commit.files):
                files = by_model(commit.files)
                commit.ClearField("files")
                commit.files.extend(files)
        return commits

    def _current(self, number: int, file: File) -> File | None:
        """Return a file as it is now, or None if it has expired and is to be left out."""
        if file.members:
            return self._current_shared(number, file)
        if is_shared(file.path) and not self._whole_files:  # `mend` has adopted it after its last line went
            return None
        if not self._with_expired and self._expiry.covers(self.folder, number, file):
            return None
        return self._rewrites.versions(file)[0]

    def _current_shared(self, number: int, file: File) -> File | None:
        """Work out where each member lies once erasures and `expire` have done what is on record."""
        gone = {member.name for member in self._expiry.members_covered(self.folder, number, file)}
        if len(gone) == len(file.members) and not self._with_expired:
            return None
        if not (gone or self._rewrites.has_changed(file.path)):
            return file
        members, offset = [], 0
        for member in (self._rewrites.versions(committed)[0] for committed in by_model([file])):
            member.offset, offset = offset, offset + (0 if member.name in gone else member.bytes)
            if self._with_expired or member.name not in gone:
                members.append(member)
        current = shared_file(members)  # with no checksum: only those of the members are known now
        current.bytes = offset or len(joined([], file.path))
        return current

    def _check_folder(self, commit: Commit) -> None:
        """Refuse a copy of a journal, which every reader would count as more records."""
        own = Source(commit.topic, commit.partition)
        is_own = re.fullmatch(f"{JOURNALS}/{re.escape(own.name)}(~[0-9]+)?/{own.partition}", self.folder)
        if commit.topic and self.folder.startswith(f"{JOURNALS}/") and not is_own:
            raise DataError(
                f"{self._store.url(self.folder)} holds commits of {own}, which belong in another folder. "
                f"If it is a copy, move it out of {JOURNALS}/."
            )


def _published_or_staged(file: File, read: Callable[[str], bytes | None]) -> bytes | None:
    """A staged file goes after its copy comes, hence the order of these reads."""
    found = map(read, filter(None, (file.path, file.staged_path, file.path)))
    return next((data for data in found if data is not None), None)


def _is_content(file: File, data: bytes) -> bool:
    return hashlib.sha256(data).hexdigest() == file.sha256


class Catalog:
    """Finds a store's journals and committed files. Every method blocks.

    A journal's commits leave out the files that `expire` has deleted, unless it is asked for `with_expired`.
    They have a `File` for each member of a shared file, unless it is asked for `whole_files`.
    """

    def __init__(self, store: Store) -> None:
        self.store, self.rewrites, self.expiry = store, Rewrites(store), Expiry(store)
        # By shared file, how far its last member to be searched for was from where it was expected.
        self._shifts: dict[str, int] = {}
        # The last search's path and the number of rewrites then, and the names and checksums that it found.
        self._last_search: tuple[tuple[str, int] | None, set[str]] = None, set()

    def __reduce__(self) -> tuple[type, tuple[Store]]:
        """A task on a cluster reads the erasures and the expiry for itself."""
        return Catalog, (self.store,)

    def journal(self, source: Source, with_expired: bool = False, whole_files: bool = False) -> Journal:
        return self.journal_in(source.folder(JOURNALS), with_expired, whole_files)

    def journal_in(self, folder: str, with_expired: bool = False, whole_files: bool = False) -> Journal:
        return _CurrentJournal(self, folder, with_expired, whole_files)

    def journals(self, with_expired: bool = False, whole_files: bool = False) -> list[Journal]:
        folders = [folder for topic in self.store.folders(JOURNALS) for folder in self.store.folders(topic)]
        folders = [folder for folder in folders if folder.rpartition("/")[2].isdecimal()]
        folders.sort(key=lambda folder: (folder.rpartition("/")[0], len(folder), folder))
        return [self.journal_in(folder, with_expired, whole_files) for folder in folders]

    def required_journals(self, with_expired: bool = False, whole_files: bool = False) -> list[Journal]:
        if found := self.journals(with_expired, whole_files):
            return found
        raise SetupError(f"{self.store.url()} has no journal: no worker has committed anything there")

    def is_unpublished(self, commit: Commit) -> bool:
        """Return whether a file of the commit is still only staged."""
        size = self.store.size
        return any(size(file.path) is None and size(file.staged_path) is not None for file in commit.files)

    def content(self, file: File) -> tuple[File, bytes] | None:
        """Return a committed file's current description and its bytes, or None if it has expired.

        Of a member of a shared file it reads and returns only that member's bytes.
        """
        if file.HasField("offset"):
            return self._member_content(file)
        if (data := _published_or_staged(file, self.store.read)) is None:
            return None
        digest = hashlib.sha256(data).hexdigest()
        if found := self.rewrites.either(file, lambda version: version if version.sha256 == digest else None):
            return found, data
        return self._read_again(file, data)

    def neighbours(self, files: Iterable[File]) -> dict[tuple[str, str], tuple[File, bytes]]:
        """Return the content of members by their `file_key`, with one request for each shared file.

        This only saves requests. It leaves out other files, and members that are not where they should be.
        """
        by_path = defaultdict(list)
        for file in files:
            if file.HasField("offset"):
                by_path[file.path].append(self.rewrites.versions(file)[0])

        def read(members: list[File]) -> list[tuple[File, bytes]]:
            start, end = min(one.offset for one in members), max(one.offset + one.bytes for one in members)
            data = self.store.read_range(members[0].path, start, max(end - start, 1)) or b""
            return [(one, data[one.offset - start : one.offset - start + one.bytes]) for one in members]

        found = itertools.chain.from_iterable(self.store.each(read, by_path.values()))
        return {file_key(one): (one, data) for one, data in found if _is_content(one, data)}

    def _member_content(self, file: File) -> tuple[File, bytes] | None:
        current = self.rewrites.versions(file)[0]
        if not current.bytes:  # all its lines are erased
            return current, b""
        start = max(file.offset + self._shifts.get(file.path, 0), 0)
        data = _published_or_staged(file, lambda path: self.store.read_range(path, start, current.bytes))
        if data is None:
            return None
        return (current, data) if _is_content(current, data) else self._moved_member(file)

    def _moved_member(self, file: File) -> tuple[File, bytes] | None:
        """Search a shared file for a member, which moves when a rewrite changes one before it."""
        state, (searched, present) = (file.path, len(self.rewrites.done)), self._last_search
        digests = (version.sha256 for version in self.rewrites.versions(file))
        if searched == state and present.isdisjoint([file.name, *digests]):
            return None  # `erase` asks for each of a file's expired members in turn
        if (data := _published_or_staged(file, self.store.read)) is None:
            return None
        members = list(scan_members(io.BytesIO(data), file.path, self.store.url(file.path)))
        held, names = {member.sha256: member for member in members}, {member.name for member in members}
        self._last_search = state, {*held, *names}
        found = self.rewrites.either(file, lambda one: one if one.sha256 in held or not one.bytes else None)
        if found is None:
            return self._read_again(file, data) if file.name in names else None
        if not found.bytes:
            return found, b""
        # The members after it have moved as far, so the next model's can be read by its range again.
        self._shifts[file.path] = held[found.sha256].offset - file.offset
        return found, bytes_of(held[found.sha256], data)

    def _read_again(self, file: File, unexpected: bytes) -> tuple[File, bytes] | None:
        if self.store.read(file.path) not in (unexpected, None):  # an erasure has replaced it since
            return self.content(file)
        raise DataError(f"{self.store.url(file.path)} is not what was committed; `verify --deep` says more")

    def stored_files(self, folders: Iterable[str] = DATA_FOLDERS) -> dict[str, int]:
        """Return the size of each file in these folders by its path, whether a commit names it or not."""
        return {
            path: size for found in self.store.each(self.store.files, folders) for path, size in found.items()
        }

    def dead_letter_files(self, times: range) -> list[str]:
        """Return the dead-letter files of the days that the range of Kafka timestamps touches."""
        first, last = (
            datetime.fromtimestamp(min(max(ms, 0), MAX_TIME_MS) // 1000, UTC).strftime("dt=%Y-%m-%d")
            for ms in (times.start, times.stop)
        )
        days = [day for topic in self.store.folders(DEAD_LETTERS) for day in self.store.folders(topic)]
        found = self.stored_files(day for day in days if first <= day.rpartition("/")[2] <= last)
        return sorted(filter(file_origin, found))
