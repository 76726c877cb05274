"""From the lines of a log file to typed rows. This is the plain version, which takes any line."""

from collections.abc import Iterator
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from inferlog.pipeline.tables.chats import is_llm_row, messages_of
from inferlog.pipeline.tables.columns import FIXED, GROWING, SCALARS, Columns, from_json, json_kind, key_of
from inferlog.schemas.calls.call import has_failed
from inferlog.schemas.files.log_line import Row, decode_line

_DERIVED = ("date", "model", "weight", "rescued", "file", "line", "messages")
_KINDS = {
    field.name: kind
    for field in FIXED
    for kind, arrow in SCALARS.items()
    if field.type == arrow and field.name not in _DERIVED
}
# Rows times columns: a table of many sparse columns takes far more memory than its lines.
MAX_CELLS = 2**22


def typed_rows(numbered: list[tuple[int, Row]], columns: Columns) -> Iterator[Any]:
    """Yield the rows as Arrow tables, adding columns as needed. Each comes with its line's number."""
    fitted = [_fit(row, columns) for _, row in numbered]
    for (_, row), (_, rest) in zip(numbered, fitted, strict=True):
        if rest:
            is_llm, failed = is_llm_row(row), has_failed(row.get("http_status"), row.get("error"))
            # A failed call may have failed for its types. Those of an LLM's answer are ours, though.
            for name in (("outputs",) if is_llm else ()) if failed else GROWING:
                columns.learn(columns.roots[name], rest.get(name), is_llm)
    rows = []
    for (line, row), (typed, rest) in zip(numbered, fitted, strict=True):
        if rest:
            typed, rest = _fit(row, columns)
        if rest := _without_nulls(rest):
            typed["rescued"] = msgspec.json.encode(rest).decode()
        typed["line"], typed["messages"] = line, messages_of(row)
        rows.append(typed)
    yield from _as_tables(rows, columns)


def refitted(rows: Any, columns: Columns) -> Iterator[Any]:
    """Yield a table's rows with those of their rescued values that fit the columns by now in their places."""
    for batch in rows.to_batches(4096):
        fitted = []
        for row in batch.to_pylist():
            derived = {name: row.pop(name) for name in _DERIVED if name != "rescued"}
            typed, rest = _fit(as_logged(row, rows.schema), columns)
            if rest := _without_nulls(rest):
                typed["rescued"] = msgspec.json.encode(rest, order="sorted").decode()
            fitted.append(typed | derived)
        yield from _as_tables(fitted, columns)


def _as_tables(rows: list[Row], columns: Columns) -> Iterator[Any]:
    schema = columns.schema()
    size = MAX_CELLS // (len(FIXED) + columns.count)
    for start in range(0, len(rows), size):
        yield pa.Table.from_struct_array(pa.array(rows[start : start + size], pa.struct(schema)))


def with_derived_columns(rows: Any, model: str, path: str) -> Any:
    """Add the columns that follow from the others, and from the log file that the rows are in."""
    is_sampled = "sample_pct" in rows.column_names
    derived = {
        "date": rows["time"].cast(pa.timestamp("us")).cast(FIXED.field("date").type),
        "model": pa.repeat(model, len(rows)),
        "weight": pc.divide(100.0, rows["sample_pct"].fill_null(100.0))
        if is_sampled
        else pa.repeat(1.0, len(rows)),
        "file": pa.repeat(path, len(rows)),
    }
    return pa.table({name: rows[name] for name in rows.column_names} | derived)


def _fit(row: Row, columns: Columns) -> tuple[Row, Row]:
    typed, rest = {"time": row["time"]}, {}
    for key, value in row.items():
        kind = type(value)
        if kind is _KINDS.get(key) and (kind is not int or -(2**63) <= value < 2**63):
            typed[key] = value
        elif kind is dict and key in columns.roots:
            typed[key], inner = columns.roots[key].split(value)
            if inner:
                rest[key] = inner
        elif key in ("id", "model_version") and kind in (int, float):
            typed[key] = str(value)
        elif key == "form" and kind is dict:
            typed[key] = msgspec.json.encode(value).decode()
        elif key == "sample_pct" and kind is int:
            typed[key] = float(value)
        elif key not in ("time", "model", "messages"):
            rest[key] = value
    return typed, rest


def _without_nulls(members: Row) -> Row:
    """A column that is not there reads as null anyway."""
    kept = {}
    for key, value in members.items():
        if type(value) is dict and value:
            value = _without_nulls(value) or None
        if value is not None:
            kept[key] = value
    return kept


def as_logged(row: Row, schema: Any) -> Row:
    """Return a table's row with the callers' keys again, and with what was rescued back in its place."""

    def keyed(value: Any, arrow: Any) -> Any:
        if type(value) is dict:
            found = ((field, value.get(field.name)) for field in arrow)
            return {
                key_of(field): from_json(one, json_kind(field))
                if type(one) is str
                else keyed(one, field.type)
                for field, one in found
                if one is not None
            }
        return [keyed(item, arrow.value_type) for item in value] if type(value) is list else value

    def merged(typed: Any, rest: Any) -> Any:
        if type(typed) is not dict or type(rest) is not dict:
            return rest
        return typed | {key: merged(typed.get(key), value) for key, value in rest.items()}

    logged: Row = keyed(row, schema)
    rescued = decode_line(logged.pop("rescued", "{}").encode())
    return dict(merged(logged, rescued))
