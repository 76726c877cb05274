"""From the bytes of a request or a response to a Body. The format is told from the bytes."""

import hashlib
import re
from codecs import BOM_UTF8
from typing import NamedTuple
from urllib.parse import parse_qs

import msgspec
from msgspec import Raw

from inferlog.schemas.calls.body import LIST, OBJECT, Body, decode_members, opener, raw
from inferlog.schemas.calls.protocols import binary_tensors
from inferlog.schemas.calls.protocols.csv_text import read_csv
from inferlog.schemas.calls.protocols.event_stream import read_stream
from inferlog.schemas.calls.protocols.grpc_tensors import read_grpc
from inferlog.schemas.calls.text import is_text, quoted
from inferlog.schemas.errors import DataError
from inferlog.schemas.inflate import inflated
from inferlog.schemas.json_text import PastLimit, check_text, first_bad_byte, on_one_line, sound_json
from inferlog.schemas.limits import MAX_PARTS, MAX_TENSORS
from inferlog.schemas.messages.call import Captured, Digest


class Side(NamedTuple):
    nameless: str  # the key for data that has none of its own
    tensors: str  # the Open Inference Protocol's key


REQUEST, RESPONSE = Side("input", "inputs"), Side("output", "outputs")
_OPENS = re.compile(rb"\s*+[\[{]")
_SCALAR = re.compile(rb'\s*+(?:"|(?:-?[0-9][0-9.eE+-]*+|true|false|null|NaN|-?Infinity)\s*+\Z)')
_FORM = re.compile(rb"[\w.%+*\[\]-]++=[^&\s]*+(?:&[\w.%+*\[\]-]++=[^&\s]*+)*+\s*+")
# JSON, XML, a multipart form or a stream. Prose may well begin with a bracket, as in "[INST] Hello".
_HAS_FIELDS = re.compile(rb'\s*+(?:\{|\[\s*+[\[{"]|<\?xml|<[\w:]++[^<>]*+>\s*+<|--\S++\r\n|data:|event:)')


def read_body(captured: Captured | Digest, side: Side, cut_off: bool = False) -> Body:
    """Raises DataError for damaged compression or tensors, and past the limits on values."""
    if isinstance(captured, Digest):
        return Body({side.nameless: raw(captured)})
    if not captured.content_encoding and (usual := usual_body(captured.data)):
        return usual
    try:
        data = inflated(captured.data, captured.content_encoding, cut_off)
    except PastLimit:
        return digest_body(captured.data, side)
    if not data:
        return Body({})
    data = data.removeprefix(BOM_UTF8)
    if data.startswith(b"{") and binary_tensors.MARK in data:
        body = binary_tensors.read_binary(data, side.tensors)
    else:
        body = read_grpc(data, side.tensors)
    if body:
        return body
    if cut_off and (at := first_bad_byte(data)) is not None and at > len(data) - 4:
        data = data[:at]  # it ends inside a letter
    if not is_text(data):
        return digest_body(data, side)
    content_type = (captured.content_type or "").lower()
    if _SCALAR.match(data) and not (content_type.startswith("text/") and b'"' in data):
        body = _json(data, side)
    return body or read_text(data, side, content_type)


def usual_body(data: bytes) -> Body | None:
    """The fast path, for a short and sound JSON object on one line. A property test holds it to the rest."""
    if len(data) > MAX_PARTS or data[:1] != b"{":
        return None
    text = data.rstrip(b" \t\r\n")
    if 10 in text or 13 in text or text.find(binary_tensors.MARK) >= 0:
        return None
    try:
        check_text(text)
        return Body(decode_members(text), Raw(text))
    except (DataError, msgspec.DecodeError):
        return None


def read_text(text: bytes, side: Side, content_type: str = "") -> Body:
    """For what is_text."""
    is_csv = "csv" in content_type
    body = _json(text, side) or _json_lines(text, side) if _OPENS.match(text) else None
    body = body or read_stream(text, side.nameless) or _form(text, content_type)
    has_fields = _HAS_FIELDS.match(text) is not None
    if not body and (is_csv or not has_fields):
        body = read_csv(text, side.nameless, content_type)
    return body or Body({side.nameless: quoted(text)}, prose=text, is_garbled=is_csv or has_fields)


def json_body(value: Raw, side: Side, non_finite: int = 0) -> Body:
    first = opener(value)
    if first == OBJECT:
        return Body(decode_members(value), value, non_finite=non_finite)
    return Body({side.nameless: value}, is_list=first == LIST, non_finite=non_finite)


def digest_body(data: bytes, side: Side) -> Body:
    return Body({side.nameless: raw(Digest(len(data), hashlib.sha256(data).hexdigest()))})


def _json(text: bytes, side: Side) -> Body | None:
    try:
        text, non_finite = sound_json(text)
    except msgspec.DecodeError:
        return None
    return json_body(Raw(on_one_line(text)), side, non_finite)


def _json_lines(text: bytes, side: Side) -> Body | None:
    if not 0 < text.count(b"\n") <= MAX_PARTS:
        return None
    if body := _json(b"[%b]" % b",".join(line for line in text.split(b"\n") if line.strip()), side):
        body.is_stream = True
    return body


def _form(text: bytes, content_type: str) -> Body | None:
    """`curl -d` calls anything a form, so the text must look like one too."""
    if not ("urlencoded" in content_type or b"&" in text) or not _FORM.fullmatch(text):
        return None
    if text.count(b"&") >= MAX_TENSORS or text.count(b"%") > MAX_PARTS:
        raise PastLimit(f"the form is past the limit of {MAX_TENSORS} fields or {MAX_PARTS} escapes")
    fields = parse_qs(text.decode().strip(), keep_blank_values=True)
    members = {name: raw(values if len(values) > 1 else values[0]) for name, values in fields.items()}
    # No path leads into a name like user[email].
    return Body(members, prose=text if any("[" in name.removesuffix("[]") for name in fields) else b"")
