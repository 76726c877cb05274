"""One erasure: a search that writes nothing, the rewrite, and the receipt. See the package for the steps."""

import hashlib
import io
import json
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import product

import msgspec

from inferlog.pipeline.admin.erasure.erased import ANY_TIME, Entry, Erased, ErasureLog, Rule
from inferlog.pipeline.admin.erasure.files import Files
from inferlog.pipeline.admin.erasure.hashes import Hasher
from inferlog.pipeline.admin.erasure.labels_and_letters import DeadLetters, Labels
from inferlog.pipeline.admin.erasure.logs import Logs
from inferlog.pipeline.admin.erasure.members import SharedReplacements
from inferlog.pipeline.admin.erasure.search import FOREVER, MAX_OTHER_FIELDS, FileKind, Search, StreamKind
from inferlog.pipeline.admin.erasure.shards import Shards
from inferlog.pipeline.admin.erasure.staged import settle_staged
from inferlog.pipeline.admin.erasure.tables import table_only_labels, table_only_matches
from inferlog.pipeline.admin.erasure.target import DISTINCT
from inferlog.pipeline.admin.erasure.training_sets import (
    MANIFESTS,
    ChatIds,
    Chats,
    ParquetSets,
    Provenances,
    SnapshotShards,
    Vocabularies,
)
from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.catalog.rewrites import REWRITES, Content, Replacement, Rewrite, file_key
from inferlog.pipeline.errors import Stop
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.store.layout import DATA_FOLDERS, STAGING, file_origin, is_shared
from inferlog.pipeline.store.shared_files import found_members
from inferlog.pipeline.store.store import StoreError
from inferlog.pipeline.streams import LABELS, LOGS, Stream
from inferlog.pipeline.tables.columns import key_of
from inferlog.pipeline.tables.delta import Table
from inferlog.pipeline.tables.extra import TABLES
from inferlog.pipeline.tables.loading import few_at_a_time
from inferlog.pipeline.tables.sync import delete_older_versions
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
    Files,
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


class Begun(msgspec.Struct):
    """The content of an erasure's first marker, by which a later run knows that it does the same."""

    field: str
    models: tuple[str, ...]
    values: str  # one hash of them all


