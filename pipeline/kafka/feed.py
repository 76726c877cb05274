"""Fetches each partition from its reader's bookmark on, with one request at a time to each broker.

It also finds where a broker's log diverges from the one that was read, after an unclean election or a
restore. aiokafka's own fetcher builds a Python object of eleven fields per record, and decides by itself
how much to read ahead.
"""

import asyncio
import logging
import random
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from aiokafka import TopicPartition, errors

from inferlog.pipeline.errors import Stop
from inferlog.pipeline.kafka.cluster import EARLIEST, LATEST, UNREACHABLE, Cluster, Link
from inferlog.pipeline.kafka.protocol import Answer, Ask, TopicState
from inferlog.pipeline.kafka.records import Damaged, Fetched, checked_batches, committed_batches, epoch_of
from inferlog.schemas.journal.commit_pb2 import Epoch

log = logging.getLogger(__name__)
GroupOffset = Callable[[TopicPartition], Awaitable[int | None]]
STALL_SECONDS = 15
# Files close after seconds or minutes, so a fetch can wait a little and bring more at once.
_WAIT_MS, _MIN_BYTES = 200, 256 * 2**10
_RETRY_SECONDS = 0.3
_IDLE_SECONDS = 1
OUT_OF_RANGE = errors.OffsetOutOfRangeError.errno
KEPT_EPOCHS = 16


@dataclass(frozen=True, eq=False)
class Bookmark:
    """Where a partition is to be read from. The transport reads ahead until the bookmark changes."""

    offset: int | None  # None for the earliest
    epochs: Sequence[Epoch] = ()
    again_from: int | None = None  # where records before the offset are wanted once more


@dataclass
class Delivery:
    """The value of one Faust event. It counts only while its bookmark is still the partition's."""

    key: TopicPartition
    bookmark: Bookmark
    fetched: Fetched


class Reader(Protocol):
    """What takes the transport's batches: a stream's sinks, or an intake."""

    def assign(self, keys: Collection[TopicPartition], group_offset: GroupOffset) -> None:
        """Start to own these partitions."""

    async def release(self, seconds: float) -> None:
        """Give up all partitions, taking up to `seconds` to commit."""

    def bookmarks(self) -> Mapping[TopicPartition, Bookmark]:
        """Return the bookmarks of the partitions that can take records now."""

    def committed(self) -> Mapping[TopicPartition, int]:
        """Return the offsets to commit for the group, also after a release."""


@dataclass
class Stall:
    """Since when, and why, a partition can't be read."""

    since: float
    cause: str
    answered: bool  # the broker is there, and refuses this partition


class _Cursor:
    def __init__(self, bookmark: Bookmark) -> None:
        self.bookmark, self.epochs = bookmark, list(bookmark.epochs)
        self.offset = bookmark.offset if bookmark.again_from is None else bookmark.again_from
        self.checked_on: Link | None = None
        self.good_at = time.monotonic()
        self.delivered_at = self.retry_at = 0.0
        self.refusal: str | None = None
        self.warned = False


