"""Which files, with which checksums, are committed now. Every reader of a store asks here."""

import hashlib
import re
from collections.abc import Iterable
from datetime import UTC, datetime

from inferlog.pipeline.catalog.journal import Journal
from inferlog.pipeline.catalog.rewrites import Rewrites
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.store.layout import DATA_FOLDERS, JOURNALS, Source, file_origin
from inferlog.pipeline.store.store import Store
from inferlog.pipeline.streams import DEAD_LETTERS
from inferlog.schemas.calls.times import MAX_TIME_MS
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal.commit_pb2 import Commit, File


class _CurrentJournal(Journal):
    """Its commits describe their files as erasures have left them."""

    def __init__(self, store: Store, folder: str, rewrites: Rewrites) -> None:
        super().__init__(store, folder)
        self._rewrites = rewrites

    def read(self, number: int) -> list[Commit] | None:
        commits = super().read(number)
        for commit in commits or ():
            self._check_folder(commit)
        for file in (file for commit in commits or () for file in commit.files):
            if (current := self._rewrites.versions(file)[0]) is not file:
                file.CopyFrom(current)
        return commits

    def _check_folder(self, commit: Commit) -> None:
        """Refuse a copy of a journal, which every reader would count as more records."""
        own = Source(commit.topic, commit.partition)
        is_own = re.fullmatch(f"{JOURNALS}/{re.escape(own.name)}(~[0-9]+)?/{own.partition}", self.folder)
        if commit.topic and self.folder.startswith(f"{JOURNALS}/") and not is_own:
            raise DataError(
                f"{self._store.url(self.folder)} holds commits of {own}, which belong in another folder. "
                f"If it is a copy, move it out of {JOURNALS}/."
            )


class Catalog:
    """Finds a store's journals and committed files. Every method blocks."""

    def __init__(self, store: Store) -> None:
        self.store, self.rewrites = store, Rewrites(store)

    def journal(self, source: Source) -> Journal:
        return self.journal_in(source.folder(JOURNALS))

    def journal_in(self, folder: str) -> Journal:
        return _CurrentJournal(self.store, folder, self.rewrites)

    def journals(self) -> list[Journal]:
        folders = [folder for topic in self.store.folders(JOURNALS) for folder in self.store.folders(topic)]
        folders = [folder for folder in folders if folder.rpartition("/")[2].isdecimal()]
        folders.sort(key=lambda folder: (folder.rpartition("/")[0], len(folder), folder))
        return [self.journal_in(folder) for folder in folders]

    def required_journals(self) -> list[Journal]:
        if found := self.journals():
            return found
        raise SetupError(f"{self.store.url()} has no journal: no worker has committed anything there")

    def is_unpublished(self, commit: Commit) -> bool:
        """Return whether one of its files is still only staged. That is deleted last, hence this order."""
        size = self.store.size
        return any(size(file.path) is None and size(file.staged_path) is not None for file in commit.files)

    def content(self, file: File) -> tuple[File, bytes] | None:
        """Return a committed file's current description and its bytes, or None if it has expired."""
        read = self.store.read
        # A staged file goes after its copy comes, hence this order.
        for path in filter(None, (file.path, file.staged_path, file.path)):
            if (data := read(path)) is not None:
                break
        else:
            return None
        digest = hashlib.sha256(data).hexdigest()
        if found := self.rewrites.either(file, lambda version: version if version.sha256 == digest else None):
            return found, data
        if read(file.path) not in (data, None):  # an erasure has replaced it since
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
