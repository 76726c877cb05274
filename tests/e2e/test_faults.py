"""A real worker whose store, offsets or own parts fail."""

import asyncio
import os
import resource
import sys
import time

import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition

from tests.e2e.flaky_proxy import FlakyProxy
from tests.e2e.harness import event, wait_until


def patched(code):
    return [sys.executable, "-c", f"{code}\nfrom inferlog.pipeline.cli.main import main\nmain()"]


def group_offset(rig, set_to=None):
    async def run():
        key, group = TopicPartition(rig.events, 0), rig.settings["group"] + "-logs"
        options = {"bootstrap_servers": rig.address, "group_id": group, "enable_auto_commit": False}
        async with AIOKafkaConsumer(**options) as consumer:
            if set_to is not None:
                consumer.assign([key])
                await consumer.commit({key: set_to})
            return await consumer.committed(key)

    return asyncio.run(run())


def test_the_journal_decides_and_not_the_groups_offset(rig):
    rig.settings["kafka"]["session_timeout"] = 2
    rig.send(rig.events, map(event, range(10)), partition=0)
    die_after_the_journal = (
        "import os\nfrom inferlog.pipeline.sink.writer import Writer\n"
        "Writer._publish = lambda *_: os._exit(9)"
    )
    assert rig.worker("--drain", command=patched(die_after_the_journal)).process.wait(60) == 9
    assert not group_offset(rig) and rig.numbers() == []
    rig.drain()
    assert group_offset(rig) == 10
    for end, offset in ((20, 3), (30, 28)):
        rig.send(rig.events, map(event, range(end - 10, end)), partition=0)
        group_offset(rig, set_to=offset)
        rig.drain()
        assert rig.numbers() == list(range(end)) and group_offset(rig) == end


def test_lag_reaches_zero_when_all_is_sampled_out(rig):
    rig.settings["logs"]["max_age"] = 0.2
    rig.settings["models"] = {"*": {"sample_pct": 0}}
    rig.send(rig.events, map(event, range(100)), partition=0)
    worker = rig.worker()
    wait_until(lambda: group_offset(rig) == 100)
    assert worker.metric("lag_uncommitted_offsets") == 0 and rig.paths("logs") == []


def test_403_503_and_lost_replies_skip_nothing(rig, s3):
    rig.use_s3(s3)
    rig.settings["logs"] |= {"max_records": 20, "max_age": 0.5}
    with FlakyProxy(s3.port) as proxy:
        rig.settings["storage"]["endpoint_url"] = proxy.endpoint
        worker = rig.worker().wait_ready()
        proxy.rate = 0.25
        rig.send(rig.events, [event(n, f"m{n % 2}") for n in range(300)])
        wait_until(lambda: len(rig.numbers()) >= 300)
        assert worker.metric("store_errors_total") and not worker.metric("fencings_total")
        assert worker.stop() == 0 and len(proxy.faults) == 4
    assert rig.numbers() == list(range(300)) and rig.paths("_staging") == []


@pytest.mark.slow
def test_a_store_outage_longer_than_the_poll_interval_causes_no_rebalance(rig, s3):
    rig.use_s3(s3)
    rig.settings["logs"]["max_records"] = 10
    rig.settings["kafka"]["session_timeout"] = 3  # the poll interval is twice that
    rig.send(rig.events, [event(0)], partition=0)
    worker = rig.worker("--agent", "logs")
    wait_until(lambda: worker.metric("records_read_total"))
    rebalances = worker.metric("rebalances_total")
    s3.freeze()
    try:
        rig.send(rig.events, map(event, range(1, 200)), partition=0)
        time.sleep(8)
        assert 1 < worker.metric("records_read_total") < 200
    finally:
        s3.thaw()
    wait_until(lambda: rig.numbers() == list(range(200)))
    assert worker.metric("rebalances_total") == rebalances


def test_a_disk_that_takes_no_more_loses_nothing(rig):
    rig.settings["logs"]["max_records"] = 100
    worker = rig.worker().wait_ready()
    # As on a full disk, a write takes some bytes and then fails.
    resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (8192, resource.RLIM_INFINITY))
    values = [event(n, request={"n": n, "x": os.urandom(500).hex()}) for n in range(200)]
    rig.send(rig.events, values, partition=0)
    wait_until(lambda: worker.metric("store_errors_total") >= 2)
    assert rig.paths("logs") == [] and not group_offset(rig)
    resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    wait_until(lambda: rig.numbers() == list(range(200)))
    assert worker.stop() == 0 and rig.paths("_staging") == []


@pytest.mark.parametrize(
    "victim",
    [
        "from inferlog.agents.logs.shaping import LogShaper\nLogShaper.process",
        "from inferlog.pipeline.kafka.cluster import Link\nLink.fetch",
        "from aiokafka.consumer.group_coordinator import GroupCoordinator as G\nG._do_heartbeat",
    ],
    ids=["agent", "fetcher", "consumer"],
)
def test_a_part_that_dies_ends_the_process(rig, victim):
    rig.send(rig.events, [event(0)])
    worker = rig.worker(command=patched(f"{victim} = lambda *_: 1 / 0"))
    assert worker.process.wait(60) != 0 and "division by zero" in worker.log


@pytest.mark.slow
def test_sigterm_says_so_when_the_store_takes_no_commit(rig, s3):
    rig.use_s3(s3)
    rig.settings["shutdown_timeout"] = 1
    rig.send(rig.events, map(event, range(10)))
    worker = rig.worker()
    wait_until(lambda: worker.metric("records_read_total") == 10)
    s3.freeze()
    try:
        assert worker.stop() == 1 and "the records are still in Kafka" in worker.log
        assert "the store was too slow" in worker.log
    finally:
        s3.thaw()
    rig.drain()
    assert rig.numbers() == list(range(10))


def test_too_many_rejects_stop_the_worker_and_lose_nothing(rig):
    rig.settings["max_reject_pct"] = 20
    rig.send(rig.events, [event(n) if n % 2 else b"{" for n in range(2000)])
    assert "over max_reject_pct = 20" in rig.drain(status=1).stderr
    del rig.settings["max_reject_pct"]
    rig.drain()
    assert rig.numbers() == list(range(1, 2000, 2)) and len(rig.dead_letters()) == 1000
