"""Where the partitions of some topics begin and end."""

import asyncio

from aiokafka import AIOKafkaConsumer, TopicPartition

from inferlog.pipeline.kafka.connection import connected_consumer
from inferlog.pipeline.kafka.wire import Wire
from inferlog.pipeline.settings import Settings


async def offset_ranges(consumer: AIOKafkaConsumer, topics: list[str]) -> dict[TopicPartition, range]:
    """Each range ends before the first open transaction."""
    states = await Wire(consumer).topics(topics)
    keys = [TopicPartition(name, number) for name, state in states.items() for number in state.partitions]
    if not keys:
        return {}
    starts, ends = await consumer.beginning_offsets(keys), await consumer.end_offsets(keys)
    return {key: range(starts[key], ends[key]) for key in keys}


def read_offset_ranges(settings: Settings, topics: list[str]) -> dict[TopicPartition, range]:
    """Blocks. A topic that doesn't exist is left out."""

    async def read() -> dict[TopicPartition, range]:
        async with connected_consumer(settings, []) as consumer:
            return await offset_ranges(consumer, topics)

    return asyncio.run(read())
