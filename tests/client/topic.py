"""Reads a topic back with a plain consumer."""

import asyncio
import json

from aiokafka import AIOKafkaConsumer


def messages(rig, topic=None):
    async def read():
        options = {"auto_offset_reset": "earliest", "fetch_max_wait_ms": 10}
        async with AIOKafkaConsumer(
            topic or rig.events, bootstrap_servers=rig.address, **options
        ) as consumer:
            ends = await consumer.end_offsets(list(consumer.assignment()))
            assert ends
            records = [await consumer.getone() for _ in range(sum(ends.values()))]
            return [json.loads(one.value) for one in records if "inferlog-losses" not in dict(one.headers)]

    return asyncio.run(read())


def ids(rig, topic=None):
    return sorted(message["id"] for message in messages(rig, topic))
