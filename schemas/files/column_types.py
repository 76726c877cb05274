"""Decides one type for each column of a CSV file, from all of its cells.

A column starts with every reading that its role allows, and loses each that one of its cells doesn't fit.
If none is left, the column is text. If two are left that disagree, such as day first and month first, the
file's other columns decide, or else the user must.
"""

import math
import re
from collections.abc import Callable, Sequence
from datetime import datetime, time
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any, Literal

from inferlog.schemas.errors import DataError
from inferlog.schemas.files.cells import (
    DecimalMark,
    as_moment,
    as_nested,
    as_number,
    is_missing,
    moment_text,
    text_of,
)

# What a column is for. A "result" is a prediction's output or label, and a "target" an example's label.
Role = Literal["any", "text", "id", "time", "result", "feature", "target"]
# The roles that must hold numbers, with advice for a column that doesn't.
NUMBERS_ONLY = {
    "feature": "--features chooses the columns to take",
    "target": "a shard holds only numbers, so number the classes",
}
# The tag of a call that was imported with an id and a time. Its value is what `notation_of` returned.
IMPORT_TAG = "inferlog_import"
PLAIN, _DECIMAL_COMMA = "plain", "decimal comma"
_MARKS: tuple[DecimalMark, ...] = ".", ","
_ORDERS = "day first", "month first"
_BOOLEANS = dict.fromkeys(("true", "wahr", "vrai", "verdadero"), True)
_BOOLEANS |= dict.fromkeys(("false", "falsch", "faux", "falso"), False)
_INFINITIES = {sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("inf", "infinity")}
_PLAIN_NUMBERS = re.compile(r"(?:-?(?:0|[1-9][0-9]{0,14}+)(?:\.[0-9]{1,40}+)?(?:e-[0-9]{1,2}+)? )*+")
_LEADING_ZEROS = re.compile(r"^([+-]?)0+(?=[0-9])")
_FRACTION = re.compile(r"-?[0-9]+[.,][0-9]+")


class CellError(DataError):
    """A cell keeps its column from being read."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def as_quantity(mark: DecimalMark, cell: str) -> int | float | None:
    """Read a cell of a column of numbers, which may be a percentage or infinite, or return None."""
    number = as_number(cell, mark)
    if type(number) is int:  # a phone number, or a code that no 64-bit integer holds, is text
        return None if (cell[0] == "+" and len(cell) > 7) or abs(number) >= 2**63 else number
    if number is None and cell[-1] == "%" and (percent := as_number(cell[:-1].rstrip(), mark)) is not None:
        return float(Decimal(str(percent)) / 100)
    return _INFINITIES.get(cell.lower()) if number is None else number


def as_padded_quantity(mark: DecimalMark, cell: str) -> int | float | None:
    """Return what `as_quantity` does, but read 07 as 7. This is for a column that can't be text."""
    return as_quantity(mark, _LEADING_ZEROS.sub(r"\1", cell))


def _is_gap(cell: str) -> bool:
    """Return whether a cell stands for no value, in a column that is not text."""
    return is_missing(cell) or cell in ("NA", "None")


def _text(cell: str) -> str | None:
    # Among text, "Nan" is a name and "n/a" an answer.
    if is_missing(cell) and (cell in ("", "NULL", "NaN") or cell[0] in "#<\\"):
        return None
    return text_of(cell).replace("\r\n", "\n")


