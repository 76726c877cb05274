"""Tells which of a table's Parquet files hold an id, without opening them.

The index is a few Parquet files in the table's folder `_ids/`. Each has the sorted hashes of the ids in some
parts, and names those parts in its footer. A part never changes, so the index can be behind but never wrong:
a part that it lacks is read instead. Any sync may replace its files, and they may be deleted.

The index takes about 5 bytes for each call and each label. A join over a time range reads all of it, with one
request to the store for every 4 million ids.
"""

import functools
import uuid
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any

import duckdb
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from inferlog.pipeline.tables.delta import Part, Table
from inferlog.pipeline.tables.parts import read_part
from inferlog.schemas.tensor import Array

ID_COLUMNS = ["id", "response_id"]
_GROUP_IDS = 2**17
_GROUPS_AT_ONCE = 32
_TINY_IDS, _FULL_IDS = 2**20, 2**23  # in a file that is always merged, and in one that never is
_UNREADABLE = (OSError, pa.ArrowException)


def id_hash(text: str) -> str:
    """Return SQL for the hash of an id. Two ids that share it only cost the reading of a part."""
    return f"(hash({text}) >> 12)::BIGINT"


@functools.cache
def _database() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1, "temp_directory": ""})


def hashes_of(ids: Any) -> Array:
    """Return the hash of each id in an Arrow array."""
    with _database().cursor() as db:
        found = db.from_arrow(pa.table({"id": ids.drop_null()})).project(f"{id_hash('id')} AS hash")
        return np.asarray(found.fetchnumpy()["hash"], np.int64)


@functools.cache
def _hash_samples() -> list[int]:
    """Return some hashes, by which a file from a release of DuckDB with another hash function is known."""
    return list(hashes_of(pa.array(["1", "eleven more", "and one that is longer than 32 bytes"])).tolist())


class _Footer(msgspec.Struct):
    hash_samples: list[int]
    parts: list[str]  # their paths, by the number in the column `part`


@dataclass
class _IndexFile:
    path: str
    parquet: Any
    parts: dict[int, Part]  # those of the table that are looked up in this file, by their number
    is_stale: bool  # whether it names others too

    @property
    def size(self) -> int:
        return int(self.parquet.metadata.num_rows)

    def hashes(self, wanted: Array | None = None) -> dict[Part, Array]:
        """Return each part's hashes, or those of them that are in a sorted array."""
        groups = [at for at in range(self.parquet.num_row_groups) if self._may_hold(at, wanted)]
        pieces = [(np.empty(0, np.int64), np.empty(0, np.int32))]
        for start in range(0, len(groups), _GROUPS_AT_ONCE):
            rows = self.parquet.read_row_groups(groups[start : start + _GROUPS_AT_ONCE], use_threads=False)
            hashes, numbers = rows["hash"].to_numpy(), rows["part"].to_numpy()
            taken = slice(None) if wanted is None else _positions(hashes, wanted)
            pieces.append((hashes[taken], numbers[taken]))
        hashes, numbers = (np.concatenate(column) for column in zip(*pieces, strict=True))
        order = np.argsort(numbers, kind="stable")
        hashes, numbers = hashes[order], numbers[order]
        return {
            part: hashes[slice(*np.searchsorted(numbers, [number, number + 1]))]
            for number, part in self.parts.items()
        }

    def _may_hold(self, group: int, wanted: Array | None) -> bool:
        if wanted is None:
            return True
        hashes = self.parquet.metadata.row_group(group).column(0).statistics
        return bool(np.searchsorted(wanted, hashes.min) < np.searchsorted(wanted, hashes.max, "right"))


