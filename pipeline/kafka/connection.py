"""Connects to Kafka as the settings say, checks what this user may do there, and explains a failure."""

import asyncio
import logging
import ssl
import time
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.conn import collect_hosts
from aiokafka.errors import GroupAuthorizationFailedError, KafkaError, TopicAuthorizationFailedError
from aiokafka.helpers import create_ssl_context

from inferlog.client.connection import dial, login_options
from inferlog.client.tokens import Login, MskLogin, NoToken, OidcLogin, RefusedToken, Tokens
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.kafka.protocol import ClientInternals
from inferlog.pipeline.settings import OAuthSettings, Settings

log = logging.getLogger(__name__)
_CONNECT_SECONDS = 15
_DIAL_SECONDS = 5
_CLOSE_SECONDS = 3
# All of a process's connections share a token: identity providers limit, and some bill, each one.
_shared_tokens: list[tuple[OAuthSettings, Tokens]] = []
# A partition that doesn't answer by then has another trouble, which the agent waits out.
_FIRST_FETCH_SECONDS = 10
R = TypeVar("R")


def client_options(settings: Settings) -> dict[str, Any]:
    """Return the address and the login as options for any aiokafka client."""
    kafka, tls = settings.kafka, None
    if kafka.tls or kafka.ca_file or kafka.cert_file or (kafka.oauth and kafka.oauth.msk_region):
        key_password = kafka.key_password.get_secret_value() if kafka.key_password else ""
        try:
            tls = create_ssl_context(
                cafile=kafka.ca_file, certfile=kafka.cert_file, keyfile=kafka.key_file, password=key_password
            )
        except OSError as error:
            raise SetupError(
                f"can't load kafka.ca_file, cert_file or key_file ({error}). "
                "Each must be readable PEM, and an encrypted key needs kafka.key_password."
            ) from None
    password = kafka.password.get_secret_value() if kafka.password else None
    tokens = tokens_for(kafka.oauth) if kafka.oauth else None
    login = login_options(tls, kafka.sasl_mechanism or "PLAIN", kafka.username, password, tokens)
    return {"bootstrap_servers": settings.broker, "client_id": "inferlog", **login}


def tokens_for(oauth: OAuthSettings) -> Tokens:
    """Return the process's one source of tokens for these `[kafka.oauth]` settings."""
    for settings, tokens in _shared_tokens:
        if settings == oauth:
            return tokens
    try:
        tokens = Tokens(_login(oauth))
    except (ValueError, OSError) as error:
        raise SetupError(f"wrong setting: kafka.oauth: {error}") from None
    _shared_tokens.append((oauth, tokens))
    return tokens


def _login(oauth: OAuthSettings) -> Login:
    if path := oauth.token_file:
        return lambda: path.read_text("utf-8-sig").strip()
    if oauth.msk_region:
        return MskLogin(oauth.msk_region)
    return OidcLogin(
        oauth.token_url or "",
        oauth.client_id or "",
        oauth.client_secret.get_secret_value() if oauth.client_secret else "",
        scope=oauth.scope,
        audience=oauth.audience,
        extensions=oauth.extensions,
        tls=ssl.create_default_context(cafile=oauth.ca_file) if oauth.ca_file else None,
    )


def explain_group_refusal(error: BaseException, settings: Settings) -> BaseException:
    """Return a SetupError if Kafka refused the consumer group, and any other error unchanged."""
    if not isinstance(error, errors.GroupAuthorizationFailedError):
        return error
    return SetupError(
        f"the group {error.args[0]} is not open to this user at {settings.broker}; it needs Read"
    )


async def _find_cause(settings: Settings) -> tuple[Exception | None, bool]:
    """Return why connecting fails, and whether the bootstrap address answered.

    It connects again to find out, since aiokafka raises only "Unable to bootstrap".
    """
    options = client_options(settings)
    addresses = [address[:2] for address in collect_hosts(options.pop("bootstrap_servers"))]

    async def dial_all(addresses: list[Any]) -> list[Any]:
        answers = await asyncio.gather(
            *(asyncio.wait_for(dial(host, port, options), _DIAL_SECONDS) for host, port in addresses),
            return_exceptions=True,
        )
        # A refusal says more than silence.
        return sorted(answers, key=lambda answer: isinstance(answer, TimeoutError))

    answers = await dial_all(addresses)
    cluster = next((answer for answer in answers if not isinstance(answer, Exception)), None)
    if cluster:
        answers = await dial_all([broker[1:3] for broker in cluster.brokers])
    return next((answer for answer in answers if isinstance(answer, Exception)), None), bool(cluster)


