"""Reads and writes the files that a user names in a command, on any file system.

Errors name an input without the secrets in its URL. An output appears whole or not at all.
"""

import codecs
import hashlib
import io
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from typing import Any, BinaryIO, cast

from fsspec.implementations.local import LocalFileSystem

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.progress import progress
from inferlog.pipeline.store import disk
from inferlog.pipeline.store.store import StorageSettings, StoreError, absolute_url, locate
from inferlog.schemas.calls.times import iso_time
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.kinds import Kind, kind_of
from inferlog.schemas.inflate import decompressed
from inferlog.schemas.limits import MAX_MESSAGE_BYTES

Tap = Callable[[memoryview], None]


def without_secrets(text: str) -> str:
    """Return the text with passwords and query strings, which may be signatures, taken out of its URLs."""
    return re.sub(r"(https?://[^?\s]*)\?\S*", r"\1", re.sub(r"(?<=://)[^/@:]*:[^/]*@", "", text))


def is_link(url: str) -> bool:
    """Return whether a URL may be readable only once, so that nothing may be asked about it first."""
    return url == "-" or url.startswith(("http://", "https://"))


@contextmanager
def open_input(url: str, storage: StorageSettings, tap: Tap | None = None) -> Iterator[io.BufferedReader]:
    """Yield the decompressed content of a path, a URL or `-`. `tap` sees the bytes as they are fetched."""
    name = without_secrets(url)
    with (
        _InputStream(_open(url, storage, name), name, tap) as stream,
        decompressed(cast(BinaryIO, stream), name) as content,
    ):
        yield content


def read_lines(url: str, storage: StorageSettings) -> Iterator[tuple[int, bytes]]:
    """Yield the numbered lines of the JSONL file at `url`, as `lines_of` does."""
    with open_input(url, storage) as stream:
        yield from lines_of(stream, without_secrets(url))


def lines_of(stream: io.BufferedReader, name: str) -> Iterator[tuple[int, bytes]]:
    """Yield the lines of JSONL as `numbered_lines` does, or raise DataError for another kind of file."""
    # Line by line another kind of file would be all rejects, and none would say why.
    if (kind := kind_of(stream.peek())) not in (Kind.JSONL, Kind.EMPTY):
        raise DataError(f"{name}: expected JSONL, but the file is {kind}")
    yield from numbered_lines(stream, name)


def numbered_lines(stream: io.BufferedReader, name: str) -> Iterator[tuple[int, bytes]]:
    """Yield each line that is not blank, with its number. One that is too long is cut past the limit."""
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


def _open(url: str, storage: StorageSettings, name: str) -> Any:
    fs, path = locate(url, storage)
    try:
        if url == "-":
            return io.FileIO(0, closefd=False)
        if isinstance(fs, LocalFileSystem):  # whose own files must be seekable, which a named pipe is not
            return io.FileIO(path)
        # Not every web server can send a range; 0 asks fsspec for the body as a stream.
        return fs.open(path, "rb", block_size=0 if "http" in fs.protocol else 2**24)
    except FileNotFoundError as error:
        # fsspec reports every failed web request so.
        cause = error.__cause__ if "http" in fs.protocol else None
        if cause is None or isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) == 404:
            raise FileNotFoundError(f"can't read {name}: no such file") from None
        raise StoreError(without_secrets(f"can't read {name}: {cause}")) from None
    except Exception as error:  # each backend has exceptions of its own
        raise StoreError(without_secrets(f"can't read {name}: {error}")) from None


def checksum(url: str, storage: StorageSettings) -> str | None:
    """Return the SHA-256 of a file, or None for a pipe or a web link, which may be readable only once."""
    fs, path = locate(url, storage)
    if url == "-" or "http" in fs.protocol or (isinstance(fs, LocalFileSystem) and not os.path.isfile(path)):
        return None
    with _open(url, storage, without_secrets(url)) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def describe(url: str, storage: StorageSettings) -> tuple[str, str | None]:
    """Return the file's absolute URL, and the time of its last change if the file system knows it."""
    if url == "-":
        return url, None
    fs, path = locate(url, storage)
    try:
        is_web = "http" in fs.protocol
        time = parsedate_to_datetime(fs.info(path).get("Last-Modified")) if is_web else fs.modified(path)
        modified = iso_time(time)
    except (NotImplementedError, ValueError, FileNotFoundError):  # a web link may work only once
        modified = None
    return without_secrets(url if "::" in url else absolute_url(url, fs, path)), modified


class _InputStream(io.RawIOBase):
    def __init__(self, file: Any, name: str, tap: Tap | None) -> None:
        self._file, self._name, self._tap, self._position = file, name, tap, 0
        self._is_pipe = isinstance(file, io.FileIO) and not file.seekable()

    def readable(self) -> bool:
        return True

    def readinto(self, into: Any) -> int:
        if self._is_pipe:  # let out what was printed, before waiting for more
            sys.stdout.flush()
        try:
            count: int = self._file.readinto(into)
        except Exception as error:  # each backend has exceptions of its own
            message = (
                f"can't read {self._name} past byte {self._position}: {str(error) or type(error).__name__}"
            )
            raise StoreError(without_secrets(message)) from None
        self._position += count
        if self._tap:
            self._tap(memoryview(into)[:count])
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


@contextmanager
def open_output(url: str | os.PathLike[str], storage: StorageSettings) -> Iterator[BinaryIO]:
    """Yield a seekable file that is published if the block succeeds. fsspec would publish a part."""
    fs, path = locate(url, storage)
    if not isinstance(fs, LocalFileSystem):
        with tempfile.NamedTemporaryFile() as upload:
            yield upload.file  # type: ignore[misc]
            upload.flush()
            try:
                fs.put_file(upload.name, path)
            except Exception as error:  # each backend has exceptions of its own
                raise StoreError(f"can't write {url}: {error}") from error
    elif os.path.exists(path) and not os.path.isfile(path):  # never replace /dev/null or a pipe
        with open(path, "wb") as special:
            yield special
    else:
        path = os.path.realpath(path)
        # The dot keeps readers of a folder of shards from taking the scratch file for one.
        with disk.replacing(path, f"{os.path.dirname(path)}/.inferlog") as file:
            yield file


def check_apart(
    outputs: Iterable[str | None], inputs: Iterable[str | None], storage: StorageSettings
) -> None:
    """Raise SetupError if an output is also an input or another output, which it would overwrite."""

    def resolved(url: str) -> str:
        fs, path = locate(url, storage)
        return os.path.realpath(path) if isinstance(fs, LocalFileSystem) else absolute_url(url, fs, path)

    taken = {resolved(url) for url in inputs if url and url != "-"}
    for url in outputs:
        if url and url != "-":
            if resolved(url) in taken:
                raise SetupError(f"{url} is also an input or another output; choose another name")
            taken.add(resolved(url))