class ColumnType:
    """Give `see` all of a column's cells, call `settle` for the whole file, and then `read` the cells."""

    def __init__(self, name: str, role: Role, decimal: DecimalMark | None, time_format: str | None) -> None:
        self.name, self.role = name, role
        readings: dict[str, Callable[[str], Any]] = {}
        if role in ("any", "result", *NUMBERS_ONLY):
            readings = {"boolean": lambda cell: _BOOLEANS.get(cell.lower()), "nested": as_nested}
            as_value = as_padded_quantity if role in NUMBERS_ONLY else as_quantity
            readings |= {mark: partial(as_value, mark) for mark in _MARKS if decimal in (None, mark)}
        if role in ("any", "result") or (role == "time" and not time_format):
            stated = re.search("%[dm]", time_format or "")
            for order, code in zip(_ORDERS, ("%d", "%m"), strict=True):
                if not stated or stated[0] == code:
                    readings[order] = partial(as_moment, day_first=code == "%d", short_years=role == "time")
        self.readings = readings
        self.has_values = self._has_fraction = self._has_clock = False
        self.shown_marks: set[str] = set()
        self._doubt: CellError | None = None  # for the first cell on which two readings disagree
        self._misfit = 0  # the line that ruled out the last reading
        self.was: str | None = None  # that reading, if most cells until then did fit it

    def see(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        """Rule out the readings that one of these cells doesn't fit."""
        if self._are_plain_fractions(cells):
            return
        if not self.readings or not (distinct := [one for one in dict.fromkeys(cells) if not _is_gap(one)]):
            return
        found = {name: list(map(read, distinct)) for name, read in self.readings.items()}
        fitting = {name: values for name, values in found.items() if None not in values}
        if len(fitting) < len(found):
            best = min(found.keys() - fitting, key=lambda name: (found[name].count(None), name == ",", name))
            self._misfit = lines[cells.index(distinct[found[best].index(None)])]
            if not fitting and (self.has_values or 2 * found[best].count(None) <= len(distinct)):
                self.was = best
                self._has_fraction = self._has_fraction or any(map(_FRACTION.fullmatch, distinct))
        self.readings, self.has_values = {name: self.readings[name] for name in fitting}, True
        for name, values in fitting.items():
            if name in _MARKS:
                self._has_fraction = self._has_fraction or float in map(type, values)
                self.shown_marks |= {name} if name in "".join(distinct) else set()
            elif name in _ORDERS:
                self._has_clock = self._has_clock or any(one.timetz() != time() for one in values)
        if len(fitting) == 2 and not self._doubt:
            readings = zip(distinct, *fitting.values(), strict=True)
            if cell := next((cell for cell, one, other in readings if one != other), None):
                self._doubt = CellError(lines[cells.index(cell)], self._ambiguity(cell))

    def _are_plain_fractions(self, cells: Sequence[str]) -> bool:
        """Return whether the column has decimal points, and `float` reads these cells, which is quick."""
        if not (self._has_fraction and "." in self.shown_marks and list(self.readings) == ["."]):
            return False
        text = " ".join(cells) + " "
        return text.count(" ") == len(cells) and bool(_PLAIN_NUMBERS.fullmatch(text))

    def _ambiguity(self, cell: str) -> str:
        if "." in self.readings:
            return f"{cell} in the column {self.name!r} can be two numbers; give --decimal . or --decimal ,"
        return (
            f"the date {cell!r} in the column {self.name!r} is ambiguous, as the day or the month may come "
            "first; say how it is written, as in --time-format '%d/%m/%Y %H:%M'"
        )

    def choose(self, mark: str | None, order: str | None) -> str | None:
        """Keep the one reading that fits the file's decimal mark and order of dates, or raise CellError.

        Return a warning if a column of numbers has become text.
        """
        names = [
            name for name in self.readings if self.has_values and (name not in _MARKS or mark in (None, name))
        ]
        names = [order] if order in names and order else names
        if len(names) > 1 and self._doubt:
            raise self._doubt
        self.readings = {name: self.readings[name] for name in names[:1]}
        if names or not self.has_values:
            return None
        problem = f"the cell in the column {self.name!r} is not a "
        if self.role in NUMBERS_ONLY:
            raise CellError(self._misfit, f"{problem}number; {NUMBERS_ONLY[self.role]}")
        if self.role == "time" and self.was:
            raise CellError(self._misfit, f"{problem}date like the others")
        if self.role == "result" and self.was in _MARKS and self._has_fraction:
            raise CellError(self._misfit, f"{problem}number like the others; mend it, or give --text-columns")
        if self.was in _MARKS:
            return f"Read the column {self.name!r} as text, because line {self._misfit} has no plain number."
        return None

    def read(self, cells: Sequence[str]) -> list[Any]:
        """Return the cells' values, with None for a missing one and ISO 8601 text for a date."""
        if self._are_plain_fractions(cells):
            return list(map(float, cells))
        values = {cell: self._value(cell) for cell in set(cells)}
        return list(map(values.__getitem__, cells))

    def _value(self, cell: str) -> Any:
        for read in self.readings.values():
            if _is_gap(cell):
                return None
            value = read(cell)
            if type(value) is datetime:
                return moment_text(value, self._has_clock)
            return float(value) if self._has_fraction else value
        if self.role == "id":
            return cell
        return None if self.role in NUMBERS_ONLY else _text(cell)


def settle(columns: Sequence[ColumnType], separator: str) -> list[str]:
    """Choose each column's reading once all cells have been seen. Return warnings, or raise DataError."""
    decided = {next(iter(one.readings)): one for one in columns if one.has_values and len(one.readings) == 1}
    marks = {
        mark: one.name
        for one in columns
        for mark in one.shown_marks
        if list(one.readings) == [mark]  # 1,234 alone shows nothing
    }
    if len(marks) > 1:
        raise DataError(
            f"the column {marks['.']!r} has a decimal point and {marks[',']!r} a decimal comma; "
            "give --decimal . or --decimal , and the other is read as text"
        )
    mark = next(iter(marks), None)
    # A file that commas separate mostly comes from a country where they are no decimal mark.
    if not mark and separator == "," and not any("," in one.shown_marks for one in columns if one.readings):
        mark = "."
    orders = [order for order in _ORDERS if order in decided]
    return list(filter(None, [one.choose(mark, orders[0] if len(orders) == 1 else None) for one in columns]))


def notation_of(columns: Sequence[ColumnType]) -> str:
    """Return how numbers and dates are written in the settled columns that a stray cell has made text.

    That is "plain", or something like "decimal comma, day first".
    """
    lost = {one.was for one in columns if one.was}
    kept = {name for one in columns for name in one.readings}
    has_comma = "," in lost or any("," in one.shown_marks and "," in one.readings for one in columns)
    found = [_DECIMAL_COMMA] if has_comma and lost.intersection(_MARKS) else []
    if lost.intersection(_ORDERS):
        found += [order for known in (kept, lost) for order in _ORDERS if order in known][:1]
    return ", ".join(found) or PLAIN


def meaning_of(value: Any, notation: str) -> Any:
    """Return a form of a value that is the same whichever type its column got, for comparing rows."""
    if type(value) is str:
        value = _read_alone(value, notation)
    if type(value) is dict:
        members = ((key, meaning_of(member, notation)) for key, member in value.items())
        return {key: member for key, member in members if member is not None} or None
    if type(value) is list:  # a table's column of lists takes a lone item as a list of one
        items = [meaning_of(item, notation) for item in value]
        return items[0] if len(items) == 1 else items
    if type(value) is float and not math.isfinite(value):  # which is logged as null
        return None
    return int(value) if type(value) is float and value.is_integer() else value


@lru_cache(256)
def _read_alone(cell: str, notation: str) -> Any:
    """Return what a cell would be in a column of cells like it. A date that can be two stays as it is."""
    if _is_gap(cell):
        return None
    marks = _MARKS[::-1] if _DECIMAL_COMMA in notation else _MARKS
    for value in (_BOOLEANS.get(cell.lower()), as_nested(cell), *(as_quantity(one, cell) for one in marks)):
        if value is not None:
            return value
    moments = {order: moment for order in _ORDERS if (moment := as_moment(cell, order == _ORDERS[0]))}
    found = {moment for order, moment in moments.items() if order in notation} or set(moments.values())
    return moment_text(found.pop()) if len(found) == 1 else cell
