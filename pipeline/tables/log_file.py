"""One committed log file as Arrow tables, by the fast path wherever that will do."""

import io
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import msgspec
import numpy as np

from inferlog.pipeline.store.layout import file_origin
from inferlog.pipeline.tables.columns import Columns
from inferlog.pipeline.tables.fast_rows import Unusual, fast_rows
from inferlog.pipeline.tables.rows import MAX_CELLS, typed_rows, with_derived_columns
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.line_notes import Note, read_notes
from inferlog.schemas.files.log_line import LineReader, Row
from inferlog.schemas.inflate import decompressed
from inferlog.schemas.journal.commit_pb2 import File

_BLOCK_BYTES, _PIECE_BYTES = 8 * 2**20, 2**18


def line_reader(file: File, known_outputs: Collection[str] = ()) -> LineReader:
    topic, partition, offset = (file_origin(file.path) or ("", 0, 0))[:3]
    times = range(file.min_time_ms, file.max_time_ms + 1)
    return LineReader(f"{topic}/{partition}/{offset}+", times, known_outputs)


def _blocks(content: io.BufferedIOBase, size: int) -> Iterator[bytes]:
    while block := content.read(size):
        yield block if block.endswith(b"\n") else block + content.readline()


def line_blocks(data: bytes, name: str, size: int = _BLOCK_BYTES) -> Iterator[bytes]:
    """A stored file's whole lines, about `size` bytes at a time."""
    with decompressed(io.BytesIO(data), name) as content:
        yield from _blocks(content, size)


class LogFile:
    def __init__(self, file: File, url: str, columns: Columns, fast: bool = True) -> None:
        self._file, self._url, self._columns, self._fast = file, url, columns, fast
        self._notes = read_notes(file.line_notes)
        self.reader = line_reader(file, columns.roots["outputs"].members)
        self._line = 0

    def tables(self, block: bytes) -> Iterator[Any]:
        """Yield the rows of the file's next block of lines, as Arrow tables."""
        return (with_derived_columns(rows, self._file.name, self._file.path) for rows in self._typed(block))

    def _typed(self, block: bytes, notes: list[Note | None] | None = None) -> Iterator[Any]:
        count = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))  # quicker than `count`
        notes = list(itertools.islice(self._notes, count)) if notes is None else notes
        if self._fast and not any(notes) and count * self._columns.count <= 4 * MAX_CELLS:
            try:
                reader, numbers = self.reader, range(self._line, self._line + count)
                table = fast_rows(block, numbers, self._columns, reader.id_prefix, reader.times)
            except Unusual:
                pass
            else:
                self._line += count
                yield table
                return
        pieces = list(_blocks(io.BytesIO(block), _PIECE_BYTES))
        if len(pieces) > 1:  # what the first teaches may be all that the others need
            left = iter(notes)
            for piece in pieces:
                yield from self._typed(piece, list(itertools.islice(left, piece.count(b"\n"))))
        else:
            yield from typed_rows(list(self._rows(block, notes)), self._columns)

    def _rows(self, block: bytes, notes: list[Note | None]) -> Iterator[tuple[int, Row]]:
        for line, note in zip(block.split(b"\n"), notes, strict=False):
            try:
                rows = self.reader.rows(line, self._line, note)
            except (msgspec.DecodeError, KeyError):
                raise DataError(f"{self._url}: line {self._line + 1} is not a log line") from None
            yield from ((self._line, row) for row in rows)
            self._line += 1
