"""Reads the lines of a stored file, with none of the libraries that only tables need."""

import io
from collections.abc import Collection, Iterator

from inferlog.pipeline.store.layout import file_origin
from inferlog.schemas.files.log_line import LineReader
from inferlog.schemas.inflate import decompressed
from inferlog.schemas.journal.commit_pb2 import File


def line_reader(file: File, known_outputs: Collection[str] = ()) -> LineReader:
    topic, partition, offset = (file_origin(file.path) or ("", 0, 0))[:3]
    times = range(file.min_time_ms, file.max_time_ms + 1)
    return LineReader(f"{topic}/{partition}/{offset}+", times, known_outputs)


def line_blocks(data: bytes, name: str, size: int = 8 * 2**20) -> Iterator[bytes]:
    """Yield a stored file's whole lines, about `size` bytes at a time."""
    with decompressed(io.BytesIO(data), name) as content:
        yield from blocks_in(content, size)


def blocks_in(content: io.BufferedIOBase, size: int) -> Iterator[bytes]:
    while block := content.read(size):
        yield block if block.endswith(b"\n") else block + content.readline()
