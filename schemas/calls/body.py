"""A request or response body as a JSON object, whatever its format was, and the rows that it may hold."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from inferlog.schemas.json_text import split_strings
from inferlog.schemas.messages.form import Form

# The members of a JSON object. Each value stays raw JSON until something needs to look inside it.
Members = dict[str, Raw]
OBJECT, LIST, STRING = b'{["'
ANY_COUNT = -1  # the number of rows of a body that has no columns left to count them by
_NOTHING: Mapping[str, Any] = MappingProxyType({})

encode = msgspec.json.Encoder().encode
decode_members = msgspec.json.Decoder(Members).decode
decode_items = msgspec.json.Decoder(list[Raw]).decode
decode_value = msgspec.json.Decoder(float_hook=float).decode  # without the hook, 1e999 is an error


class Absent:
    """A type that no JSON value has, so that a decoder fails on any object that has a key of this type."""


@dataclass(frozen=True, eq=False, slots=True)
class Side:
    """Tells a request from a response."""

    nameless: str  # the key under which we put data that has no name, such as plain text or a bare list
    tensors: str  # the key of the Open Inference Protocol's tensors


REQUEST, RESPONSE = Side("input", "inputs"), Side("output", "outputs")


class Rows(msgspec.Struct, gc=False):
    """A body read as rows. Each row has its record's members, then its columns, then the shared members."""

    count: int
    shared: dict[str, Any] = {}
    columns: dict[str, Sequence[Any]] = {}
    records: Sequence[Any] = ()  # objects, raw or decoded
    are_tensors: bool = False
    is_nameless: bool = False  # the only column is a list whose items are not objects, under the list's key
    is_guess: bool = False  # the body may just as well be one call's input, as a list of numbers may
    is_paired: bool = False  # these are a ranker's answers, each put beside its item
    form: Mapping[str, Any] = _NOTHING  # the fields of a `Form` that say how the body held these rows

    def each(self) -> Iterator[Any]:
        """Yield each row as an object, raw or decoded."""
        if self.records and not (self.columns or self.shared):
            return iter(self.records)
        if not (self.records or self.columns):
            return itertools.repeat(self.shared, self.count)
        if self.count == 1 and not self.records:
            return iter([merged({name: cell for name, [cell] in self.columns.items()}, self.shared)])
        return self._joined()

    def _joined(self) -> Iterator[dict[str, Any]]:
        names = list(self.columns)
        cells = zip(*self.columns.values(), strict=True) if names else itertools.repeat(())
        for record, values in zip(self.records or [None] * self.count, cells, strict=False):
            row = dict(zip(names, values, strict=True))
            yield merged(row if record is None else merged(as_members(record), row), self.shared)

    def repeated_bytes(self) -> int:
        """Return the size of what every row repeats: the shared members and the columns' names."""
        return len(encode(self.shared)) + sum(len(name) + 4 for name in self.columns)


class Attachment(NamedTuple):
    """Bytes that a line doesn't hold, such as a picture."""

    data: bytes
    type: str  # the media type
    suffix: str  # of its file's name, without the dot


class Body(msgspec.Struct, gc=False):
    members: Members
    text: Raw | None = None  # the original JSON, if the body was an object and no member has changed
    is_list: bool = False  # the body was a list, which is now its only member
    non_finite: int = 0  # how many NaN and infinite values became null
    prose: bytes = b""  # the original text, if no field names could be read from it
    is_garbled: bool = False  # it seems to have fields that were not read, as cut JSON or XML does
    is_stream: bool = False  # the body was server-sent events or JSON lines, which its only member lists
    may_be_unfinished: bool = False  # it was put together from an LLM's stream that had no mark at its end
    is_answer: bool = False  # the members are an LLM's answer, in the form that all providers share
    rows: Rows | None = None  # set if the body has been split into rows before
    files: Mapping[str, Attachment] = _NOTHING  # by their SHA-256, which the members have in their place
    form: Mapping[str, Any] = _NOTHING  # the fields of a `Form` that say how the members were written


class Written(NamedTuple):
    """A request as it can be sent."""

    data: bytes
    headers: dict[str, str]  # of HTTP, in lower case


# Takes what a row has in place of a file, and returns the file's bytes.
ReadFile = Callable[[dict[str, Any]], bytes]


class Format(NamedTuple):
    """What one module of `protocols` knows. A reader returns None for a body of another format."""

    # Both take the body, its side and its content type in lower case. `read_bytes` is tried first.
    read_bytes: Callable[[bytes, Side, str], Body | None] | None = None
    read_text: Callable[[bytes, Side, str], Body | None] | None = None
    # Takes a body, its side and the other side's body. Returns the ways to split it, the likeliest first.
    split: Callable[[Body, Side, Body], list[Rows]] | None = None
    # `split` is only called for a body that has one of these top-level keys.
    marks: Mapping[Side, tuple[str, ...]] = {}
    # The dotted paths below which a row's own fields begin, so that a field path is looked for there too.
    holders: Mapping[Side, tuple[str, ...]] = {}
    # By a form's `format`, the reverse of reading: it writes a request's decoded members as bytes.
    write: Mapping[str, Callable[[dict[str, Any], Form, ReadFile], Written]] = {}
    # By a form's `rows`, the reverse of `split`: it puts the rows into the members that they share.
    join: Mapping[str, Callable[[dict[str, Any], list[dict[str, Any]], Form], None]] = {}


def key_refuser(keys: Iterable[str]) -> Callable[[Raw | bytes], object]:
    """Return a function that raises DecodeError unless JSON is an object with none of these keys."""
    names = {f"key_{number}": key for number, key in enumerate(keys)}
    fields = [(field, Absent, None) for field in names]
    return msgspec.json.Decoder(msgspec.defstruct("Without", fields, rename=names, gc=False)).decode


def merged(row: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    """Return the members of both. A key of `others` that the row also has gets an underscore."""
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


def first_byte(value: Raw) -> int:
    """Return the byte that tells a JSON value's type, without copying the value."""
    return memoryview(value)[0]


def holds_object(value: Raw) -> bool:
    """Return whether the value is an object, or has one at any depth."""
    text = bytes(value)
    return OBJECT in text and any(OBJECT in between for between in split_strings(text)[::2])


def raw(value: Any) -> Raw:
    return Raw(encode(value))


def without(members: Members, *keys: str) -> Members:
    return {key: value for key, value in members.items() if key not in keys}


def flattened(value: Any) -> list[Any]:
    """Return the items of nested lists as one list. Any other value is a list of itself."""
    if type(value) is not list:
        return [value]
    return [item for part in value for item in flattened(part)] if list in map(type, value) else value


def holder_at(members: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """Return the object that these keys lead to. It is made, or copied, so that it may be changed."""
    for key in keys:
        members[key] = dict(members.get(key) or {})
        members = members[key]
    return members


def scalar(value: Raw | None, max_bytes: int = 4096) -> Any:
    """Decode a short string, a number or a boolean. Return None for anything else."""
    if not value or len(value) > max_bytes or first_byte(value) in (OBJECT, LIST):
        return None
    return decode_value(value)
