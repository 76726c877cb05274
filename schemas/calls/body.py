"""A body as a JSON object, whatever it was on the wire, and the rows that it holds."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Raw

# Values stay text until something needs to look inside them.
Members = dict[str, Raw]
OBJECT, LIST, STRING = b'{["'
HOLE = Raw(b"\0")  # no JSON has this byte
encode = msgspec.json.Encoder().encode
decode_members = msgspec.json.Decoder(Members).decode
decode_items = msgspec.json.Decoder(list[Raw]).decode
decode_value = msgspec.json.Decoder(float_hook=float).decode  # without the hook, 1e999 is an error


class Absent:
    """A type that no JSON value has. A decoder fails at a key of this type."""


class Body(msgspec.Struct, gc=False):
    members: Members
    # The object as it was spelled, until a member changes.
    text: Raw | None = None
    # The body was a list, and its one member is of our making.
    is_list: bool = False
    non_finite: int = 0  # values that became null
    # The body was this text, with no names that could be read; and whether it looks as if it had some.
    prose: bytes = b""
    is_garbled: bool = False
    # It was events or JSON lines, and its one member lists them.
    is_stream: bool = False
    has_lost_fields: bool = False  # to a rule


class Rows(msgspec.Struct, gc=False):
    """A row is its record's members, then a member per column, then those that all rows share."""

    count: int
    shared: dict[str, Any] = {}
    columns: dict[str, Sequence[Any]] = {}
    records: Sequence[Any] = ()  # objects, as text or not
    # Where the rows can't be used, the columns still say more than the body does.
    are_tensors: bool = False

    def each(self) -> Iterator[Any]:
        """The rows as objects, some of them as text."""
        if self.records and not (self.columns or self.shared):
            return iter(self.records)
        if not (self.records or self.columns):
            return itertools.repeat(self.shared, self.count)
        if self.count == 1 and not self.records:
            return iter([beside({name: cell for name, [cell] in self.columns.items()}, self.shared)])
        return self._joined()

    def pattern(self) -> tuple[Any, list[Iterator[bytes]]]:
        """A row with a HOLE for each part that differs between rows, and each hole's text for every row."""
        if self.records:
            return HOLE, [map(encode, self.each())]
        cells: list[Iterator[bytes]] = [map(encode, column) for column in self.columns.values()]
        return beside(dict.fromkeys(self.columns, HOLE), self.shared), cells

    def _joined(self) -> Iterator[dict[str, Any]]:
        names = list(self.columns)
        cells = zip(*self.columns.values(), strict=True) if names else itertools.repeat(())
        for record, values in zip(self.records or [None] * self.count, cells, strict=False):
            row = dict(zip(names, values, strict=True))
            yield beside(row if record is None else beside(as_members(record), row), self.shared)

    def repeated_bytes(self) -> int:
        """What each row costs beyond its own values."""
        return len(encode(self.shared)) + sum(len(name) + 4 for name in self.columns)


def beside(row: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    """Where both have a key, the others' gets an underscore."""
    if not others:
        return row
    joined = row | others
    if len(joined) < len(row) + len(others):
        for key in row.keys() & others.keys():
            free = key
            while free in joined:
                free += "_"
            joined[key], joined[free] = row[key], others[key]
    return joined


def as_members(row: Any) -> dict[str, Any]:
    return decode_members(row) if type(row) is Raw else row


def opener(value: Raw) -> int:
    """The first byte, which tells a value's type, without a copy of the rest."""
    return memoryview(value)[0]


def raw(value: Any) -> Raw:
    return Raw(encode(value))


def without(members: Members, *keys: str) -> Members:
    return {key: value for key, value in members.items() if key not in keys}


def scalar(value: Raw | None) -> Any:
    """A short string, number or boolean. None for anything else."""
    if not value or len(value) > 4096 or opener(value) in (OBJECT, LIST):
        return None
    return decode_value(value)
