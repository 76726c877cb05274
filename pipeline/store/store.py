"""Whole objects in a folder of any fsspec file system. Every call may block."""

import os
import re
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, TypeVar, cast

import fsspec
from fsspec.implementations.local import LocalFileSystem

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.store import disk, s3
from inferlog.pipeline.store.layout import STAGING
from inferlog.pipeline.store.settings import StorageSettings

T = TypeVar("T")
R = TypeVar("R")
_THREADS = 16


class StoreError(OSError):
    """A call failed, and may or may not have taken effect."""


class Exists(StoreError):
    """A copy's destination exists and was left alone. An earlier attempt of this call may have made it."""


class Store:
    def __init__(self, fs: Any, root: str, url: str | None = None) -> None:
        self.fs, self._root = fs, root.rstrip("/")
        self._url = url or str(fs.unstrip_protocol(root)).removesuffix("/")

    def url(self, path: str = "") -> str:
        return f"{self._url}/{path}" if path else self._url

    def read(self, path: str) -> bytes | None:
        with self._call("read", path) as full, suppress(FileNotFoundError):
            return bytes(self.fs.cat_file(full))
        return None

    def size(self, path: str) -> int | None:
        with self._call("look up", path) as full, suppress(FileNotFoundError):
            return self._size(full)
        return None

    def open(self, path: str) -> BinaryIO:
        with self._call("open", path) as full:
            return cast(BinaryIO, self.fs.open(full, "rb"))

    def write(self, path: str, data: bytes) -> None:
        with self._call("write", path) as full:
            self._write(full, data)

    def replace(self, path: str, data: bytes, staged: str) -> None:
        """Overwrite a published file. A scratch file goes beside `staged`, where readers don't look."""
        self.write(path, data)

    def stage(self, path: str, data: bytes) -> None:
        """Write a file that may be seen in part, and may be lost in a power cut until `settle`."""
        with self._call("write", path) as full:
            self._stage(full, data)

    def settle(self, folder: str) -> None:
        """Make the files staged in a folder survive a power cut. In an object store they do already."""

    def create(self, path: str, data: bytes) -> None:
        """Write only if absent. Stores report a conflict in different ways, so read back after any error."""
        with self._call("create", path) as full:
            self._create(full, data)

    def claim(self, path: str, data: bytes) -> bool:
        """Create an object unless it exists, and return whether it holds `data`, which must be unique."""
        try:
            self.create(path, data)
        except StoreError:  # even a conflict may be with our own request, whose reply was lost
            if (stored := self.read(path)) is None:
                raise
            return stored == data
        return True

    def copy(self, source: str, path: str) -> None:
        """Publish only if absent. Raises Exists where the destination is there, even if the source is not."""
        with self._call("publish", path) as full, suppress(FileExistsError):
            return self._copy(self._full(source), full)
        raise Exists(f"can't publish {self.url(path)}: it exists")

    def delete(self, path: str) -> None:
        with self._call("delete", path) as full, suppress(FileNotFoundError):
            self.fs.rm_file(full)

    def files(self, folder: str) -> dict[str, int]:
        """Return the size of every object below a folder, by its path."""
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
        """Return `call(item)` for each item, made in parallel. None is running when this returns or raises.

        The threads are this call's own, so calls that retry without end hold up no other caller.
        """
        if len(items := list(items)) < 2:
            return [call(item) for item in items]
        left = deque(enumerate(items))
        results: dict[int, R] = {}
        errors: dict[int, BaseException] = {}

        def work() -> None:
            """A future for each call would cost as much as the call, on a local disk."""
            with suppress(IndexError):
                while True:
                    number, item = left.popleft()
                    try:
                        results[number] = call(item)
                    except BaseException as error:
                        errors[number] = error

        threads = ThreadPoolExecutor(_THREADS, "store")
        try:
            wait([threads.submit(work) for _ in items[:_THREADS]])
        finally:
            left.clear()  # after Ctrl-C, start no more
            threads.shutdown(wait=False)
        if errors:
            raise errors[min(errors)]
        return [results[number] for number in range(len(items))]

    def honours_create(self) -> bool:
        """Return whether the store refuses to create an object that exists, by trying it."""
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

    def _size(self, full: str) -> int:
        return int(self.fs.size(full))

    def _write(self, full: str, data: bytes) -> None:
        self.fs.pipe_file(full, data)

    def _stage(self, full: str, data: bytes) -> None:
        self._write(full, data)

    def _create(self, full: str, data: bytes) -> None:
        self.fs.pipe_file(full, data, mode="create")

    def _copy(self, source: str, full: str) -> None:
        """Check for the destination first, because some servers ignore a copy's condition."""
        with suppress(FileNotFoundError):
            self._size(full)
            raise FileExistsError(full)
        self._copy_if_absent(source, full)

    def _copy_if_absent(self, source: str, full: str) -> None:
        """fsspec's copy takes no condition, and on Azure returns when the copy has only started."""
        self._create(full, self.fs.cat_file(source))

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}" if path else self._root

    @contextmanager
    def _call(self, verb: str, path: str) -> Iterator[str]:
        try:
            yield self._full(path)
        except Exception as error:  # each backend has exceptions of its own
            raise StoreError(f"can't {verb} {self.url(path)}: {error or type(error).__name__}") from error


