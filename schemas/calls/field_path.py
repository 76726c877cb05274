"""Finds the field that a dotted path names, wherever a body keeps it.

Redaction, sampling and erasure all search with `FieldSearch`, so whatever one of them finds, the others do.
"""

import functools
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from inferlog.schemas.calls.body import (
    LIST,
    OBJECT,
    REQUEST,
    RESPONSE,
    STRING,
    Members,
    decode_items,
    decode_members,
    decode_value,
    encode,
    first_byte,
    flattened,
    raw,
    scalar,
)
from inferlog.schemas.calls.call import Call
from inferlog.schemas.calls.protocols import HOLDERS, llm
from inferlog.schemas.calls.protocols.frames import SPLIT, column_names
from inferlog.schemas.calls.protocols.open_inference import DESCRIPTION, tensor_name
from inferlog.schemas.calls.ranking import ANSWER_LISTS, RANK
from inferlog.schemas.calls.rows import has_candidates
from inferlog.schemas.calls.text import first_cells, has_field_name, named_values
from inferlog.schemas.json_text import PastLimit, sound_json
from inferlog.schemas.limits import MAX_MESSAGE_BYTES, MAX_RULE_STEPS

ANYWHERE = "**."
UNREADABLE = ""  # a label that no path has
# Where tables keep their names and their rows: those of pandas, Seldon, Watson, H2O and home-made ones.
HEADERS = frozenset({"columns", "names", "fields", "feature_names", "column_names"})
_CELLS = ("data", "ndarray", "values", "rows")
# These take a string as JSON writes it, with its quotes and escapes.
_START = rb'"(?: |\\[nrt]|\\ufeff|\xef\xbb\xbf)*+'
_IS_JSON = re.compile(_START + rb'(?:\\")?[\[{]')
_IS_XML_OR_FORM = re.compile(_START + rb"(?:<|\\u003[cC]|--|[\w%.\[\]+-]++=)")
_FENCED_JSON = re.compile(rb"(```(?i:json)?\s*+)([\[{].*?)(\r?\n```|\Z)", re.DOTALL)
_ESCAPED_LETTER = re.compile(rb"%[3-7][0-9A-Fa-f][\w%+.\[\]-]{0,200}+=")  # in the name of a form's field
_PLACEHOLDER, _NULL, _BYTES = Raw(b'"[unreadable]"'), Raw(b"null"), Raw(b'"BYTES"')
_ANSWER_HOLDERS = (
    *("output", "choices", "output.choices"),
    *(f"{row}extra{below}" for row in ("", "output.") for below in ("", ".choices", ".choices.message")),
)
# A path may begin inside `choices` or their `message`, and a stream's events may be listed under `output`.
_SOURCE_TAILS = {
    (name, f"{source.casefold().removeprefix(start)}.")
    for name, sources in llm.SOURCES.items()
    for source in sources
    for start in ("", "choices.", "choices.message.")
} | {(name, f"output.{source.casefold()}.") for name, sources in llm.SOURCES.items() for source in sources}
_MAX_REMEMBERED_KEYS, _MAX_REMEMBERED_LENGTH = 4096, 200

# Each entry is what is left of a path, and the label by which the caller knows that path.
_Entries = frozenset[tuple[str, str]]


def column_name(key: str) -> str:
    """Return the name of a key's column in a table: `sepal length (cm)` becomes `sepal_length_cm`."""
    name = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", key))
    return name if key and name == key else name.strip("_") or "_"


def spellings(key: str) -> set[str]:
    """Return the names by which a path, in lower case, can mean this key."""
    if key.isascii() and key.isidentifier():
        return {key.lower()}
    dotted = key.replace("[]", "").replace("[", ".").replace("]", "")  # a form nests as user[email]
    return {key.casefold(), column_name(key).casefold(), dotted.casefold()}


