import gzip
import json

import pytest

from inferlog.agents.intake.rekeying import rekeyed
from inferlog.agents.record import PlainRecord
from inferlog.client.stamps import ONCE
from inferlog.schemas.messages.half import decode_half, is_half
from tests.agents.logs.running import rejection, run
from tests.e2e.capture import captured, value_of

CALL = {"id": "c1", "type": "org.kubeflow.serving.inference.request", "inferenceservicename": "churn"}


def through(format, value, headers=(), key=None, place="t/0/7"):
    record = PlainRecord(7, 1234, value, key, [(name, text.encode()) for name, text in headers])
    return rekeyed("shop", format, record, place)


def half_of(out):
    assert out.problem is None
    return decode_half(out.record.headers, out.record.value)


@pytest.mark.parametrize("case", captured("mlserver-kafka"), ids=lambda case: case["case"])
def test_the_records_of_one_call_to_mlserver_get_one_key(case):
    halves = [
        half_of(through("mlserver", value_of(m), m["headers"], value_of(m, "key_b64"), f"{m['topic']}/0/7"))
        for m in case["messages"]
    ]
    assert [(half.is_response, half.body) for half in halves] == [
        (message["topic"] == "mlserver-output", value_of(message)) for message in case["messages"]
    ]
    assert {half.model for half in halves} == {case["expect"]["model"] or "shop"}
    assert len({half.key for half in halves}) == (1 if case["expect"].get("pairable", True) else 2)
    assert halves[0].id == case["expect"].get("id", halves[0].id)
    assert not any(half.is_probe or half.tags for half in halves)


def test_both_modes_of_cloudevents_give_the_same_half_and_a_half_stays_one():
    binary = through("cloudevents", b"[1]", [(f"ce_{name}", text) for name, text in CALL.items()])
    structured = through("cloudevents", json.dumps(CALL | {"data": [1]}).encode())
    again = through("cloudevents", b"[1]", [(name, text.decode()) for name, text in binary.record.headers])
    found = {(h.key, h.model, h.id, h.time_ms, h.body) for h in map(half_of, (binary, structured, again))}
    assert found == {(binary.record.key, "churn", "c1", 1234, b"[1]")}


def test_a_cloudevent_may_hold_a_whole_event():
    out = through("cloudevents", b'{"id": "1", "type": "scored", "data": {"model": "m"}}')
    assert (out.record.value, [*dict(out.record.headers)], out.problem) == (b'{"model": "m"}', [ONCE], None)


@pytest.mark.parametrize("value", [b"planted", b'{"id": "1", "type": "x", "data": "planted"}'])
def test_what_is_no_call_goes_on_whole_but_for_its_headers(value):
    out = through("cloudevents", value, [("authorization", "planted")])
    assert out.record.value == value and not is_half(out.record.headers)
    assert out.problem and "planted" not in repr((out.problem, out.record.headers))


@pytest.mark.parametrize("wrap", [gzip.compress, b"\xef\xbb\xbf".__add__, b"\0\0\0\0\7".__add__])
def test_a_structured_event_may_be_wrapped_and_hold_nan(wrap):
    text = json.dumps(CALL | {"data": [1, float("nan")]}).encode()
    assert half_of(through("cloudevents", wrap(text))).body == b"[1, null]"


def test_the_dead_letter_has_the_intakes_cause():
    record = through("cloudevents", json.dumps(CALL | {"time": "noon"}).encode()).record
    [(_, detail)] = run([record.value], headers=record.headers).rejects
    assert detail.startswith("an intake could not read t/0/7: its time is not like")


def test_data_capture_among_events_is_named():
    assert "--format data-capture" in rejection(b'{"captureData": {}, "eventMetadata": {}}')


def test_no_credential_becomes_a_tag():
    secret = ["X-Api-Key-Id", "X-Amzn-Oidc-Data", "X-Bearer", "X-Ms-Client-Principal", "X-Userinfo"]
    given = dict.fromkeys(secret, "planted") | {"Referer": ["https://u:planted@app/a?key=planted"]}
    out = through("cloudevents", json.dumps(CALL | {"metadata": json.dumps(given)}).encode())
    assert half_of(out).tags == {"referer": "https://app/a"}


def test_a_response_of_mlserver_is_known_without_its_headers():
    asked = half_of(through("mlserver", b'{"id": "a", "inputs": []}', [("mlserver-model", "m")], b"k"))
    answered = half_of(through("mlserver", b'{"model_name": "m", "id": "a", "outputs": []}', key=b"k"))
    assert (answered.is_response, answered.key, answered.body_id) == (True, asked.key, asked.body_id)


@pytest.mark.parametrize(
    ("kind", "sent", "read"),
    [
        ("shop.request", "caf%C3%A9%20%25", "café %"),
        ("shop.request", "50% of a%20b", "50% of a%20b"),
        ("shop.request", "a%ff", "a%ff"),
        (CALL["type"], "a%20b", "a%20b"),
    ],
)
def test_an_http_header_is_percent_decoded_only_if_it_was_encoded(kind, sent, read):
    assert half_of(through("cloudevents", b"[1]", [("ce-type", kind), ("ce-id", sent)])).id == read
