"""The pieces of SQL that every query shares, and how a JSON value is read, both in SQL and in Python."""

import math
import re
from collections.abc import Collection, Iterable
from datetime import date
from typing import Any

from inferlog.schemas.calls.times import DAY_MS, MAX_TIME_MS, moment_of

# A number as JSON writes it, so that "007" is text.
NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_is_number = re.compile(NUMBER).fullmatch
_is_whole = re.compile("-?[1-9][0-9]*").fullmatch
ALL_TIMES = range(MAX_TIME_MS + 1)
# Calls that agree in this hash and in their id are repeats of one another, as a retry is.
REQUEST_HASH = "hash(request, batch_size, rescued -> 'request')"
LABEL_CLASS = "class_of(scalar_of(label))"
LABEL_NUMBER = "number_of(scalar_of(label))"

# The functions below in SQL, for text `t`, a number `x` or JSON `j`. A property test compares the two.
# `t >= ':'` is a quick way out, since digits and the minus sign sort before the colon.
# DuckDB copies a macro's argument for each use and plans every copy, so a list of one acts as a variable.
MACROS = rf"""
CREATE MACRO finite(x) AS CASE WHEN isfinite(x) THEN x END;
CREATE MACRO number_of(t) AS CASE
    WHEN length(t) = 1 OR regexp_full_match(t, '{NUMBER}') THEN finite(try_cast(t AS DOUBLE))
    WHEN lower(t) = 'true' THEN 1 WHEN lower(t) = 'false' THEN 0 END;
CREATE MACRO number_text(x) AS CASE
    WHEN x = trunc(x) AND abs(x) < 1e18 THEN x::BIGINT::VARCHAR ELSE x::VARCHAR END;
CREATE MACRO class_of(t) AS CASE
    WHEN t >= ':' THEN CASE lower(t) WHEN 'true' THEN '1' WHEN 'false' THEN '0' ELSE t END
    WHEN length(t) = 1 OR regexp_full_match(t, '-?[1-9][0-9]*') THEN t
    ELSE coalesce(number_text(number_of(t)), t) END;
CREATE MACRO scalar_of(j) AS CASE
    WHEN j IS NULL THEN NULL
    WHEN starts_with(j, '[') THEN CASE
        WHEN json_array_length(j) <> 1 THEN j::VARCHAR
        WHEN json_array_length(j, '/0') = 1 THEN j ->> '/0/0' ELSE j ->> '/0' END
    WHEN starts_with(j, '"') THEN j ->> '$'
    ELSE nullif(j::VARCHAR, 'null') END;
CREATE MACRO bare_text(j) AS CASE
    WHEN starts_with(j, '"') OR j IN ('true', 'false', 'null') THEN j ->> '$'
    WHEN NOT starts_with(j, '{{') THEN class_of(j::VARCHAR) END;
CREATE MACRO text_of(j) AS CASE WHEN j IS NOT NULL THEN
    [bare_text(b) FOR b IN [try_cast(trim(j::VARCHAR, '[]') AS JSON)::VARCHAR]][1] END;
CREATE MACRO number_in(j) AS CASE
    WHEN j IS NOT NULL THEN [number_of(s) FOR s IN [text_of(j)]][1] END;
CREATE MACRO class_in(j) AS CASE
    WHEN j IS NOT NULL THEN [class_of(s) FOR s IN [text_of(j)]][1] END;
CREATE MACRO numbers_of(j) AS CASE WHEN starts_with(j, '[') THEN [
    number_in(item)
    FOR item IN json_extract(try_cast('[' || translate(j::VARCHAR, '[]', '') || ']' AS JSON), '$[*]')] END;
"""


def number_of(value: Any) -> float | None:
    """Return the finite number that a value is or holds as text, with true as 1, or None."""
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


def quoted(name: str) -> str:
    """Return the name as an SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    """Return the text as an SQL value, for the statements that take no parameters."""
    sql = "'" + text.replace("'", "''") + "'"
    return "(" + sql.replace("\0", "' || chr(0) || '") + ")" if "\0" in text else sql


def number_literal(value: str) -> str:
    """Return SQL for the number in a text. DuckDB would read a long fraction as a decimal, and round it."""
    text = class_of(value) or "NULL"
    return text if len(text) <= 15 or _is_whole(text) else f"'{text}'::DOUBLE"


def literals(texts: Iterable[str | None]) -> str:
    """Return the texts as an SQL list."""
    return f"[{', '.join('NULL' if text is None else literal(text) for text in texts)}]::VARCHAR[]"


def during(times: range) -> str:
    """Return the condition that a call's time lies in a range of milliseconds."""
    start, stop = (f"make_timestamptz({ms * 1000})" for ms in (times.start, times.stop))
    return "true" if times == ALL_TIMES else f"(time >= {start} AND time < {stop})"


def days_during(times: range) -> tuple[date, date]:
    """Return the first and the last day that a range of milliseconds touches."""
    first, last = (moment_of(min(max(ms, 0), MAX_TIME_MS)).date() for ms in (times.start, times.stop - 1))
    return first, last


def whole_days(times: range) -> range:
    """Return a range of milliseconds, widened to midnight at both ends."""
    return range(times.start // DAY_MS * DAY_MS, -(-times.stop // DAY_MS) * DAY_MS)


def salted_hash(salt: str, text: str) -> str:
    """Return SQL for the number below 2**32 that sampling would draw for the expression `text`."""
    return f"('0x' || md5({literal(salt + ':')} || {text})[:8])::UINTEGER"
