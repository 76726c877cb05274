"""Reads a log line of any layout as rows in the envelope's shape.

A line of the mly or the rows layout is flat: the request's members, then ours. Their order nearly always
tells which is which. Where it would mislead, the line's commit has a note.
"""

import functools
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from inferlog.schemas.calls.times import EPOCH
from inferlog.schemas.files.line_notes import OUTPUT, ROLES, Note
from inferlog.schemas.limits import MAX_ROWS

Row = dict[str, Any]
_OUR_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3}\+00")
_ROLE_KEYS = {role: key for key, role in ROLES.items()}
_ENVELOPE_KEYS = _ROLE_KEYS | {"d": "eval_duration_us", "i": "id"}
# What can follow the outputs, from the last to the first, and the types that it has.
_ENDINGS = {"s": (int, float), "v": (str, int), "i": (str, int), "b": (int,), "r": (int,)}
_INT_DIGITS = 400  # Python refuses to convert a few thousand
_decode = msgspec.json.Decoder(Row).decode


def _float(text: str) -> float | msgspec.Raw:
    return msgspec.Raw(text.encode()) if abs(float(text)) == float("inf") else float(text)


def _integer(text: str) -> int | msgspec.Raw:
    return msgspec.Raw(text.encode()) if len(text) > _INT_DIGITS else int(text)


def decode_line(line: bytes) -> Row:
    """A request may spell a number that no double holds. It stays as it was spelled."""
    try:
        return _decode(line)
    except msgspec.ValidationError:
        if not line.startswith(b"{"):
            raise
    try:
        return dict(json.loads(line, parse_float=_float, parse_int=_integer))
    except ValueError as error:
        raise msgspec.DecodeError(str(error)) from None


def is_flat(members: Row) -> bool:
    """A flat line has either our `timestamp` or the request's."""
    return "timestamp" in members


@functools.lru_cache(maxsize=4096)
def roles_by_order(keys: tuple[str, ...], start: int | None = None) -> str:
    """A letter for each member after the request. They begin at our timestamp, unless `start` is given."""

    def plays(at: int, role: str) -> bool:
        key, plain = keys[at], _ROLE_KEYS[role]
        return key.rstrip("_") == plain and (key == plain or key[:-1] in keys[:at])

    if start is None:
        start = keys.index("timestamp")
        start -= start > 0 and plays(start - 1, "d")
    first, last, end = "", "", len(keys)
    for role in "dth":
        if start < end and plays(start, role):
            first, start = first + role, start + 1
    for role in _ENDINGS:
        if start < end and plays(end - 1, role):
            last, end = role + last, end - 1
    return first + OUTPUT * (end - start) + last


