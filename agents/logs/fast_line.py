"""The fast path for the usual event. A property test holds it to Shaper.lines, byte for byte.

It looks in the request only for keys that could clash with ours. Anything unusual is left to the plain
version.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import UNSET, Raw

from inferlog.agents.logs.line import MILLISECONDS, OUR_KEYS, second_text, shape_rows
from inferlog.agents.logs.outputs import to_rows
from inferlog.agents.logs.request import request_text
from inferlog.agents.logs.spelled import LONG, spelled
from inferlog.schemas.calls.body import Absent, Members, encode
from inferlog.schemas.calls.tensors import array_text
from inferlog.schemas.files.line_notes import OUTPUT, ROLES
from inferlog.schemas.messages.event import Event, Scalar
from inferlog.schemas.tensor import Packed, unpack

Names = tuple[str, ...]
_BEFORE = ("eval_duration", "timestamp", "dict_hash")
_AFTER = ("batch_size", "event_id", "model_version", "sample_pct")
_FIELD_NAME = re.compile(r'[^"\\\x00-\x1f]{1,200}')  # msgspec takes none that needs an escape
_SIGHTINGS, _MAX_FORMS, _MAX_OUTPUTS = 32, 4096, 64
_NO_LINE = b"", ()
_decode_tensor = msgspec.json.Decoder(Scalar | list[Scalar | list[Scalar]] | Packed).decode


class _Unusual(Exception):
    """The event is left to the plain version."""


class LineWriter:
    """Writes the lines of events that have these outputs, in this order."""

    def __init__(self, names: Names) -> None:
        keys = {f"key_{number}": key for number, key in enumerate((*_BEFORE, *names, *_AFTER))}
        self._roles = [OUTPUT if key in names else ROLES[key] for key in keys.values()]
        ours = [(field, Any, UNSET if key in names else None) for field, key in keys.items()]
        self._ours = msgspec.defstruct("Ours", ours, rename=keys, omit_defaults=True, gc=False)
        # Decoding a request as this notes the two keys that it may have, and fails on any other of ours.
        clashes = {field: key for field, key in keys.items() if key not in ("timestamp", "batch_size")}
        theirs: list[Any] = [("timestamp", Raw, None), ("batch_size", Raw, None)]
        theirs += [(field, Absent, None) for field in clashes]
        self._find_keys: Any = msgspec.json.Decoder(
            msgspec.defstruct("Theirs", theirs, rename=clashes, gc=False)
        ).decode

    @staticmethod
    def suits(names: Names) -> bool:
        return all(name.rstrip("_") not in OUR_KEYS and _FIELD_NAME.fullmatch(name) for name in names)

    def line(
        self, event: Event, given: Raw | Members, outputs: Members, time_ms: int, rate: float
    ) -> tuple[bytes, Sequence[str]]:
        """With the request as given or as redacted: the line, if any, and its roles where they are needed."""
        request = encode(given)
        if request[:2] != b'{"' or 10 in request or 13 in request:
            request, non_finite = request_text(Raw(request))
            if non_finite or b'"' not in request:
                return _NO_LINE
        try:
            found = self._find_keys(request)
            batch = found.batch_size is not None or event.batch_size is not None
            duration = event.eval_duration_us
            ours: list[Any] = [
                int(duration) if type(duration) is float else duration,
                None if found.timestamp else second_text(time_ms // 1000) + MILLISECONDS[time_ms % 1000],
                event.dict_hash,
            ]
            for raw in outputs.values():
                if len(raw) > LONG and (text := spelled(bytes(raw), batch)):
                    ours.append(text)
                    continue
                match _decode_tensor(raw):
                    case [[value]] if not batch:
                        ours.append(value)
                    case tensor:
                        ours.append(_shaped(tensor, batch))
        except (msgspec.DecodeError, _Unusual):
            return _NO_LINE
        batch_size = None if found.batch_size else event.batch_size
        ours += batch_size, event.id, event.model_version, rate if rate < 100.0 else None
        tail = encode(self._ours(*ours))
        line = b"".join((request[:-1], b",", tail[1:], b"\n"))
        if not found.timestamp:
            return line, ()
        if tail == b"{}":
            return _NO_LINE
        pairs = zip(self._roles, ours, strict=True)
        return line, ["".join(role for role, one in pairs if one is not (UNSET if role == OUTPUT else None))]


class LineWriters(dict[Names, LineWriter | None]):
    """Making a form costs as much as dozens of lines, so names that keep changing don't get one."""

    def __init__(self) -> None:
        self._seen: Counter[int] = Counter()

    def __missing__(self, names: Names) -> LineWriter | None:
        if len(names) > _MAX_OUTPUTS:
            return None
        if len(self._seen) >= _MAX_FORMS:
            self._seen.clear()
            self.clear()
        self._seen[hash(names)] += 1
        if self._seen[hash(names)] < _SIGHTINGS or not LineWriter.suits(names):
            return None
        form = self[names] = LineWriter(names)
        return form


def _shaped(tensor: Any, batch: bool) -> Any:
    if type(tensor) is list:
        if len(tensor) > 1 and list not in map(type, tensor):
            return tensor
        rows = to_rows(tensor, batch)
        if rows is None:
            raise _Unusual
        return shape_rows(rows, batch) if rows else UNSET
    if type(tensor) is not Packed:
        return [tensor] if batch else tensor
    array = unpack(tensor.dtype, tensor.shape, tensor.base64)
    if array.size and 1 <= array.ndim <= 2 and (text := spelled(array_text(array), batch)):
        return text
    raise _Unusual
