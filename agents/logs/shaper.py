"""One model's way from a call to its lines: redact, then lay out. This is the plain version, for any call."""

from msgspec import Raw

from inferlog.agents.contract import KafkaRecord, Sink
from inferlog.agents.logs.call_lines import call_lines
from inferlog.agents.logs.calls import copied_fields, copy_fields
from inferlog.agents.logs.envelope import envelope_lines
from inferlog.agents.logs.exchange import Exchange
from inferlog.agents.logs.line import Lines, join_line, our_members, shape_rows
from inferlog.agents.logs.outputs import OutputReader
from inferlog.agents.logs.redaction import Redactor
from inferlog.agents.logs.rows import batch_size, row_lines
from inferlog.agents.logs.sampling import Sampler, place
from inferlog.agents.logs.settings import ModelSettings
from inferlog.schemas.calls.body import encode
from inferlog.schemas.json_text import on_one_line
from inferlog.schemas.messages.event import Event


class Shaper:
    def __init__(self, settings: ModelSettings, hmac_key: bytes) -> None:
        self.sampler = Sampler(settings) if settings.sample_pct < 100 else None
        self.redactor = Redactor(settings, hmac_key) if settings.redacts else None
        self._layout, self._rows_from = settings.layout, settings.rows_from
        self._by_row = settings.layout == "rows"
        has_rules = self.sampler or self.redactor or self._rows_from
        self.has_fast_calls = settings.layout in (None, "envelope") and not has_rules
        # The rest are about events.
        self.in_envelope = settings.layout == "envelope"
        self.reads_context = self.in_envelope or settings.call_fields
        suits_layout = not self._rows_from if self.in_envelope else not (self._by_row or self.reads_context)
        self.has_fast_path = suits_layout and (not self.redactor or self.redactor.may_be_flat)

    def lines(
        self, event: Event, exchange: Exchange, time_ms: int, rate: float, record: KafkaRecord, sink: Sink
    ) -> tuple[Lines, list[str]]:
        """An event's lines, and a rule's label for each match. Its bodies count values that became null."""
        size = batch_size(event, exchange.request.members) if self._by_row and exchange.is_batch else None
        matches = self.redactor.redact(exchange) if self.redactor else []
        if self.in_envelope:
            call_id = place(record, sink) if event.id is None else str(event.id)
            return envelope_lines(event, exchange, call_id, time_ms, rate, self._rows_from), matches
        reader = OutputReader(exchange.is_batch, in_one_line=not self._by_row)
        outputs = reader.read(exchange.outputs)
        exchange.outputs.non_finite += reader.allowance.non_finite
        if self._by_row:
            return row_lines(event, exchange, time_ms, rate, outputs, size), matches
        shaped = [
            (name, rows if isinstance(rows, Raw) else shape_rows(rows, exchange.is_batch))
            for name, rows in outputs.items()
            if rows
        ]
        request = exchange.request
        ours, roles = our_members(event, time_ms, rate, request.members, shaped, exchange.context)
        line = join_line(on_one_line(encode(request.text or request.members)), ours)
        return Lines(line, 1, [roles] if roles else ()), matches

    def call_lines(
        self, event: Event, exchange: Exchange, time_ms: int, rate: float, record: KafkaRecord, sink: Sink
    ) -> tuple[Lines, list[str]]:
        """As `lines`, for a captured call."""
        matches = []
        if self.redactor:
            copied = copied_fields(event, exchange)
            matches = self.redactor.redact(exchange)
            copy_fields(event, exchange, copied)
        if self._layout in ("mly", "rows"):
            return call_lines(event, exchange, time_ms, rate, self._rows_from, self._by_row), matches
        call_id = place(record, sink) if event.id is None else str(event.id)
        return envelope_lines(event, exchange, call_id, time_ms, rate, self._rows_from), matches
