"""Reads a log line of any layout as rows in the envelope's shape.

A line of the mly or the rows layout is flat: the request's members, then ours. Their order nearly always
tells which is which. Where it would mislead, the line's commit has a note.
"""

import functools
import itertools
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import UNSET, Raw
from msgspec.structs import replace

from inferlog.schemas.calls.body import (
    LIST,
    REQUEST,
    RESPONSE,
    Body,
    Members,
    Rows,
    Side,
    decode_items,
    decode_members,
    encode,
    first_byte,
    holds_object,
    raw,
    scalar,
    without,
)
from inferlog.schemas.calls.call import Call
from inferlog.schemas.calls.decoding import take_answer
from inferlog.schemas.calls.protocols import MARKS, splits
from inferlog.schemas.calls.protocols.llm import ANSWER_KEYS
from inferlog.schemas.calls.rows import forms_of, rows
from inferlog.schemas.calls.times import moment_of, parse_moment, parse_time
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.line_notes import NO_HINTS, NOTED_ROLES, OUTCOME_KEYS, OUTPUT, ROLES, Hints, Note

Row = dict[str, Any]

_OUR_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3}\+00")
_ROLE_KEYS = {role: key for key, role in NOTED_ROLES.items()}
_ROW_KEYS = _ROLE_KEYS | {"d": "eval_duration_us", "i": "id"}
# What can follow the outputs, from the last to the first, and the types that it has.
_ENDINGS = {"s": (int, float), "v": (str, int), "i": (str, int), "b": (int,), "r": (int,)}
_OUTCOME_ROLES = [ROLES[key] for key in reversed(OUTCOME_KEYS)]
_INT_DIGITS = 400  # Python refuses to convert a few thousand
_MAX_REPEATED_BYTES = 2**28  # a line whose rows would repeat more than this stays one row
_decode = msgspec.json.Decoder(Row).decode


def _float(text: str) -> float | Raw:
    return Raw(text.encode()) if abs(float(text)) == float("inf") else float(text)


def _integer(text: str) -> int | Raw:
    return Raw(text.encode()) if len(text) > _INT_DIGITS else int(text)


def decode_line(line: bytes) -> Row:
    """Decode a JSON object. A number that no double holds stays raw JSON."""
    try:
        return _decode(line)
    except msgspec.ValidationError:
        if not line.startswith(b"{"):
            raise
    try:
        return dict(json.loads(line, parse_float=_float, parse_int=_integer))
    except ValueError as error:
        raise msgspec.DecodeError(str(error)) from None


def is_flat(members: Collection[str]) -> bool:
    """Return whether a line with these keys is flat. Such a line has our `timestamp` or the request's."""
    return "timestamp" in members


@functools.lru_cache(maxsize=4096)
def roles_by_order(keys: tuple[str, ...], start: int | None = None) -> str:
    """Return a letter for each member after the request. They begin at our timestamp, or else at `start`."""

    def plays(at: int, role: str) -> bool:
        key, plain = keys[at], _ROLE_KEYS[role]
        return key.rstrip("_") == plain and (key == plain or key[:-1] in keys[:at])

    def ending(roles: Collection[str], end: int) -> str:
        found = ""
        for role in roles:
            if first < end - len(found) and plays(end - len(found) - 1, role):
                found = role + found
        return found

    if start is None:
        start = keys.index("timestamp")
        start -= start > 0 and plays(start - 1, "d")
    before = ""
    for role in "dth":
        if start + len(before) < len(keys) and plays(start + len(before), role):
            before += role
    first = start + len(before)
    outcome = ending(_OUTCOME_ROLES, len(keys))
    after = ending(_ENDINGS, len(keys) - len(outcome))
    after += outcome if after else ""  # straight after the outputs, an `error` is an output
    return before + OUTPUT * (len(keys) - first - len(after)) + after


