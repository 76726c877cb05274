"""Puts records on a topic, and returns only when Kafka has them all."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AsyncExitStack
from typing import Any, NamedTuple

from aiokafka.errors import KafkaError, MessageSizeTooLargeError

from inferlog.pipeline.errors import Stop
from inferlog.pipeline.kafka import loop
from inferlog.pipeline.kafka.connection import connected_producer
from inferlog.pipeline.settings import Settings

_ANSWER_SECONDS = 60
_MAX_PENDING = 20_000
_SURELY_FITS = 256 * 2**10  # the size of the producer's batches; Kafka's default limit is 1 MiB
_POLL_SECONDS = 0.01
_OUTBOX_BYTES = 4 * 2**20


class Message(NamedTuple):
    label: str  # how an error names it
    value: bytes | None
    key: bytes | None = None
    partition: int | None = None
    timestamp_ms: int | None = None
    headers: Sequence[tuple[str, bytes | None]] = ()


async def produce(settings: Settings, topic: str, messages: AsyncIterable[Message]) -> tuple[int, list[str]]:
    """How many were sent, and the labels of those that were too large for the topic."""
    pending: deque[asyncio.Future[Any]] = deque()
    sent, too_large = 0, []

    async def settle(keep: int) -> None:
        nonlocal sent
        while len(pending) > keep or (pending and pending[0].done()):
            answer = pending.popleft()
            answer.result() if answer.done() else await asyncio.wait_for(answer, _ANSWER_SECONDS)
            sent += 1

    try:
        async with AsyncExitStack() as stack:
            producer = await stack.enter_async_context(connected_producer(settings, [topic]))
            async for label, value, key, partition, timestamp_ms, headers in messages:
                # A refusal breaks the producer's sequence, so one that may be refused travels alone.
                alone = len(value or b"") > _SURELY_FITS
                await settle(0 if alone else _MAX_PENDING)
                try:
                    pending.append(
                        await producer.send(topic, value, key, partition, timestamp_ms, list(headers))
                    )
                    if alone:
                        await settle(0)
                except MessageSizeTooLargeError:
                    too_large.append(label)
                    await settle(0)
                    await stack.aclose()
                    producer = await stack.enter_async_context(connected_producer(settings, [topic]))
            await settle(0)
    except (KafkaError, TimeoutError) as error:
        raise Stop(f"sending to {topic} failed after at least {sent} records: {error!r}") from None
    return sent, too_large


class _Outbox:
    """From the reading thread to the sending one. Each counter has one writer, so no lock is needed."""

    def __init__(self) -> None:
        self._messages: deque[Message] = deque()
        self._put = self._taken = 0
        self.closed = False
        self.wanted = threading.Event()

    @property
    def full(self) -> bool:
        return self._put - self._taken > _OUTBOX_BYTES

    def put(self, message: Message) -> None:
        self._put += len(message.value or b"") + 200
        self._messages.append(message)

    async def __aiter__(self) -> AsyncIterator[Message]:
        self.wanted.set()
        while not self.closed or self._messages:
            if self._messages:
                message = self._messages.popleft()
                self._taken += len(message.value or b"") + 200
                yield message
            else:
                await asyncio.sleep(_POLL_SECONDS)


def send_all(settings: Settings, topic: str, messages: Iterable[Message]) -> int:
    """Blocks. A message that is too large doesn't keep the others from being sent.

    The producer has a thread of its own, so that what a slow pipe has given leaves while the next read waits.
    """
    outbox = _Outbox()
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(loop.run, produce(settings, topic, outbox))
        sending.add_done_callback(lambda _: outbox.wanted.set())
        try:
            outbox.wanted.wait()
            remaining = iter(messages)
            while not sending.done():
                if outbox.full:
                    wait([sending], _POLL_SECONDS)
                elif message := next(remaining, None):
                    outbox.put(message)
                else:
                    break
        finally:
            outbox.closed = True
        sent, too_large = sending.result()
    if too_large:
        more = f" and {len(too_large) - 10} more" if len(too_large) > 10 else ""
        raise Stop(
            f"sent {sent} records, but not {', '.join(too_large[:10])}{more}: "
            f"too large for {topic} (see its max.message.bytes)"
        )
    return sent
