"""Finds the fields that paths name, wherever a body keeps them: the one walk of redaction and sampling."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable

import msgspec
from msgspec import Raw

from inferlog.schemas.calls.body import (
    LIST,
    OBJECT,
    STRING,
    Members,
    decode_items,
    decode_members,
    decode_value,
    encode,
    opener,
    raw,
)
from inferlog.schemas.calls.protocols import openai
from inferlog.schemas.calls.protocols.forms import REQUEST_HOLDERS, RESPONSE_HOLDERS
from inferlog.schemas.calls.protocols.frames import SPLIT, column_names
from inferlog.schemas.calls.protocols.open_inference import DESCRIPTION, tensor_name
from inferlog.schemas.json_text import PastLimit, sound_json
from inferlog.schemas.limits import MAX_RULE_STEPS

# What is left of a path, and the label of its rule.
Entries = frozenset[tuple[str, str]]
_ANYWHERE = "**."
_NEEDS_NO_ESCAPE = re.compile(r'[^"\\/\x00-\x1f]*')
_MAY_BE_JSON = re.compile(
    rb'"(?: |\\[nrt]|\\ufeff|\xef\xbb\xbf)*+(?:[\[{]|\\"[\[{]|```(?:json)?(?: |\\[nr])++[\[{])'
)
# Where tables keep their names and their rows: those of pandas, Seldon, Watson, H2O and home-made ones.
HEADERS = frozenset({"columns", "names", "fields", "feature_names", "column_names"})
_CELLS = ("data", "ndarray", "values", "rows")
_UNREADABLE, _NULL, _BYTES = Raw(b'"[unreadable]"'), Raw(b"null"), Raw(b'"BYTES"')


class Paths:
    """What ends at the members of one object, and what goes on below them."""

    def __init__(self, entries: Entries) -> None:
        self.entries = entries
        self.anywhere = frozenset(entry for entry in entries if entry[0].startswith(_ANYWHERE))
        ends, below = defaultdict(set), defaultdict(set)
        for path, label in entries:
            path = path.removeprefix(_ANYWHERE)
            ends[path].add(label)
            # A key can have dots in it, so any dot of a path could be the step down.
            for at in (at for at, letter in enumerate(path) if letter == "."):
                below[path[:at]].add((path[at + 1 :], label))
        self.ends = {key: sorted(labels) for key, labels in ends.items()}
        self.below = {key: frozenset(rest) for key, rest in below.items()}
        self.keys = {*ends, *below}
        names = {path.rpartition(".")[2] for path, _ in entries}
        self.names = [name.encode() for name in names]
        # A column can have a number for a name that stands nowhere.
        hidden = any(name.isdigit() or not _NEEDS_NO_ESCAPE.fullmatch(name) for name in names)
        self._signs = [b""] if hidden else [*self.names, b"\\u"]

    def may_match(self, text: bytes) -> bool:
        return max(map(text.find, self._signs)) >= 0

    def may_match_in(self, string: str) -> bool:
        """Whether it may hold JSON that a path leads into."""
        return _MAY_BE_JSON.match(text := encode(string)) is not None and self.may_match(text)


_paths = functools.cache(Paths)  # bounded by the settings, since entries are never made of data


@functools.cache
def _joined(*parts: Entries) -> Paths | None:
    return _paths(frozenset().union(*parts)) if any(parts) else None


class Scope:
    """The paths into a request, outputs or tags, from the top and from the top of each row."""

    def __init__(self, entries: Iterable[tuple[str, str]], holders: Iterable[str] = ()) -> None:
        self.own = frozenset(entries)
        named = [(path, label) for path, label in self.own if not path.startswith(_ANYWHERE)]
        self.top = _paths(self.own | {(f"{at}.{path}", label) for at in holders for path, label in named})

    def __bool__(self) -> bool:
        return bool(self.own)


def scopes(rules: Iterable[tuple[str, str]], rows_from: str | None) -> tuple[Scope, Scope, Scope]:
    """Of the request, the outputs and the tags. A request may have a field called `tags`, so it has all."""
    request, outputs, tags = (set[tuple[str, str]]() for _ in range(3))
    for path, label in rules:
        request |= {(path, label), (path.removeprefix("request."), label)}
        for prefix, own in (("outputs.", outputs), ("tags.", tags)):
            if path.startswith((prefix, _ANYWHERE)):
                own.add((path.removeprefix(prefix), label))
    declared = [rows_from] if rows_from else []
    return Scope(request, [*REQUEST_HOLDERS, *declared]), output_scope(outputs, rows_from), Scope(tags)


def output_scope(entries: Iterable[tuple[str, str]], rows_from: str | None) -> Scope:
    known = set(entries)
    for path, label in list(known):
        for name, others in openai.ALIASES.items():
            rest = f"{path.removeprefix(_ANYWHERE)}.".removeprefix(f"{name}.")
            if len(rest) <= len(path.removeprefix(_ANYWHERE)):
                known |= {(f"{other}.{rest}"[:-1], label) for other in others}
    return Scope(known, [*RESPONSE_HOLDERS, *([rows_from] if rows_from else [])])


def _column(name: object, paths: Paths) -> str:
    """A name of several levels, as pandas has them, is found by any level."""
    if type(name) is not list:
        return str(name)
    levels = list(map(str, name))
    return next((level for level in levels if level in paths.keys), ".".join(levels))


class Walk:
    """Of one call. Opens only what has a path's last name in its text, and leaves the rest as spelled."""

    _steps = 0

    def matched(self, labels: list[str], value: Raw) -> Raw | None:
        """What takes the value's place. None removes it."""
        raise NotImplementedError

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_RULE_STEPS:
            raise PastLimit(f"following the model's paths is past the limit of {MAX_RULE_STEPS} steps")

    def body(self, members: Members, scope: Scope, lists_are_rows: bool) -> Members:
        """Anew even where nothing matched: the text could hide a field behind a repeated key."""
        self.spend(len(members) // 2)
        return self._object(dict(members), scope.top, scope.own if lists_are_rows else frozenset()) or {}

    def _object(
        self, members: Members, paths: Paths, in_lists: Entries = frozenset(), is_split: bool = False
    ) -> Members | None:
        keys = list(members) if paths.anywhere or in_lists else members.keys() & paths.keys
        if "data" in members and (name := tensor_name(members)) is not None:
            if not self._tensor(members, name, paths):
                return None
            keys = [key for key in keys if key not in DESCRIPTION]
        elif "data" in members and (names := column_names(members, is_split)):
            self._frame(members, names, paths, "columns", "data")
        elif not HEADERS.isdisjoint(members):
            self._other_table(members, paths)
        for key in keys:
            value: Raw | None = members[key]
            if paths.anywhere or in_lists or key in paths.below:
                rows = in_lists if in_lists and opener(members[key]) == LIST else frozenset()
                if below := _joined(paths.below.get(key, frozenset()), paths.anywhere, rows):
                    value = self._inside(members[key], below, key == SPLIT)
                self.spend(1)
            if value is not None and key in paths.ends:
                value = self.matched(paths.ends[key], value)
            if value is None:
                del members[key]
            else:
                members[key] = value
        return members

    def _named(self, name: str, value: Raw, paths: Paths) -> Raw | None:
        """A value whose name stands apart from it. Paths at any depth reach it as they do any other."""
        kept = self._inside(value, _paths(paths.below[name])) if name in paths.below else value
        return self.matched(paths.ends[name], kept) if kept is not None and name in paths.ends else kept

    def _tensor(self, members: Members, name: str, paths: Paths) -> bool:
        """Whether the tensor stays."""
        data = self._named(name, members["data"], paths)
        if data is not None and data is not members["data"]:
            members["data"], members["datatype"] = data, _BYTES
        return data is not None

    def _other_table(self, members: Members, paths: Paths) -> None:
        for header in sorted(HEADERS.intersection(members)):
            if opener(members[header]) != LIST or not paths.may_match(bytes(members[header])):
                continue
            names = [_column(name, paths) for name in decode_value(members[header])]
            self.spend(len(names))
            if paths.keys.isdisjoint(names):
                continue
            if "tensor" in members:  # Seldon's, whose values are flat
                members["tensor"] = _UNREADABLE
            for key in (key for key in _CELLS if key in members and opener(members[key]) == LIST):
                cells = decode_items(members[key])
                if is_one_row := len(cells) == len(names) and opener(cells[0]) not in (LIST, OBJECT):
                    members[key] = raw([members[key]])
                self._frame(members, names, paths, header, key)
                if is_one_row:
                    [members[key]] = decode_items(members[key])

    def _frame(self, members: Members, names: list[str], paths: Paths, header: str, key: str) -> None:
        places = [at for at, name in enumerate(names) if name in paths.keys]
        rows, dropped = decode_items(members[key]) if places else [], set()
        self.spend(len(rows) * (2 + len(places) + len(names) // 8))
        for number, row in enumerate(rows):
            cells: list[Raw | None] = [*decode_items(row)] if opener(row) == LIST else []
            if len(cells) != len(names):  # no telling which cell is which
                rows[number] = (self._inside(row, paths) if opener(row) == OBJECT else None) or _NULL
                continue
            for at in places:
                cells[at] = self._named(names[at], cells[at] or _NULL, paths)
                if cells[at] is None:
                    dropped.add(at)
            rows[number] = raw([cell for cell in cells if cell is not None] if dropped else cells)
        if places:
            members[key] = raw(rows)
        if dropped:
            members[header] = raw([name for at, name in enumerate(names) if at not in dropped])

    def _inside(self, value: Raw, paths: Paths, is_split: bool = False) -> Raw | None:
        """Lists need no step of their own."""
        first = opener(value)
        if first not in (OBJECT, LIST) and not (first == STRING and _MAY_BE_JSON.match(value)):
            return value
        self.spend(1 + len(value) // 1024)
        if not paths.may_match(bytes(value)):
            return value
        if first == STRING:
            return self._text(value, paths)
        if first == OBJECT:
            members = decode_members(value)
            self.spend(3 + len(members) // 4)
            kept = self._object(members, paths, is_split=is_split)
            return None if kept is None else raw(kept)
        items = decode_items(value)
        self.spend(2 + len(items))
        return raw([left for item in items if (left := self._inside(item, paths)) is not None])

    def _text(self, value: Raw, paths: Paths) -> Raw | None:
        """JSON inside a string, as gateways and tool calls send it."""
        self.spend(12 + len(value) // 32)
        text = msgspec.json.decode(value, type=str).encode()
        # Language models put it in Markdown's fence.
        before = text[: text.find(b"\n") + 1] if text.lstrip().startswith(b"```") else b""
        after = b"\n```" if before else b""
        try:
            inner = Raw(sound_json(text[len(before) :].rstrip().removesuffix(after[1:]))[0])
        except msgspec.DecodeError:
            is_named = any(name + quote in text for name in paths.names for quote in (b'"', b"'", b'\\"'))
            return _UNREADABLE if is_named else value
        kept = self._inside(inner, paths)
        return value if kept is inner else kept and raw((before + bytes(kept) + after).decode())
