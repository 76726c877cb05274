"""Which events are kept, and at what rate. The same event gets the same answer everywhere."""

import math
from hashlib import md5

from inferlog.agents.contract import KafkaRecord
from inferlog.agents.logs.request import Members, decode_members, field_value, request_text
from inferlog.agents.logs.settings import ModelSettings
from inferlog.schemas.files.dead_letter import REPLAY_HEADER
from inferlog.schemas.json_text import check_text
from inferlog.schemas.messages.event import Event


class Sampler:
    def __init__(self, settings: ModelSettings) -> None:
        self._pct = settings.sample_pct
        self._salt = settings.sample_salt
        self._salted = md5(f"{self._salt}:".encode(), usedforsecurity=False)
        self._field = settings.sample_key
        self._slow = settings.keep_slower_than_us
        self._keep_when = settings.keep_when
        # Digests compare as bytes just as their first 8 hex digits do as numbers.
        self._limit = min(math.ceil(self._pct / 100 * 2**32), 2**32 - 1).to_bytes(4)

    def rate(self, event: Event, record: KafkaRecord, topic: str, partition: int) -> float:
        """The percentage of such calls that reach the logs, or 0 where this one doesn't."""
        if self._slow is not None and (event.eval_duration_us or 0) > self._slow:
            return event.sample_pct
        key = producers_key = event.id
        if self._field or self._keep_when or event.sample_key:
            check_text(record.value or b"")
            request = decode_members(request_text(event.request)[0])
            if self._keep_when and self._is_kept_by_value(request):
                return event.sample_pct
            key, producers_key = _key(event, request, self._field), _key(event, request, event.sample_key)
        draw = self._salted.copy()
        draw.update(f"{_place(record, topic, partition) if key is None else key}".encode())
        if draw.digest() >= self._limit:
            return 0
        if event.sample_pct == 100:
            return self._pct
        # One hash drawn twice gives the smaller sample; two different draws multiply.
        if key is not None and event.sample_salt == self._salt and producers_key == key:
            return min(self._pct, event.sample_pct)
        return self._pct * event.sample_pct / 100

    def _is_kept_by_value(self, request: Members) -> bool:
        for path, wanted in self._keep_when.items():
            value = field_value(request, path)
            # A batch has a list here, and one match keeps the call.
            for item in value if isinstance(value, list) else [value]:
                if any(item == one and isinstance(item, bool) == isinstance(one, bool) for one in wanted):
                    return True
        return False


def _key(event: Event, request: Members, field: str | None) -> str | int | None:
    value = field_value(request, field) if field else None
    return value if type(value) in (str, int) else event.id


def _place(record: KafkaRecord, topic: str, partition: int) -> str:
    """Where the record first stood, so that a replayed dead letter isn't drawn a second time."""
    for name, origin in record.headers:
        if name == REPLAY_HEADER and origin:
            return f"{topic}/{origin.decode(errors='replace')}"
    return f"{topic}/{partition}/{record.offset}"
