"""Reads CSV bodies, as MLflow and SageMaker's containers take and return them.

Cells are separated by commas, semicolons, tabs or pipes. Numbers, True and False get their types, an empty
cell is null, and 01234 stays text. A first row without a number is the header, unless the content type says
`header=absent`, or the call's other side has one row more. A single column or a title needs the content type
`text/csv`, which only a captured call has.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Raw

from inferlog.schemas.calls.body import REQUEST, Body, Format, ReadFile, Side, Written, raw
from inferlog.schemas.calls.text import looks_structured, stated_type
from inferlog.schemas.files.csv_reader import HEAD_LINES, find_header, find_separator, split_rows
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_CELLS
from inferlog.schemas.messages.form import Form

# JSON's numbers, so 01234 stays text.
_NUMBER = re.compile(r" *-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][+-]?[0-9]++)? *")
# As R, Fortran and printf may write them.
_LOOSE_NUMBER = re.compile(r" *[+-]?(?:\.[0-9]++|(?:0|[1-9][0-9]*+)\.[0-9]*+)(?:[eE][+-]?[0-9]{1,2})? *")
_WORDS = {"True": True, "False": False, "true": True, "false": False, "TRUE": True, "FALSE": False, "": None}
_WORDS |= dict.fromkeys(("NaN", "nan", "inf", "-inf"))
_HEAD_BYTES = 2**16
_ONE_CELL = re.compile(r"[^,;\t|]*+[,;|\s]*+")


def read_csv(text: bytes, key: str, content_type: str) -> Body | None:
    """Return CSV as `columns` and `data`, or without a header as a list under `key`. None for other text.

    Unless the content type says CSV, the text must look like a table, so that prose with commas stays text.
    """
    text = text.lstrip(b"\r\n")
    head = list(_lines(text[:_HEAD_BYTES]))
    if not head:
        return None
    may_have_title = "csv" in content_type and "header=absent" not in content_type
    skipped = _title_lines(head[:HEAD_LINES]) if may_have_title else 0
    head, is_cut = head[skipped:], len(text) > _HEAD_BYTES
    separator = find_separator(head[:1])
    if "csv" not in content_type and not _starts_as_table(head, separator or ",", is_cut):
        return None
    separator = separator or ("|" if "|" in head[0] and _starts_as_table(head, "|", is_cut) else ",")
    if text.count(separator.encode()) + text.count(b"\n") + text.count(b"\r") > MAX_CELLS:
        raise PastLimit(f"the CSV is past the limit of {MAX_CELLS} cells")
    try:
        rows = list(split_rows(itertools.islice(_lines(text), skipped, None), separator))
    except csv.Error:
        return None
    width = len(rows[0])
    form = {"format": "csv", "separator": separator, "content_type": stated_type(content_type)}
    is_stated = "header=" in content_type  # as RFC 4180 allows
    if "header=present" in content_type or (not is_stated and len(rows) > 1 and _is_header(rows[0])):
        if any(len(row) != width for row in rows):
            return None
        data = [list(map(_typed, row)) for row in rows[1:]]
        return Body({"columns": raw([name.strip() for name in rows[0]]), "data": raw(data)}, form=form)
    values = [_typed(row[0]) if len(row) == 1 else list(map(_typed, row)) for row in rows]
    # The first row could still be a header, so redaction needs the text to look for field names in.
    return Body({key: raw(values)}, is_list=True, prose=text, form=form)


def _lines(text: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(text), "utf-8", "replace", newline="")


def _title_lines(head: list[str]) -> int:
    """Return the number of lines above the header, or 0 if they could be data.

    A log line has no room for a note on what was dropped. So a title must be text in the first column
    alone, and either have an empty row below it, or be one line above a table that has numbers.
    """
    if not _ONE_CELL.fullmatch(head[0]) or not re.search("[,;\t|]", "".join(head[1:])):  # as in most bodies
        return 0
    header = find_header(head, lambda row: any(row[1:]))
    if not (header and header.below and all(header.names[1:]) and _is_header(header.names)):
        return 0
    title = list(header.above.values())
    if any(_is_number(row[0]) for row in title):
        return 0
    has_numbers = any(_is_number(cell) for row in header.below for cell in row)
    fits = any(len(row) == len(header.names) and header.could_hold(row, [0]) for row in title)
    is_title = header.line - 1 not in header.above or (len(title) == 1 and has_numbers and not fits)
    return header.line - 1 if is_title else 0


def _starts_as_table(head: list[str], separator: str, is_cut: bool) -> bool:
    rows = list(itertools.islice(split_rows(head, separator, strict=False), 21))
    if is_cut:  # the last row may be incomplete
        rows = rows[:-1] or [row[:-1] for row in rows]
    rows = rows[:20]
    if not rows or len(set(map(len, rows))) > 1:
        return False
    width = len(rows[0])
    if all(_NUMBER.fullmatch(cell) or not cell for row in rows for cell in row):
        return width * len(rows) > 1 and any(map(any, rows))
    if width < 2 or len(rows) < 2 or not _is_header(rows[0]) or max(map(len, rows[0])) > 100:
        return False
    is_spaced = any(name.startswith(" ") for name in rows[0])  # as after a comma in a sentence
    return not is_spaced or any(_NUMBER.fullmatch(cell) for row in rows for cell in row)


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _LOOSE_NUMBER.fullmatch(cell))


def _is_header(row: list[str]) -> bool:
    return not any(map(_is_number, row)) and (len(row) == 1 or any(row[1:]))


def _typed(cell: str) -> Any:
    if _NUMBER.fullmatch(cell):
        return Raw(cell.strip().encode())
    return float(cell) if "." in cell and _LOOSE_NUMBER.fullmatch(cell) else _WORDS.get(cell, cell)


def _read(text: bytes, side: Side, content_type: str) -> Body | None:
    may_be_csv = "csv" in content_type or not looks_structured(text)
    return read_csv(text, side.nameless, content_type) if may_be_csv else None


def _write(members: dict[str, Any], form: Form, read_file: ReadFile) -> Written:
    rows = [members["columns"], *members["data"]] if "columns" in members else members[REQUEST.nameless]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=form.separator or ",", lineterminator="\n")
    writer.writerows(row if type(row) is list else [row] for row in rows)
    return Written(text.getvalue().encode(), {"content-type": form.content_type or "text/csv"})


FORMAT = Format(read_text=_read, write={"csv": _write})
