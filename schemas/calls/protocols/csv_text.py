"""CSV, as MLflow and SageMaker's containers take it and answer in it."""

import csv
import io
import re
from typing import Any

from msgspec import Raw

from inferlog.schemas.calls.body import Body, raw
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_CELLS

# JSON's numbers, so 01234 stays text.
_NUMBER = re.compile(r" *-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][+-]?[0-9]++)? *")
# As R, Fortran and printf may write them.
_LOOSE_NUMBER = re.compile(r" *[+-]?(?:\.[0-9]++|(?:0|[1-9][0-9]*+)\.[0-9]*+)(?:[eE][+-]?[0-9]{1,2})? *")
_WORDS = {"True": True, "False": False, "true": True, "false": False, "TRUE": True, "FALSE": False, "": None}
_WORDS |= dict.fromkeys(("NaN", "nan", "inf", "-inf"))
_SEPARATORS = (b",", b";", b"\t")
_GLANCE = 2**16
_TITLE = re.compile(rb"(?:[^,;\t\r\n]*+[,;\t]*+\r?\n){1,8}+")


def read_csv(text: bytes, key: str, content_type: str) -> Body | None:
    """With a header, `columns` and `data`; without, a list under `key`. None for other text.

    Unless the content type says CSV, prose with commas must not pass for a table.
    """
    text = text.lstrip(b"\r\n")
    if "csv" in content_type and "header=absent" not in content_type:
        text = _without_title(text)
    separator = _separator(text)
    if "csv" not in content_type and not _starts_as_table(text, separator):
        return None
    first = text[:_GLANCE].partition(b"\n")[0]
    if separator not in first and b"|" in first and _starts_as_table(text, b"|"):
        separator = b"|"
    if text.count(separator) + text.count(b"\n") + text.count(b"\r") > MAX_CELLS:
        raise PastLimit(f"the CSV is past the limit of {MAX_CELLS} cells")
    try:
        rows = _rows(text, separator)
    except csv.Error:
        return None
    if not rows:
        return None
    width = len(rows[0])
    is_stated = "header=" in content_type  # as RFC 4180 allows
    if "header=present" in content_type or (not is_stated and len(rows) > 1 and _is_header(rows[0])):
        if any(len(row) != width for row in rows):
            return None
        data = [list(map(_typed, row)) for row in rows[1:]]
        return Body({"columns": raw([name.strip() for name in rows[0]]), "data": raw(data)})
    values = [_typed(row[0]) if len(row) == 1 else list(map(_typed, row)) for row in rows]
    # Its first row could still be a header, which rules have to reckon with.
    return Body({key: raw(values)}, is_list=True, prose=text)


def _separator(text: bytes) -> bytes:
    return max(_SEPARATORS, key=text[:_GLANCE].partition(b"\n")[0].count)


def _without_title(text: bytes) -> bytes:
    """Lines with nothing past their first cell, above a header of several names."""
    if not (title := _TITLE.match(text[:_GLANCE])):
        return text
    rest = text[title.end() :]
    rows = _rows(rest[:_GLANCE], _separator(rest), strict=False)
    return rest if len(rows) > 1 and len(rows[0]) > 1 and all(rows[0][1:]) and _is_header(rows[0]) else text


def _rows(text: bytes, separator: bytes, strict: bool = True) -> list[list[str]]:
    lines = io.TextIOWrapper(io.BytesIO(text), "utf-8", "replace", newline="")
    return [row for row in csv.reader(lines, delimiter=separator.decode(), strict=strict) if row]


def _starts_as_table(text: bytes, separator: bytes) -> bool:
    rows = _rows(text[:_GLANCE], separator, strict=False)
    if len(text) > _GLANCE:  # the last row is cut
        rows = rows[:-1] or [row[:-1] for row in rows]
    rows = rows[:20]
    if not rows or len(set(map(len, rows))) > 1:
        return False
    width = len(rows[0])
    if all(_NUMBER.fullmatch(cell) or not cell for row in rows for cell in row):
        return width * len(rows) > 1 and any(map(any, rows))
    if width < 2 or len(rows) < 2 or not _is_header(rows[0]) or max(map(len, rows[0])) > 100:
        return False
    is_spaced = any(name.startswith(" ") for name in rows[0])
    return not is_spaced or any(_NUMBER.fullmatch(cell) for row in rows for cell in row)


def _is_header(row: list[str]) -> bool:
    has_number = any(_NUMBER.fullmatch(cell) or _LOOSE_NUMBER.fullmatch(cell) for cell in row)
    return not has_number and (len(row) == 1 or any(row[1:]))


def _typed(cell: str) -> Any:
    if _NUMBER.fullmatch(cell):
        return Raw(cell.strip().encode())
    return float(cell) if "." in cell and _LOOSE_NUMBER.fullmatch(cell) else _WORDS.get(cell, cell)
