"""The mly layout's fast path for usual events. A property test holds it to `mly_lines`, byte for byte.

It never parses the request: it only looks for keys that matter. Anything unusual is left to the plain writer.
"""

import re
from collections import Counter
from typing import Any

import msgspec
from msgspec import UNSET, Raw

from inferlog.agents.logs.layouts.flat import timestamp_text
from inferlog.agents.logs.layouts.mly import LONG, misleading_outputs, reshaped, reshaped_text
from inferlog.schemas.calls.body import REQUEST, Absent, Body, Members, decode_members, encode, key_refuser
from inferlog.schemas.calls.call import tag_texts
from inferlog.schemas.calls.decoding import Outcome, request_body
from inferlog.schemas.calls.protocols import MARKS
from inferlog.schemas.calls.rows import unpack_tensors
from inferlog.schemas.calls.tensors import array_text
from inferlog.schemas.errors import Rejected
from inferlog.schemas.files.line_notes import OUTCOME_KEYS, OUTPUT, ROLES, Note
from inferlog.schemas.json_text import on_one_line
from inferlog.schemas.messages.event import Event, Scalar
from inferlog.schemas.tensor import Packed, unpack

Names = tuple[str, ...]

_BEFORE = ("eval_duration", "timestamp", "dict_hash")
_AFTER = ("batch_size", "event_id", "model_version", "sample_pct", *OUTCOME_KEYS)
_FIELD_NAME = re.compile(r'[^"\\\x00-\x1f]{1,200}')  # msgspec takes none that needs an escape
_SIGHTINGS, _MAX_WRITERS, _MAX_OUTPUTS = 32, 4096, 64
_NO_LINE = b"", None

_refuse_marks, _refuse_outcome_keys = key_refuser(MARKS[REQUEST]), key_refuser(OUTCOME_KEYS)
_decode_tensor = msgspec.json.Decoder(Scalar | list[Scalar | list[Scalar]] | Packed).decode


class FastWriter:
    """Writes the lines of events that have these outputs, in this order."""

    def __init__(self, names: Names) -> None:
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

    @staticmethod
    def suits(names: Names) -> bool:
        return all(name.rstrip("_") not in ROLES and _FIELD_NAME.fullmatch(name) for name in names)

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
                None if found.timestamp else timestamp_text(time_ms),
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
            status, error, route, tags = outcome
            ours += status, error, route or None, tag_texts(tags) if tags else None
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

    def __missing__(self, names: Names) -> FastWriter | None:
        if len(names) > _MAX_OUTPUTS:
            return None
        if len(self._seen) >= _MAX_WRITERS:
            self._seen.clear()
            self.clear()
        self._seen[hash(names)] += 1
        if self._seen[hash(names)] < _SIGHTINGS or not FastWriter.suits(names):
            return None
        writer = self[names] = FastWriter(names)
        return writer
