"""The mly layout: one flat line for a whole call, in which a batch has a list for each output.

A call is a batch if the event or its request has a top-level `batch_size`, or if an output has as many rows
as the request's form. The request keeps its original text, except that line breaks become spaces. An output
with no rows is left out.

The format is that of viant/mly's stream logger, with these corrections. `batch_size` and `timestamp` count
only as top-level keys of the request. Ragged and empty rows are written as they are. A number such as 1e+9999
becomes null.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import UNSET, Raw
from msgspec.structs import replace

from inferlog.agents.logs.layouts.flat import TIMESTAMPS, check_cells, flat_line, row_lines
from inferlog.agents.logs.layouts.lines import Lines
from inferlog.schemas.calls.body import (
    LIST,
    REQUEST,
    STRING,
    Absent,
    Body,
    Members,
    as_members,
    decode_items,
    decode_members,
    decode_value,
    encode,
    first_byte,
    holds_object,
    key_refuser,
    scalar,
)
from inferlog.schemas.calls.call import Call, tag_texts
from inferlog.schemas.calls.decoding import Outcome, request_body
from inferlog.schemas.calls.protocols import MARKS, splits
from inferlog.schemas.calls.rows import CallRows, only_row, rows, unpack_tensors
from inferlog.schemas.calls.tensors import array_text
from inferlog.schemas.errors import Rejected
from inferlog.schemas.files.line_notes import OUTCOME_KEYS, OUTPUT, ROLES, Hints, Note
from inferlog.schemas.json_text import PastLimit, on_one_line
from inferlog.schemas.limits import MAX_OUTPUT_ROWS
from inferlog.schemas.messages.event import Event, Scalar
from inferlog.schemas.tensor import Packed, unpack

LONG = 128  # bytes; a shorter tensor is quicker to parse than to reshape as text
_decode = msgspec.json.Decoder().decode


def mly_lines(call: Call) -> Lines:
    """Write any call in the mly layout. The request stays whole, so a reader splits it again with `rows`.

    A ranking that a reader could not pair again is written in the rows layout: one whose ids were redacted,
    and a captured one, whose answer this layout doesn't keep whole.
    """
    if call.request.rows:
        return row_lines(call)
    if not call.has_response:
        outputs, batch_size, hints = _event_outputs(call)
    elif (found := rows(call)).outputs.is_paired:
        return row_lines(call)
    else:
        outputs, batch_size, hints = _captured_outputs(call, found)
    if call.request.form:
        hints = replace(hints, form=encode(dict(call.request.form)).decode())
    line, note = flat_line(call, call.request.members, outputs, batch_size, hints)
    return Lines(line, 1, [note])


def _event_outputs(call: Call) -> tuple[dict[str, Any], int | None, Hints]:
    unpack_tensors(call.outputs)
    size, is_batch = call.batch_size, call.states_batch_size
    try:
        outputs = _shaped_outputs(call.outputs, is_batch)
    except Rejected:
        if not (size := rows(call).batch_size):  # the request's own form may show that it is a batch
            raise
        outputs = _shaped_outputs(call.outputs, is_batch := True)
    shown = scalar(call.request.members["batch_size"]) if "batch_size" in call.request.members else size
    is_hidden = size != call.batch_size or (size is not None and shown != size)
    hints = Hints(
        batch_size=call.batch_size if is_hidden else UNSET,
        rows_from=call.rows_from,
        empty=tuple(name for name, value in outputs.items() if value is UNSET),
        one_row=() if is_batch else misleading_outputs(call.request, call.outputs.members, call.rows_from),
    )
    return {name: value for name, value in outputs.items() if value is not UNSET}, size, hints


def _captured_outputs(call: Call, found: CallRows) -> tuple[dict[str, Any], int | None, Hints]:
    _, outputs, batch_size = found
    hints = Hints(is_split=True, batch_size=batch_size, rows_from=call.rows_from)
    check_cells(outputs.count * (len(outputs.columns) + len(outputs.shared)))
    each = list(map(as_members, outputs.each()))
    if len(each) == 1:
        return each[0], batch_size, hints
    names = dict.fromkeys(name for row in each for name in row)
    check_cells(len(each) * len(names))
    columns = {name: [row.get(name) for row in each] for name in names}
    for name, column in columns.items():
        if any(encode(value)[0] == LIST for value in column):
            columns[name] = [{"output": value} for value in column]
    return columns, batch_size, hints


def misleading_outputs(request: Body, outputs: Members, rows_from: str | None) -> tuple[str, ...]:
    """Return the names of a single call's outputs whose one row could be misread as several.

    The line has [[0.1, 0.9]] as [0.1, 0.9], which beside a request of two rows reads as a value for each.
    """
    counts = {one.count for one in splits(request, REQUEST, Body(outputs), rows_from)} - {1}
    changed = {name: only_row(value) for name, value in outputs.items() if counts}
    lists = {
        name: row for name, row in changed.items() if row is not outputs[name] and first_byte(row) == LIST
    }
    return tuple(name for name, row in lists.items() if len(decode_items(row)) in counts)


def _shaped_outputs(outputs: Body, is_batch: bool) -> dict[str, Any]:
    shaped, count = {}, 0
    for name, value in outputs.members.items():
        if text := reshaped_text(bytes(value), is_batch) if len(value) > LONG else None:
            shaped[name] = text
        elif holds_object(value):
            shaped[name] = value
        else:
            try:
                tensor = _decode(value)
            except msgspec.ValidationError:
                # Some JSON writers spell infinity as 1e+9999. msgspec refuses that, and writes it as null.
                tensor = decode_value(value)
                outputs.non_finite += encode(tensor).count(b"null") - bytes(value).count(b"null")
            count += len(tensor) if is_batch and type(tensor) is list else 0
            if count > MAX_OUTPUT_ROWS:
                raise PastLimit(f"the outputs are past the limit of {MAX_OUTPUT_ROWS} rows together")
            shaped[name] = reshaped(tensor, value, is_batch)
    return shaped


def reshaped(tensor: Any, text: Raw | bytes, is_batch: bool) -> Any:
    """Return an output, decoded from this text, as the line has it, or UNSET if it has no rows."""
    if type(tensor) is not list:
        return [tensor] if is_batch else tensor
    if not tensor:
        return UNSET
    if list in (kinds := set(map(type, tensor))) and len(kinds) > 1:  # no tensor, so it stays as it is
        return Raw(on_one_line(bytes(text)))
    if list not in kinds:
        return tensor if is_batch or len(tensor) > 1 else tensor[0]
    has_one_value = set(map(len, tensor)) == {1}
    if is_batch:
        return [row[0] if has_one_value else {"output": row} for row in tensor]
    if len(tensor) > 1:
        raise Rejected("missing_batch_size", f"an output has {len(tensor)} rows, but there is no batch_size")
    return tensor[0][0] if has_one_value else tensor[0]


def reshaped_text(text: bytes, is_batch: bool) -> Raw | None:
    """Do what `reshaped` does without parsing, for a list or a matrix of finite numbers. Else return None."""
    if text[0] != LIST or ord('"') in text:
        return None
    text = text.replace(b" ", b"")
    # A positive exponent stays in, and so fails the comparisons: it could stand for infinity.
    skeleton = text.translate(None, b"0123456789.").replace(b"e-", b"").replace(b"-", b"")
    commas = skeleton.count(b",", 0, skeleton.find(b"]"))
    row = b"[" + b"," * commas + b"]"
    if skeleton == row:
        return Raw(text) if commas else None
    count = len(skeleton) // (len(row) + 1)
    if skeleton != b"[" + b",".join([row] * count) + b"]" or (count > 1 and not is_batch):
        return None
    inner = text[1:-1]
    if not commas:
        return Raw(b"[%b]" % inner.translate(None, b"[]")) if is_batch and b"[]" not in inner else None
    return Raw(b"[%b]" % inner.replace(b"[", b'{"output":[').replace(b"]", b"]}") if is_batch else inner)


# The fast path below writes the usual event, and a property test holds it to `mly_lines` byte for byte. It
# never parses the request: it only looks for keys that matter. Anything unusual is left to `mly_lines`.

Names = tuple[str, ...]

_BEFORE = ("eval_duration", "timestamp", "dict_hash")
_AFTER = ("batch_size", "event_id", "model_version", "sample_pct", *OUTCOME_KEYS)
OUR_KEYS = *_BEFORE, *_AFTER
_FIELD_NAME = re.compile(r'[^"\\\x00-\x1f]{1,200}')  # msgspec takes none that needs an escape
_SIGHTINGS, _MAX_WRITERS, _MAX_OUTPUTS = 32, 4096, 64
_NO_LINE, _NO_OUTCOME = (b"", None), (None, None, None, None)
_time_ms = attrgetter("time_ms")

_refuse_marks, _refuse_outcome_keys = key_refuser(MARKS[REQUEST]), key_refuser(OUTCOME_KEYS)
_decode_tensor = msgspec.json.Decoder(Scalar | list[Scalar | list[Scalar]] | Packed).decode


class FastWriter:
    """Writes the lines of events that have these outputs, in this order."""

    def __init__(self, names: Names) -> None:
        self.names = names
        keys = {f"key_{number}": key for number, key in enumerate((*_BEFORE, *names, *_AFTER))}
        self._roles = [OUTPUT if key in names else ROLES[key] for key in keys.values()]
        ours = [(field, Any, UNSET if key in names else None) for field, key in keys.items()]
        self._ours = msgspec.defstruct("Ours", ours, rename=keys, omit_defaults=True, gc=False)
        # Decoding a request as this struct picks out the two keys that it may have, and fails on any clash.
        clashes = {
            field: key for field, key in keys.items() if key not in ("timestamp", "batch_size", *OUTCOME_KEYS)
        }
        theirs: list[Any] = [("timestamp", Raw, None), ("batch_size", Raw, None)]
        struct = msgspec.defstruct(
            "Theirs", theirs + [(field, Absent, None) for field in clashes], rename=clashes, gc=False
        )
        self._find_keys: Any = msgspec.json.Decoder(struct).decode
        self._refuse_our_keys = key_refuser(keys.values())

    @staticmethod
    def suits(names: Names) -> bool:
        return all(name.rstrip("_") not in ROLES and _FIELD_NAME.fullmatch(name) for name in names)

    def is_plain(self, request: bytes) -> bool:
        """Return whether a request is an object on one line that has members, and no key that a line adds."""
        try:
            self._refuse_our_keys(request)
        except msgspec.DecodeError:
            return False
        return request[1] == STRING and not (10 in request or 13 in request)

    def simple_lines(
        self,
        events: Sequence[Event],
        requests: list[bytes],
        outputs: Iterable[Sequence[Any]],
        outcomes: Mapping[int, Outcome],
    ) -> list[bytes]:
        """Return a line, or nothing, for each event that has its `time_ms` and a request that `is_plain`.

        `outputs` has each output's decoded values, and `outcomes` is by an event's index. It works a member
        at a time for all events, so that most loops run in C.
        """
        columns: list[Iterable[Any]] = [
            [event.eval_duration_us for event in events],
            TIMESTAMPS.texts(map(_time_ms, events)),
            [event.dict_hash for event in events],
            *map(_bare_values, outputs),
            repeat(None),
            [event.id for event in events],
            [event.model_version for event in events],
            [None if event.sample_pct == 100.0 else event.sample_pct for event in events],
        ]
        if outcomes:
            each = (outcomes.get(at, _NO_OUTCOME) for at in range(len(events)))
            columns += zip(*map(_outcome_members, each), strict=True)
        pairs = zip(requests, map(encode, map(self._ours, *columns)), strict=True)
        lines = [b"".join((request[:-1], b",", tail[1:], b"\n")) for request, tail in pairs]
        for at in outcomes:
            if events[at].id is None:  # with no id between them, the outcome could be read as outputs
                lines[at] = b""
        return lines

    def line(
        self,
        event: Event,
        members: Raw | Members,
        outputs: Members,
        time_ms: int,
        pct: float,
        outcome: Outcome | None,
    ) -> tuple[bytes, Note | None]:
        """Return the line and its note, or no line. `members` is the request, as it came or as redacted."""
        request = encode(members)
        try:
            if request[:2] != b'{"' or 10 in request or 13 in request:
                body = request_body(Raw(request), needs_object=True)
                if body.non_finite or not body.members:
                    return _NO_LINE
                request = on_one_line(encode(body.text))
            found, batch_size, duration = self._find_keys(request), event.batch_size, event.eval_duration_us
            is_batch = batch_size is not None or found.batch_size is not None
            ours: list[Any] = [
                int(duration) if type(duration) is float else duration,
                None if found.timestamp else TIMESTAMPS.text(time_ms),
                event.dict_hash,
            ]
            shaped: Any
            has_list = False
            for value in outputs.values():
                if len(value) <= LONG or not (shaped := reshaped_text(bytes(value), is_batch)):
                    match _decode_tensor(value):
                        case [[number]] if not is_batch:
                            ours.append(number)
                            continue
                        case Packed() as packed:
                            text = array_text(unpack(packed.dtype, packed.shape, packed.base64))
                            if text.find(b"null") >= 0:  # the plain writer counts such values
                                return _NO_LINE
                            shaped = len(text) > LONG and reshaped_text(text, is_batch)
                            shaped = shaped or reshaped(_decode_tensor(text), text, is_batch)
                        case tensor:
                            shaped = reshaped(tensor, value, is_batch)
                if shaped is UNSET:
                    return _NO_LINE
                ours.append(shaped)
                has_list = has_list or not is_batch
            if has_list and _is_misleading(request, outputs):
                return _NO_LINE
            if outcome:
                _refuse_outcome_keys(request)
        except (msgspec.DecodeError, Rejected):
            return _NO_LINE
        if batch_size is not None and found.batch_size:
            if bytes(found.batch_size) != b"%d" % batch_size:
                return _NO_LINE
            batch_size = None
        ours += batch_size, event.id, event.model_version, pct if pct < 100.0 else None
        if outcome:
            if event.id is None:
                return _NO_LINE
            ours += _outcome_members(outcome)
        tail = encode(self._ours(*ours))
        line = b"".join((request[:-1], b",", tail[1:], b"\n"))
        if not found.timestamp:
            return line, None
        if tail == b"{}":
            return _NO_LINE
        roles = [
            role for role, one in zip(self._roles, ours, strict=False) if one is not None or role == OUTPUT
        ]
        return line, Note("".join(roles), time_ms)


def _bare_values(values: Sequence[Any]) -> Sequence[Any]:
    """Return each of an output's values, as 0.5, (0.5,) or ((0.5,),), without its tuples."""
    while tuple in map(type, values):
        values = [value[0] if type(value) is tuple else value for value in values]
    return values


