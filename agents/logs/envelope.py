"""The envelope layout: a line per row, with the request and the outputs under keys of their own."""

import functools
from datetime import UTC, datetime

from inferlog.agents.logs.exchange import Exchange
from inferlog.agents.logs.spread import check_size, single_outputs, spread
from inferlog.schemas.bodies.body import encode
from inferlog.schemas.bodies.forms import REQUEST_MARKS, RESPONSE_MARKS
from inferlog.schemas.json_text import on_one_line
from inferlog.schemas.messages.envelope import Envelope
from inferlog.schemas.messages.event import Event

_MILLISECONDS = [f"{ms:03d}Z" for ms in range(1000)]


@functools.lru_cache(maxsize=4096)
def _second_text(second: int) -> str:
    return datetime.fromtimestamp(second, UTC).strftime("%Y-%m-%dT%H:%M:%S.")


def envelope_lines(
    event: Event, exchange: Exchange, call_id: str, time_ms: int, rate: float, rows_from: str | None
) -> list[bytes]:
    request, outputs = exchange.request, exchange.outputs
    line = Envelope(
        id=call_id,
        row=0,
        time=_second_text(time_ms // 1000) + _MILLISECONDS[time_ms % 1000],
        model=event.model,
        dict_hash=event.dict_hash,
        request=None,
        outputs=None,
    )
    if event.model_version is not None:
        line.model_version = str(event.model_version)
    if event.eval_duration_us is not None:
        line.eval_duration_us = int(event.eval_duration_us)
    if rate < 100:
        line.sample_pct = rate
    if exchange.context:
        for name, value in exchange.context.members().items():
            setattr(line, name, value)
    # The usual event has no form to look into. A test holds this to what `spread` would find.
    if (
        event.batch_size is None
        and not (rows_from or exchange.is_captured or request.is_list or outputs.is_list)
        and request.members.keys().isdisjoint(REQUEST_MARKS)
        and outputs.members.keys().isdisjoint(RESPONSE_MARKS)
    ):
        line.request, line.outputs = request.members, single_outputs(outputs)
        return [on_one_line(encode(line)) + b"\n"]
    asked, answered = spread(exchange, event.batch_size, rows_from)
    if asked.count > 1 or event.batch_size == 1:
        line.batch_size = asked.count
    if asked.count > 1:
        check_size(asked.count, len(encode(line)) + asked.repeated_bytes() + answered.repeated_bytes())
    lines = []
    for line.row, (line.request, line.outputs) in enumerate(zip(asked.each(), answered.each(), strict=True)):
        lines.append(on_one_line(encode(line)) + b"\n")
    return lines
