"""Keeps a store to its last days. docs/retention.md says what goes and what stays.

The rule is recorded before anything is deleted, so readers never miss a file, and any later run finishes
the work of one that was killed.
"""

import bisect
import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from inferlog.pipeline.admin.expire_members import remove_members
from inferlog.pipeline.catalog.catalog import Catalog, Journal
from inferlog.pipeline.catalog.expiry import EXPIRING_FOLDERS, Rule, members_covered
from inferlog.pipeline.catalog.rewrites import STAGED
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.counts import counted, listed
from inferlog.pipeline.store.layout import JOURNALS, STAGING, file_origin
from inferlog.pipeline.store.shared_files import models_in
from inferlog.pipeline.store.store import StorageSettings, Store
from inferlog.pipeline.streams import DEAD_LETTERS, LABELS, LOGS
from inferlog.pipeline.tables.extra import TABLES, require_extra
from inferlog.pipeline.tables.index import Index
from inferlog.schemas.calls.attachments import FILES
from inferlog.schemas.calls.times import DAY_MS, moment_of
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal.commit_pb2 import File
from inferlog.schemas.journal.members import member_file

if TYPE_CHECKING:
    from inferlog.pipeline.query.tables import Tables

_ROW_NAMES = {LOGS.name: "line", LABELS.name: "label", DEAD_LETTERS: "letter"}


@dataclass
class Plan:
    """What one run deletes."""

    rule: Rule
    files: list[File] = field(default_factory=list)
    # By the path of each shared file that stays, its members that go.
    members: dict[str, list[File]] = field(default_factory=dict)
    staged: list[str] = field(default_factory=list)  # copies of those that no worker has published yet
    mixed: Counter[str] = field(default_factory=Counter)  # by kind, the files that stay with older lines
    table_rows: dict[str, int] = field(default_factory=dict)  # by the folder of each table that is concerned

    def summary(self) -> Iterator[str]:
        """Yield a line for each kind of data that goes, and for each that stays although it is old."""
        for kind, name in _ROW_NAMES.items():
            if rows := [file.rows for file in self.files if file.kind == kind]:
                yield f"{kind}: {counted(sum(rows), name)} in {counted(len(rows), 'file')}"
        if self.members:
            lines = counted(sum(one.rows for some in self.members.values() for one in some), "line")
            yield f"{LOGS.name}: {lines} out of {counted(len(self.members), 'shared file')}"
        if count := sum(file.kind == FILES for file in self.files):
            yield f"{FILES}: {counted(count, 'file')}"
        labels = sum(count for folder, count in self.table_rows.items() if folder.endswith(f"~{LABELS.name}"))
        if count := sum(self.table_rows.values()) - labels:
            yield f"tables: {counted(count, 'row')}"
        if labels:
            yield f"label tables: {counted(labels, 'row')}"
        if count := self.mixed[LOGS.name]:
            yield f"Older lines stay in {counted(count, 'log file')} that may also hold later ones."
        if count := self.mixed[LABELS.name]:
            yield f"Older labels stay in {counted(count, 'file')} that came later or may hold later ones."

    def has_older_lines(self, file: File) -> bool:
        return self.rule.applies_to(file) and file.min_time_ms < self.rule.first_day * DAY_MS

    @property
    def first_date(self) -> str:
        return str(moment_of(self.rule.first_day * DAY_MS).date())


