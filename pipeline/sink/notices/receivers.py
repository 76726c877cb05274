"""Where notices go: a Kafka topic or an HTTP URL."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from inferlog.client.halves import Keyed
from inferlog.pipeline.kafka.connection import check_topic
from inferlog.pipeline.kafka.send import Producer
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.notices.notifier import Receiver


class _Topic:
    def __init__(self, producer: Producer, topic: str) -> None:
        self._producer, self._topic = producer, topic

    async def send(self, key: str, notice_id: str, body: bytes) -> None:
        if reason := await self._producer.deliver(self._topic, [Keyed(key.encode(), body, [])]):
            raise ConnectionError(reason)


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
    """Open the receiver that `[notices]` names, or give None if it names none."""
    notices = settings.notices
    if notices.topic:
        await check_topic(settings, notices.topic)
        # Uncompressed, a notice of thousands of files would pass a topic's usual limit of 1 MiB.
        producer = Producer(settings, "gzip", max_queue_bytes=32 * 2**20)
        try:
            yield _Topic(producer, notices.topic)
        finally:
            await asyncio.to_thread(producer.close, 0)
    elif notices.url:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(10)) as session:
            yield _Webhook(session, notices.url.get_secret_value())
    else:
        yield None
