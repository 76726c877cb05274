"""Forwards one partition of an intake to the events topic, in transactions that hold its offset.

Opening a writer fences every earlier one of that partition, and ends the transaction that it left open. Only
then is the offset read, so no two writers can commit the same records. Each copy is also stamped with its
origin, so the store tells how far the copying had come if the group's offsets are lost.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from aiokafka import AIOKafkaProducer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import CoordinatorNotAvailableError, MessageSizeTooLargeError

from inferlog.agents.intake.agent import Rekey
from inferlog.agents.intake.rekeying import unreadable
from inferlog.client.halves import Keyed, partition_of, without_body
from inferlog.client.pieces import MAX_WHOLE_BYTES, PIECE_BYTES, cut
from inferlog.client.stamps import sender_id, stamp_header
from inferlog.pipeline.errors import SetupError, Stop
from inferlog.pipeline.kafka.connection import client_options, connected
from inferlog.pipeline.kafka.feed import Bookmark, epochs_before
from inferlog.pipeline.kafka.offsets import first_offset_after
from inferlog.pipeline.kafka.records import Fetched, Unread
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.settings import LogsSettings, Settings
from inferlog.schemas.journal.commit_pb2 import Epoch, Sender
from inferlog.schemas.limits import MAX_MESSAGE_BYTES

log = logging.getLogger(__name__)
_RETRY_SECONDS = 1
# An inflated batch can hold far more than was fetched, and its transaction must end in time.
_TRANSACTION_BYTES = 8 * 2**20
_FORBIDDEN = (
    errors.TransactionalIdAuthorizationFailed,
    errors.GroupAuthorizationFailedError,
    errors.TopicAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
)
# aiokafka asserts, where a producer was fenced between two of our calls.
_TRANSIENT = (errors.KafkaError, errors.IllegalOperation, OSError, AssertionError)
# An open transaction holds up the logs agent, so that of a frozen worker must not last long.
TRANSACTION_SECONDS = 20
_RECORD_OVERHEAD = 90  # with its stamp


@dataclass
class SizeLimits:
    """The largest sizes that the events topic takes, learnt from refusals: its settings may be unreadable."""

    batch_bytes: int = 2**19
    record_bytes: int = 2**31


def _size(record: Keyed) -> int:
    """Return the size of a record, or of each of its pieces."""
    headers = sum(len(name) + len(value) for name, value in record.headers)
    value = PIECE_BYTES if len(record.value) > MAX_WHOLE_BYTES else len(record.value)
    return _RECORD_OVERHEAD + len(record.key) + value + headers


class Writer:
    """A transactional producer for one input partition. It is useless after any error."""

    def __init__(
        self, producer: Any, logs: LogsSettings, group: str, key: TopicPartition, limits: SizeLimits
    ) -> None:
        self._producer, self._logs, self._topic, self._limits = producer, logs, logs.topics[0], limits
        self._group, self._key = group, key
        self._pending: list[asyncio.Future[Any]] = []
        self._pending_bytes = 0
        self.ends: dict[TopicPartition, int] = {}  # the offsets after the last records written

    async def begin(self) -> None:
        await self._producer.begin_transaction()

    async def write(self, record: Keyed, origin: str, stamp: tuple[str, bytes]) -> None:
        """Send a record, in pieces if it is large. One that the topic won't take loses its body."""
        if (size := _size(record)) > self._limits.record_bytes:
            record = without_body(record) or unreadable(origin, f"too large for {self._topic}").record
            if (size := _size(record)) > self._limits.record_bytes:
                raise Stop(f"{self._topic} takes no record of {size} bytes; raise its max.message.bytes")
        partition = partition_of(record.key, self._logs.pair_partitions)
        for key, value, headers in cut(record.key, record.value, [*record.headers, stamp]):
            if self._pending_bytes + size > self._limits.batch_bytes:
                await self._settle()
            self._pending_bytes += size
            self._pending.append(await self._producer.send(self._topic, value, key, partition, None, headers))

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
                self._limits.batch_bytes = size // 2
            else:
                self._limits.record_bytes = size - 1
            raise


@asynccontextmanager
async def open_writer(
    settings: Settings, group: str, key: TopicPartition, limits: SizeLimits
) -> AsyncIterator[Writer]:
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
        yield Writer(producer, settings.logs, group, key, limits)


async def committed_bookmark(settings: Settings, group: str, key: TopicPartition) -> Bookmark:
    """Return the group's offset. Raise unless Kafka answers: guessing "none" would write everything again."""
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


def raise_if_cancelled() -> None:
    """Raise a cancellation of this task that aiokafka has swallowed, as it can while it closes or waits.

    A task that went on would keep its worker from joining the group again, and fence the next owner.
    """
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


