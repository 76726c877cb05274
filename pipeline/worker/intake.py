"""Runs one `[intake.NAME]`, and keeps its partitions in step so that the halves of a call stay close."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from inferlog.agents.intake.agent import Rekey, add_agent
from inferlog.pipeline.catalog.catalog import topic_journals
from inferlog.pipeline.catalog.safeguards import TopicReplaced
from inferlog.pipeline.errors import Stop
from inferlog.pipeline.kafka.feed import Bookmark, Delivery, GroupOffset
from inferlog.pipeline.kafka.offsets import read_offset_ranges
from inferlog.pipeline.kafka.transport import App, Consumer
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.store.store import Store
from inferlog.pipeline.worker.health import AgentHealth
from inferlog.pipeline.worker.transactions import (
    SizeLimits,
    Transactions,
    committed_bookmark,
    raise_if_cancelled,
)
from inferlog.schemas.journal.commit_pb2 import Sender

log = logging.getLogger(__name__)
# In a backlog, a partition may get this far ahead of the slowest one, plus one fetch. Where the slowest is
# another worker's, that is noticed only at the next look-up.
_LEAD_MS = 2000
_ASK_OTHERS_SECONDS = 0.1
_FETCH_BYTES = 2**20


class InputPartitions:
    """The partitions that a worker owns for one intake. The transport reads them, and the agent forwards."""

    def __init__(
        self,
        name: str,
        new_transactions: Callable[[TopicPartition], Transactions],
        spawn: Callable[[Coroutine[Any, Any, None]], "asyncio.Future[None]"],
        others_are_before: Callable[[int], Awaitable[bool]],
    ) -> None:
        """`others_are_before` tells whether other workers have yet to forward records before a time."""
        self._others_are_before = others_are_before
        self._ahead_of_others: set[Transactions] = set()
        self._name, self._new_transactions, self._spawn = name, new_transactions, spawn
        self.owned: dict[TopicPartition, Transactions] = {}
        self.written: dict[TopicPartition, int] = {}  # ends on the events topic
        self._tasks: list[asyncio.Future[None]] = []
        self._busy = asyncio.Lock()

    def assign(self, keys: Collection[TopicPartition], group_offset: GroupOffset) -> None:
        log.info("%s: assigned %d partitions", self._name, len(keys))
        self.owned = {key: self._new_transactions(key) for key in keys}
        self._tasks = [self._spawn(transactions.run()) for transactions in self.owned.values()]
        self._tasks.append(self._spawn(self._follow_other_workers()))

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
        return {key: one.bookmark for key, one in self.owned.items() if one.bookmark}

    def committed(self) -> Mapping[TopicPartition, int]:
        """Return no offsets: the group's offsets record progress, so only a transaction may move them."""
        return {}

    async def forward(self, batch: Delivery, rekey: Rekey) -> None:
        transactions = self.owned.get(batch.key)
        if transactions and transactions.bookmark is batch.bookmark:
            async with self._busy:
                for key, end in (await transactions.take(batch.fetched, rekey)).items():
                    self.written[key] = max(end, self.written.get(key, 0))
            self._keep_in_step()

    def _keep_in_step(self) -> None:
        """Pause the partitions that are ahead. In a backlog, small responses would outrun their requests."""
        times = {one: one.behind_at_ms for one in self.owned.values() if one.behind_at_ms is not None}
        slowest = min(times.values(), default=0)
        for transactions in self.owned.values():
            is_ahead = times.get(transactions, slowest) > slowest + _LEAD_MS
            transactions.hold(is_ahead or transactions in self._ahead_of_others)

    async def _follow_other_workers(self) -> None:
        while True:
            await asyncio.sleep(_ASK_OTHERS_SECONDS)
            ahead = set()
            for one in list(self.owned.values()):
                time_ms = min(one.behind_at_ms or 0, time.time_ns() // 1_000_000) - _LEAD_MS
                if time_ms > 0 and await self._others_are_before(time_ms):
                    ahead.add(one)
                raise_if_cancelled()
            if ahead != self._ahead_of_others:
                self._ahead_of_others = ahead
                async with self._busy:
                    self._keep_in_step()


def stored_senders(store: Store, settings: Settings) -> list[Sender]:
    """Return the senders in the last commit of each partition of the events topic."""
    journals = topic_journals(store, settings.source(settings.logs.topics[0], 0))
    commits = store.each(lambda journal: journal.last_commit(journal.length()), journals)
    return [sender for commit in commits if commit for sender in commit.senders]


class Intake(AgentHealth):
    """The app of one intake, and its health."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        store: Store,
        metrics: Metrics,
        on_crash: Callable[[BaseException], None],
    ) -> None:
        own, agent, limits = settings.intake[name], f"intake-{name}", SizeLimits()
        self._settings, self._group = settings, settings.group_of(agent)

        def crashed(error: BaseException) -> None:
            # Generations are for topics that have a journal.
            if isinstance(error, TopicReplaced):
                error = Stop(f"a topic of intake.{name} was deleted and made again. Start the worker again.")
            on_crash(error)

        def new_transactions(key: TopicPartition) -> Transactions:
            topic_id, senders = self._kafka.topic_ids[key.topic], partial(stored_senders, store, settings)
            return Transactions(name, self._group, key, topic_id, settings, limits, metrics, senders)

        self.app = App(self._group, crashed)
        super().__init__(self.app.kafka, metrics)
        self._partitions = InputPartitions(
            agent, new_transactions, self._kafka.add_future, self._kafka.others_are_before
        )
        self._kafka.set_up(agent, settings, own.topics, self._partitions, _FETCH_BYTES)
        add_agent(self.app, name, own.topics, own.format, self._partitions)
        metrics.start_intake(name, own.topics)

    async def drain_into(self, logs: Consumer) -> None:
        """Wait until what its topics held at the start is forwarded, and add that to the logs' drain."""
        for key, offsets in self._kafka.ranges_at_start.items():
            while offsets and await self._committed_offset(key) < offsets.stop:
                await asyncio.sleep(0.05)
        ranges = await asyncio.to_thread(read_offset_ranges, self._settings, self._settings.logs.topics[:1])
        for key, now in ranges.items():
            # Kafka shows a transaction's records a moment after it has confirmed the commit.
            known = logs.ranges_at_start.get(key, now)
            end = max(known.stop, now.stop, self._partitions.written.get(key, 0))
            logs.ranges_at_start[key] = range(known.start, end)

    async def _committed_offset(self, key: TopicPartition) -> int:
        if transactions := self._partitions.owned.get(key):
            return transactions.committed.offset or 0
        if self._kafka.membership.joined:
            await asyncio.sleep(0.2)
            with suppress(KafkaError, OSError):
                return (await committed_bookmark(self._settings, self._group, key)).offset or 0
        return 0

    def unready(self) -> list[str]:
        return super().unready() + [
            f"{key.topic}/{key.partition} can't be forwarded: {transactions.trouble}"
            for key, transactions in self._partitions.owned.items()
            if transactions.trouble
        ]

    def measure_lag(self) -> None:
        metrics, feed, now = self._metrics, self._kafka.feed, time.monotonic()
        stalls = feed.stalls()
        for key, transactions in self._partitions.owned.items():
            metrics.stalled_seconds.labels(*key).set(now - stalls[key].since if key in stalls else 0)
            if transactions.committed.offset is not None:
                for gauge in (metrics.unread, metrics.uncommitted):
                    gauge.labels(*key).set(max(feed.ends.get(key, 0) - transactions.committed.offset, 0))
