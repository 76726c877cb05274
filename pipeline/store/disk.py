"""Writes local files so that they appear whole and survive a power cut. Only `stage` promises less.

A commit can have thousands of files, and each system call waits for the GIL again, so they are kept few.
"""

import itertools
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from os.path import dirname
from typing import BinaryIO, TypeVar

R = TypeVar("R")
_PROCESS, _numbers = uuid.uuid4().hex[:12], itertools.count()


@contextmanager
def replacing(path: str, scratch_beside: str) -> Iterator[BinaryIO]:
    """Yield a scratch file, named after `scratch_beside`, that becomes `path` unless the block raises."""
    with _scratch(scratch_beside) as scratch:
        with _in_folder(scratch, lambda: open(scratch, "xb")) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _in_folder(path, lambda: os.replace(scratch, path))


def write(path: str, data: bytes, scratch_beside: str | None = None) -> None:
    """Write a file, or replace the one that is there."""
    with replacing(path, scratch_beside or path) as file:
        file.write(data)
    sync(dirname(path))


def stage(path: str, data: bytes) -> None:
    """Write a file that nobody reads yet. It survives a power cut only after `sync` of its folder."""
    _write_new(path, data, os.O_TRUNC)  # over what a failed try has left


def create(path: str, data: bytes) -> None:
    """Write a new file, or raise FileExistsError."""
    with _scratch(path) as scratch:
        _write_new(scratch, data)
        os.link(scratch, path)
        _remove(scratch)
    sync(dirname(path))


def link(source: str, path: str) -> None:
    """Give `source` a second name, or raise FileExistsError."""
    try:
        os.link(source, path)
    except (FileExistsError, FileNotFoundError):
        if os.path.lexists(path):
            sync(dirname(path))  # whoever linked it may have crashed before this
            raise FileExistsError(path) from None
        os.stat(source)  # no folder is made for a source that is gone
        _in_folder(path, lambda: os.link(source, path))
    sync(dirname(path))


@contextmanager
def _scratch(beside: str) -> Iterator[str]:
    folder, name = os.path.split(beside)
    # A name has 255 bytes at most, and `beside` may use them all.
    path = f"{folder}/{name[:200]}.{_PROCESS}{next(_numbers)}.tmp"
    try:
        yield path
    except BaseException:
        _remove(path)
        raise


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def _write_new(path: str, data: bytes, if_there: int = os.O_EXCL) -> None:
    descriptor = _in_folder(path, lambda: os.open(path, os.O_WRONLY | os.O_CREAT | if_there, 0o666))
    try:
        left = memoryview(data)
        while left:
            left = left[os.write(descriptor, left) :]
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _in_folder(path: str, make: Callable[[], R]) -> R:
    """Call `make`, which creates `path`. If the parent folder is missing, create that and try again."""
    try:
        return make()
    except FileNotFoundError:
        folder = dirname(path)
        with suppress(FileExistsError):
            _in_folder(folder, lambda: os.mkdir(folder))
        sync(dirname(folder))
        return make()


def sync(folder: str) -> None:
    """Flush a folder's list of names to the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
