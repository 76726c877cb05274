"""All of the transport's use of the private parts of aiokafka's client."""

from collections.abc import Collection
from typing import Any

from aiokafka import AIOKafkaProducer
from aiokafka.conn import create_conn
from aiokafka.structs import BrokerMetadata

from inferlog.pipeline.kafka.protocol import MetadataRequest, TopicState, topic_states

_LOGIN = ("client_id", "ssl_context", "security_protocol", "sasl_mechanism", "sasl_oauth_token_provider")
_LOGIN_MORE = ("sasl_plain_username", "sasl_plain_password")


class ClientInternals:
    def __init__(self, owner: Any) -> None:
        self._client = owner.client if isinstance(owner, AIOKafkaProducer) else owner._client

    async def topics(self, names: list[str]) -> dict[str, TopicState]:
        return topic_states(await self._client.send(self._client.get_random_node(), MetadataRequest(names)))

    def addresses(self) -> dict[int, tuple[str, int]]:
        return {broker.nodeId: (broker.host, broker.port) for broker in self._client.cluster.brokers()}

    async def connect(self, host: str, port: int, seconds: int) -> Any:
        """Return a new connection. The client connects under one lock, which a frozen broker can hold."""
        login = {name: getattr(self._client, f"_{name}") for name in (*_LOGIN, *_LOGIN_MORE)}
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
