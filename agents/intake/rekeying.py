"""Converts a CloudEvent, or a record of MLServer's Kafka server, into a record for the events topic.

MLServer replaces a request's id with the record's key. Calls that share a key can therefore only be paired
in order, unless the response's body has the request's id.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from inferlog.agents.contract import KafkaRecord, explain
from inferlog.agents.intake import cloudevents
from inferlog.client import naming
from inferlog.client.halves import Body, Keyed, half
from inferlog.client.stamps import LOSSES, ONCE, STAMP, digest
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
        kept = {header: text for header, text in record.headers if text is not None and header != STAMP}
        half_read = decode_half(record.headers, value)
        if half_read.is_piece:  # its key is that of its record, which it must follow to one partition
            return Keyed(record.key or half_read.key, value, list(kept.items()))
        key = half_read.key
        kept.setdefault(ONCE, digest(key, kept["ce_type"], kept["ce_call"], value))
        return Keyed(key, value, list(kept.items()))
    if losses := dict(record.headers).get(LOSSES):
        return Keyed(cloudevents.pairing_key(position), value, [(LOSSES, losses)])
    headers = {header.lower(): text.decode(errors="replace") for header, text in record.headers if text}
    body = Body(MAX_BODY_BYTES)
    body.add(value)
    if format == "mlserver":
        return _mlserver_half(record.key, headers, body, time_us, position, name)
    # Some producers of the structured mode set no content type.
    if "ce_type" in headers or "ce-type" in headers:
        event = cloudevents.binary(headers, body)
    else:
        [event] = cloudevents.structured(value, False, MAX_BODY_BYTES)
    return cloudevents.as_half(event, time_us) if event.side else cloudevents.as_event(event)


def _mlserver_half(
    key: bytes | None, headers: Mapping[str, str], body: Body, time_us: int, position: str, service: str
) -> Keyed:
    """Return one of MLServer's records as a half. `service` is the model of a record that names none.

    A request with no id gets its `position` in Kafka as one. No response will match, since MLServer makes up
    another.
    """
    model = headers.get("mlserver-model")
    body_id, in_body = body.names(want_model=not model)
    # A model that sets headers of its own may leave out MLServer's. Only a response's body names the model.
    kind = headers.get("ce-type", ".response" if in_body else "")
    is_response = not model and kind.endswith(".response")
    model = naming.first_model(*((headers.get("ce-modelid"), in_body) if is_response else [model])) or service
    # MLServer answers under the record's key, and only without one under the body's id.
    call_id = key.decode(errors="replace") if key else body_id
    call = cloudevents.pairing_key("mlserver", model, str(call_id or position))
    id = naming.first_id(call_id, position, call.decode())
    facts: dict[str, Any] = {"model": model, "id": id, "time_us": time_us}
    if (own_id := naming.first_id(body_id)) is not None and str(own_id) != str(call_id):
        facts["body_id"] = str(own_id)
    if version := naming.first_model(headers.get("mlserver-version")):
        facts["model_version"] = version
    value = body.take(facts)
    return half(is_response, call, facts, b"application/json", value)
