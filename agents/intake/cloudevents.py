"""CloudEvents that hold a request or a response, as KServe's logger and Seldon write them.

The one reader for both transports, HTTP and Kafka, and both modes, binary and structured.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec import Raw

from inferlog.client import naming
from inferlog.client.halves import Body, Keyed, half
from inferlog.client.stamps import ONCE, digest
from inferlog.schemas.calls.times import EPOCH, parse_moment
from inferlog.schemas.errors import DataError
from inferlog.schemas.json_text import mended
from inferlog.schemas.messages.wrapping import unwrapped

STRUCTURED, BATCH = "application/cloudevents+json", "application/cloudevents-batch+json"
_MAX_ATTRIBUTE_BYTES = 2**16
_MAX_BATCH = 1000
# Attributes that may differ from one delivery of an event to the next.
_OF_THE_ATTEMPT = ("traceparent", "tracestate", "knativearrivaltime", "knativebrokerttl", "datacontenttype")
_members = msgspec.json.Decoder(dict[str, Raw]).decode


@dataclass
class CloudEvent:
    attributes: dict[str, str]
    content_type: str
    data: Body

    def __post_init__(self) -> None:
        if missing := [name for name in ("id", "type") if not self.attributes.get(name)]:
            raise DataError(f"not a CloudEvent: it has no {' and no '.join(missing)}")

    @property
    def side(self) -> str | None:
        """Return "request" or "response", by the end of the event's type, or None for any other."""
        last = self.attributes["type"].rpartition(".")[2]
        return last if last in ("request", "response") else None

    def once(self) -> tuple[str, bytes]:
        """Return the header by which a worker knows this event if it is sent again.

        By the standard, source and id would do. But KServe takes the id from callers, who may reuse one.
        """
        facts = {name: value for name, value in self.attributes.items() if name not in _OF_THE_ATTEMPT}
        body = self.data.take(facts)
        return ONCE, digest(ascii(sorted(facts.items())), body)


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def binary(headers: Mapping[str, str], data: Body) -> CloudEvent:
    """Return the event in a message of the binary mode, whose header names must be in lower case.

    HTTP's headers (ce-id) have percent-encoded values, but for KServe's, and Kafka's (ce_id) don't.
    """
    is_plain = headers.get("ce-type", "").startswith("org.kubeflow.serving.")
    attributes = {
        name[3:]: value if is_plain or name[2] == "_" else naming.attribute(value)
        for name, value in headers.items()
        if name.startswith(("ce-", "ce_"))
    }
    if not attributes:
        raise DataError(f"not a CloudEvent: it has no ce- headers, and its content type is not {STRUCTURED}")
    if encoding := headers.get("content-encoding"):
        attributes["contentencoding"] = encoding
    return CloudEvent(attributes, headers.get("content-type", ""), data)


def structured(text: bytes, is_batch: bool, max_body_bytes: int) -> list[CloudEvent]:
    """Return the events in a message of the structured mode. It may be compressed, or have a bare NaN."""
    text, _ = mended(unwrapped(text))
    try:
        events = msgspec.json.decode(text, type=list[Raw]) if is_batch else [Raw(text)]
        if len(events) > _MAX_BATCH:
            raise DataError(f"a batch holds up to {_MAX_BATCH} events")
        return [_from_members(_members(event), max_body_bytes) for event in events]
    except msgspec.DecodeError as error:
        raise DataError(f"not a CloudEvent in JSON: {error}") from None
    except (UnicodeDecodeError, RecursionError):
        raise DataError("not a CloudEvent in JSON: not UTF-8, or nested too deeply") from None


