"""The database in which a command runs its SQL on a store's tables."""

import functools
from typing import Any

import numpy as np

from inferlog.pipeline.query.database import MAX_THREADS, Database, Files
from inferlog.pipeline.query.sql import ALL_TIMES, days_during, during
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.tables.delta import Part, Table
from inferlog.pipeline.tables.id_index import id_hash
from inferlog.schemas.tensor import Array


class Workspace(Database):
    """A database that reads a store's tables.

    With `read_only`, a table is synced in the scratch folder, and the store stays as it is.
    """

    def __init__(
        self, tables: Tables, sync: bool = True, limit_memory: bool = True, read_only: bool = False
    ) -> None:
        super().__init__(tables.store, MAX_THREADS if limit_memory else None)
        self.tables, scratch = tables, self.scratch
        self.labels: dict[tuple[Any, ...], Any] = {}  # what LabelSource has loaded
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

    def read(self, table: Table, times: range = ALL_TIMES) -> str:
        """Create a view of a Delta table's rows whose call time lies in the range, and return its name."""
        first, last = days_during(times)
        parts = [part for part in table.readable_parts if first <= part.day <= last]
        return self.read_parts(table, parts, during(times))

    def read_parts(self, table: Table, parts: list[Part], condition: str = "true") -> str:
        """Create a view of the rows in some of a Delta table's parts, and return its name."""
        return self.create_view(
            "rows", Files({table.url_of(one): one for one in parts}, table.schema, condition)
        )

    def hashes(self, ids: str) -> Array:
        """Return the hashes by which an index knows the ids in a table or a view."""
        found = self.db.execute(f"SELECT {id_hash('id')} AS hash FROM {ids}").fetchnumpy()
        return np.asarray(found["hash"], np.int64)
