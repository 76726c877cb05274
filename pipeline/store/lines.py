"""JSONL files as people save them."""

import codecs
from collections.abc import Iterator
from io import BufferedReader

from inferlog.pipeline.observe.progress import progress
from inferlog.pipeline.store.input import open_input, without_secrets
from inferlog.pipeline.store.settings import StorageSettings
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.kinds import Kind, kind_of
from inferlog.schemas.limits import MAX_MESSAGE_BYTES


def read_lines(url: str, storage: StorageSettings) -> Iterator[tuple[int, bytes]]:
    with open_input(url, storage) as stream:
        yield from lines_of(stream, without_secrets(url))


def lines_of(stream: BufferedReader, name: str) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number. One that is too long is cut just past the limit."""
    # Line by line another kind of file would be all rejects, and none would say why.
    if (kind := kind_of(stream.peek())) not in (Kind.JSONL, Kind.EMPTY):
        raise DataError(f"{name}: expected JSONL, but the file is {kind}")
    with progress("lines") as bar:
        task = bar.add_task(name, total=None)
        for number, line in enumerate(iter(lambda: stream.readline(MAX_MESSAGE_BYTES + 8), b""), 1):
            rest = line
            while rest and not rest.endswith(b"\n"):
                rest = stream.readline(2**20)
            if number % 1000 == 0:
                bar.update(task, completed=number)
            # A BOM can start any line of files that were joined.
            line = line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
            if line and not line.isspace():
                yield number, line
