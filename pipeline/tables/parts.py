"""Writes and reads a table's Parquet files."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import date
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from inferlog.pipeline.tables.delta import STEP, Part, Table, part_path

PART_BYTES = 128 * 2**20
_BUFFER_BYTES = 96 * 2**20
_GROUP_ROWS = 2**19
_background = ThreadPoolExecutor(1, "parquet")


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
        self.times: list[Any] = []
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
        self.times += pc.min_max(rows["time"]).as_py().values()


class PartWriter:
    """Sorts rows into a part per day. It encodes in the background, while the caller reads on."""

    def __init__(self, table: Table) -> None:
        self._table, self._step = table, table.mark(STEP)
        self._waiting: list[Any] = []
        self._waiting_bytes = 0
        self._open: dict[date, _OpenPart] = {}
        self._schema: Any = None
        self._job: Future[None] | None = None
        self.written: list[Part] = []

    def add(self, rows: Any) -> bool:
        """Whether it is time to flush."""
        self._waiting.append(rows)
        self._waiting_bytes += int(rows.get_total_buffer_size() + 1000 * rows.num_columns)
        return self._waiting_bytes >= _BUFFER_BYTES

    def flush(self, schema: Any) -> None:
        self._wait()
        self._job = _background.submit(self._write, self._waiting, schema)
        self._waiting, self._waiting_bytes = [], 0

    def finish(self, schema: Any) -> list[Part]:
        self.flush(schema)
        self._wait()
        self._close_all()
        return self.written

    def discard(self, parts: Iterable[Part]) -> None:
        """Delete parts that `finish` has returned, and that will not be committed."""
        store = self._table.store
        store.each(store.delete, [f"{self._table.folder}/{part.path}" for part in parts])

    def _wait(self) -> None:
        if self._job:
            self._job.result()

    def _write(self, tables: list[Any], schema: Any) -> None:
        if schema != self._schema:
            self._close_all()
            self._schema = schema
        days: dict[date, list[Any]] = defaultdict(list)
        for rows in tables:
            found = pc.unique(rows["date"]).to_pylist()
            for day in found:
                days[day].append(rows if len(found) == 1 else rows.filter(pc.equal(rows["date"], day)))
        for day, pieces in days.items():
            rows = pa.concat_tables(conformed(piece, schema) for piece in pieces)
            if day not in self._open:
                self._open[day] = _OpenPart(rows)
            self._open[day].add(rows)
            # An open part also holds its last row group's buffers.
            if sum(part.sink.tell() + 2**20 for part in self._open.values()) >= PART_BYTES:
                self._close_all()

    def _close_all(self) -> None:
        self._table.store.each(self._close, list(self._open))

    def _close(self, day: date) -> None:
        part = self._open.pop(day)
        part.writer.close()
        data = part.sink.getvalue().to_pybytes()
        low, high = ({"time": pick(part.times)} for pick in (min, max))
        stats = {"numRecords": part.rows, "minValues": low, "maxValues": high, "nullCount": {"time": 0}}
        path = part_path(day, self._step, data)
        self.written.append(Part(path, day, len(data), part.rows, msgspec.json.encode(stats).decode()))
        self._table.drafted.append(full := f"{self._table.folder}/{path}")
        self._table.store.write(full, data)
