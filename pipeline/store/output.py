"""Writes a command's output file so that it appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

from fsspec.implementations.local import LocalFileSystem

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.store import disk
from inferlog.pipeline.store.settings import StorageSettings
from inferlog.pipeline.store.store import StoreError, absolute_url, locate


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
