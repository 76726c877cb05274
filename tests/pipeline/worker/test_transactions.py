"""An intake's transactions, with real Kafka and batches that the test hands over."""

import asyncio
import time
from functools import partial
from types import SimpleNamespace

import pytest
from aiokafka import AIOKafkaProducer, TopicPartition

from inferlog.agents.intake.rekeying import rekeyed
from inferlog.agents.record import PlainRecord
from inferlog.client.stamps import sender_id
from inferlog.pipeline.kafka.connection import run_loop
from inferlog.pipeline.kafka.feed import Delivery
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.worker.intake import InputPartitions
from inferlog.pipeline.worker.transactions import SizeLimits, Transactions, committed_bookmark
from inferlog.schemas.journal.commit_pb2 import Epoch, Sender
from tests.e2e.capture import halves_on

REKEY = partial(rekeyed, "m", "mlserver")
EPOCHS = [Epoch(number=3, start_offset=0, batch_ms=5)]


async def owner(rig, *partitions, senders=list):
    settings, keys = Settings(**rig.settings), [TopicPartition(rig.examples, number) for number in partitions]
    partitions = InputPartitions(
        "i",
        lambda key: Transactions("i", settings.group, key, "", settings, SizeLimits(), Metrics(), senders),
        asyncio.create_task,
        lambda _: asyncio.sleep(0, False),
    )
    partitions.assign(keys, None)
    await reading(partitions, len(keys))
    return partitions


async def reading(partitions, count):
    async with asyncio.timeout(60):
        while len(partitions.bookmarks()) != count:
            await asyncio.sleep(0.02)


async def give(partitions, key, offsets, time_ms=1, caught_up=False, rekey=REKEY):
    records = [PlainRecord(offset, time_ms, b"{}", b"%d" % offset) for offset in offsets]
    fetched = SimpleNamespace(
        end=offsets.stop,
        epochs=EPOCHS,
        jump=None,
        caught_up_ms=time_ms if caught_up else 0,
        slices=lambda: [(records, 0)],
    )
    await partitions.forward(Delivery(key, partitions.bookmarks()[key], fetched), rekey)


def test_an_owner_that_was_replaced_commits_nothing_and_starts_over_from_the_new_offset(rig):
    key = TopicPartition(rig.examples, 0)

    async def scene():
        old = await owner(rig, 0)
        await give(old, key, range(2))
        new = await owner(rig, 0)
        assert (new.bookmarks()[key].offset, new.bookmarks()[key].epochs) == (2, EPOCHS)
        await give(new, key, range(2, 5))
        await give(old, key, range(2, 4))
        await reading(old, 1)
        assert old.bookmarks()[key].offset == 5
        await asyncio.gather(old.release(5), new.release(5))
        assert (await committed_bookmark(Settings(**rig.settings), rig.settings["group"], key)).offset == 5

    run_loop(scene())
    assert sorted(half.id for half in halves_on(rig)) == list("01234")


def test_a_release_ends_an_owner_at_any_step_of_closing_its_fenced_producer(rig):
    """aiokafka swallows a cancellation that comes while it closes."""
    key = TopicPartition(rig.examples, 0)

    async def scene():
        old = await owner(rig, 0)
        for steps in range(16):
            new = await owner(rig, 0)
            await give(old, key, range(2))
            for _ in range(steps):
                await asyncio.sleep(0)
            async with asyncio.timeout(20):
                await old.release(5)
            old = new
        await old.release(5)

    run_loop(scene())


def test_in_a_backlog_a_partition_waits_for_one_that_is_behind_it(rig):
    ahead, behind = (TopicPartition(rig.examples, number) for number in (0, 1))

    async def scene():
        partitions = await owner(rig, 0, 1)
        await give(partitions, behind, range(1), time_ms=1000)
        await give(partitions, ahead, range(1), time_ms=60_000)
        assert list(partitions.bookmarks()) == [behind]
        await give(partitions, behind, range(1, 2), time_ms=2000, caught_up=True)
        assert partitions.bookmarks()[ahead].offset == 1
        await partitions.release(5)

    run_loop(scene())


@pytest.mark.parametrize(
    ("stamps", "start"),
    [([], None), ([(1, 1), (3, 3)], 4), ([(4, 4)], 5), ([(9, 2), (1, 1)], 3)],
    ids=["none", "some", "all", "a log that was cut back"],
)
def test_a_group_without_an_offset_goes_on_after_what_the_store_has(rig, stamps, start):
    key, first_ms = TopicPartition(rig.examples, 0), int(time.time() - 60) * 1000
    own = sender_id("", key.topic, "0")
    senders = [Sender(id=own, number=number, source_ms=first_ms + ms) for number, ms in stamps]
    senders.append(Sender(id=own ^ 1, number=99, source_ms=first_ms + 99))

    async def scene():
        async with AIOKafkaProducer(bootstrap_servers=rig.address) as producer:
            for number in range(5):
                await producer.send(key.topic, b"{}", None, 0, first_ms + number)
        partitions = await owner(rig, 0, senders=lambda: senders)
        assert partitions.bookmarks()[key].offset == start
        await partitions.release(5)
        committed = await committed_bookmark(Settings(**rig.settings), rig.settings["group"], key)
        assert committed.offset == start

    run_loop(scene())
