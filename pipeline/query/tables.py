"""A store's Delta tables: which models have one, and whether each is up to date."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.counts import counted, listed
from inferlog.pipeline.settings import Prices
from inferlog.pipeline.store.store import StorageSettings, Store, StoreError, open_store
from inferlog.pipeline.streams import LABELS, LOGS, Stream
from inferlog.pipeline.tables.delta import DISTINCT, FIRST_DAY, Table
from inferlog.pipeline.tables.draft import day_of, files_before, sweep
from inferlog.pipeline.tables.id_index import IdIndex, forget_lost_parts
from inferlog.pipeline.tables.index import Index
from inferlog.pipeline.tables.migration import is_outdated
from inferlog.pipeline.tables.private_copy import private_copy
from inferlog.pipeline.tables.sync import ReadOnly, Sync
from inferlog.pipeline.tasks import Executor
from inferlog.schemas.calls.times import moment_of
from inferlog.schemas.journal.commit_pb2 import File

log = logging.getLogger(__name__)


class NoTable(SetupError):
    """A model has logs but no table, and this reader may not make one."""


class Tables:
    """Opens and syncs a store's tables. `advance` is told how many rows a sync has just added."""

    def __init__(
        self,
        store: Store,
        settings: StorageSettings,
        warn: Callable[[str], None] = log.warning,
        advance: Callable[[int], None] = lambda rows: None,
        prices: Mapping[str, Prices] | None = None,
        executor: Executor | None = None,
    ) -> None:
        self.prices, self.executor = prices or {}, executor or Executor()
        self.store, self.catalog, self._settings, self.warn = store, Catalog(store), settings, warn
        self.index = Index(self.catalog)
        self.index.update()
        self.sync = Sync(self.catalog, settings, self.index, warn, advance, executor=self.executor)

    def models(self, wanted: Iterable[str] = ()) -> list[str]:
        """Return the wanted models, which must have logs, or all models if none is named."""
        known = self.index.models
        for model in (wanted := list(dict.fromkeys(wanted))):
            if model not in known:
                names = listed(map(repr, known), 20) or "none"
                raise SetupError(f"{self.store.url()} has no logs of {model!r}; it has {names}")
        return wanted or known

    def stored(self, model: str, stream: Stream = LOGS) -> Table | None:
        """Return the model's table of calls or of labels as it is now, or None if it has none."""
        return Table.open(self.store, self._settings, model, stream=stream)

    def all_stored(self) -> Iterator[Table]:
        """Yield every table of calls, and then every table of labels."""
        for stream, models in ((LOGS, self.index.models), (LABELS, self.index.labelled_models)):
            yield from filter(None, (self.stored(model, stream) for model in models))

    def table(self, model: str, sync: bool = True) -> Table:
        """Return the model's table, synced if the store may be written. Warn if it is behind the logs."""
        self.models([model])
        cause = "--no-sync was given"
        if sync:
            try:
                return self.sync.run(model).table
            except ReadOnly as error:
                cause = f"it can't be synced from here ({error})"
        table = self.stored(model)
        if table is None:
            raise NoTable(f"{model!r} has no table yet, and {cause}; `inferlog table sync` makes it")
        if lag := self.lag(table):
            self.warn(f"The table of {model!r} {lag}, and {cause}.")
        return table

    def table_without_writing(self, model: str, scratch: Path) -> Table:
        """Return the model's table as a sync would leave it. What the store lacks is made in `scratch`."""
        self.models([model])
        return self._synced_aside(model, LOGS, self.stored(model), scratch)

    def label_table(self, model: str, scratch: Path, sync: bool, read_only: bool) -> Table | None:
        """Return the table of a model's labels, or None if none was ever stored.

        Without `sync`, a stored table is taken as it is, unless it holds erased labels. In every other case
        that allows no writing, the table is synced in `scratch`, so reading labels needs no right to write.
        """
        if not self.index.spans(model, LABELS):
            return None
        if sync and not read_only:
            with suppress(ReadOnly):
                return self.sync.run(model, stream=LABELS).table
        table = self.stored(model, LABELS)
        if sync or table is None or self.sync.unapplied(table):
            return self._synced_aside(model, LABELS, table, scratch)
        if lag := self.lag(table):
            self.warn(f"The {table.title} {lag}, and --no-sync was given.")
        return table

    def id_index(self, table: Table, sync: bool = True) -> IdIndex:
        """Return the index of a table's ids, brought up to yesterday if the store may be written."""
        index, today = IdIndex(table), day_of(int(self.sync.clock() * 1000))
        if sync and table.store is self.store and index.is_behind(today):
            with suppress(StoreError):  # an index that is behind gives the same answers
                self.sync.check_writable()
                index.update(today)
        return index

    def delete_expired_days(self) -> list[str]:
        """Delete the rows and files of the days that have expired, and return the tables' folders."""
        folders = []
        for stored in self.all_stored():
            if first_day := self.catalog.expiry.first_day(stored.model):
                table = self.sync.run(stored.model, catch_up=False, stream=stored.stream).table
                sweep(table, files_before(table, first_day))
                forget_lost_parts(table)
                folders.append(table.folder)
        return folders

    def lag(self, table: Table) -> str | None:
        """Return how the table is out of date, as words that follow "The table", or None if it is not."""
        if self.sync.unapplied(table):
            return "still holds erased rows"
        if is_outdated(table):
            return "has not been migrated to this release's columns"
        if not (missing := list(self.files(table, self.sync.unread(table)))):
            return None
        lines = counted(
            sum(file.rows for _, file in missing), "log line" if table.stream == LOGS else "label"
        )
        return f"is {lines} behind, since {moment_of(min(ms for ms, _ in missing)):%Y-%m-%d %H:%M:%S} UTC"

    def files(self, table: Table, segments: dict[str, range]) -> Iterator[tuple[int, File]]:
        """Yield the files for a table that these segments of each journal name, with their commit times."""
        for folder, numbers in segments.items():
            for _, committed_ms, files in self.index.files(table.model, folder, numbers, table.stream):
                yield from ((committed_ms, file) for file in files)

    def stored_after(self, table: Table, as_of: int) -> list[File] | None:
        """Return the files for a table that the store lacked at a time, or None if it had none of them."""
        self.index.update()  # another sync may have taken the table further
        return self.index.committed_since(table.model, table.stream, as_of)

    def _synced_aside(self, model: str, stream: Stream, stored: Table | None, scratch: Path) -> Table:
        has_expired = stored and self.catalog.expiry.first_day(model) > stored.mark(FIRST_DAY)
        if stored and stored.mark(DISTINCT) and not (has_expired or self.lag(stored)):
            return stored
        return private_copy(self.sync, model, stream, stored, open_store(scratch, StorageSettings()))
