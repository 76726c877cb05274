"""A store's Delta tables: which models have one, and whether each is up to date."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.counts import counted, listed
from inferlog.pipeline.settings import Prices
from inferlog.pipeline.store.store import StorageSettings, Store, open_store
from inferlog.pipeline.tables.delta import DISTINCT, FIRST_DAY, Table
from inferlog.pipeline.tables.draft import files_before, sweep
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

    def stored(self, model: str) -> Table | None:
        """Return the model's table as it is now, or None if it has none."""
        return Table.open(self.store, self._settings, model)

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
        table = self.stored(model)
        has_expired = table and self.catalog.expiry.first_day(model) > table.mark(FIRST_DAY)
        if table and table.mark(DISTINCT) and not (has_expired or self.lag(table)):
            return table
        return private_copy(self.sync, model, table, open_store(scratch, StorageSettings()))

    def delete_expired_days(self) -> list[str]:
        """Delete the rows and files of the days that have expired, and return the tables' folders."""
        folders = []
        for model in self.models():
            if (first_day := self.catalog.expiry.first_day(model)) and self.stored(model):
                table = self.sync.run(model, catch_up=False).table
                sweep(table, files_before(table, first_day))
                folders.append(table.folder)
        return folders

    def lag(self, table: Table) -> str | None:
        """Return how the table is out of date, as words that follow "The table", or None if it is not."""
        if self.sync.unapplied(table):
            return "still holds erased rows"
        if is_outdated(table):
            return "has not been migrated to this release's columns"
        if not (missing := list(self.log_files(table.model, self.sync.unread(table)))):
            return None
        lines, since = sum(file.rows for _, file in missing), moment_of(min(ms for ms, _ in missing))
        return f"is {counted(lines, 'log line')} behind, since {since:%Y-%m-%d %H:%M:%S} UTC"

    def log_files(self, model: str, segments: dict[str, range] | None = None) -> Iterator[tuple[int, File]]:
        """Yield the model's log files with their commit times. `segments` limits them, by journal."""
        for folder, numbers in (self.index.spans(model) if segments is None else segments).items():
            for _, committed_ms, files in self.index.files(model, folder, numbers):
                yield from ((committed_ms, file) for file in files)
