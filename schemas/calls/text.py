"""Tells text from other bytes, looks for field names in text that no format reads, and writes it as JSON."""

import itertools
import re
from collections.abc import Iterable
from urllib.parse import unquote_to_bytes

from msgspec import Raw

from inferlog.schemas.json_text import first_bad_byte
from inferlog.schemas.limits import MAX_PARTS

# Prose may well begin with a bracket, as in "[INST] Hello".
_STRUCTURED = re.compile(rb'\s*+(?:\{|\[\s*+[\[{"]|<\?xml|<[\w:]++[^<>]*+>\s*+<|--\S++\r\n|data:|event:)')
_CONTENT_TYPE = re.compile(r"[a-z]{1,20}/[a-z0-9.+-]{1,80}(?:; ?(?:charset|header)=[a-z0-9-]{1,20}){0,2}")
_CELL_ENDS = re.compile(rb"""[,;\t|=&"']""")
# In these two, NAME stands for the names that are looked for.
_FIELD_NAME = rb"""<(?:\w++:)?NAME[\s/>]|(?:["'\[]|%5b)NAME(?:["'\]]|%5d)|(?<!\w)NAME *+[=:]"""
# This one is stricter: an element or attribute of XML, or a field of a form or query, and then its value.
_NAMED_VALUE = (
    rb"""(?i)(?:<(?:\w++:)?NAME(?:\s[^<>]*+)?>|\sNAME=["']|(?:^|[&?.\[]|%5b)NAME(?:\]|%5d)?=|; name="NAME")"""
    rb"""\s*+([^<&"'\r\n]*+)"""
)
_ESCAPED_NAME = re.compile(rb"(?<![\w%+.\[\]-])[\w.\[\]-]*+[%+][\w%+.\[\]-]*+(?==)")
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


def stated_type(content_type: str) -> str | None:
    """Return a content type as a form keeps it, or None for one that is missing or odd."""
    return content_type if _CONTENT_TYPE.fullmatch(content_type) else None


def has_field_name(text: bytes, names: Iterable[str]) -> bool:
    """Return whether a lower-case name stands in the text as a field's does: `email:`, `<email>`, "email"."""
    text = _with_names_unescaped(text).lower()
    found = b"|".join(re.escape(name) for name in map(str.encode, names) if name in text)
    return bool(found) and re.search(_FIELD_NAME.replace(b"NAME", b"(?:%b)" % found), text) is not None


def named_values(text: bytes, names: Iterable[str]) -> list[str]:
    """Return the values that XML, a form or a URL's query has under any of these names."""
    wanted = "|".join(map(re.escape, sorted(names))).encode()
    pattern = _NAMED_VALUE.replace(b"NAME", b"(?:%b)" % wanted)
    values = re.findall(pattern, _with_names_unescaped(text)) if wanted else []
    return [value.decode(errors="replace").strip() for value in values]


def _with_names_unescaped(text: bytes) -> bytes:
    """Decode the names of a form's fields, in which any letter may be escaped: `e%6Dail=` is `email=`."""
    if b"%" not in text and b"+" not in text:
        return text
    return _ESCAPED_NAME.sub(lambda name: unquote_to_bytes(name[0].replace(b"+", b" ")), text, MAX_PARTS)


def first_cells(text: bytes) -> set[str]:
    """Return what would be the column names if the text were CSV or a form, perhaps below a title."""
    lines = _with_names_unescaped(text[: 2**16]).lstrip().split(b"\n", 9)[:9]
    cells = _CELL_ENDS.split(lines[0])
    for above, line in itertools.pairwise(lines):
        if _CELL_ENDS.search(above.strip().rstrip(b",;")):
            break
        cells += _CELL_ENDS.split(line)
    return {cell.strip().decode(errors="replace") for cell in cells}


def quoted(text: bytes) -> Raw:
    """Return text as a JSON string. It makes no Python string, which could take four times the memory."""
    for letter, escape in _ESCAPES:
        text = text.replace(letter, escape)
    return Raw(b'"%b"' % text)
