"""All that touches aiokafka's internals: fetching whole record batches, and asking for topic ids.

aiokafka's own fetcher builds a Python object of eleven fields per record and decides by itself how much
to read ahead. Here the caller names each offset and size, and gets the C decoder's records.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import google_crc32c
from aiokafka import AIOKafkaProducer, TopicPartition, errors
from aiokafka.protocol import api, fetch, metadata, types
from aiokafka.record.memory_records import MemoryRecords

from inferlog.agents.contract import KafkaRecord
from inferlog.pipeline.errors import Stop

_READ_COMMITTED = 1
_BATCH_HEAD, _BEFORE_LENGTH_COUNTS = struct.Struct(">8xi4xbI"), 12
_ABORT_MARKER = b"\0\0"
# Files close after seconds or minutes, so a fetch can wait a little and bring more at once.
_WAIT_MS, _MIN_BYTES = 200, 256 * 2**10
_SLICE_BYTES = 2**19
_PROBLEMS = {
    errors.UnknownTopicOrPartitionError.errno: "does not exist",
    errors.TopicAuthorizationFailedError.errno: "is not open to this user",
}


@dataclass
class Fetched:
    """One partition's answer: the offsets from `start` up to `end`, gaps and all."""

    start: int
    end: int
    stable_end: int = -1
    out_of_range: bool = False
    batches: list[Any] = field(default_factory=list)

    def slices(self) -> Iterator[tuple[Sequence[KafkaRecord], int]]:
        """Records and their size, decompressed only as they are needed."""
        records: list[Any] = []
        size = 0
        self.batches.reverse()
        while self.batches:
            batch = self.batches.pop()
            first = getattr(batch, "base_offset", -1)  # the formats before Kafka 0.11 have none
            more = list(batch) if first >= self.start else [r for r in batch if r.offset >= self.start]
            records += more
            size += sum([len(record.value or b"") for record in more]) + 100 * len(more)
            if size >= _SLICE_BYTES:
                yield records, size
                records, size = [], 0
        if records:
            yield records, size


class TopicState(NamedTuple):
    id: str  # empty before Kafka 2.8
    partitions: list[int]
    problem: str | None


class Wire:
    def __init__(self, owner: Any) -> None:
        self._client = owner.client if isinstance(owner, AIOKafkaProducer) else owner._client

    def leader(self, partition: TopicPartition) -> int | None:
        node: int | None = self._client.cluster.leader_for_partition(partition)
        if node is None or node < 0:
            self._client.force_metadata_update()
            return None
        return node

    async def fetch(
        self, node: int, offsets: Mapping[TopicPartition, int], max_bytes: int
    ) -> dict[TopicPartition, Fetched]:
        """The broker fills the answer in the order given. A partition that failed in passing is left out."""
        topics: list[tuple[str, list[tuple[int, int, int]]]] = []
        for (topic, number), offset in offsets.items():
            if not topics or topics[-1][0] != topic:
                topics.append((topic, []))
            topics[-1][1].append((number, offset, max_bytes))
        request = fetch.FetchRequest(_WAIT_MS, _MIN_BYTES, max_bytes, _READ_COMMITTED, topics)
        response = await self._client.send(node, request)
        answers = {}
        for topic, partitions in response.topics:
            for number, code, _, stable_end, *rest in partitions:
                partition = TopicPartition(topic, number)
                start, error = offsets[partition], errors.for_code(code)
                if error is errors.NoError:
                    aborted = rest[0 if response.API_VERSION == 4 else 1]
                    end, batches = _committed_batches(partition, rest[-1], aborted or [], start)
                    answers[partition] = Fetched(start, end, stable_end, batches=batches)
                elif error is errors.OffsetOutOfRangeError:
                    answers[partition] = Fetched(start, start, out_of_range=True)
                elif error.retriable or error.invalid_metadata or error is errors.UnknownError:
                    self._client.force_metadata_update()
                else:
                    raise Stop(f"Kafka refuses to hand over {topic}/{number}: {error.__name__}")
        return answers

    async def topics(self, names: list[str], node: int | None = None) -> dict[str, TopicState]:
        node = self._client.get_random_node() if node is None else node
        response = await self._client.send(node, _MetadataRequest(names))
        states = {}
        for topic in response.topics:
            has_id = response.API_VERSION == 10
            topic_id = (
                "".join(f"{half % 2**64:016x}" for half in topic[2:4]) if has_id and any(topic[2:4]) else ""
            )
            numbers = sorted(partition[1] for partition in topic[5 if has_id else 3])
            states[topic[1]] = TopicState(topic_id, numbers, _PROBLEMS.get(topic[0]))
        return states


