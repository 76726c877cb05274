"""Whole objects in a folder of any fsspec file system. Every call may block."""

import io
import logging
import os
import posixpath
import re
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, Literal, TypeVar, cast

import fsspec
from fsspec.asyn import sync
from fsspec.implementations.local import LocalFileSystem
from pydantic import BaseModel, ConfigDict, Field

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.store import disk
from inferlog.pipeline.store.layout import STAGING

T = TypeVar("T")
R = TypeVar("R")
_THREADS = 16
log = logging.getLogger(__name__)


class StorageSettings(BaseModel):
    """The settings under [storage]."""

    model_config = ConfigDict(extra="forbid")

    endpoint_url: str | None = Field(default=None, description="The S3 endpoint, if it is not AWS.")
    region: str | None = Field(default=None, description="The S3 region.")
    sse: Literal["AES256", "aws:kms", "aws:kms:dsse"] | None = Field(
        default=None, description="S3's server-side encryption: `AES256`, `aws:kms` or `aws:kms:dsse`."
    )
    sse_kms_key_id: str | None = Field(default=None, description="The KMS key for that encryption.")
    options: dict[str, Any] = Field(
        {}, repr=False, description="A table that is passed to the fsspec file system."
    )
    accept_weak_guarantee: bool = Field(
        default=False,
        description="Run on a store without create-if-absent, which weakens [the guarantee](guarantee.md).",
    )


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

    def read_range(self, path: str, start: int, size: int) -> bytes | None:
        """Return `size` bytes from `start` on, fewer where the object ends, or None if it doesn't exist."""
        try:
            with self._call("read", path) as full, suppress(FileNotFoundError):
                return bytes(self.fs.cat_file(full, start=start, end=start + size))
        except StoreError:  # each service refuses a range past the end in a way of its own
            if (length := self.size(path)) is None or length > start:
                raise
            return b""
        return None

    def size(self, path: str) -> int | None:
        with self._call("look up", path) as full, suppress(FileNotFoundError):
            return self._size(full)
        return None

    def open(self, path: str, read_ahead: bool = True) -> BinaryIO:
        """Open a file to read. Without `read_ahead`, a bucket is asked for just the bytes that are read."""
        with self._call("open", path) as full:
            return cast(BinaryIO, self.fs.open(full, "rb", **({} if read_ahead else {"cache_type": "none"})))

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

    def delete_if_empty(self, folder: str) -> None:
        """Delete a folder that is empty, and its parents that then are. An object store has no folders."""

    def delete_old_versions(self, folder: str) -> None:
        """Delete what a versioned bucket has kept of the overwritten and deleted objects below a folder."""
        with self._call("delete the old versions in", folder) as full:
            self._delete_old_versions(full + "/")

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

    def names(self, folder: str, prefixes: Iterable[str]) -> list[str]:
        """Return the names in a folder that begin with a prefix, or all where only all can be listed."""
        with self._call("list", folder) as full:
            return self._names(full, prefixes)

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

    def _names(self, full: str, prefixes: Iterable[str]) -> list[str]:
        return [posixpath.basename(path) for path in self.fs.ls(full, detail=False)]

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

    def _delete_old_versions(self, prefix: str) -> None:
        """A plain file system keeps none."""

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}" if path else self._root

    @contextmanager
    def _call(self, verb: str, path: str) -> Iterator[str]:
        try:
            yield self._full(path)
        except Exception as error:  # each backend has exceptions of its own
            raise StoreError(f"can't {verb} {self.url(path)}: {error or type(error).__name__}") from error


class BucketStore(Store):
    """A store on S3, Google's or Azure's service, each of which can list a part of a folder."""

    def _names(self, full: str, prefixes: Iterable[str]) -> list[str]:
        found = self.each(lambda prefix: self.fs.find(full, prefix=prefix), prefixes)
        return [posixpath.basename(path) for paths in found for path in paths]


