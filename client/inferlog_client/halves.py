"""Keeps a captured body and writes it as half of a call, as schemas/messages/half.py reads it."""

from hashlib import sha256
from typing import Any, NamedTuple
from zlib import crc32

import orjson

from . import naming

Headers = list[tuple[str, bytes]]
# A CloudEvent's source and id are unique together, and the halves share the id.
_REQUEST, _RESPONSE = (
    [("ce_type", b"inferlog." + side), ("ce_specversion", b"1.0"), ("ce_source", b"/" + side)]
    for side in (b"request", b"response")
)


class Keyed(NamedTuple):
    """A Kafka record that has a key."""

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


class Body:
    """All of a body up to a limit, and past it only its size, its hash and its two ends."""

    __slots__ = ("_hash", "data", "limit", "size", "tail")

    def __init__(self, limit: int) -> None:
        self.limit, self.size, self.data, self.tail = limit, 0, bytearray(), b""
        self._hash: Any = None

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        if self.size <= self.limit:
            self.data += chunk
            return
        edge = naming.EDGE_BYTES
        if not self._hash:
            start = self.kept()
            self._hash, self.tail = sha256(start), start[-edge:]
            self.data = bytearray(start[:edge] + chunk[:edge])[:edge]
        self._hash.update(chunk)
        self.tail = (self.tail + chunk[-edge:])[-edge:]

    @property
    def is_left_out(self) -> bool:
        return self._hash is not None

    def kept(self) -> bytes:
        """Return the whole body, or past the limit its start."""
        return bytes(self.data)

    def names(self, want_model: bool) -> tuple[Any, Any]:
        """Return the call's id and model as the body gives them, or None for each."""
        data = self.kept()
        return naming.in_edges(data, self.tail) if self._hash else naming.in_body(data, want_model)

    def take(self, facts: dict[str, Any], keep: bool = True) -> bytes:
        """Return the half's value. For a body left out, add its size and hash to `facts`."""
        data = self.kept()
        if keep and not self._hash:
            return data
        facts["size"], facts["sha256"] = self.size, (self._hash or sha256(data)).hexdigest()
        return b""
