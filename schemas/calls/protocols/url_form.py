"""URL-encoded forms."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import parse_qs

from inferlog.schemas.calls.body import Body, Format, Side, raw
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_PARTS, MAX_TENSORS

_FORM = re.compile(rb"[\w.%+*\[\]-]++=[^&\s]*+(?:&[\w.%+*\[\]-]++=[^&\s]*+)*+\s*+")


def _read(text: bytes, side: Side, content_type: str) -> Body | None:
    # `curl -d` calls anything a form, so the text must look like one too.
    if not ("urlencoded" in content_type or b"&" in text) or not _FORM.fullmatch(text):
        return None
    if text.count(b"&") >= MAX_TENSORS or text.count(b"%") > MAX_PARTS:
        raise PastLimit(f"the form is past the limit of {MAX_TENSORS} fields or {MAX_PARTS} escapes")
    return form_body(parse_qs(text.decode().strip(), keep_blank_values=True), text)


def form_body(fields: Mapping[str, Sequence[Any]], sent: bytes) -> Body:
    """Return the body of a form that has these values under each name, and that came as `sent`."""
    members = {name: raw(values if len(values) > 1 else values[0]) for name, values in fields.items()}
    # No field path leads into a name like user[email], so redaction has to look at the text.
    return Body(members, prose=sent if any("[" in name.removesuffix("[]") for name in fields) else b"")


FORMAT = Format(read_text=_read)
