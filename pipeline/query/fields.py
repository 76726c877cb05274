"""A field of a model's rows as SQL, with the values that its table had to rescue back in their place."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyConnection

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.query.tables import literal, quoted
from inferlog.pipeline.query.values import NUMBER
from inferlog.pipeline.tables.columns import GROWING, key_of

# The rules of values.py, for text. A property test holds the two together.
# No number starts with a character from the colon on.
# DuckDB copies a macro's argument for each use, and plans every copy. A list of one names it once instead.
MACROS = rf"""
CREATE OR REPLACE TEMP MACRO finite(x) AS CASE WHEN isfinite(x) THEN x END;
CREATE OR REPLACE TEMP MACRO number_of(t) AS CASE
    WHEN length(t) = 1 OR regexp_full_match(t, '{NUMBER}') THEN finite(try_cast(t AS DOUBLE))
    WHEN lower(t) = 'true' THEN 1 WHEN lower(t) = 'false' THEN 0 END;
CREATE OR REPLACE TEMP MACRO number_text(x) AS CASE
    WHEN x = trunc(x) AND abs(x) < 1e18 THEN x::BIGINT::VARCHAR ELSE x::VARCHAR END;
CREATE OR REPLACE TEMP MACRO class_of(t) AS CASE
    WHEN t >= ':' THEN CASE lower(t) WHEN 'true' THEN '1' WHEN 'false' THEN '0' ELSE t END
    WHEN length(t) = 1 OR regexp_full_match(t, '-?[1-9][0-9]*') THEN t
    ELSE coalesce(number_text(number_of(t)), t) END;
CREATE OR REPLACE TEMP MACRO scalar_of(j) AS CASE
    WHEN j IS NULL THEN NULL
    WHEN starts_with(j, '[') THEN CASE
        WHEN json_array_length(j) <> 1 THEN j::VARCHAR
        WHEN json_array_length(j, '/0') = 1 THEN j ->> '/0/0' ELSE j ->> '/0' END
    WHEN starts_with(j, '"') THEN j ->> '$'
    ELSE nullif(j::VARCHAR, 'null') END;
CREATE OR REPLACE TEMP MACRO bare_text(j) AS CASE
    WHEN starts_with(j, '"') OR j IN ('true', 'false', 'null') THEN j ->> '$'
    WHEN NOT starts_with(j, '{{') THEN class_of(j::VARCHAR) END;
CREATE OR REPLACE TEMP MACRO text_of(j) AS CASE WHEN j IS NOT NULL THEN
    [bare_text(b) FOR b IN [try_cast(trim(j::VARCHAR, '[]') AS JSON)::VARCHAR]][1] END;
CREATE OR REPLACE TEMP MACRO number_in(j) AS CASE
    WHEN j IS NOT NULL THEN [number_of(s) FOR s IN [text_of(j)]][1] END;
CREATE OR REPLACE TEMP MACRO class_in(j) AS CASE
    WHEN j IS NOT NULL THEN [class_of(s) FOR s IN [text_of(j)]][1] END;
CREATE OR REPLACE TEMP MACRO numbers_of(j) AS CASE WHEN starts_with(j, '[') THEN [
    number_in(item)
    FOR item IN json_extract(try_cast('[' || translate(j::VARCHAR, '[]', '') || ']' AS JSON), '$[*]')] END;
