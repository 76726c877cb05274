"""URL-encoded forms."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import parse_qs, urlencode

from inferlog.schemas.calls.body import Body, Format, ReadFile, Side, Written, raw
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_PARTS, MAX_TENSORS
from inferlog.schemas.messages.form import Form

_FORM = re.compile(rb"[\w.%+*\[\]-]++=[^&\s]*+(?:&[\w.%+*\[\]-]++=[^&\s]*+)*+\s*+")


def _read(text: bytes, side: Side, content_type: str) -> Body | None:
    # `curl -d` calls anything a form, so the text must look like one too.
    if not ("urlencoded" in content_type or b"&" in text) or not _FORM.fullmatch(text):
        return None
    if text.count(b"&") >= MAX_TENSORS or text.count(b"%") > MAX_PARTS:
        raise PastLimit(f"the form is past the limit of {MAX_TENSORS} fields or {MAX_PARTS} escapes")
    return form_body("url_form", parse_qs(text.decode().strip(), keep_blank_values=True), text)


def form_body(format_name: str, fields: Mapping[str, Sequence[Any]], sent: bytes) -> Body:
    """Return the body of a form that has these values under each name, and that came as `sent`."""
    members = {name: raw(values if len(values) > 1 else values[0]) for name, values in fields.items()}
    # No field path leads into a name like user[email], so redaction has to look at the text.
    is_nested = any("[" in name.removesuffix("[]") for name in fields)
    return Body(members, prose=sent if is_nested else b"", form={"format": format_name})


def _write(members: dict[str, Any], form: Form, read_file: ReadFile) -> Written:
    return Written(
        urlencode(members, doseq=True).encode(), {"content-type": "application/x-www-form-urlencoded"}
    )


FORMAT = Format(read_text=_read, write={"url_form": _write})
