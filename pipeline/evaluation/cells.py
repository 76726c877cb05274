"""What the text in a spreadsheet's cell means. Where it can mean two things, that is an error."""

import re
from contextlib import suppress
from datetime import date, datetime
from typing import Any, Literal

import msgspec

from inferlog.schemas.calls.times import parse_time
from inferlog.schemas.errors import DataError

Decimal = Literal[".", ","]
# Not NA, which is also a continent and a country.
_MISSING = {"", "nan", "null", "n/a", "#n/a", "<na>", "nat", "\\n"}
_MISSING |= {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}  # where a formula failed
_NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]*)(\.[0-9]+)?|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_THOUSANDS = r"[+-]?[1-9][0-9]{0,2}(%s[0-9]{3})+(%s[0-9]+)?"
_GROUPED = {
    ".": re.compile(_THOUSANDS % ("[, '\u2019\xa0\u202f]", r"\.")),
    ",": re.compile(_THOUSANDS % ("[. '\u2019\xa0\u202f]", ",")),
}
_DAY_FIRST = re.compile(r"([0-9]{1,2})[./-]([0-9]{1,2})[./-]([0-9]{4}|[0-9]{2})\b.*")


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def id_of(cell: str) -> str:
    """Always text, so that 007 keeps its zeros."""
    if re.fullmatch(r"[0-9][.,][0-9]+E\+[0-9]+", cell):
        raise DataError(f"the id {cell} was rounded by a spreadsheet; format that column as text")
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def label_of(cell: str, decimal: Decimal | None, separator: str) -> Any:
    """Without `decimal`, a number is read only if both ways of writing numbers agree or one fails."""
    if (word := cell.lower()) in ("true", "false"):
        return word == "true"
    if cell[0] in "[{":
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(cell)
    if cell[0] not in "+-.,0123456789\u2212":
        return cell
    # A file that commas separate comes from a country where they are no decimal mark.
    usual: list[Decimal] = ["."] if separator == "," and "," not in cell else [".", ","]
    readings = {_number(cell, mark) for mark in ([decimal] if decimal else usual)} - {None}
    if len(readings) > 1:
        raise DataError(f"the label {cell} can be two numbers; give --decimal . or --decimal ,")
    return readings.pop() if readings else cell


def _number(cell: str, mark: Decimal) -> int | float | None:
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
