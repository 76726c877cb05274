"""Waits until all that was on the topics at the start is committed, by this worker or another."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from aiokafka import TopicPartition

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.kafka.feed import Feed
from inferlog.pipeline.store.store import StoreError


async def drain(feed: Feed, ranges: dict[TopicPartition, range], advance: Callable[[int], None]) -> None:
    """`advance` is told how many of the ranges' offsets are read."""
    waiting = dict(ranges)
    asked_at = time.monotonic()
    while waiting:
        await asyncio.sleep(0.05)
        ask_store = time.monotonic() > asked_at + 1
        unread = 0
        for key, offsets in list(waiting.items()):
            partition = feed.membership.partitions.get(key)
            if partition is None:
                unread += len(offsets)
                if ask_store and feed.membership.joined:
                    asked_at = time.monotonic()
                    if not offsets or await asyncio.to_thread(_committed, feed, key) >= offsets.stop:
                        del waiting[key]
            elif partition.position is None or partition.position < offsets.stop:
                unread += offsets.stop - max(partition.position or 0, offsets.start)
            elif (partition.committed or 0) < offsets.stop:
                partition.cut_through(offsets.stop)
            # An offset past the end is not done: the next fetch shows whether the topic was replaced.
            elif partition.position == offsets.stop or (partition.end_offset or 0) >= partition.position:
                del waiting[key]
        advance(sum(map(len, ranges.values())) - unread)


def _committed(feed: Feed, key: TopicPartition) -> int:
    journal = Catalog(feed.lane.store).journal(feed.lane.settings.source(*key))
    with suppress(StoreError):
        if last := journal.last_commit(journal.length()):
            return last.end_offset
    return 0
