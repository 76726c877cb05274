"""Topics as they really are: transactional, compacted, compressed, expired, grown and replaced."""

import asyncio
import base64
import json
import subprocess

import numpy as np
import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import NewPartitions, RecordsToDelete

from tests.e2e.harness import event, example, wait_until
from tests.servers import program

CODECS = ["gzip", "snappy", "lz4", "zstd"]


def replace_topic(rig, **options):
    rig.admin(lambda admin: admin.delete_topics([rig.events]))
    wait_until(lambda: rig.events not in rig.admin(lambda admin: admin.list_topics()))
    rig.create_topic(rig.events, **options)


def test_aborted_and_open_transactions_never_appear(rig):
    async def run():
        def producer(name):
            return AIOKafkaProducer(bootstrap_servers=rig.address, transactional_id=f"{rig.events}-{name}")

        async def begin(owner, numbers):
            await owner.begin_transaction()
            for number in numbers:
                await owner.send_and_wait(rig.events, event(number), partition=0)

        async with producer("a") as a, producer("b") as b:
            await begin(a, [100, 101])
            await begin(b, [0, 1])
            await a.abort_transaction()
            await begin(a, [2])
            await b.commit_transaction()
            await a.commit_transaction()
            await begin(b, [102])
            await b.abort_transaction()
            await begin(a, [3])
            await asyncio.to_thread(rig.drain)
            assert rig.numbers() == [0, 1, 2]
            await a.commit_transaction()
            await begin(b, [103])
            await b.abort_transaction()

    asyncio.run(run())
    rig.drain()
    assert rig.numbers() == [0, 1, 2, 3]
    assert "is 0 offsets behind" in rig.cli("verify", rig.store, "--broker", rig.address).stdout


@pytest.mark.slow
def test_gaps_in_a_compacted_topic_are_no_loss(rig):
    compact = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}
    replace_topic(rig, partitions=1, configs=compact)
    rig.send(rig.events, [event(0)], key=b"kept")
    rig.send(rig.events, map(event, range(1, 50)), key=b"replaced")

    async def read():
        options = {"bootstrap_servers": rig.address, "auto_offset_reset": "earliest"}
        async with AIOKafkaConsumer(rig.events, **options) as consumer:
            return [(await consumer.getone()).offset for _ in range(2)]

    def compacted():
        rig.send(rig.events, [event(50)], key=b"rolls the segment")
        return asyncio.run(read()) == [0, 49]

    wait_until(compacted)
    rig.drain()
    assert [n for n in rig.numbers() if n != 50] == [0, 49]
    rig.cli("verify", rig.store)


def test_compressed_and_odd_records(rig):
    for first, codec in zip(range(0, 400, 100), CODECS, strict=True):
        rig.send(rig.events, map(event, range(first, first + 100)), compression_type=codec)
    odd = [None, b"", b"\xff\xfe", b"[" * 100_000, b"null"]
    for topic in (rig.events, rig.examples):
        rig.send(topic, odd, partition=0, key=b"\xff", headers=[("h", b"\x00\xff")])
    values = np.arange(1_000_000, dtype="<f4")
    packed = {"dtype": "float32", "shape": [len(values)], "base64": base64.b64encode(values).decode()}
    rig.send(rig.examples, [example(0, features=values.tolist()), example(1, features=packed)])
    rig.drain()

    assert rig.numbers() == list(range(400))
    assert [list(r.features["values"].float32_tensor.values) for r in rig.records()] == [values.tolist()] * 2
    kept = [None, "", {"base64": "//4="}, "[" * 100_000, "null"]
    assert [letter["value"] for letter in rig.dead_letters()] == kept * 2


@pytest.mark.tools
def test_topics_compressed_by_kcat(rig):
    for first, codec in zip(range(0, 400, 100), CODECS, strict=True):
        command = [program("kcat"), "-P", "-b", rig.address, "-t", rig.events, "-z", codec]
        subprocess.run(command, input=b"\n".join(map(event, range(first, first + 100))), check=True)
    rig.drain()
    assert rig.numbers() == list(range(400))


def test_an_expired_range_is_journalled_and_work_goes_on(rig):
    rig.send(rig.events, map(event, range(10)), partition=0)
    rig.drain()
    rig.send(rig.events, map(event, range(10, 30)), partition=0)
    rig.admin(lambda admin: admin.delete_records({TopicPartition(rig.events, 0): RecordsToDelete(25)}))
    assert "offsets 10 to 24 before they were read" in rig.drain().stderr
    assert rig.numbers() == [*range(10), *range(25, 30)]
    (problem,) = json.loads(rig.cli("verify", rig.store, "--json", status=1).stdout)["problems"]
    assert problem["kind"] == "expired" and f"offsets 10 to 24 of {rig.events}/0" in problem["detail"]


def test_added_partitions_are_picked_up(rig):
    rig.settings["logs"]["max_age"] = 0.2
    rig.worker().wait_ready()
    rig.admin(lambda admin: admin.create_partitions({rig.events: NewPartitions(3)}))
    rig.send(rig.events, [event(7)], partition=2)
    assert wait_until(rig.numbers) == [7]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "running"), [(3, False), (30, True)], ids=["fewer", "more, under a worker"]
)
def test_a_recreated_topic_is_a_loud_stop_with_a_way_on(rig, count, running):
    rig.send(rig.events, map(event, range(10)), partition=0)
    worker = rig.worker()
    wait_until(lambda: worker.metric("records_read_total") == 10)
    if not running:
        assert worker.stop() == 0
    replace_topic(rig)
    rig.send(rig.events, map(event, range(100, 100 + count)), partition=0)
    if running:
        assert worker.process.wait(60) == 1 and "[generations]" in worker.log
    assert f'"{rig.events}" = 2 under [generations]' in rig.drain(status=1).stderr
    assert rig.numbers() == list(range(10))

    rig.settings["generations"] = {rig.events: 2}
    rig.drain()
    assert rig.numbers() == [*range(10), *range(100, 100 + count)]
    rig.cli("verify", rig.store, "--deep")