def _from_members(members: dict[str, Raw], max_body_bytes: int) -> CloudEvent:
    # Kept as text, so that the data's numbers keep their formatting.
    data, encoded = bytes(members.pop("data", b"null")), members.pop("data_base64", None)
    values = {
        name: msgspec.json.decode(raw) for name, raw in members.items() if len(raw) < _MAX_ATTRIBUTE_BYTES
    }
    attributes = {name.lower(): str(value) for name, value in values.items() if isinstance(value, str | int)}
    content_type = attributes.get("datacontenttype", "" if data == b"null" else "application/json")
    if encoded and (digits := msgspec.json.decode(encoded, type=bytes | None)) is not None:
        data = digits
    elif data == b"null":
        data = b""
    elif data.startswith(b'"') and not media_type(content_type).endswith("json"):
        data = msgspec.json.decode(data, type=str).encode()
    body = Body(max_body_bytes)
    body.add(data)
    return CloudEvent(attributes, content_type, body)


def as_half(event: CloudEvent, now_us: int, model: str | None = None) -> Keyed:
    """Return a request or response event as a half. `now_us` is its time if it has none of its own."""
    get = event.attributes.get
    # Seldon gives each event an id of its own, and both the same requestid.
    call_id = get("requestid") or event.attributes["id"]
    named = naming.first_model(model, get("modelid"), get("inferenceservicename"))
    body_id, in_body = event.data.names(want_model=not named)
    tags = _tags(get("annotations")) | _tags(get("metadata"))
    if get("component", "predictor") != "predictor":
        tags["component"] = event.attributes["component"][:100]
    key = pairing_key(
        call_id, *(get(name, "") for name in ("namespace", "inferenceservicename", "modelid", "component"))
    )
    id = naming.first_id(body_id, tags.get("x-request-id"), call_id)
    facts: dict[str, Any] = {
        "model": named or naming.first_model(in_body, get("source")) or "default",
        "id": key.decode() if id is None else id,
        "time_us": time_us(when) if (when := get("time")) else now_us,
    }
    if tags:
        facts["tags"] = tags
    if encoding := get("contentencoding"):
        facts["content_encoding"] = encoding[:100]
    body = event.data.take(facts)
    content_type = event.content_type[:1000].encode(errors="replace")
    record = half(event.side == "response", key, facts, content_type, body)
    return record._replace(headers=[*record.headers, event.once()])


def as_event(event: CloudEvent) -> Keyed:
    """Return the inference event in the data of a CloudEvent that is no request and no response."""
    if event.data.size > event.data.limit or not event.data.names(want_model=True)[1]:
        raise DataError(
            "its type ends in neither .request nor .response, and its data is not an inference event "
            f"of up to {event.data.limit} bytes"
        )
    return Keyed(pairing_key(event.attributes["id"]), event.data.take({}), [event.once()])


def pairing_key(*parts: str) -> bytes:
    """Return the Kafka key by which a request and its response are paired: a hash of the parts.

    The call's id is not enough. A transformer and its predictor log under one id, and so may two services.
    """
    return blake2b(ascii(parts).encode(), digest_size=16).hexdigest().encode()


def time_us(text: str) -> int:
    """Return an ISO 8601 time as microseconds since 1970, in which a call's duration is measured."""
    with suppress(DataError):
        if (moment := parse_moment(text)) >= EPOCH:
            return (moment - EPOCH) // timedelta(microseconds=1)
    raise DataError("its time is not like 2026-01-31T23:59:59Z")


def _tags(text: str | None) -> dict[str, str]:
    """Return KServe's metadata as tags, without the credentials that its own allow-list may let through."""
    try:
        decoded = msgspec.json.decode(text or "{}", type=dict[str, str | list[str]])
    except (msgspec.DecodeError, RecursionError):
        return {}
    tags = {
        name.lower()[:100]: naming.tag(value if isinstance(value, str) else ", ".join(value))[
            : naming.MAX_TAG_BYTES // 4
        ]
        for name, value in decoded.items()
        if not naming.is_secret(name) and name.lower() != "inference-header-content-length"
    }
    return dict(list(tags.items())[: naming.MAX_TAGS])
