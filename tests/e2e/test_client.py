"""The client in this process, against real Kafka."""

import asyncio
import logging
import random
import ssl
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from inferlog_client import Client, OidcLogin
from tests.client.offline import drops
from tests.client.proxy import Proxy
from tests.client.topic import ids, messages
from tests.e2e.harness import Rig, wait_until
from tests.e2e.secure_broker import PASSWORD, SUPERUSER, WAYS
from tests.e2e.token_server import SECRET


def client_of(rig, address=None, **settings):
    return Client(address or rig.address, events_topic=rig.events, examples_topic=rig.examples, **settings)


def log(client, numbers, text=""):
    for number in numbers:
        client.log_inference("m", {"text": text}, {}, id=number)


@pytest.fixture
def proxy(broker):
    with Proxy(broker.address) as down:
        yield down


def test_threads_and_coroutines_share_a_client_and_reuse_their_buffers(rig):
    def in_thread(first):
        scores = np.zeros(3)
        for number in range(first, first + 500):
            scores[:] = number
            client.log_inference("m", {}, {"y": scores}, id=number)
            client.log_example("d", scores, id=number)

    async def on_loop(number):
        with client.timed("m", {}, id=number) as call:
            await asyncio.sleep(0.01)
            call.outputs = {"y": [number] * 3}

    async def serve():
        await asyncio.gather(*map(on_loop, range(2000, 2500)))
        return await asyncio.to_thread(client.flush, 60)

    with client_of(rig) as client:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(in_thread, range(0, 2000, 500)))
        assert asyncio.run(serve())
        found = sorted((event["id"], event["outputs"]["y"]) for event in messages(rig))
        assert found == [(number, [number] * 3) for number in range(2500)]
        assert ids(rig, rig.examples) == list(range(2000))
    stats = client.stats()
    assert (stats.sent, stats.queued, stats.queued_bytes, drops(client)) == (4500, 0, 0, {})


def test_compression(rig, proxy):
    proxy.listen()
    sizes = {}
    for codec in (None, "gzip", "lz4", "snappy", "zstd"):
        proxy.produced_bytes = 0
        with client_of(rig, proxy.address, compression=codec) as client:
            log(client, [str(codec)], "same " * 20_000)
        sizes[codec] = proxy.produced_bytes
    assert ids(rig) == sorted(map(str, sizes))
    assert sizes.pop(None) > 100_000 and max(sizes.values()) < 10_000


def test_kafka_down_at_start_then_up_then_down_and_up_again(rig, proxy, caplog):
    with client_of(rig, proxy.address, max_spool_bytes=50_000) as client:
        log(client, range(1000))
        wait_until(lambda: "can't send" in caplog.text and "queue_full" in caplog.text)
        kept = client.stats().queued
        assert not client.flush(0) and drops(client) == {"queue_full": 1000 - kept}
        proxy.listen()
        assert client.flush(60)
        proxy.down()
        log(client, range(1000, 1100))
        wait_until(lambda: proxy.turned_away)
        assert client.stats().queued == 100
        proxy.up()
        assert client.flush(60)
    assert ids(rig) == [*range(kept), *range(1000, 1100)]


def test_lost_acknowledgements_make_no_duplicates(rig, proxy):
    proxy.replies_to_lose = 2
    proxy.listen()
    with client_of(rig, proxy.address) as client:
        log(client, range(100))
        assert client.flush(60)
    assert not proxy.replies_to_lose and ids(rig) == list(range(100))


def test_a_stalled_producer_is_replaced_and_its_batches_are_sent(rig, proxy, monkeypatch, caplog):
    proxy.listen()
    with client_of(rig, proxy.address) as client:
        log(client, [0])
        assert client.flush(60)
        proxy.down()
        monkeypatch.setattr("inferlog_client.sender._RECONNECT_AFTER_SECONDS", 0.1)
        log(client, [1])
        # Only a new producer fails this soon.
        wait_until(lambda: "can't send" in caplog.text, seconds=4)
        monkeypatch.undo()
        proxy.up()
        assert client.flush(60)
    assert ids(rig) == [0, 1]


