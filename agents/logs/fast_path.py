"""Logs the usual single call without making a `Call` of it. Property tests hold it to the plain way."""

from typing import Any

from inferlog.agents.contract import KafkaRecord
from inferlog.agents.logs.layouts.envelope import fast_captured_line, fast_event_line
from inferlog.agents.logs.layouts.fast_mly import FastWriters
from inferlog.agents.logs.models import Model
from inferlog.agents.logs.output import Output
from inferlog.agents.logs.pairing import Halves
from inferlog.agents.logs.redaction import without_query
from inferlog.agents.logs.sampling import position
from inferlog.schemas.calls.call import has_failed, status_name
from inferlog.schemas.calls.decoding import event_outcome, event_time
from inferlog.schemas.calls.times import SECONDS
from inferlog.schemas.json_text import check_text
from inferlog.schemas.messages.event import EventMessage

_FIRST_MS = SECONDS.stop


class FastPath:
    def __init__(self) -> None:
        self._writers = FastWriters()

    def log(self, message: EventMessage | Halves, model: Model, record: KafkaRecord, output: Output) -> bool:
        """Write the call or sample it out, and return True; or do nothing, and return False."""
        name = message.model
        if isinstance(message, Halves):
            asked, answered = message.request, message.response
            if not (
                asked and answered and model.has_fast_halves and (line := fast_captured_line(asked, answered))
            ):
                return False
            output.add(name, asked.time_us // 1000, record.offset, line, halves=2)
            return True

        event, outcome, unchecked = message.event, None, message.unchecked
        pct, outputs = event.sample_pct, event.outputs
        if event.http_status or event.error or event.route or event.tags:
            check_text(unchecked)
            outcome, unchecked = event_outcome(event), b""
        if sampler := model.sampler:
            if sampler.reads_bodies or event.sample_key:
                return False
            failed = outcome is not None and has_failed(outcome[0], outcome[1])
            key = position(record, output.sink) if event.id is None else event.id
            if not (pct := sampler.rate(event, failed, key, event.id)):
                output.sample_out(name)
                return True
        # A message that needed no check on decoding is short, and has no values that became null.
        if not (message.unchecked and model.has_fast_events and type(outputs) is dict and event.request):
            return False
        check_text(unchecked)
        if type(time_ms := event.time_ms) is not int or time_ms < _FIRST_MS:
            time_ms = event_time(event, record.timestamp)

        request: Any = event.request
        if redactor := model.redactor:
            request, matches = redactor.redact_top_level(request) if event.batch_size is None else (None, [])
            if not request:
                return False
            if outcome:
                status, error, route, tags = outcome
                outcome = status, error and status_name(status), without_query(route), tags
        if model.layout == "envelope":
            line, note = fast_event_line(event, request, outputs, time_ms, pct, outcome), None
        elif writer := self._writers[tuple(outputs)]:
            line, note = writer.line(event, request, outputs, time_ms, pct, outcome)
        else:
            return False
        if not line:
            return False
        output.add(name, time_ms, record.offset, line, (note,) if note else ())
        if redactor:
            output.matches[name] += matches
        return True
