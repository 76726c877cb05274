"""Logs the usual single call without making a `Call` of it. Property tests hold it to the plain way."""

from collections.abc import Iterator, Sequence
from typing import Any

from inferlog.agents.contract import SLICE_BYTES, KafkaRecord
from inferlog.agents.logs.layouts.envelope import fast_captured_line, fast_event_line
from inferlog.agents.logs.layouts.mly import FastWriters
from inferlog.agents.logs.models import Models
from inferlog.agents.logs.output import Output
from inferlog.agents.logs.pairing import Halves
from inferlog.agents.logs.redaction import without_query
from inferlog.agents.logs.sampling import position
from inferlog.schemas.calls.call import has_failed, status_name
from inferlog.schemas.calls.decoding import event_outcome, event_time
from inferlog.schemas.calls.times import HOUR_MS, SECONDS
from inferlog.schemas.json_text import check_text
from inferlog.schemas.limits import MAX_PARTS
from inferlog.schemas.messages.event import Event, decode_unchecked
from inferlog.schemas.messages.half import is_half


class FastPath:
    def __init__(self, models: Models) -> None:
        self._models, self._writers = models, FastWriters()

    def log_halves(self, halves: Halves, record: KafkaRecord, output: Output) -> bool:
        """Write a captured call and return True, or do nothing and return False."""
        asked, answered, model = halves.request, halves.response, self._models[halves.model]
        if asked and answered and model.has_fast_halves and (line := fast_captured_line(asked, answered)):
            output.add(halves.model, asked.time_us // 1000, record.offset, line, None, 2)
            return True
        return False

    def log_events(
        self, records: Sequence[KafkaRecord], output: Output
    ) -> Iterator[tuple[KafkaRecord, Event | None]]:
        """Write or sample out the usual events until the slice is full, and yield all other records.

        Each comes with its event, if that is decoded and checked by then. This is one long loop because
        every call of a function would add a few percent to an event's cost.
        """
        models, writers, runs, sampled_out = self._models, self._writers, output.runs, output.sampled_out
        clock, deadline, first_ms, taken = output.sink.clock, output.sink.deadline, SECONDS.stop, 0
        time_ms: Any
        for record in records:
            if taken and (output.size > SLICE_BYTES or clock() > deadline):
                break
            taken += 1
            if (
                not (value := record.value)
                or len(value) > MAX_PARTS
                or (record.headers and is_half(record.headers))
            ):
                yield record, None
                continue
            line, event = b"", None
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
                    key = position(record, output.sink) if event.id is None else event.id
                    if not (pct := sampler.rate(event, failed, key, event.id)):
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
                        if outcome:
                            status, error, route, tags = outcome
                            outcome = status, error and status_name(status), without_query(route), tags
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
