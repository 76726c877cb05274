"""One erasure: the search, which writes nothing, and then the rewrite. docs/erasing.md has the steps."""

import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec

from inferlog.pipeline.admin.erasure.labels import Labels
from inferlog.pipeline.admin.erasure.letters import DeadLetters
from inferlog.pipeline.admin.erasure.logs import Logs
from inferlog.pipeline.admin.erasure.place import Place, Search
from inferlog.pipeline.admin.erasure.shards import Shards, SnapshotShards
from inferlog.pipeline.admin.erasure.staging import settle_staged
from inferlog.pipeline.admin.erasure.summaries import Provenances, Vocabularies
from inferlog.pipeline.admin.erasure.table_rows import lone_matches
from inferlog.pipeline.admin.erasure.training_sets import ChatIds, Chats, ParquetSets
from inferlog.pipeline.catalog.rewrites import Content, Replacement, Rewrite
from inferlog.pipeline.errors import Stop
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.tables.columns import key_of
from inferlog.pipeline.tables.delta import Table
from inferlog.pipeline.tables.sync import few_at_a_time
from inferlog.pipeline.tables.upkeep import sweep
from inferlog.schemas.calls.times import MAX_TIME_MS
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal.commit_pb2 import Commit, File

# Searched after the logs and the tables, which tell whose calls match. Parquet sets can tell of calls that
# both have lost. Dead letters come twice, since the halves of a call can lie in two files.
PLACES: tuple[type[Place], ...] = (
    ParquetSets,
    DeadLetters,
    DeadLetters,
    Labels,
    Shards,
    SnapshotShards,
    ChatIds,
    Chats,
    Vocabularies,
    Provenances,
)


@dataclass
class Match:
    place: Place
    file: File
    rows: int


class Erasure:
    def __init__(self, tables: Tables, search: Search, advance: Callable[[int], None]) -> None:
        self._tables, self.search, self._advance = tables, search, advance
        self._catalog, self._store = tables.catalog, tables.store
        self.matches: dict[str, Match] = {}  # by path
        self.table_rows: dict[str, dict[str, list[tuple[int, int]]]] = {}
        self.last_commits: list[Commit] = []
        self.resumed: Rewrite | None = None
        self._number = 0  # of the rewrite, as of the search
        self.staged = 0  # files of commits that are not made yet

    def prepare(self) -> None:
        """Finish what workers and an earlier erasure have left half done."""
        self.staged = settle_staged(self._catalog)
        # One that died after its files were replaced has given no receipt either.
        behind = (one for table in self._stored_tables() for one in self._tables.sync.unapplied(table))
        last = self._catalog.rewrites.done[-1:]
        self.resumed = self._catalog.rewrites.pending or next((one for one in behind if one in last), None)
        self._catalog.rewrites.finish()
        self.clean_tables()

    def find(self) -> None:
        search = self.search
        self._number = len(self._catalog.rewrites.done)
        files = self._files()
        search.paths = {file.path for file in files}
        tables = [table for table in self._stored_tables() if search.covers(table.model)]
        for table in tables:
            if "outputs" in table.schema.names:
                search.known_outputs[table.model] = set(map(key_of, table.schema.field("outputs").type))
        present = self._search(logs := Logs(search), files)
        search.expired = sum(file.kind == logs.folder and logs.takes(file) for file in files) - len(present)
        for table in tables:
            if found := lone_matches(self._tables, table, search, present):
                self.table_rows[table.model] = found
        for place in PLACES:
            self._search(place(search), files)

    def rewrite(self) -> Rewrite | None:
        """Replace the files. From its commit on, the next erasure finishes it if this one can't."""
        if not (self.matches or self.table_rows):
            return None
        rewrites = self._catalog.rewrites
        rewrite = Rewrite(field=self.search.target.field, table_rows=self.table_rows)
        for match in self.matches.values():
            found = self._content(match.file)
            if found is None:
                raise Stop(f"{self._store.url(match.file.path)} has just expired; run the erasure again")
            file, data = found
            cleaned = match.place.clean(file, data)
            digest = hashlib.sha256(cleaned.data).hexdigest()
            new = self.search.changed[file.sha256] = Content(len(cleaned.data), digest, *cleaned[1:])
            staged = self.search.staged[file.path] = rewrites.staging_path(rewrite, self._number)
            self._store.write(staged, cleaned.data)
            times = file.min_time_ms, file.max_time_ms
            rewrite.files.append(
                Replacement(
                    file.path, file.kind, file.name, *times, staged, Content.of(file), new, match.rows
                )
            )
            self._advance(1)
        rewrite.committed_ms = int(time.time() * 1000)
        rewrites.commit(rewrite, self._number)
        return rewrite

    def clean_tables(self) -> list[Table]:
        """Apply the rewrites, and delete all that only older versions need."""
        self._tables.index.update()
        cleaned = []
        for table in self._stored_tables():
            if self.search.covers(table.model) or self._tables.sync.unapplied(table):
                cleaned.append(table := self._tables.sync.run(table.model, catch_up=False).table)
                sweep(table, self._store.files(table.folder))
        return cleaned

    def _stored_tables(self) -> Iterator[Table]:
        return filter(None, map(self._tables.stored, self._tables.models()))

    def _files(self) -> list[File]:
        """Those that are committed, and any others in the places' folders."""
        listed = self._catalog.stored_files({Logs.folder, *(place.folder for place in PLACES)})
        files = {
            path: File(path=path, kind=path.partition("/")[0], bytes=size, max_time_ms=MAX_TIME_MS)
            for path, size in listed.items()
        }
        for journal in self._catalog.required_journals():
            commit = None
            for commit in journal.between(0, 2**63, journal.length()):
                files |= {file.path: file for file in commit.files}
            self.last_commits += [commit] if commit else []
        return [files[path] for path in sorted(files)]

    def _search(self, place: Place, files: list[File]) -> list[str]:
        """Returns the paths of the files that are still there."""
        present = []
        for some in few_at_a_time([one for one in files if one.kind == place.folder and place.takes(one)]):
            for file, found in zip(some, self._store.each(self._readable, some), strict=True):
                if found:
                    present.append(file.path)
                    self._search_file(place, *found)
            self._advance(len(some))
        return present

    def _search_file(self, place: Place, file: File, data: bytes, is_sound: bool) -> None:
        try:
            rows = place.count(file, data)
        except (msgspec.DecodeError, KeyError, RecursionError):
            raise DataError(f"{self._store.url(file.path)} is damaged, so it can't be searched") from None
        if rows is not None:
            if not is_sound:  # a rewrite would give the change our checksum
                raise DataError(f"{self._store.url(file.path)} has a match, but is not what was committed")
            self.matches[file.path] = Match(place, file, rows)
            self.search.matched.add(file.path)
            self.search.changed[file.sha256] = None

    def _readable(self, file: File) -> tuple[File, bytes, bool] | None:
        """A file that was changed by hand only stands in the way if it has a match."""
        try:
            found = self._content(file)
            return (*found, True) if found else None
        except DataError:
            return file, self._store.read(file.path) or b"", False

    def _content(self, file: File) -> tuple[File, bytes] | None:
        if file.sha256:
            return self._catalog.content(file)
        data = self._store.read(file.path)
        if data is None:
            return None
        notes = self._catalog.rewrites.versions(file)[0].line_notes
        return Content(len(data), hashlib.sha256(data).hexdigest(), 0, notes).given_to(file), data
