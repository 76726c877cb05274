"""Makes the next version of a table, and chooses the files to merge and to delete."""

import itertools
from collections.abc import Callable, Iterable
from datetime import date, timedelta
from typing import Any

import numpy as np
import pyarrow.compute as pc

from inferlog.pipeline.tables.columns import FIXED, Columns
from inferlog.pipeline.tables.delta import STEP, Part, Table, step_of
from inferlog.pipeline.tables.parts import PART_BYTES, PartWriter, read_part
from inferlog.pipeline.tables.repeats import Comparer
from inferlog.schemas.calls.times import DAY_MS
from inferlog.schemas.tensor import Array

_TINY_BYTES = 2**20
_MIN_PARTS = 8


def day_of(time_ms: int) -> date:
    return date(1970, 1, 1) + timedelta(days=time_ms // DAY_MS)


def _exact_mark(path: tuple[str, ...]) -> str:
    return "_exact/" + ".".join(path)


class Draft:
    def __init__(self, table: Table, marks: dict[str, int], first_day: date, afresh: bool) -> None:
        """With `afresh`, the next version keeps none of the table's rows and columns."""
        self._afresh = afresh
        self.table, self.marks, self._first_day = table, marks, first_day
        self.columns = Columns(
            FIXED if afresh else table.schema, lambda path: bool(table.mark(_exact_mark(path))), table.fixed
        )
        self._writer = PartWriter(table)
        self.removed = list(table.parts) if afresh else []
        self.rows, self.repeats, self._flushed = 0, 0, False
        self.may_repeat = False  # whether the commit must look for repeats among the rows that were added

    def add(self, rows: Any) -> int:
        """Add the rows that are recent enough to be kept, and return how many those are."""
        if len(rows) and pc.min(rows["date"]).as_py() < self._first_day:
            rows = rows.filter(pc.greater_equal(rows["date"], self._first_day))
        self.rows += len(rows)
        if self._writer.add(rows):
            self._writer.flush(self.columns.schema())
            self._flushed = True
        return len(rows)

    def rewrite(self, part: Part, keep: Callable[[Any], Any] | None = None) -> None:
        """Replace a part by its rows, or by those for which `keep` gives true."""
        self.removed.append(part)
        for rows in read_part(self.table, part):
            self.add(rows.filter(keep(rows)) if keep else rows)

    def commit(self) -> None:
        table, schema = self.table, self.columns.schema()
        replace = self._outgrows_parts()
        if replace:  # Delta has one type for a column in all files, so they are all written again
            earlier, self._writer = self._writer, PartWriter(table)
            for part in [
                *(part for part in table.parts if part not in self.removed),
                *earlier.finish(schema),
            ]:
                self.rewrite(part)
            earlier.discard(earlier.written)
        added = self._writer.finish(schema)
        if self.may_repeat:
            added = self._without_repeats([part for part in table.parts if part not in self.removed], added)
        marks = self.marks | dict.fromkeys(map(_exact_mark, self.columns.exact_paths()), 1)
        marks[STEP] = table.mark(STEP) + 1
        table.commit(added, self.removed, schema, marks, replace or self._afresh)

    def drop_repeats(self) -> None:
        """Rewrite the table's parts that hold repeats, without them."""
        for part, positions in Comparer(self.table, self.columns).repeats([], self.table.parts).items():
            self._rewrite_without(part, positions)
            self.removed.append(part)

    def _without_repeats(self, old: list[Part], new: list[Part]) -> list[Part]:
        """Return the new parts, of which those that hold repeats are written again."""
        if not (repeats := Comparer(self.table, self.columns).repeats(old, new)):
            return new
        self._writer = PartWriter(self.table)
        for part, positions in repeats.items():
            self._rewrite_without(part, positions)
            self.repeats += len(positions)
        rewritten = self._writer.finish(self.columns.schema())
        self._writer.discard(repeats)
        return [*(part for part in new if part not in repeats), *rewritten]

    def _rewrite_without(self, part: Part, positions: Array) -> None:
        is_kept, start = np.ones(part.rows, bool), 0
        is_kept[positions] = False
        for rows in read_part(self.table, part) if is_kept.any() else ():
            self.add(rows.filter(is_kept[start : start + len(rows)]))
            start += len(rows)

    def _outgrows_parts(self) -> bool:
        """Return whether a column has widened that some file may hold as integers."""
        return self.columns.widened and (self._flushed or not (self._afresh or self.table.schema == FIXED))


def parts_to_merge(parts: list[Part], today: date) -> list[Part]:
    """Return the files to merge. A larger one waits until the others weigh as much, to save rewrites."""
    chosen = []
    for day, found in itertools.groupby(parts, key=lambda part: part.day):
        small = sorted((part for part in found if part.bytes < PART_BYTES // 4), key=lambda part: part.bytes)
        while small and small[-1].bytes > max(sum(part.bytes for part in small[:-1]), _TINY_BYTES):
            small.pop()
        if len(small) >= (2 if day < today else _MIN_PARTS):
            chosen += small
    return chosen


def files_before(table: Table, day: int) -> list[str]:
    """Return the files of all the table's versions in the days before this one, counted from 1970."""
    prefix, store = f"{table.folder}/date=", table.store
    old = [one for one in store.folders(table.folder) if prefix < one < f"{prefix}{day_of(day * DAY_MS)}"]
    return [path for found in store.each(store.files, old) for path in found]


def sweep(table: Table, paths: Iterable[str]) -> int:
    """Delete those files that the table doesn't hold, but for what a running sync could still commit."""
    held = {f"{table.folder}/{part.path}" for part in table.parts}
    dead = [
        path
        for path in paths
        if path not in held
        and "/date=" in path.removeprefix(table.folder)
        and (step_of(path) or 0) < table.mark(STEP)
    ]
    table.store.each(table.store.delete, dead)
    return len(dead)