class Feed:
    def __init__(
        self,
        cluster: Cluster,
        bookmarks: Callable[[], Mapping[TopicPartition, Bookmark]],
        same_topics: Callable[[dict[str, TopicState]], bool],
        fetch_bytes: int,
    ) -> None:
        self._cluster, self._bookmarks, self._same_topics = cluster, bookmarks, same_topics
        self._fetch_bytes = fetch_bytes
        self._cursors: dict[TopicPartition, _Cursor] = {}
        self.ends: dict[TopicPartition, int] = {}
        self.moved_at = time.monotonic()

    async def deliveries(self) -> AsyncGenerator[Delivery, None]:
        """Yield what is fetched, for ever, following the reader's bookmarks as they change."""
        requests: dict[int, asyncio.Task[list[Delivery]]] = {}
        ready: list[Delivery] = []
        try:
            while True:
                # The next requests leave first, so that the broker works while the agent does.
                leaders = self._by_leader()
                for node in leaders.keys() - requests.keys():
                    size = self._fetch_bytes // len(leaders)
                    requests[node] = asyncio.create_task(self._fetch(node, leaders[node], size))
                while ready:
                    yield ready.pop(0)
                    self._moved()
                if requests:
                    await asyncio.wait(requests.values(), timeout=0.1, return_when=asyncio.FIRST_COMPLETED)
                else:
                    await asyncio.sleep(0.05)
                self._moved()
                for node in [node for node, request in requests.items() if request.done()]:
                    ready += filter(self._continues, requests.pop(node).result())
        finally:
            for request in requests.values():
                request.cancel()

    def _moved(self) -> None:
        """Note progress. Time spent waiting for the agent doesn't count as a stall of Kafka's."""
        now = time.monotonic()
        if (waited := now - self.moved_at) > _IDLE_SECONDS:
            for cursor in self._cursors.values():
                cursor.good_at = min(cursor.good_at + waited, now)
        self.moved_at = now

    def stalls(self) -> dict[TopicPartition, Stall]:
        """Return the partitions for which Kafka has given no good answer for STALL_SECONDS."""
        return {
            key: Stall(cursor.good_at, cursor.refusal or "its leader doesn't answer", bool(cursor.refusal))
            for key, cursor in self._cursors.items()
            if self.moved_at - cursor.good_at > STALL_SECONDS
        }

    def flowing(self) -> set[TopicPartition]:
        """Return the partitions that had an answer in the last two seconds."""
        now = time.monotonic()
        return {key for key, cursor in self._cursors.items() if now - cursor.delivered_at < 2 * _IDLE_SECONDS}

    def log_stalls(self) -> None:
        for key, stall in self.stalls().items():
            if not self._cursors[key].warned:
                self._cursors[key].warned = True
                log.warning("%s/%d can't be read: %s; trying again until it works", *key, stall.cause)

    def _by_leader(self) -> dict[int, dict[TopicPartition, _Cursor]]:
        wanted, now = list(self._bookmarks().items()), time.monotonic()
        random.shuffle(wanted)  # the first in a request can fill the whole answer
        known, self._cursors = self._cursors, {}
        leaders: dict[int, dict[TopicPartition, _Cursor]] = defaultdict(dict)
        for key, bookmark in wanted:
            cursor = known[key] if key in known and known[key].bookmark is bookmark else _Cursor(bookmark)
            self._cursors[key] = cursor
            if cursor.retry_at <= now and (node := self._cluster.leader(key)) is not None:
                leaders[node][key] = cursor
        return leaders

    def _continues(self, delivery: Delivery) -> bool:
        """Advance the cursor if the delivery continues it. After an election two brokers may answer."""
        cursor, fetched, now = self._cursors.get(delivery.key), delivery.fetched, time.monotonic()
        if cursor is None or cursor.bookmark is not delivery.bookmark:
            return False
        if cursor.offset not in (None, fetched.start) and fetched.jump != "truncated":
            return False
        if cursor.warned:
            log.info("%s/%d can be read again", *delivery.key)
        cursor.good_at, cursor.refusal, cursor.warned = now, None, False
        if fetched.jump == "truncated":
            cursor.retry_at = float("inf")  # its reader goes on with a new bookmark
        elif fetched.end == cursor.offset and now < cursor.delivered_at + _IDLE_SECONDS:
            return False
        latest = cursor.epochs[-1].number if cursor.epochs else -1
        if new := [epoch for epoch in fetched.epochs if epoch.number > latest]:
            cursor.epochs = epochs_before([*cursor.epochs, *new], fetched.end)
        fetched.epochs, cursor.offset, cursor.delivered_at = cursor.epochs, fetched.end, now
        return True

    async def _fetch(self, node: int, cursors: dict[TopicPartition, _Cursor], size: int) -> list[Delivery]:
        found: dict[TopicPartition, Fetched] = {}
        asks: dict[TopicPartition, Ask] = {}
        try:
            link = await self._cluster.link(node)
            for key, cursor in cursors.items():
                with _isolating_refusals(cursor, link):
                    if first := await self._begin(link, key, cursor):
                        found[key] = first
                    elif cursor.offset is not None:
                        last = epochs_before(cursor.epochs, cursor.offset)[-1:]
                        asks[key] = Ask(key, cursor.offset, last[0].number if last else -1)
            if asks:
                asked_ms = time.time_ns() // 1_000_000
                answers = await link.fetch(list(asks.values()), size, 0 if found else _WAIT_MS, _MIN_BYTES)
                for key, ask in asks.items():
                    with _isolating_refusals(cursors[key], link):
                        found[key] = await self._read(link, ask, cursors[key], answers.get(key))
                        if not found[key].jump and found[key].end >= answers[key].end:
                            found[key].caught_up_ms = asked_ms
            # Asked after the fetch: the same id now means that those records were the same topic's.
            news = any(fetched.end != fetched.start for fetched in found.values())
            if news and not self._same_topics((await self._cluster.ask(link))[0]):
                raise errors.UnknownTopicOrPartitionError
        except UNREACHABLE:
            await asyncio.sleep(_RETRY_SECONDS)
            return []
        return [Delivery(key, cursors[key].bookmark, fetched) for key, fetched in found.items()]

    async def _begin(self, link: Link, key: TopicPartition, cursor: _Cursor) -> Fetched | None:
        """Before a connection's first fetch, return the log's start or a truncation, if either is news."""
        if cursor.offset is None:
            earliest = await link.offset(key, EARLIEST)
            return Fetched(earliest, earliest)
        if cursor.checked_on is not link:
            if diverged := await self._truncation(link, key, cursor):
                return diverged
            cursor.checked_on = link
        return None

    async def _truncation(self, link: Link, key: TopicPartition, cursor: _Cursor) -> Fetched | None:
        read = max(cursor.offset or 0, cursor.bookmark.offset or 0)
        shared = await shared_end(link, key, read, cursor.epochs)
        if shared == read:
            return None
        await self._cluster.confirm_leader(link, key, cursor.epochs[-1].number)
        self.ends[key] = await link.offset(key, LATEST)
        return Fetched(read, shared, jump="truncated")

    async def _read(self, link: Link, ask: Ask, cursor: _Cursor, answer: Answer | None) -> Fetched:
        key = ask.key
        if answer is None or answer.error not in (0, OUT_OF_RANGE):
            raise errors.for_code(answer.error if answer else -1)()
        if not answer.error and not answer.diverged:
            self.ends[key] = answer.stable_end
            return committed_batches(key, answer.data, answer.aborted, ask.offset)
        if (earliest := await link.offset(key, EARLIEST)) > ask.offset:
            return Fetched(ask.offset, earliest, jump="expired")
        if diverged := await self._truncation(link, key, cursor):
            return diverged
        if answer.diverged and earliest == ask.offset:  # the epochs that would tell have expired
            cursor.epochs = []
        elif not cursor.epochs and (end := await link.offset(key, LATEST)) < ask.offset:
            self._same_topics((await self._cluster.ask(link))[0])
            raise LogTooShort(key, end, ask.offset)
        raise errors.OffsetOutOfRangeError