def _outcome_members(outcome: Outcome) -> tuple[Any, ...]:
    status, error, route, tags = outcome
    return status, error, route or None, tag_texts(tags) if tags else None


def _is_misleading(request: bytes, outputs: Members) -> bool:
    try:
        _refuse_marks(request)
    except msgspec.ValidationError:
        unpack_tensors(tensors := Body(dict(outputs)))
        return bool(misleading_outputs(Body(decode_members(request)), tensors.members, None))
    return False


class FastWriters(dict[Names, FastWriter | None]):
    """A writer costs as much to make as dozens of lines, so output names that keep changing don't get one."""

    def __init__(self) -> None:
        self._seen: Counter[int] = Counter()

    def for_many(self, names: Names, count: int) -> FastWriter | None:
        """Return the writer for so many events."""
        return self.get(names) or self.__missing__(names, count)

    def __missing__(self, names: Names, count: int = 1) -> FastWriter | None:
        if len(names) > _MAX_OUTPUTS:
            return None
        if len(self._seen) >= _MAX_WRITERS:
            self._seen.clear()
            self.clear()
        self._seen[hash(names)] += count
        if self._seen[hash(names)] < _SIGHTINGS or not FastWriter.suits(names):
            return None
        writer = self[names] = FastWriter(names)
        return writer
