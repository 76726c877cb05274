"""Makes the topics and the bucket, which a worker has no need, and should have no right, to make."""

import asyncio

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import TopicAlreadyExistsError, for_code

from inferlog.pipeline.kafka.connection import client_options
from inferlog.pipeline.settings import Settings, load_settings
from inferlog.pipeline.store.store import locate
from inferlog.pipeline.streams import STREAMS
from inferlog.schemas.limits import MAX_MESSAGE_BYTES

PARTITIONS = 6


async def make_topics(settings: Settings) -> None:
    config = {"max.message.bytes": str(MAX_MESSAGE_BYTES + 2**20)}
    names = [topic for name in STREAMS for topic in settings.of(name).topics]
    admin = AIOKafkaAdminClient(**client_options(settings))
    try:
        await admin.start()
        reply = await admin.create_topics([NewTopic(name, PARTITIONS, 1, None, config) for name in names])
    finally:
        await admin.close()
    for name, code, *_ in reply.topic_errors:
        if code not in (0, TopicAlreadyExistsError.errno):
            raise SystemExit(f"can't make the topic {name}: {for_code(code).__name__}")


def make_bucket(settings: Settings) -> None:
    fs, path = locate(settings.store or "", settings.storage)
    if not fs.exists(bucket := path.partition("/")[0]):
        fs.mkdir(bucket)


if __name__ == "__main__":
    asyncio.run(make_topics(load_settings()))
    make_bucket(load_settings())
