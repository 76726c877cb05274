"""What we need beyond aiokafka's public API: later versions of two requests, and its client's internals."""

import itertools
import struct
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from aiokafka import AIOKafkaProducer, TopicPartition, errors
from aiokafka.conn import create_conn
from aiokafka.protocol import api, fetch, metadata, types
from aiokafka.protocol.types import Boolean, Int8, Int16, Int32, Int64
from aiokafka.structs import BrokerMetadata

READ_COMMITTED = 1
_PROBLEMS = {
    errors.UnknownTopicOrPartitionError.errno: "does not exist",
    errors.TopicAuthorizationFailedError.errno: "is not open to this user",
}
_TEXT, _NODES = types.CompactString("utf-8"), types.CompactArray(Int32)
_ID = {"id_high": Int64, "id_low": Int64}
_TAGS = ("tags", types.TaggedFields)
_CONNECTION = ("client_id", "ssl_context", "security_protocol")
_SASL = ("sasl_mechanism", "sasl_oauth_token_provider", "sasl_plain_username", "sasl_plain_password")


def _schema(**fields: Any) -> Any:
    """Return a message with these fields in this order. Like each item of a list, it ends in tags."""
    return types.Schema(*fields.items(), _TAGS)


def _list_of(**fields: Any) -> Any:
    return types.CompactArray(*fields.items(), _TAGS)


