"""The collector in this process, with real Kafka."""

import base64
import hashlib
import json
from collections import Counter
from types import SimpleNamespace

import httpx
import pytest
from aiohttp import web

from inferlog.client.spool import SpoolSettings, spool_root
from inferlog.client.stamps import ONCE
from inferlog.pipeline.capture.collector import Collector
from inferlog.pipeline.capture.source import CaptureSource
from inferlog.pipeline.settings import Settings
from inferlog.schemas.messages.half import is_half
from tests.client.proxy import Proxy as KafkaGate
from tests.e2e.capture import halves_on, records_on
from tests.e2e.harness import wait_until

KSERVE = {
    "Ce-Id": "c1",
    "Ce-Type": "org.kubeflow.serving.inference.request",
    "Ce-Inferenceservicename": "churn",
    "Ce-Time": "2026-01-31T23:59:59.999999999Z",
}
SIDES = "request", "response"
STRUCTURED = {"Content-Type": "application/cloudevents+json; charset=utf-8"}


@pytest.fixture
def site(rig, on_loop):
    with KafkaGate(rig.address) as gate:
        settings = Settings(broker=gate.address, logs={"topics": [rig.events]})
        source = CaptureSource(settings, "gzip", 2**20, SpoolSettings(spool_root(True), 100_000))
        collector = Collector(source, model=None, token=b"t0ken", max_body_bytes=1000, max_request_bytes=5000)
        runner = web.AppRunner(collector.app(), auto_decompress=False)
        on_loop(runner.setup())
        on_loop(web.TCPSite(runner, "127.0.0.1", 0).start())
        url = "http://{}:{}".format(*runner.addresses[0])
        with httpx.Client(base_url=url, headers={"Authorization": "bearer t0ken"}, timeout=30) as http:
            yield SimpleNamespace(
                post=lambda headers, body: http.post("/", headers=headers, content=body), gate=gate
            )
        on_loop(runner.cleanup())
        source.producer.close(0)


def test_no_2xx_until_kafka_has_it_and_a_retry_is_not_a_second_copy(site, rig, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("inferlog.pipeline.kafka.send.ANSWER_SECONDS", 0.05)
        assert [site.post(KSERVE, b"{}").status_code for _ in range(2)] == [503, 503]
    site.gate.listen()
    assert site.post(KSERVE | {"Ce-Id": "c2"}, b"{}").status_code == 200
    assert sorted(half.id for half in halves_on(rig)) == ["c1", "c2"]


def test_all_modes_give_the_same_halves(site, rig):
    site.gate.listen()
    members = {name[3:].lower(): value for name, value in KSERVE.items()}
    body = b'{"x": 1.50}'
    events = [
        json.dumps(members).encode()[:-1] + b', "data": %b}' % body,
        json.dumps(members | {"data_base64": base64.b64encode(body).decode()}).encode(),
        json.dumps(members | {"datacontenttype": "text/plain", "data": body.decode()}).encode(),
    ]
    replies = [site.post(KSERVE, body), *(site.post(STRUCTURED, event) for event in events)]
    replies.append(
        site.post({"Content-Type": "application/cloudevents-batch+json"}, b"[%b]" % b",".join(events))
    )
    assert all(reply.is_success for reply in replies)
    found = [(half.key, half.model, half.id, half.time_us, half.body) for half in halves_on(rig)]
    assert set(found) == {(found[0][0], "churn", "c1", 1_769_903_999_999_999, body)}
    assert len({dict(record.headers)[ONCE] for record in records_on(rig)}) == 1


def test_limits_and_refusals(site, rig):
    site.gate.listen()
    other = KSERVE | {"Ce-Type": "com.shop.scored"}
    cases = [
        (KSERVE | {"Authorization": "Bearer wrong"}, b"{}", 401, "token"),
        (KSERVE | {"Authorization": "t0ken"}, b"{}", 401, "token"),
        (KSERVE, bytes(5001), 413, "5000"),
        (KSERVE, iter([bytes(3000)] * 2), 413, "5000"),
        (STRUCTURED, iter([bytes(3000)] * 2), 413, "5000"),
        ({}, b"{}", 400, "no ce- headers, and its content type is not application/cloudevents+json"),
        ({"Ce-Source": "s"}, b"{}", 400, "no id and no type"),
        (KSERVE | {"Ce-Time": "planted"}, b"{}", 400, "its time"),
        (STRUCTURED, b'["planted"]', 400, "not a CloudEvent"),
        (STRUCTURED, b'{"id": "1", "type": "a.request", "data_base64": "planted!"}', 400, "base64"),
        (other, b'{"planted": 1}', 400, "neither"),
        (other, b'{"model": "m"}', 200, ""),
        (KSERVE | {"Ce-Metadata": '{"Cookie": ["planted"], "X-Tenant": ["a"]}'}, bytes(5000), 200, ""),
    ]
    for headers, body, status, cause in cases:
        reply = site.post(headers, body)
        assert reply.status_code == status and cause in reply.text and "planted" not in reply.text
    [half] = halves_on(rig)
    assert (half.body, half.sha256, half.tags) == (
        b"",
        hashlib.sha256(bytes(5000)).hexdigest(),
        {"x-tenant": "a"},
    )
    assert [record.value for record in records_on(rig) if not is_half(record.headers)] == [b'{"model": "m"}']


def test_a_full_spool_refuses_whole_calls(site, rig, monkeypatch):
    def post(number, side):
        return site.post(
            KSERVE | {"Ce-Id": f"c{number}", "Ce-Type": f"a.{side}"},
            b"x" * 900 if side == "request" else b"1",
        )

    with monkeypatch.context() as patch:
        patch.setattr("inferlog.pipeline.kafka.send.ANSWER_SECONDS", 0)
        refused = [
            number
            for number in range(70)
            if {"queue_full" in post(number, side).text for side in SIDES} == {True}
        ]
    site.gate.listen()
    wait_until(lambda: post("last", "response").is_success)
    sides = Counter(half.id for half in halves_on(rig))
    assert refused and sides == {f"c{number}": 2 for number in range(70) if number not in refused} | {
        "clast": 1
    }
