"""A file to read, on any file system, whose failures name it and leave out its URL's secrets."""

import io
import re
from email.utils import parsedate_to_datetime
from typing import Any, BinaryIO, cast

from inferlog.pipeline.store.settings import StorageSettings
from inferlog.pipeline.store.store import StoreError, locate
from inferlog.schemas.files.snapshot import iso_time


def without_secrets(text: str) -> str:
    """The URLs in it, without passwords and signed queries."""
    return re.sub(r"(https?://[^?\s]*)\?\S*", r"\1", re.sub(r"(?<=://)[^/@:]*:[^/]*@", "", text))


def open_source(url: str, storage: StorageSettings) -> BinaryIO:
    fs, path = locate(url, storage)
    name = without_secrets(url)
    # Not every web server can send a range; 0 asks fsspec for the body as a stream.
    block_size = 0 if "http" in fs.protocol else 2**24
    try:
        return cast(BinaryIO, _Source(fs.open(path, "rb", block_size=block_size), name))
    except FileNotFoundError as error:
        # fsspec reports every failed web request so.
        cause = error.__cause__ if "http" in fs.protocol else None
        if cause is None or isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) == 404:
            raise FileNotFoundError(f"can't read {name}: no such file") from None
        raise StoreError(without_secrets(f"can't read {name}: {cause}")) from None
    except Exception as error:  # each backend has exceptions of its own
        raise StoreError(without_secrets(f"can't read {name}: {error}")) from None


def describe(url: str, storage: StorageSettings) -> tuple[str, str | None]:
    """The absolute URL, and the time of the last change where the file system has one."""
    fs, path = locate(url, storage)
    try:
        is_web = "http" in fs.protocol
        time = parsedate_to_datetime(fs.info(path).get("Last-Modified")) if is_web else fs.modified(path)
        modified = iso_time(time)
    except (NotImplementedError, ValueError, FileNotFoundError):  # a web link may work only once
        modified = None
    return without_secrets(url if "::" in url else fs.unstrip_protocol(path)), modified


class _Source(io.RawIOBase):
    def __init__(self, file: Any, name: str) -> None:
        self._file, self._name, self._position = file, name, 0

    def readable(self) -> bool:
        return True

    def readinto(self, into: Any) -> int:
        try:
            count: int = self._file.readinto(into)
        except Exception as error:  # each backend has exceptions of its own
            message = (
                f"can't read {self._name} past byte {self._position}: {str(error) or type(error).__name__}"
            )
            raise StoreError(without_secrets(message)) from None
        self._position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()
