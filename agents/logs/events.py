"""The logs agent's work: each event or captured call becomes lines, a count or a dead letter."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Raw

from inferlog.agents.contract import SLICE_BYTES, KafkaRecord, Route, Run, Sink, explain
from inferlog.agents.logs.calls import call_event, call_exchange
from inferlog.agents.logs.envelope import usual_call_line, usual_line
from inferlog.agents.logs.exchange import event_context, event_exchange
from inferlog.agents.logs.fast_line import LineWriters
from inferlog.agents.logs.models import Models
from inferlog.agents.logs.settings import ModelSettings
from inferlog.schemas.calls.body import Members
from inferlog.schemas.calls.times import MAX_TIME_MS
from inferlog.schemas.errors import Rejected
from inferlog.schemas.files.line_notes import Note
from inferlog.schemas.json_text import check_text
from inferlog.schemas.messages.call import Call, call_of
from inferlog.schemas.messages.event import decode_event
from inferlog.schemas.messages.half import Half
from inferlog.schemas.messages.wrapping import INTAKE_HEADER

_HOUR_MS = 3_600_000
# Seconds since the epoch, from 2017 to 2096, when they are read as milliseconds.
_HOURS_OF_SECONDS = range(1_500_000_000 // _HOUR_MS, 4_000_000_000 // _HOUR_MS)
log = logging.getLogger(__name__)


class Shaped(msgspec.Struct, gc=False):
    """A captured call's lines. It has none if it was sampled out."""

    model: str
    time_ms: int
    text: bytes
    rows: int
    roles: Sequence[str] = ()

    def add_to(self, run: Run) -> None:
        if self.roles:
            _note(run, self.roles, self.time_ms)
        run.parts.append(self.text)
        run.times.append(self.time_ms)
        run.extra_rows += self.rows - 1


def _note(run: Run, roles: Sequence[str], time_ms: int) -> None:
    """For the lines that are about to be added."""
    line = len(run.parts) + run.extra_rows
    for own, alike in itertools.groupby(roles):
        lines = len(list(alike))
        if own:
            run.notes.append((line, lines, Note(own, time_ms)))
        line += lines