class FieldPath(str):
    """Field names joined by dots, such as `user.id`. A name matches a key or its column's name, in any case.

    A path starts at the request, unless it begins with `request.`, `outputs.` or `tags.`. One that begins
    with `**.` matches at any depth of all three.
    """

    __slots__ = ()

    @staticmethod
    def check(text: str) -> str:
        """Return the text, or raise ValueError for another tool's syntax, which would redact nothing."""
        names = f".{text}".replace(".**.", ".")[1:]
        if not names or text.startswith("$.") or "[" in text or "*" in names:
            raise ValueError(
                "a path is field names joined by dots, such as items.email; "
                "lists need no mark, and **.email is at any depth"
            )
        return text

    def get(self, call: Call) -> list[Any]:
        """Return every value that the call has in this field. Each item of a list counts as a value."""
        return _search_of(self, call.rows_from).find(call).get(self, [])

    def matches(self, keys: Sequence[str]) -> bool:
        """Return whether the path names exactly the field that these keys lead to."""
        rests = {self.casefold() + "."}
        for names in map(spellings, keys):
            rests = {rest[len(name) + 1 :] for rest in rests for name in names if rest.startswith(name + ".")}
        return "" in rests


class Step(NamedTuple):
    """What one key of an object means to the paths."""

    labels: list[str]  # of the paths that end at it, sorted
    below: _Entries  # the rest of the paths that go through it


class Level:
    """The paths as seen from one object."""

    def __init__(self, entries: _Entries) -> None:
        self.anywhere = frozenset(entry for entry in entries if entry[0].startswith(ANYWHERE))
        self._ends, self._below = defaultdict[str, set[str]](set), defaultdict[str, set[tuple[str, str]]](set)
        # A key can have dots in it. So `**.email` also matches the end of a key, as `.email`.
        tails = {(path.removeprefix("**"), label) for path, label in self.anywhere}
        for path, label in entries | tails:
            path = path.removeprefix(ANYWHERE)
            self._ends[path].add(label)
            # Likewise any dot of a path could be the step down.
            for at in (at for at, letter in enumerate(path) if at and letter == "."):
                self._below[path[:at]].add((path[at + 1 :], label))
        self._first_names = {*self._ends, *self._below}
        self._tails = [name for name in self._first_names if tails and name.startswith(".")]
        self._steps: dict[str, Step] = {}
        self.unrelated: set[str] = set()  # keys that are known to match nothing
        names = {path.rpartition(".")[2] for path, _ in entries}
        self.names = names  # the last one of each path
        # Any key that matches a name has its longest word. A numbered column has no key at all.
        words = {max(re.findall("[a-z0-9]*", name), key=len) * (not name.isdigit()) for name in names}
        self._words = [word.encode() for word in words if all(map(str.isascii, names))] or [b""]
        self._words.append(b"\\u")

    def step(self, key: str) -> Step | None:
        """Return the paths that end at this key or go through it, or None if there are none."""
        if (step := self._steps.get(key)) or key in self.unrelated:
            return step
        own = spellings(key)
        tails = {tail for tail in self._tails for name in own if name.endswith(tail)}
        if names := own & self._first_names | tails:
            labels = sorted({label for name in names for label in self._ends[name]})
            step = Step(labels, frozenset(entry for name in names for entry in self._below[name]))
        if len(self._steps) + len(self.unrelated) >= _MAX_REMEMBERED_KEYS:
            self._steps.clear()
            self.unrelated.clear()
        if len(key) <= _MAX_REMEMBERED_LENGTH:
            if step:
                self._steps[key] = step
            else:
                self.unrelated.add(key)
        return step

    def may_match(self, text: bytes) -> bool:
        """Return False if no path can end in this JSON, which spares parsing nearly all of it."""
        return max(map(text.lower().find, self._words)) >= 0 or bool(_ESCAPED_LETTER.search(text))

    def may_match_in(self, string: str) -> bool:
        """Return whether a string may hold JSON that a path leads into."""
        return _may_hold_json(text := encode(string)) and self.may_match(text)

    def is_named_in(self, text: bytes) -> bool:
        """Return whether unparsed text, such as XML, YAML or CSV, may have a field of a path's last name."""
        is_column = any(not spellings(cell).isdisjoint(self.names) for cell in first_cells(text))
        return is_column or has_field_name(text, self.names)


def _may_hold_json(string: bytes) -> bool:
    return _IS_JSON.match(string) is not None or b"```" in string


@functools.lru_cache(maxsize=4096)
def _level(*parts: _Entries) -> Level | None:
    return Level(frozenset().union(*parts)) if any(parts) else None


class Scope:
    """The paths into one part of a call: its request, its outputs or its tags."""

    def __init__(self, entries: Iterable[tuple[str, str]], holders: Sequence[str] = ()) -> None:
        self.entries = frozenset(entries)
        named = [(path, label) for path, label in self.entries if not path.startswith(ANYWHERE)]
        # A path starts at the top of the body, or at the top of each of its rows.
        self.top = Level(self.entries | {(f"{at}.{path}", label) for at in holders for path, label in named})