@dataclass
class LineReader:
    """Reads the lines of one file."""

    id_prefix: str  # of calls that have no id; the number of the call's first line follows
    times: range  # that the file's calls lie in
    known_outputs: Collection[str] = ()
    unsure: int = 0  # lines that needed a note and are older than notes

    def rows(self, members: Row, number: int, note: Note | None) -> list[Row]:
        if not is_flat(members):
            return [members | {"time": datetime.fromisoformat(members["time"])}]
        note = note or self.note(members)
        call: Row = {"request": {}, "outputs": {}}
        keys = list(members)
        cut = len(keys) - len(note.roles)
        request = call["request"] = {key: members[key] for key in keys[:cut]}
        for key, role in zip(keys[cut:], note.roles, strict=True):
            if role == OUTPUT:
                call["outputs"][_own_name(key, request, call["outputs"])] = members[key]
            elif role != "t":
                call[_ENVELOPE_KEYS[role]] = members[key]
        call["time"] = EPOCH + timedelta(milliseconds=note.time_ms)
        if "id" not in call:
            call["id"] = f"{self.id_prefix}{number - call.get('row', 0) if note.call is None else note.call}"
        if "row" not in call:
            return _spread(call)
        if type(request.get("batch_size")) is int:
            call.setdefault("batch_size", request["batch_size"])
        return [call]

    def note(self, members: Row) -> Note:
        """What the order of a flat line's members says."""
        keys, stamp = tuple(members), members["timestamp"]
        if type(stamp) is str and _OUR_TIME.fullmatch(stamp) and (ms := self._within(stamp)) is not None:
            roles = roles_by_order(keys)
        else:
            self.unsure += 1
            ms = self._within(stamp) or self.times.start
            roles = roles_by_order(keys, self._start_of_ours(keys))
        if any(
            type(members[key]) not in _ENDINGS[role]
            for key, role in zip(reversed(keys), reversed(roles), strict=False)
            if role in _ENDINGS
        ):
            roles = "".join(
                role if role not in _ENDINGS or type(members[key]) in _ENDINGS[role] else OUTPUT
                for key, role in zip(keys[-len(roles) :], roles, strict=True)
            )
        return Note(roles, ms)

    def _within(self, stamp: Any) -> int | None:
        try:
            moment = datetime.fromisoformat(stamp)
        except (TypeError, ValueError):
            return None
        ms = (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) // timedelta(milliseconds=1)
        return ms if ms in self.times else None

    def _start_of_ours(self, keys: tuple[str, ...]) -> int:
        """In a line whose timestamp is the request's own."""
        after = keys.index("timestamp") + 1
        for at, key in enumerate(keys[after:], after):
            displaced = key.endswith("_") and key[:-1] in keys[:at]
            if displaced or key in ("eval_duration", "dict_hash") or key in self.known_outputs:
                return at
        return len(keys) - len(roles_by_order(keys, after).lstrip(OUTPUT))


def _own_name(key: str, request: Row, outputs: Row) -> str:
    """An output's name, without the underscores that it got because its key was taken."""
    name = key
    while name.endswith("_") and (name[:-1] in request or name.rstrip("_") in ROLES):
        name = name[:-1]
    return key if name in outputs else name


def _spread(call: Row) -> list[Row]:
    """The rows of a line in the mly layout, where a batch has a list per member."""
    request, outputs = call["request"], call["outputs"]
    if "batch_size" not in call and "batch_size" not in request:
        return [call | {"row": 0}]
    outputs = {name: _output_rows(value) for name, value in outputs.items()}
    lengths = {len(rows) for rows in outputs.values()}
    size = call.get("batch_size", request.get("batch_size"))
    if "batch_size" in call:
        agreed = lengths <= {1, size}
    else:  # a request's own batch_size can mean anything, so the lists must bear it out
        lengths = lengths or {len(value) for value in request.values() if type(value) is list}
        agreed = type(size) is int and size in lengths and (not outputs or lengths <= {1, size})
    if not (agreed and 1 <= size <= MAX_ROWS):
        whole = {name: rows[0] if len(rows) == 1 else rows for name, rows in outputs.items()}
        return [call | {"row": 0, "outputs": whole}]

    def dealt(members: Row) -> Iterator[Row]:
        lists = {key: value for key, value in _lists_of_rows(members) if len(value) in (1, size)}
        for row in range(size):
            yield members | {key: value[row % len(value)] for key, value in lists.items()}

    return [
        call | {"row": row, "batch_size": size, "request": asked, "outputs": answered}
        for row, (asked, answered) in enumerate(zip(dealt(request), dealt(outputs), strict=True))
    ]


def _lists_of_rows(members: Row) -> Iterator[tuple[str, list[Any]]]:
    """A data frame's parts and a list of tensors make sense only whole."""
    is_frame = type(members.get("columns")) is list and type(members.get("data")) is list
    for key, value in members.items():
        if type(value) is list and not (is_frame and key in ("columns", "data", "index")):
            first = value[0] if value else None
            if not (type(first) is dict and {"name", "shape", "data"} <= first.keys()):
                yield key, value


def _output_rows(value: Any) -> list[Any]:
    if type(value) is not list:
        return [value]
    wrapped = all(type(row) is dict and row.keys() == {"output"} for row in value)
    return [row["output"] for row in value] if wrapped else value
