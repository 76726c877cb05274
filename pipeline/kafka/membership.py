"""An agent's membership of its consumer group: the partitions it owns, and the offsets that monitors see."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import KafkaError

from inferlog.pipeline.kafka.reader import Reader
from inferlog.pipeline.settings import Settings

_REBALANCE_SECONDS = 30
_REVOKE_SECONDS = 20
_OFFSETS_SECONDS = 2
_LOOKUP_SECONDS = 10


def group_options(settings: Settings, group: str) -> dict[str, Any]:
    session_ms = int(settings.kafka.session_timeout * 1000)
    return {
        "group_id": group,
        "session_timeout_ms": session_ms,
        "heartbeat_interval_ms": min(session_ms // 4, 1000),
        "max_poll_interval_ms": 2 * session_ms,
        "rebalance_timeout_ms": _REBALANCE_SECONDS * 1000,
        "metadata_max_age_ms": 5000,  # how soon added partitions are seen
    }


class Membership(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(
        self,
        consumer: AIOKafkaConsumer,
        reader: Reader,
        on_assigned: Callable[[set[TopicPartition]], Awaitable[None]],
    ) -> None:
        self._consumer, self._reader, self._on_assigned = consumer, reader, on_assigned
        self.owned: set[TopicPartition] = set()
        self.joined = self._leaving = False
        self._reported: dict[TopicPartition, int] = {}

    async def run(self, topics: list[str]) -> None:
        """Stay in the group whatever the store does. Nothing is fetched here; errors surface here."""
        self._consumer.subscribe(topics, listener=self)
        while True:
            await self._consumer.getmany(timeout_ms=500)
            if self.joined:
                await self._report_offsets()

    async def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        self._consumer.pause(*assigned)
        await self._on_assigned(assigned)
        if not self._leaving:
            self._reader.assign(assigned, self._group_offset)
            self.owned, self.joined = set(assigned), True

    async def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        if not self._leaving:
            await self._release(_REVOKE_SECONDS)

    async def leave(self, seconds: float) -> None:
        self._leaving = True
        await self._release(seconds)

    async def _release(self, seconds: float) -> None:
        self.joined = False
        await self._reader.release(seconds)
        await self._report_offsets()
        self.owned = set()
        self._reported.clear()

    async def _group_offset(self, key: TopicPartition) -> int | None:
        with suppress(KafkaError, TimeoutError):
            offset: int | None = await asyncio.wait_for(self._consumer.committed(key), _LOOKUP_SECONDS)
            return offset
        return None

    async def _report_offsets(self) -> None:
        """Commit the group's offsets. Only lag monitors and autoscalers need them, so a failure can wait."""
        offsets = {
            key: offset
            for key, offset in self._reader.committed().items()
            if key in self.owned and offset != self._reported.get(key)
        }
        if offsets:
            with suppress(KafkaError, TimeoutError):
                await asyncio.wait_for(self._consumer.commit(offsets), _OFFSETS_SECONDS)
                self._reported |= offsets
