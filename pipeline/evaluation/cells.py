"""Reads ids, labels and times from the cells of a user's file. A cell with two readings is an error."""

import re
from contextlib import suppress
from datetime import date, datetime
from typing import Any, Literal

import msgspec

from inferlog.schemas.calls.times import parse_time
from inferlog.schemas.errors import DataError

DecimalMark = Literal[".", ","]
# Not NA, which is also a continent and a country.
_MISSING = {"", "nan", "null", "n/a", "#n/a", "<na>", "nat", "\\n"}
_MISSING |= {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}  # where a formula failed
_NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]*)(\.[0-9]+)?|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_THOUSANDS = r"[+-]?[1-9][0-9]{0,2}(%s[0-9]{3})+(%s[0-9]+)?"
_GROUPED = {
    ".": re.compile(_THOUSANDS % ("[, '\u2019\xa0\u202f]", r"\.")),
    ",": re.compile(_THOUSANDS % ("[. '\u2019\xa0\u202f]", ",")),
}
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,30})[.,]0+")
_ROUNDED = re.compile(r"-?[0-9]([.,][0-9]+)?[Ee]\+[0-9]+")
_DAY_FIRST = re.compile(r"([0-9]{1,2})[./-]([0-9]{1,2})[./-]([0-9]{4}|[0-9]{2})\b.*")


class IdColumn:
    """Reads the ids in a column of CSV. They stay text, so that 007 keeps its zeros.

    pandas writes 42 as 42.0 when its column has a gap, so that is read as 42 and counted in `converted`.
    A column whose first rows have an id such as 42.1 was never one of integers, and is left as it is.
    """

    def __init__(self, first_rows: list[list[str]], column: int) -> None:
        first = (cell for row in first_rows for cell in row[column : column + 1])
        self._is_text = any(re.fullmatch(r"[0-9]+[.,][0-9]*[1-9]0*", cell) for cell in first)
        self.converted = 0

    def read(self, cell: str) -> str:
        """Return the id, or raise DataError if it has lost digits. The message doesn't quote it."""
        whole = None if self._is_text else _WHOLE_NUMBER.fullmatch(cell)
        if _ROUNDED.fullmatch(cell) or (whole and abs(int(whole[1])) >= 2**53):
            raise DataError("the id was rounded by a spreadsheet or by pandas; save that column as text")
        if whole:
            self.converted += 1
            return whole[1]
        if cell.startswith('="') and cell.endswith('"'):  # how a spreadsheet is told to keep text
            return cell[2:-1]
        # `query` puts an apostrophe before text that a spreadsheet would run as a formula.
        return cell[1:] if cell.startswith(("'=", "'@", "'+", "'-")) else cell


def is_missing(cell: str) -> bool:
    """Return whether the cell is empty, or holds a program's word for no value, such as NULL."""
    return cell.lower() in _MISSING


def label_of(cell: str, decimal: DecimalMark | None, separator: str) -> Any:
    """Return the cell as a boolean, a JSON list or object, a number, or else text.

    Without `decimal`, a number that differs with the decimal mark, such as 1,234, raises DataError.
    """
    if (word := cell.lower()) in ("true", "false"):
        return word == "true"
    if cell[0] in "[{":
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(cell)
    if cell[0] not in "+-.,0123456789\u2212":
        return cell
    # A file that commas separate comes from a country where they are no decimal mark.
    usual: list[DecimalMark] = ["."] if separator == "," and "," not in cell else [".", ","]
    readings = {_number(cell, mark) for mark in ([decimal] if decimal else usual)} - {None}
    if len(readings) > 1:
        raise DataError(f"the label {cell} can be two numbers; give --decimal . or --decimal ,")
    return readings.pop() if readings else cell


def _number(cell: str, mark: DecimalMark) -> int | float | None:
    cell = cell.replace("\u2212", "-")
    if _GROUPED[mark].fullmatch(cell):
        cell = re.sub(rf"[^0-9+\-{mark}]", "", cell)
    elif ".,".replace(mark, "") in cell:
        return None
    if len(cell := cell.replace(",", ".")) > 100 or not _NUMBER.fullmatch(cell):
        return None
    return int(cell) if cell.lstrip("+-").isdecimal() else float(cell)


def time_of(cell: object, pattern: str | None) -> int:
    """Return a time in milliseconds since 1970. With `pattern`, text is read by strptime."""
    if isinstance(cell, date) or type(cell) is int or type(cell) is float:
        return parse_time(cell)
    text = str(cell)
    with suppress(ValueError, re.error):
        return parse_time(datetime.strptime(text, pattern) if pattern else text)
    if pattern:
        problem = "doesn't fit --time-format"
    elif (found := _DAY_FIRST.fullmatch(text)) and max(int(found[1]), int(found[2])) <= 12:
        problem = "is ambiguous, as the day or the month may come first"
    else:
        problem = "is not ISO 8601, from 1970 on"
    advice = "write it as 2026-01-31 23:59, or say how it is written, as in --time-format '%d/%m/%Y %H:%M'"
    raise DataError(f"the time {text[:40]!r} {problem}; {advice}")
