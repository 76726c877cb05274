"""Reads one cell of a user's CSV file as an id, a number, a date, a list or a missing value.

A function whose name starts with `as_` returns None for a cell that is not of its type.
"""

import ast
import calendar
import math
import re
import time
import warnings
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any, Literal

import msgspec

from inferlog.schemas.calls.times import DAY_MS, parse_time
from inferlog.schemas.errors import DataError

DecimalMark = Literal[".", ","]
# Not NA, which is also a continent and a country.
_MISSING = {"", "nan", "null", "n/a", "#n/a", "<na>", "nat", "\\n"}
_MISSING |= {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}  # where a formula failed
_MISSING |= {"#nv", "#n/d", "#n/b", "#wert!", "#bezug!", "#zahl!", "#valeur!"}  # the same in other languages
_NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]*)(\.[0-9]+)?|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")
_THOUSANDS = r"[+-]?[1-9][0-9]{0,2}(%s[0-9]{3})+(%s[0-9]+)?"
_GROUPED = {
    ".": re.compile(_THOUSANDS % ("[, '\u2019\xa0\u202f]", r"\.")),
    ",": re.compile(_THOUSANDS % ("[. '\u2019\xa0\u202f]", ",")),
}
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,30})[.,]0+")
_ROUNDED = re.compile(r"-?[0-9]([.,][0-9]+)?[Ee]\+[0-9]+")
_NUMPY_LIST = re.compile(r"\[\s*((?:(?:-?[0-9]+\.?[0-9]*+(?:e[+-][0-9]+)?|nan)(?:,?\s+|(?=\])))++)\]")
_DAY_FIRST = re.compile(r"([0-9]{1,2})[./-]([0-9]{1,2})[./-]([0-9]{4}|[0-9]{2})\b.*")
_CLOCK = (
    r"(?:,?[ T]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d{1,9})?))?"
    r"[ \u202f]?(?P<half>[AP]M)? ?(?P<zone>Z|UTC|[+-]\d\d(?::?\d\d)?)?)?"
)
_DATES = [
    re.compile(day + _CLOCK, re.ASCII | re.IGNORECASE)
    for day in (
        r"(?P<year>\d{4})([/-])(?P<month>\d\d?)\2(?P<day>\d\d?)",
        r"(?P<one>\d\d?)([./-])(?P<other>\d\d?)\2(?P<year>\d{4}|\d\d)",
        r"(?P<day>\d\d?)[ -](?P<month>[a-z]{3,9})[ -](?P<year>\d{4}|\d\d)",
        r"(?P<month>[a-z]{3,9}) (?P<day>\d\d?),? (?P<year>\d{4})",
    )
]
_DIGITS = re.compile(r"([0-9]+)(?:\.0+)?")
_DATE_IN_DIGITS = re.compile(r"((?:19[7-9]|20[0-9])[0-9][01][0-9][0-3][0-9])([0-9]{4}|[0-9]{6})?")
_MONTHS = {
    name.lower(): n for names in (calendar.month_name, calendar.month_abbr) for n, name in enumerate(names)
}


class IdColumn:
    """Reads the ids in a column of CSV. They stay text, so that 007 keeps its zeros.

    pandas writes 42 as 42.0 when its column has a gap, so that is read as 42 and counted in `converted`.
    A column whose first rows have an id such as 42.1 was never one of integers, and is left as it is.
    """

    def __init__(self, first_rows: list[list[str]], column: int) -> None:
        first = (cell for row in first_rows for cell in row[column : column + 1])
        self._is_text = any(re.fullmatch(r"[0-9]+[.,][0-9]*[1-9]0*", cell) for cell in first)
        self.converted = 0

    def read(self, cell: str, what: str = "id") -> str:
        """Return the id, or raise DataError if it has lost digits. The message doesn't quote it."""
        whole = None if self._is_text else _WHOLE_NUMBER.fullmatch(cell)
        if _ROUNDED.fullmatch(cell) or (whole and abs(int(whole[1])) >= 2**53):
            raise DataError(f"the {what} was rounded by a spreadsheet or by pandas; save that column as text")
        if whole:
            self.converted += 1
            return whole[1]
        return text_of(cell)


def text_of(cell: str) -> str:
    """Return the cell without the marks that make a spreadsheet keep it as text."""
    if cell.startswith('="') and cell.endswith('"'):
        return cell[2:-1]
    # `query` puts an apostrophe before text that a spreadsheet would run as a formula.
    return cell[1:] if cell.startswith(("'=", "'@", "'+", "'-")) else cell


def is_missing(cell: str) -> bool:
    """Return whether the cell is empty, or holds a program's word for no value, such as NULL."""
    return cell.lower() in _MISSING


