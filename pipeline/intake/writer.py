"""Writes for one input partition, in Kafka transactions that also hold its offset.

Opening a writer fences every earlier one of that partition and settles what it left open. Only then is the
offset read, so no two writers can commit the same records.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import CoordinatorNotAvailableError, MessageSizeTooLargeError

from inferlog.agents.intake.rekeying import unreadable
from inferlog.client.halves import Keyed, partition_of, without_body
from inferlog.pipeline.errors import Stop
from inferlog.pipeline.kafka.connection import client_options, connected
from inferlog.pipeline.kafka.reader import Bookmark
from inferlog.pipeline.settings import Settings
from inferlog.schemas.journal.commit_pb2 import Epoch
from inferlog.schemas.limits import MAX_MESSAGE_BYTES

# An open transaction holds up the logs agent, so that of a frozen worker must not last long.
TRANSACTION_SECONDS = 20
_RECORD_OVERHEAD = 30


@dataclass
class Room:
    """What the events topic takes, learnt from its refusals: its settings may be closed to this user."""

    together: int = 2**19
    alone: int = 2**31


def _size(record: Keyed) -> int:
    headers = sum(len(name) + len(value) for name, value in record.headers)
    return _RECORD_OVERHEAD + len(record.key) + len(record.value) + headers


class Writer:
    def __init__(self, producer: Any, topic: str, group: str, key: TopicPartition, room: Room) -> None:
        self._producer, self._topic, self._group, self._key, self._room = producer, topic, group, key, room
        self._pending: list[asyncio.Future[Any]] = []
        self._pending_bytes = 0
        self.ends: dict[TopicPartition, int] = {}  # of what was written

    async def begin(self) -> None:
        await self._producer.begin_transaction()
        self._partitions = len(await self._producer.partitions_for(self._topic))

    async def write(self, record: Keyed, place: str) -> None:
        if (size := _size(record)) > self._room.alone:
            record = without_body(record) or unreadable(place, f"too large for {self._topic}").record
            if (size := _size(record)) > self._room.alone:
                raise Stop(f"{self._topic} takes no record of {size} bytes; raise its max.message.bytes")
        if self._pending_bytes + size > self._room.together:
            await self._settle()
        partition = partition_of(record.key, self._partitions)
        self._pending_bytes += size
        self._pending.append(
            await self._producer.send(self._topic, record.value, record.key, partition, None, record.headers)
        )

    async def commit(self, end: Bookmark) -> None:
        # aiokafka would commit a transaction of which a part was refused.
        await self._settle()
        epochs = [(epoch.number, epoch.start_offset, epoch.batch_ms) for epoch in end.epochs]
        offsets = {self._key: (end.offset, msgspec.json.encode(epochs).decode())}
        await self._producer.send_offsets_to_transaction(offsets, self._group)
        await self._producer.commit_transaction()

    async def _settle(self) -> None:
        pending, size = self._pending, self._pending_bytes
        self._pending, self._pending_bytes = [], 0
        try:
            for written in await asyncio.gather(*pending):
                self.ends[written.topic_partition] = written.offset + 1
        except MessageSizeTooLargeError:
            if len(pending) > 1:
                self._room.together = size // 2
            else:
                self._room.alone = size - 1
            raise


@asynccontextmanager
async def opened(settings: Settings, group: str, key: TopicPartition, room: Room) -> AsyncIterator[Writer]:
    topic = settings.logs.topics[0]
    # Only this producer is not the client's, which has no transactions.
    producer = AIOKafkaProducer(
        **client_options(settings),
        transactional_id=f"{group}/{key.topic}/{key.partition}",
        transaction_timeout_ms=TRANSACTION_SECONDS * 1000,
        linger_ms=20,
        max_batch_size=256 * 2**10,
        max_request_size=MAX_MESSAGE_BYTES + 2**20,
    )
    async with connected(producer, settings, [topic]):
        yield Writer(producer, topic, group, key, room)


async def committed(settings: Settings, group: str, key: TopicPartition) -> Bookmark:
    """Raises unless Kafka answers: taking silence for "no offset" would write everything again."""
    admin = AIOKafkaAdminClient(**client_options(settings))
    try:
        async with asyncio.timeout(TRANSACTION_SECONDS):
            await admin.start()
            found = await admin.list_consumer_group_offsets(group, partitions=[key])
    finally:
        await admin.close()
    if key not in found:
        raise CoordinatorNotAvailableError
    offset, note = found[key]
    epochs: list[tuple[int, int, int]] = []
    # An offset that an operator has set comes without them.
    with suppress(msgspec.DecodeError):
        epochs = msgspec.json.decode(note or "", type=list[tuple[int, int, int]])
    return Bookmark(
        None if offset < 0 else offset,
        [Epoch(number=n, start_offset=at, batch_ms=ms) for n, at, ms in epochs],
    )