@dataclass
class LineReader:
    """Reads the lines of one file."""

    id_prefix: str  # of calls that have no id; the number of the call's first line follows
    times: range  # that the file's calls lie in
    known_outputs: Collection[str] = ()
    unsure: int = 0  # lines that needed a note and are older than notes

    def rows(self, line: bytes, number: int, note: Note | None) -> list[Row]:
        """Return the rows of the line that has this number in its file."""
        return list(map(with_answer, self._rows(line, number, note)))

    def _rows(self, line: bytes, number: int, note: Note | None) -> list[Row]:
        members = decode_members(line)
        if not is_flat(members):
            row = decode_line(line)
            return [row | {"time": parse_moment(row["time"])}]
        note = note or self.note(members)
        request, outputs, fields = flat_parts(members, note.roles)
        fields["time"] = moment_of(note.time_ms)
        if "id" not in fields:
            fields["id"] = (
                f"{self.id_prefix}{number - fields.get('row', 0) if note.call is None else note.call}"
            )
        size = fields.pop("batch_size", None)
        if "row" not in fields:
            return [row | fields for row in _mly_rows(request, outputs, size, note.hints)]
        size = scalar(request.get("batch_size")) if size is None else size
        size = size if note.hints.batch_size is UNSET else note.hints.batch_size
        row = fields | decode_line(encode({"request": request, "outputs": outputs}))
        row |= {"batch_size": size} if type(size) is int else {}
        row |= {"form": decode_line(note.hints.form.encode())} if note.hints.form else {}
        # Before format version 3, this layout split the bodies of captured calls but not those of events.
        is_event = "route" not in row and "http_status" not in row
        return [row] if note.hints.is_split else split_further(row, is_event)

    def note(self, members: Members) -> Note:
        """Return what the order of a flat line's members says."""
        keys, stamp = tuple(members), scalar(members["timestamp"])
        if (ms := self._within(stamp)) is not None and _OUR_TIME.fullmatch(stamp):
            roles = roles_by_order(keys)
        else:
            self.unsure += 1
            ms, roles = ms or self.times.start, roles_by_order(keys, self._start_of_ours(keys))
        checked = (  # the first release let an output have one of our keys
            OUTPUT if role in _ENDINGS and type(scalar(members[key], 2**25)) not in _ENDINGS[role] else role
            for key, role in zip(keys[len(keys) - len(roles) :], roles, strict=True)
        )
        return Note("".join(checked), ms)

    def _within(self, stamp: Any) -> int | None:
        with suppress(DataError):
            if type(stamp) is str and (ms := parse_time(stamp)) in self.times:
                return ms
        return None

    def _start_of_ours(self, keys: tuple[str, ...]) -> int:
        """Guess where our members begin in a line whose timestamp is the request's own."""
        after = keys.index("timestamp") + 1
        for at, key in enumerate(keys[after:], after):
            displaced = key.endswith("_") and key[:-1] in keys[:at]
            if displaced or key in ("eval_duration", "dict_hash") or key in self.known_outputs:
                return at
        return len(keys) - len(roles_by_order(keys, after).lstrip(OUTPUT))


def flat_parts(members: Members, roles: str) -> tuple[Members, Members, Row]:
    """Return a flat line's request, its outputs, and our own members under the names that a row has."""
    keys = list(members)
    request = {key: members[key] for key in keys[: len(keys) - len(roles)]}
    outputs: Members = {}
    fields = {}
    for key, role in zip(keys[len(request) :], roles, strict=True):
        if role == OUTPUT:
            name = key  # which has underscores added if it was taken
            while name.endswith("_") and (name[:-1] in request or name.rstrip("_") in ROLES):
                name = name[:-1]
            outputs[key if name in outputs else name] = members[key]
        elif role != "t":
            fields[_ROW_KEYS[role]] = members[key]
    return request, outputs, decode_line(encode(fields))


def with_answer(row: Row) -> Row:
    """Return the row with an LLM's answer in the one form. Older lines may have it as it was sent."""
    outputs = row.get("outputs")
    if type(outputs) is not dict or (ANSWER_KEYS.isdisjoint(outputs) and RESPONSE.nameless not in outputs):
        return row
    ours = {key: outputs[key] for key in outputs.keys() & {"first_token_us"}}
    bodies = row.get("request", {}), without(outputs, *ours)
    request, answer = (Body(decode_members(encode(body))) for body in bodies)
    call = Call(request=request, outputs=answer, model_version=row.get("model_version"))
    with suppress(DataError):
        if take_answer(call) and RESPONSE.nameless not in call.outputs.members:
            return _told_by_answer(call) | row | {"outputs": decode_line(encode(call.outputs.members)) | ours}
    return row


def _told_by_answer(call: Call) -> Row:
    told = {"response_id": call.response_id, "model_version": call.model_version, "error": call.error}
    return {name: value for name, value in told.items() if value is not None}


