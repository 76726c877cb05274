"""From the caller to the store, through kills, outages and repeats, with real processes and real Kafka."""

import json
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from aiokafka.admin import NewPartitions

from inferlog_client.backlog import Backlog
from inferlog_client.sender import Sender
from inferlog_client.spooling import SpoolingOutbox
from tests.client.proxy import Proxy as KafkaGate
from tests.e2e.capture import capture_source, records_on
from tests.e2e.harness import event, wait_until
from tests.e2e.test_proxy import echo  # noqa: F401


@pytest.fixture
def gate(broker):
    with KafkaGate(broker.address) as down:
        yield down


def grow(rig, partitions):
    rig.admin(lambda admin: admin.create_partitions({rig.events: NewPartitions(partitions)}))


def outcomes(rig):
    return Counter((line["id"], line.get("error")) for line in rig.lines())


def test_a_killed_proxy_loses_and_doubles_nothing_and_tells_of_what_it_dropped(rig, gate, echo, tmp_path):  # noqa: F811
    def call(_):
        return web.post(proxy.url, json={"text": "x" * 2000}).headers["x-inferlog-id"]

    flags = ["--upstream", echo.url, "--model", "m", "--broker", gate.address, "--spool", tmp_path / "spool"]
    gate.listen()
    with httpx.Client() as web, ThreadPoolExecutor(1) as pool:
        with capture_source(rig, "proxy", *flags, "--max-spool", "500kB") as proxy:
            gate.replies_to_lose = 10**6  # Kafka stores the first calls, and the proxy never hears of it
            ids = [*map(call, range(5))]
            wait_until(lambda: records_on(rig))
            slow = pool.submit(httpx.post, proxy.url + "/slow", json={"id": "under way"})
            wait_until(lambda: list(tmp_path.rglob("*.call")))
            ids += map(call, range(145))
            dropped = int(proxy.metric("capture_dropped_total")) // 2
        assert dropped > 20 and slow.exception()
        echo.go_on.set()
        gate.replies_to_lose = 0
        grow(rig, 5)
        with capture_source(rig, "proxy", *flags) as proxy:
            assert proxy.stop() == 0
    rig.drain("--agent", "logs")
    killed = ("under way", "the process that captured the call was killed")
    assert outcomes(rig) == Counter([killed, *((id, None) for id in ids[:-dropped])])
    report = json.loads(rig.cli("verify", rig.store, "--json", status=1).stdout)
    assert {one["kind"] for one in report["problems"]} == {"lost"}
    assert report["lost"] == dropped and report["repeated"] > 0
    assert json.loads(rig.cli("status", rig.store, "--json").stdout)["models"][0]["lost"] == dropped
    assert not [path for path in (tmp_path / "spool").rglob("*") if path.is_file()]


CLIENT = """
import os, signal, sys
from inferlog_client import Client
client = Client(sys.argv[1], events_topic=sys.argv[2], examples_topic=sys.argv[3])
for number in range(int(sys.argv[4])):
    client.log_inference("m", {"n": number}, {})
    client.log_example("d", [1], id=number)
if int(sys.argv[4]):
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_client_that_is_killed_at_once_loses_nothing(rig):
    command = [sys.executable, "-c", CLIENT, rig.address, rig.events, rig.examples]
    assert [subprocess.call([*command, calls]) for calls in ("3000", "0")] == [-signal.SIGKILL, 0]
    rig.drain()
    assert rig.numbers() == sorted(int(record.uid) for record in rig.records()) == list(range(3000))


@pytest.mark.parametrize("is_added", [True, False])
def test_a_dead_senders_records_for_a_partition_that_we_dont_know(rig, tmp_path, is_added):
    """It was added after we last asked Kafka, or it went when the topic was made again."""
    folder = str(tmp_path / "spool")
    sender = Sender(
        rig.events, {"bootstrap_servers": rig.address}, SpoolingOutbox(Backlog(folder, 2**20, 2**20), 2**20)
    )
    sender.start()
    try:
        wait_until(lambda: sender.has_connected)
        dead = SpoolingOutbox(Backlog(folder, 2**20, 2**20), 2**20)
        dead.put("ctr", [(None, event(7), [])], partition=2)
        [(_, batch)] = dead.take([2], [0, 1, 2], 3, 2**20)
        if is_added:  # and Kafka had the record before its sender died
            grow(rig, 3)
            rig.send(rig.events, [batch.records[0].value], 2, headers=list(batch.records[0].headers))
        dead.abandon()
        wait_until(lambda: not list(tmp_path.rglob("spool/**/*.log")))
    finally:
        sender.stop()
        sender.finish(time.monotonic() + 30)
    rig.drain("--agent", "logs")
    assert rig.numbers() == [7]


def test_a_call_that_outlasts_pair_timeout_is_one_line(rig, echo):  # noqa: F811
    rig.settings["logs"] |= {"pair_timeout": 0.2, "max_age": 0.2}
    rig.worker("--agent", "logs").wait_ready()
    with capture_source(rig, "proxy", "--upstream", echo.url) as proxy, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(httpx.post, proxy.url + "/slow", json={"id": "slow"}, timeout=60)
        assert echo.entered.wait(30)
        time.sleep(1.5)
        echo.go_on.set()
        assert slow.result().is_success
        assert wait_until(lambda: outcomes(rig)) == {("slow", None): 1}


def test_two_collectors_pair_and_know_retries_while_the_topic_grows(rig):
    def post(collector, number, kind, body):
        headers = {"Ce-Id": f"c{number}", "Ce-Type": kind, "Ce-Source": "m", "Ce-Metadata": "x" * 20_000}
        web.post(collector.url, headers=headers, json=body).raise_for_status()

    rig.settings["logs"]["pair_partitions"] = 3
    assert "has only 2" in rig.drain(status=2).stderr
    rig.settings["logs"]["pair_partitions"] = 2
    with capture_source(rig, "collect") as first, httpx.Client(timeout=30) as web:
        for number in range(20):
            post(first, number, "a.request", {"n": number})
        post(first, 20, "a.scored", whole := {"model": "m", "id": "c20", "request": {"n": 1}, "outputs": {}})
        grow(rig, 7)
        with capture_source(rig, "collect") as second:
            for number in range(20):
                post(second, number, "a.response", {"y": number})
            rig.drain("--agent", "logs")
            post(second, 0, "a.request", {"n": 0})
            post(first, 1, "a.response", {"y": 1})
            post(second, 20, "a.scored", whole)
    rig.drain("--agent", "logs")
    lines = rig.lines()
    assert sorted(line.get("id") or line["event_id"] for line in lines) == sorted(f"c{n}" for n in range(21))
    report = json.loads(rig.cli("verify", rig.store, "--json").stdout)
    assert (report["paired"], report["repeated"], report["waiting"]) == (40, 3, 0)
