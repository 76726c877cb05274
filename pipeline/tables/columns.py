"""A table's columns: how keys get names and types, and what doesn't fit them."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa

from inferlog.pipeline.tables.chats import free_form_kind
from inferlog.schemas.calls.body import REQUEST, Side, encode
from inferlog.schemas.calls.field_path import column_name
from inferlog.schemas.calls.protocols import MARKS
from inferlog.schemas.files.log_line import decode_line

MAX_COLUMNS = 1000
MAX_DEPTH = 12
MAX_KEY_LENGTH = 200
EXACT = 2**53  # a double holds every integer up to here
GROWING = ("tags", "request", "outputs")
_TEXT = pa.string()
_FUNCTION = pa.struct({"name": _TEXT, "arguments": _TEXT})
_TOOL_CALLS = pa.list_(pa.field("element", pa.struct({"id": _TEXT, "type": _TEXT, "function": _FUNCTION})))
_MESSAGE = pa.struct({"role": _TEXT, "text": _TEXT, "tool_calls": _TOOL_CALLS, "tool_call_id": _TEXT})
FIXED = pa.schema(
    [
        ("id", pa.string()),
        ("row", pa.int64()),
        ("time", pa.timestamp("us", "UTC")),
        ("date", pa.date32()),
        ("model", pa.string()),
        ("model_version", pa.string()),
        ("batch_size", pa.int64()),
        ("eval_duration_us", pa.int64()),
        ("dict_hash", pa.int64()),
        ("sample_pct", pa.float64()),
        ("weight", pa.float64()),
        ("http_status", pa.int64()),
        ("error", pa.string()),
        ("route", pa.string()),
        ("rescued", pa.string()),
        ("file", pa.string()),
        ("line", pa.int64()),
        ("response_id", pa.string()),
        pa.field("form", pa.string(), metadata={"json": "object"}),
        ("messages", pa.list_(pa.field("element", _MESSAGE))),
    ]
)
SCALARS: dict[type, Any] = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_KINDS = {arrow: kind for kind, arrow in SCALARS.items()}
# A column of text that holds objects, or lists, as JSON says so in its metadata, under `json`.
_JSON_KINDS: dict[bytes, type] = {b"object": dict, b"list": list}


class Misfit(Exception):
    """A value has no place in its column."""


def key_of(field: Any) -> str:
    """Return the key of an Arrow field as the caller wrote it, which its column's name may not be."""
    return str((field.metadata or {}).get(b"key", field.name.encode()).decode())


def json_kind(field: Any) -> type | None:
    """Return dict or list for a column of text that holds such values as JSON, and else None."""
    return _JSON_KINDS.get((field.metadata or {}).get(b"json", b""))


def from_json(text: str, kind: type | None) -> Any:
    """Return the value that a text stands for in a column of this `json_kind`."""
    if kind and text.startswith("{" if kind is dict else "["):
        with suppress(msgspec.DecodeError, RecursionError):
            return decode_line(b'{"":%b}' % text.encode())[""]
    return text


def may_hold_rows(field: Any, side: Side) -> bool:
    """Return whether this column of a request or of outputs can hold something that `rows` would split."""
    key = key_of(field)
    if side is REQUEST:
        return key in MARKS[side] and bool(pa.types.is_nested(field.type))
    is_matrix = pa.types.is_list(field.type) and pa.types.is_list(field.type.value_type)
    return key == "object" or ("struct<" in str(field.type) and (is_matrix or key in MARKS[side]))


