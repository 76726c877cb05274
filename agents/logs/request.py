"""The request body of an event, kept as it was spelled."""

from typing import Any

import msgspec
from msgspec import Raw

from inferlog.schemas.errors import DataError, Rejected
from inferlog.schemas.json_text import check_text, null_non_finite

Members = dict[str, Raw]
decode_members = msgspec.json.Decoder(Members).decode
decode_items = msgspec.json.Decoder(list[Raw]).decode
_decode_value = msgspec.json.Decoder(float_hook=float).decode  # without the hook, 1e999 is an error


def request_text(raw: Raw) -> tuple[bytes, int]:
    """The request as a JSON object on one line, and how many non-finite values in a string became null."""
    text, non_finite = bytes(raw), 0
    if text in (b"", b"null", b'""'):
        raise Rejected("no_data", "the request is empty or missing")
    if text.startswith(b'"'):
        text, non_finite = _from_string(text)
    elif not text.startswith(b"{"):
        raise Rejected("bad_request", "the request is not a JSON object")
    # The text is valid JSON by now, so a line break can only lie between tokens.
    return text.replace(b"\n", b" ").replace(b"\r", b" "), non_finite


def _from_string(quoted: bytes) -> tuple[bytes, int]:
    text = msgspec.json.decode(quoted, type=str).removeprefix("\ufeff").encode().strip(b" \t\r\n")
    if b"}" not in text:
        raise Rejected("no_end", "the request has no closing brace")
    non_finite = 0
    try:
        check_text(text)
        try:
            decode_members(text)
        except msgspec.DecodeError:
            text, non_finite = null_non_finite(text)
            decode_members(text)
    except (DataError, msgspec.DecodeError) as error:
        raise Rejected("bad_request", f"the request is not a JSON object: {error}") from None
    return text, non_finite


def opener(value: Raw) -> bytes:
    """The first byte, which tells a value's type, without a copy of the rest."""
    return bytes(memoryview(value)[:1])


def field_value(members: Members, path: str) -> Any:
    """The value at a dotted path, or None."""
    if path in members:
        return _decode_value(members[path])
    name, _, rest = path.partition(".")
    if rest and name in members and opener(members[name]) == b"{":
        return field_value(decode_members(members[name]), rest)
    return None