def as_number(cell: str, mark: DecimalMark) -> int | float | None:
    """Read a finite number that has this decimal mark, and perhaps groups of thousands. 007 is none."""
    if mark == "," or not _NUMBER.fullmatch(cell):
        cell = cell.replace("\u2212", "-")
        if _GROUPED[mark].fullmatch(cell):
            cell = re.sub(rf"[^0-9+\-{mark}]", "", cell)
        elif ".,".replace(mark, "") in cell:
            return None
        if not _NUMBER.fullmatch(cell := cell.replace(",", ".")):
            return None
    if len(cell) > 100:
        return None
    if cell.lstrip("+-").isdecimal():
        return int(cell)
    return number if math.isfinite(number := float(cell)) else None


def as_nested(cell: str) -> Any:
    """Read a list or an object, as JSON, Python or NumPy writes it."""
    if cell[0] + cell[-1] not in ("[]", "{}"):
        return None
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(cell)
    if found := _NUMPY_LIST.fullmatch(cell):
        return list(map(float, found[1].replace(",", " ").split()))
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError, OverflowError):
        with warnings.catch_warnings(action="ignore"):  # they would quote the cell
            value = ast.literal_eval(cell)
        if type(value) in (list, dict):
            return msgspec.json.decode(msgspec.json.encode(value))
    return None


def as_moment(cell: str, day_first: bool, short_years: bool = False) -> datetime | None:
    """Read a date, perhaps with a time and a zone, as ISO 8601 or a spreadsheet writes it.

    With `short_years`, a year of two digits is one from 1970 to 2069. Otherwise 1.2.10 is no date.
    """
    found = next(filter(None, (pattern.fullmatch(cell) for pattern in _DATES)), None)
    if not found or (len(found["year"]) == 2 and not short_years):
        return None
    part = found.groupdict("")
    if "one" in part:
        part["day"], part["month"] = found.group("one", "other") if day_first else found.group("other", "one")
    year, hour = int(part["year"]), int(part["hour"] or 0)
    if len(part["year"]) == 2:
        year += 1900 if year >= 70 else 2000
    if part["half"] and hour <= 12:
        hour = hour % 12 + 12 * (part["half"].upper() == "PM")
    try:
        day = date(year, _MONTHS.get(part["month"].lower()) or int(part["month"]), int(part["day"]))
        clock = f"{hour:02}:{part['minute'] or '00'}:{part['second'] or '00'}"
        moment = datetime.fromisoformat(f"{day}T{clock}{part['zone'].upper().replace('UTC', 'Z')}")
        return moment.astimezone(UTC) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        return None


def moment_text(moment: datetime, has_clock: bool = True) -> str:
    """Return the moment in ISO 8601, in UTC if it has a zone. Without `has_clock`, return only its date."""
    if moment.tzinfo:
        return moment.astimezone(UTC).isoformat().replace("+00:00", "Z")
    return (moment if has_clock else moment.date()).isoformat()


def time_of(cell: object, pattern: str | None) -> int:
    """Return a time in milliseconds since 1970. With `pattern`, text is read by strptime, or as ISO 8601."""
    text, is_number = str(cell), type(cell) in (int, float)
    if (digits := _DIGITS.fullmatch(text)) and (is_number or not pattern):
        return _time_of_digits(digits[1], pattern, is_number)
    if type(cell) is float or type(cell) is int:
        return parse_time(cell)
    with suppress(ValueError, re.error):
        return parse_time(datetime.strptime(text, pattern) if pattern else text)
    if _DATES[0].fullmatch(text):  # as Parquet's times are, whatever the pattern
        with suppress(DataError):
            return parse_time(text)
    if pattern:
        problem = "doesn't fit --time-format"
    elif (found := _DAY_FIRST.fullmatch(text)) and max(int(found[1]), int(found[2])) <= 12:
        problem = "is ambiguous, as the day or the month may come first"
    else:
        problem = "is not ISO 8601, from 1970 on"
    advice = "write it as 2026-01-31 23:59, or say how it is written, as in --time-format '%d/%m/%Y %H:%M'"
    raise DataError(f"the time {text[:40]!r} {problem}; {advice}")


def _time_of_digits(digits: str, pattern: str | None, is_number: bool) -> int:
    """Return the time for a date such as 202601300900, or for seconds or milliseconds since 1970."""
    with suppress(ValueError, re.error):
        if pattern:
            return parse_time(datetime.strptime(digits, pattern))
        if found := _DATE_IN_DIGITS.fullmatch(digits):
            return parse_time(f"{found[1]}T{found[2] or '00'}")
    if len(digits) in (10, 13, 16, 19) or (is_number and len(digits) < 20):
        time_ms = parse_time(int(digits))
        # As seconds, 2026013009 is in the year 2034, when nothing has been predicted or labelled yet.
        if time_ms < time.time() * 1000 + 366 * DAY_MS:
            return time_ms
    raise DataError(
        f"the time {digits[:40]!r} is no past time in seconds or milliseconds since 1970; "
        "say how it is written, as in --time-format '%Y%m%d%H'"
    )
