import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferlog.client.halves import half
from inferlog.schemas.errors import DataError
from inferlog.schemas.messages.half import decode_half, is_half

LEAST = {"model": "m", "id": "a", "time_us": 1_769_903_999_999_999}
MOST = LEAST | {
    "id": 7,
    "model_version": "3",
    "route": "/v2/models/m/infer",
    "tags": {"x-tenant": "é"},
    "sample_pct": 10.0,
    "sample_salt": "s",
    "sample_key": "user",
    "content_encoding": "gzip",
    "size": 2**40,
    "sha256": "ab" * 32,
    "cut_off": True,
    "is_followed": True,
    "body_id": "b",
    "status": 502,
    "error": "down",
    "duration_us": 12,
    "first_token_us": 3,
}


@pytest.mark.parametrize("is_response", [False, True])
def test_the_reader_gets_all_that_the_writer_was_given(is_response):
    record = half(is_response, b"k", MOST, b"text/csv", b"\xff1,2")
    assert is_half(record.headers) and record.key == b"k"
    assert msgspec.structs.asdict(decode_half(record.headers, record.value)) == MOST | {
        "is_response": is_response,
        "is_piece": False,
        "is_replayed": False,
        "key": b"k",
        "content_type": "text/csv",
        "body": b"\xff1,2",
    }


def test_a_half_has_the_attributes_that_every_cloudevent_needs():
    record = half(False, b"k", LEAST, None, b"")
    assert {"ce_id", "ce_source", "ce_specversion", "ce_type"} <= dict(record.headers).keys()
    assert decode_half(record.headers, None).time_ms == 1_769_903_999_999


@pytest.mark.parametrize(
    "headers",
    [[], [("ce_type", None)], [("ce_type", b"com.shop.scored"), ("ce_id", b"1"), ("ce_call", b"{}")]],
)
def test_other_cloudevents_are_not_halves(headers):
    assert not is_half(headers)


@given(st.binary(max_size=30) | st.sampled_from([b'{"model":"\xff"}', b'{"x":' + b"[" * 60_000, b'{"id":1}']))
def test_wrong_facts_are_bad_input(facts):
    with pytest.raises(DataError, match="ce_call"):
        decode_half([("ce_type", b"inferlog.request"), ("ce_id", b"k"), ("ce_call", facts)], b"")
