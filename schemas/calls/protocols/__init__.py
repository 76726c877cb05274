"""Reads the body of a request or a response, and splits it into rows, with one module for each format.

To add a format, write a module that defines `FORMAT`, a `Format`, and add its name to `_MODULES`.
"""

import hashlib
import re
from codecs import BOM_UTF8
from contextlib import suppress
from importlib import import_module

import msgspec

from inferlog.schemas.calls.attachments import attached, digest
from inferlog.schemas.calls.body import (
    REQUEST,
    RESPONSE,
    Attachment,
    Body,
    Format,
    Rows,
    Side,
    decode_members,
    encode,
    without,
)
from inferlog.schemas.calls.protocols.event_stream import usual_chat
from inferlog.schemas.calls.protocols.instances import rows_at
from inferlog.schemas.calls.protocols.json_body import plain_object
from inferlog.schemas.calls.protocols.llm import answer_rows, looks_like_events
from inferlog.schemas.calls.text import is_text, looks_structured, quoted, stated_type
from inferlog.schemas.errors import DataError
from inferlog.schemas.inflate import inflated
from inferlog.schemas.json_text import PastLimit, first_bad_byte
from inferlog.schemas.limits import MAX_PARTS

# In the order in which they are tried. Content types are often wrong, so each must judge by the bytes.
_MODULES = (
    "multipart",
    "binary_tensors",
    "grpc_tensors",
    "json_body",
    "event_stream",
    "url_form",
    "csv_text",
    "open_inference",
    "instances",
    "frames",
    "tf_examples",
    "llm",
)
FORMATS: list[Format] = [import_module(f"{__name__}.{name}").FORMAT for name in _MODULES]
_FILE = {"format": "file"}
_MEDIA_TYPES = ("image/", "audio/", "video/", "application/pdf")  # some of these, such as SVG, are text
_ARCHIVE_TYPES = ("gzip", "zstd")
_STREAM = re.compile(rb"(?:\A|\n)data:|\}\s*+\n\{")
_SHORT_MEMBER = 4096  # bytes
_SIDES = REQUEST, RESPONSE
# An object with none of these top-level keys is one row as it stands.
MARKS = {side: frozenset(key for one in FORMATS for key in one.marks.get(side, ())) for side in _SIDES}
HOLDERS = {side: [path for one in FORMATS for path in one.holders.get(side, ())] for side in _SIDES}
_SPLITTERS = {
    side: [(frozenset(one.marks[side]), one.split) for one in FORMATS if one.split and side in one.marks]
    for side in _SIDES
}


def read_body(
    data: bytes,
    side: Side,
    content_type: str | None = None,
    encoding: str | None = None,
    cut_off: bool = False,
) -> Body:
    """Read the bytes of a body, which may be compressed. `cut_off` says that its end may be missing.

    Raises DataError for damaged compression or tensors, and past the limits on values.
    """
    if not encoding and (body := plain_object(data)):
        return body
    if not encoding and (content_type or "").startswith("text/event-stream") and (body := usual_chat(data)):
        return body
    packed = data
    try:
        data = inflated(data, encoding, cut_off)
    except PastLimit:
        return digest_of(data, side)
    if not data:
        return Body({})
    sent, data, content_type = data, data.removeprefix(BOM_UTF8), (content_type or "").lower()
    for one in FORMATS:
        if one.read_bytes and (body := one.read_bytes(data, side, content_type)):
            return body
    if cut_off and (at := first_bad_byte(data)) is not None and at > len(data) - 4:
        data = data[:at]  # it ends inside a letter
    if is_text(data) and not (content_type.startswith(_MEDIA_TYPES) and data[:1] not in b"{["):
        return read_text(data, side, content_type)
    if not encoding and content_type.endswith(_ARCHIVE_TYPES):  # the server takes it compressed
        sent = packed
    return digest_of(sent, side) if cut_off else _file_body(sent, side, content_type)


def read_text(text: bytes, side: Side, content_type: str = "") -> Body:
    """Read a body that `is_text`. Text in no known format is kept as one string."""
    for one in FORMATS:
        if one.read_text and (body := one.read_text(text, side, content_type)):
            return body
    is_garbled = "csv" in content_type or looks_structured(text)
    form = {"format": "text", "content_type": stated_type(content_type)}
    return Body({side.nameless: quoted(text)}, prose=text, is_garbled=is_garbled, form=form)


def _file_body(data: bytes, side: Side, content_type: str) -> Body:
    """Return a body that is one file."""
    files: dict[str, Attachment] = {}
    return Body({side.nameless: attached(data, content_type, files)}, files=files, form=_FILE)


def body_past_limit(data: bytes, side: Side, content_type: str) -> Body:
    """Return a body that is past a limit on values as a file. A request keeps its short members beside it.

    Of a stream only the digest is kept, since nothing could find a credential that its events cut up.
    """
    if side is RESPONSE and (
        _STREAM.search(data, 0, 2**16) or (data[:1] == b"[" and looks_like_events(data))
    ):
        return digest_of(data, side)
    body = _file_body(data, side, content_type)
    body.is_garbled = True
    if side is REQUEST and data.count(b'"') < 2 * MAX_PARTS:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError, DataError):
            members = without(decode_members(data), *MARKS[side], "batch_size")
            short = {key: value for key, value in members.items() if len(value) <= _SHORT_MEMBER}
            if (beside := read_body(encode(short), side)).text:
                body.members = beside.members | body.members
    return body


def digest_of(data: bytes, side: Side) -> Body:
    """Return what is logged in place of a body that is not kept: its size and checksum."""
    return digest_body(len(data), hashlib.sha256(data).hexdigest(), side)


def digest_body(size: int, sha256: str, side: Side) -> Body:
    return Body({side.nameless: digest(size, sha256)}, form=_FILE)


def splits(body: Body, side: Side, other: Body, rows_from: str | None = None) -> list[Rows]:
    """Return the ways to split a body into rows, the likeliest first. It is empty for no known form.

    `other` is the body on the call's other side, and `rows_from` a path that the user says holds the rows.
    """
    if body.rows:
        return [body.rows]
    if body.is_answer:
        return [answer_rows(body.members)]
    if rows_from and (found := rows_at(body.members, rows_from)):
        return found
    for marks, split in _SPLITTERS[side]:
        if not marks.isdisjoint(body.members) and (found := split(body, side, other)):
            return found
    return []
