"""Connects to Kafka as the settings say, and explains a failure in one message."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, errors
from aiokafka.helpers import create_ssl_context

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.kafka.wire import Wire
from inferlog.pipeline.settings import Settings
from inferlog.schemas.limits import MAX_MESSAGE_BYTES

_CONNECT_SECONDS = 15
_CLOSE_SECONDS = 3


def client_options(settings: Settings) -> dict[str, Any]:
    kafka = settings.kafka
    options: dict[str, Any] = {"bootstrap_servers": settings.broker, "client_id": "inferlog"}
    tls = kafka.tls or kafka.ca_file or kafka.cert_file
    if tls:
        password = kafka.key_password.get_secret_value() if kafka.key_password else ""
        try:
            options["ssl_context"] = create_ssl_context(
                cafile=kafka.ca_file, certfile=kafka.cert_file, keyfile=kafka.key_file, password=password
            )
        except OSError as error:
            raise SetupError(
                f"can't load kafka.ca_file, cert_file or key_file ({error}). "
                "Each must be readable PEM, and an encrypted key needs kafka.key_password."
            ) from None
        options["security_protocol"] = "SSL"
    if kafka.password:
        options |= {
            "security_protocol": "SASL_SSL" if tls else "SASL_PLAINTEXT",
            "sasl_mechanism": kafka.sasl_mechanism,
            "sasl_plain_username": kafka.username,
            "sasl_plain_password": kafka.password.get_secret_value(),
        }
    return options


class _LastError(logging.Handler):
    """aiokafka raises only "Unable to bootstrap"; the cause, such as a wrong CA, goes to its log."""

    error: Exception | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self.error = next((item for item in record.args or () if isinstance(item, Exception)), self.error)


def _explain(error: Exception, bootstrapped: bool) -> str:
    match error:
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
async def _connected(client: Any, settings: Settings, topics: Iterable[str]) -> AsyncIterator[Any]:
    logger, cause = logging.getLogger("aiokafka"), _LastError(logging.WARNING)
    try:
        logger.addHandler(cause)
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await client.start()
                found = await Wire(client).topics(list(topics))
        except (errors.KafkaError, OSError) as error:
            problem = _explain(cause.error or error, isinstance(error, errors.NodeNotReadyError))
            raise SetupError(f"can't use the Kafka broker at {settings.broker}: {problem}") from None
        finally:
            logger.removeHandler(cause)
        for name, topic in found.items():
            if topic.problem:
                raise SetupError(f"the topic {name} {topic.problem} at {settings.broker}")
        yield client
    except errors.GroupAuthorizationFailedError as error:
        raise SetupError(
            f"the group {error.args[0]} is not open to this user at {settings.broker}; it needs Read"
        ) from None
    finally:
        with suppress(TimeoutError, errors.KafkaError):
            await asyncio.wait_for(client.stop(), _CLOSE_SECONDS)


def connected_consumer(settings: Settings, topics: Iterable[str], **options: Any) -> Any:
    consumer = AIOKafkaConsumer(
        **client_options(settings), isolation_level="read_committed", enable_auto_commit=False, **options
    )
    return _connected(consumer, settings, topics)


def connected_producer(settings: Settings, topics: Iterable[str], **options: Any) -> Any:
    producer = AIOKafkaProducer(
        **client_options(settings),
        **{"enable_idempotence": True} | options,
        linger_ms=20,
        max_batch_size=256 * 2**10,
        max_request_size=MAX_MESSAGE_BYTES + 2**20,
    )
    return _connected(producer, settings, topics)
