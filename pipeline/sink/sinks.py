"""The partitions that one agent owns. The transport reads their bookmarks, and the agent fills them."""

import asyncio
import logging
from collections.abc import Callable, Collection, Coroutine, Mapping
from typing import Any

from aiokafka import TopicPartition

from inferlog.agents.contract import Process
from inferlog.pipeline.kafka.feed import Bookmark, Delivery, GroupOffset
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.sink.partition import Partition

log = logging.getLogger(__name__)
Spawn = Callable[[Coroutine[Any, Any, None]], "asyncio.Future[Any]"]


class PartitionSinks:
    def __init__(
        self,
        name: str,
        new_partition: Callable[[TopicPartition, bool], Partition],
        metrics: Metrics,
        spawn: Spawn,
    ) -> None:
        self._name, self._new_partition, self._metrics, self._spawn = name, new_partition, metrics, spawn
        self.partitions: dict[TopicPartition, Partition] = {}
        self.left_some = False  # at the last release
        self._final: dict[TopicPartition, int] = {}
        self._tasks: list[asyncio.Future[Any]] = []
        self._owning = False

    def assign(self, keys: Collection[TopicPartition], group_offset: GroupOffset) -> None:
        self._metrics.rebalances.labels(self._name).inc()
        log.info("%s: assigned %d partitions", self._name, len(keys))
        self._owning, self._final = True, {}
        self._tasks = [self._spawn(self._own(key, group_offset)) for key in keys]

    async def _own(self, key: TopicPartition, group_offset: GroupOffset) -> None:
        on_trial, offset = False, asyncio.ensure_future(group_offset(key))
        while self._owning:
            partition = self.partitions[key] = self._new_partition(key, on_trial)
            await partition.run(offset)
            on_trial = partition.was_shed

    def bookmarks(self) -> Mapping[TopicPartition, Bookmark]:
        return {key: one.bookmark for key, one in self.partitions.items() if one.bookmark}

    def committed(self) -> Mapping[TopicPartition, int]:
        found = {key: one.committed for key, one in self.partitions.items() if one.committed is not None}
        return self._final | found

    async def fill(self, batch: Delivery, process: Process) -> None:
        partition = self.partitions.get(batch.key)
        if partition and partition.bookmark is batch.bookmark:
            try:
                await partition.take(batch.fetched, process)
            except Exception:
                self.abandon()  # its buffer may hold a part of a slice
                raise

    async def release(self, seconds: float) -> None:
        self._owning = False
        partitions = list(self.partitions.values())
        for partition in partitions:
            partition.close()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)
        if slow := [str(one.source) for one in partitions if one.committer.cuts]:
            log.warning(
                "the store was too slow for %s; the next owner reads those records again", ", ".join(slow)
            )
        self.left_some = bool(slow) or any(one.was_shed for one in partitions)
        self._final = dict(self.committed())
        self.abandon()

    def abandon(self) -> None:
        """Drop all that is not committed, and commit nothing more."""
        self._owning = False
        for partition in self.partitions.values():
            partition.close()
        for task in self._tasks:
            task.cancel()
        self._tasks, self.partitions = [], {}
