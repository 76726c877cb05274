"""Brings a table up to date in a scratch folder, for a command that must not write to the store."""

from dataclasses import replace

from inferlog.pipeline.store.store import StorageSettings, Store
from inferlog.pipeline.streams import Stream
from inferlog.pipeline.tables.delta import DISTINCT, FIRST_DAY, FORMAT, STEP, Table
from inferlog.pipeline.tables.draft import day_of, days_of
from inferlog.pipeline.tables.migration import is_outdated
from inferlog.pipeline.tables.sync import Sync
from inferlog.schemas.calls.times import DAY_MS


def private_copy(sync: Sync, model: str, stream: Stream, stored: Table | None, scratch: Store) -> Table:
    """Return the table as a sync would leave it.

    Only the days that the sync would change are copied. The result reads the others where they are.
    """
    aside = replace(sync, settings=StorageSettings(), elsewhere=scratch)
    if stored is None:
        return aside.run(model, stream=stream).table
    days = {
        day
        for folder, numbers in sync.unread(stored).items()
        for *_, files in sync.index.files(model, folder, numbers, stream)
        for file in files
        for day in days_of(file)
    }
    if sync.unapplied(stored) or is_outdated(stored) or not stored.mark(DISTINCT):
        days = {part.day for part in stored.parts}
    copy = Table.open(scratch, aside.settings, model, create=True, stream=stream)
    assert copy
    parts = [part for part in stored.parts if part.day in days]
    for path in (f"{stored.folder}/{part.path}" for part in parts):
        with stored.store.open(path) as source:
            scratch.write(path, source.read())
    marks = sync.progress_marks(stored) | {name: stored.mark(name) for name in (DISTINCT, FORMAT, STEP)}
    copy.commit(parts, [], stored.schema, marks, replace=True)
    copy = aside.run(model, stream=stream).table
    first_day = day_of(copy.mark(FIRST_DAY) * DAY_MS)
    copy.base = stored
    copy.borrowed = [part for part in stored.parts if part.day not in days and part.day >= first_day]
    return copy
