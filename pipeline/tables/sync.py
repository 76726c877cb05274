"""Brings the tables of calls and of labels up to the journals.

Any number of syncs may run at once, and be killed at any point. Each commit to a table names the journal
segments and the rewrites that it covers, and is refused if another came first.
"""

import heapq
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.catalog.expiry import first_kept_day, last_day
from inferlog.pipeline.catalog.rewrites import REWRITES, Rewrite
from inferlog.pipeline.store.store import StorageSettings, Store, StoreError
from inferlog.pipeline.streams import LOGS, Stream
from inferlog.pipeline.tables.delta import DISTINCT, FIRST_DAY, FORMAT, KEEP_DAYS, Table
from inferlog.pipeline.tables.draft import Draft, day_of, days_of, parts_to_merge, sweep
from inferlog.pipeline.tables.id_index import forget_lost_parts
from inferlog.pipeline.tables.index import Index
from inferlog.pipeline.tables.loading import Loader
from inferlog.pipeline.tables.migration import FORMAT_VERSION, is_outdated, migrated
from inferlog.pipeline.tables.parts import read_part
from inferlog.pipeline.tasks import Executor
from inferlog.schemas.calls.times import DAY_MS
from inferlog.schemas.journal.commit_pb2 import File

_STEP_ROWS = 32_000_000  # for one commit; enough to keep about a hundred threads of a cluster busy


class ReadOnly(StoreError):
    """The store takes no writes from us."""


@dataclass
class Synced:
    table: Table
    added: int = 0
    repeats: int = 0  # rows that were left out, as the table has an equal one


def _touches(rewrite: Rewrite, table: Table) -> bool:
    # A file that no commit names any more has no known model.
    files = (file for file in rewrite.files if file.kind == table.stream.name)
    return bool(table_only_rows(rewrite, table)) or any(file.name in (table.model, "") for file in files)


def table_only_rows(rewrite: Rewrite, table: Table) -> dict[str, list[tuple[int, int]]]:
    """Return the erased rows that only this table had, by the file that they once came from."""
    by_file = rewrite.table_rows.get(table.model, {})
    return {path: rows for path, rows in by_file.items() if path.startswith(f"{table.stream.name}/")}


def delete_older_versions(table: Table) -> None:
    """Delete all that is left in the table's folder of rows that this version lacks."""
    sweep(table, table.store.files(table.folder))
    forget_lost_parts(table)


def _may_hold_repeats(table: Table) -> bool:
    return not table.mark(DISTINCT) and bool(table.parts)


