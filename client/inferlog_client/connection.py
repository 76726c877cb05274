"""An idempotent producer on an event loop of its own. All that touches aiokafka's internals is here."""

import asyncio
import math
import re
import selectors
import ssl
import struct
import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any

from aiokafka import AIOKafkaProducer, codec, errors
from aiokafka.conn import OAuthAuthenticator, create_conn
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.record.util import calc_crc32c

from .outbox import Record
from .tokens import Login, MskLogin, OidcLogin, RefusedToken, Tokens

_CODECS = {"gzip": codec.has_gzip, "lz4": codec.has_lz4, "snappy": codec.has_snappy, "zstd": codec.has_zstd}
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
_METADATA_GAP_SECONDS = 0.1
_CLOSE_SECONDS = 0.2
_TIMEOUT_MS = 30_000
_BROKERS_AGREE_SECONDS = 3  # by when every broker knows of an added partition
_METADATA_AGE_MS = 30_000  # after which added partitions are used
_LOGIN_OPTIONS = ("security_", "ssl_", "sasl_")
_ADDRESS = re.compile(r"(?:[\w.-]+|\[[\w:.%]+\])(?::(?P<port>[0-9]{1,5}))?")
# Batches are cut before they get here.
_ANY_SIZE = 2**30
# Where a record batch of Kafka's format 2 has these fields.
_LENGTH, _EPOCH, _CRC, _ATTRIBUTES, _RECORDS = 8, 12, 17, 21, 61
_GZIP = 1
_PRODUCE = 0
_NO_COMPRESSION = "; this broker may take no compression, or not this kind"
_REFUSED_TOKEN = "Kafka refused the token; check its issuer, audience and extensions, or IAM's rules"
# Kafka's error codes that fault the messages or their form. Logins and rights are not here: they get mended.
_REFUSALS = {
    2: "CORRUPT_MESSAGE",
    17: "INVALID_TOPIC_EXCEPTION",
    21: "INVALID_REQUIRED_ACKS",
    32: "INVALID_TIMESTAMP; check this machine's clock",
    35: "UNSUPPORTED_VERSION",
    42: "INVALID_REQUEST",
    43: "UNSUPPORTED_FOR_MESSAGE_FORMAT" + _NO_COMPRESSION,
    44: "POLICY_VIOLATION",
    76: "UNSUPPORTED_COMPRESSION_TYPE" + _NO_COMPRESSION,
    87: "INVALID_RECORD; a compacted topic, for one, takes no message without a key",
}


class Refused(Exception):
    """Kafka will not take these messages, however often they are sent."""


def describe(error: BaseException) -> str:
    name, text = type(error).__name__, str(error)
    return text if name in text or isinstance(error, Refused) else f"{name}: {text}"


def producer_options(
    broker: str,
    compression: str | None,
    tls: ssl.SSLContext | bool,
    username: str | None,
    password: str | None,
    sasl_mechanism: str,
    oauth: Login | None,
) -> dict[str, Any]:
    """Return aiokafka's options. Raise ValueError for what would fail in the background for ever."""
    if not isinstance(broker, str) or not all(map(_is_address, broker.split(","))):
        raise ValueError("broker is host:port, or several of them joined by commas")
    if compression is not None and compression not in _CODECS:
        raise ValueError(f"compression is None or one of {', '.join(_CODECS)}")
    if compression and not _CODECS[compression]():
        raise ValueError(f"{compression} compression needs `pip install inferlog-client[{compression}]`")
    if (username is None) != (password is None):
        raise ValueError("SASL needs both username and password")
    if username is not None and not (isinstance(username, str) and isinstance(password, str)):
        raise ValueError("username and password are strings")
    if oauth is not None:
        if not (isinstance(oauth, OidcLogin | MskLogin) or callable(oauth)):
            raise ValueError("oauth is an OidcLogin, an MskLogin, or a function that returns a token")
        if username is not None or sasl_mechanism not in ("PLAIN", "OAUTHBEARER"):
            raise ValueError("oauth goes with no username, password or other sasl_mechanism")
        tls = tls or isinstance(oauth, MskLogin)
    elif sasl_mechanism not in _MECHANISMS:
        raise ValueError(f"sasl_mechanism is one of {', '.join(_MECHANISMS)}; for OAUTHBEARER, give oauth")
    if not isinstance(tls, ssl.SSLContext | bool):
        raise ValueError("tls is True, False or an ssl.SSLContext")
    context = ssl.create_default_context() if tls is True else tls or None
    tokens = None if oauth is None else Tokens(oauth)
    login = login_options(context, sasl_mechanism, username, password, tokens)
    addresses = [address.strip() for address in broker.split(",")]
    return {"bootstrap_servers": addresses, "compression_type": compression, **login}