class S3Store(Store):
    def _size(self, full: str) -> int:
        return s3.size(self.fs, full)

    def _write(self, full: str, data: bytes) -> None:
        s3.put(self.fs, full, data)

    def _create(self, full: str, data: bytes) -> None:
        s3.put(self.fs, full, data, IfNoneMatch="*")

    def _copy_if_absent(self, source: str, full: str) -> None:
        s3.copy(self.fs, source, full)


class GoogleStore(Store):
    def _copy_if_absent(self, source: str, full: str) -> None:
        names = (*self.fs.split_path(source)[:2], *self.fs.split_path(full)[:2])
        answer = {"done": False}
        while not answer["done"]:
            answer = self.fs.call(
                "POST",
                "b/{}/o/{}/rewriteTo/b/{}/o/{}",
                *names,
                ifGenerationMatch="0",
                rewriteToken=answer.get("rewriteToken"),
                headers={"Content-Type": "application/json"},
                json_out=True,
            )


class LocalStore(Store):
    """A store on a local disk. It bypasses fsspec, whose local writes are neither atomic nor durable."""

    def replace(self, path: str, data: bytes, staged: str) -> None:
        with self._call("write", path) as full:
            disk.write(full, data, self._full(staged))

    def settle(self, folder: str) -> None:
        with self._call("sync", folder) as full:
            disk.sync(full)

    def _stage(self, full: str, data: bytes) -> None:
        disk.stage(full, data)

    def _write(self, full: str, data: bytes) -> None:
        disk.write(full, data)

    def _create(self, full: str, data: bytes) -> None:
        disk.create(full, data)

    def _copy(self, source: str, full: str) -> None:
        disk.link(source, full)


def locate(url: str | os.PathLike[str], settings: StorageSettings) -> tuple[Any, str]:
    """Return a URL's fsspec file system, and its path there."""
    url = os.fspath(url)
    protocol = fsspec.core.split_protocol(url)[0]
    options = s3.options(url, settings) if protocol in ("s3", "s3a") else settings.options
    try:
        # A cached listing would hide what other workers have written.
        fs, path = fsspec.url_to_fs(url, **({"use_listings_cache": False} | options if protocol else {}))
    except (ImportError, ValueError, TypeError) as error:
        raise SetupError(f"can't open a {protocol}:// URL: {error}") from None
    return fs, path


def absolute_url(url: str | os.PathLike[str], fs: Any, path: str) -> str:
    """Return a URL that works from any folder. An Azure URL that names the account is kept as it is."""
    if "abfs" in fs.protocol and re.match(r"\w+://[^/]+\.(dfs|blob)\.", os.fspath(url)):
        return os.fspath(url).rstrip("/")
    return str(fs.unstrip_protocol(path.rstrip("/")))


def open_store(url: str | os.PathLike[str], settings: StorageSettings) -> Store:
    fs, root = locate(url, settings)
    if isinstance(fs, LocalFileSystem):
        return LocalStore(fs, root)
    kind = S3Store if "s3" in fs.protocol else GoogleStore if "gcs" in fs.protocol else Store
    return kind(fs, root, absolute_url(url, fs, root))
