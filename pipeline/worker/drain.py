"""Waits until all that was on the topics at the start is committed, by this worker or another."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from aiokafka import TopicPartition

from inferlog.pipeline.catalog.journal import Journal
from inferlog.pipeline.kafka.transport import Consumer
from inferlog.pipeline.sink.partition import PartitionSinks
from inferlog.pipeline.store.store import StoreError


async def drain(
    kafka: Consumer,
    sinks: PartitionSinks,
    journal_of: Callable[[TopicPartition], Journal],
    advance: Callable[[int], None],
) -> None:
    """Return once the offsets of the start are committed. `advance` is called with the number read."""
    waiting = dict(kafka.ranges_at_start)
    total, asked_at = sum(map(len, waiting.values())), time.monotonic()
    while waiting:
        await asyncio.sleep(0.05)
        ask_store = time.monotonic() > asked_at + 1
        unread = 0
        for key, offsets in list(waiting.items()):
            partition = sinks.partitions.get(key)
            if partition is None:
                unread += len(offsets)
                if ask_store and kafka.membership.joined and key not in kafka.membership.owned:
                    asked_at = time.monotonic()
                    if not offsets or await asyncio.to_thread(_committed, journal_of(key)) >= offsets.stop:
                        del waiting[key]
            elif partition.offset is None or partition.offset < offsets.stop:
                unread += offsets.stop - max(partition.offset or 0, offsets.start)
            elif partition.read_to >= offsets.stop and partition.committed is not None:
                if partition.is_committed_through(offsets.stop):
                    del waiting[key]
                elif not partition.committer.cuts:
                    partition.filler.cut()
        advance(total - unread)


def _committed(journal: Journal) -> int:
    with suppress(StoreError):
        if last := journal.last_commit(journal.length()):
            return last.end_offset
    return 0
