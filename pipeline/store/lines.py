"""JSONL files as people save them."""

import codecs
import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.progress import progress
from inferlog.pipeline.store.compression import decompressed
from inferlog.pipeline.store.settings import StorageSettings
from inferlog.pipeline.store.store import locate
from inferlog.schemas.errors import DataError
from inferlog.schemas.limits import MAX_MESSAGE_BYTES

# How files start that aren't JSONL. Line by line they would be all rejects, and none would say why.
_MISTAKES = {
    rb"[^\0]{0,3}\0": "is UTF-16 or binary; save it as UTF-8",
    rb'\s*(\[[ \r]*\n\s+\{|\{[ \r]*\n\s*")': "is not one JSON object a line; try jq -c . or jq -c '.[]'",
    rb"[^\n]*\}\r+\{": "ends its lines with CR alone; save it with LF or CRLF",
}


class _LocalInput(io.FileIO):
    """Hands on what a pipe has, and before it waits for more, lets out what was printed."""

    def readinto(self, into: Any) -> int:
        sys.stdout.flush()
        return super().readinto(into)


@contextmanager
def open_input(url: str, storage: StorageSettings) -> Iterator[io.BufferedReader]:
    """A path, a URL or `-` for standard input, decompressed."""
    fs, path = locate(url, storage)
    try:
        if url == "-":
            stream = _LocalInput(0, closefd=False)
        else:
            # fsspec's own local files must be seekable, which a named pipe is not.
            stream = _LocalInput(path) if isinstance(fs, LocalFileSystem) else fs.open(path, "rb")
    except Exception as error:  # each backend has exceptions of its own
        cause = "no such file" if isinstance(error, FileNotFoundError) else error
        raise SetupError(f"can't read {url}: {cause}") from None
    with stream, decompressed(stream, url) as content:
        yield content


def read_lines(url: str, storage: StorageSettings) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number. One that is too long is cut just past the limit."""
    with open_input(url, storage) as stream, progress("lines") as bar:
        head = stream.peek().removeprefix(codecs.BOM_UTF8)
        for start, mistake in _MISTAKES.items():
            if re.match(start, head):
                raise DataError(f"{url} {mistake}")
        task = bar.add_task(url, total=None)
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
