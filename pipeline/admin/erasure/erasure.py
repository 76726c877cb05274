"""One erasure: a search that writes nothing, the rewrite, and the receipt. docs/erasing.md has the steps."""

import hashlib
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec

from inferlog.pipeline.admin.erasure.labels_and_letters import DeadLetters, Labels
from inferlog.pipeline.admin.erasure.logs import Logs, table_only_matches
from inferlog.pipeline.admin.erasure.search import MAX_OTHER_FIELDS, FileKind, Search
from inferlog.pipeline.admin.erasure.training_sets import (
    ChatIds,
    Chats,
    ParquetSets,
    Provenances,
    Shards,
    SnapshotShards,
    Vocabularies,
)
from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.catalog.rewrites import Content, Replacement, Rewrite
from inferlog.pipeline.errors import Stop
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.store.layout import JOURNALS, STAGING
from inferlog.pipeline.store.store import Exists
from inferlog.pipeline.tables.columns import key_of
from inferlog.pipeline.tables.delta import Table
from inferlog.pipeline.tables.draft import sweep
from inferlog.pipeline.tables.sync import few_at_a_time
from inferlog.schemas.calls.times import MAX_TIME_MS, iso_time
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal.commit_pb2 import Commit, File

# Searched after the logs and the tables, which tell whose calls match. Parquet sets can tell of calls that
# both have lost. Dead letters come twice, since the halves of a call can lie in two files.
FILE_KINDS: tuple[type[FileKind], ...] = (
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
    kind: FileKind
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
        # An erasure that died after its files were replaced has given no receipt either.
        behind = (one for table in self._stored_tables() for one in self._tables.sync.unapplied(table))
        last = self._catalog.rewrites.done[-1:]
        self.resumed = self._catalog.rewrites.pending or next((one for one in behind if one in last), None)
        self._catalog.rewrites.finish()
        self.clean_tables()

    def find(self) -> None:
        """Search the logs, the tables and then each of FILE_KINDS, and fill `matches` and `table_rows`."""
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
            if found := table_only_matches(self._tables, table, search, present):
                self.table_rows[table.model] = found
        for kind in FILE_KINDS:
            self._search(kind(search), files)

    def rewrite(self) -> Rewrite | None:
        """Replace the files that match, and return the rewrite. Once committed, any run can finish it."""
        if not (self.matches or self.table_rows):
            return None
        rewrites = self._catalog.rewrites
        rewrite = Rewrite(field=self.search.target.field, table_rows=self.table_rows)
        for match in self.matches.values():
            found = self._content(match.file)
            if found is None:
                raise Stop(f"{self._store.url(match.file.path)} has just expired; run the erasure again")
            file, data = found
            cleaned = match.kind.clean(file, data)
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
        """Apply the rewrites to the tables, delete their older versions' files, and return the tables."""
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
        """Return the committed files, and any others in the searched folders."""
        listed = self._catalog.stored_files({Logs.folder, *(kind.folder for kind in FILE_KINDS)})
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

    def _search(self, kind: FileKind, files: list[File]) -> list[str]:
        """Search the files of one kind, and return the paths of those that have not expired."""
        present = []
        for some in few_at_a_time([one for one in files if one.kind == kind.folder and kind.takes(one)]):
            for file, found in zip(some, self._store.each(self._readable, some), strict=True):
                if found:
                    present.append(file.path)
                    self._search_file(kind, *found)
            self._advance(len(some))
        return present

    def _search_file(self, kind: FileKind, file: File, data: bytes, is_sound: bool) -> None:
        try:
            rows = kind.count(file, data)
        except (msgspec.DecodeError, KeyError, RecursionError):
            raise DataError(f"{self._store.url(file.path)} is damaged, so it can't be searched") from None
        if rows is not None:
            if not is_sound:  # a rewrite would give the change our checksum
                raise DataError(f"{self._store.url(file.path)} has a match, but is not what was committed")
            self.matches[file.path] = Match(kind, file, rows)
            self.search.matched.add(file.path)
            self.search.changed[file.sha256] = None

    def _readable(self, file: File) -> tuple[File, bytes, bool] | None:
        """Return a file, its bytes and whether they are as committed, which matters only for a match."""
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
        return Content(len(data), hashlib.sha256(data).hexdigest(), 0, notes).applied_to(file), data


def settle_staged(catalog: Catalog) -> int:
    """Publish or delete what workers have staged, lest it outlive the erasure. Return how many files stay."""
    store, left = catalog.store, 0
    for path in store.files(STAGING):
        found = re.fullmatch(rf"{STAGING}/(.+)/([0-9]+)-\w+-[^/]+", path)
        if not found:
            continue
        commits = catalog.journal_in(f"{JOURNALS}/{found[1]}").read(int(found[2]))
        if commits is None:
            left += 1
            continue
        for file in (file for commit in commits for file in commit.files if file.staged_path == path):
            try:
                with suppress(Exists):
                    store.copy(path, file.path)
            except OSError:
                if store.size(path) is not None:  # else its worker was quicker
                    raise
        store.delete(path)
    return left


class ErasedFile(msgspec.Struct):
    path: str
    kind: str
    rows: int  # erased
    old_sha256: str
    sha256: str | None = None  # None in a dry run


class Receipt(msgspec.Struct):
    """What an erasure did, in files and counts. It never holds a value."""

    time: str
    store: str
    field: str
    values: int
    values_without_calls: int
    dry_run: bool
    rows: dict[str, int]  # by kind of file; "tables" counts those whose log file had expired
    files: list[ErasedFile]
    tables: dict[str, int]  # by model, the oldest version that can still be read
    other_mentions: int
    other_fields: list[str]
    near_matches: int
    expired_files: int
    staged_files: int
    uncommitted_records: int | None = None  # None where Kafka was not asked

    def summary(self) -> Iterator[str]:
        files = Counter(file.kind for file in self.files)
        for kind, rows in self.rows.items():
            where = f"in {counted(files[kind], 'file')}" if kind in files else "whose logs have expired"
            yield f"{kind}: {counted(rows, 'row')} {where}"

    def limits(self) -> Iterator[str]:
        """Yield a sentence for each thing that the erasure left or could not look at."""
        if self.values > 1 and self.values_without_calls:
            yield f"{self.values_without_calls:,} of the {self.values:,} values are those of no call."
        if self.other_mentions:
            lines = counted(self.other_mentions, "log line stays and has", "log lines stay and have")
            yield f"{lines} the value elsewhere: {', '.join(self.other_fields) or 'in no known field'}."
        if self.near_matches:
            yield (
                f"{counted(self.near_matches, 'row stays and has', 'rows stay and have')} the value in "
                "another letter case or with spaces around it. Give each spelling that is this person's."
            )
        if self.expired_files and self.field != "id":
            yield (
                f"{counted(self.expired_files, 'log file has', 'log files have')} expired. Where no table "
                "or Parquet set has the calls either, only --ids finds their labels, examples and rows in "
                "training sets."
            )
        if self.staged_files:
            yield f"Not looked at: {counted(self.staged_files, 'staged file')}, not yet committed."
        if self.uncommitted_records is None:
            yield "Records in Kafka that are not yet committed were not looked at; --broker counts them."
        elif self.uncommitted_records:
            yield f"Not looked at: {counted(self.uncommitted_records, 'uncommitted record')} in Kafka."


def make_receipt(erasure: Erasure, url: str, done: list[Rewrite] | None, tables: list[Table]) -> Receipt:
    """Return the receipt of the rewrites in `done`, or of what would be erased if that is None."""
    if done is None:
        found = erasure.matches.values()
        files = [ErasedFile(one.file.path, one.file.kind, one.rows, one.file.sha256) for one in found]
    else:
        replaced = (file for rewrite in done for file in rewrite.files)
        files = [ErasedFile(f.path, f.kind, f.erased_rows, f.old.sha256, f.new.sha256) for f in replaced]
    rows: Counter[str] = Counter()
    for file in files:
        rows[file.kind] += file.rows
    for by_model in [erasure.table_rows] if done is None else [rewrite.table_rows for rewrite in done]:
        for by_file in by_model.values():
            rows["tables"] += sum(map(len, by_file.values()))
    target = erasure.search.target
    return Receipt(
        time=iso_time(datetime.now(UTC)),
        store=url,
        field=target.field,
        values=len(target.values),
        values_without_calls=len(target.unseen),
        dry_run=done is None,
        rows=dict(rows),
        files=files,
        tables={table.model: table.version for table in tables},
        other_mentions=erasure.search.mentions,
        other_fields=sorted(erasure.search.other_fields)[:MAX_OTHER_FIELDS],
        near_matches=erasure.search.near_matches,
        expired_files=erasure.search.expired,
        staged_files=erasure.staged,
    )