class Column:
    """A column, or a struct or list of them. It has no `kind` until it meets a value that it can store."""

    __slots__ = ("exact", "item", "json", "kind", "members", "name", "path")

    def __init__(self, name: str, path: tuple[str, ...]) -> None:
        self.name, self.path = name, path
        self.kind: type | None = None
        self.members: dict[str, Column] = {}  # by key
        self.item: Column | None = None
        self.exact = False  # holds an integer that a double would round
        self.json: type | None = None  # the kind of value that it holds as JSON text, beside plain text

    def _metadata(self, key: str) -> dict[str, str] | None:
        found = {} if key == self.name else {"key": key}
        return found | ({"json": "object" if self.json is dict else "list"} if self.json else {}) or None

    def arrow(self, by_key: bool = False) -> Any:
        """Return the Arrow type. With `by_key` it is for parsing, and has all of the callers' keys."""
        if self.item and self.kind is list:
            return pa.list_(pa.field("element", self.item.arrow(by_key)))
        if self.kind is not dict:
            return SCALARS[self.kind] if self.kind else pa.null()
        return pa.struct(
            pa.field(key, one.arrow(True))
            if by_key
            else pa.field(one.name, one.arrow(), metadata=one._metadata(key))
            for key, one in self.members.items()
            if one.kind or by_key
        )

    def fit(self, value: Any) -> Any:
        """Return the value as the column stores it, or raise Misfit."""
        kind = type(value)
        if value is None:
            return None
        if self.json and kind is self.json:
            return encode(value).decode()
        if self.json and kind is str and from_json(value, self.json) is not value:
            raise Misfit  # it would be read back as an object or a list
        if kind is int and not -EXACT <= value <= EXACT:
            rounds = value.bit_length() > 1000 or float(value) != value
            if self.kind is int and -(2**63) <= value < 2**63:
                self.exact |= rounds
                return value
            if self.kind is float and not rounds:
                return float(value)
        elif kind is self.kind:
            if kind is dict:
                typed, rest = self.split(value)
                if rest:
                    raise Misfit
                return typed
            return [self.item.fit(item) for item in value] if self.item and kind is list else value
        elif kind is int and self.kind is float:
            return value
        raise Misfit

    def split(self, members: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the members that fit, by column name, and the rest by key. A new key is in the rest."""
        typed, rest = {}, {}
        for key, value in members.items():
            column = self.members.get(key)
            if column is None:
                rest[key] = value
            elif column.kind is dict and type(value) is dict:
                typed[column.name], inner = column.split(value)
                if inner:
                    rest[key] = inner
            else:
                try:
                    typed[column.name] = column.fit(value)
                except Misfit:
                    try:  # a column of lists takes a lone item as a list of one
                        typed[column.name] = column.fit([value] if column.item else value)
                    except Misfit:
                        typed[column.name], rest[key] = column._fitting_part(value), value
        return typed, rest

    def _fitting_part(self, value: Any) -> Any:
        """Return as much of a value as the column can store. An odd item of a list is null in it."""
        if self.kind is dict and type(value) is dict:
            return self.split(value)[0]
        if self.item and type(value) is list:
            items = list(map(self.item._fitting_part, value))
            return items if any(item is not None for item in items) else None
        with suppress(Misfit):
            return value if self.json and type(value) is str else self.fit(value)
        return None

    def walk(self) -> Iterator["Column"]:
        yield self
        for column in [self.item] if self.item else self.members.values():
            yield from column.walk()


class Columns:
    """The structs of one table, which grow as rows are read."""

    def __init__(
        self, schema: Any, stores_exact: Callable[[tuple[str, ...]], bool], fixed: Any = FIXED
    ) -> None:
        self._stores_exact, self._fixed = stores_exact, fixed
        self.roots = {name: Column(name, (name,)) for name in GROWING}
        self.count = self._untyped = 0
        self.widened: list[tuple[str, ...]] = []  # the paths of the integers that have become doubles
        for name, root in self.roots.items():
            root.kind = dict
            if name in schema.names:
                self._load(root, schema.field(name).type)

    def schema(self) -> Any:
        grown = [pa.field(name, root.arrow()) for name, root in self.roots.items()]
        return pa.schema([*self._fixed, *(field for field in grown if field.type.num_fields)])

    def copy(self) -> "Columns":
        """Return columns that grow apart from these."""
        other = copy.copy(self)
        other.roots, other.widened = copy.deepcopy(self.roots), list(self.widened)
        return other

    def state(self) -> list[tuple[Any, ...]]:
        """Return all that decides how the next row is typed, to tell whether rows have changed it."""
        columns = (column for root in self.roots.values() for column in root.walk())
        return [(one.path, one.kind, one.exact, one.json, *one.members) for one in columns]

    def paths_of(self, kind: type) -> set[tuple[str, ...]]:
        return {column.path for root in self.roots.values() for column in root.walk() if column.kind is kind}

    def exact_paths(self) -> list[tuple[str, ...]]:
        return [column.path for root in self.roots.values() for column in root.walk() if column.exact]

    def learn(self, column: Column, value: Any, is_llm: bool = False) -> None:
        """Make room for a value, as far as the rules allow. `is_llm` says that it is of an LLM's call."""
        if is_llm and not column.kind and self.count < MAX_COLUMNS:
            column.json = free_form_kind(column.path, value)
        value = "" if column.json else value
        if column.kind is list and type(value) is not list:
            value = [value]
        kind = type(value)
        if column.kind not in (None, kind) and (column.kind, kind) != (int, float):
            return
        if kind is dict and len(column.path) < MAX_DEPTH:
            for key, member in value.items():
                if found := column.members.get(key) or self._new_member(column, key, member):
                    self.learn(found, member, is_llm)
                    if found.kind:
                        column.kind, column.item = dict, None
        elif kind is list and len(column.path) < MAX_DEPTH:
            item = column.item or Column("element", (*column.path, "element"))
            for one in value:
                self.learn(item, one, is_llm)
            if item.kind:
                column.kind, column.item, column.members = list, item, {}
        elif column.kind is int and kind is float:
            column.exact = column.exact or self._stores_exact(column.path)
            if not column.exact:
                column.kind = float
                self.widened.append(column.path)
        elif column.kind is None and kind in SCALARS and self.count < MAX_COLUMNS:
            if kind is int and not -(2**63) <= value < 2**63:
                return
            column.kind, column.members = kind, {}
            self.count += 1
            self._untyped -= 1
        if kind is int and column.kind is int and not -EXACT <= value <= EXACT and value.bit_length() < 64:
            column.fit(value)  # so that a fraction in the next row finds the column exact

    def _new_member(self, parent: Column, key: str, value: Any) -> Column | None:
        crowded = self._untyped >= MAX_COLUMNS and value in (None, [], {})
        if self.count >= MAX_COLUMNS or crowded or len(key) > MAX_KEY_LENGTH or "\0" in key:
            return None
        folded = key.casefold()
        if any(one.kind and other.casefold() == folded for other, one in parent.members.items()):
            return None
        taken = {one.name.casefold() for one in parent.members.values()}
        names = (column_name(key) + (f"_{n}" if n > 1 else "") for n in range(1, len(taken) + 2))
        name = next(name for name in names if name.casefold() not in taken)
        self._untyped += 1
        return parent.members.setdefault(key, Column(name, (*parent.path, name)))

    def _load(self, column: Column, arrow: Any) -> None:
        if pa.types.is_struct(arrow):
            column.kind = dict
            for field in arrow:
                member = column.members[key_of(field)] = Column(field.name, (*column.path, field.name))
                member.json = json_kind(field)
                self._load(member, field.type)
        elif pa.types.is_list(arrow):
            column.kind, column.item = list, Column("element", (*column.path, "element"))
            self._load(column.item, arrow.value_type)
        else:
            column.kind = _KINDS[arrow]
            self.count += 1
