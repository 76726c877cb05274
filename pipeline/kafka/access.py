"""Checks whether a worker can read an optional stream, such as the labels."""

import time

from aiokafka import TopicPartition
from aiokafka.errors import GroupAuthorizationFailedError, TopicAuthorizationFailedError

from inferlog.pipeline.kafka.connection import connected_consumer
from inferlog.pipeline.kafka.internals import ClientInternals
from inferlog.pipeline.settings import Settings

# A partition that doesn't answer by then has another trouble, which the agent waits out.
_PATIENCE_SECONDS = 10


async def why_unreadable(settings: Settings, stream: str) -> str | None:
    """Return why this user can't read the stream's topics, or None if it can."""
    group, topics = settings.group_of(stream), settings.of(stream).topics
    async with connected_consumer(settings, [], group_id=group, fetch_max_wait_ms=1) as consumer:
        states = await ClientInternals(consumer).topics(topics)
        for name, state in states.items():
            if state.problem:
                return f"the topic {name} {state.problem}"
        keys = [TopicPartition(name, 0) for name in topics]
        try:
            # The right to describe a topic is not the right to read it, which only a fetch shows.
            consumer.assign(keys)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while None in map(consumer.highwater, keys) and time.monotonic() < deadline:
                await consumer.getmany(timeout_ms=20, max_records=1)
        except TopicAuthorizationFailedError:
            return f"this user may not read {', '.join(topics)}"
        except GroupAuthorizationFailedError:
            return f"the group {group} is not open to this user"
    return None
