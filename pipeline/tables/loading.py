"""Reads committed files of logs or labels into the next version of a table, a run of files in each task.

Logs of format version 1 have no notes to tell a request's fields from ours. If such a line has the caller's
own `timestamp`, that is the row's time where it lies within the times of the line's file. Otherwise the row
gets the file's first time. If the line has neither `eval_duration` nor `dict_hash`, an output that the table
doesn't know yet lands under `request`.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.store.lines import line_blocks
from inferlog.pipeline.streams import LABELS
from inferlog.pipeline.tables.draft import Draft
from inferlog.pipeline.tables.label_file import read_labels
from inferlog.pipeline.tables.log_file import LogFile
from inferlog.pipeline.tables.parts import PartWriter
from inferlog.pipeline.tasks import OtherStore, in_groups
from inferlog.schemas.calls.times import DAY_MS
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal.commit_pb2 import File

_AHEAD_FILES, _AHEAD_BYTES = 64, 32 * 2**20
_TASK_BYTES, _TASK_LINES, _TASK_FILES = 24 * 2**20, 2**19, 4096
_BLOCK_BYTES = 2 * 2**20  # the memory of larger blocks goes back to the system, and is slow to get again
_FIRST_BYTES = 2**18


@dataclass
class _Job:
    catalog: Catalog
    files: list[File]
    skip_damaged: bool

    def content(self, file: File) -> tuple[File, bytes] | None:
        with suppress(*[DataError] * self.skip_damaged):
            return self.catalog.content(file)
        return None


@dataclass
class _Loaded:
    rows: int = 0
    unsure: int = 0  # lines whose time is a guess
    missing: list[File] = field(default_factory=list)


@dataclass
class Loader:
    catalog: Catalog
    warn: Callable[[str], None]
    advance: Callable[[int], None]

    def load(self, draft: Draft, files: list[File], skip_damaged: bool = False) -> list[File]:
        """Add the rows of the files to the draft, and return the files that could not be read."""
        jobs = [_Job(self.catalog, some, skip_damaged) for some in _runs(files)]
        if draft.table.stream != LABELS:
            draft.may_repeat = True
            if len(jobs) > 1:
                self._learn_first_lines(draft, jobs[0])
        missing, unsure = list[File](), 0
        for loaded in draft.add_in_tasks(_load, jobs):
            self.advance(loaded.rows)
            missing += loaded.missing
            unsure += loaded.unsure
            # A file that is taken for gone is never read again.
            if loaded.missing and jobs[0].content(loaded.missing[0]):
                raise OtherStore(self.catalog.store.url())
        if unsure:
            self.warn(
                f"{unsure:,} lines of {draft.table.model!r} are from release 0.1 and have the caller's "
                "own `timestamp`. Their time is a guess, and their outputs may be under `request`."
            )
        return missing

    def _learn_first_lines(self, draft: Draft, job: _Job) -> None:
        """Give the draft the columns of the first lines, or the first task would make the others rerun."""
        if found := job.content(job.files[0]):
            url = self.catalog.store.url(found[0].path)
            block = next(line_blocks(found[1], url, _FIRST_BYTES), b"")
            list(LogFile(found[0], url, draft.columns).tables(block))


def _runs(files: list[File]) -> Iterator[list[File]]:
    """Yield the files of each task: a few whole days or an even share of one, so that few parts are small."""
    days: dict[int, list[File]] = defaultdict(list)
    for file in files:
        days[file.min_time_ms // DAY_MS].append(file)
    for some in in_groups(days.values(), lambda day: sum(map(_share_of_task, day))):
        yield from _in_even_runs(list(itertools.chain(*some)))


def _in_even_runs(files: list[File]) -> Iterable[list[File]]:
    if (total := sum(map(_share_of_task, files))) < 2:
        return [files]
    return in_groups(files, lambda file: _share_of_task(file) * int(total) / total)


def _share_of_task(file: File) -> float:
    return max(file.bytes / _TASK_BYTES, file.rows / _TASK_LINES, 1 / _TASK_FILES)


def _load(writer: PartWriter, job: _Job) -> _Loaded:
    store, loaded = job.catalog.store, _Loaded()

    def tables(file: File, data: bytes, url: str) -> Iterator[Any]:
        if writer.table.stream == LABELS:
            yield from read_labels(file, data, url)
            return
        file.name = writer.table.model
        log_file = LogFile(file, url, writer.columns)
        for block in line_blocks(data, url, _BLOCK_BYTES):
            yield from log_file.tables(block)
        loaded.unsure += log_file.reader.unsure

    for some in few_at_a_time(job.files):
        for file, found in zip(some, store.each(job.content, some), strict=True):
            if found is None:
                loaded.missing.append(file)
            else:
                loaded.rows += sum(map(writer.add, tables(*found, store.url(file.path))))
    return loaded


def few_at_a_time(files: list[File]) -> Iterator[list[File]]:
    """Yield runs of files that fit in memory together, and can be fetched side by side."""
    return in_groups(files, lambda file: max(file.bytes / _AHEAD_BYTES, 1 / _AHEAD_FILES))
