"""One worker's turn at one input partition."""

import asyncio
import logging
from collections import Counter

from aiokafka import TopicPartition, errors

from inferlog.agents.intake.agent import Rekey
from inferlog.agents.intake.rekeying import unreadable
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.intake import writer
from inferlog.pipeline.kafka.fetched import Fetched
from inferlog.pipeline.kafka.reader import Bookmark
from inferlog.pipeline.kafka.records import Unread
from inferlog.pipeline.kafka.truncation import before
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.settings import Settings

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
_PASSING = (errors.KafkaError, errors.IllegalOperation, OSError, AssertionError)


class Turn:
    """After any failure it starts over from what Kafka says is committed."""

    def __init__(
        self,
        name: str,
        group: str,
        key: TopicPartition,
        settings: Settings,
        room: writer.Room,
        metrics: Metrics,
    ) -> None:
        self._name, self._group, self._key, self._settings = name, group, key, settings
        self._room, self._metrics = room, metrics
        self._writer: writer.Writer | None = None
        self._broken: asyncio.Future[BaseException] = asyncio.Future()
        self._warned = False
        self.done = Bookmark(None)  # what is committed
        self.bookmark: Bookmark | None = None  # None while it takes no records
        self.trouble: str | None = None
        self.behind_at_ms: int | None = 0  # the time that it has come to; None once it has caught up

    async def run(self) -> None:
        while True:
            error: BaseException
            try:
                async with writer.opened(self._settings, self._group, self._key, self._room) as opened:
                    self.done = await writer.committed(self._settings, self._group, self._key)
                    self._broken, self._writer, self.bookmark = asyncio.Future(), opened, self.done
                    error = await self._broken
            except (SetupError, *_PASSING) as raised:
                error = raised
            finally:
                self._writer = self.bookmark = None
            self._judge(error)
            await asyncio.sleep(0 if isinstance(error, errors.MessageSizeTooLargeError) else _RETRY_SECONDS)

    def _judge(self, error: BaseException) -> None:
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
        if held:
            self.bookmark = None
        elif self._writer and not self.bookmark:
            self.bookmark = Bookmark(self.done.offset, self.done.epochs)

    async def take(self, fetched: Fetched, rekey: Rekey) -> dict[TopicPartition, int]:
        """Returns where its records end on the events topic."""
        opened, broken = self._writer, self._broken
        assert opened
        try:
            if fetched.end != self.done.offset:
                await self._write(opened, fetched, rekey)
        except _PASSING as error:
            self._writer = self.bookmark = None
            if not broken.done():
                broken.set_result(error)
            return {}
        self.trouble = None
        if fetched.caught_up_ms:
            self.behind_at_ms = None
        if fetched.jump:
            self._report(fetched)
        return opened.ends

    async def _write(self, opened: writer.Writer, fetched: Fetched, rekey: Rekey) -> None:
        tally, size = Counter[str](), 0
        async with asyncio.timeout(writer.TRANSACTION_SECONDS) as limit:
            await opened.begin()
            for piece in fetched.slices():
                for record in [piece.record] if isinstance(piece, Unread) else piece[0]:
                    if size > _TRANSACTION_BYTES:
                        await self._commit(opened, fetched, record.offset, tally)
                        limit.reschedule(asyncio.get_running_loop().time() + writer.TRANSACTION_SECONDS)
                        await opened.begin()
                        size = 0
                    place = f"{self._key.topic}/{self._key.partition}/{record.offset}"
                    out = unreadable(place, piece.why) if isinstance(piece, Unread) else rekey(record, place)
                    if out.problem and not self._warned:
                        self._warned = True
                        log.warning(
                            "%s goes to the dead letters, as will others like it: %s", place, out.problem
                        )
                    await opened.write(out.record, place)
                    tally["unreadable" if out.problem else "forwarded"] += 1
                    size += len(out.record.value) + 500
                    self.behind_at_ms = record.timestamp
                await asyncio.sleep(0)  # for heartbeats
            await self._commit(opened, fetched, fetched.end, tally)

    async def _commit(self, opened: writer.Writer, fetched: Fetched, end: int, tally: Counter[str]) -> None:
        await opened.commit(done := Bookmark(end, before(fetched.epochs, end)))
        self.done = done
        for outcome, count in tally.items():
            self._metrics.intake.labels(self._name, outcome).inc(count)
        tally.clear()

    def _report(self, fetched: Fetched) -> None:
        topic, partition = self._key
        if fetched.jump == "expired":
            self._metrics.expired.labels(topic).inc(lost := fetched.end - fetched.start)
            log.warning("Kafka deleted %d offsets of %s/%d before they were read", lost, topic, partition)
        else:
            self._metrics.truncations.labels(topic).inc()
            log.warning("Kafka cut %s/%d back to %d; reading on from there", topic, partition, fetched.end)
            self.bookmark = None  # the feed waits for a new one
