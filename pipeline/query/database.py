"""A DuckDB connection that remembers how its views were made, so that a task elsewhere can make them too."""

import glob
import itertools
import re
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import duckdb
import pyarrow as pa

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.query.sql import MACROS, literal, quoted
from inferlog.pipeline.store.store import LocalStore, Store
from inferlog.pipeline.tables.delta import Part
from inferlog.schemas.files.log_line import Row

_MEMORY = "1GiB"  # DuckDB moves to disk what doesn't fit, and takes about half as much again beside it
MAX_THREADS = 4


@dataclass(frozen=True)
class Files:
    """The rows that meet a condition in Parquet files, which have some of a schema's columns."""

    urls: dict[str, Part | None]  # each with its description, if it is a table's
    schema: Any  # Arrow's
    condition: str = "true"


class Database:
    """A connection to DuckDB, with a scratch folder that lasts as long as the connection.

    Tables and views get numbered names in the schema `_work`, which `create_table` and `create_view` return.
    So any number of selections can share a database, and `main` is free for views named after models.
    Without `max_threads` it may take all of the machine's cores and memory.
    """

    def __init__(self, store: Store, max_threads: int | None) -> None:
        self.store = store
        self.views: dict[str, str | Files] = {}
        # With a random end, a name is never taken for a user's text in the same SQL.
        self._numbers, self._end = itertools.count(1), secrets.token_hex(4)
        self.name_pattern = re.compile(rf"_work\.\w+_{self._end}")
        self.db = duckdb.connect(config={"autoinstall_known_extensions": False})
        self.scratch = Path(tempfile.mkdtemp(prefix="inferlog-"))
        self._remove_scratch = weakref.finalize(self.db, shutil.rmtree, self.scratch, ignore_errors=True)
        self.db.execute(f"""
            SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false;
            SET temp_directory = {literal(str(self.scratch))};
            CREATE SCHEMA _work; CREATE SCHEMA _macros; USE _macros; {MACROS}
            SET search_path = 'main,_macros'
        """)
        if max_threads:
            (threads,) = self.row(f"SELECT least(current_setting('threads'), {max_threads})")
            self.db.execute(f"SET memory_limit = '{_MEMORY}'; SET threads = {threads}")
        if not isinstance(store, LocalStore):
            self.db.register_filesystem(store.fs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.db.close()
        self._remove_scratch()
        if isinstance(error, duckdb.OutOfMemoryException | duckdb.IOException):
            raise SetupError(f"{str(error).splitlines()[0]}; --since takes fewer calls") from None

    def new_name(self, purpose: str) -> str:
        """Return a name that nothing in this database has yet, such as `labels_3_09f1c2d4`."""
        return f"{purpose}_{next(self._numbers)}_{self._end}"

    def create_view(self, purpose: str, query: str | Files) -> str:
        self.define(name := "_work." + self.new_name(purpose), query)
        return name

    def define(self, name: str, query: str | Files) -> None:
        """Create a view with this name."""
        self.db.execute(f"CREATE VIEW {name} AS {query if isinstance(query, str) else self._reading(query)}")
        self.views[name] = query

    def create_table(self, purpose: str, query: str, *parameters: Any) -> str:
        self.db.execute(f"CREATE TABLE {(name := '_work.' + self.new_name(purpose))} AS {query}", parameters)
        return name

    @contextmanager
    def temporary_tables(self) -> Iterator[list[str]]:
        """Drop the tables that the block creates, except those that it adds to the list."""
        query, kept = "SELECT '_work.' || table_name FROM duckdb_tables()", list[str]()
        before = self.rows(query)
        yield kept
        for (name,) in set(self.rows(query)).difference(before):
            if name not in kept:
                self.db.execute(f"DROP TABLE {name}")

    def copy_arrow(self, purpose: str, rows: Any) -> str:
        """Create a table with the rows of an Arrow table, and return its name."""
        self.db.from_arrow(rows).create(name := "_work." + self.new_name(purpose))
        return name

    def read_parquet(self, urls: list[str], arrow_schema: Any, condition: str = "true") -> str:
        """Create a view of files that have some of a schema's columns, and return its name."""
        return self.create_view("rows", Files(dict.fromkeys(urls), arrow_schema, condition))

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        return self.db.execute(query).fetchall()

    def row(self, query: str) -> tuple[Any, ...]:
        """Run the query, and return its first row, or an empty tuple."""
        return next(iter(self.rows(query)), ())

    def arrow(self, query: str) -> Any:
        """Run the query, and return its whole result as an Arrow table."""
        result: Any = self.db.sql(query)
        return result.to_arrow_table()

    def batches(self, query: str, size: int, *parameters: Any) -> Iterator[Any]:
        """Run the query, and yield its result as Arrow batches of up to `size` rows."""
        result: Any = self.db.sql(query, params=list(parameters))
        yield from result.to_arrow_reader(size)

    def records(self, query: str, *parameters: Any) -> Iterator[Row]:
        """Run the query, and yield each row as a dictionary without holding the whole result."""
        for batch in self.batches(query, 4096, *parameters):
            yield from batch.to_pylist()

    def _reading(self, files: Files) -> str:
        empty = self.db.from_arrow(pa.schema(files.schema).empty_table())
        types = dict(zip(empty.columns, map(str, empty.types), strict=True))
        if not files.urls:
            nulls = ", ".join(f"NULL::{kind} AS {quoted(name)}" for name, kind in types.items())
            return f"SELECT {nulls} LIMIT 0"
        # With the table's schema, older files read as null in newer columns, and none is opened in vain.
        schema = ", ".join(
            f"{literal(name)}: {{name: {literal(name)}, type: {literal(kind)}, default_value: NULL}}"
            for name, kind in types.items()
        )
        paths = ", ".join(map(file_literal, files.urls))
        rows = f"read_parquet([{paths}], hive_partitioning = false, schema = MAP {{{schema}}})"
        return f"FROM {rows} WHERE {files.condition}"


def file_literal(url: str) -> str:
    """Return SQL for the name of one file to read."""
    return literal(glob.escape(url.removeprefix("file://")))