def _explain(error: Exception, bootstrapped: bool) -> str:
    match error:
        case NoToken() | RefusedToken():
            return f"{error.args[0]}. See kafka.oauth."
        case ssl.SSLCertVerificationError():
            return (
                f"its certificate is not trusted ({error.verify_message.rstrip('.')}). "
                "Check kafka.ca_file, and that the address is one that the certificate names."
            )
        case errors.SaslAuthenticationFailed():
            return "it refused the login. Check kafka.username, kafka.password and kafka.sasl_mechanism."
        case errors.UnsupportedSaslMechanismError() | errors.IllegalSaslStateError():
            return "this port doesn't take that SASL mechanism. Check kafka.sasl_mechanism."
        case errors.KafkaConnectionError() | ssl.SSLError() | ConnectionResetError():
            return (
                "it closed the connection. Check whether this port wants TLS (kafka.tls), "
                "a client certificate (kafka.cert_file) or a login (kafka.sasl_mechanism)."
            )
    cause = str(error) or "no answer"
    if bootstrapped:
        return f"it answers, but an address that it advertises does not ({cause}). See advertised.listeners."
    return f"{cause}. Check the address, or start a local broker with `inferlog broker`."


@asynccontextmanager
async def connected(client: Any, settings: Settings, topics: Iterable[str]) -> AsyncIterator[Any]:
    """Run an aiokafka client for the block. Raise SetupError if the broker or a topic can't be used."""
    try:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await client.start()
                found = await ClientInternals(client).topics(list(topics))
        except (errors.KafkaError, OSError) as error:
            cause, bootstrapped = await _find_cause(settings)
            problem = _explain(cause or error, bootstrapped and cause is not None)
            raise SetupError(f"can't use the Kafka broker at {settings.broker}: {problem}") from None
        for name, topic in found.items():
            if topic.problem:
                raise SetupError(f"the topic {name} {topic.problem} at {settings.broker}")
        yield client
    except errors.GroupAuthorizationFailedError as error:
        raise explain_group_refusal(error, settings) from None
    finally:
        with suppress(TimeoutError, errors.KafkaError):
            await asyncio.wait_for(client.stop(), _CLOSE_SECONDS)


def connected_consumer(settings: Settings, topics: Iterable[str], **options: Any) -> Any:
    """Return a context manager for a consumer that reads only committed transactions."""
    consumer = AIOKafkaConsumer(
        **client_options(settings), isolation_level="read_committed", enable_auto_commit=False, **options
    )
    return connected(consumer, settings, topics)


async def check_topic(settings: Settings, topic: str) -> None:
    """Raise SetupError with the cause unless the broker can be reached and shows the topic to this user."""
    async with connected_consumer(settings, [topic]):
        pass


async def why_unreadable(settings: Settings, stream: str) -> str | None:
    """Return why this user can't read the stream's topics, or None if it can."""
    group, topics = settings.group_of(stream), settings.of(stream).topics
    async with connected_consumer(settings, [], group_id=group, fetch_max_wait_ms=1) as consumer:
        states = await ClientInternals(consumer).topics(topics)
        for name, state in states.items():
            if state.problem:
                return f"the topic {name} {state.problem}"
        keys = [TopicPartition(name, 0) for name in topics]
        try:
            # The right to describe a topic is not the right to read it, which only a fetch shows.
            consumer.assign(keys)
            deadline = time.monotonic() + _FIRST_FETCH_SECONDS
            while None in map(consumer.highwater, keys) and time.monotonic() < deadline:
                await consumer.getmany(timeout_ms=20, max_records=1)
        except TopicAuthorizationFailedError:
            return f"this user may not read {', '.join(topics)}"
        except GroupAuthorizationFailedError:
            return f"the group {group} is not open to this user"
    return None


def report_stray_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Log a background task's error by its type alone, since asyncio's own report would show payloads.

    Network failures that aiokafka leaves in unread futures are skipped: we report those ourselves, once.
    """
    if (error := context.get("exception")) and not isinstance(error, KafkaError | OSError):
        log.warning("a background task ended with %s", type(error).__name__)


def run_loop(work: Coroutine[Any, Any, R]) -> R:
    """Run a command's coroutine as `asyncio.run` does, with `report_stray_error` as the handler."""
    with asyncio.Runner() as runner:
        runner.get_loop().set_exception_handler(report_stray_error)
        return runner.run(work)
