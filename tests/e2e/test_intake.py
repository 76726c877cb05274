"""The intake agent in a worker, with real Kafka."""

import asyncio
import itertools
import json
import random
import re
import signal
import threading
import time
from collections import Counter

import pytest
from aiokafka import AIOKafkaProducer

from tests.e2e.capture import halves_on
from tests.e2e.harness import wait_until

REQUEST = [("mlserver-model", b"m")]
RESPONSE = [("Ce-Type", b"io.seldon.serving.inference.response"), ("Ce-Modelid", b"m")]


@pytest.fixture
def topics(rig):
    names = [f"{rig.events}-{side}" for side in ("in", "out")]
    for name in names:
        rig.create_topic(name)
    rig.settings |= {"agent": "logs", "intake": {"shop": {"topics": names, "format": "mlserver"}}}
    yield names
    rig.admin(lambda admin: admin.delete_topics(names))


def send_calls(rig, topics, numbers, padding=""):
    for topic, headers, side in zip(topics, (REQUEST, RESPONSE), ("x", "y"), strict=True):
        rig.send(
            topic,
            [json.dumps({"id": f"c{n}", side: n, "p": padding}).encode() for n in numbers],
            None,
            None,
            headers,
        )


def assert_each_once(rig, count):
    found = Counter((half.id, half.is_response) for half in halves_on(rig))
    assert found == {(f"c{n}", side): 1 for n in range(count) for side in (False, True)}


def test_a_drain_moves_each_record_once_even_to_a_topic_with_a_small_limit(rig, topics):
    rig.events += "-small"
    rig.create_topic(rig.events, configs={"max.message.bytes": "20000"})
    rig.settings["logs"]["topics"] = [rig.events]
    rig.create_topic(other := f"{rig.events}-other", partitions=1)
    rig.settings["intake"]["other"] = {"topics": [other], "format": "cloudevents"}
    rig.send(other, [b"no event"])
    send_calls(rig, topics, range(300))
    send_calls(rig, topics, [300], random.Random(1).randbytes(15_000).hex())
    assert f"{other}/0/0 goes to the dead letters" in rig.drain().stderr
    assert len(rig.dead_letters()) == 1
    send_calls(rig, topics, range(301, 310))
    rig.drain()
    assert_each_once(rig, 310)
    assert [half.id for half in halves_on(rig) if half.sha256] == ["c300"] * 2
    assert sorted(line["id"] for line in rig.lines()) == sorted(f"c{n}" for n in range(310))
    rig.cli("verify", rig.store)


def test_kills_and_freezes_under_load_double_and_lose_nothing(rig, topics):
    sent, enough = 0, threading.Event()

    def load():
        nonlocal sent
        while not enough.wait(0.02):
            send_calls(rig, topics, range(sent, sent + 50))
            sent += 50

    def busy(worker):
        before = worker.wait_ready().metric("intake_records_total")
        wait_until(lambda: worker.metric("intake_records_total") > before)
        return worker

    (loading := threading.Thread(target=load)).start()
    try:
        for _ in range(2):
            busy(rig.worker()).kill()
        frozen = busy(rig.worker())
        frozen.process.send_signal(signal.SIGSTOP)
        successor = busy(rig.worker())
        frozen.process.send_signal(signal.SIGCONT)
        busy(frozen)
        assert [worker.stop() for worker in (frozen, successor)] == [0, 0]
    finally:
        enough.set()
        loading.join()
    rig.drain()
    assert_each_once(rig, sent)
    assert sorted(line["id"] for line in rig.lines()) == sorted(f"c{n}" for n in range(sent))


def test_requests_wait_on_disk_for_their_responses_and_a_new_name_stores_nothing_again(rig, topics):
    rig.settings["memory"] = "16MiB"  # of which the requests take more than waiting halves may
    send_calls(rig, topics, range(1000), "x" * 10_000)
    rig.drain()
    rig.settings["intake"] = {"renamed": rig.settings["intake"]["shop"]}
    rig.settings["logs"]["pair_partitions"] = 2  # where no stamp would show a second copy as one
    rig.drain()
    send_calls(rig, topics, [1000])
    rig.drain()
    assert sorted(line["id"] for line in rig.lines()) == sorted(f"c{n}" for n in range(1001))
    assert_each_once(rig, 1001)
    rig.cli("verify", rig.store)


def test_in_a_backlog_a_worker_waits_for_another_that_is_behind(rig):
    async def send_backlog():
        async with AIOKafkaProducer(bootstrap_servers=rig.address, linger_ms=5) as producer:
            for number, (topic, headers) in itertools.product(
                range(1000), zip(names, (REQUEST, RESPONSE), strict=True)
            ):
                value = json.dumps({"id": f"c{number}", "p": "x" * 20_000}).encode()
                await producer.send(topic, value, None, 0, start_ms + 1000 * number, headers)

    def has_paused():
        before = other.metric("intake_records_total")
        time.sleep(2)
        return 0 < before == other.metric("intake_records_total")

    names, start_ms = [f"{rig.events}-{side}" for side in ("in", "out")], int(time.time() - 2000) * 1000
    for name in names:
        rig.create_topic(name, partitions=1)
    rig.settings |= {"agent": "logs", "intake": {"shop": {"topics": names, "format": "mlserver"}}}
    rig.settings["kafka"]["session_timeout"] = 30
    frozen, other = workers = [rig.worker().wait_ready() for _ in range(2)]
    wait_until(lambda: all(re.findall("intake-shop: assigned (.)", one.log)[-1] == "1" for one in workers))
    for worker in workers:  # one that kept up with the sending would have no backlog
        worker.process.send_signal(signal.SIGSTOP)
    asyncio.run(send_backlog())
    other.process.send_signal(signal.SIGCONT)
    wait_until(has_paused)
    assert other.metric("intake_records_total") < 1000
    frozen.process.send_signal(signal.SIGCONT)
    wait_until(lambda: sum(worker.metric("halves_paired_total") for worker in workers) == 2000)
