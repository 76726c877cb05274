"""Writes half of a captured call, as the worker's schemas/messages/half.py reads it."""

from hashlib import sha256
from typing import Any, NamedTuple
from zlib import crc32

import orjson

Headers = list[tuple[str, bytes]]
# A CloudEvent's source and id are unique together, and the halves share the id.
_REQUEST, _RESPONSE = (
    [("ce_type", b"inferlog." + side), ("ce_specversion", b"1.0"), ("ce_source", b"/" + side)]
    for side in (b"request", b"response")
)


class Keyed(NamedTuple):
    """A Kafka record whose key chooses its partition."""

    key: bytes
    value: bytes
    headers: Headers


def half(
    is_response: bool, key: bytes, facts: dict[str, Any], content_type: bytes | None, body: bytes
) -> Keyed:
    """Return the record of a request or a response. `facts` are fields of the worker's Half."""
    # The copy lets go of orjson's work buffer, which is many times the size of the text.
    headers = [
        *(_RESPONSE if is_response else _REQUEST),
        ("ce_id", key),
        ("ce_call", b"%b" % orjson.dumps(facts)),
    ]
    if content_type:
        headers.append(("content-type", content_type))
    return Keyed(key, body, headers)


def without_body(record: Keyed) -> Keyed | None:
    """Return the half with a size and a hash instead of its body, or None if it has no body to drop."""
    named = dict(record.headers)
    if not record.value or "ce_call" not in named:
        return None
    facts = orjson.loads(named["ce_call"])
    facts |= {"size": len(record.value), "sha256": sha256(record.value).hexdigest()}
    return Keyed(record.key, b"", list((named | {"ce_call": orjson.dumps(facts)}).items()))


def partition_of(key: bytes, partitions: int) -> int:
    """Return a key's partition. CRC-32 is librdkafka's default; Java's murmur2 is slow in Python."""
    return crc32(key) % partitions
