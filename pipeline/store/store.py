"""Whole objects in a folder of any fsspec file system. Every call may block."""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, TypeVar, cast

import fsspec
from fsspec.implementations.local import LocalFileSystem

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.store import disk
from inferlog.pipeline.store.layout import STAGING
from inferlog.pipeline.store.settings import StorageSettings

T = TypeVar("T")
R = TypeVar("R")
_requests = ThreadPoolExecutor(16, "store")


class StoreError(OSError):
    """A call failed, and may or may not have taken effect."""


class Store:
    def __init__(self, fs: Any, root: str) -> None:
        self.fs, self._root = fs, root.rstrip("/")
        # s3fs would copy a large object into parts. One request is atomic and needs no second copy.
        self._write_options = {"chunksize": 2**31} if "s3" in fs.protocol else {}

    def url(self, path: str = "") -> str:
        return str(self.fs.unstrip_protocol(self._full(path)))

    def read(self, path: str) -> bytes | None:
        with self._call("read", path) as full, suppress(FileNotFoundError):
            return bytes(self.fs.cat_file(full))
        return None

    def size(self, path: str) -> int | None:
        with self._call("look up", path) as full, suppress(FileNotFoundError):
            return int(self.fs.size(full))
        return None

    def open(self, path: str) -> BinaryIO:
        with self._call("open", path) as full:
            return cast(BinaryIO, self.fs.open(full, "rb"))

    def write(self, path: str, data: bytes) -> None:
        with self._call("write", path) as full:
            self.fs.pipe_file(full, data, **self._write_options)

    def create(self, path: str, data: bytes) -> None:
        """Write only if absent. Stores report a conflict in different ways, so read back after any error."""
        with self._call("create", path) as full:
            self.fs.pipe_file(full, data, mode="create")

    def copy(self, source: str, path: str) -> None:
        with self._call("publish", path) as full:
            self.fs.cp_file(self._full(source), full)

    def delete(self, path: str) -> None:
        with self._call("delete", path) as full, suppress(FileNotFoundError):
            self.fs.rm_file(full)

    def files(self, folder: str) -> dict[str, int]:
        """The path and size of every object below a folder."""
        with self._call("list", folder) as full:
            found = self.fs.find(full, detail=True)
        start = len(self._root) + 1
        # s3fs answers with the folder itself when its first object arrives during the listing.
        return {
            name[start:]: info["size"]
            for name, info in found.items()
            if info["type"] != "directory" and not name.endswith("/")
        }

    def folders(self, folder: str) -> list[str]:
        with self._call("list", folder) as full, suppress(FileNotFoundError):
            found = [
                info["name"].rstrip("/") for info in self.fs.ls(full, True) if info["type"] == "directory"
            ]
            return sorted(name[len(self._root) + 1 :] for name in found if name != full)
        return []

    def each(self, call: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Make the calls side by side. None is still running when this returns or raises."""
        futures = [_requests.submit(call, item) for item in items]
        wait(futures)
        return [future.result() for future in futures]

    def honours_create(self) -> bool:
        path = f"{STAGING}/probe-{uuid.uuid4().hex}"
        self.write(path, b"first")
        try:
            with suppress(StoreError):
                self.create(path, b"second")
            if self.read(path) != b"first":
                return False
            # A store that refuses the condition outright must not pass for one that honours it.
            self.delete(path)
            self.create(path, b"third")
            return True
        finally:
            self.delete(path)

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}" if path else self._root

    @contextmanager
    def _call(self, verb: str, path: str) -> Iterator[str]:
        try:
            yield self._full(path)
        except Exception as error:  # each backend has exceptions of its own
            raise StoreError(f"can't {verb} {self.url(path)}: {error or type(error).__name__}") from error


class AzureStore(Store):
    def copy(self, source: str, path: str) -> None:
        """adlfs returns once a copy has started, when its source can't yet be deleted."""
        with self._call("publish", path) as full:
            self.fs.pipe_file(full, self.fs.cat_file(self._full(source)))


class LocalStore(Store):
    """fsspec's local writes are neither atomic nor durable."""

    def write(self, path: str, data: bytes) -> None:
        with self._call("write", path) as full:
            disk.write(full, data)

    def create(self, path: str, data: bytes) -> None:
        with self._call("create", path) as full:
            disk.create(full, data)

    def copy(self, source: str, path: str) -> None:
        with self._call("publish", path) as full:
            disk.link(self._full(source), full)


def locate(url: str | os.PathLike[str], settings: StorageSettings) -> tuple[Any, str]:
    """A URL's file system and its path there."""
    url = os.fspath(url)
    protocol = fsspec.core.split_protocol(url)[0]
    # A cached listing would hide what other workers have written.
    options: dict[str, Any] = {"use_listings_cache": False}
    if protocol in ("s3", "s3a"):
        from inferlog.pipeline.store.s3 import s3_options  # slow to import

        options |= s3_options(url, settings)
    try:
        fs, path = fsspec.url_to_fs(url, **(options | settings.options if protocol else {}))
    except (ImportError, ValueError, TypeError) as error:
        raise SetupError(f"can't open a {protocol}:// URL: {error}") from None
    return fs, path


def open_store(url: str | os.PathLike[str], settings: StorageSettings) -> Store:
    fs, root = locate(url, settings)
    if isinstance(fs, LocalFileSystem):
        return LocalStore(fs, root)
    return (AzureStore if "abfs" in fs.protocol else Store)(fs, root)
