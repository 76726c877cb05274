"""What an erasure did, in files and counts. It never holds a value."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec

from inferlog.pipeline.admin.erasure.erasure import Erasure
from inferlog.pipeline.admin.erasure.place import MAX_OTHER_FIELDS
from inferlog.pipeline.catalog.rewrites import Rewrite
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.tables.delta import Table
from inferlog.schemas.calls.times import iso_time


class ErasedFile(msgspec.Struct):
    path: str
    kind: str
    rows: int  # erased
    old_sha256: str
    sha256: str | None = None  # None in a dry run


class Receipt(msgspec.Struct):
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
    """Of what would be erased, if `done` is None."""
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