class IdIndex:
    """The index of one version of a table."""

    def __init__(self, table: Table) -> None:
        self._table, self._stored = table, table.base or table
        self._folder = f"{self._stored.folder}/_ids"
        self._load()

    def find(self, hashes: Array, parts: Iterable[Part]) -> dict[Part, Array]:
        """Return those of the parts that have any of these hashes, each with the ones that it has."""
        wanted = np.unique(hashes)
        found, left = self._look_up(wanted, parts)

        def search(part: Part) -> Array:
            own = self._read(part)
            return own[_positions(own, wanted)]

        found |= zip(left, self._stored.store.each(search, left), strict=True)
        return {part: some for part, some in found.items() if len(some)}

    def may_hold(self, hashes: Array, parts: Iterable[Part]) -> list[Part]:
        """Return the parts that have any of these hashes, and those that the index lacks. It opens none."""
        found, left = self._look_up(np.unique(hashes), parts)
        return [*(part for part, some in found.items() if len(some)), *left]

    def _look_up(self, wanted: Array, parts: Iterable[Part]) -> tuple[dict[Part, Array], set[Part]]:
        """Return the sorted hashes that each indexed part has, and the parts that are not indexed."""
        asked = set(parts)

        def search(file: _IndexFile) -> dict[Part, Array]:
            if own := asked.intersection(file.parts.values()):
                with suppress(*_UNREADABLE):  # it is damaged, or another sync has just replaced it
                    return {part: some for part, some in file.hashes(wanted).items() if part in own}
            return {}

        found = dict(ChainMap(*self._stored.store.each(search, self._files)))
        return found, asked.difference(found)

    def is_behind(self, today: date) -> bool:
        return bool(self._lacking(today) or self._useless or any(file.is_stale for file in self._files))

    def update(self, today: date) -> None:
        """Add the parts of the days before `today`, and remove the ids of all that the table has lost."""
        while self.is_behind(today):
            self._write_files(self._lacking(today))
            # An erasure that has ended meanwhile may not have seen what we wrote from an older version.
            latest = self._table.latest()
            is_current = latest.version == self._table.version
            self._table = self._stored = latest
            self._load()
            if is_current:
                break

    def _lacking(self, today: date) -> list[Part]:
        indexed = {part for file in self._files for part in file.parts.values()}
        return [part for part in self._table.parts if part.day < today and part not in indexed]

    def _load(self) -> None:
        store, left = self._stored.store, {part.path: part for part in self._table.readable_parts}
        self._files: list[_IndexFile] = []
        self._useless: list[str] = []  # the paths of files that are damaged or have other hashes
        paths = sorted(store.files(self._folder))
        for path, opened in zip(paths, store.each(self._open, paths), strict=True):
            if opened is None:
                self._useless.append(path)
                continue
            parquet, names = opened
            parts = {number: left.pop(name) for number, name in enumerate(names) if name in left}
            self._files.append(_IndexFile(path, parquet, parts, len(parts) < len(names)))

    def _open(self, path: str) -> tuple[Any, list[str]] | None:
        with suppress(*_UNREADABLE, KeyError, msgspec.DecodeError):
            source = self._stored.store.open(path, read_ahead=False)
            parquet = pq.ParquetFile(source, pre_buffer=True, page_checksum_verification=True)
            footer = msgspec.json.decode((parquet.metadata.metadata or {})[b"inferlog"], type=_Footer)
            if footer.hash_samples == _hash_samples():
                return parquet, footer.parts
        return None

    def _read(self, part: Part) -> Array:
        """Return the sorted hashes of the ids in the part itself."""
        groups = read_part(self._table.holder_of(part), part, ID_COLUMNS)
        return np.unique(np.concatenate([hashes_of(ids) for rows in groups for ids in rows.columns]))

    def _write_files(self, new: list[Part]) -> None:
        # As with parts, a larger file waits until the others weigh as much.
        small = sorted((one for one in self._files if new and one.size < _FULL_IDS), key=lambda one: one.size)
        added = sum(part.rows for part in new)
        while small and small[-1].size > max(added + sum(one.size for one in small[:-1]), _TINY_IDS):
            small.pop()
        replaced = [file for file in self._files if file.is_stale or file in small]
        waiting: dict[Part, Array] = {}
        count = 0
        for part, hashes in self._hashes_by_part(replaced, new):
            waiting[part] = hashes
            if (count := count + len(hashes)) >= _FULL_IDS:
                self._write(waiting)
                waiting, count = {}, 0
        if waiting:
            self._write(waiting)
        store = self._stored.store
        store.each(store.delete, [*self._useless, *(file.path for file in replaced)])

    def _hashes_by_part(self, files: list[_IndexFile], new: list[Part]) -> Iterator[tuple[Part, Array]]:
        """Yield the hashes of these files' parts and of new ones. What can't be read stays out."""
        for file in files:
            with suppress(*_UNREADABLE):
                yield from file.hashes().items()
        for part in new:
            with suppress(*_UNREADABLE):
                yield part, self._read(part)

    def _write(self, by_part: dict[Part, Array]) -> None:
        hashes = np.concatenate(list(by_part.values()))
        numbers = np.repeat(np.arange(len(by_part), dtype=np.int32), list(map(len, by_part.values())))
        order = np.argsort(hashes, kind="stable")
        rows, sink = pa.table({"hash": hashes[order], "part": numbers[order]}), pa.BufferOutputStream()
        footer = _Footer(_hash_samples(), [part.path for part in by_part])
        with pq.ParquetWriter(
            sink,
            rows.schema,
            compression="none",
            use_dictionary=["part"],
            column_encoding={"hash": "DELTA_BINARY_PACKED"},
            write_page_checksum=True,
            store_schema=False,
        ) as writer:
            writer.write_table(rows, _GROUP_IDS)
            writer.add_key_value_metadata({"inferlog": msgspec.json.encode(footer)})
        self._stored.store.write(f"{self._folder}/{uuid.uuid4().hex}.parquet", sink.getvalue().to_pybytes())


def forget_lost_parts(table: Table) -> None:
    """Remove from a table's index, if it has one, the ids of the rows that were erased or have expired."""
    IdIndex(table).update(date.min)


def _positions(hashes: Array, wanted: Array) -> Array:
    """Return where a sorted array has the values of another. The cost follows the second one's length."""
    if len(hashes):
        wanted = wanted[np.searchsorted(wanted, hashes[0]) : np.searchsorted(wanted, hashes[-1], "right")]
    starts = np.searchsorted(hashes, wanted)
    counts = np.searchsorted(hashes, wanted, "right") - starts
    firsts = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    return np.asarray(firsts + np.arange(len(firsts)))
