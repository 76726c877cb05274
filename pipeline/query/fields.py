"""Finds a field in a table's schema, and gives the SQL that reads it.

A value that didn't fit its column lies in the JSON column `rescued`. A field's SQL looks there too.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.counts import listed
from inferlog.pipeline.query.sql import class_of, literal, literals, number_literal, number_of, quoted
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.tables.columns import GROWING, key_of
from inferlog.schemas.calls.field_path import FieldPath


@dataclass(frozen=True)
class Field:
    """A column, or a member of one, such as request.age."""

    names: tuple[str, ...]  # its path in the table, where names are plain words
    keys: tuple[str, ...]  # its path in the JSON that callers sent
    type: Any  # Arrow's
    may_be_rescued: bool = dataclasses.field(default=True, compare=False)

    def __str__(self) -> str:
        return ".".join(self.names)

    @property
    def sql(self) -> str:
        """SQL for the column's own value, without rescued ones."""
        first, *rest = self.names
        if pa.types.is_null(self.type):  # the table has no such column
            return "NULL::VARCHAR"
        return quoted(first) + "".join(f"[{literal(name)}]" for name in rest)

    @property
    def plain_sql(self) -> str:
        """The same as `sql`, as a user would write it: request.age."""
        return ".".join(
            name if name.isascii() and name.isidentifier() else quoted(name) for name in self.names
        )

    @property
    def depth(self) -> int:
        """How many lists are nested around the values: 0 for a plain value, 2 for a matrix."""
        return _unwrapped(self.type)[0]

    @property
    def item(self) -> Any:
        """The type inside all lists."""
        return _unwrapped(self.type)[1]

    @property
    def holds_numbers(self) -> bool:
        return self.item in (pa.bool_(), pa.int64(), pa.float64())

    @property
    def holds_files(self) -> bool:
        """Whether it holds what a line has in place of a file, or a list of those."""
        return (
            self.depth < 2 and pa.types.is_struct(self.item) and {"bytes", "sha256"} <= set(self.item.names)
        )

    @property
    def rescued(self) -> str:
        """SQL for the value as JSON where the column couldn't take it, and else null."""
        pointer = literal(json_pointer(self.keys))
        return f"json_extract(rescued, {pointer})" if self.may_be_rescued else "NULL::JSON"

    def _or_rescued(self, own: str, macro: str) -> str:
        return f"coalesce({own}, {macro}({self.rescued}))" if self.may_be_rescued else own

    @property
    def items(self) -> str:
        """SQL for a column of nested lists as one flat list."""
        return "flatten(" * (self.depth - 1) + self.sql + ")" * (self.depth - 1)

    @property
    def _single(self) -> str:
        """A list of one stands for its item, as in [[0.5]]."""
        return f"CASE WHEN len({self.items}) = 1 THEN {self.items}[1] END" if self.depth else self.sql

    @property
    def text(self) -> str:
        """SQL for the value as an id: 42 and 42.0 are '42', and text stays as it is."""
        own = f"number_text({self._single})" if self.item == pa.float64() else f"({self._single})::VARCHAR"
        return self._or_rescued(own, "text_of")

    @property
    def shown(self) -> str:
        """SQL for the whole value as text for people, with a list or an object as JSON."""
        own = f"to_json({self.sql})::VARCHAR" if self.depth else f"{self.sql}::VARCHAR"
        return f"coalesce({self.rescued} ->> '', {own})" if self.may_be_rescued else own

    def equals(self, value: str) -> str:
        """Return SQL for whether the value is this one. In a column of numbers, 1, 1.0 and true are equal."""
        own = self._single.replace(self.sql, self.plain_sql)
        rescued = f"text_of({self.rescued}) = {literal(value)}"
        if self.holds_numbers:
            rescued = f"class_in({self.rescued}) = {literal(class_of(value) or '')}"
            if number_of(value) is None:
                return rescued
            own = f"{f'({own})::INTEGER' if self.item == pa.bool_() else own} = {number_literal(value)}"
        else:
            own = f"{own if self.item == pa.string() else f'({own})::VARCHAR'} = {literal(value)}"
        return f"({own} OR {rescued})" if self.may_be_rescued and self.names[0] in GROWING else own

    @property
    def as_class(self) -> str:
        """SQL for the value as a class: true, 1, 1.0 and "1" are all '1'."""
        if self.item == pa.bool_():
            return self._or_rescued(f"({self._single})::INTEGER::VARCHAR", "class_in")
        return f"class_of({self.text})"

    @property
    def number(self) -> str:
        """SQL for the value as a double, or null if it is no number."""
        own = f"({self._single})::DOUBLE" if self.holds_numbers else f"number_of(({self._single})::VARCHAR)"
        return self._or_rescued(own, "number_in")

    @property
    def numbers(self) -> str:
        """SQL for the value as a flat list of doubles."""
        own = (
            f"{self.items}::DOUBLE[]"
            if self.holds_numbers
            else f"[number_of(x::VARCHAR) FOR x IN {self.items}]"
        )
        own = own if self.depth else "NULL::DOUBLE[]"
        # Where a list has an odd item, the column has only its other items.
        return f"coalesce(numbers_of({self.rescued}), {own})" if self.may_be_rescued else own


