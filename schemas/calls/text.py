"""Tells text from other bytes, and writes it as JSON."""

import re

from msgspec import Raw

from inferlog.schemas.json_text import first_bad_byte

# Prose may well begin with a bracket, as in "[INST] Hello".
_STRUCTURED = re.compile(rb'\s*+(?:\{|\[\s*+[\[{"]|<\?xml|<[\w:]++[^<>]*+>\s*+<|--\S++\r\n|data:|event:)')
_CONTROLS = bytes(set(range(32)) - set(b"\t\n\r"))
_ESCAPES = ((b"\\", b"\\\\"), (b'"', b'\\"'), (b"\n", b"\\n"), (b"\r", b"\\r"), (b"\t", b"\\t"))


def is_text(data: bytes) -> bool:
    """Return whether the bytes are UTF-8 with no control characters but tabs and line breaks."""
    return len(data.translate(None, _CONTROLS)) == len(data) and (
        data.isascii() or first_bad_byte(data) is None
    )


def looks_structured(text: bytes) -> bool:
    """Return whether the text begins as JSON, XML, a multipart form or server-sent events do."""
    return _STRUCTURED.match(text) is not None


def quoted(text: bytes) -> Raw:
    """Return text as a JSON string. It makes no Python string, which could take four times the memory."""
    for letter, escape in _ESCAPES:
        text = text.replace(letter, escape)
    return Raw(b'"%b"' % text)