"""


@dataclass(frozen=True)
class Field:
    names: tuple[str, ...]  # of the columns that lead to it
    keys: tuple[str, ...]  # as callers spell them
    type: Any  # Arrow's
    may_be_rescued: bool = dataclasses.field(default=True, compare=False)

    def __str__(self) -> str:
        return ".".join(self.names)

    @property
    def sql(self) -> str:
        """The column alone."""
        first, *rest = self.names
        if pa.types.is_null(self.type):  # the table has no such column
            return "NULL::VARCHAR"
        return quoted(first) + "".join(f"[{literal(name)}]" for name in rest)

    @property
    def depth(self) -> int:
        """Of its lists."""
        return _unwrapped(self.type)[0]

    @property
    def item(self) -> Any:
        """The type inside all lists."""
        return _unwrapped(self.type)[1]

    @property
    def holds_numbers(self) -> bool:
        return self.item in (pa.bool_(), pa.int64(), pa.float64())

    @property
    def pointer(self) -> str:
        return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in self.keys)

    @property
    def rescued(self) -> str:
        """As JSON, where the column couldn't take the value."""
        return f"json_extract(rescued, {literal(self.pointer)})" if self.may_be_rescued else "NULL::JSON"

    def _or_rescued(self, own: str, macro: str) -> str:
        return f"coalesce({own}, {macro}({self.rescued}))" if self.may_be_rescued else own

    @property
    def items(self) -> str:
        """A column of lists as one flat list."""
        return "flatten(" * (self.depth - 1) + self.sql + ")" * (self.depth - 1)

    @property
    def _single(self) -> str:
        """A list of one stands for its item, as in [[0.5]]."""
        return f"CASE WHEN len({self.items}) = 1 THEN {self.items}[1] END" if self.depth else self.sql

    @property
    def text(self) -> str:
        """As an id: 42 and 42.0 are '42', and text stays as it is."""
        own = f"number_text({self._single})" if self.item == pa.float64() else f"({self._single})::VARCHAR"
        return self._or_rescued(own, "text_of")

    @property
    def as_class(self) -> str:
        if self.item == pa.bool_():
            own = f"({self._single})::INTEGER::VARCHAR"
            return self._or_rescued(own, "class_in")
        return f"class_of({self.text})"

    @property
    def number(self) -> str:
        own = f"({self._single})::DOUBLE" if self.holds_numbers else f"number_of(({self._single})::VARCHAR)"
        return self._or_rescued(own, "number_in")

    @property
    def numbers(self) -> str:
        """As a flat list."""
        own = (
            f"{self.items}::DOUBLE[]"
            if self.holds_numbers
            else f"[number_of(x::VARCHAR) FOR x IN {self.items}]"
        )
        return self._or_rescued(own if self.depth else "NULL::DOUBLE[]", "numbers_of")


def narrowed(db: DuckDBPyConnection, rows: str, fields: list[Field]) -> list[Field]:
    """For these rows alone. The SQL of a field with nothing rescued is far cheaper to plan and to run."""
    if not fields:
        return []
    pointers = f"[{', '.join(literal(field.pointer) for field in fields)}]::VARCHAR[]"
    places = f"list_transform(json_extract(rescued, {pointers}), lambda one, n: if(one NOTNULL, n, 0))"
    found = set(db.execute(f"SELECT DISTINCT unnest({places}) FROM {rows} WHERE rescued NOTNULL").fetchall())
    return [replace(field, may_be_rescued=(at,) in found) for at, field in enumerate(fields, 1)]


def _unwrapped(arrow: Any) -> tuple[int, Any]:
    depth = 0
    while pa.types.is_list(arrow):
        depth, arrow = depth + 1, arrow.value_type
    return depth, arrow


def fields_of(schema: Any, above: Field | None = None) -> Iterator[Field]:
    """Of a table or a struct: each column, and after a struct its members."""
    for column in schema:
        names, keys = (above.names, above.keys) if above else ((), ())
        yield (field := Field((*names, column.name), (*keys, key_of(column)), column.type))
        if pa.types.is_struct(column.type):
            yield from fields_of(column.type, field)


def find_field(schema: Any, path: str, roots: tuple[str, ...] = ("", *GROWING)) -> Field:
    """By its columns' names or its keys, in any case. `roots` are where a short path is looked for."""
    fields, wanted = list(fields_of(schema)), path.strip().casefold()
    for root in (*roots, ""):
        whole = f"{root}.{wanted}".removeprefix(".")
        for field in fields:
            if whole in (".".join(field.names).casefold(), ".".join(field.keys).casefold()):
                return field
    known = [str(field) for field in fields if field.names[0] in roots and not pa.types.is_struct(field.type)]
    shown = ", ".join(known[:30]) + (", …" if len(known) > 30 else "")
    raise SetupError(f"the calls have no field {path!r}" + (f"; they have {shown}" if known else ""))


def find_scalar(schema: Any, path: str, roots: tuple[str, ...] = ("", *GROWING)) -> Field:
    field = find_field(schema, path, roots)
    if pa.types.is_struct(field.item):
        raise SetupError(f"{field} holds objects; name a field that holds one value")
    return field