def split_further(row: Row, is_whole: bool) -> list[Row]:
    """Finish splitting a row from before format version 3, which may hold a whole data frame or its like.

    A list without names, as in {"instances": [1, 2]}, could be one row's vector just as well. It is split
    only if the caller knows that the row `is_whole`.
    """
    asked, answered = row.get("request", {}), row.get("outputs", {})
    if MARKS[REQUEST].isdisjoint(asked) and MARKS[RESPONSE].isdisjoint(answered):
        return [row]
    request, outputs = Body(decode_members(encode(asked))), Body(decode_members(encode(answered)))

    def own_part(body: Body, side: Side, size: int) -> Any:
        """The body was either repeated in each row of the batch, or holds this row's item under its key."""
        for split in splits(body, side, Body({})):
            if not split.is_nameless and (split.count == size or (split.is_guess and split.count == 1)):
                return next(itertools.islice(split.each(), row["row"] % split.count, None))
        return body.members

    with suppress(DataError, msgspec.DecodeError):
        if size := row.get("batch_size"):
            parts = {
                "request": own_part(request, REQUEST, size),
                "outputs": own_part(outputs, RESPONSE, size),
            }
            return [row | decode_line(encode(parts))]
        if is_whole or not any(split.is_nameless for split in splits(request, REQUEST, outputs)):
            of_the_call = without(row, "row", "request", "outputs")
            return [one | of_the_call for one in _mly_rows(request.members, outputs.members, None, NO_HINTS)]
    return [row]


def _mly_rows(request: Members, outputs: Members, size: int | None, hints: Hints) -> Iterator[Row]:
    """Make the call that a line of the mly layout was written from, and split it as the other layouts do."""
    call = Call(
        request=Body(request), outputs=Body(outputs), rows_from=hints.rows_from, is_captured=hints.is_split
    )
    call.request.form = decode_line(hints.form.encode()) if hints.form else {}
    if not hints.is_split:
        call.batch_size = size if hints.batch_size is UNSET else hints.batch_size
        is_batch, empty = size is not None or "batch_size" in request, dict.fromkeys(hints.empty, Raw(b"[]"))
        tensors = {name: _tensor(value, is_batch, name in hints.one_row) for name, value in outputs.items()}
        call.outputs.members = (
            tensors if is_batch else outputs
        ) | empty  # a single call's answer is as it came
        with suppress(DataError):
            take_answer(call)
        if not call.outputs.is_answer:
            call.outputs.members = tensors | empty
    elif outputs and hints.batch_size and hints.batch_size > 1:
        columns: dict[str, Any] = {name: _unwrapped(decode_items(value)) for name, value in outputs.items()}
        call.outputs.rows = Rows(hints.batch_size, columns=columns)
    elif outputs:
        call.outputs.rows = Rows(1, outputs)
    try:
        (found := rows(call)).check_size(0, _MAX_REPEATED_BYTES)
        requests, results, size = found
    except (DataError, msgspec.DecodeError):  # past a limit, for which the other layouts make a dead letter
        requests, results, size = Rows(1, request), Rows(1, outputs), None
    # Decoded together, so that what the rows share is decoded once.
    parts = decode_line(encode({"sides": [replace(one, form={}) for one in (requests, results)]}))
    pairs = zip(*(Rows(**one).each() for one in parts["sides"]), strict=True)
    shared = _told_by_answer(call) | ({"batch_size": size} if size else {})
    first, other = (
        shared | ({"form": decode_line(bytes(one))} if one else {}) for one in forms_of(call, requests)
    )
    for number, (asked, answered) in enumerate(pairs):
        yield {"row": number, "request": asked, "outputs": answered} | (other if number else first)


def _tensor(value: Raw, is_batch: bool, is_one_row: bool) -> Raw:
    """Undo the mly layout's reshaping of an event's output."""
    if first_byte(value) != LIST:
        return value
    items = decode_items(value)
    if holds_object(value):
        return raw(_unwrapped(items)) if is_batch else value
    are_lists = all(first_byte(item) == LIST for item in items)
    if not is_batch:
        return raw([[value]]) if are_lists or is_one_row or len(items) == 1 else value
    if are_lists:
        return raw([[item] for item in items])
    return items[0] if len(items) == 1 else value


def _unwrapped(items: list[Raw]) -> list[Raw]:
    """In a batch, a row that is a list is written as {"output": row}."""
    with suppress(msgspec.ValidationError):
        rows = [one.output for one in _decode_wrapped(encode(items))]
        if any(first_byte(row) == LIST for row in rows):
            return rows
    return items


class _Wrapped(msgspec.Struct, forbid_unknown_fields=True):
    output: Raw


_decode_wrapped = msgspec.json.Decoder(list[_Wrapped]).decode