class EventShaper:
    def __init__(self, models: Mapping[str, ModelSettings], hmac_key: bytes = b"") -> None:
        self.models = Models(models, hmac_key)
        # A record too broken to name its model could belong to one that is redacted.
        self.redacts = any(settings.redacts for settings in models.values())
        self._forms = LineWriters()
        self._warned_of_seconds = False

    def process(self, records: Sequence[KafkaRecord], sink: Sink) -> int:
        runs: dict[tuple[str, int], Run] = {}
        sampled_out: dict[str, int] = defaultdict(int)
        matched: dict[str, list[str]] = defaultdict(list)
        models, forms = self.models, self._forms
        done = output = 0
        clock, deadline = sink.clock, sink.deadline
        for record in records:
            if done and (output > SLICE_BYTES or clock() > deadline):
                break
            done += 1
            model, exchange = "", None
            try:
                if not (value := record.value):
                    raise Rejected("no_data", "the record has no value")
                event, non_finite, unchecked = decode_event(value)
                shaper = models[event.model]
                model, rate, context = event.model, event.sample_pct, None
                if shaper.reads_context and (event.http_status or event.error or event.route or event.tags):
                    check_text(unchecked)
                    context = event_context(event)
                if sampler := shaper.sampler:
                    if sampler.reads_bodies or event.sample_key:
                        check_text(unchecked)
                        exchange = event_exchange(event, context, shaper.in_envelope)
                    failed = context is not None and context.error is not None
                    if not (rate := sampler.rate(event, exchange, failed, record, sink)):
                        sampled_out[model] += 1
                        continue
                check_text(unchecked)
                if type(time_ms := event.time_ms) is not int:
                    time_ms = min(max(record.timestamp, 0), MAX_TIME_MS) if time_ms is None else int(time_ms)
                line, extra_rows, outputs, redactor = b"", 0, event.outputs, shaper.redactor
                roles: Sequence[str] = ()
                if unchecked and shaper.has_fast_path and type(outputs) is dict:  # unchecked, so it is short
                    request: Raw | Members | None = event.request
                    if redactor:
                        request, matches = redactor.redact_flat(event, context)
                    if request and shaper.in_envelope:
                        line = usual_line(event, request, outputs, context, time_ms, rate)
                    elif request and (form := forms[tuple(outputs)]):
                        line, roles = form.line(event, request, outputs, time_ms, rate)
                if not line:
                    exchange = exchange or event_exchange(event, context, shaper.in_envelope)
                    lines, matches = shaper.lines(event, exchange, time_ms, rate, record, sink)
                    line, extra_rows, roles = lines.text, lines.count - 1, lines.roles
                    non_finite += exchange.request.non_finite + exchange.outputs.non_finite
                    output += len(line)
                if redactor:
                    matched[model] += matches
            except Exception as error:  # no record may stop the worker
                reason, detail = explain(error, "bad_event")
                if not model and (origin := dict(record.headers).get(INTAKE_HEADER)):
                    detail = f"an intake could not read {origin[:600].decode(errors='replace')}"
                sink.reject(record, model, reason, detail, self.redacts)
                output += len(record.value or b"")
                continue
            key = model, time_ms // _HOUR_MS
            run = runs.get(key)
            if run is None:
                run = runs[key] = Run(record.offset)
            if roles:
                _note(run, roles, time_ms)
            run.parts.append(line)
            run.times.append(time_ms)
            if extra_rows or non_finite:
                run.extra_rows += extra_rows
                sink.count(model, non_finite=non_finite)
        self._hand_over(runs, sampled_out, matched, sink)
        return done

    def shape_halves(
        self, request: Half | None, response: Half | None, record: KafkaRecord, sink: Sink
    ) -> Shaped:
        """As `shape_call`, for one half or both."""
        if (
            request
            and response
            and (shaper := self.models.get(request.model))  # which knows a name from its first call on
            and shaper.has_fast_calls
            and (line := usual_call_line(request, response))
        ):
            return Shaped(request.model, request.time_us // 1000, line, 1)
        return self.shape_call(call_of(request, response), record, sink)

    def shape_call(self, call: Call, record: KafkaRecord, sink: Sink) -> Shaped:
        """Raises for a dead letter. The sink is told of matches and non-finite values, but is given no line.

        `record` is one of the call's, whose place stands in for an id.
        """
        exchange = call_exchange(call)
        event = call_event(call, exchange)
        shaper, rate = self.models[event.model], event.sample_pct
        if shaper.sampler:
            failed = exchange.context is not None and exchange.context.error is not None
            rate = shaper.sampler.rate(event, exchange, failed, record, sink)
        if not rate:
            return Shaped(event.model, call.time_ms, b"", 0)
        lines, matches = shaper.call_lines(event, exchange, call.time_ms, rate, record, sink)
        if shaper.redactor:
            sink.redacted(event.model, self.models.matched(event.model, 1, matches))
        if non_finite := exchange.request.non_finite + exchange.outputs.non_finite:
            sink.count(event.model, non_finite=non_finite)
        return Shaped(event.model, call.time_ms, lines.text, lines.count, lines.roles)

    def _hand_over(
        self,
        runs: dict[tuple[str, int], Run],
        sampled_out: dict[str, int],
        matched: dict[str, list[str]],
        sink: Sink,
    ) -> None:
        written: dict[str, int] = defaultdict(int)
        for (model, hour), run in runs.items():
            written[model] += len(run.parts)
            sink.write(Route("logs", model, hour), run)
            if hour in _HOURS_OF_SECONDS and not self._warned_of_seconds:
                self._warned_of_seconds = True
                log.warning("Events of %r are dated 1970: is their time_ms in seconds?", model)
        for model, count in sampled_out.items():
            sink.count(model, sampled_out=count)
        for model, labels in matched.items():
            sink.redacted(model, self.models.matched(model, written[model], labels))