def test_a_missing_topic_is_named_holds_up_no_other_and_is_found_later(rig, monkeypatch, caplog):
    monkeypatch.setattr("inferlog_client.sender._WARN_AFTER_SECONDS", 0.2)
    rig.events += "-late"
    with client_of(rig) as client:
        log(client, [1])
        client.log_example("d", [1])
        wait_until(lambda: client.stats().sent == 1 and f"can't send to {rig.events}" in caplog.text)
        rig.create_topic(rig.events)
        assert client.flush(60)
    assert ids(rig) == [1]


def test_a_message_that_kafka_refuses_is_dropped_alone(rig, caplog):
    rig.events += "-small"
    rig.create_topic(rig.events, configs={"max.message.bytes": "20000"})
    with client_of(rig) as client:
        log(client, range(5))
        log(client, [-1], random.Random(1).randbytes(30_000).hex())
        log(client, range(5, 10))
        assert client.flush(60)
    assert ids(rig) == list(range(10)) and drops(client) == {"too_large": 1}
    assert "max.message.bytes" in caplog.text


@pytest.fixture(scope="module")
def secure_rig(secure_broker, tmp_path_factory):
    with Rig(secure_broker.address, tmp_path_factory.mktemp("client"), partitions=1) as ready:
        yield ready


def secure_client(rig, broker, way, user=SUPERUSER, password=PASSWORD, ca_file=None):
    address, kafka = broker.settings(way, user)
    settings = {}
    if "ca_file" in kafka:
        settings["tls"] = ssl.create_default_context(cafile=ca_file or kafka["ca_file"])
    if "cert_file" in kafka:
        settings["tls"].load_cert_chain(kafka["cert_file"], kafka["key_file"])
    if "oauth" in kafka:
        settings["oauth"] = OidcLogin(broker.tokens.url, user, SECRET, tls=settings["tls"])
    if "username" in kafka:
        settings |= {"username": user, "password": password, "sasl_mechanism": kafka["sasl_mechanism"]}
    return client_of(rig, address, **settings)


@pytest.mark.parametrize("way", WAYS)
def test_tls_and_sasl(secure_rig, secure_broker, way, caplog):
    caplog.set_level(logging.DEBUG)
    with secure_client(secure_rig, secure_broker, way) as client:
        log(client, [way])
    assert PASSWORD not in caplog.text and way in ids(secure_rig)


def test_tls_true_trusts_the_systems_authorities(secure_rig, secure_broker, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(secure_broker.ca_file))
    with client_of(secure_rig, secure_broker.addresses["TLS"], tls=True) as client:
        log(client, ["system"])
    assert "system" in ids(secure_rig)


def test_the_right_to_write_is_enough(secure_rig, secure_broker):
    secure_broker.allow("sender", [("Write", "topic", secure_rig.events)])
    with secure_client(secure_rig, secure_broker, "plain", "sender") as client:
        log(client, ["sender"])
    assert "sender" in ids(secure_rig)


@pytest.mark.parametrize(
    ("way", "wrong", "cause"),
    [
        ("tls", "ca_file", "CERTIFICATE_VERIFY_FAILED"),
        ("plain", "password", "Authentication"),
        ("scram-512", "password", "Authentication"),
        ("plain", "user", "Authorization"),
    ],
)
def test_a_refusal_is_warned_of_with_its_cause(secure_rig, secure_broker, caplog, way, wrong, cause):
    value = {"ca_file": secure_broker.wrong_ca_file, "password": PASSWORD + "x", "user": "nobody"}[wrong]
    client = secure_client(secure_rig, secure_broker, way, **{wrong: value})
    log(client, ["refused"])
    wait_until(lambda: "can't send" in caplog.text)
    assert not client.close(0)
    assert cause in caplog.text and PASSWORD not in caplog.text


def test_what_kafka_refuses_for_good_is_dropped_with_its_cause(rig, caplog):
    rig.events += "-compacted"
    rig.create_topic(rig.events, configs={"cleanup.policy": "compact"})
    with client_of(rig) as client:
        log(client, range(10))
        client.log_example("d", [1])
        assert client.flush(30)
    assert drops(client) == {"refused": 10} and client.stats().sent == 1
    assert "as refused: Kafka answered INVALID_RECORD" in caplog.text
