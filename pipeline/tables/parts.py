"""Writes and reads a table's Parquet files."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import date
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from inferlog.pipeline.tables.columns import Columns
from inferlog.pipeline.tables.delta import STEP, Part, Table, part_path
from inferlog.pipeline.tasks import stop_if_abandoned

PART_BYTES = 128 * 2**20
_BUFFER_BYTES = 32 * 2**20
_GROUP_ROWS = 2**19


def read_part(table: Table, part: Part, columns: list[str] | None = None) -> Iterator[Any]:
    with table.store.open(f"{table.folder}/{part.path}") as source:
        file = pq.ParquetFile(source)
        for group in range(file.num_row_groups):
            yield file.read_row_group(group, columns, use_threads=False)


def conformed(rows: Any, schema: Any) -> Any:
    """With the columns and the wider types that have come since the rows were read."""
    arrays = [
        # Unchecked, since Arrow refuses all integers past 2^53, also those that a double holds.
        rows[field.name].cast(field.type, safe=False)
        if field.name in rows.column_names
        else pa.nulls(len(rows), field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(arrays, schema=schema)


class _OpenPart:
    def __init__(self, first: Any) -> None:
        self.sink, self.rows = pa.BufferOutputStream(), 0
        self.times: list[int] = []
        self.writer = pq.ParquetWriter(
            self.sink,
            first.schema,
            compression="zstd",
            store_schema=False,
            dictionary_pagesize_limit=2**16,
            # With this, a search for one id reads only the row groups that hold it.
            bloom_filter_options={"id": {"ndv": min(len(first), _GROUP_ROWS), "fpp": 0.01}},
        )

    def add(self, rows: Any) -> None:
        self.writer.write_table(rows, _GROUP_ROWS)
        self.rows += len(rows)
        self.times += pc.min_max(rows["time"].cast(pa.int64())).as_py().values()


class PartWriter:
    """Sorts rows into a part per day, from `first_day` on, with the schema that `columns` have by then."""

    def __init__(self, table: Table, columns: Columns, first_day: date) -> None:
        self.table, self.columns, self.first_day, self._step = table, columns, first_day, table.mark(STEP)
        self._waiting: list[Any] = []
        self._waiting_bytes = 0
        self._open: dict[date, _OpenPart] = {}
        self._schema: Any = None
        self._widened = 0
        self.written: dict[Part, int] = {}  # with how many columns had widened when each was begun

    def add(self, rows: Any) -> int:
        """Add the rows that are recent enough to be kept, and return how many those are."""
        stop_if_abandoned()
        if len(rows) and pc.min(rows["date"]).as_py() < self.first_day:
            rows = rows.filter(pc.greater_equal(rows["date"], self.first_day))
        self._waiting.append(rows)
        self._waiting_bytes += int(rows.get_total_buffer_size() + 1000 * rows.num_columns)
        if self._waiting_bytes >= _BUFFER_BYTES:
            self._flush()
        return len(rows)

    def finish(self) -> "PartWriter":
        """Write all rows that were added to the store."""
        self._flush()
        self._close_all()
        return self

    def _flush(self) -> None:
        if (schema := self.columns.schema()) != self._schema:
            self._close_all()
        self._schema, self._widened = schema, len(self.columns.widened)
        days: dict[date, list[Any]] = defaultdict(list)
        for rows in self._waiting:
            found = pc.unique(rows["date"]).to_pylist()
            for day in found:
                days[day].append(rows if len(found) == 1 else rows.filter(pc.equal(rows["date"], day)))
        self._waiting, self._waiting_bytes = [], 0
        for day, pieces in days.items():
            rows = pa.concat_tables(conformed(piece, schema) for piece in pieces)
            if day not in self._open:
                self._open[day] = _OpenPart(rows)
            self._open[day].add(rows)
            # An open part also holds its last row group's buffers.
            if sum(part.sink.tell() + 2**20 for part in self._open.values()) >= PART_BYTES:
                self._close_all()

    def _close_all(self) -> None:
        self.written |= dict.fromkeys(self.table.store.each(self._close, list(self._open)), self._widened)

    def _close(self, day: date) -> Part:
        part = self._open.pop(day)
        part.writer.close()
        data = part.sink.getvalue().to_pybytes()
        path = part_path(day, self._step, data, self.table.draft_id)
        self.table.store.write(f"{self.table.folder}/{path}", data)
        return Part(path, day, len(data), part.rows, range(min(part.times), max(part.times) + 1))