def login_options(
    tls: ssl.SSLContext | None, mechanism: str, user: str | None, password: str | None, tokens: Tokens | None
) -> dict[str, Any]:
    """Return aiokafka's options for TLS and SASL."""
    if tokens:
        _detect_refused_tokens()
    sasl = "" if password is None and tokens is None else "SASL_"
    return {
        "security_protocol": sasl + ("SSL" if tls else "PLAINTEXT"),
        "ssl_context": tls,
        "sasl_mechanism": "OAUTHBEARER" if tokens else mechanism,
        "sasl_plain_username": user,
        "sasl_plain_password": password,
        "sasl_oauth_token_provider": tokens,
    }


@cache
def _detect_refused_tokens() -> None:
    """Make aiokafka fail to connect when Kafka refuses one of our tokens, so that it connects again.

    Kafka accepts a token with an empty reply, and refuses it with a reason but no error code. aiokafka takes
    both for success. Its next request then gets IllegalSaslStateError, which ends a consumer, or a list of
    no brokers, which stalls a producer. It has no hook for this, so we wrap its method, once. Logins with
    any other provider of tokens are unchanged.
    """
    step = OAuthAuthenticator.step

    async def checked_step(authenticator: Any, payload: bytes | None) -> Any:
        if payload and isinstance(tokens := authenticator._sasl_oauth_token_provider, Tokens):
            tokens.note_refusal()
            raise RefusedToken(_REFUSED_TOKEN)
        return await step(authenticator, payload)

    OAuthAuthenticator.step = checked_step


def _is_address(text: str) -> bool:
    match = _ADDRESS.fullmatch(text.strip())
    return match is not None and 0 < int(match["port"] or 9092) < 2**16


class Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        # A forked child shares its parent's epoll set, and closing its copy of a socket would change it.
        super().__init__(getattr(selectors, "PollSelector", selectors.SelectSelector)())
        # Failures arrive through the batches. The default would log every future that a reconnect orphans.
        self.set_exception_handler(lambda *_: None)

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        """Name look-ups and SASL steps run in this thread: pools refuse work before exit handlers run."""
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future


class _QuickGzipBatch(BatchBuilder):  # type: ignore[misc]
    """aiokafka's gzip is fixed at level 9, which takes ten times the CPU of level 1 to save a ninth."""

    def __init__(self) -> None:
        super().__init__(_ANY_SIZE, compression_type=0)

    def _build(self) -> bytearray:
        # A retry must send the same bytes.
        if self._buffer is None:  # type: ignore[has-type]
            plain = memoryview(super()._build())
            batch = bytearray(plain[:_RECORDS]) + zlib.compress(plain[_RECORDS:], level=1, wbits=31)
            struct.pack_into(">i", batch, _LENGTH, len(batch) - _EPOCH)
            batch[_ATTRIBUTES + 1] |= _GZIP
            struct.pack_into(">I", batch, _CRC, calc_crc32c(batch[_ATTRIBUTES:]))
            self._buffer = batch
        return self._buffer


