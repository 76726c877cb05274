"""Reads committed files of logs or labels into the next version of a table."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.store.lines import line_blocks
from inferlog.pipeline.tables.draft import Draft
from inferlog.pipeline.tables.label_file import read_labels
from inferlog.pipeline.tables.log_file import LogFile
from inferlog.pipeline.tasks import Executor
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal.commit_pb2 import File

_AHEAD_FILES, _AHEAD_BYTES = 64, 32 * 2**20
T = TypeVar("T")


@dataclass
class Loader:
    catalog: Catalog
    executor: Executor
    warn: Callable[[str], None]
    advance: Callable[[int], None]

    def load_labels(self, draft: Draft, files: list[File]) -> list[File]:
        """Add the rows of label files to the draft, and return the files that could not be read."""
        store, missing = self.catalog.store, []
        for some in few_at_a_time(files):
            for file, found in zip(some, store.each(self.catalog.content, some), strict=True):
                if found is None:
                    missing.append(file)
                    continue
                for rows in read_labels(*found, store.url(file.path)):
                    self.advance(draft.add(rows))
        return missing

    def load(self, draft: Draft, files: list[File], skip_damaged: bool = False) -> list[File]:
        """Add the rows of log files to the draft, and return the files that could not be read."""
        store, missing, unsure = self.catalog.store, [], 0
        draft.may_repeat = True

        def content(file: File) -> tuple[File, bytes] | None:
            with suppress(*[DataError] * skip_damaged):
                return self.catalog.content(file)
            return None

        def blocks() -> Iterator[tuple[LogFile, bytes]]:
            for some in few_at_a_time(files):
                for file, found in zip(some, store.each(content, some), strict=True):
                    if found is None:
                        missing.append(file)
                        continue
                    found[0].name, url = draft.table.model, store.url(file.path)
                    log_file = LogFile(found[0], url, draft.columns)
                    yield from ((log_file, block) for block in line_blocks(found[1], url))

        for log_file, block in _one_ahead(blocks()):
            before = log_file.reader.unsure
            for rows in log_file.tables(block):
                self.advance(draft.add(rows))
            unsure += log_file.reader.unsure - before
        if unsure:
            self.warn(
                f"{unsure:,} lines of {draft.table.model!r} are from release 0.1 and have the caller's "
                "own `timestamp`. Their time is a guess, and their outputs may be under `request`."
            )
        return missing


def few_at_a_time(files: list[File]) -> Iterator[list[File]]:
    some: list[File] = []
    for file in files:
        some.append(file)
        if len(some) >= _AHEAD_FILES or sum(one.bytes for one in some) >= _AHEAD_BYTES:
            yield some
            some = []
    yield some


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Reading, hashing and inflating go on while the last block is parsed."""
    with ThreadPoolExecutor(1, "logs") as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
