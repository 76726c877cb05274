"""The input partitions that a worker owns for one intake. The transport reads them, the agent fills them."""

import asyncio
import logging
from collections.abc import Callable, Collection, Coroutine, Mapping
from typing import Any

from aiokafka import TopicPartition

from inferlog.agents.intake.agent import Rekey
from inferlog.pipeline.intake.turn import Turn
from inferlog.pipeline.kafka.reader import Bookmark, Delivery, GroupOffset

log = logging.getLogger(__name__)
_LEAD_MS = 2000


class Turns:
    def __init__(
        self,
        name: str,
        new_turn: Callable[[TopicPartition], Turn],
        spawn: Callable[[Coroutine[Any, Any, None]], "asyncio.Future[None]"],
    ) -> None:
        self._name, self._new_turn, self._spawn = name, new_turn, spawn
        self.owned: dict[TopicPartition, Turn] = {}
        self.written: dict[TopicPartition, int] = {}  # ends on the events topic
        self._tasks: list[asyncio.Future[None]] = []
        self._busy = asyncio.Lock()

    def assign(self, keys: Collection[TopicPartition], group_offset: GroupOffset) -> None:
        log.info("%s: assigned %d partitions", self._name, len(keys))
        self.owned = {key: self._new_turn(key) for key in keys}
        self._tasks = [self._spawn(turn.run()) for turn in self.owned.values()]

    async def release(self, seconds: float) -> None:
        self.owned, tasks, self._tasks = {}, self._tasks, []
        try:
            # A transaction that is left open holds up the logs agent until the next owner comes.
            async with asyncio.timeout(seconds), self._busy:
                pass
        except TimeoutError:
            log.warning("%s: Kafka was too slow; the next owner reads the last records again", self._name)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def bookmarks(self) -> Mapping[TopicPartition, Bookmark]:
        return {key: turn.bookmark for key, turn in self.owned.items() if turn.bookmark}

    def committed(self) -> Mapping[TopicPartition, int]:
        """None: the group's offsets are the truth here, so only a transaction may move them."""
        return {}

    async def forward(self, batch: Delivery, rekey: Rekey) -> None:
        turn = self.owned.get(batch.key)
        if turn and turn.bookmark is batch.bookmark:
            async with self._busy:
                for key, end in (await turn.take(batch.fetched, rekey)).items():
                    self.written[key] = max(end, self.written.get(key, 0))
            self._keep_in_step()

    def _keep_in_step(self) -> None:
        """In a backlog small responses would outrun their requests, by more than can wait to be paired."""
        times = {turn: turn.behind_at_ms for turn in self.owned.values() if turn.behind_at_ms is not None}
        slowest = min(times.values(), default=0)
        for turn in self.owned.values():
            turn.hold(times.get(turn, slowest) > slowest + _LEAD_MS)