class Connection:
    """A producer for one topic. `note` gets each failure, since aiokafka retries most in silence."""

    def __init__(self, options: dict[str, Any], topic: str, note: Callable[[str], None]) -> None:
        self._topic, self._note = topic, note
        self._login = {name: value for name, value in options.items() if name.startswith(_LOGIN_OPTIONS)}
        self._producer = AIOKafkaProducer(
            **{"client_id": "inferlog-client"} | options,
            enable_idempotence=True,
            request_timeout_ms=_TIMEOUT_MS,
            retry_backoff_ms=250,
            metadata_max_age_ms=_METADATA_AGE_MS,
            max_batch_size=_ANY_SIZE,
        )
        gzip = options.get("compression_type") == "gzip"
        self._new_batch = _QuickGzipBatch if gzip else self._producer.create_batch
        self._client = self._producer.client
        # Each partition's last error code. aiokafka calls those that it doesn't know UnknownError.
        self._codes: dict[int, int] = {}
        self._request, self._client.send = self._client.send, self._watched_request
        _pace_metadata(self._client)
        self._updated_at, self._missing_since = -math.inf, math.inf
        self._client.cluster.add_listener(self._note_update)

    def _note_update(self, _: object) -> None:
        self._updated_at = time.monotonic()

    async def open(self) -> None:
        try:
            await self._producer.start()
            self._note("Kafka knows no such topic")
            await self._producer.partitions_for(self._topic)
        except errors.KafkaConnectionError:
            # It says only "Unable to bootstrap". Our own connection raises the cause, such as a wrong CA.
            host, port, _ = self._client.hosts[0]
            self._note(await self._try_address(host, port))
            raise
        except errors.KafkaError as error:
            self._note(describe(error))
            raise
        self._note("")

    async def close(self) -> None:
        for close in (self._producer.stop, self._client.close):
            with suppress(Exception):
                await asyncio.wait_for(close(), _CLOSE_SECONDS)

    def partitions(self) -> tuple[set[int], int]:
        """Return the partitions that have a leader, and the number of all partitions."""
        cluster = self._client.cluster
        led: set[int] = cluster.available_partitions_for_topic(self._topic) or set()
        count = len(cluster.partitions_for_topic(self._topic) or ())
        if not led or len(led) < count:
            self._client.force_metadata_update()
        return led, count

    def has_shrunk(self, lacks_a_partition: bool) -> bool:
        """Return whether a partition that records wait for is gone, as when the topic was made again.

        It may also have just been added. So Kafka is asked until it has denied the partition for a while.
        """
        if not lacks_a_partition:
            self._missing_since = math.inf
            return False
        self._missing_since = min(self._missing_since, time.monotonic())
        self._client.force_metadata_update()
        return self._updated_at > self._missing_since + _BROKERS_AGREE_SECONDS

    async def send(self, records: Iterable[Record], partition: int) -> None:
        """Return once Kafka has the records. Until then aiokafka retries, and Kafka ignores repeats."""
        builder = self._new_batch()
        for record in records:
            key, value, headers = record.key, record.value, list(record.headers)
            builder.append(key=key, value=value, timestamp=record.timestamp_ms, headers=headers)
        builder.close()
        self._codes.pop(partition, None)
        try:
            await (await self._producer.send_batch(builder, self._topic, partition=partition))
        except errors.KafkaError:
            if refusal := _REFUSALS.get(self._codes.get(partition, 0)):
                raise Refused(f"Kafka answered {refusal}") from None
            raise

    async def _watched_request(self, node: int, request: Any, **options: Any) -> Any:
        try:
            response = await self._request(node, request, **options)
        except errors.KafkaError as error:
            broker = self._client.cluster.broker_metadata(node)
            address = f"{broker.host}:{broker.port}" if broker else f"broker {node}"
            unreachable = isinstance(error, errors.NodeNotReadyError)
            self._note(f"can't connect to {address}" if unreachable else f"{address}: {describe(error)}")
            raise
        if response.API_KEY == _PRODUCE:
            for partition, code, *_ in (answer for _, answers in response.topics for answer in answers):
                self._codes[partition] = code
                if code:
                    self._note(f"Kafka answered with error {code} ({errors.for_code(code).__name__})")
        return response

    async def _try_address(self, host: str, port: int) -> str:
        try:
            await dial(host, port, self._login)
        except Exception as error:
            return f"can't connect to {host}:{port}: {describe(error)}"
        return ""


async def dial(host: str, port: int, login: dict[str, Any]) -> Any:
    """Return the cluster's metadata from a new connection. Unlike a producer, it raises the real cause."""
    connection = await create_conn(host, port, request_timeout_ms=_TIMEOUT_MS, **login)
    try:
        return await connection.send(MetadataRequest([]))
    finally:
        connection.close()


@asynccontextmanager
async def connected(
    options: dict[str, Any], topic: str, note: Callable[[str], None]
) -> AsyncIterator[Connection]:
    """Open a connection. End the event loop after the block: nothing else stops aiokafka's retries."""
    connection = Connection(options, topic, note)
    try:
        await connection.open()
        yield connection
    finally:
        await connection.close()


def _pace_metadata(client: Any) -> None:
    """Space out aiokafka's metadata requests, which hog the GIL while a partition has no leader."""
    update, due = client._metadata_update, 0.0

    async def paced(*args: Any) -> Any:
        nonlocal due
        now = asyncio.get_running_loop().time
        await asyncio.sleep(due - now())
        due = now() + _METADATA_GAP_SECONDS
        return await update(*args)

    client._metadata_update = paced
