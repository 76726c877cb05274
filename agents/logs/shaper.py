"""One model's way from an event to its lines. This is the plain version, which takes any event."""

import msgspec
from msgspec import Raw

from inferlog.agents.logs.line import join_line, our_members, shape_outputs
from inferlog.agents.logs.outputs import OutputReader
from inferlog.agents.logs.redaction import Redactor
from inferlog.agents.logs.request import decode_members, request_text
from inferlog.agents.logs.rows import batch_size, row_lines
from inferlog.agents.logs.sampling import Sampler
from inferlog.agents.logs.settings import ModelSettings
from inferlog.agents.logs.spelled import LONG, spelled, spelled_packed
from inferlog.schemas.messages.event import Event
from inferlog.schemas.tensor import Packed


class Shaper:
    def __init__(self, settings: ModelSettings, hmac_key: bytes) -> None:
        self.sampler = Sampler(settings) if settings.sample_pct < 100 else None
        self._redactor = Redactor(settings, hmac_key) if settings.redacts else None
        self._by_row = settings.layout == "rows"
        self.allows_fast_path = not (self._redactor or self._by_row)

    def lines(self, event: Event, time_ms: int, rate: float) -> tuple[list[bytes], int]:
        """The event's lines, and how many non-finite values were found on the way."""
        request, non_finite = request_text(event.request)
        members = decode_members(request)
        batch = event.batch_size is not None or "batch_size" in members
        size = batch_size(event, members) if batch and self._by_row else None
        reader = OutputReader(batch)
        outputs = reader.read(event)
        if self._redactor:
            request, members = self._redactor.request(request, members)
            outputs = self._redactor.outputs(outputs)
        if self._by_row:
            lines = row_lines(event, time_ms, rate, members, outputs, size)
        else:
            shaped = [
                (name, _spelled(event, name, batch) or one) for name, one in shape_outputs(outputs, batch)
            ]
            ours = our_members(event, time_ms, rate, members, shaped)
            lines = [join_line(request, ours)]
        return lines, non_finite + reader.non_finite


def _spelled(event: Event, name: str, batch: bool) -> Raw | None:
    if not isinstance(event.outputs, dict):
        return None
    text = bytes(event.outputs[name])
    if text.startswith(b"{"):
        return spelled_packed(msgspec.json.decode(text, type=Packed), batch)
    return spelled(text, batch) if len(text) > LONG else None
