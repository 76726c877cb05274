"""Our Faust transport driver, for `inferlog://`: one Faust event per fetched batch of one partition.

Faust's own driver reads aborted transactions, drops queued events at a rebalance, commits offsets on its
own and fixes how much is fetched ahead. Its work per event also costs many times that of shaping a line.
"""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import aclosing, suppress
from typing import Any

import faust.transport.base
import mode
from aiokafka import TopicPartition
from faust.types import TP, Message

from inferlog.pipeline.kafka.cluster import LATEST, UNREACHABLE, Cluster
from inferlog.pipeline.kafka.connection import connected_consumer
from inferlog.pipeline.kafka.feed import Feed
from inferlog.pipeline.kafka.internals import ClientInternals
from inferlog.pipeline.kafka.membership import Membership, group_options
from inferlog.pipeline.kafka.offsets import offset_ranges
from inferlog.pipeline.kafka.reader import Reader
from inferlog.pipeline.kafka.watch import Watch
from inferlog.pipeline.settings import Settings

_WATCH_SECONDS = 1


class Part(mode.Service):
    """A service that Faust starts and stops. A failure of one of its tasks crashes the app."""

    logger = logging.getLogger("mode")  # each would log its steps under our own name


class Consumer(Part):
    """The connection and the group. It has what Faust asks of a consumer whose topics take no acks."""

    def __init__(self, transport: "Transport", callback: Any, **options: Any) -> None:
        super().__init__(loop=options["loop"], beacon=options["beacon"])
        self.app: Any = transport.app
        self.unacked = self._unacked_messages = set[Message]()

    def set_up(
        self, name: str, settings: Settings, topics: list[str], reader: Reader, fetch_bytes: int
    ) -> None:
        """Say what to read and who takes it. Call this before the app starts."""
        self.name, self._settings, self._topics = name, settings, topics
        self._reader, self._fetch_bytes = reader, fetch_bytes

    async def on_start(self) -> None:
        settings, topics = self._settings, self._topics
        # An app's id is its group, so each agent scales and rebalances alone.
        options = group_options(settings, self.app.conf.id)
        client = await self.add_async_context(connected_consumer(settings, topics, **options))
        self._cluster = Cluster(internals := ClientInternals(client), topics)
        self._cluster.topics = await internals.topics(topics)
        self.topic_ids = {topic: state.id for topic, state in self._cluster.topics.items()}
        self.ranges_at_start = await offset_ranges(client, topics)
        self.membership = Membership(client, self._reader, self._route)
        self.watch = Watch(self.name, self._cluster, self.topic_ids, settings.source)
        self.feed = Feed(self._cluster, self._reader.bookmarks, self.watch.same_topics, self._fetch_bytes)

    async def subscribe(self, topics: Iterable[str]) -> None:
        self.add_future(self.membership.run(list(topics)))
        self.add_future(self._keep_watch())

    async def _route(self, assigned: set[TopicPartition]) -> None:
        await self.app.topics.on_partitions_assigned({TP(*key) for key in assigned})

    async def _keep_watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            await self.watch.look()
            if self.watch.broker_reachable:
                self.feed.log_stalls()
                await asyncio.gather(*map(self._look_up_end, self.membership.owned - self.feed.flowing()))

    async def _look_up_end(self, key: TopicPartition) -> None:
        """Keeps the lag true for a partition that is not being fetched."""
        if (node := self._cluster.leader(key)) is not None:
            with suppress(*UNREACHABLE):
                async with asyncio.timeout(_WATCH_SECONDS):
                    self.feed.ends[key] = await (await self._cluster.link(node)).offset(key, LATEST)

    async def on_stop(self) -> None:
        if hasattr(self, "membership"):  # else it never connected
            await self.membership.leave(self._settings.shutdown_timeout)
            self._cluster.close()

    async def on_task_error(self, error: BaseException) -> None:
        """Crash the app. Faust would restart the agent on a buffer that is half way through a batch."""
        await self.crash(error)

    def assignment(self) -> set[TP]:
        """Return no partitions, so that Faust has nothing to wind up at a rebalance."""
        return set()

    def on_buffer_full(self, _: TP) -> None:
        """The fetcher waits for the agent's queue by itself."""

    on_buffer_drop = on_buffer_full


class Fetcher(Part):
    def __init__(self, app: Any, **options: Any) -> None:
        super().__init__(**options)
        self.app = app

    async def on_start(self) -> None:
        self.add_future(self._deliver())

    async def _deliver(self) -> None:
        consumer, generation = self.app.consumer, self.app.consumer_generation_id
        async with aclosing(consumer.feed.deliveries()) as deliveries:
            async for delivery in deliveries:
                topic, partition = delivery.key
                batch: Any = delivery
                message = Message(
                    topic, partition, delivery.fetched.start, 0, 0, None, None, batch, None, 0, 0
                )
                message.generation_id = generation  # a stream drops a message without it
                await self.app.topics.on_message(message)


class Transport(faust.transport.base.Transport):
    Consumer = Consumer  # type: ignore[assignment]
    Fetcher = Fetcher
    driver_version = "inferlog"