@dataclass
class Sync:
    catalog: Catalog
    settings: StorageSettings
    index: Index
    warn: Callable[[str], None]
    advance: Callable[[int], None] = lambda rows: None
    keep_days: int | None = None  # None leaves each table as it is set, and 0 keeps all
    clock: Callable[[], float] = time.time
    elsewhere: Store | None = None  # where the tables are, if not in the store that has the logs
    executor: Executor = field(default_factory=Executor)

    def run(self, model: str, catch_up: bool = True, stream: Stream = LOGS) -> Synced:
        """Bring a model's table up to date. Without `catch_up`, only erase, migrate and follow `expire`."""
        store = self.elsewhere or self.catalog.store
        table = Table.open(store, self.settings, model, stream=stream)
        if table is None:
            self.check_writable()
            table = Table.open(store, self.settings, model, create=True, stream=stream)
            assert table
        synced, has_lost_parts = Synced(table), False
        steps = [self._follow_expiry, self._erase, self._migrate]
        if catch_up:
            steps += [self._keep_last_days, self._drop_repeats, self._append, self._merge, self._add_columns]
        while True:
            table = synced.table
            try:
                # Only now that the table is open: an erasure that ends later will find it, and refuse us.
                self.catalog.rewrites.refresh()
                self.catalog.expiry.refresh()
                if not any(step(synced) for step in steps):
                    break
                synced.table = table.latest()
                has_lost_parts |= not set(table.parts) <= set(synced.table.parts)
            except OSError:  # our commit was refused, or an erasure has deleted a part that we were reading
                synced.table = table.latest()
                if synced.table.version == table.version:
                    raise
                # They may hold rows that have been erased since. A commit whose reply was lost keeps its own.
                sweep(synced.table, table.drafted())
        if has_lost_parts:  # only then, since it lists all the table's files
            sweep(table, table.outdated_files())
        return synced

    def unread(self, table: Table) -> dict[str, range]:
        spans = self.index.spans(table.model, table.stream).items()
        behind = {folder: range(max(table.mark(folder), span.start), span.stop) for folder, span in spans}
        return {folder: numbers for folder, numbers in behind.items() if numbers}

    def unapplied(self, table: Table) -> list[Rewrite]:
        done = self.catalog.rewrites.done
        return [one for one in done[table.mark(REWRITES) :] if _touches(one, table)] if done else []

    def progress_marks(self, table: Table) -> dict[str, int]:
        """Return the marks that say how far a table has followed the journals, erasures and expiry."""
        names = [*self.index.spans(table.model, table.stream), REWRITES, KEEP_DAYS, FIRST_DAY]
        return {name: table.mark(name) for name in names}

    def check_writable(self) -> None:
        """Fail before the work, which could take minutes, if its result can't be written."""
        try:
            if not self.elsewhere:
                self.index.save()
        except StoreError as error:
            raise ReadOnly(str(error)) from error

    def _draft(self, table: Table, afresh: bool = False) -> Draft:
        self.check_writable()
        # All marks are in every commit, so that reading one needs only the log's last entry.
        marks = self.progress_marks(table)
        marks[DISTINCT] = int(afresh or not _may_hold_repeats(table))
        marks[FORMAT] = FORMAT_VERSION if afresh or not is_outdated(table) else 0
        return Draft(table, marks, day_of(table.mark(FIRST_DAY) * DAY_MS), afresh, self.executor)

    def _erase(self, synced: Synced) -> bool:
        """Read erased files again. It commits even if there are none, to refuse other syncs."""
        table, done = synced.table, len(self.catalog.rewrites.done)
        if not (rewrites := self.unapplied(table)):
            return False
        draft = self._draft(table)
        draft.marks[REWRITES] = done
        own = (file for one in rewrites for file in one.files if file.kind == table.stream.name)
        files = {file.path: file.file() for file in own if file.name in (table.model, "")}
        lone = [item for one in rewrites for item in table_only_rows(one, table).items()]
        places = pa.array([f"{path}:{line}:{row}" for path, rows in lone for line, row in rows], pa.string())
        paths = pa.array(files, pa.string())

        def keep(rows: Any) -> Any:
            gone = pc.is_in(rows["file"], paths)
            if lone:
                numbers = (rows[name].fill_null(0).cast(pa.string()) for name in ("line", "row"))
                gone = pc.or_(
                    gone, pc.is_in(pc.binary_join_element_wise(rows["file"], *numbers, ":"), places)
                )
            return pc.invert(gone)

        days = list(map(days_of, files.values()))
        held = set()
        for part in table.parts:
            if lone or any(first <= part.day <= last for first, last in days):
                rows = pa.concat_tables(read_part(table, part, ["file", "line", "row"]))
                if found := pc.unique(rows["file"].filter(pc.invert(keep(rows)))).to_pylist():
                    held.update(found)
                    draft.rewrite(part, keep)
        self._take(draft, [file for path, file in files.items() if path in held])
        draft.commit()
        delete_older_versions(table.latest())
        return True

    def _migrate(self, synced: Synced) -> bool:
        """Make an outdated table again in one commit, from its log files or else from its own rows."""
        table = synced.table
        if not is_outdated(table):
            return False
        draft, held = self._draft(table, afresh=True), set[str]()
        for part in table.parts:
            held.update(*(pc.unique(rows["file"]).to_pylist() for rows in read_part(table, part, ["file"])))
        covered = {
            folder: range(
                max(span.start, self.catalog.journal_in(folder).span().start),
                min(span.stop, table.mark(folder)),
            )
            for folder, span in self.index.spans(table.model).items()
        }
        files = [file for *_, some in self._segments(table, covered) for file in some if file.path in held]
        files.sort(key=lambda file: file.min_time_ms)  # the first value decides a column's type
        unread = {file.path for file in self._read(draft, files, skip_damaged=True)}
        read = pa.array({file.path for file in files} - unread, pa.string())
        for rows in (rows for part in table.parts for rows in read_part(table, part)):
            for typed in migrated(rows.filter(pc.invert(pc.is_in(rows["file"], read))), table, draft.columns):
                self.advance(draft.add(typed))
        draft.commit()
        return True

    def _add_columns(self, synced: Synced) -> bool:
        """Give an older table this release's columns, for other engines. Any other commit does so too."""
        if synced.table.new_columns:
            self._draft(synced.table).commit()
        return bool(synced.table.new_columns)

    def _follow_expiry(self, synced: Synced) -> bool:
        """Drop the days that `expire` has recorded. It commits even if there are none, to keep them out."""
        table = synced.table
        if (first := self.catalog.expiry.first_day(table.model)) <= table.mark(FIRST_DAY):
            return False
        self._drop_days(table, first, table.mark(KEEP_DAYS))
        return True

    def _keep_last_days(self, synced: Synced) -> bool:
        table = synced.table
        keep = table.mark(KEEP_DAYS) if self.keep_days is None else self.keep_days
        wanted = first_kept_day(keep, self.clock()) if keep else 0
        if keep == table.mark(KEEP_DAYS) and (not keep or wanted <= table.mark(FIRST_DAY)):
            return False
        if max(wanted, self.catalog.expiry.first_day(table.model)) < table.mark(FIRST_DAY):
            self.warn(
                f"The days that {table.url} has dropped come back only if you delete it and sync again."
            )
        self._drop_days(table, max(wanted, table.mark(FIRST_DAY)), keep)
        return True

    def _drop_days(self, table: Table, first_day: int, keep_days: int) -> None:
        draft = self._draft(table)
        draft.marks |= {KEEP_DAYS: keep_days, FIRST_DAY: first_day}
        draft.removed = table.parts_before(first_day)
        draft.commit()

    def _drop_repeats(self, synced: Synced) -> bool:
        """Look through a table of an earlier release once, since those took a repeat for another row."""
        if not _may_hold_repeats(synced.table):
            return False
        draft = self._draft(synced.table)
        draft.marks[DISTINCT] = 1
        draft.drop_repeats()
        draft.commit()
        return True

    def _append(self, synced: Synced) -> bool:
        table = synced.table
        if not (unread := self.unread(table)):
            return False
        draft, first_day = self._draft(table), day_of(table.mark(FIRST_DAY) * DAY_MS)
        waiting: list[File] = []
        lines = 0
        for folder, number, files in self._segments(table, unread):
            recent = [file for file in files if days_of(file)[1] >= first_day]
            waiting += recent
            draft.marks[folder] = number + 1
            if (lines := lines + sum(file.rows for file in recent)) >= _STEP_ROWS:
                break
        self._take(draft, waiting)
        added = draft.rows
        draft.commit()
        synced.added += added - draft.repeats
        synced.repeats += draft.repeats
        return True

    def _segments(self, table: Table, unread: dict[str, range]) -> Iterator[tuple[str, int, list[File]]]:
        """Yield segments in the order of their commits, so that of equal rows the first stored one stays."""

        def of_journal(folder: str) -> Iterator[tuple[int, str, int, list[File]]]:
            segments = self.index.files(table.model, folder, unread[folder], table.stream)
            return ((committed_ms, folder, number, files) for number, committed_ms, files in segments)

        return (segment[1:] for segment in heapq.merge(*map(of_journal, unread), key=itemgetter(0)))

    def _merge(self, synced: Synced) -> bool:
        if not (parts := parts_to_merge(synced.table.parts, day_of(int(self.clock() * 1000)))):
            return False
        draft = self._draft(synced.table)
        for part in parts:
            draft.rewrite(part)
        draft.commit()
        return True

    def _take(self, draft: Draft, files: list[File]) -> None:
        if missing := self._read(draft, files):
            self.catalog.expiry.refresh()  # it may have begun since
            first_day = self.catalog.expiry.first_day(draft.table.model)
            missing = [file for file in missing if last_day(file) >= first_day]
        if missing:
            url = self.catalog.store.url(missing[0].path)
            kind = "log" if draft.table.stream == LOGS else "label"
            self.warn(
                f"{len(missing):,} committed {kind} files are no longer there, so the table lacks their "
                f"{sum(file.rows for file in missing):,} lines. One is {url}."
            )

    def _read(self, draft: Draft, files: list[File], skip_damaged: bool = False) -> list[File]:
        """Add the rows of log files to the draft, and return the files that could not be read."""
        return Loader(self.catalog, self.warn, self.advance).load(draft, files, skip_damaged)
