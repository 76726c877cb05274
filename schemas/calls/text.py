"""Plain text, told from other bytes."""

from msgspec import Raw

from inferlog.schemas.json_text import first_bad_byte

_CONTROLS = bytes(set(range(32)) - set(b"\t\n\r"))
_ESCAPES = ((b"\\", b"\\\\"), (b'"', b'\\"'), (b"\n", b"\\n"), (b"\r", b"\\r"), (b"\t", b"\\t"))


def is_text(data: bytes) -> bool:
    return len(data.translate(None, _CONTROLS)) == len(data) and (
        data.isascii() or first_bad_byte(data) is None
    )


def quoted(text: bytes) -> Raw:
    """What is_text as a JSON string, without the Python string, which can take four times as much."""
    for letter, escape in _ESCAPES:
        text = text.replace(letter, escape)
    return Raw(b'"%b"' % text)
