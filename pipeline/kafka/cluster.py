"""Tracks the brokers and the topics: who leads each partition, and whether a topic is replaced or gone."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.protocol.offset import OffsetRequest

from inferlog.pipeline.catalog.safeguards import TopicGone, TopicReplaced
from inferlog.pipeline.kafka.protocol import (
    READ_COMMITTED,
    Answer,
    Ask,
    ClientInternals,
    FetchRequest,
    MetadataRequest,
    TopicState,
    answers,
    topic_states,
)
from inferlog.pipeline.store.layout import Source

log = logging.getLogger(__name__)
UNREACHABLE = (errors.KafkaError, OSError)
EARLIEST, LATEST = -2, -1
_REQUEST_SECONDS = 30
_METADATA_SECONDS = 2
_PATIENCE_SECONDS = 8


class Link:
    """A connection to one broker. Any failure closes it, so a broker can't restart unnoticed."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection

    async def send(self, request: Any) -> Any:
        try:
            return await self.connection.send(request)
        except UNREACHABLE:
            self.connection.close()
            raise

    async def fetch(
        self, asks: list[Ask], max_bytes: int, wait_ms: int = 0, min_bytes: int = 0
    ) -> dict[TopicPartition, Answer]:
        return dict(answers(await self.send(FetchRequest(asks, wait_ms, min_bytes, max_bytes))))

    async def offset(self, key: TopicPartition, which: int) -> int:
        response = await self.send(OffsetRequest(-1, READ_COMMITTED, [(key.topic, [(key.partition, which)])]))
        _, error, _, offset, *_ = response.topics[0][1][0]
        if error:
            raise errors.for_code(error)()
        return int(offset)


class Cluster:
    """The topics' metadata, and a connection to each broker so that a slow one holds up no other."""

    def __init__(self, client: ClientInternals, topics: list[str]) -> None:
        self._client, self._names = client, topics
        self._addresses = client.addresses()
        self._all_addresses = dict(self._addresses)  # brokers that left may return as the only ones
        self._links: dict[int, asyncio.Task[Link]] = {}
        self._last_answered: int | None = None
        self.topics: dict[str, TopicState] = {}

    def leader(self, key: TopicPartition) -> int | None:
        state = self.topics.get(key.topic)
        node = state.partitions.get(key.partition) if state else None
        return node if node in self._addresses else None

    async def link(self, node: int) -> Link:
        task = self._links.get(node)
        if task is None or (task.done() and (task.exception() or not task.result().connection.connected())):
            task = self._links[node] = asyncio.create_task(self._connect(node))
        return await asyncio.shield(task)

    async def _connect(self, node: int) -> Link:
        return Link(await self._client.connect(*self._all_addresses[node], _REQUEST_SECONDS))

    async def ask(self, link: Link) -> tuple[dict[str, TopicState], dict[int, tuple[str, int]]]:
        """Return one broker's view of the topics, and the brokers' addresses."""
        response = await link.send(MetadataRequest(self._names))
        return topic_states(response), {node: (host, port) for node, host, port, *_ in response.brokers}

    async def refresh(self) -> None:
        """Update the metadata from the broker that answered last, or else from any that answers soon."""
        nodes = random.sample(list(self._all_addresses), len(self._all_addresses))
        nodes.sort(key=lambda node: (node != self._last_answered, node not in self._addresses))
        for node in nodes:
            try:
                async with asyncio.timeout(_METADATA_SECONDS):
                    topics, addresses = await self.ask(await self.link(node))
                if not addresses:  # it is starting
                    raise errors.NodeNotReadyError
            except UNREACHABLE:
                if node != nodes[-1]:
                    continue
                self._all_addresses |= self._client.addresses()
                raise
            if addresses != self._addresses:
                gone = self._addresses.keys() - addresses.keys()
                self._client.follow(addresses, gone)
                for other in gone:
                    self._drop(other)
            self._all_addresses |= addresses
            self.topics, self._addresses, self._last_answered = topics, addresses, node
            return

    async def confirm_leader(self, link: Link, key: TopicPartition, epoch: int) -> None:
        """Raise unless the broker leads the partition. One that was cut off may think so, with an old log.

        A leader's epoch can be below one that we read only after a restore, and then every broker must agree.
        """

        async def view(asking: Awaitable[Link]) -> tuple[int | None, int]:
            async with asyncio.timeout(_METADATA_SECONDS):
                state = (await self.ask(await asking))[0][key.topic]
            return state.partitions.get(key.partition), state.epochs.get(key.partition, epoch)

        own = await view(asyncio.sleep(0, link))
        views = await asyncio.gather(*map(view, map(self.link, self._addresses)), return_exceptions=True)
        if any(other != own and (own[1] < epoch or isinstance(other, tuple)) for other in views):
            raise errors.NotLeaderForPartitionError

    def close(self) -> None:
        for node in list(self._links):
            self._drop(node)

    def _drop(self, node: int) -> None:
        def close(task: "asyncio.Task[Link]") -> None:
            if not task.cancelled() and not task.exception():
                task.result().connection.close()

        if task := self._links.pop(node, None):
            task.add_done_callback(close)


class Watch:
    """Notices a topic that was replaced or is gone, and a cluster that is out of reach."""

    def __init__(
        self, name: str, cluster: Cluster, topic_ids: Mapping[str, str], source: Callable[[str, int], Source]
    ) -> None:
        self._name, self._cluster, self._topic_ids, self._source = name, cluster, topic_ids, source
        self.broker_reachable = True
        self._failures = self._misses = 0

    def same_topics(self, states: Mapping[str, TopicState]) -> bool:
        """Raise if a topic was replaced. Return False while one is missing or closed to this user."""
        for name, state in states.items():
            if state.id and self._topic_ids[name] not in ("", state.id):
                raise TopicReplaced(self._source(name, 0), "it was deleted and made again")
        return not any(state.problem for state in states.values())

    async def look(self) -> None:
        """Refresh the metadata and check it. This is called once a second."""
        try:
            await self._cluster.refresh()
        except UNREACHABLE as error:
            self._failures += 1
            # One time-out proves nothing in a process that was paused.
            if self.broker_reachable and self._failures > 2:
                log.warning("%s: Kafka is out of reach (%s); waiting", self._name, type(error).__name__)
                self.broker_reachable = False
            return
        self.broker_reachable, self._failures = True, 0
        self._misses = 0 if self.same_topics(self._cluster.topics) else self._misses + 1
        if self._misses > _PATIENCE_SECONDS:
            name, state = next(item for item in self._cluster.topics.items() if item[1].problem)
            raise TopicGone(
                f"the topic {name} {state.problem} any more. "
                + ("Make it again" if state.problem == "does not exist" else "Grant Read on it again")
                + ", and start the worker."
            )
