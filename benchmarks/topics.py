"""Fills topics fast: record batches are built once, and sent again and again."""

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

import uvloop
from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from benchmarks.contenders.lines import is_kept
from benchmarks.workloads import Workload
from inferlog.client.halves import Keyed
from inferlog.client.stamps import stamp_header

_BATCH_BYTES = 2**18
_NODE = 1


class Pool:
    """A workload's messages as record batches of one length. It must be far larger than gzip's window.

    A call counts as one message, and both its halves are in one batch.
    """

    def __init__(self, workload: Workload, size: int = 8 * 2**20, batch_bytes: int = _BATCH_BYTES) -> None:
        self.workload = workload
        self.message_bytes = sum(map(_size, workload.records(workload.made(50)))) // 50
        self.per_batch = max(batch_bytes // self.message_bytes, 1)
        made = workload.made(max(size // (self.per_batch * self.message_bytes), 1) * self.per_batch)
        starts = range(0, len(made), self.per_batch)
        batches = [workload.records(made[start : start + self.per_batch]) for start in starts]
        self.records = list(itertools.chain.from_iterable(batches))
        self.batches = list(map(_batch, batches))
        pct = workload.sample_pct
        kept = (pct == 100 or is_kept(message, pct) for message in made)
        lines = (message.get("batch_size", 1) * one for message, one in zip(made, kept, strict=True))
        self._kept_before = [0, *itertools.accumulate(lines)]

    def batch(self, number: int) -> bytes:
        """Return a batch of the endlessly repeated pool. Halves get stamps, lest they count as repeats."""
        size, at = len(self.records) // len(self.batches), number % len(self.batches)
        if not self.records[0].headers:
            return self.batches[at]
        records = enumerate(self.records[at * size : (at + 1) * size], number * size)
        return _batch([one._replace(headers=[*one.headers, stamp_header(1, n)]) for n, one in records])

    def kept_before(self, position: int) -> int:
        """How many lines or rows come of the messages up to this position in the endlessly repeated pool."""
        turns, rest = divmod(position, len(self.batches) * self.per_batch)
        return turns * self._kept_before[-1] + self._kept_before[rest]


def _size(record: Keyed) -> int:
    return len(record.key) + len(record.value) + sum(len(name) + len(text) for name, text in record.headers)


def _batch(records: list[Keyed]) -> bytes:
    builder = DefaultRecordBatchBuilder(
        2, 0, is_transactional=0, producer_id=-1, producer_epoch=-1, base_sequence=-1, batch_size=2**30
    )
    for offset, (key, value, headers) in enumerate(records):
        builder.append(offset, int(time.time() * 1000), key or None, value, headers)
    return bytes(builder.build())


class Topic:
    """Each partition goes round the pool, from a starting point of its own."""

    def __init__(self, broker: str, pool: Pool, partitions: int) -> None:
        self.name = f"{pool.workload.name}.{uuid.uuid4().hex[:8]}"
        self.broker, self.pool, self.partitions = broker, pool, partitions
        self._depth = 0  # in batches

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.delete()

    @property
    def records(self) -> int:
        """Events, calls or examples."""
        return self._depth * self.pool.per_batch * self.partitions

    @property
    def kept(self) -> int:
        """The records to expect in the files."""
        before, length = self.pool.kept_before, self._depth * self.pool.per_batch
        starts = (self._first_batch(partition) * self.pool.per_batch for partition in range(self.partitions))
        return sum(before(start + length) - before(start) for start in starts)

    def grow_to(self, records: int) -> None:
        if records > self.records:
            uvloop.run(self._grow(-(-records // (self.pool.per_batch * self.partitions))))

    def delete(self) -> None:
        async def delete() -> None:
            async with self._admin() as admin:
                await admin.delete_topics([self.name])

        if self._depth:
            uvloop.run(delete())
            self._depth = 0

    def _first_batch(self, partition: int) -> int:
        return partition * len(self.pool.batches) // self.partitions

    async def _grow(self, depth: int) -> None:
        async with self._admin() as admin:
            if not self._depth:
                await admin.create_topics([NewTopic(self.name, self.partitions, 1)])

            async def fill(partition: int) -> None:
                first = self._first_batch(partition)
                for number in range(first + self._depth, first + depth):
                    await self._append(admin, partition, self.pool.batch(number))

            await asyncio.gather(*map(fill, range(self.partitions)))
        self._depth = depth

    async def _append(self, admin: AIOKafkaAdminClient, partition: int, batch: bytes) -> None:
        request = ProduceRequest(None, 1, 60_000, [(self.name, [(partition, batch)])])
        while code := (await admin._client.send(_NODE, request)).topics[0][1][0][1]:
            # A new partition has no leader for a moment.
            if not errors.for_code(code).invalid_metadata:
                raise errors.for_code(code)
            await asyncio.sleep(0.05)

    @asynccontextmanager
    async def _admin(self) -> AsyncIterator[AIOKafkaAdminClient]:
        admin = AIOKafkaAdminClient(bootstrap_servers=self.broker, request_timeout_ms=120_000)
        try:
            await admin.start()
            yield admin
        finally:
            await admin.close()
