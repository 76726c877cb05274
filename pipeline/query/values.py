"""Reads a JSON value as a number, a class or an id. The macros in sql.py do the same in SQL."""

import math
import re
from collections.abc import Collection
from typing import Any

# A number as JSON writes it, so that "007" is text.
NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_is_number = re.compile(NUMBER).fullmatch
_is_whole = re.compile("-?[1-9][0-9]*").fullmatch


def number_of(value: Any) -> float | None:
    """Return the finite number that a value is or spells, with true as 1, or None."""
    if isinstance(value, str) and not _is_number(value):
        return {"true": 1.0, "false": 0.0}.get(value.lower())
    if not isinstance(value, str | int | float):
        return None
    number = float(value if isinstance(value, bool | float) else str(value))  # a long integer would raise
    return number if math.isfinite(number) else None


def class_of(value: Any) -> str | None:
    """Return the name of a value's class, which is "1" for each of true, 1, 1.0 and "1"."""
    if type(value) is int or (isinstance(value, str) and _is_whole(value)):
        return str(value)
    if (number := number_of(value)) is None:
        return value if isinstance(value, str) else None
    return str(int(number)) if number.is_integer() and abs(number) < 1e18 else repr(number)


def text_of(value: Any) -> str | None:
    """Return a value as an id or a category. Text stays as it is, so "1.10" is not "1.1"."""
    if isinstance(value, bool):
        return str(value).lower()
    return value if isinstance(value, str) else class_of(value)


def near_twins(some: Collection[str], others: Collection[str]) -> tuple[str, str] | None:
    """Return a name from each collection that differ only by case or outer spaces: a likely typing error."""
    folded = {other.strip().casefold(): other for other in sorted(others)}
    pairs = ((one, folded.get(one.strip().casefold(), one)) for one in sorted(some))
    return next((pair for pair in pairs if pair[0] != pair[1]), None)


def flattened(value: Any) -> list[Any]:
    """Return the items of nested lists as one list. Any other value gives a list of one."""
    return [item for part in value for item in flattened(part)] if isinstance(value, list) else [value]


def single(value: Any) -> Any:
    """Return the only item of a value such as [[0.5]], or None if it has several."""
    return items[0] if len(items := flattened(value)) == 1 else None
