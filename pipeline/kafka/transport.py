"""The Faust app of one agent, and its transport driver, `inferlog://`: one event per batch of a partition.

Faust's own driver reads aborted transactions, drops queued events at a rebalance, commits offsets on its
own and fixes how much is fetched ahead. Its work per event also costs many times that of shaping a line.
"""

import asyncio
import logging
import tempfile
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from typing import Any, cast

import faust
import faust.transport.base
import mode
from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import KafkaError
from faust.app.base import BootStrategy
from faust.types import TP, Message

from inferlog.pipeline.kafka.cluster import LATEST, UNREACHABLE, Cluster, Watch
from inferlog.pipeline.kafka.connection import connected_consumer
from inferlog.pipeline.kafka.feed import Feed, Reader
from inferlog.pipeline.kafka.offsets import offset_ranges
from inferlog.pipeline.kafka.protocol import ClientInternals
from inferlog.pipeline.settings import Settings

_REBALANCE_SECONDS = 30
_REVOKE_SECONDS = 20
_OFFSETS_SECONDS = 2
_LOOKUP_SECONDS = 10
_WATCH_SECONDS = 1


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
    """An agent's part in its consumer group: the partitions it owns, and the offsets that monitors see."""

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
        client = self._client = await self.add_async_context(connected_consumer(settings, topics, **options))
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

    async def others_are_before(self, time_ms: int) -> bool:
        """Return whether the group's other members have not committed all their records before this time."""
        topics = self._cluster.topics.items()
        keys = {TopicPartition(topic, number) for topic, state in topics for number in state.partitions}
        if not (others := list(keys - self.membership.owned)):
            return False
        client = self._client
        with suppress(KafkaError, TimeoutError):
            async with asyncio.timeout(_LOOKUP_SECONDS):
                starts, ends = await client.beginning_offsets(others), await client.end_offsets(others)
                for key, first in (await client.offsets_for_times(dict.fromkeys(others, time_ms))).items():
                    done = max(await client.committed(key) or 0, starts[key])
                    if done < (first.offset if first else ends[key]):
                        return True
        return False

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
        """Ask where a partition ends, so that its lag stays true while it is not being fetched."""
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
        """Do nothing, since the fetcher waits for the agent's queue by itself."""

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


class _Batches(faust.Schema):  # type: ignore[type-arg]
    """The transport's values are batches already."""

    def loads_value(self, app: Any, message: Any, **_: Any) -> Any:
        return message.value


class _Parts(BootStrategy):
    """Starts only what an agent needs: no producer, leader, tables or web server."""

    def server(self) -> Iterable[Any]:
        app = cast(App, self.app)
        return [app.consumer, app.agents, app.topics, app._fetcher]


class App(faust.App):
    """Faust starts an app's parts in order, stops them in reverse, and reports a crash to `on_crash`."""

    BootStrategy = _Parts
    logger = logging.getLogger("faust")

    def __init__(self, group: str, on_crash: Callable[[BaseException], None]) -> None:
        self._on_crash = on_crash
        super().__init__(
            group,
            broker="inferlog://",
            loop=asyncio.get_running_loop(),
            Schema=_Batches,
            stream_buffer_maxsize=1,
            datadir=tempfile.gettempdir(),
            web_enabled=False,
        )

    @property
    def kafka(self) -> Consumer:
        return cast(Consumer, self.consumer)

    def begin(self) -> None:
        """Join the group. Faust waits for its tables first, so every app can be checked before any reads."""
        self.flow_control.resume()
        cast(Any, self.tables)._tables_registered.set()

    def _crash(self, reason: BaseException) -> None:
        self._on_crash(reason)
        super()._crash(reason)

    def _create_directories(self) -> None:
        """Do nothing, since a worker keeps nothing on disk."""

    async def _wait_for_table_recovery_completed(self) -> bool:
        return False
