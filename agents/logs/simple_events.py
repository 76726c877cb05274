"""Writes the commonest events many at a time, which takes about a fifth less than one by one.

An event is simple if it is short and no batch, and many others in its chunk have the same outputs.
This is a fast path, and a property test holds it to the plain way.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from operator import attrgetter, itemgetter
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw

from inferlog.agents.contract import KafkaRecord
from inferlog.agents.logs.layouts.envelope import simple_event_lines
from inferlog.agents.logs.layouts.mly import OUR_KEYS, FastWriter, FastWriters, Names
from inferlog.agents.logs.models import Model, Models
from inferlog.agents.logs.redaction import redacted_outcome
from inferlog.agents.logs.signs import Signs, patterns_of_keys
from inferlog.schemas.calls.body import Members, encode, raw
from inferlog.schemas.calls.decoding import Outcome, event_outcome, event_time
from inferlog.schemas.calls.times import MAX_TIME_MS, SECONDS
from inferlog.schemas.json_text import check_texts
from inferlog.schemas.messages.event import Event, Scalar, model_named_in
from inferlog.schemas.messages.half import is_half

_MAX_NAMES = 256  # of outputs, that requests are searched for. Each new one costs a few milliseconds.
_PAUSE = 32  # after a chunk of which most records were not simple, so many are not looked at
_MAX_BYTES = 2**13  # copying a longer event costs more than is saved
_FEW = 8  # events, which are quicker to write one by one
_NO_EVENT: Any = Event("", outputs={})
_headers, _start = attrgetter("headers"), itemgetter(slice(2))


class Written(msgspec.Struct, gc=False):
    """Has an item for each record of a chunk. The line is empty unless that record is a simple event."""

    lines: list[bytes]
    events: Sequence[Any]  # each has its `model` and its `time_ms`
    matches: Sequence[Any] = ()  # the labels of those of redaction rules, if there are rules


@functools.cache
def _decoder(is_envelope: bool, has_rules: bool) -> Callable[[Any], Any]:
    """Return a decoder that parses at once all that is needed, and refuses events that are not simple."""
    fields: list[Any] = [
        ("request", Members if has_rules else Raw, {} if has_rules else Raw()),
        # The mly layout spells a value anew, whether it came as 0.5, [0.5] or [[0.5]].
        ("outputs", Members if is_envelope else dict[str, Scalar | tuple[Scalar | tuple[Scalar]]], {}),
        ("eval_duration_us", int | None, None),
        ("time_ms", Annotated[int, Meta(ge=SECONDS.stop, le=MAX_TIME_MS)] | None, None),
        ("batch_size", None, None),
    ]
    return msgspec.json.Decoder(msgspec.defstruct("Simple", fields, bases=(Event,), gc=False)).decode


class SimpleEvents:
    def __init__(self, models: Models, writers: FastWriters) -> None:
        self._models, self._writers, self._pause = models, writers, 0
        self._names: set[str] = set()
        self._signs = _signs_of_keys(self._names)

    def written(self, chunk: Sequence[KafkaRecord]) -> Written:
        """Write the simple events among these records. Nothing is counted or handed on yet."""
        if self._pause or len(chunk) < _FEW:
            self._pause = max(self._pause - 1, 0)
        else:
            self._pause = _PAUSE
            with suppress(Exception):  # the plain way knows what to make of it
                if model := self._model_of(chunk[0]) or self._model_of(chunk[-1]):
                    written = self._written(model, chunk, self._events(model, chunk))
                    self._pause *= 2 * written.lines.count(b"") > len(chunk)
                    return written
        return _none_of(chunk)

    def _model_of(self, record: KafkaRecord) -> Model | None:
        if (value := _value_of(record)) and (name := model_named_in(value)):
            return model if (model := self._models[name]).has_simple_events else None
        return None

    def _events(self, model: Model, chunk: Sequence[KafkaRecord]) -> list[Any]:
        """Return each record's event if it may be simple and its model is logged as this one is."""
        values = [record.value or b"" for record in chunk]
        if max(map(len, values)) > _MAX_BYTES or any(map(is_half, filter(None, map(_headers, chunk)))):
            values = list(map(_value_of, chunk))
        events = _decoded(values, _decoder(model.layout == "envelope", model.redactor is not None))
        names = {event.model for event in events} - {""}
        # Many names share a few models' settings.
        if not all(_is_alike(one, model) for one in set(map(self._models.__getitem__, names))):
            others = {name for name in names if not _is_alike(self._models[name], model)}
            return [_NO_EVENT if event.model in others else event for event in events]
        return events

    def _written(self, model: Model, chunk: Sequence[KafkaRecord], events: list[Any]) -> Written:
        all_names = [tuple(event.outputs) for event in events]
        if all_names.count(all_names[0]) == len(chunk):
            return self._written_alike(model, all_names[0], chunk, events)
        places_by_names: dict[Names, list[int]] = defaultdict(list)
        for place, names in enumerate(all_names):
            places_by_names[names].append(place)
        lines = [b""] * len(chunk)
        matches: list[Any] = [None] * len(chunk) if model.redactor else []
        for names, places in places_by_names.items():
            if len(places) >= _FEW:
                pick = itemgetter(*places)
                alike = self._written_alike(model, names, pick(chunk), pick(events))
                for place, line in zip(places, alike.lines, strict=True):
                    lines[place] = line
                for place, labels in zip(places, alike.matches, strict=False):
                    matches[place] = labels
        return Written(lines, events, matches)

    def _written_alike(
        self, model: Model, names: Names, chunk: Sequence[KafkaRecord], events: Sequence[Any]
    ) -> Written:
        """Write events that have these outputs, in this order."""
        writer = (
            None if model.layout == "envelope" or not names else self._writers.for_many(names, len(events))
        )
        if not (writer or (names and model.layout == "envelope")):
            return _none_of(chunk)
        check_texts([record.value or b"" for record in chunk])
        for record, event in zip(chunk, events, strict=True):
            if event.time_ms is None:
                event.time_ms = event_time(event, record.timestamp)
        outcomes = {
            at: event_outcome(event)
            for at, event in enumerate(events)
            if event.tags or event.route or event.http_status or event.error
        }
        requests = [event.request for event in events]
        columns = dict(
            zip(names, zip(*[event.outputs.values() for event in events], strict=True), strict=True)
        )
        matches: Sequence[list[str] | None] = ()
        if model.redactor:
            outputs = {name: raw(column) for name, column in columns.items()}
            matches = model.redactor.redact_top_levels(requests, outputs)
            outcomes = {at: redacted_outcome(outcome) for at, outcome in outcomes.items()}
        if writer:
            lines = self._flat_lines(writer, events, list(map(encode, requests)), columns.values(), outcomes)
        else:
            lines = simple_event_lines(events, requests, columns, outcomes)
        if None in matches:
            lines = [b"" if own is None else line for line, own in zip(lines, matches, strict=True)]
        return Written(lines, events, matches)

    def _flat_lines(
        self,
        writer: FastWriter,
        events: Sequence[Event],
        requests: list[bytes],
        columns: Iterable[Sequence[Any]],
        outcomes: dict[int, Outcome],
    ) -> list[bytes]:
        lines = writer.simple_lines(events, requests, columns, outcomes)
        if self._are_plain(requests, writer):
            return lines
        return [line if writer.is_plain(one) else b"" for line, one in zip(lines, requests, strict=True)]

    def _are_plain(self, requests: list[bytes], writer: FastWriter) -> bool:
        """Return True only if the writer's `is_plain` would for each. One search spares parsing them."""
        if new := set(writer.names) - self._names:
            if len(self._names) + len(new) > _MAX_NAMES or not all(map(str.isascii, new)):
                return False
            self._names |= new
            self._signs = _signs_of_keys(self._names)
        text = b"".join(requests)
        are_objects = set(map(_start, requests)) == {b'{"'}
        return are_objects and not (10 in text or 13 in text or self._signs.occur_in(text))


def _none_of(chunk: Sequence[KafkaRecord]) -> Written:
    return Written([b""] * len(chunk), [_NO_EVENT] * len(chunk))


def _is_alike(one: Model, other: Model) -> bool:
    is_same_layout = (one.layout == "envelope") == (other.layout == "envelope")
    return one.has_simple_events and is_same_layout and one.redactor is other.redactor


def _value_of(record: KafkaRecord) -> bytes:
    """Return the value of a record that may be a simple event, or else nothing."""
    value = record.value or b""
    return b"" if is_half(record.headers) or len(value) > _MAX_BYTES else value


def _decoded(values: list[bytes], decode: Callable[[Any], Any]) -> list[Any]:
    """Return each value's event, or one with no outputs."""
    events: list[Any] = []
    rest = iter(values)
    while len(events) < len(values):
        try:
            events += map(decode, rest)  # this keeps those before a failure
        except (ValueError, RecursionError):
            events.append(_NO_EVENT)
    return events


def _signs_of_keys(names: Iterable[str]) -> Signs:
    return Signs(patterns_of_keys([*OUR_KEYS, *names]))
