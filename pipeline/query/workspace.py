"""The DuckDB connection on which a command runs its SQL."""

import functools
import glob
import itertools
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import duckdb
import numpy as np
import pyarrow as pa

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.query.sql import ALL_TIMES, MACROS, days_during, during, literal, quoted
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.store.store import LocalStore
from inferlog.pipeline.tables.delta import Part, Table
from inferlog.pipeline.tables.id_index import id_hash
from inferlog.schemas.files.log_line import Row
from inferlog.schemas.tensor import Array

_MEMORY = "1GiB"  # DuckDB moves to disk what doesn't fit, and takes about half as much again beside it
_MAX_THREADS = 4


class Workspace:
    """A DuckDB connection to a store's tables, with a scratch folder that lasts as long as the connection.

    Tables and views get numbered names in the schema `_work`, which `create_table` and `create_view` return.
    So any number of selections can share a workspace, and `main` is free for views named after models.
    With `read_only`, a table is synced in the scratch folder, and the store stays as it is.
    """

    def __init__(
        self, tables: Tables, sync: bool = True, limit_memory: bool = True, read_only: bool = False
    ) -> None:
        self.tables, self._numbers = tables, itertools.count(1)
        self.labels: dict[tuple[Any, ...], Any] = {}  # what LabelSource has loaded
        self.db = duckdb.connect(config={"autoinstall_known_extensions": False})
        self.scratch = scratch = Path(tempfile.mkdtemp(prefix="inferlog-"))
        # A model's table is synced and opened once, so that all selections see the same version of it.
        self.table_of = functools.cache(
            functools.partial(tables.table_without_writing, scratch=self.scratch)
            if read_only and sync
            else functools.partial(tables.table, sync=sync)
        )
        self.label_table_of = functools.cache(
            lambda model: tables.label_table(model, scratch, sync, read_only)
        )
        self.id_index = functools.cache(lambda table: tables.id_index(table, sync and not read_only))
        self.syncs = sync
        self._remove_scratch = weakref.finalize(self.db, shutil.rmtree, self.scratch, ignore_errors=True)
        self.db.execute(f"""
            SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false;
            SET temp_directory = {literal(str(self.scratch))};
            CREATE SCHEMA _work; CREATE SCHEMA _macros; USE _macros; {MACROS}
            SET search_path = 'main,_macros'
        """)
        if limit_memory:
            (threads,) = self.row(f"SELECT least(current_setting('threads'), {_MAX_THREADS})")
            self.db.execute(f"SET memory_limit = '{_MEMORY}'; SET threads = {threads}")
        if not isinstance(tables.store, LocalStore):
            self.db.register_filesystem(tables.store.fs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.db.close()
        self._remove_scratch()
        if isinstance(error, duckdb.OutOfMemoryException | duckdb.IOException):
            raise SetupError(f"{str(error).splitlines()[0]}; --since takes fewer calls") from None

    def new_name(self, purpose: str) -> str:
        """Return a name that nothing in this workspace has yet, such as `labels_3`."""
        return f"{purpose}_{next(self._numbers)}"

    def create_view(self, purpose: str, query: str) -> str:
        self.db.execute(f"CREATE VIEW {(name := '_work.' + self.new_name(purpose))} AS {query}")
        return name

    def create_table(self, purpose: str, query: str, *parameters: Any) -> str:
        self.db.execute(f"CREATE TABLE {(name := '_work.' + self.new_name(purpose))} AS {query}", parameters)
        return name

    def read(self, table: Table, times: range = ALL_TIMES) -> str:
        """Create a view of a Delta table's rows whose call time lies in the range, and return its name."""
        first, last = days_during(times)
        parts = [part for part in table.readable_parts if first <= part.day <= last]
        return self.read_parts(table, parts, during(times))

    def read_parts(self, table: Table, parts: list[Part], condition: str = "true") -> str:
        """Create a view of the rows in some of a Delta table's parts, and return its name."""
        return self.read_parquet(list(map(table.url_of, parts)), table.schema, condition)

    def read_parquet(self, urls: list[str], arrow_schema: Any, condition: str = "true") -> str:
        """Create a view of files that have some of a schema's columns, and return its name."""
        files = [literal(glob.escape(url.removeprefix("file://"))) for url in urls]
        empty = self.db.from_arrow(pa.schema(arrow_schema).empty_table())
        types = dict(zip(empty.columns, map(str, empty.types), strict=True))
        if not files:
            nulls = ", ".join(f"NULL::{kind} AS {quoted(name)}" for name, kind in types.items())
            return self.create_view("rows", f"SELECT {nulls} LIMIT 0")
        # With the table's schema, older files read as null in newer columns, and none is opened in vain.
        schema = ", ".join(
            f"{literal(name)}: {{name: {literal(name)}, type: {literal(kind)}, default_value: NULL}}"
            for name, kind in types.items()
        )
        rows = f"read_parquet([{', '.join(files)}], hive_partitioning = false, schema = MAP {{{schema}}})"
        return self.create_view("rows", f"FROM {rows} WHERE {condition}")

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        return self.db.execute(query).fetchall()

    def row(self, query: str) -> tuple[Any, ...]:
        """Run the query, and return its first row, or an empty tuple."""
        return next(iter(self.rows(query)), ())

    def arrow(self, query: str) -> Any:
        """Run the query, and return its whole result as an Arrow table."""
        result: Any = self.db.sql(query)
        return result.to_arrow_table()

    def hashes(self, ids: str) -> Array:
        """Return the hashes by which an index knows the ids in a table or a view."""
        found = self.db.execute(f"SELECT {id_hash('id')} AS hash FROM {ids}").fetchnumpy()
        return np.asarray(found["hash"], np.int64)

    def batches(self, query: str, size: int, *parameters: Any) -> Iterator[Any]:
        """Run the query, and yield its result as Arrow batches of up to `size` rows."""
        result: Any = self.db.sql(query, params=list(parameters))
        yield from result.to_arrow_reader(size)

    def records(self, query: str, *parameters: Any) -> Iterator[Row]:
        """Run the query, and yield each row as a dictionary without holding the whole result."""
        for batch in self.batches(query, 4096, *parameters):
            yield from batch.to_pylist()
