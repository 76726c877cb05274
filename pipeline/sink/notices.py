"""Sends a notice of each published commit, at least once, to a Kafka topic or an HTTP URL.

The journal is the queue, and a cursor in the store says how far notices were delivered. So nothing waits
in memory for a dead receiver, and the partition's next owner goes on from the cursor.

A failed delivery is retried after a random wait that doubles up to 30 s. A worker that stops gives pending
notices 3 s. Once the cursor exists, commits made while notices are off get their notices later.
"""

import asyncio
import logging
from codecs import BOM_UTF8
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Protocol

import aiohttp
import msgspec
import tenacity

from inferlog.client.halves import Keyed
from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.kafka.connection import check_topic
from inferlog.pipeline.kafka.send import Outgoing, Producer
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.store.layout import Source
from inferlog.pipeline.store.store import Store
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal.commit import as_dict
from inferlog.schemas.journal.commit_pb2 import Commit
from inferlog.schemas.journal.members import member_file

log = logging.getLogger(__name__)
_FINISH_SECONDS = 3
# Fields of a commit that only workers need.
_INTERNAL = (
    *("epochs", "truncations", "reused_until", "lost_segments"),
    *("waiting_since_ms", "senders", "recent_offsets", "pieces"),
)
_OF_A_MEMBER = ("name", "offset", "bytes", "sha256", "records", "rows", "min_time_ms", "max_time_ms")


class Receiver(Protocol):
    async def send(self, key: str, notice_id: str, body: bytes) -> None:
        """Return only once the notice is accepted."""


class _Topic:
    def __init__(self, producer: Producer, topic: str) -> None:
        self._producer, self._topic = producer, topic

    async def send(self, key: str, notice_id: str, body: bytes) -> None:
        if reason := await self._producer.deliver(self._topic, [Outgoing(Keyed(key.encode(), body, []))]):
            raise ConnectionError(reason)


class _Webhook:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url

    async def send(self, key: str, notice_id: str, body: bytes) -> None:
        headers = {"Content-Type": "application/json", "Idempotency-Key": notice_id}
        try:
            async with self._session.post(
                self._url, data=body, headers=headers, allow_redirects=False
            ) as reply:
                status = reply.status
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ConnectionError(type(error).__name__) from None  # its message holds the URL
        if not 200 <= status < 300:
            raise ConnectionError(f"HTTP {status}")


@asynccontextmanager
async def open_receiver(settings: Settings) -> AsyncIterator[Receiver | None]:
    """Open the receiver that `[notices]` names, or give None if it names none."""
    notices = settings.notices
    if notices.topic:
        await check_topic(settings, notices.topic)
        # Uncompressed, a notice of thousands of files would pass a topic's usual limit of 1 MiB.
        producer = Producer(settings, "gzip", max_queue_bytes=32 * 2**20, spool=None)
        try:
            yield _Topic(producer, notices.topic)
        finally:
            await asyncio.to_thread(producer.close, 0)
    elif notices.url:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(10)) as session:
            yield _Webhook(session, notices.url.get_secret_value())
    else:
        yield None


def notice(store: Store, commit: Commit) -> bytes:
    """Return the JSON notice of a commit. docs/monitoring.md lists its fields."""
    fields = as_dict(commit)
    for name in _INTERNAL:
        del fields[name]
    fields["waiting"] = len(commit.waiting)
    for file, stored in zip(fields["files"], commit.files, strict=True):
        file["url"] = store.url(file["path"])
        members = (member_file(stored, member) for member in stored.members)
        file["members"] = [{name: getattr(member, name) for name in _OF_A_MEMBER} for member in members]
        del file["staged_path"], file["line_notes"]
    return msgspec.json.encode(
        {
            "id": fields.pop("attempt_id"),
            **fields,
            "min_time_ms": min((file.min_time_ms for file in commit.files), default=None),
            "max_time_ms": max((file.max_time_ms for file in commit.files), default=None),
        }
    )


class Notifier:
    def __init__(self, store: Store, source: Source, receiver: Receiver, metrics: Metrics) -> None:
        self._store, self._source, self._receiver, self._metrics = store, source, receiver, metrics
        self._journal = Catalog(store).journal(source, whole_files=True)
        self._cursor = source.folder("_notices")
        self._delivered = self._published = 0
        self._failing = False
        self._task: asyncio.Task[None] | None = None

    def recover(self, published: int) -> None:
        """Read the cursor, which blocks. If there is none, only commits from now on get notices."""
        if self._store.read(self._cursor) is None:
            self._store.create(self._cursor, b"%d" % published)
        cursor = (self._store.read(self._cursor) or b"0").removeprefix(BOM_UTF8).strip()
        if not cursor.isdigit():
            raise DataError(
                f"{self._store.url(self._cursor)} must hold the number of the next segment to tell"
            )
        self._delivered = min(int(cursor), published)  # it is further on where segments were lost

    def follow(self, published: int) -> None:
        """Deliver, in the background, the notices of all segments below `published`."""
        self._published = published
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._catch_up())

    async def finish(self) -> None:
        """Wait briefly for pending notices. A dead receiver must not hold up a rebalance."""
        if self._task and not self._failing:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._task, _FINISH_SECONDS)
        if (left := self._published - self._delivered) > 0:
            log.warning("%s: %d notices are left for the partition's next owner", self._source, left)

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _catch_up(self) -> None:
        while self._delivered < self._published:
            await tenacity.AsyncRetrying(
                retry=tenacity.retry_if_exception_type(Exception),
                wait=tenacity.wait_random_exponential(0.2, max=30),
                before_sleep=self._note_failure,
            )(self._deliver_next)

    async def _deliver_next(self) -> None:
        for commit in await asyncio.to_thread(self._journal.commits, self._delivered):
            await self._receiver.send(str(self._source), commit.attempt_id, notice(self._store, commit))
            self._metrics.notices.inc()
        await asyncio.to_thread(self._store.write, self._cursor, b"%d" % (self._delivered + 1))
        self._delivered += 1
        self._failing = False

    def _note_failure(self, state: tenacity.RetryCallState) -> None:
        self._metrics.notice_errors.inc()
        self._failing = True
        if state.attempt_number == 1 and state.outcome:
            log.warning("%s: a notice failed (%s); trying again", self._source, state.outcome.exception())
