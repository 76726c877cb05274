"""A line of SageMaker Data Capture, which holds both halves of a call."""

from base64 import b64decode
from binascii import Error
from typing import Any

import msgspec

from inferlog.agents.intake.cloudevents import media_type, pairing_key, time_us
from inferlog.client import naming
from inferlog.client.halves import Body, Keyed, half
from inferlog.schemas.errors import DataError


class _Side(msgspec.Struct, rename="camel"):
    data: str = ""
    encoding: str = ""
    observed_content_type: str | None = None


class _Sides(msgspec.Struct, rename="camel"):
    endpoint_input: _Side | None = None
    endpoint_output: _Side | None = None


class _Metadata(msgspec.Struct, rename="camel"):
    event_id: str
    inference_time: str
    inference_id: str | None = None


class _Line(msgspec.Struct, rename="camel"):
    capture_data: _Sides
    event_metadata: _Metadata


def halves(line: bytes, model: str, max_body_bytes: int, sample_pct: float = 100) -> list[Keyed]:
    """Return a line's request and response. One that was not captured is empty, so that the other pairs.

    `sample_pct` is the percentage of its calls that the endpoint captures, which no line states.
    """
    try:
        call = msgspec.json.decode(line, type=_Line)
    except msgspec.DecodeError as error:
        raise DataError(f"not SageMaker Data Capture: {error}") from None
    except (UnicodeDecodeError, RecursionError):
        raise DataError("not SageMaker Data Capture: not UTF-8, or nested too deeply") from None
    about, sides = call.event_metadata, call.capture_data
    key = pairing_key(model, about.event_id)
    # The id by which SageMaker's ground truth names a call.
    id = naming.first_id(about.inference_id, about.event_id, key.decode())
    shared: dict[str, Any] = {"model": model, "id": id, "route": "/invocations"}
    shared["time_us"] = time_us(about.inference_time)
    if sample_pct < 100:
        shared["sample_pct"] = sample_pct
    return [
        _half(is_response, key, dict(shared), side or _Side(), max_body_bytes)
        for is_response, side in ((False, sides.endpoint_input), (True, sides.endpoint_output))
    ]


def _half(is_response: bool, key: bytes, facts: dict[str, Any], side: _Side, max_body_bytes: int) -> Keyed:
    body = Body(max_body_bytes)
    try:
        body.add(b64decode(side.data, validate=True) if side.encoding == "BASE64" else side.data.encode())
    except (Error, ValueError):
        raise DataError("its data is not the base64 that its encoding says") from None
    content_type = side.observed_content_type or {"CSV": "text/csv"}.get(side.encoding, "")
    # SageMaker's CSV has no header row, and a first row of words would look like one.
    if media_type(content_type) == "text/csv" and "header=" not in content_type:
        content_type += "; header=absent"
    value = body.take(facts)
    return half(is_response, key, facts, content_type[:1000].encode(), value)
