"""Logs the usual single call without making a `Call` of it. Property tests hold it to the plain way."""

from collections.abc import Iterator, Sequence
from typing import Any

from inferlog.agents.contract import SLICE_BYTES, KafkaRecord
from inferlog.agents.logs.layouts.envelope import fast_captured_line, fast_event_line
from inferlog.agents.logs.layouts.mly import FastWriters
from inferlog.agents.logs.models import Models
from inferlog.agents.logs.output import Output
from inferlog.agents.logs.pairing import Halves, meet
from inferlog.agents.logs.redaction import redacted_outcome
from inferlog.agents.logs.sampling import position
from inferlog.agents.logs.simple_events import SimpleEvents, Written
from inferlog.schemas.calls.call import has_failed
from inferlog.schemas.calls.decoding import event_outcome, event_time
from inferlog.schemas.calls.times import HOUR_MS, SECONDS
from inferlog.schemas.json_text import check_text
from inferlog.schemas.limits import MAX_PARTS
from inferlog.schemas.messages.event import Event, decode_unchecked
from inferlog.schemas.messages.half import Half, is_half

_CHUNK = 64  # records that are looked at together, and whose objects fit into a processor's cache
# A record, with its captured call, or with its event if that is decoded and checked by then.
Unwritten = tuple[KafkaRecord, Event | Halves | None]


class FastPath:
    def __init__(self, models: Models) -> None:
        self._models, self._writers = models, FastWriters()
        self._simple = SimpleEvents(models, self._writers)

    def log_halves(self, request: Half, response: Half, offset: int, output: Output) -> bool:
        """Write a captured call and return True, or do nothing and return False."""
        try:
            line = self._models[request.model].has_fast_halves and fast_captured_line(request, response)
        except Exception:  # the plain way knows what to make of it
            return False
        if line:
            output.add_pair(request.model, request.time_us // 1000, offset, line)
        return bool(line)

    def log(self, records: Sequence[KafkaRecord], output: Output) -> Iterator[Unwritten]:
        """Write or sample out the usual calls until the slice is full, and yield all others."""
        clock, deadline = output.sink.clock, output.sink.deadline
        for start in range(0, len(records), _CHUNK):
            written = self._simple.written(chunk := records[start : start + _CHUNK])
            if not all(written.lines):
                yield from self._log_each(chunk, written, output)
                if output.taken < start + len(chunk):
                    return
            elif start and (output.size > SLICE_BYTES or clock() > deadline):
                return
            else:
                output.add_events(chunk, written)
                output.taken += len(chunk)

    def _log_each(
        self, records: Sequence[KafkaRecord], written: Written, output: Output
    ) -> Iterator[Unwritten]:
        """Do that for records of which some may have their lines.

        This is one long loop because every call of a function would add a few percent to an event's cost.
        """
        models, writers, runs, sampled_out = self._models, self._writers, output.runs, output.sampled_out
        clock, deadline, first_ms, taken = output.sink.clock, output.sink.deadline, SECONDS.stop, output.taken
        time_ms: Any
        for record, line in zip(records, written.lines, strict=True):
            if taken and (output.size > SLICE_BYTES or clock() > deadline):
                break
            taken += 1
            if line:
                name = written.events[at := taken - output.taken - 1].model
                output.add(name, written.events[at].time_ms, record.offset, line)
                if written.matches:
                    output.matches[name] += written.matches[at]
                continue
            if (headers := record.headers) and is_half(headers):
                if halves := meet(record, output, self.log_halves):
                    yield halves.records[0], halves
                continue
            if not (value := record.value) or len(value) > MAX_PARTS:
                yield record, None
                continue
            event = None
            try:
                event = decode_unchecked(value)
                model, pct, outputs, outcome = (
                    models[name := event.model],
                    event.sample_pct,
                    event.outputs,
                    None,
                )
                if event.http_status or event.error or event.route or event.tags:
                    outcome = event_outcome(event)
                sampler, is_usual = model.sampler, model.has_fast_events
                if sampler and (sampler.reads_bodies or event.sample_key):
                    is_usual = False
                elif sampler:
                    failed = outcome is not None and has_failed(outcome[0], outcome[1])
                    drawn = position(record, output.sink) if event.id is None else event.id
                    if not (pct := sampler.rate(event, failed, drawn, event.id)):
                        sampled_out[name] += 1
                        continue
                check_text(value)
                if (
                    is_usual
                    and type(outputs) is dict
                    and (event.batch_size is None or model.has_fast_batches)
                ):
                    if type(time_ms := event.time_ms) is not int or time_ms < first_ms:
                        time_ms = event_time(event, record.timestamp)
                    request: Any = event.request
                    if redactor := model.redactor:
                        request, matches = redactor.redact_top_level(request, outputs)
                        outcome = outcome and redacted_outcome(outcome)
                    if request and model.layout == "envelope":
                        line, note = fast_event_line(event, request, outputs, time_ms, pct, outcome), None
                    elif request and (writer := writers[tuple(outputs)]):
                        line, note = writer.line(event, request, outputs, time_ms, pct, outcome)
            except Exception:  # the plain way knows what to make of it
                event = None
            if not line:
                yield record, event
                continue
            if note or (run := runs.get((name, time_ms // HOUR_MS))) is None:
                output.add(name, time_ms, record.offset, line, (note,))
            else:  # all that `add` would do
                run.parts.append(line)
                run.times.append(time_ms)
            if redactor:
                output.matches[name] += matches
        output.taken = taken