class Expirer:
    """Plans and makes one run of `inferlog expire`. `advance` is told of each batch of deleted files."""

    def __init__(self, store: Store, settings: StorageSettings, advance: Callable[[int], None]) -> None:
        self._store, self._settings, self._advance = store, settings, advance
        self._catalog = Catalog(store)

    def plan(self, first_day: int, model: str | None) -> Plan:
        """Return what lies before a day, and what earlier runs have left. This writes nothing."""
        catalog = self._catalog
        journals = catalog.required_journals(with_expired=True, whole_files=True)
        # Measured before the listings, so that each file of these segments is in one of them.
        plan = Plan(Rule(model, first_day, {journal.folder: journal.length() for journal in journals}))
        staged = self._store.files(STAGING)
        stored = catalog.stored_files(EXPIRING_FOLDERS)
        names: set[str] = set()
        for journal, number, file in self._committed(journals, plan.rule.segments, stored):
            if model is not None and model not in names and file.kind in (LOGS.name, LABELS.name):
                names.update(models_in(file))
            if file.path not in stored and file.staged_path not in staged:
                continue
            if file.members:
                goes = self._plan_members(plan, journal, number, file, stored.get(file.path))
            else:
                goes = plan.rule.covers(journal, number, file) or catalog.expiry.covers(journal, number, file)
                plan.mixed[file.kind] += not goes and plan.has_older_lines(file)
            if goes:
                plan.files.append(file)
                plan.staged += [file.staged_path] if file.staged_path in staged else []
        if model is not None and model not in names:
            self._check_model(model, set(filter(None, names)))
        if tables := self._tables():
            for table in tables.all_stored():
                first = max(catalog.expiry.first_day(table.model), first_day * (model in (None, table.model)))
                if first:
                    plan.table_rows[table.folder] = sum(part.rows for part in table.parts_before(first))
        return plan

    def _plan_members(self, plan: Plan, journal: str, number: int, file: File, size: int | None) -> bool:
        """Add a shared file's old members to the plan, or return True if the whole file goes."""
        if size == file.bytes and file.min_time_ms >= plan.rule.first_day * DAY_MS:
            return False
        earlier = self._catalog.expiry.members_covered(journal, number, file)
        gone = {
            member.name: member for member in (*earlier, *members_covered([plan.rule], journal, number, file))
        }
        # With the size that is on record, the file has lost the members of earlier runs already.
        removed = {member.name for member in earlier} if size == file.bytes else set()
        held = [member for name, member in gone.items() if member.bytes and name not in removed]
        if len(gone) == len(file.members):
            file.rows = sum(member.rows for member in held)
            return True
        if held:
            plan.members[file.path] = held
        kept = (one for one in file.members if one.name not in gone and plan.rule.model in (None, one.name))
        plan.mixed[file.kind] += any(plan.has_older_lines(member_file(file, one)) for one in kept)
        return False

    def run(self, plan: Plan) -> None:
        store, expiry = self._store, self._catalog.expiry
        paths = defaultdict(list)
        for file in plan.files:
            paths[posixpath.dirname(file.path)].append(file.path)
        folders = {*paths, *map(posixpath.dirname, plan.members), *expiry.record.unfinished}
        expiry.update(lambda record: record.begin(plan.rule, folders))
        # Opened only now: a sync that makes a table after this will find the record by itself.
        tables = self._tables()
        table_folders = tables.delete_expired_days() if tables else []
        store.each(store.delete, plan.staged)  # first, or a worker could publish them again
        for own in paths.values():
            store.each(store.delete, own)
            self._advance(len(own))
        damage = remove_members(self._catalog, plan.members, self._advance)
        # A versioned bucket also keeps the staged copy of every file that was ever published.
        store.each(store.delete_old_versions, [STAGING, STAGED, *table_folders, *sorted(folders)])
        for folder in [*folders, *(day for table in table_folders for day in store.folders(table))]:
            store.delete_if_empty(folder)
        if damage:
            raise DataError(f"{damage[0]}. Its old lines can't be taken out; restore it, or delete it.")
        expiry.update(lambda record: record.finish(folders))

    def _tables(self) -> "Tables | None":
        if not self._store.folders(TABLES):
            return None
        require_extra()  # or the tables would keep what the logs lose
        from inferlog.pipeline.query.tables import Tables

        return Tables(self._store, self._settings)

    def _check_model(self, model: str, names: set[str]) -> None:
        """Raise SetupError unless the store once had the model, so that a misspelt name is noticed."""
        (index := Index(self._catalog)).update()
        names |= {*index.models, *filter(None, (rule.model for rule in self._catalog.expiry.record.rules))}
        if model not in names:
            known = listed(map(repr, sorted(names)), 20) or "none"
            raise SetupError(f"{self._store.url()} has no logs or labels of {model!r}; it has {known}")

    def _committed(
        self, journals: list[Journal], lengths: dict[str, int], stored: dict[str, int]
    ) -> Iterator[tuple[str, int, File]]:
        """Yield files with their journal and segment, from the oldest segment that still has one stored."""
        lowest: dict[str, int] = {}
        for name, partition, offset in filter(None, map(file_origin, stored)):
            folder = f"{JOURNALS}/{name}/{partition}"
            lowest[folder] = min(offset, lowest.get(folder, offset))
        for journal in journals:
            length = lengths[journal.folder]
            first = _first_segment(journal, length, lowest.get(journal.folder, 2**63))
            for number, commits in journal.numbered(range(first, length)):
                yield from ((journal.folder, number, file) for commit in commits for file in commit.files)


def _first_segment(journal: Journal, length: int, offset: int) -> int:
    """Return the first segment that ends after an offset, or else the last, whose files may be staged."""

    def end_of(number: int) -> int:
        commit = journal.last_commit(number + 1)
        return commit.end_offset if commit else 0

    last = journal.last_commit(length)
    if last is None or last.truncations:  # then offsets don't only rise
        return 0
    return bisect.bisect_right(range(length - 1), offset, key=end_of)