class FieldSearch:
    """Several paths, each with a label, which are looked for in one pass over a call.

    `rows_from` has the paths of lists that the user says hold rows. With `in_rows` the search is in stored
    rows: it has no limit, and `instances.email` also finds `email`, as splitting has removed `instances`.
    """

    def __init__(
        self, paths: Iterable[tuple[str, str]], rows_from: Iterable[str | None] = (), in_rows: bool = False
    ) -> None:
        request, outputs, tags = (set[tuple[str, str]]() for _ in range(3))
        for path, label in paths:
            path = path.casefold()
            # A request may itself have a field called `outputs` or `tags`, so it gets every path.
            request |= {(path, label), (path.removeprefix("request."), label)}
            for prefix, entries in (("outputs.", outputs), ("tags.", tags)):
                if path.startswith((prefix, ANYWHERE)):
                    entries.add((path.removeprefix(prefix), label))
        of_answers = _in_answers(outputs, request)
        self.answer = Scope(of_answers, _ANSWER_HOLDERS) if of_answers else None  # in place of `outputs`
        if in_rows and outputs:  # where nothing tells an LLM's answer from other outputs
            outputs |= _in_answers(outputs, set())
        declared = [path.casefold() for path in rows_from if path]
        scopes, self._in_rankings = [], {}
        for entries, side in ((request, REQUEST), (outputs, RESPONSE)):
            holders = [*HOLDERS[side], *declared, *(_ANSWER_HOLDERS if in_rows and side is RESPONSE else ())]
            if in_rows:
                entries |= _renamed(entries, [(holder, "") for holder in holders])
                if ranked := _renamed(entries, [(key.casefold(), "") for key in ANSWER_LISTS]):
                    self._in_rankings[side] = Scope(ranked)  # `items.sku` is `sku` in a ranking's row
                # A member that all rows share gets an underscore where a row has its own of that name.
                entries |= {(_underscored(path), label) for path, label in entries}
            scopes.append(Scope(entries, holders) if entries else None)
        (self.request, self.outputs), self._in_rows = scopes, in_rows
        self.tags = Scope(tags) if tags else None

    def find(self, call: Call) -> dict[str, list[Any]]:
        """Return the values that each path finds, by its label. Each item of a list counts as a value.

        Under UNREADABLE is any text that may hold such a field, and that redaction would replace whole.
        """
        found: dict[str, list[Any]] = defaultdict(list)

        def note(labels: list[str], value: Raw) -> Raw:
            walk.spend(2 + len(value) // 4)
            with suppress(msgspec.ValidationError):  # an integer of thousands of digits
                for label in labels:
                    found[label] += flattened(decode_value(value))
            return value

        walk = Walk(note, math.inf if self._in_rows else MAX_RULE_STEPS)
        for scope, body, side in (
            (self.request, call.request, REQUEST),
            (self.answer if call.outputs.is_answer else self.outputs, call.outputs, RESPONSE),
        ):
            if scope:
                walk.replace(body.members, scope, b"[" * (call.states_batch_size and not self._in_rows))
                # In a row, a batch's list has become an object. That counts if the row lacks the field.
                if self._in_rows and not found and (call.states_batch_size or has_candidates(call)):
                    walk.replace(body.members, scope, b"[{")
                may_be_ranked = call.batch_size or RANK in call.outputs.members
                if side in self._in_rankings and may_be_ranked and not found:
                    walk.replace(body.members, self._in_rankings[side])
                if self._in_rows:
                    texts = scalar(body.members.get(side.nameless), MAX_MESSAGE_BYTES), call.error, call.route
                    walk.unreadable += filter(
                        scope.top.is_named_in, (text.encode() for text in texts if type(text) is str)
                    )
        if self.tags and call.tags:
            walk.replace(call.tags, self.tags)
        return found | {UNREADABLE: walk.unreadable} if walk.unreadable else found


@functools.lru_cache(maxsize=256)
def _search_of(path: str, rows_from: str | None) -> FieldSearch:
    return FieldSearch([(path, path)], [rows_from])


def _underscored(path: str) -> str:
    """Return the path with an underscore after its first name: `user.id` becomes `user_.id`."""
    return re.sub(r"[^.*](?=\.|$)", r"\g<0>_", path, count=1)


def _in_answers(outputs: set[tuple[str, str]], request: set[tuple[str, str]]) -> set[tuple[str, str]]:
    """Return the paths for an LLM's answer, whose members have other names than the provider gave them.

    A path finds each member that was taken from it or from below it. The request's paths apply in `extra`,
    where an answer may repeat the request.
    """
    found = outputs | {(f"extra.{path}", label) for path, label in request}
    for path, label in outputs:
        for name, tail in _SOURCE_TAILS:
            if (rest := path.removeprefix(ANYWHERE) + ".").startswith(tail):
                found.add((f"{name}.{rest[len(tail) :]}".rstrip("."), label))
            elif tail.startswith(rest) and path not in llm.SOURCES:
                found.add((name, label))
    # A completion has its content as `text` too.
    return found | _renamed(found, [("content", "text")])


def _renamed(entries: set[tuple[str, str]], prefixes: list[tuple[str, str]]) -> set[tuple[str, str]]:
    """Return the paths that begin with the first of a pair of prefixes, with the second in its place."""
    renamed = {
        ((new + rest[len(old) :]).strip("."), label)
        for path, label in entries
        for old, new in prefixes
        if ((rest := path.removeprefix(ANYWHERE)) + ".").startswith(old + ".")
    }
    return {(path, label) for path, label in renamed if path}


class Walk:
    """One pass over the parts of a call. What holds no match is not parsed, and keeps its original text.

    `change` gets the labels of the paths that match, and the value. It returns a new one, or None to drop it.
    """

    def __init__(
        self, change: Callable[[list[str], Raw], Raw | None], max_steps: float = MAX_RULE_STEPS
    ) -> None:
        self._change, self._steps_left = change, max_steps
        self.unreadable: list[bytes] = []  # what may hold a match but can't be parsed, and was replaced whole

    def spend(self, steps: int) -> None:
        """Count work against the limit, so that one call can't hold up a worker."""
        self._steps_left -= steps
        if self._steps_left < 0:
            raise PastLimit(f"following the model's paths is past the limit of {MAX_RULE_STEPS} steps")

    def replace(self, members: Members, scope: Scope, row_types: bytes = b"") -> Members:
        """Return the members with every match changed.

        The paths also start in each member whose first byte is in `row_types`, as in the lists of a batch.
        """
        self.spend(len(members) // 2)
        return self._object(dict(members), scope.top, scope.entries, row_types) or {}

    def _object(
        self,
        members: Members,
        level: Level,
        in_rows: _Entries = frozenset(),
        row_types: bytes = b"",
        is_split: bool = False,
    ) -> Members | None:
        """Change an object in place. Return None if it is a tensor that is dropped."""
        keys = set(members) if level.anywhere or row_types else members.keys() - level.unrelated
        if (described := self._columns(members, level, is_split)) is None:
            return None
        keys.difference_update(described)
        self.spend(len(members) // 4)
        for key in keys:
            value: Raw | None = members[key]
            labels, below = level.step(key) or ([], frozenset())
            if below or level.anywhere or row_types:
                rows = in_rows if first_byte(members[key]) in row_types else frozenset()
                if inner := _level(below, level.anywhere, rows):
                    value = self._inside(members[key], inner, key == SPLIT)
                self.spend(1)
            if value is not None and labels:
                value = self._change(labels, value)
            if value is None:
                del members[key]
            else:
                members[key] = value
        return members

    def _columns(self, members: Members, level: Level, is_split: bool = False) -> Sequence[str] | None:
        """Change a tensor or a table in place. Return the keys that only describe it, or None to drop it."""
        if "data" in members and (name := tensor_name(members)) is not None:
            if (data := self._named(name, members["data"], level)) is None:
                return None
            if data is not members["data"]:
                members["data"], members["datatype"] = data, _BYTES
            return DESCRIPTION
        if "data" in members and (names := column_names(members, is_split)):
            self._table(members, names, level, "columns", "data")
        elif not HEADERS.isdisjoint(members):
            self._other_table(members, level)
        return ()

    def _named(self, name: str, value: Raw, level: Level) -> Raw | None:
        """Change a value whose name is not its key: a tensor's data, or a cell of a table."""
        labels, below = level.step(name) or ([], frozenset())
        kept = self._inside(value, inner) if below and (inner := _level(below)) else value
        return self._change(labels, kept) if kept is not None and labels else kept

    def _other_table(self, members: Members, level: Level) -> None:
        for header in sorted(HEADERS.intersection(members)):
            if first_byte(members[header]) != LIST or not level.may_match(bytes(members[header])):
                continue
            # pandas has names of several levels, and any of them finds the column.
            parts = [list(map(str, flattened(name))) for name in decode_value(members[header])]
            names = [next(filter(level.step, own), ".".join(own)) for own in parts]
            self.spend(len(names))
            if not any(map(level.step, names)):
                continue
            if "tensor" in members:  # Seldon's, whose values are flat
                self.unreadable.append(bytes(members["tensor"]))
                members["tensor"] = _PLACEHOLDER
            for key in (key for key in _CELLS if key in members and first_byte(members[key]) == LIST):
                cells = decode_items(members[key])
                if is_one_row := len(cells) == len(names) and first_byte(cells[0]) not in (LIST, OBJECT):
                    members[key] = raw([members[key]])
                self._table(members, names, level, header, key)
                if is_one_row:
                    [members[key]] = decode_items(members[key])

    def _table(self, members: Members, names: list[str], level: Level, header: str, key: str) -> None:
        if not (columns := [at for at, name in enumerate(names) if level.step(name)]):
            return
        rows, dropped = decode_items(members[key]), set()
        self.spend(len(rows) * (2 + len(columns) + len(names) // 8))
        for number, row in enumerate(rows):
            cells: list[Raw | None] = [*decode_items(row)] if first_byte(row) == LIST else []
            if first_byte(row) == OBJECT:
                rows[number] = self._inside(row, level) or _NULL
            elif len(cells) != len(names):  # no telling which cell is which
                self.unreadable.append(bytes(row))
                rows[number] = _NULL
            else:
                for at in columns:
                    cells[at] = self._named(names[at], cells[at] or _NULL, level)
                    if cells[at] is None:
                        dropped.add(at)
                rows[number] = raw([cell for cell in cells if cell is not None] if dropped else cells)
        members[key] = raw(rows)
        if dropped:
            members[header] = raw([name for at, name in enumerate(names) if at not in dropped])

    def _inside(self, value: Raw, level: Level, is_split: bool = False) -> Raw | None:
        """Follow the paths into a value. A list takes no step of a path: each of its items is searched."""
        if (first := first_byte(value)) == STRING:
            return self._inside_text(value, level)
        if first not in (OBJECT, LIST):
            return value
        self.spend(1 + len(value) // 1024)
        # JSON, XML and forms each have one of these characters, perhaps escaped. A list of numbers has none.
        text = bytes(value)
        if not (any(map(text.__contains__, b"{<=\\")) and level.may_match(text)):
            return value
        if first == OBJECT:
            members = decode_members(value)
            self.spend(3)
            kept = self._object(members, level, is_split=is_split)
            return None if kept is None else raw(kept)
        items = decode_items(value)
        self.spend(2 + len(items))
        return raw([left for item in items if (left := self._inside(item, level)) is not None])

    def _inside_text(self, value: Raw, level: Level) -> Raw:
        """Follow the paths into a string that is JSON, or has some in Markdown's fences.

        XML, a form or broken JSON that may hold such a field is replaced whole.
        """
        string = bytes(value)
        is_xml_or_form = _IS_XML_OR_FORM.match(string)
        if not ((is_xml_or_form or _may_hold_json(string)) and level.may_match(string)):
            return value
        self.spend(12 + len(value) // 32)
        text = msgspec.json.decode(value, type=str).encode()
        # Splitting gives prose, an opening fence, JSON and a closing fence, in turns.
        pieces = [b"", b"", text] if _IS_JSON.match(string) else _FENCED_JSON.split(text)
        is_unreadable, is_changed = bool(is_xml_or_form and named_values(text, level.names)), False
        try:
            for at in range(2, len(pieces), 4):
                self.spend(12)
                inner = Raw(sound_json(pieces[at].rstrip())[0])
                if (kept := self._inside(inner, level)) is not inner:
                    pieces[at], is_changed = bytes(kept or _NULL), True
        except msgspec.DecodeError:
            folded = text.decode().casefold()
            if any(name + quote in folded for name in level.names for quote in ('"', "'", '\\"')):
                is_unreadable = True
        except (PastLimit, RecursionError):
            self.spend(0)  # which raises again if it was the limit of steps
            is_unreadable = True
        if is_unreadable:
            self.unreadable.append(text)
            return _PLACEHOLDER
        return raw(b"".join(pieces).decode()) if is_changed else value