class _Body(io.BytesIO):
    def getbuffer(self) -> memoryview:
        """Return the bytes uncopied. aiohttp calls this to measure a body, at every retry."""
        return memoryview(self.getvalue())


def _s3_code(error: OSError) -> str | None:
    return cast(str | None, getattr(error.__cause__, "response", {}).get("Error", {}).get("Code"))


class S3Store(BucketStore):
    """A store on S3. These calls bypass s3fs, so that each is one request and never multipart."""

    def _size(self, full: str) -> int:
        """Make one HEAD request. For a missing object s3fs would also list a folder."""
        return int(self.fs.call_s3("head_object", **self._address(full))["ContentLength"])

    def _names(self, full: str, prefixes: Iterable[str]) -> list[str]:
        """Make one request for each page. Where it finds nothing, s3fs would make two more."""
        bucket, _, folder = full.partition("/")

        def names(prefix: str) -> list[str]:
            request, found = {"Bucket": bucket, "Prefix": f"{folder}/{prefix}"}, list[str]()
            while True:
                page = self.fs.call_s3("list_objects_v2", **request)
                found += (posixpath.basename(one["Key"]) for one in page.get("Contents", ()))
                if not page["IsTruncated"]:
                    return found
                request["ContinuationToken"] = page["NextContinuationToken"]

        return [name for found in self.each(names, prefixes) for name in found]

    def _write(self, full: str, data: bytes, **condition: str) -> None:
        """Upload with botocore, as s3fs retries without rewinding the body and stores an empty object."""
        from botocore.exceptions import ClientError
        from s3fs.errors import translate_boto_error

        fs, address = self.fs, self._address(full)

        async def request() -> None:
            await fs.set_session()
            method = (await fs.get_s3(address["Bucket"])).put_object
            await method(**fs._get_s3_method_kwargs(method, **address, Body=_Body(data), **condition))

        try:
            sync(fs.loop, request)
        except ClientError as error:
            raise translate_boto_error(error) from error

    def _create(self, full: str, data: bytes) -> None:
        self._write(full, data, IfNoneMatch="*")

    def _copy_if_absent(self, source: str, full: str) -> None:
        """Amazon S3 and SeaweedFS honour a copy's condition, MinIO ignores it, and some servers refuse it."""
        request = self._address(full) | {"CopySource": self._address(source)}
        try:
            self.fs.call_s3("copy_object", **request, IfNoneMatch="*")
        except OSError as error:
            if _s3_code(error) == "PreconditionFailed":
                raise FileExistsError(full) from None
            if _s3_code(error) != "NotImplemented":
                raise
            self.fs.call_s3("copy_object", **request)

    def _delete_old_versions(self, prefix: str) -> None:
        bucket, _, key = prefix.partition("/")
        try:
            versions, markers = self._old_versions(bucket, key)
        except OSError as error:
            is_refused = isinstance(error, PermissionError)
            if (is_refused or _s3_code(error) == "NotImplemented") and not self._keeps_versions():
                return
            if is_refused:
                raise PermissionError(f"{error} (it needs the right s3:ListBucketVersions)") from error
            raise
        try:
            for some in (versions, markers):  # a marker that went first would bring its object back
                self.each(lambda one: self.fs.call_s3("delete_object", Bucket=bucket, **one), some)
        except PermissionError as error:
            raise PermissionError(f"{error} (it needs the right s3:DeleteObjectVersion)") from error

    def _old_versions(self, bucket: str, prefix: str) -> tuple[list[Any], list[Any]]:
        """Return the key and the id of each noncurrent version, and of each delete marker."""
        versions, markers, start = list[Any](), list[Any](), dict[str, str]()
        while True:
            page = self.fs.call_s3("list_object_versions", Bucket=bucket, Prefix=prefix, **start)
            for found, name in ((versions, "Versions"), (markers, "DeleteMarkers")):
                # While versioning is suspended, an object written later would take over the id "null".
                found += (
                    {"Key": one["Key"], "VersionId": one["VersionId"]}
                    for one in page.get(name, ())
                    if not one["IsLatest"] or (found is markers and one["VersionId"] != "null")
                )
            if not page["IsTruncated"]:
                return versions, markers
            start = {name: at for name in ("KeyMarker", "VersionIdMarker") if (at := page.get(f"Next{name}"))}

    def _keeps_versions(self) -> bool:
        """Return whether versioning is or was on, by trying it, since asking would need another right."""
        self._write(full := self._full(f"{STAGING}/probe-{uuid.uuid4().hex}"), b"")
        return bool(self.fs.call_s3("delete_object", **self._address(full)).get("DeleteMarker"))

    def _address(self, full: str) -> dict[str, Any]:
        bucket, key, _ = self.fs.split_path(full)
        return {"Bucket": bucket, "Key": key}