def json_pointer(keys: Iterable[str]) -> str:
    """Return the JSON Pointer (RFC 6901) that leads through these keys."""
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)


def narrowed(workspace: Workspace, view: str, fields: list[Field]) -> list[Field]:
    """Return the fields with `may_be_rescued` set for this view. Without it their SQL is far cheaper."""
    if not fields:
        return []
    values = f"json_extract(rescued, {literals(json_pointer(field.keys) for field in fields)})"
    numbers = f"list_transform({values}, lambda value, n: if(value NOTNULL, n, 0))"
    found = set(workspace.rows(f"SELECT DISTINCT unnest({numbers}) FROM {view} WHERE rescued NOTNULL"))
    return [replace(field, may_be_rescued=(number,) in found) for number, field in enumerate(fields, 1)]


def _unwrapped(arrow: Any) -> tuple[int, Any]:
    depth = 0
    while pa.types.is_list(arrow):
        depth, arrow = depth + 1, arrow.value_type
    return depth, arrow


def fields_of(schema: Any, above: Field | None = None) -> Iterator[Field]:
    """Yield each field of a table, or of the struct `above`. A struct is followed by its members."""
    for column in schema:
        names, keys = (above.names, above.keys) if above else ((), ())
        yield (field := Field((*names, column.name), (*keys, key_of(column)), column.type))
        if pa.types.is_struct(column.type):
            yield from fields_of(column.type, field)


def members_of(schema: Any, names: tuple[str, ...]) -> list[Field]:
    """Return the direct members of the struct with this path, such as ("outputs",)."""
    return [field for field in fields_of(schema) if field.names[:-1] == names]


def field_at(schema: Any, keys: tuple[str, ...]) -> Field:
    """Return the field of plain values with exactly these keys. If there is none, it reads only `rescued`."""
    found = (
        field for field in fields_of(schema) if field.keys == keys and not pa.types.is_struct(field.item)
    )
    return next(found, Field(keys, keys, pa.null()))


def find_field(schema: Any, path: str, roots: tuple[str, ...] = ("", *GROWING)) -> Field:
    """Return the field that a user's dotted path names, or raise SetupError with the fields that there are.

    The path may use column names or the callers' keys, in any case. It is tried below each of `roots`, so
    that `age` finds `request.age`, and then as a whole.
    """
    fields = list(fields_of(schema))
    for root in (*roots, ""):
        whole = FieldPath(f"{root}.{path.strip()}".removeprefix("."))
        # By names first, as two keys that differ only in their punctuation have different columns.
        matching = [one for one in fields if whole.matches(one.names)]
        if found := matching or [one for one in fields if whole.matches(one.keys)]:
            return found[0]
    known = [str(field) for field in fields if field.names[0] in roots and not pa.types.is_struct(field.type)]
    raise SetupError(
        f"the calls have no field {path!r}" + (f"; they have {listed(known, 30)}" if known else "")
    )


def find_scalar(schema: Any, path: str, roots: tuple[str, ...] = ("", *GROWING)) -> Field:
    """Return the field as `find_field` does, but refuse one that holds objects."""
    field = find_field(schema, path, roots)
    if pa.types.is_struct(field.item):
        raise SetupError(f"{field} holds objects; name a field that holds one value")
    return field
