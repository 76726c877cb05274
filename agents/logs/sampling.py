"""Decides which calls are kept, and at what rate. The same call gets the same answer everywhere."""

import math
from hashlib import md5

from inferlog.agents.contract import KafkaRecord, Sink
from inferlog.agents.logs.settings import ModelSettings
from inferlog.schemas.calls.body import scalar
from inferlog.schemas.calls.call import Call
from inferlog.schemas.calls.field_path import FieldPath, FieldSearch
from inferlog.schemas.files.dead_letter import REPLAY_HEADER
from inferlog.schemas.messages.event import Event

_Key = str | int | None


class Sampler:
    def __init__(self, settings: ModelSettings) -> None:
        self._pct, self._salt, self._path = settings.sample_pct, settings.sample_salt, settings.sample_key
        self._salted = md5(f"{self._salt}:".encode(), usedforsecurity=False)
        # Digests compare as bytes just as their first 8 hex digits do as numbers.
        self._limit = min(math.ceil(self._pct / 100 * 2**32), 2**32 - 1).to_bytes(4)
        self._slow, self._keep_errors = settings.keep_slower_than_us, settings.keep_errors
        self._wanted = settings.keep_when
        self._keep_when = FieldSearch([(path, path) for path in self._wanted], [settings.rows_from])
        self.reads_bodies = bool(self._path or self._wanted)

    def keeps(self, call: Call) -> bool:
        """Return whether the call is logged, and set its `sample_pct` to the share of such calls that are."""
        if not (self._wanted and self._has_wanted_value(call)):
            key = _key(call, self._path)
            producers_key = key if call.sample_key == self._path else _key(call, call.sample_key)
            call.sample_pct = self.rate(
                call, call.failed, call.position if key is None else key, producers_key
            )
        return call.sample_pct > 0

    def rate(self, call: Call | Event, failed: bool, key: str | int, producers_key: _Key) -> float:
        """Return the percentage of such calls that reach the logs, or 0 if this one is sampled out."""
        if (failed and self._keep_errors) or (
            self._slow is not None and (call.eval_duration_us or 0) > self._slow
        ):
            return call.sample_pct
        # The same hash drawn twice gives the smaller sample. Two different draws multiply.
        is_same_draw = call.sample_salt == self._salt and producers_key == key
        if is_same_draw and call.sample_pct <= self._pct:
            return call.sample_pct
        draw = self._salted.copy()
        draw.update(f"{key}".encode())
        if draw.digest() >= self._limit:
            return 0
        return self._pct if is_same_draw or call.sample_pct == 100 else self._pct * call.sample_pct / 100

    def _has_wanted_value(self, call: Call) -> bool:
        return any(
            value == wanted and (type(value) is bool) == (type(wanted) is bool)  # True is not 1, but 1.0 is
            for path, values in self._keep_when.find(call).items()
            for wanted in self._wanted.get(path, ())
            if wanted in values
            for value in values
        )


def _key(call: Call, path: str | None) -> _Key:
    """Return the string or integer in the field, or else the call's id. The client's sampler does the same.

    A batch is kept or dropped whole, so its rows must all have the same value.
    """
    if not path:
        return call.id
    if type(key := scalar(call.request.members.get(path))) not in (str, int):
        values = FieldPath(path).get(call)
        key = values[0] if values and values.count(values[0]) == len(values) else None
    return key if type(key) in (str, int) else call.id


def position(record: KafkaRecord, sink: Sink) -> str:
    """Return topic/partition/offset. A replayed dead letter keeps its first, so that it isn't drawn anew."""
    for name, origin in record.headers:
        if name == REPLAY_HEADER and origin:
            return f"{sink.topic}/{origin.decode(errors='replace')}"
    return f"{sink.topic}/{sink.partition}/{record.offset}"
