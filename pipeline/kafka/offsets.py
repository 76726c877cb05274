"""Asks Kafka where partitions begin and end, where a group stands, and how far the store is behind."""

from collections.abc import Iterable
from dataclasses import dataclass

from aiokafka import AIOKafkaConsumer, TopicPartition

from inferlog.pipeline.kafka.connection import connected_consumer, run_loop
from inferlog.pipeline.kafka.protocol import ClientInternals
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.store.layout import Source
from inferlog.schemas.journal.commit_pb2 import Commit


async def offset_ranges(consumer: AIOKafkaConsumer, topics: list[str]) -> dict[TopicPartition, range]:
    """Return each partition's offsets, up to its first open transaction."""
    states = await ClientInternals(consumer).topics(topics)
    keys = [TopicPartition(name, number) for name, state in states.items() for number in state.partitions]
    if not keys:
        return {}
    starts, ends = await consumer.beginning_offsets(keys), await consumer.end_offsets(keys)
    return {key: range(starts[key], ends[key]) for key in keys}


def read_offset_ranges(settings: Settings, topics: list[str]) -> dict[TopicPartition, range]:
    """Connect and return `offset_ranges`, which blocks. A topic that doesn't exist is left out."""

    async def read() -> dict[TopicPartition, range]:
        async with connected_consumer(settings, []) as consumer:
            return await offset_ranges(consumer, topics)

    return run_loop(read())


async def first_offset_after(settings: Settings, key: TopicPartition, time_ms: int) -> int | None:
    """Return the offset of the first record with a later timestamp, or None if there is none."""
    async with connected_consumer(settings, [key.topic]) as consumer:
        found = (await consumer.offsets_for_times({key: time_ms + 1}))[key]
        return found.offset if found else None


def read_log_end(settings: Settings, source: Source) -> int | None:
    """Return a partition's end offset, or None if Kafka lacks it or it is of an earlier generation."""
    if source != settings.source(source.topic, source.partition):
        return None
    offsets = read_offset_ranges(settings, [source.topic]).get(TopicPartition(source.topic, source.partition))
    return None if offsets is None else offsets.stop


def read_group_offset(settings: Settings, stream: str, source: Source) -> int | None:
    """Return the group's offset of a partition, which is where workers last said its journal ends."""

    async def read() -> int | None:
        async with connected_consumer(settings, [], group_id=settings.group_of(stream)) as consumer:
            offset: int | None = await consumer.committed(TopicPartition(source.topic, source.partition))
            return offset

    return run_loop(read()) if source == settings.source(source.topic, source.partition) else None


@dataclass
class Lag:
    topic: str
    partition: int
    committed_offset: int | None  # None before the partition's first commit
    end_offset: int
    behind: int  # offsets; negative where the topic was replaced by a shorter one


def partition_lags(settings: Settings, last_commits: Iterable[Commit]) -> list[Lag]:
    """Return the lag of each partition in the journals or the settings, from each journal's last commit."""
    commits = sorted(last_commits, key=lambda commit: commit.committed_ms)
    # Of a recreated topic only the latest generation is still in Kafka.
    topic_ids = {commit.topic: commit.topic_id for commit in commits}
    ends = {(c.topic, c.partition): c.end_offset for c in commits if c.topic_id == topic_ids[c.topic]}
    topics = {*topic_ids, *(topic for agent in settings.agents.values() for topic in agent.topics)}
    return [
        Lag(key.topic, key.partition, ends.get(key), held.stop, held.stop - ends.get(key, held.start))
        for key, held in sorted(read_offset_ranges(settings, sorted(topics)).items())
    ]
