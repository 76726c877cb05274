"""Wires one `[intake.NAME]`: its Faust app, its agent, and what a worker asks of it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from inferlog.agents.intake.agent import add_agent
from inferlog.pipeline.catalog.generations import TopicReplaced
from inferlog.pipeline.errors import Stop
from inferlog.pipeline.intake.turn import Turn
from inferlog.pipeline.intake.turns import Turns
from inferlog.pipeline.intake.writer import Room, committed
from inferlog.pipeline.kafka.offsets import read_offset_ranges
from inferlog.pipeline.kafka.transport import Consumer
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.worker.app import App
from inferlog.pipeline.worker.health import AgentHealth

# Also how far one topic can get ahead of another.
_FETCH_BYTES = 2**20


class Intake(AgentHealth):
    def __init__(
        self, name: str, settings: Settings, metrics: Metrics, on_crash: Callable[[BaseException], None]
    ) -> None:
        own, agent, room = settings.intake[name], f"intake-{name}", Room()
        self._settings, self._group = settings, settings.group_of(agent)

        def crashed(error: BaseException) -> None:
            # Generations are for topics that have a journal.
            if isinstance(error, TopicReplaced):
                error = Stop(f"a topic of intake.{name} was deleted and made again. Start the worker again.")
            on_crash(error)

        def new_turn(key: TopicPartition) -> Turn:
            return Turn(name, self._group, key, settings, room, metrics)

        self.app = App(self._group, crashed)
        super().__init__(self.app.kafka, metrics)
        self._turns = Turns(agent, new_turn, self._kafka.add_future)
        self._kafka.set_up(agent, settings, own.topics, self._turns, _FETCH_BYTES)
        add_agent(self.app, name, own.topics, own.format, self._turns)
        metrics.start_intake(name, own.topics)

    async def drain_into(self, logs: Consumer) -> None:
        """Waits until what its topics held at the start is forwarded, and adds that to the drain."""
        for key, offsets in self._kafka.ranges_at_start.items():
            while offsets and await self._done(key) < offsets.stop:
                await asyncio.sleep(0.05)
        ranges = await asyncio.to_thread(read_offset_ranges, self._settings, self._settings.logs.topics[:1])
        for key, now in ranges.items():
            # Kafka shows a transaction's records a moment after it has confirmed the commit.
            known = logs.ranges_at_start.get(key, now)
            end = max(known.stop, now.stop, self._turns.written.get(key, 0))
            logs.ranges_at_start[key] = range(known.start, end)

    async def _done(self, key: TopicPartition) -> int:
        if turn := self._turns.owned.get(key):
            return turn.done.offset or 0
        if self._kafka.membership.joined:
            await asyncio.sleep(0.2)
            with suppress(KafkaError, OSError):
                return (await committed(self._settings, self._group, key)).offset or 0
        return 0

    def unready(self) -> list[str]:
        return super().unready() + [
            f"{key.topic}/{key.partition} can't be forwarded: {turn.trouble}"
            for key, turn in self._turns.owned.items()
            if turn.trouble
        ]

    def measure_lag(self) -> None:
        metrics, feed, now = self._metrics, self._kafka.feed, time.monotonic()
        stalls = feed.stalls()
        for key, turn in self._turns.owned.items():
            metrics.stalled_seconds.labels(*key).set(now - stalls[key].since if key in stalls else 0)
            if turn.done.offset is not None:
                for gauge in (metrics.unread, metrics.uncommitted):
                    gauge.labels(*key).set(max(feed.ends.get(key, 0) - turn.done.offset, 0))
