"""The files that come with a call, such as a picture, and what a line has in their place."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import filetype
from msgspec import Raw

from inferlog.schemas.calls.body import Attachment, Body, encode, raw

FILES = "files"  # the store's folder
UNKNOWN_TYPE = "application/octet-stream"
_MEDIA_TYPE = re.compile(
    r"(?!multipart/|application/x-www-form-urlencoded)[\w.+-]{1,60}/[\w.+-]{1,120}", re.ASCII
)
_FILE_START = re.compile(rb'\{"bytes":[0-9]+,"sha256":"([0-9a-f]{64})"')
_DIGEST = re.compile(_FILE_START.pattern + rb"\}")


def digest(size: int, sha256: str) -> Raw:
    """Return what a line has in place of bytes that it doesn't hold."""
    return raw({"bytes": size, "sha256": sha256})


def is_file(value: Raw) -> bool:
    """Return whether a value is what a line has in place of a file."""
    return _FILE_START.match(value) is not None


def attached(data: bytes, content_type: str, files: dict[str, Attachment]) -> Raw:
    """Add the bytes to a body's `files`, and return their digest.

    The media type is told from the first bytes. `content_type` counts only where those tell nothing.
    """
    stated = _MEDIA_TYPE.match(content_type.strip().lower())
    known, sha256 = filetype.guess(data[:8192]), hashlib.sha256(data).hexdigest()
    media_type = known.mime if known else stated[0] if stated else UNKNOWN_TYPE
    files[sha256] = Attachment(data, media_type, known.extension if known else "bin")
    return digest(len(data), sha256)


def link_files(body: Body, keys: Iterable[str], store: Callable[[Attachment], str | None]) -> None:
    """Add a `type` and a `path` to each digest in these members. `store` returns the path, or None."""
    paths: dict[str, str | None] = {}

    def linked(found: re.Match[bytes]) -> bytes:
        sha256 = found[1].decode()
        if (file := body.files.get(sha256)) and sha256 not in paths:
            paths[sha256] = store(file)
        if not (file and paths[sha256]):
            return found[0]
        return encode({"bytes": len(file.data), "sha256": sha256, "type": file.type, "path": paths[sha256]})

    body.members = body.members | {key: Raw(_DIGEST.sub(linked, bytes(body.members[key]))) for key in keys}


def linked_files(value: Any) -> Iterator[tuple[str, str]]:
    """Yield the path and SHA-256 of each file that a decoded row names. Its caller may have made them up."""
    if type(value) is dict and type(value.get("path")) is type(value.get("sha256")) is str:
        yield value["path"], value["sha256"]
    elif type(value) in (dict, list):
        for member in value.values() if type(value) is dict else value:
            yield from linked_files(member) if type(member) in (dict, list) else ()
