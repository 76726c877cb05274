"""Removes what serialisers put around a message's JSON, or tells the producer how to leave it out."""

import codecs
import re

from inferlog.schemas.errors import DataError
from inferlog.schemas.inflate import inflated

# On a record that an intake could not read: where it came from, and why.
INTAKE_HEADER = "inferlog-intake"
_UTF_16 = re.compile(rb"\xff\xfe|\xfe\xff|\0\{\0|\{\0")
_CONNECT = re.compile(rb'\s*+\{\s*+"(?:schema|payload)"\s*+:')
_DATA_CAPTURE = re.compile(rb'\s*+\{\s*+"captureData"\s*+:')


def unwrapped(value: bytes) -> bytes:
    """Return the value without compression, a BOM or Schema Registry's frame."""
    if _UTF_16.match(value):
        raise DataError("the value is UTF-16: have the producer encode it as UTF-8")
    if value[:1] == b"\0" and len(value) > 5:
        if not value[5:64].lstrip().startswith(b"{"):
            raise DataError(
                "the value has Schema Registry's frame around something other than JSON, "
                "such as Avro or protobuf: use the producer's JSON serialiser"
            )
        return value[5:]
    return (inflated(value) if value[:1] in b"\x1f\x28" else value).removeprefix(codecs.BOM_UTF8)


def check_not_nested(text: bytes) -> None:
    """Raise a DataError with advice if JSON that failed to decode has the message wrapped inside it."""
    if text[:64].lstrip().startswith(b'"'):
        raise DataError(
            "the value is one JSON string, as when a message is serialised twice: "
            "give the producer the object, or its text with no JSON serialiser"
        ) from None
    if _CONNECT.match(text) and b'"schema"' in text and b'"payload"' in text:
        raise DataError(
            "the message is inside Kafka Connect's schema and payload: "
            "set value.converter.schemas.enable=false on the connector"
        ) from None
    if _DATA_CAPTURE.match(text):
        raise DataError(
            "the message is a line of SageMaker Data Capture: use inferlog send events --format data-capture"
        ) from None