# Metadata version 10 is the first with topic ids, which tell a recreated topic from the old one.
class _MetadataResponseV10(api.Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 10
    _BROKERS = _list_of(node=Int32, host=_TEXT, port=Int32, rack=_TEXT)
    _PARTITIONS = _list_of(
        error=Int16, number=Int32, leader=Int32, epoch=Int32, replicas=_NODES, in_sync=_NODES, offline=_NODES
    )
    _TOPICS = _list_of(
        error=Int16, name=_TEXT, **_ID, internal=Boolean, partitions=_PARTITIONS, operations=Int32
    )
    SCHEMA = _schema(
        throttle_ms=Int32, brokers=_BROKERS, cluster=_TEXT, controller=Int32, topics=_TOPICS, operations=Int32
    )


class _MetadataRequestV10(api.RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE, FLEXIBLE_VERSION = 3, 10, _MetadataResponseV10, True
    _FLAGS = dict.fromkeys(("create_topics", "cluster_operations", "topic_operations"), Boolean)
    SCHEMA = _schema(topics=_list_of(**_ID, name=_TEXT), **_FLAGS)


class MetadataRequest(api.Request[metadata.MetadataRequest_v4 | _MetadataRequestV10]):  # type: ignore[misc]
    API_KEY = 3

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def build(self, version: Any) -> Any:
        if version is _MetadataRequestV10:
            return version([(0, 0, name, {}) for name in self._names], False, False, False, {})
        return version(self._names, False)


class TopicState(NamedTuple):
    id: str  # empty before Kafka 2.8
    partitions: dict[int, int]  # the leader of each; negative where it has none
    problem: str | None
    epochs: dict[int, int]  # of the leaders; empty before Kafka 2.8


def topic_states(response: Any) -> dict[str, TopicState]:
    states, has_id = {}, response.API_VERSION == 10
    for topic in response.topics:
        topic_id = (
            "".join(f"{half % 2**64:016x}" for half in topic[2:4]) if has_id and any(topic[2:4]) else ""
        )
        leaders = dict(sorted(partition[1:3] for partition in topic[5 if has_id else 3]))
        epochs = {partition[1]: partition[3] for partition in topic[5]} if has_id else {}
        states[topic[1]] = TopicState(topic_id, leaders, _PROBLEMS.get(topic[0]), epochs)
    return states


# Fetch version 12, from Kafka 2.7, is the first that takes the epoch of the last record read. The broker
# then says in the same answer whether its log still holds that record.
class _FetchResponseV12(api.Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 1, 12
    _OFFSETS = dict.fromkeys(("high_watermark", "stable_end", "log_start"), Int64)
    _ABORTED = _list_of(producer=Int64, first=Int64)
    _PARTITIONS = _list_of(
        number=Int32, error=Int16, **_OFFSETS, aborted=_ABORTED, replica=Int32, records=types.CompactBytes
    )
    _TOPICS = _list_of(name=_TEXT, partitions=_PARTITIONS)
    SCHEMA = _schema(throttle_ms=Int32, error=Int16, session=Int32, topics=_TOPICS)


class _FetchRequestV12(api.RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE, FLEXIBLE_VERSION = 1, 12, _FetchResponseV12, True
    _PARTITIONS = _list_of(
        number=Int32, leader_epoch=Int32, offset=Int64, last_epoch=Int32, log_start=Int64, max_bytes=Int32
    )
    _TOPICS = _list_of(name=_TEXT, partitions=_PARTITIONS)
    _FRONT = dict.fromkeys(("replica", "wait_ms", "min_bytes", "max_bytes"), Int32) | {"isolation": Int8}
    SCHEMA = _schema(
        **_FRONT, session=Int32, session_epoch=Int32, topics=_TOPICS, forgotten=_NODES, rack=_TEXT
    )


class Ask(NamedTuple):
    """One partition in a fetch request, with the leader epoch of the last record that was read."""

    key: TopicPartition
    offset: int
    last_epoch: int = -1


class Answer(NamedTuple):
    """One partition in a fetch response."""

    error: int
    end: int  # with open transactions
    stable_end: int
    aborted: list[Any]
    data: bytes
    # Where the broker's log lacks the last record read: its latest epoch up to ours, and where that ends.
    diverged: tuple[int, int] | None


class FetchRequest(api.Request[fetch.FetchRequest_v4 | _FetchRequestV12]):  # type: ignore[misc]
    """Fetches committed records. The broker fills the answer in the order of the asks."""

    API_KEY = 1

    def __init__(self, asks: list[Ask], wait_ms: int, min_bytes: int, max_bytes: int) -> None:
        self._asks, self._front = asks, (-1, wait_ms, min_bytes, max_bytes, READ_COMMITTED)

    def build(self, version: Any) -> Any:
        size = self._front[3]
        topics = [
            (name, list(asks)) for name, asks in itertools.groupby(self._asks, lambda ask: ask.key.topic)
        ]
        if version is not _FetchRequestV12:
            old = [(name, [(ask.key.partition, ask.offset, size) for ask in asks]) for name, asks in topics]
            return version(*self._front, old)
        new: list[Any] = [
            (name, [(ask.key.partition, -1, ask.offset, ask.last_epoch, -1, size, {}) for ask in asks], {})
            for name, asks in topics
        ]
        return version(*self._front, 0, -1, new, [], "", {})


def answers(response: Any) -> Iterator[tuple[TopicPartition, Answer]]:
    for name, partitions, *_ in response.topics:
        for number, error, end, stable_end, *rest in partitions:
            aborted, data, tags = (rest[1], *rest[3:]) if response.API_VERSION == 12 else (*rest, {})
            diverged = struct.unpack_from(">iq", tags[0]) if 0 in tags else None
            yield (
                TopicPartition(name, number),
                Answer(error, end, stable_end, aborted or [], data or b"", diverged),
            )


class ClientInternals:
    def __init__(self, owner: Any) -> None:
        self._client = owner.client if isinstance(owner, AIOKafkaProducer) else owner._client

    async def topics(self, names: list[str]) -> dict[str, TopicState]:
        return topic_states(await self._client.send(self._client.get_random_node(), MetadataRequest(names)))

    def addresses(self) -> dict[int, tuple[str, int]]:
        return {broker.nodeId: (broker.host, broker.port) for broker in self._client.cluster.brokers()}

    async def connect(self, host: str, port: int, seconds: int) -> Any:
        """Return a new connection. The client connects under one lock, which a frozen broker can hold."""
        login = {name: getattr(self._client, f"_{name}") for name in (*_CONNECTION, *_SASL)}
        return await create_conn(host, port, request_timeout_ms=seconds * 1000, **login)

    def follow(self, addresses: dict[int, tuple[str, int]], gone: Collection[int]) -> None:
        """Tell the client of a change in the cluster. It would wait 40 s for a broker that has left."""
        self._client.cluster._brokers = {
            node: BrokerMetadata(node, host, port, None) for node, (host, port) in addresses.items()
        }
        for (node, _), connection in list(self._client._conns.items()):
            if node in gone:
                connection.close()
        self._client.force_metadata_update()
