"""Where notices go: a Kafka topic or an HTTP URL."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
from aiokafka import AIOKafkaProducer

from inferlog.pipeline.kafka.connection import connected_producer
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.notices.notifier import Receiver


class _Topic:
    def __init__(self, producer: AIOKafkaProducer, topic: str) -> None:
        self._producer, self._topic = producer, topic

    async def send(self, key: str, notice_id: str, body: bytes) -> None:
        await self._producer.send_and_wait(self._topic, body, key.encode())


class _Webhook:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url

    async def send(self, key: str, notice_id: str, body: bytes) -> None:
        headers = {"Content-Type": "application/json", "Idempotency-Key": notice_id}
        try:
            async with self._session.post(
                self._url, data=body, headers=headers, allow_redirects=False
            ) as reply:
                status = reply.status
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ConnectionError(type(error).__name__) from None  # its message holds the URL
        if not 200 <= status < 300:
            raise ConnectionError(f"HTTP {status}")


@asynccontextmanager
async def open_receiver(settings: Settings) -> AsyncIterator[Receiver | None]:
    notices = settings.notices
    if notices.topic:
        # An idempotent producer waits for ever in silence, and some errors end it for good.
        # Uncompressed, a notice of thousands of files would pass a topic's usual limit of 1 MiB.
        options = {"enable_idempotence": False, "acks": "all", "compression_type": "gzip"}
        async with connected_producer(settings, [notices.topic], **options) as producer:
            yield _Topic(producer, notices.topic)
    elif notices.url:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(10)) as session:
            yield _Webhook(session, notices.url.get_secret_value())
    else:
        yield None
