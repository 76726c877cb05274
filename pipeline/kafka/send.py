"""Sends records to Kafka through the client's sender, for commands and for servers."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import msgspec

from inferlog.client.halves import Keyed
from inferlog.client.outbox import Outbox, Record
from inferlog.client.sender import Sender, Senders
from inferlog.client.spool import SpoolSettings
from inferlog.client.spooling import BY_KEY
from inferlog.client.stamps import ONCE, sender_id, stamp_header
from inferlog.pipeline.errors import Stop
from inferlog.pipeline.kafka.connection import check_topic, client_options, run_loop
from inferlog.pipeline.kafka.offsets import read_offset_ranges
from inferlog.pipeline.observe.counts import listed
from inferlog.pipeline.settings import Settings
from inferlog.schemas.limits import MAX_MESSAGE_BYTES

_GIVE_UP_SECONDS = 60
_POLL_SECONDS = 0.005
_READ_AHEAD_BYTES = 4 * 2**20
_IN_A_ROW = 256  # of a file's messages go to one partition
_LARGE_BYTES = 900_000
_MAX_REMEMBERED = 10_000
ANSWER_SECONDS = 10.0


class Message(NamedTuple):
    name: str  # how an error refers to it, such as "line 7"
    value: bytes
    key: bytes | None = None
    partition: int | None = None
    timestamp_ms: int | None = None
    headers: Sequence[tuple[str, bytes | None]] = ()


class Upload:
    """Sends a command's messages, each at most once. Every method blocks, and raises Stop after a failure.

    Entering the `with` block connects, and leaving it waits until Kafka has confirmed every message.
    """

    def __init__(self, settings: Settings, topic: str, has_events: bool = False) -> None:
        """Large events go in pieces. `has_events` is for a topic of them that the settings don't name."""
        self._topic, self._outbox = topic, Outbox()
        cuts = has_events or topic in settings.logs.topics
        self._sender = Sender(topic, client_options(settings), self._outbox, _GIVE_UP_SECONDS, cuts)
        self.too_large: list[str] = []  # the names of those that the topic refused for their size

    @property
    def sent(self) -> int:
        return self._outbox.stats().sent

    def __enter__(self) -> Self:
        self._sender.start()
        while not self._sender.has_connected:
            self._wait()
        return self

    def put(self, message: Message) -> None:
        name, value, key, partition, timestamp_ms, headers = message
        if len(value) > MAX_MESSAGE_BYTES + 2**20:  # a broker would hang up rather than refuse it
            return self.too_large.append(name)
        while self._outbox.memory > _READ_AHEAD_BYTES or self._sender.failure:
            self._wait()
        on_settled = partial(self._settled, name)
        self._outbox.add(Record(key, value, headers, on_settled, partition, timestamp_ms))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            # Where the input breaks off with an error, all that came before it is still sent.
            if kind is None or (issubclass(kind, Exception) and not self._sender.failure):
                while self._outbox.settled < self._outbox.accepted:
                    self._wait()
                if self._outbox.stats().dropped["refused"]:
                    raise self._failed(self._outbox.details["refused"])
        finally:
            self._sender.stop()
            self._sender.finish(time.monotonic() + 1)

    def _settled(self, name: str, dropped_as: str | None) -> None:
        if dropped_as == "too_large":
            self.too_large.append(name)

    def _wait(self) -> None:
        if self._sender.failure:
            raise self._failed(self._sender.failure)
        self._sender.hurry()
        time.sleep(_POLL_SECONDS)

    def _failed(self, cause: str) -> Stop:
        return Stop(f"sending to {self._topic} failed after at least {self.sent} records: {cause}")


def send_all(settings: Settings, topic: str, messages: Iterable[Message]) -> int:
    """Send the messages and return their number. If some are too large, send the others and raise Stop."""
    run_loop(check_topic(settings, topic))
    with Upload(settings, topic) as upload:
        for message in messages:
            upload.put(message)
    if names := upload.too_large:
        raise Stop(
            f"sent {upload.sent} records, but not {listed(names, 10)}: "
            f"too large for {topic} (see its max.message.bytes). Send those in a file of their own."
        )
    return upload.sent


