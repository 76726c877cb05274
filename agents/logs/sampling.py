"""Which calls are kept, and at what rate. The same call gets the same answer everywhere."""

import itertools
import math
from hashlib import md5
from typing import Any

from msgspec import Raw

from inferlog.agents.contract import KafkaRecord, Sink
from inferlog.agents.logs.exchange import Exchange
from inferlog.agents.logs.paths import Scope, Walk, scopes
from inferlog.agents.logs.request import field_value
from inferlog.agents.logs.settings import ModelSettings
from inferlog.schemas.calls.body import decode_value
from inferlog.schemas.calls.protocols.forms import REQUEST_MARKS
from inferlog.schemas.files.dead_letter import REPLAY_HEADER
from inferlog.schemas.messages.event import Event


class _Search(Walk):
    def __init__(self, exchange: Exchange, within: tuple[Scope, Scope, Scope]) -> None:
        self.found: list[tuple[str, Any]] = []
        tags = exchange.context.tags if exchange.context else None
        for members, scope in zip(
            (exchange.request.members, exchange.outputs.members, tags), within, strict=True
        ):
            if members and scope:
                self.body(members, scope, exchange.is_batch)

    def matched(self, labels: list[str], value: Raw) -> Raw:
        self.spend(2 + len(value) // 4)
        self.found += zip(labels, itertools.repeat(decode_value(value)))
        return value


class Sampler:
    def __init__(self, settings: ModelSettings) -> None:
        self._pct = settings.sample_pct
        self._salt = settings.sample_salt
        self._salted = md5(f"{self._salt}:".encode(), usedforsecurity=False)
        self._slow, self._keep_errors = settings.keep_slower_than_us, settings.keep_errors
        self._path = settings.sample_key or ""
        field, self._rows_from = settings.sample_key, settings.rows_from
        self._field = scopes([(field, field)], self._rows_from) if field else None
        # True is not 1, though 1.0 is.
        self._wanted = {
            path: {(type(one) is bool, one) for one in values} for path, values in settings.keep_when.items()
        }
        self._keep_when = scopes([(path, path) for path in self._wanted], self._rows_from)
        self.reads_bodies = bool(field or self._wanted)
        # Digests compare as bytes just as their first 8 hex digits do as numbers.
        self._limit = min(math.ceil(self._pct / 100 * 2**32), 2**32 - 1).to_bytes(4)

    def rate(
        self, event: Event, exchange: Exchange | None, failed: bool, record: KafkaRecord, sink: Sink
    ) -> float:
        """The percentage of such calls that reach the logs, or 0 where this one doesn't.

        The exchange is needed if `reads_bodies`, or if the event has a `sample_key`.
        """
        if failed and self._keep_errors:
            return event.sample_pct
        if self._slow is not None and (event.eval_duration_us or 0) > self._slow:
            return event.sample_pct
        key = producers_key = event.id
        if exchange:
            if self._wanted and self._is_kept_by_value(exchange):
                return event.sample_pct
            if self._field:
                key = _or_id(self._key(exchange, self._field), event)
            if event.sample_key:
                producers_key = _or_id(field_value(exchange.request.members, event.sample_key), event)
        draw = self._salted.copy()
        draw.update(f"{place(record, sink) if key is None else key}".encode())
        if draw.digest() >= self._limit:
            return 0
        if event.sample_pct == 100:
            return self._pct
        # One hash drawn twice gives the smaller sample; two different draws multiply.
        if key is not None and event.sample_salt == self._salt and producers_key == key:
            return min(self._pct, event.sample_pct)
        return self._pct * event.sample_pct / 100

    def _key(self, exchange: Exchange, field: tuple[Scope, Scope, Scope]) -> Any:
        """A batch is kept or dropped whole, so its rows must agree on the key."""
        if type(key := field_value(exchange.request.members, self._path)) in (str, int):
            return key  # where a producer looks
        values = [value for _, value in _Search(exchange, field).found]
        if exchange.is_batch or not REQUEST_MARKS.isdisjoint(exchange.request.members):
            values = _flat(values)
        return values[0] if values and values.count(values[0]) == len(values) else None

    def _is_kept_by_value(self, exchange: Exchange) -> bool:
        """One match in one row keeps the call."""
        for path, value in _Search(exchange, self._keep_when).found:
            items = _flat([value])
            for is_bool, wanted in self._wanted[path]:
                if wanted in items and any(one == wanted and (type(one) is bool) == is_bool for one in items):
                    return True
        return False


def _flat(values: list[Any]) -> list[Any]:
    while values and set(map(type, values)) == {list}:
        values = list(itertools.chain.from_iterable(values))
    return values


def _or_id(value: Any, event: Event) -> str | int | None:
    return value if type(value) in (str, int) else event.id


def place(record: KafkaRecord, sink: Sink) -> str:
    """Where the record first stood, so that a replayed dead letter isn't drawn a second time."""
    for name, origin in record.headers:
        if name == REPLAY_HEADER and origin:
            return f"{sink.topic}/{origin.decode(errors='replace')}"
    return f"{sink.topic}/{sink.partition}/{record.offset}"
