"""Fetches the partitions that an agent owns, from where each one's sink wants to go on."""

import asyncio
import logging
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from inferlog.pipeline.catalog.generations import TopicReplaced
from inferlog.pipeline.kafka.membership import Membership
from inferlog.pipeline.kafka.wire import Fetched, TopicState, Wire
from inferlog.pipeline.sink.partition import Lane, Partition
from inferlog.pipeline.store.layout import Source

log = logging.getLogger(__name__)
_WATCH_SECONDS = 2
_MISSING_CHECKS = 5


@dataclass
class Delivery:
    """The value of one Faust event: what one fetch brought for one partition."""

    partition: Partition
    fetched: Fetched

    async def process(self) -> None:
        if self.fetched.out_of_range:
            self.partition.skip_expired(self.fetched.end)
        else:
            await self.partition.take(self.fetched.slices(), self.fetched.end)


class Feed:
    def __init__(
        self, lane: Lane, consumer: AIOKafkaConsumer, membership: Membership, topic_ids: dict[str, str]
    ) -> None:
        self.lane, self.membership = lane, membership
        self._consumer, self._wire, self._topic_ids = consumer, Wire(consumer), topic_ids
        self.broker_reachable = True
        self.moved_at = time.monotonic()

    async def run(self, deliver: Callable[[Delivery], Awaitable[None]]) -> None:
        requests: dict[int, asyncio.Task[list[Delivery]]] = {}
        batches: list[Delivery] = []
        try:
            while True:
                # The next requests leave first, so that the broker works while the agent does.
                leaders = self._by_leader()
                for node in leaders.keys() - requests.keys():
                    size = self.lane.budget.fetch_bytes // len(leaders)
                    requests[node] = asyncio.create_task(self._fetch(node, leaders[node], size))
                while batches:
                    await deliver(batches.pop(0))
                    self.moved_at = time.monotonic()
                if requests:
                    await asyncio.wait(requests.values(), timeout=1, return_when=asyncio.FIRST_COMPLETED)
                else:
                    await asyncio.sleep(0.05)
                self.moved_at = time.monotonic()
                for node in [node for node, request in requests.items() if request.done()]:
                    batches += filter(self._continues, requests.pop(node).result())
        finally:
            for request in requests.values():
                request.cancel()

    def _by_leader(self) -> dict[int, dict[TopicPartition, Partition]]:
        owned = list(self.membership.partitions.items())
        random.shuffle(owned)  # the first in a request can fill the whole answer
        leaders: dict[int, dict[TopicPartition, Partition]] = defaultdict(dict)
        for key, partition in owned:
            if partition.fetch_from is None or partition.closing:
                continue
            if (node := self._wire.leader(key)) is not None:
                leaders[node][key] = partition
        return leaders

    @staticmethod
    def _continues(batch: Delivery) -> bool:
        """While a partition changes its leader, two brokers can answer for the same offset."""
        if batch.partition.fetch_from != batch.fetched.start:
            return False
        batch.partition.fetch_from = batch.fetched.end
        return True

    async def _fetch(
        self, node: int, partitions: dict[TopicPartition, Partition], size: int
    ) -> list[Delivery]:
        offsets = {key: partition.fetch_from or 0 for key, partition in partitions.items()}
        try:
            answers = await self._wire.fetch(node, offsets, size)
            for key, fetched in answers.items():
                partitions[key].end_offset = max(partitions[key].end_offset or 0, fetched.stable_end)
            news = {key: f for key, f in answers.items() if f.end > f.start or f.out_of_range}
            # Asked after the fetch: the same id now means that those records were the same topic's.
            if news and await self._missing_topics(node):
                news = {}
            for key, fetched in news.items():
                if fetched.out_of_range:
                    fetched.end = await self._after_expired(key, partitions[key].source, fetched.start)
        except (KafkaError, OSError):
            answers, news = {}, {}
        if not news and len(answers) < len(offsets):
            await asyncio.sleep(0.2)
        return [
            Delivery(partitions[key], fetched) for key, fetched in news.items() if fetched.end > fetched.start
        ]

    async def _after_expired(self, key: TopicPartition, source: Source, wanted: int) -> int:
        earliest: int = (await self._consumer.beginning_offsets([key]))[key]
        if earliest <= wanted and (end := (await self._consumer.end_offsets([key]))[key]) < wanted:
            raise TopicReplaced(
                source, f"partition {key.partition} ends at {end}, before the journal's {wanted}"
            )
        return max(earliest, wanted)

    async def _missing_topics(self, node: int | None = None) -> dict[str, TopicState]:
        states = await self._wire.topics(list(self._topic_ids), node)
        for name, state in states.items():
            if state.id and self._topic_ids[name] not in ("", state.id):
                raise TopicReplaced(self.lane.settings.source(name, 0), "it was deleted and made again")
        return {name: state for name, state in states.items() if state.problem}

    async def watch(self) -> None:
        """Keep the lag true while fetching is paused, and notice a topic or a broker that is gone."""
        misses = 0
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                async with asyncio.timeout(10):
                    missing = await self._missing_topics()
                    owned = {} if missing else dict(self.membership.partitions)
                    ends = await self._consumer.end_offsets(list(owned)) if owned else {}
            except (KafkaError, OSError) as error:
                if self.broker_reachable:
                    log.warning(
                        "%s: Kafka is out of reach (%s); waiting", self.lane.name, type(error).__name__
                    )
                self.broker_reachable = False
                continue
            self.broker_reachable = True
            for key, end in ends.items():
                owned[key].end_offset = end
            misses = misses + 1 if missing else 0
            if misses >= _MISSING_CHECKS:
                name, state = missing.popitem()
                raise TopicReplaced(self.lane.settings.source(name, 0), f"it {state.problem}")
