"""One assignment of one partition: when to cut its buffer, and the task that commits the cuts.

An instance lives from an assignment until it is revoked or fenced, so no state outlives either.
"""

import asyncio
import gc
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import tenacity

from inferlog.agents.contract import Agent, KafkaRecord
from inferlog.pipeline.notices.notifier import Notifier, Receiver
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.budget import Budget
from inferlog.pipeline.sink.buffer import Buffer
from inferlog.pipeline.sink.reject_limit import RejectLimit
from inferlog.pipeline.sink.writer import Fenced, Writer
from inferlog.pipeline.store.layout import Source
from inferlog.pipeline.store.store import Store, StoreError
from inferlog.schemas.journal.commit_pb2 import Commit, OffsetRange

log = logging.getLogger(__name__)
R = TypeVar("R")
MAX_OPEN_FILES = 4096
_MAX_WAITING_CUTS = 2
_HANGING_SECONDS = 30


@dataclass
class Lane:
    """What the partitions of one agent share."""

    name: str
    agent: Agent
    settings: Settings
    store: Store
    budget: Budget
    metrics: Metrics
    reject_limit: RejectLimit
    receiver: Receiver | None = None


class Partition:
    def __init__(self, lane: Lane, source: Source, topic_id: str) -> None:
        self.source, self._lane, self._topic_id = source, lane, topic_id
        self._limits = lane.settings.agents[lane.name]
        self._writer = Writer(lane.store, source, self._retry)
        self._notifier = Notifier(lane.store, source, lane.receiver, lane.metrics) if lane.receiver else None
        self._buffer: Buffer | None = None
        self._cuts: deque[Buffer] = deque()
        self._wake = asyncio.Event()
        self.closing = False
        self._failing: set[object] = set()
        self._store_busy_since: float | None = None
        self.ended = self.fenced = False
        # All three are None until recovery is done.
        self.fetch_from: int | None = None
        self.position: int | None = None
        self.committed: int | None = None
        self.end_offset: int | None = None

    @property
    def open_bytes(self) -> int:
        return self._buffer.memory if self._buffer else 0

    @property
    def store_failing(self) -> bool:
        """A call has failed and is being tried again, or a commit hangs."""
        since = self._store_busy_since
        return bool(self._failing) or (since is not None and time.monotonic() - since > _HANGING_SECONDS)

    @property
    def oldest_ms(self) -> int | None:
        """The Kafka timestamp of the oldest record that is read but not committed."""
        return next((b.oldest_ms for b in (*self._cuts, self._buffer) if b and b.oldest_ms is not None), None)

    async def take(self, slices: Iterable[tuple[Sequence[KafkaRecord], int]], end: int) -> None:
        """Give a batch to the agent in slices, each with its size in bytes, and cut where a limit says so."""
        for records, size in slices:
            average, done = size // len(records) + 1, 0
            while done < len(records):
                if not await self._wait_for_room():
                    return
                done += self._process(records[done : done + self._room(average)])
        if not self.closing and end != self.position:  # transaction markers, or a gap
            self._open().advance(end, 0)
            self.position = end

    def skip_expired(self, end: int) -> None:
        if not self.closing:
            buffer = self._open()
            log.error(
                "%s: Kafka deleted offsets %d to %d before they were read", self.source, buffer.end, end - 1
            )
            self._lane.metrics.expired.labels(self.source.topic).inc(end - buffer.end)
            buffer.expired.append(OffsetRange(start_offset=buffer.end, end_offset=end))
            self.position = buffer.end = end

    def _open(self) -> Buffer:
        if self._buffer is None:
            assert self.position is not None
            self._buffer = Buffer(self.source, self.position, self._lane.settings)
            self._wake.set()  # starts the age timer
        return self._buffer

    async def _wait_for_room(self) -> bool:
        budget = self._lane.budget
        await asyncio.sleep(0)  # heartbeats and the next fetch need a turn
        while not self.closing and (budget.spent or len(self._cuts) > _MAX_WAITING_CUTS):
            budget.changed.clear()
            with self._lane.metrics.waiting_for_store(self._lane.name):
                await budget.changed.wait()
        return not self.closing

    def _room(self, average: int) -> int:
        """How many records may come before a limit has to be looked at again."""
        buffer, limits = self._open(), self._limits
        room = max(limits.max_bytes - buffer.largest, limits.max_bytes // 16) // average + 1
        room = min(room, MAX_OPEN_FILES - len(buffer.files))
        return min(room, limits.max_records - buffer.records_kept) if limits.max_records else room

    def _process(self, records: Sequence[KafkaRecord]) -> int:
        lane, buffer = self._lane, self._open()
        before, started = buffer.memory, time.perf_counter()
        done = lane.agent.process(records, buffer)
        self.position = records[done - 1].offset + 1
        tally = buffer.advance(self.position, done)
        if buffer.oldest_ms is None:
            buffer.oldest_ms = records[0].timestamp
        lane.budget.open += buffer.memory - before
        lane.metrics.processed(lane.name, tally, time.perf_counter() - started)
        lane.reject_limit.note(self.source.topic, done, tally)
        if (
            buffer.largest >= self._limits.max_bytes
            or buffer.records_kept == self._limits.max_records
            or len(buffer.files) >= MAX_OPEN_FILES
            or len(buffer.tally) >= 2 * MAX_OPEN_FILES
        ):
            self.cut()
        lane.budget.relieve()
        return done

    def cut(self) -> None:
        buffer, self._buffer = self._buffer, None
        if buffer:
            self._lane.budget.open -= buffer.memory
            self._lane.budget.in_flight += buffer.memory
            self._cuts.append(buffer)
            self._wake.set()

    def cut_through(self, offset: int) -> None:
        """Cut if the open buffer holds anything below the offset."""
        if self._buffer and self._buffer.start < offset:
            self.cut()

    def close(self) -> None:
        """Take nothing more. `run` ends once what is buffered is committed."""
        self.closing = True
        self.cut()
        self._wake.set()
        self._lane.budget.changed.set()

    async def run(self, earliest: Callable[[], Awaitable[int]]) -> None:
        """Recover, then commit each cut. Cancelling gives up: the records are still in Kafka."""
        budget = self._lane.budget
        budget.holders.add(self)
        try:
            resume = await self._in_thread(self._recover)
            start = await earliest() if resume is None else resume
            self.fetch_from = self.position = self.committed = start
            if self._notifier:
                self._notifier.follow(self._writer.slot)
            while await self._next_cut():
                with self._lane.metrics.commit_seconds.labels(self._lane.name).time():
                    commit = await self._in_thread(self._commit, self._cuts[0])
                budget.in_flight -= self._cuts.popleft().memory
                budget.changed.set()
                self.committed = commit.end_offset
                self._lane.metrics.committed(self._lane.name, commit)
                if self._notifier:
                    self._notifier.follow(self._writer.slot)
            if self._notifier:
                await self._notifier.finish()
        except Fenced:
            self.fenced = True
            log.warning("%s: fenced by another worker's commit; dropping what was buffered", self.source)
            self._lane.metrics.fencings.labels(self._lane.name).inc()
        finally:
            self.close()
            self.ended = True
            budget.in_flight -= sum(cut.memory for cut in self._cuts)
            budget.holders.discard(self)
            self._cuts.clear()
            if self._notifier:
                self._notifier.cancel()

    async def _next_cut(self) -> bool:
        # The age limit is looked at only between commits, so a slow store makes larger files, not more.
        while not self._cuts and not self.closing:
            self._wake.clear()
            left = self._buffer.opened_at + self._limits.max_age - time.monotonic() if self._buffer else None
            try:
                async with asyncio.timeout(left):
                    await self._wake.wait()
            except TimeoutError:
                self.cut()
        return bool(self._cuts)

    async def _in_thread(self, work: Callable[..., R], *args: Any) -> R:
        self._store_busy_since = time.monotonic()
        try:
            return await asyncio.to_thread(work, *args)
        finally:
            self._store_busy_since = None

    def _recover(self) -> int | None:
        resume = self._writer.recover()
        if self._notifier:
            self._retry(self._notifier.recover, self._writer.slot)
        return resume

    def _commit(self, cut: Buffer) -> Commit:
        commit, contents = cut.close()
        commit.agent, commit.topic_id = self._lane.name, self._topic_id
        self._writer.commit(commit, contents)
        return commit

    def _retry(self, step: Callable[..., R], /, *args: Any) -> R:
        token = object()

        def note(state: tenacity.RetryCallState) -> None:
            self._lane.metrics.store_errors.labels(self._lane.name).inc()
            if not self._failing and state.outcome:
                log.warning("%s: %s; trying again until it works", self.source, state.outcome.exception())
            self._failing.add(token)

        try:
            return tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(StoreError),
                wait=tenacity.wait_random_exponential(0.1, max=5),
                stop=lambda _: self.ended,
                before_sleep=note,
                reraise=True,
            )(step, *args)
        finally:
            if token in self._failing:
                self._failing.discard(token)
                gc.collect()  # the errors' tracebacks are cycles, and they hold a whole file
