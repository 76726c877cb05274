"""An intake's transactions, with real Kafka and batches that the test hands over."""

import asyncio
from functools import partial
from types import SimpleNamespace

from aiokafka import TopicPartition

from inferlog.agents.intake.rekeying import rekeyed
from inferlog.agents.record import PlainRecord
from inferlog.pipeline.kafka.connection import run_loop
from inferlog.pipeline.kafka.feed import Delivery
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.worker.intake import InputPartitions
from inferlog.pipeline.worker.transactions import SizeLimits, Transactions, committed_bookmark
from inferlog.schemas.journal.commit_pb2 import Epoch
from tests.e2e.capture import halves_on

REKEY = partial(rekeyed, "m", "mlserver")
EPOCHS = [Epoch(number=3, start_offset=0, batch_ms=5)]


async def owner(rig, *partitions):
    settings, keys = Settings(**rig.settings), [TopicPartition(rig.examples, number) for number in partitions]
    partitions = InputPartitions(
        "i",
        lambda key: Transactions("i", settings.group, key, "", settings, SizeLimits(), Metrics()),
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
