"""Multipart forms. A text field becomes a member, and an uploaded file is attached to the body."""

import mimetypes
import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import urllib3
from python_multipart.exceptions import MultipartParseError
from python_multipart.multipart import MultipartParser, parse_options_header

from inferlog.schemas.calls.attachments import attached
from inferlog.schemas.calls.body import Attachment, Body, Format, ReadFile, Side, Written, flattened
from inferlog.schemas.calls.protocols.url_form import form_body
from inferlog.schemas.calls.text import is_text, quoted
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_FORM_PARTS
from inferlog.schemas.messages.form import Form

# KServe's logger passes on no boundary, so it is read from the first line.
_START = re.compile(rb"(?:\r\n)?--([ -~]{1,200})\r\n(?i:content-)")
_MAX_HEAD_BYTES = 2**12


@dataclass
class _Part:
    headers: dict[bytes, bytes] = field(default_factory=dict)
    pieces: list[bytes] = field(default_factory=list)


class _Parts(list[_Part]):
    """Collects what the parser calls back with."""

    has_ended, _name = False, b""

    def callbacks(self) -> Any:
        return {name: getattr(self, name) for name in vars(_Parts) if name.startswith("on_")}

    def on_part_begin(self) -> None:
        self.append(_Part())

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._name = data[start:end].lower()

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self[-1].headers[self._name] = data[start : min(end, start + _MAX_HEAD_BYTES)]

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self[-1].pieces.append(data[start:end])

    def on_end(self) -> None:
        self.has_ended = True


def _read(data: bytes, side: Side, content_type: str) -> Body | None:
    if not (start := _START.match(data)):
        return None
    if data.count(b"\r\n--" + start[1]) > MAX_FORM_PARTS:
        raise PastLimit(f"the form is past the limit of {MAX_FORM_PARTS} parts")
    parts = _Parts()
    try:
        MultipartParser(start[1], parts.callbacks()).write(data)
    except MultipartParseError:
        return None
    if not parts.has_ended:
        return None
    fields: dict[str, list[Any]] = defaultdict(list)
    files: dict[str, Attachment] = {}
    has_nameless_text = False
    for part in parts:
        _, options = parse_options_header(part.headers.get(b"content-disposition"))
        name, content = options.get(b"name", b"").decode(errors="replace"), b"".join(part.pieces)
        # A file may be text, such as a table, in which no path could find a field.
        if (content and options.keys() & {b"filename", b"filename*"}) or not is_text(content):
            value = attached(content, part.headers.get(b"content-type", b"").decode("latin-1"), files)
        else:
            value, has_nameless_text = quoted(content), has_nameless_text or not name
        fields[name or side.nameless].append(value)
    body = form_body("multipart", fields, data)
    body.files = files
    if has_nameless_text:  # so no rule can tell what it holds
        body.prose, body.is_garbled = data, True
    return body


def _write(members: dict[str, Any], form: Form, read_file: ReadFile) -> Written:
    def part(value: Any) -> Any:
        if type(value) is not dict:
            return str(value)
        data = read_file(value)  # first, as it refuses a file that was not kept
        stem, suffix = posixpath.splitext(posixpath.basename(value["path"]))
        if suffix == ".bin":  # a server may go by the name, which was not logged
            suffix = mimetypes.guess_extension(value["type"]) or suffix
        return stem + suffix, data, value["type"]

    fields = [(name, part(value)) for name, own in members.items() for value in flattened(own)]
    data, content_type = urllib3.encode_multipart_formdata(fields)
    return Written(data, {"content-type": content_type})


FORMAT = Format(read_bytes=_read, write={"multipart": _write})
