"""The request of an event, kept as it was spelled."""

from codecs import BOM_UTF8
from typing import Any

import msgspec
from msgspec import Raw

from inferlog.schemas.calls.body import OBJECT, STRING, Body, Members, decode_members, decode_value, opener
from inferlog.schemas.calls.protocols.wire import REQUEST, json_body, read_text
from inferlog.schemas.calls.text import is_text
from inferlog.schemas.errors import DataError, Rejected
from inferlog.schemas.json_text import on_one_line, sound_json

_ADVICE = 'this layout needs a JSON object, and layout = "envelope" takes any request'


def request_text(value: Raw) -> tuple[bytes, int]:
    """The request as a JSON object on one line, and how many non-finite values in a string became null."""
    _check_present(value)
    if opener(value) == OBJECT:
        return on_one_line(bytes(value)), 0
    if opener(value) != STRING:
        raise Rejected("bad_request", f"the request is a list or a bare value: {_ADVICE}")
    text = _unquoted(value)
    if b"}" not in text:
        what = "has no closing brace" if text.lstrip().startswith(b"{") else f"is text: {_ADVICE}"
        raise Rejected("no_end", f"the request {what}")
    try:
        text, non_finite = sound_json(text)
    except (DataError, msgspec.DecodeError) as error:
        raise Rejected("bad_request", f"the request is text that is not JSON ({error}): {_ADVICE}") from None
    if not text.startswith(b"{"):
        raise Rejected("bad_request", f"the request is a list or a bare value: {_ADVICE}")
    return on_one_line(text), non_finite


def object_request(value: Raw) -> Body:
    text, non_finite = request_text(value)
    return Body(decode_members(text), Raw(text), non_finite=non_finite)


def any_request(value: Raw) -> Body:
    if value and opener(value) == OBJECT:
        return Body(decode_members(value), value)
    _check_present(value)
    if opener(value) != STRING:
        return json_body(value, REQUEST)
    text = _unquoted(value)
    if is_text(text):
        return read_text(text, REQUEST)
    return Body({REQUEST.nameless: value}, prose=text, is_garbled=b"{" in text)


def _check_present(value: Raw) -> None:
    if len(value) <= 4 and bytes(value) in (b"", b"null", b'""'):
        raise Rejected("no_data", "the request is empty or missing")


def _unquoted(value: Raw) -> bytes:
    return msgspec.json.decode(value, type=str).encode().removeprefix(BOM_UTF8)


def field_value(members: Members, path: str) -> Any:
    """The bare value at a dotted path from the top of the request, as a producer looks for it. Else None."""
    if path in members:
        return None if opener(members[path]) in b"[{" else decode_value(members[path])
    name, _, rest = path.partition(".")
    if rest and name in members and opener(members[name]) == OBJECT:
        return field_value(decode_members(members[name]), rest)
    return None
