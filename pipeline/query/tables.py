"""The one way to a store's tables from SQL."""

import glob
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import duckdb
import pyarrow as pa

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.store.settings import StorageSettings
from inferlog.pipeline.store.store import LocalStore, Store
from inferlog.pipeline.tables.delta import Table
from inferlog.pipeline.tables.draft import day_of
from inferlog.pipeline.tables.index import Index
from inferlog.pipeline.tables.sync import ReadOnly, Sync
from inferlog.schemas.calls.times import MAX_TIME_MS, moment_of
from inferlog.schemas.files.log_line import Row

ALL_TIMES = range(MAX_TIME_MS + 1)
log = logging.getLogger(__name__)


def quoted(name: str) -> str:
    """A name in SQL."""
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    """Text in SQL, for the statements that take no parameters."""
    return "'" + text.replace("'", "''") + "'"


class NoTable(SetupError):
    """A model has logs, and its table can't be made from here."""


@dataclass(frozen=True)
class Calls:
    """A model's rows as a view on the connection."""

    model: str
    view: str  # quoted, for use in SQL
    version: int  # of the Delta table
    schema: Any  # Arrow's; `columns.key_of` gives a field's key as the caller spelled it


class Tables:
    def __init__(
        self,
        store: Store,
        settings: StorageSettings,
        warn: Callable[[str], None] = log.warning,
        advance: Callable[[int], None] = lambda rows: None,
    ) -> None:
        self.store, self.catalog, self._settings, self._warn = store, Catalog(store), settings, warn
        self.index = Index(self.catalog)
        self.index.update()
        self.sync = Sync(self.catalog, settings, self.index, warn, advance)
        self.db = duckdb.connect(config={"autoinstall_known_extensions": False})
        self.db.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
        if not isinstance(store, LocalStore):
            self.db.register_filesystem(store.fs)

    def models(self, wanted: Iterable[str] = ()) -> list[str]:
        """The wanted ones, which must have logs, or else all."""
        known = self.index.models
        for model in (wanted := list(dict.fromkeys(wanted))):
            if model not in known:
                names = ", ".join(map(repr, known[:20])) + (", …" if len(known) > 20 else "")
                raise SetupError(f"{self.store.url()} has no logs of {model!r}; it has {names or 'none'}")
        return wanted or known

    def stored(self, model: str) -> Table | None:
        return Table.open(self.store, self._settings, model)

    def table(self, model: str, sync: bool = True) -> Table:
        """Synced first if we may write. If it is behind, a warning says how far."""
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
            self._warn(f"The table of {model!r} {lag}, and {cause}.")
        return table

    def lag(self, table: Table) -> str | None:
        if self.sync.unapplied(table):
            return "still holds erased rows"
        missing = [
            (committed_ms, file.rows)
            for folder, numbers in self.sync.unread(table).items()
            for _, committed_ms, files in self.index.files(table.model, folder, numbers)
            for file in files
        ]
        if not missing:
            return None
        since = moment_of(min(missing)[0])
        return (
            f"is {counted(sum(rows for _, rows in missing), 'log line')} behind, "
            f"since {since:%Y-%m-%d %H:%M:%S} UTC"
        )

    def calls(self, model: str, times: range = ALL_TIMES, sync: bool = True, view: str = "calls") -> Calls:
        """Makes a view of the model's rows whose call time, in milliseconds, lies in the range."""
        return self.view(self.table(model, sync), times, view)

    def view(self, table: Table, times: range, name: str) -> Calls:
        first, last = (day_of(min(max(ms, 0), MAX_TIME_MS)) for ms in (times.start, times.stop - 1))
        urls = [
            self.store.url(f"{table.folder}/{part.path}").removeprefix("file://")
            for part in table.parts
            if first <= part.day <= last
        ]
        empty = self.db.from_arrow(pa.schema(table.schema).empty_table())
        columns = dict(zip(empty.columns, map(str, empty.types), strict=True))
        if urls:
            # With the table's schema, older files read as null in newer columns, and none is opened in vain.
            schema = ", ".join(
                f"{literal(key)}: {{name: {literal(key)}, type: {literal(kind)}, default_value: NULL}}"
                for key, kind in columns.items()
            )
            files = ", ".join(literal(glob.escape(url)) for url in urls)
            rows = f"FROM read_parquet([{files}], hive_partitioning = false, schema = MAP {{{schema}}})"
            if times != ALL_TIMES:
                start, stop = (f"make_timestamptz({ms * 1000})" for ms in (times.start, times.stop))
                rows += f" WHERE time >= {start} AND time < {stop}"
        else:
            nulls = ", ".join(f"NULL::{kind} AS {quoted(key)}" for key, kind in columns.items())
            rows = f"SELECT {nulls} LIMIT 0"
        self.db.execute(f"CREATE OR REPLACE VIEW {quoted(name)} AS {rows}")
        return Calls(table.model, quoted(name), table.version, table.schema)

    def fetch(self, sql: str, parameters: list[Any]) -> Iterator[Row]:
        """The rows of a query, a few at a time."""
        result = self.db.sql(sql, params=parameters)
        assert result is not None
        for batch in result.to_arrow_reader(4096):
            yield from batch.to_pylist()

    def each_table(self, models: list[str], sync: bool) -> Iterator[Table]:
        """A new model, which a reader can't sync, doesn't keep that reader from the others."""
        missing = []
        for model in models:
            try:
                yield self.table(model, sync)
            except NoTable as error:
                missing.append(error)
        if missing and len(missing) == len(models):
            raise missing[0]
        for one in missing:
            self._warn(f"Left out: {one}.")

    def view_each(self, models: list[str], times: range, sync: bool) -> None:
        """Each under its own name."""
        spellings = Counter(model.encode().lower() for model in models)  # DuckDB folds only ASCII
        clear = [model for model in models if spellings[model.encode().lower()] == 1 and "\0" not in model]
        for model in (model for model in models if model not in clear):
            self._warn(f"{model!r} has no view, since SQL ignores case; choose one model by its name.")
        for table in self.each_table(clear, sync):
            self.view(table, times, table.model)
