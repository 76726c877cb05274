"""An agent's place in its consumer group: which partitions it owns, and the offsets that monitors see."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import tenacity
from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import KafkaError

from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.partition import Lane, Partition

log = logging.getLogger(__name__)
Spawn = Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"]
_REBALANCE_SECONDS = 30
_REVOKE_SECONDS = 20
_OFFSETS_SECONDS = 2


def group_options(settings: Settings, agent: str) -> dict[str, Any]:
    """Each agent has a group of its own, so that each scales and rebalances alone."""
    session_ms = int(settings.kafka.session_timeout * 1000)
    return {
        "group_id": f"{settings.group}-{agent}",
        "session_timeout_ms": session_ms,
        "heartbeat_interval_ms": min(session_ms // 4, 1000),
        "max_poll_interval_ms": 2 * session_ms,
        "rebalance_timeout_ms": _REBALANCE_SECONDS * 1000,
        "metadata_max_age_ms": 5000,  # how soon added partitions are seen
    }


class Membership(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(
        self, lane: Lane, consumer: AIOKafkaConsumer, topic_ids: dict[str, str], spawn: Spawn
    ) -> None:
        self._lane, self._consumer, self._topic_ids, self._spawn = lane, consumer, topic_ids, spawn
        self.partitions: dict[TopicPartition, Partition] = {}
        self.joined = False
        self._tasks: list[asyncio.Task[None]] = []
        self._leaving = False
        self._reported: dict[TopicPartition, int] = {}

    async def run(self) -> None:
        """Stay in the group whatever the store does. Nothing is fetched here; errors surface here."""
        self._consumer.subscribe(list(self._topic_ids), listener=self)
        while True:
            await self._consumer.getmany(timeout_ms=500)
            await self._report_offsets()

    async def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        self._consumer.pause(*assigned)
        if not self._leaving:
            self._lane.metrics.rebalances.labels(self._lane.name).inc()
            self._tasks = [self._spawn(self._own(partition)) for partition in assigned]
            self.joined = True
            log.info("%s: assigned %d partitions", self._lane.name, len(assigned))

    async def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        if not self._leaving and not await self._release(_REVOKE_SECONDS):
            log.warning(
                "%s: the store was too slow; the next owner reads those records again", self._lane.name
            )

    async def leave(self, seconds: float) -> bool:
        """Commit what is buffered, and say whether that was done in time."""
        self._leaving = True
        return await self._release(seconds)

    def abandon(self) -> None:
        """Commit nothing more, not even at a revoke."""
        self._leaving = True
        for task in self._tasks:
            task.cancel()

    async def _release(self, seconds: float) -> bool:
        self.joined = False
        tasks = self._tasks
        for partition in self.partitions.values():
            partition.close()
        if tasks:
            await asyncio.wait(tasks, timeout=seconds)
        for task in tasks:
            task.cancel()
        whole = all(p.position == p.committed or p.fenced for p in self.partitions.values())
        await self._report_offsets()
        self.partitions.clear()
        self._reported.clear()
        return whole

    async def _own(self, key: TopicPartition) -> None:
        source = self._lane.settings.source(*key)
        while self.joined:  # a turn ends when the partition is closed, or fenced
            partition = self.partitions[key] = Partition(self._lane, source, self._topic_ids[key.topic])
            await partition.run(lambda: self._earliest(key))

    async def _earliest(self, key: TopicPartition) -> int:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(KafkaError), wait=tenacity.wait_fixed(0.5)
        )
        offsets: dict[TopicPartition, int] = await retrying(self._consumer.beginning_offsets, [key])
        return offsets[key]

    async def _report_offsets(self) -> None:
        """The journal is the truth. These serve lag monitors and autoscalers, so a failure can wait."""
        offsets = {
            key: partition.committed
            for key, partition in self.partitions.items()
            if partition.committed is not None and partition.committed != self._reported.get(key)
        }
        if offsets:
            with suppress(KafkaError, TimeoutError):
                await asyncio.wait_for(self._consumer.commit(offsets), _OFFSETS_SECONDS)
                self._reported |= offsets