def _checked_batches(data: bytes) -> Iterator[tuple[Any, bool]]:
    """Each batch, and whether its checksum holds. aiokafka's own CRC-32C is ten times as slow."""
    records, at = MemoryRecords(data), 0
    while records.has_next():
        batch = records.next_batch()
        length, version, crc = _BATCH_HEAD.unpack_from(data, at)
        body, at = at + _BATCH_HEAD.size, at + _BEFORE_LENGTH_COUNTS + length
        yield batch, google_crc32c.value(data[body:at]) == crc if version == 2 else batch.validate_crc()


def _committed_batches(
    partition: TopicPartition, data: bytes | None, aborted: list[tuple[int, int]], start: int
) -> tuple[int, list[Any]]:
    """The next offset to fetch, and the batches that are neither markers nor aborted."""
    waiting = sorted(aborted, key=lambda transaction: -transaction[1])
    aborting: set[int] = set()
    end, batches = start, []
    for batch, whole in _checked_batches(data or b""):
        if not whole:
            raise Stop(f"Kafka sent damaged data for {partition.topic}/{partition.partition} at offset {end}")
        end = max(end, batch.next_offset)
        while waiting and waiting[-1][1] < batch.next_offset:
            aborting.add(waiting.pop()[0])
        if batch.is_control_batch:
            if any(marker.key[2:4] == _ABORT_MARKER for marker in batch):
                aborting.discard(batch.producer_id)
        elif not (batch.is_transactional and batch.producer_id in aborting):
            batches.append(batch)
    return end, batches


# Metadata version 10 is the first with topic ids, which tell a recreated topic from the old one.
_TEXT, _NODES = types.CompactString("utf-8"), types.CompactArray(types.Int32)
_ID = (("id_high", types.Int64), ("id_low", types.Int64))
_TAGS = ("tags", types.TaggedFields)


class _MetadataResponseV10(api.Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 10
    _BROKER = (("node", types.Int32), ("host", _TEXT), ("port", types.Int32), ("rack", _TEXT), _TAGS)
    _PARTITION = (
        *(("error", types.Int16), ("number", types.Int32), ("leader", types.Int32), ("epoch", types.Int32)),
        *(("replicas", _NODES), ("in_sync", _NODES), ("offline", _NODES), _TAGS),
    )
    _TOPIC = (
        *(("error", types.Int16), ("name", _TEXT), *_ID, ("internal", types.Boolean)),
        *(("partitions", types.CompactArray(*_PARTITION)), ("operations", types.Int32), _TAGS),
    )
    SCHEMA = types.Schema(
        *(("throttle_ms", types.Int32), ("brokers", types.CompactArray(*_BROKER)), ("cluster", _TEXT)),
        *(
            ("controller", types.Int32),
            ("topics", types.CompactArray(*_TOPIC)),
            ("operations", types.Int32),
            _TAGS,
        ),
    )


class _MetadataRequestV10(api.RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE, FLEXIBLE_VERSION = 3, 10, _MetadataResponseV10, True
    SCHEMA = types.Schema(
        ("topics", types.CompactArray(*_ID, ("name", _TEXT), _TAGS)),
        *((flag, types.Boolean) for flag in ("create_topics", "cluster_operations", "topic_operations")),
        _TAGS,
    )


class _MetadataRequest(api.Request[metadata.MetadataRequest_v4 | _MetadataRequestV10]):  # type: ignore[misc]
    API_KEY = 3

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def build(self, version: Any) -> Any:
        if version is _MetadataRequestV10:
            return version([(0, 0, name, {}) for name in self._names], False, False, False, {})
        return version(self._names, False)
