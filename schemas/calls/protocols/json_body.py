"""JSON and JSON lines."""

import re
from typing import Any

import msgspec
from msgspec import Raw

from inferlog.schemas.calls.body import (
    LIST,
    OBJECT,
    REQUEST,
    RESPONSE,
    Body,
    Format,
    ReadFile,
    Side,
    Written,
    decode_members,
    encode,
    first_byte,
)
from inferlog.schemas.calls.protocols import binary_tensors
from inferlog.schemas.calls.text import is_text
from inferlog.schemas.errors import DataError
from inferlog.schemas.json_text import check_text, on_one_line, sound_json
from inferlog.schemas.limits import MAX_PARTS
from inferlog.schemas.messages.form import Form

_BARE = {"bare": True}
_OPENS = re.compile(rb"\s*+[\[{]")
_SCALAR = re.compile(rb'\s*+(?:"|(?:-?[0-9][0-9.eE+-]*+|true|false|null|NaN|-?Infinity)\s*+\Z)')


def plain_object(data: bytes) -> Body | None:
    """Read a short, valid JSON object on one line, or return None. This is the fast path of `read_body`."""
    if len(data) > MAX_PARTS or data[:1] != b"{":
        return None
    text = data.rstrip(b" \t\r\n")
    if 10 in text or 13 in text:
        return None
    try:
        check_text(text)
        members = decode_members(text)
    except (DataError, msgspec.DecodeError):
        return None
    has_tensors = REQUEST.tensors in members or RESPONSE.tensors in members
    return None if has_tensors and text.find(binary_tensors.MARK) >= 0 else Body(members, Raw(text))


def json_body(value: Raw, side: Side, non_finite: int = 0) -> Body:
    """Return valid JSON as a body. Any value but an object goes under the side's key for nameless data."""
    first = first_byte(value)
    if first == OBJECT:
        return Body(decode_members(value), value, non_finite=non_finite)
    return Body({side.nameless: value}, is_list=first == LIST, non_finite=non_finite, form=_BARE)


def _read_scalar(data: bytes, side: Side, content_type: str) -> Body | None:
    is_quoted_prose = content_type.startswith("text/") and b'"' in data
    return _json(data, side) if _SCALAR.match(data) and not is_quoted_prose and is_text(data) else None


def _read_text(text: bytes, side: Side, content_type: str) -> Body | None:
    if not _OPENS.match(text):
        return None
    if (body := _json(text, side)) or not 0 < text.count(b"\n") <= MAX_PARTS:
        return body
    if body := _json(b"[%b]" % b",".join(line for line in text.split(b"\n") if line.strip()), side):
        body.is_stream, body.form = True, {"format": "json_lines"}
    return body


def _json(text: bytes, side: Side) -> Body | None:
    try:
        text, non_finite = sound_json(text)
    except msgspec.DecodeError:
        return None
    return json_body(Raw(on_one_line(text)), side, non_finite)


def _write(members: dict[str, Any], form: Form, read_file: ReadFile) -> Written:
    value = members.get(REQUEST.nameless) if form.bare else members
    return Written(encode(value), {"content-type": "application/json"})


def _write_lines(members: dict[str, Any], form: Form, read_file: ReadFile) -> Written:
    lines = b"".join(encode(value) + b"\n" for value in members[REQUEST.nameless])
    return Written(lines, {"content-type": "application/jsonl"})


FORMAT = Format(
    read_bytes=_read_scalar, read_text=_read_text, write={"json": _write, "json_lines": _write_lines}
)
