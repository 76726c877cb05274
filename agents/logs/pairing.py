"""Puts the two halves of a captured call together. Plain events pass straight on to the shaper."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

from inferlog.agents.contract import (
    SLICE_BYTES,
    HoldingSink,
    KafkaRecord,
    Route,
    Run,
    explain,
)
from inferlog.agents.logs.events import EventShaper
from inferlog.agents.waiting import Held
from inferlog.schemas.errors import DataError
from inferlog.schemas.messages.half import decode_half, is_half

_HOUR_MS = 3_600_000
_headers = attrgetter("headers")


class Pairing:
    def __init__(self, shaper: EventShaper) -> None:
        self._shaper = shaper

    def process(self, records: Sequence[KafkaRecord], sink: HoldingSink) -> int:
        if not sink.waiting and not any(map(_headers, records)):
            return self._shaper.process(records, sink)
        calls, done = _Calls(self._shaper, sink), 0
        for are_halves, group in itertools.groupby(map(is_half, map(_headers, records))):
            some = records[done : done + len(list(group))]
            taken = calls.take(some) if are_halves else self._shaper.process(some, sink)
            done += taken
            if taken < len(some) or calls.full:
                break
        if done:
            sink.waiting.advance(records[done - 1].timestamp)
        while sink.waiting.has_ending and not calls.full:
            calls.end(sink.waiting.next_ending())
        calls.hand_over()
        return done


class _Calls:
    """The calls that end in one slice."""

    def __init__(self, shaper: EventShaper, sink: HoldingSink) -> None:
        self._shaper, self._sink = shaper, sink
        self._runs: dict[tuple[str, int], Run] = {}
        self._counts: dict[tuple[str, str], int] = defaultdict(int)
        self._read = self._output = 0

    @property
    def full(self) -> bool:
        return self._output > SLICE_BYTES or self._sink.clock() > self._sink.deadline

    def take(self, records: Sequence[KafkaRecord]) -> int:
        sink, done = self._sink, 0
        for record in records:
            done += 1
            try:
                new = Held(record, decode_half(record.headers, record.value))
            except DataError as error:
                sink.reject(record, "", *explain(error, "bad_event"), self._shaper.redacts)
                self._output += len(record.value or b"")
            else:
                other = sink.waiting.pair(new)
                if other is new:
                    self._counts[new.half.model, "repeated"] += 1
                elif other:
                    self.end(other, new)
            if self.full:
                break
        self._read += done
        return done

    def end(self, *halves: Held) -> None:
        """In the order of their offsets."""
        first, sink = halves[0], self._sink
        request = response = None
        for held in halves:
            if held.half.is_response:
                response = held.half
            else:
                request = held.half
        model = (request or first.half).model
        if request and request.is_probe:
            self._counts[model, "sampled_out"] += len(halves)
            return
        try:
            shaped = self._shaper.shape_halves(request, response, first.record, sink)
        except Exception as error:  # no record may stop the worker
            records = [held.record for held in halves]
            sink.reject_together(records, model, *explain(error, "bad_event"), self._shaper.redacts)
            self._output += sum(len(held.half.body) for held in halves)
            return
        if not shaped.rows:
            self._counts[model, "sampled_out"] += len(halves)
            return
        self._counts[model, "paired" if len(halves) > 1 else "unpaired"] += len(halves)
        self._output += len(shaped.text)
        offset, key = first.record.offset, (model, shaped.time_ms // _HOUR_MS)
        run = self._runs.get(key)
        if run is None:
            run = self._runs[key] = Run(offset)
        elif offset < run.first_offset:
            run.first_offset = offset
        shaped.add_to(run)
        run.extra_records += len(halves) - 1

    def hand_over(self) -> None:
        for (model, hour), run in self._runs.items():
            self._sink.write(Route("logs", model, hour), run)
        self._sink.count_halves(self._read, self._counts)