class LogTooShort(Stop):
    def __init__(self, key: TopicPartition, end: int, wanted: int) -> None:
        name = f"{key.topic}/{key.partition}"
        super().__init__(
            f"{name} ends at {end}, before the journal's {wanted}, and the journal has no leader epochs that "
            f"would tell where Kafka's log was cut. Stop the workers, and run `inferlog mend STORE --offset "
            f"{name}=N` with the offset of the first record that is not stored yet."
        )


@contextmanager
def _isolating_refusals(cursor: _Cursor, link: Link) -> Iterator[None]:
    """Note a refusal and leave that partition out for a moment, while the broker's others go on."""
    try:
        yield
    except (errors.KafkaError, Damaged) as error:
        if not link.connection.connected():
            raise
        cursor.refusal = str(error) if isinstance(error, Damaged) else f"Kafka answers {type(error).__name__}"
        cursor.checked_on = None  # a broker that has stopped leading may cut its log
        cursor.retry_at = time.monotonic() + _RETRY_SECONDS


def epochs_before(epochs: Sequence[Epoch], offset: int) -> list[Epoch]:
    """Return the latest of the leader epochs that began before `offset`."""
    return [epoch for epoch in epochs if epoch.start_offset < offset][-KEPT_EPOCHS:]


async def shared_end(link: Link, key: TopicPartition, end: int, epochs: Sequence[Epoch]) -> int:
    """Return the offset up to which the broker's log equals the one read up to `end` in these epochs."""
    for epoch in reversed(epochs):
        if end <= await link.offset(key, EARLIEST):
            break
        if epoch.start_offset < end and await _began_alike(link, key, epoch):
            answer = await _ask(link, Ask(key, end, epoch.number))
            if answer.diverged:
                number, its_end = answer.diverged
                end = min(end, its_end)
                if number == epoch.number:
                    break
            elif answer.error != OUT_OF_RANGE:
                break
        end = min(end, epoch.start_offset)
    return end


async def _began_alike(link: Link, key: TopicPartition, epoch: Epoch) -> bool:
    """Return False if the epoch's first batch differs. A restored disk reuses the numbers of epochs."""
    answer = await _ask(link, Ask(key, epoch.start_offset))
    for head, _, _ in checked_batches(key, answer.data, epoch.start_offset):
        if head is None or head.offset > epoch.start_offset:  # compaction took it
            break
        found = epoch_of(head)
        return found.number == epoch.number and (found == epoch or not (found.batch_ms and epoch.batch_ms))
    return True


async def _ask(link: Link, ask: Ask) -> Answer:
    answer = (await link.fetch([ask], max_bytes=1))[ask.key]
    if answer.error not in (0, OUT_OF_RANGE):
        raise errors.for_code(answer.error)()
    return answer
