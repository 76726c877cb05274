"""Makes the next version of a table, and chooses the files to merge and to delete."""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from inferlog.pipeline.store.layout import folder_day
from inferlog.pipeline.streams import LABELS
from inferlog.pipeline.tables.columns import Columns
from inferlog.pipeline.tables.delta import STEP, Part, Table, step_of
from inferlog.pipeline.tables.parts import PART_BYTES, PartWriter, read_part
from inferlog.pipeline.tables.repeats import Comparer
from inferlog.pipeline.tasks import Executor, OtherStore, in_groups
from inferlog.schemas.calls.times import DAY_MS
from inferlog.schemas.journal.commit_pb2 import File
from inferlog.schemas.tensor import Array

_TINY_BYTES = 2**20
# A file from a task of a sync is past one of these, so it is not written a second time.
_SMALL_BYTES, _SMALL_ROWS = 16 * 2**20, 2**18
_MIN_PARTS = 8
_DAY = attrgetter("day")
T = TypeVar("T")
R = TypeVar("R")


def day_of(time_ms: int) -> date:
    return date(1970, 1, 1) + timedelta(days=time_ms // DAY_MS)


def days_of(file: File) -> tuple[date, date]:
    """Return the first and the last day in a table that a file's rows can have."""
    arrived = (folder_day(file.path) or 0) * DAY_MS if file.kind == LABELS.name else 0
    return day_of(max(file.min_time_ms, arrived)), day_of(max(file.max_time_ms, arrived))


def _exact_mark(path: tuple[str, ...]) -> str:
    return "_exact/" + ".".join(path)


def _stores_exact(table: Table, path: tuple[str, ...]) -> bool:
    return bool(table.mark(_exact_mark(path)))


@dataclass(frozen=True)
class _Rewrite:
    """A part whose rows are written again, without those at the `dropped` positions."""

    part: Part
    dropped: Array | None = None


def _rewrite(writer: PartWriter, rewrites: list[_Rewrite]) -> None:
    for one in rewrites:
        is_kept, start = np.ones(one.part.rows, bool), 0
        is_kept[[] if one.dropped is None else one.dropped] = False
        for rows in read_part(writer.table, one.part) if is_kept.any() else ():
            writer.add(rows if one.dropped is None else rows.filter(is_kept[start : start + len(rows)]))
            start += len(rows)


def _write(task: tuple[Callable[[PartWriter, T], R], PartWriter, T]) -> tuple[R, dict[Part, int], Columns]:
    fill, writer, job = task
    return fill(writer, job), writer.finish().written, writer.columns


def _find_repeats(task: tuple[Table, Columns, list[Part], list[Part]]) -> dict[Part, Array]:
    table, columns, old, new = task
    return Comparer(table, columns).repeats(old, new)


def _by_day(parts: Iterable[Part]) -> list[list[Part]]:
    """Return the parts in groups of whole days, each about a task's work."""
    days = [list(some) for _, some in itertools.groupby(sorted(parts, key=_DAY), _DAY)]
    groups = in_groups(days, lambda day: sum(part.bytes for part in day) / _SMALL_BYTES)
    return [[part for day in group for part in day] for group in groups]


class Draft:
    """The next version of a table. Tasks write its Parquet files, and it keeps the schema and commits."""

    def __init__(
        self, table: Table, marks: dict[str, int], first_day: date, afresh: bool, executor: Executor
    ) -> None:
        """With `afresh`, the next version keeps none of the table's rows and columns."""
        self.table, self.marks, self._afresh, self._executor = table, marks, afresh, executor
        columns = Columns(table.fixed if afresh else table.schema, partial(_stores_exact, table), table.fixed)
        self._stored_integers = columns.paths_of(int)
        self._own = PartWriter(table, columns, first_day)  # for the rows that are added outside of tasks
        self._added: dict[Part, int] = {}  # as in PartWriter.written
        self._to_rewrite: list[Part] = []
        self.removed = list(table.parts) if afresh else []
        self.rows = self.repeats = 0
        self.may_repeat = False  # whether the commit must look for repeats among the rows that were added

    @property
    def columns(self) -> Columns:
        return self._own.columns

    def add(self, rows: Any) -> int:
        """Add the rows that are recent enough to be kept, and return how many those are."""
        self.rows += (count := self._own.add(rows))
        return count

    def add_in_tasks(self, fill: Callable[[PartWriter, T], R], jobs: Iterable[T]) -> Iterator[R]:
        """Call `fill` with a writer for each job, add what it has written, and yield its results in order.

        The first value decides a column's type, so a job must see the columns as the jobs before it have left
        them. Jobs run side by side in the hope that those change nothing, and run again where one did.
        """
        left, has_changed = deque(jobs), False
        while left:
            # Where the columns keep changing, the later jobs would run in vain.
            wave, state, has_changed = [left[0]] if has_changed else list(left), self.columns.state(), False
            tasks = (
                (fill, PartWriter(self.table, self.columns.copy(), self._own.first_day), job)
                for job in itertools.takewhile(lambda _: self.columns.state() == state, wave)  # noqa: B023
            )
            for result, written, columns in self._executor.map(_write, tasks, in_threads=True):
                if has_changed:
                    self._delete(written)
                    continue
                left.popleft()
                if self._executor.remote_threads:
                    self._check_stored(written)
                self._added |= written
                self.rows += sum(part.rows for part in written)
                self._own.columns, has_changed = columns, columns.state() != state
                yield result

    def rewrite(self, part: Part, keep: Callable[[Any], Any] | None = None) -> None:
        """Replace a part by its rows, or by those for which `keep` gives true."""
        self.removed.append(part)
        if keep is None:
            return self._to_rewrite.append(part)
        for rows in read_part(self.table, part):
            self.add(rows.filter(keep(rows)))

    def drop_repeats(self) -> None:
        """Rewrite the table's parts that hold repeats, without them."""
        repeats = self._find_repeats([], self.table.parts)
        self._rewrite(repeats, repeats)
        self.removed += repeats

    def commit(self) -> None:
        table, widened = self.table, self.columns.widened
        self._added = self._own.finish().written | self._added
        self._rewrite(self._to_rewrite)
        kept = [part for part in table.parts if part not in self.removed]
        if self.may_repeat:
            repeats = self._find_repeats(kept, list(self._added))
            self.repeats += sum(map(len, repeats.values()))
            self._rewrite(repeats, repeats)
        # Delta has one type for a column in all files, so those that may hold integers are written again.
        replace = not self._stored_integers.isdisjoint(widened)
        narrow = [part for part, count in self._added.items() if count < len(widened)]
        self._rewrite(kept + narrow if replace else narrow)
        marks = self.marks | dict.fromkeys(map(_exact_mark, self.columns.exact_paths()), 1)
        marks[STEP] = table.mark(STEP) + 1
        table.commit(list(self._added), self.removed, self.columns.schema(), marks, replace or self._afresh)

    def _find_repeats(self, old: list[Part], new: list[Part]) -> dict[Part, Array]:
        def task(some: list[Part]) -> tuple[Table, Columns, list[Part], list[Part]]:
            same_days = [part for part in old if some[0].day <= part.day <= some[-1].day]
            return self.table, self.columns.copy(), same_days, some

        found = self._executor.map(_find_repeats, map(task, _by_day(new)), in_threads=True)
        return {part: positions for some in found for part, positions in some.items()}

    def _rewrite(self, parts: Collection[Part], dropped: Mapping[Part, Array] | None = None) -> None:
        """Add the rows of parts again. Those parts that were written for this version are deleted."""
        jobs = (
            [_Rewrite(part, (dropped or {}).get(part)) for part in some]
            for days in _by_day(parts)
            for some in in_groups(days, lambda part: part.bytes / PART_BYTES)
        )
        deque(self.add_in_tasks(_rewrite, jobs), maxlen=0)
        self._delete([part for part in parts if self._added.pop(part, None) is not None])

    def _check_stored(self, parts: Iterable[Part]) -> None:
        store = self.table.store
        if None in store.each(store.size, [f"{self.table.folder}/{part.path}" for part in parts]):
            raise OtherStore(store.url())

    def _delete(self, parts: Iterable[Part]) -> None:
        store = self.table.store
        store.each(store.delete, [f"{self.table.folder}/{part.path}" for part in parts])


def parts_to_merge(parts: list[Part], today: date) -> list[Part]:
    """Return the files to merge. A larger one waits until the others weigh as much, to save rewrites."""
    chosen = []
    for day, found in itertools.groupby(parts, _DAY):
        small = [part for part in found if part.bytes < _SMALL_BYTES and part.rows < _SMALL_ROWS]
        small.sort(key=lambda part: part.bytes)
        while small and small[-1].bytes > max(sum(part.bytes for part in small[:-1]), _TINY_BYTES):
            small.pop()
        if len(small) >= (2 if day < today else _MIN_PARTS):
            chosen += sorted(small, key=lambda part: (part.times_us.start, part.rows))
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