class _Identity(msgspec.Struct):
    id: Any = None
    time_ms: Any = None


def stamped(
    settings: Settings, topic: str, messages: Iterable[Message], *origin: object, every: bool = False
) -> Iterator[Message]:
    """Stamp a file's messages, so that workers know them if the file is sent again.

    `origin` is all that the messages follow from, such as the file's checksum. A message with no id gets no
    stamp, since it may be another call that only looks alike. Nor does one with a time, which tables know.
    With `every`, all get one.
    """
    partitions = len(read_offset_ranges(settings, [topic]))
    sender = sender_id(repr((partitions, *origin)))
    for number, message in enumerate(messages):
        if every or _has_id_and_no_time(message.value):
            partition = (sender + (0 if message.key else number // _IN_A_ROW)) % partitions
            # Kafka may refuse a large one now and take it next time, after those that follow it.
            own = (number + 1) * partitions if len(message.value) > _LARGE_BYTES else 0
            headers = [*message.headers, stamp_header(sender + partition + own, number)]
            message = message._replace(partition=partition, headers=headers)
        yield message


def _has_id_and_no_time(value: bytes) -> bool:
    try:
        identity = msgspec.json.decode(value, type=_Identity)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False
    return identity.id is not None and identity.time_ms is None


class Outgoing(NamedTuple):
    record: Keyed
    name: str = ""  # the model that loses a call or a label if the record is dropped
    partition: int = BY_KEY
    share: float = 1  # of the room for messages, past which it is refused


class Producer(Senders):
    """The senders of a long-running process. They outlast any outage, and a coroutine can await them."""

    def __init__(
        self, settings: Settings, compression: str | None, max_queue_bytes: int, spool: SpoolSettings | None
    ) -> None:
        """With no `spool` at all, its topics are not a worker's, and get no notices of losses."""
        brokers = [address.strip() for address in settings.broker.split(",")]
        options = client_options(settings) | {"compression_type": compression, "bootstrap_servers": brokers}
        spooling = spool or SpoolSettings(None)
        super().__init__(options, max_queue_bytes, 0, spooling, spool is not None, settings.logs.topics[0])
        # A caller that gave up waiting may try again while its first copy is still queued.
        self._queued: dict[bytes, asyncio.Future[str | None]] = {}

    async def deliver(self, topic: str, records: Iterable[Outgoing]) -> str | None:
        """Return None once Kafka has all the records, or else a reason such as "too_large" or "no answer"."""
        return await self.confirmed(topic, [self.queue(topic, one) for one in records])

    async def confirmed(self, topic: str, answers: list[asyncio.Future[str | None]]) -> str | None:
        """Wait for what `queue` returned, and return what `deliver` does."""
        self.get(topic).hurry()
        if answers:
            await asyncio.wait(answers, timeout=ANSWER_SECONDS)
        return next(filter(None, (one.result() if one.done() else "no answer" for one in answers)), None)

    def queue(self, topic: str, outgoing: Outgoing) -> asyncio.Future[str | None]:
        """Return a future of None, or of the reason for which the record was dropped."""
        record, name, partition, share = outgoing
        if (once := dict(record.headers).get(ONCE, b"")) in self._queued:
            return self._queued[once]
        running = asyncio.get_running_loop()
        answer: asyncio.Future[str | None] = running.create_future()
        if once and len(self._queued) < _MAX_REMEMBERED:
            self._queued[once] = answer

        def settle(dropped_as: str | None) -> None:
            self._queued.pop(once, None)
            answer.set_result(dropped_as)

        outbox, later = self.get(topic).outbox, running.call_soon_threadsafe
        if not outbox.put(name, [record[:]], partition, share, lambda why: later(settle, why)):
            settle("queue_full")
        return answer
