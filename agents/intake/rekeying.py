"""Converts a record of a model server's own topic into one for the events topic."""

from typing import Literal, NamedTuple

import msgspec

from inferlog.agents.contract import KafkaRecord, explain
from inferlog.agents.intake import cloudevents, mlserver
from inferlog.client.halves import Body, Keyed
from inferlog.schemas.calls.times import MAX_TIME_MS
from inferlog.schemas.messages.half import MAX_BODY_BYTES, decode_half, is_half
from inferlog.schemas.messages.wrapping import INTAKE_HEADER

Format = Literal["mlserver", "cloudevents"]


class Rekeyed(NamedTuple):
    record: Keyed
    problem: str | None = None  # why it is on its way to the dead letters


def rekeyed(name: str, format: Format, record: KafkaRecord, position: str) -> Rekeyed:
    """Return the record as a half or an event. `position` names its topic, partition and offset."""
    try:
        return Rekeyed(_read(name, format, record, position))
    except Exception as error:
        return unreadable(position, explain(error, "bad_event")[1], record.value)


def unreadable(position: str, why: str, value: bytes | None = None) -> Rekeyed:
    """Return a record that the logs agent will reject, since it owns dead letters and their redaction."""
    if not value or len(value) > MAX_BODY_BYTES:
        value = msgspec.json.encode({"unread": position, "why": why})
    origin = (INTAKE_HEADER, f"{position}: {why}".encode(errors="replace"))
    return Rekeyed(Keyed(cloudevents.pairing_key(position), value, [origin]), why)


def _read(name: str, format: Format, record: KafkaRecord, position: str) -> Keyed:
    value, time_us = record.value or b"", min(max(record.timestamp, 0), MAX_TIME_MS) * 1000
    # A half that a capture source wrote, as from a topic that mirrors another cluster's.
    if is_half(record.headers):
        kept = [(header, text) for header, text in record.headers if text is not None]
        return Keyed(decode_half(record.headers, value).key, value, kept)
    headers = {header.lower(): text.decode(errors="replace") for header, text in record.headers if text}
    body = Body(MAX_BODY_BYTES)
    body.add(value)
    if format == "mlserver":
        return mlserver.as_half(record.key, headers, body, time_us, position, name)
    # Some producers of the structured mode set no content type.
    if "ce_type" in headers or "ce-type" in headers:
        event = cloudevents.binary(headers, body)
    else:
        [event] = cloudevents.structured(value, False, MAX_BODY_BYTES)
    return cloudevents.as_half(event, time_us) if event.side else cloudevents.as_event(event)
