import base64
import json

import pytest

from inferlog.agents.intake.data_capture import halves
from inferlog.schemas.errors import DataError
from inferlog.schemas.messages.half import decode_half


def captured(request, response, **metadata):
    about = {"eventId": "e1", "inferenceTime": "2026-01-31T23:59:59Z"} | metadata
    sides = {name: side for name, side in (("endpointInput", request), ("endpointOutput", response)) if side}
    return json.dumps({"captureData": sides, "eventMetadata": about, "eventVersion": "0"}).encode()


def read(line):
    return [decode_half(record.headers, record.value) for record in halves(line, "m", 100)]


def test_each_encoding_gives_the_bytes_that_were_sent():
    csv = {"observedContentType": "text/csv", "encoding": "CSV", "data": "gold,30"}
    packed = {"encoding": "BASE64", "data": base64.b64encode(b"\xff0").decode()}
    request, response = read(captured(csv, packed, inferenceId="order-7"))
    assert (request.body, request.content_type, response.body) == (
        b"gold,30",
        "text/csv; header=absent",
        b"\xff0",
    )
    assert (request.id, request.time_ms, request.key) == ("order-7", 1_769_903_999_000, response.key)


def test_a_side_that_was_not_captured_is_empty_and_a_large_one_is_its_size():
    request, response = read(captured(None, {"encoding": "JSON", "data": "1" * 101}))
    assert (request.id, request.body, request.is_probe, response.size) == ("e1", b"", False, 101)


@pytest.mark.parametrize(
    "line",
    [
        b'{"model": "planted"}',
        b"planted",
        captured({"encoding": "BASE64", "data": "planted é"}, None),
        captured(None, None, inferenceTime="planted"),
    ],
)
def test_other_lines_are_bad_input(line):
    with pytest.raises(DataError) as refusal:
        read(line)
    assert "planted" not in str(refusal.value)