class Transactions:
    """One worker's transactions on one input partition. After a failure it resumes at the last commit."""

    def __init__(
        self,
        name: str,
        group: str,
        key: TopicPartition,
        topic_id: str,
        settings: Settings,
        limits: SizeLimits,
        metrics: Metrics,
        stored_senders: Callable[[], list[Sender]],
    ) -> None:
        """`stored_senders` blocks, and returns the latest stamps of each partition of the events topic."""
        self._name, self._group, self._key, self._settings = name, group, key, settings
        self._limits, self._metrics, self._stored_senders = limits, metrics, stored_senders
        self._sender = sender_id(topic_id, key.topic, str(key.partition))
        self._writer: Writer | None = None
        self._broken: asyncio.Future[BaseException] = asyncio.Future()
        self._warned = False
        self.committed = Bookmark(None)
        self.bookmark: Bookmark | None = None  # None while it takes no records
        self.trouble: str | None = None
        self.behind_at_ms: int | None = 0  # the last record's timestamp; None once it has caught up

    async def run(self) -> None:
        while True:
            error: BaseException
            try:
                async with open_writer(self._settings, self._group, self._key, self._limits) as writer:
                    self.committed = await committed_bookmark(self._settings, self._group, self._key)
                    if self.committed.offset is None:
                        await self._skip_stored(writer)
                    raise_if_cancelled()
                    self._broken, self._writer, self.bookmark = asyncio.Future(), writer, self.committed
                    error = await self._broken
            except (SetupError, *_TRANSIENT) as raised:
                error = raised
            finally:
                self._writer = self.bookmark = None
            raise_if_cancelled()
            self._note_failure(error)
            await asyncio.sleep(0 if isinstance(error, errors.MessageSizeTooLargeError) else _RETRY_SECONDS)

    async def _skip_stored(self, writer: Writer) -> None:
        """Move the group's offset past what was copied under another name, or before Kafka forgot it.

        The logs agent would know a second copy only on the same partition, and `pair_partitions` can change.
        """
        if stamps := [one for one in await asyncio.to_thread(self._stored_senders) if one.id == self._sender]:
            offset = max(one.number for one in stamps) + 1
            # A log that was cut back has given old offsets to later records.
            later = await first_offset_after(self._settings, self._key, max(one.source_ms for one in stamps))
            await writer.begin()
            await writer.commit(start := Bookmark(offset if later is None else min(offset, later)))
            self.committed = start

    def _note_failure(self, error: BaseException) -> None:
        if any(isinstance(cause, _FORBIDDEN) for cause in (error, error.__context__, error.__cause__)):
            raise SetupError(
                f"intake.{self._name} needs Write on {self._settings.logs.topics[0]} and on the "
                f"transactional ids that begin with {self._group}/, and Read on its group"
            )
        cause = str(error) if isinstance(error, SetupError) else type(error).__name__
        if self.trouble != cause:
            log.warning("intake of %s/%d starts over from its last commit: %s", *self._key, cause)
        self.trouble = cause

    def hold(self, held: bool) -> None:
        """Pause reading, or resume it at the last commit."""
        if held:
            self.bookmark = None
        elif self._writer and not self.bookmark:
            self.bookmark = Bookmark(self.committed.offset, self.committed.epochs)

    async def take(self, fetched: Fetched, rekey: Rekey) -> dict[TopicPartition, int]:
        """Forward a fetched batch, and return the offsets at which its records end on the events topic."""
        writer, broken = self._writer, self._broken
        assert writer
        try:
            if fetched.end != self.committed.offset:
                await self._write(writer, fetched, rekey)
        except _TRANSIENT as error:
            self._writer = self.bookmark = None
            if not broken.done():
                broken.set_result(error)
            return {}
        self.trouble = None
        if fetched.caught_up_ms:
            self.behind_at_ms = None
        if fetched.jump:
            self._report_jump(fetched)
        return writer.ends

    async def _write(self, writer: Writer, fetched: Fetched, rekey: Rekey) -> None:
        tally, size = Counter[str](), 0
        async with asyncio.timeout(TRANSACTION_SECONDS) as timeout:
            await writer.begin()
            for piece in fetched.slices():
                for record in [piece.record] if isinstance(piece, Unread) else piece[0]:
                    if size > _TRANSACTION_BYTES:
                        await self._commit(writer, fetched, record.offset, tally)
                        timeout.reschedule(asyncio.get_running_loop().time() + TRANSACTION_SECONDS)
                        await writer.begin()
                        size = 0
                    origin = f"{self._key.topic}/{self._key.partition}/{record.offset}"
                    out = (
                        unreadable(origin, piece.why) if isinstance(piece, Unread) else rekey(record, origin)
                    )
                    if out.problem and not self._warned:
                        self._warned = True
                        log.warning(
                            "%s goes to the dead letters, as will others like it: %s", origin, out.problem
                        )
                    stamp = stamp_header(self._sender, record.offset, max(record.timestamp, 1))
                    await writer.write(out.record, origin, stamp)
                    tally["unreadable" if out.problem else "forwarded"] += 1
                    size += len(out.record.value) + 500
                    self.behind_at_ms = record.timestamp
                await asyncio.sleep(0)  # for heartbeats
            await self._commit(writer, fetched, fetched.end, tally)

    async def _commit(self, writer: Writer, fetched: Fetched, end: int, tally: Counter[str]) -> None:
        await writer.commit(committed := Bookmark(end, epochs_before(fetched.epochs, end)))
        self.committed = committed
        for outcome, count in tally.items():
            self._metrics.intake.labels(self._name, outcome).inc(count)
        tally.clear()

    def _report_jump(self, fetched: Fetched) -> None:
        topic, partition = self._key
        if fetched.jump == "expired":
            self._metrics.expired.labels(topic).inc(lost := fetched.end - fetched.start)
            log.warning("Kafka deleted %d offsets of %s/%d before they were read", lost, topic, partition)
        else:
            self._metrics.truncations.labels(topic).inc()
            log.warning("Kafka cut %s/%d back to %d; reading on from there", topic, partition, fetched.end)
            self.bookmark = None  # the feed waits for a new one