class GoogleStore(BucketStore):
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

    def _delete_old_versions(self, prefix: str) -> None:
        bucket, _, key = prefix.partition("/")
        old: list[Any] = []
        page: dict[str, Any] = {"nextPageToken": None}
        while "nextPageToken" in page:
            query = {"prefix": key, "versions": "true", "pageToken": page["nextPageToken"]}
            page = self.fs.call("GET", "b/{}/o", bucket, json_out=True, **query)
            old += ((one["name"], one["generation"]) for one in page.get("items", ()) if "timeDeleted" in one)

        def delete(version: tuple[str, str]) -> None:
            with suppress(FileNotFoundError):
                self.fs.call("DELETE", "b/{}/o/{}", bucket, version[0], generation=version[1])

        self.each(delete, old)


class LocalStore(Store):
    """A store on a local disk. It bypasses fsspec, whose local writes are neither atomic nor durable."""

    def replace(self, path: str, data: bytes, staged: str) -> None:
        with self._call("write", path) as full:
            disk.write(full, data, self._full(staged))

    def settle(self, folder: str) -> None:
        with self._call("sync", folder) as full:
            disk.sync(full)

    def delete_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            os.removedirs(self._full(folder))

    def _names(self, full: str, prefixes: Iterable[str]) -> list[str]:
        return os.listdir(full)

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
    options = s3_options(url, settings) if protocol in ("s3", "s3a") else settings.options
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
    kinds = {"s3": S3Store, "gcs": GoogleStore, "abfs": BucketStore}
    kind = next((kind for protocol, kind in kinds.items() if protocol in fs.protocol), Store)
    return kind(fs, root, absolute_url(url, fs, root))


def s3_options(url: str, settings: StorageSettings) -> dict[str, Any]:
    """Return s3fs's options. `storage.options` is merged key by key, so that encryption stays on."""
    if re.match(r"\w+://[^/@]*:[^@]*@", url):  # every message would repeat them
        raise SetupError("an s3:// URL can't hold keys; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    merged: dict[str, Any] = {"endpoint_url": settings.endpoint_url} | settings.options
    tables: dict[str, dict[str, Any]] = {
        "client_kwargs": {"region_name": settings.region},
        "s3_additional_kwargs": {
            "ServerSideEncryption": settings.sse,
            "SSEKMSKeyId": settings.sse_kms_key_id,
        },
        # s3fs retries time-outs and SlowDown, but no other 500 or 503. The worker goes on without end.
        "config_kwargs": {
            "retries": {"mode": "standard", "total_max_attempts": 3},
            "read_timeout": 60,
            "max_pool_connections": 32,
        },
    }
    for name, ours in tables.items():
        theirs = settings.options.get(name) or {}
        if not isinstance(theirs, dict):
            raise SetupError(f"storage.options.{name} must be a table")
        merged[name] = {key: value for key, value in ours.items() if value} | theirs
        for key, value in ours.items():
            if name != "config_kwargs" and value and value != merged[name][key]:
                log.warning("storage.options.%s.%s overrides what [storage] sets", name, key)
    return merged
