"""Finds repeats: rows that equal an earlier one in everything but the log file and line that they came from.

A row's key is a 64-bit hash of its id, row and time. Keys are read from three columns, and only where two
are equal is the rest of those rows read, to compare a digest of their content.

A column of an imported file can change its type as the file grows, so such rows are compared by what their
cells mean, in which the text "12" equals the number 12.
"""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import duckdb
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from inferlog.pipeline.tables.columns import Columns
from inferlog.pipeline.tables.delta import Part, Table
from inferlog.pipeline.tables.parts import conformed
from inferlog.pipeline.tables.rows import as_logged, refitted
from inferlog.schemas.files.column_types import IMPORT_TAG, meaning_of
from inferlog.schemas.tensor import Array

_KEY_COLUMNS = ["id", "row", "time"]
_DIGEST = "S16"
# A call that is stored twice has its files twice, under other paths.
_FILE_PATH = r'files/[^/"]+/dt=[0-9-]+/[^/"]+'


@dataclass
class Wanted:
    """The rows to look for. Both arrays are sorted."""

    keys: Array
    times: Array  # in microseconds

    def may_lie_in(self, times: range) -> bool:
        return bool(np.searchsorted(self.times, times.start) < np.searchsorted(self.times, times.stop))


class Comparer:
    """Compares rows of one table, as they are in `columns`."""

    def __init__(self, table: Table, columns: Columns) -> None:
        self._table, self._columns = table, columns
        self._db = duckdb.connect(
            config={"autoinstall_known_extensions": False, "threads": 1, "temp_directory": ""}
        )

    def repeats(self, old: list[Part], new: list[Part]) -> dict[Part, Array]:
        """Return the positions of the rows in `new` parts that repeat an `old` row or an earlier new one."""
        found: dict[Part, Array] = {}
        for day in {part.day for part in new}:  # a day at a time bounds the memory
            found |= self._repeats(*([part for part in parts if part.day == day] for parts in (old, new)))
        return found

    def lacking_lines(self, tables: Iterable[Any]) -> set[tuple[str, int]]:
        """Return the file and line of each of these rows that has no equal in the table."""
        pieces = [(rows.select([*_KEY_COLUMNS, "file", "line"]), self._digests(rows)) for rows in tables]
        if not pieces:
            return set()
        places = pa.concat_tables(rows for rows, _ in pieces)
        held = [digests for *_, digests in self._matches(self._table.parts, self._wanted([places]))]
        own = np.concatenate([digests for _, digests in pieces])
        lacking = places.filter(~np.isin(own, np.concatenate([own[:0], *held])))
        return set(zip(lacking["file"].to_pylist(), lacking["line"].to_pylist(), strict=True))

    def _repeats(self, old: list[Part], new: list[Part]) -> dict[Part, Array]:
        wanted = self._wanted(rows for part in new for _, _, _, rows in self._key_groups(part, None))
        held = list(self._matches(old, wanted))
        keys = wanted.keys
        shared = np.concatenate([keys[1:][keys[1:] == keys[:-1]], *(keys for _, _, keys, _ in held)])
        if not len(shared):
            return {}
        own = list(self._matches(new, Wanted(np.sort(shared), wanted.times)))
        digests = [digests for *_, digests in held + own]
        is_repeat = np.ones(sum(map(len, digests)), bool)
        is_repeat[np.unique(np.concatenate(digests), return_index=True)[1]] = False
        marks = np.split(is_repeat, np.cumsum([len(some) for some in digests]))[len(held) : -1]
        found: dict[Part, Array] = {}
        for (part, positions, *_), marked in zip(own, marks, strict=True):
            if marked.any():
                found[part] = np.concatenate([found.get(part, positions[:0]), positions[marked]])
        return found

    def _wanted(self, tables: Iterable[Any]) -> Wanted:
        keys, times = [], []
        for rows in tables:
            keys.append(self._keys(rows))
            times.append(rows["time"].cast(pa.int64()).unique().to_numpy())
        return Wanted(np.sort(np.concatenate(keys)), np.sort(np.concatenate(times)))

    def _matches(self, parts: list[Part], wanted: Wanted) -> Iterator[tuple[Part, Array, Array, Array]]:
        """Yield the rows that have a wanted key: their part, and their positions, keys and digests."""
        for part in (part for part in parts if wanted.may_lie_in(part.times_us)):
            for file, group, start, rows in self._key_groups(part, wanted):
                keys = self._keys(rows)
                at = np.searchsorted(wanted.keys, keys).clip(max=len(wanted.keys) - 1)
                if len(found := np.flatnonzero(wanted.keys[at] == keys)):
                    whole = file.read_row_group(group, use_threads=False).take(found)
                    yield part, start + found, keys[found], self._digests(whole)

    def _key_groups(self, part: Part, wanted: Wanted | None) -> Iterator[tuple[Any, int, int, Any]]:
        """Yield each row group that may have a wanted time: its file, number, first position and keys."""
        with self._table.store.open(f"{self._table.folder}/{part.path}") as source:
            file = pq.ParquetFile(source)
            groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
            starts = itertools.accumulate((group.num_rows for group in groups), initial=0)
            for number, (group, start) in enumerate(zip(groups, starts, strict=False)):
                times = group.column(file.schema.names.index("time")).statistics
                if wanted is None or wanted.may_lie_in(range(times.min_raw, times.max_raw + 1)):
                    yield file, number, start, file.read_row_group(number, _KEY_COLUMNS, use_threads=False)

    def _keys(self, rows: Any) -> Array:
        keyed = self._db.from_arrow(rows.select(_KEY_COLUMNS))
        return np.asarray(keyed.project("hash(id, row, time) AS key").fetchnumpy()["key"])

    def _digests(self, rows: Any) -> Array:
        """Return a digest of each row's content, which is the same whatever columns the table had then."""
        rows = conformed(rows, self._columns.schema())
        has_rescued = rows["rescued"].is_valid().to_numpy(zero_copy_only=False)
        digests, is_imported = np.empty(len(rows), _DIGEST), np.zeros(len(rows), bool)
        if has_imports(rows.schema):
            is_imported = pc.struct_field(rows["tags"], IMPORT_TAG).is_valid().to_numpy(zero_copy_only=False)
            digests[is_imported] = list(_imported_digests(rows.filter(is_imported)))
        is_plain, has_rescued = ~has_rescued & ~is_imported, has_rescued & ~is_imported
        digests[is_plain] = self._hashed(rows.filter(is_plain))
        if has_rescued.any():
            pieces = refitted(rows.filter(has_rescued), self._columns)
            digests[has_rescued] = np.concatenate([self._hashed(piece) for piece in pieces])
        return digests

    def _hashed(self, rows: Any) -> Array:
        rows = rows.drop_columns(["file", "line", "form"])  # a line of an earlier release has no form
        while any(map(pa.types.is_struct, rows.schema.types)):  # so that null equals a struct of nulls
            rows = rows.flatten()
        text = f"regexp_replace(to_json(r), '{_FILE_PATH}', '', 'g')"
        found = self._db.from_arrow(rows).set_alias("r").project(f"unhex(md5({text})) AS digest")
        return np.array(found.to_arrow_table()["digest"].to_pylist(), _DIGEST)


def has_imports(schema: Any) -> bool:
    """Return whether a table has rows that were imported from a file with their ids and times."""
    return "tags" in schema.names and any(field.name == IMPORT_TAG for field in schema.field("tags").type)


def _imported_digests(rows: Any) -> Iterator[bytes]:
    """Yield a digest of each imported row, which doesn't depend on the types that its file's columns had."""
    for batch in rows.drop_columns(["file", "line", "form"]).to_batches(4096):
        schema = batch.schema
        for row in batch.to_pylist():
            call = as_logged(row, schema)
            notation = str(call["tags"].pop(IMPORT_TAG))
            call |= {side: meaning_of(call.get(side), notation) for side in ("request", "outputs")}
            text = re.sub(_FILE_PATH.encode(), b"", msgspec.json.encode(call, order="sorted"))
            yield hashlib.blake2b(text, digest_size=16).digest()