class Erasure:
    def __init__(
        self,
        catalog: Catalog,
        open_tables: Callable[[], Tables],
        search: Search,
        hmac_key: bytes,
        advance: Callable[[int], None],
    ) -> None:
        """`open_tables` is called only once the store has a journal."""
        self._catalog, self._store, self._open_tables = catalog, catalog.store, open_tables
        self.search, self._key, self._advance = search, hmac_key, advance
        self.log = ErasureLog(self._store, hmac_key)
        self.matches: dict[tuple[str, str], Match] = {}  # by `file_key`
        self.table_rows: dict[str, dict[str, list[tuple[int, int]]]] = {}
        self.last_commits: dict[str, Commit] = {}  # by journal
        self.resumed: Rewrite | None = None
        self.staged = 0  # files that no commit names, and that could not be fenced
        self.log_files: list[File] = []  # that were searched
        self._label_files: set[str] = set()  # the paths of those that were searched
        self._id = uuid.uuid4().hex
        self._finishes = [self._id]  # the attempts whose work this one does
        self._number = 0  # of the rewrite, as of the first search
        self._files: dict[tuple[str, str], File] = {}  # that have been searched, by `file_key`
        self._searched_with: object = None
        self._recalled = 0

    @property
    def unfinished(self) -> bool:
        """Whether an erasure is running or was cut off. Only a table shows that of an earlier release."""
        self._catalog.rewrites.refresh()
        return self._catalog.rewrites.unfinished or bool(self._unapplied())

    def prepare(self) -> None:
        """Finish what workers and an earlier erasure have left half done."""
        settle_staged(self._store, fence=False)
        rewrites, unapplied = self._catalog.rewrites, self._unapplied()
        # An erasure that died after its files were replaced has given no receipt either.
        last = rewrites.erasures[-1] if rewrites.erasures else None
        is_cut_off = last and (last in unapplied or rewrites.attempts.get(last.attempt_id) is False)
        pending = rewrites.pending
        self.resumed = pending if pending and pending.is_erasure else (last if is_cut_off else None)
        rewrites.finish()
        self._finishes += (
            one.attempt_id for one in rewrites.done if rewrites.attempts.get(one.attempt_id) is False
        )
        self.clean_tables()

    def find(self) -> None:
        """Search the logs, the tables and then each of FILE_KINDS, and fill `matches` and `table_rows`.

        When it is called again, it searches the new files, and the others only for calls that are new.
        """
        search, is_first = self.search, self._searched_with is None
        if is_first:
            self._number = len(self._catalog.rewrites.done)
        new = self._new_files(is_first)
        files = [self._files[key] for key in sorted(self._files)]
        search.paths = {file.path for file in files}
        tables = self._searched_tables(LOGS) if is_first else []
        for _, table in tables:
            if "outputs" in table.schema.names:
                search.known_outputs[table.model] = set(map(key_of, table.schema.field("outputs").type))
        self.log_files += (present := self._search(logs := Logs(search), new))
        search.expired += sum(file.kind == logs.folder and logs.takes(file) for file in new) - len(present)
        stored = defaultdict(list)
        for file in present:
            stored[file.name].append(file.path)
        for opened, table in tables:
            if found := table_only_matches(opened, table, search, stored[table.model] + stored[""]):
                self.table_rows[table.model] = found
        self._recall_kept_out(files)
        for kind in FILE_KINDS:
            present = self._search(
                own := kind(search), new if self._searched_with == self._state() else files
            )
            if isinstance(own, Labels):
                self._label_files.update(file.path for file in present)
                self._search_label_tables(own)
        self._searched_with = self._state()

    def begin(self, models: tuple[str, ...], block: bool, unblocks: dict[str, list[str]]) -> None:
        """Have workers keep the rows out from now on, and search what they have committed until now."""
        rewrites, target, hasher = self._catalog.rewrites, self.search.target, self.log.hasher()
        rewrites.refresh()
        cut_off = (attempt for attempt, has_ended in rewrites.attempts.items() if not has_ended)
        self._finishes += [attempt for attempt in cut_off if self._does_all_of(attempt, models)]
        begun = Begun(target.field, models, self._hash_of_values(self._key, self._id))
        self._store.write(rewrites.marker_path(self._id), msgspec.json.encode(begun))
        until_ms = FOREVER if block else int(time.time() * 1000)
        rule = Rule(self._id, target.field, models, target.rows_from, until_ms, hasher.salt, hasher.key_check)
        erased = Erased(rule, hasher)
        entry = erased.additions(self.search) or Entry(rule=rule)
        entry.values, entry.unblocks = erased.hashes_of(target), unblocks
        self.log.append(entry)
        # The first round can find calls that have just been committed, and the second their labels.
        for _ in range(2):
            self.staged = settle_staged(self._store, fence=True)
            self.find()
            if not (more := self.log.erasures[self._id].additions(self.search)):
                break
            self.log.append(more)

    def rewrite(self) -> Rewrite | None:
        """Replace the files that match, and return the rewrite. Once committed, any run can finish it."""
        if not (self.matches or self.table_rows):
            return None
        rewrites = self._catalog.rewrites
        rewrite = Rewrite(attempt_id=self._id, field=self.search.target.field, table_rows=self.table_rows)
        shared = SharedReplacements(self._catalog, rewrite, self._number)
        for match in self.matches.values():
            found = self._content(match.file)
            if found is None and match.file.kind == MANIFESTS:  # a set that saw this erasure, and gave up
                continue
            if found is None:
                raise Stop(f"{self._store.url(match.file.path)} has just expired; run the erasure again")
            file, data = found
            cleaned = match.kind.clean(file, data)
            digest = hashlib.sha256(cleaned.data).hexdigest()
            new = self.search.changed[file.sha256] = Content(len(cleaned.data), digest, *cleaned[1:])
            times = file.min_time_ms, file.max_time_ms
            change = Replacement(
                file.path, file.kind, file.name, *times, "", Content.of(file), new, match.rows
            )
            rewrite.files.append(change)
            if is_shared(file.path):
                shared.add(change, cleaned.data)
            else:
                change.staged_path = self.search.staged[file.path] = rewrites.staging_path(
                    rewrite, self._number
                )
                self._store.write(change.staged_path, cleaned.data)
            self._advance(1)
        staged = shared.close()
        rewrite.committed_ms = int(time.time() * 1000)
        rewrites.commit(rewrite, self._number, staged)
        return rewrite

    def clean_tables(self) -> list[Table]:
        """Apply the rewrites to the tables, delete their older versions' files, and return the tables."""
        cleaned = []
        for tables, table in self._stored_tables():
            if self.search.covers(table.model) or tables.sync.unapplied(table) or len(self._finishes) > 1:
                cleaned.append(tables.sync.run(table.model, catch_up=False, stream=table.stream).table)
                delete_older_versions(cleaned[-1])
        return cleaned

    def end(self) -> None:
        """Delete the bucket's old versions, and put on record that the erasure is finished."""
        try:
            # All of them: a file that has expired or was deleted can't be searched, and may have had rows.
            for folder in (*DATA_FOLDERS, MANIFESTS, TABLES, STAGING, REWRITES):
                self._store.delete_old_versions(folder)
        except StoreError as error:
            raise Stop(
                f"{error}. They may hold the rows, so the erasure is unfinished; run it again."
            ) from None
        for attempt in set(self._finishes):
            self._store.write(self._catalog.rewrites.marker_path(attempt, has_ended=True), b"")

    def _stored_tables(self) -> Iterator[tuple[Tables, Table]]:
        if self._store.folders(TABLES) and self._catalog.journals():
            tables = self._open_tables()
            tables.index.update()
            tables.catalog.rewrites.refresh()
            yield from ((tables, table) for table in tables.all_stored())

    def _searched_tables(self, stream: Stream) -> list[tuple[Tables, Table]]:
        stored = self._stored_tables()
        return [(all, one) for all, one in stored if one.stream == stream and self.search.covers(one.model)]

    def _search_label_tables(self, labels: Labels) -> None:
        for tables, table in self._searched_tables(LABELS):
            if found := table_only_labels(tables, table, labels, sorted(self._label_files)):
                self.table_rows.setdefault(table.model, {}).update(found)

    def _unapplied(self) -> list[Rewrite]:
        return [one for tables, table in self._stored_tables() for one in tables.sync.unapplied(table)]

    def _hash_of_values(self, key: bytes, attempt: str) -> str:
        return Hasher(key, attempt).hash(json.dumps(sorted(self.search.target.values)))

    def _does_all_of(self, attempt: str, models: tuple[str, ...]) -> bool:
        with suppress(msgspec.DecodeError):
            data = self._store.read(self._catalog.rewrites.marker_path(attempt))
            begun = msgspec.json.decode(data or b"", type=Begun)
            is_same = begun.values in (self._hash_of_values(key, attempt) for key in (self._key, b""))
            return is_same and begun.field == self.search.target.field and models in ((), begun.models)
        return False

    def _new_files(self, is_first: bool) -> list[File]:
        """Return the committed files, and any others in the searched folders, that are not searched yet."""
        listed = self._catalog.stored_files([*DATA_FOLDERS, MANIFESTS] if is_first else [MANIFESTS])
        files: dict[tuple[str, str], File] = {}
        for journal in self._catalog.journals(with_expired=True):  # the receipt counts those files
            since_ms = self.last_commits.get(journal.folder, Commit()).committed_ms
            for commit in journal.between(since_ms, 2**63, journal.length()):
                files |= {file_key(file): file for file in commit.files}
                self.last_commits[journal.folder] = commit
        for path in listed.keys() - {path for path, _ in files}:
            files |= {file_key(file): file for file in self._uncommitted(path, listed[path])}
        new = [files[key] for key in sorted(files) if key not in self._files]
        self._files |= files
        return new

    def _uncommitted(self, path: str, size: int) -> list[File]:
        """Describe a file that no commit names, or each of its members if it is a shared one."""
        if not is_shared(path):
            return [File(path=path, kind=path.partition("/")[0], bytes=size, max_time_ms=MAX_TIME_MS)]
        return found_members(io.BytesIO(self._store.read(path) or b""), path, self._store.url(path))

    def _state(self) -> object:
        """Return what the result of searching a file depends on, besides that file."""
        sets = {(file.path, file.bytes) for file in self._files.values() if file.kind == MANIFESTS}
        return len(self.search.calls), len(self.search.pairs), len(self.matches), sets

    def _recall_kept_out(self, files: list[File]) -> None:
        """Add the calls that workers have kept out, if their labels or examples had come before them."""
        self.log.refresh()
        erasures = [erased for erased in self.log.erasures.values() if erased.kept_out]
        if (count := sum(len(erased.kept_out) for erased in erasures)) == self._recalled:
            return
        self._recalled = count
        kinds: dict[str, type[StreamKind]] = {kind.folder: kind for kind in (Labels, Shards)}
        found: dict[str, str] = {}
        for some in few_at_a_time([file for file in files if file.kind in kinds and file_origin(file.path)]):
            for file, data, _ in filter(None, self._store.each(self._readable, some)):
                for (_, ids), finders in product(kinds[file.kind].ids(file, data), self.log.finders.values()):
                    found |= finders.ids.find(ids, ANY_TIME)
        for erased in erasures:
            ids_found = {key: found[key] for key in erased.kept_out & found.keys()}
            # A short id may have been used again since, so only the same person's erasure goes by it.
            if ids_found and erased.values.isdisjoint(erased.hashes_of(self.search.target)):
                ids_found = {key: one for key, one in ids_found.items() if len(one) >= DISTINCT}
            erased.add_calls(self.search, ids_found)

    def _search(self, kind: FileKind, files: list[File]) -> list[File]:
        """Search the files of one kind, and return those that have not expired."""
        present = []
        for some in few_at_a_time([one for one in files if one.kind == kind.folder and kind.takes(one)]):
            read = partial(self._readable, members=self._catalog.neighbours(some))
            for file, found in zip(some, self._store.each(read, some), strict=True):
                if found:
                    present.append(file)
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
            self.matches[file_key(file)] = Match(kind, file, rows)
            self.search.matched.add(file.path)
            self.search.changed[file.sha256] = None

    def _readable(
        self, file: File, members: Mapping[tuple[str, str], tuple[File, bytes]] = {}
    ) -> tuple[File, bytes, bool] | None:
        """Return a file, its bytes and whether they are as committed, which matters only for a match.

        `members` has those of shared files that are read already.
        """
        try:
            found = members.get(file_key(file)) or self._content(file)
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
    rows: dict[str, int]  # by kind of file; "tables" counts those whose own file had expired
    files: list[ErasedFile]
    tables: dict[str, int]  # by model, the oldest version that can still be read
    label_tables: dict[str, int]  # likewise
    other_mentions: int
    other_fields: list[str]
    near_matches: int
    expired_files: int
    staged_files: int
    unfinished: bool  # of another erasure, which is running or was cut off
    uncommitted_records: int | None = None  # None where Kafka was not asked

    def summary(self) -> Iterator[str]:
        files = Counter(kind for kind, _ in {(file.kind, file.path) for file in self.files})
        for kind, rows in self.rows.items():
            where = f"in {counted(files[kind], 'file')}" if kind in files else "whose logs have expired"
            what = counted(rows, "file") if kind == Files.folder else f"{counted(rows, 'row')} {where}"
            yield f"{kind}: {what}"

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
            yield f"Not looked at: {counted(self.staged_files, 'staged file')} whose journal has a hole."
        if self.uncommitted_records:
            records = counted(self.uncommitted_records, "uncommitted record")
            yield f"Workers apply the erasure to {records} in Kafka before they commit."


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
        tables={table.model: table.version for table in tables if table.stream == LOGS},
        label_tables={table.model: table.version for table in tables if table.stream == LABELS},
        other_mentions=erasure.search.mentions,
        other_fields=sorted(erasure.search.other_fields)[:MAX_OTHER_FIELDS],
        near_matches=erasure.search.near_matches,
        expired_files=erasure.search.expired,
        staged_files=erasure.staged,
        unfinished=erasure.unfinished,
    )
