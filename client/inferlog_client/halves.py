"""Writes half of a captured call, as the worker's schemas/messages/half.py reads it."""

from typing import Any, NamedTuple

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
    """`facts` are fields of the reader's Half: model, id and time_us, and any others."""
    # The copy lets go of orjson's work buffer, which is many times the size of the text.
    headers = [
        *(_RESPONSE if is_response else _REQUEST),
        ("ce_id", key),
        ("ce_call", b"%b" % orjson.dumps(facts)),
    ]
    if content_type:
        headers.append(("content-type", content_type))
    return Keyed(key, body, headers)
