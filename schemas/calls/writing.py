"""Writes a call's request again from its rows and its form. Reading the result gives the same rows."""

from typing import Any

import msgspec

from inferlog.schemas.calls.body import REQUEST, ReadFile, Written
from inferlog.schemas.calls.protocols import FORMATS
from inferlog.schemas.errors import DataError
from inferlog.schemas.messages.form import Form

_Row = dict[str, Any]


def _write_text(members: _Row, form: Form, read_file: ReadFile) -> Written:
    return Written(members[REQUEST.nameless].encode(), {"content-type": form.content_type or "text/plain"})


def _write_file(members: _Row, form: Form, read_file: ReadFile) -> Written:
    return Written(read_file(file := members[REQUEST.nameless]), {"content-type": file["type"]})


_WRITERS = {name: write for one in FORMATS for name, write in one.write.items()}
_WRITERS |= {"text": _write_text, "file": _write_file}
_JOINERS = {name: join for one in FORMATS for name, join in one.join.items()}


def write_request(rows: list[_Row], form: _Row | None, read_file: ReadFile) -> Written:
    """Return the request that had these rows, which are the decoded `request` of each of a call's lines.

    Raises DataError if they don't fit the form, as after a rule has changed them, or lack a file.
    """

    def kept_file(file: _Row) -> bytes:
        if "path" not in file:
            raise DataError("the request had a file that was not kept")
        return read_file(file)

    try:
        known = msgspec.convert(form or {"format": "json"}, Form)
        return _WRITERS[known.format](_members(rows, known), known, kept_file)
    except DataError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise DataError(f"the rows don't fit their form ({type(error).__name__})") from None


def _members(rows: list[_Row], form: Form) -> _Row:
    """Return the request's members: those that the rows share, with the rows among them."""
    own = [dict(row) for row in rows[: len(rows) - form.added]]
    members = {}
    for name in form.shared:
        # Where a row has a member of the same name, the shared one has got an underscore.
        moved = f"{name}_" if _is_shared(f"{name}_", rows, form) else name
        value, *_ = (row.pop(moved if moved in row else name, None) for row in own)
        members[name] = [value] if name in form.wrapped and form.rows != "tensors" else value
    members |= {name: [row.pop(name, None) for row in own] for name in form.lists}
    if not form.rows:
        return members | own[0]
    _JOINERS[form.rows](members, own, form)
    return members


def _is_shared(key: str, rows: list[_Row], form: Form) -> bool:
    """Return whether a member that ends in an underscore is a shared one, and not called so by the caller."""
    is_named = key in (*form.shared, *form.lists, *form.columns, *(one.name for one in form.tensors))
    values = [row[key] for row in rows if key in row]
    return bool(values) and not is_named and values.count(values[0]) == len(values)
