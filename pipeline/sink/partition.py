"""The partitions that an agent owns: when each takes records, and when its cuts are committed.

A `Partition` lives until it is revoked, fenced or shed, so no state outlives these. It is shed, which
means that it drops what it holds, when the store keeps refusing it and others need the memory.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from aiokafka import TopicPartition

from inferlog.agents.contract import Process
from inferlog.pipeline.kafka.feed import Bookmark, Delivery, GroupOffset
from inferlog.pipeline.kafka.records import Fetched, Unread
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.sink.budget import Budget
from inferlog.pipeline.sink.committer import Committer
from inferlog.pipeline.sink.filler import Filler
from inferlog.pipeline.sink.writer import Fenced
from inferlog.pipeline.store.layout import Source
from inferlog.pipeline.store.store import StoreError

log = logging.getLogger(__name__)
_MAX_WAITING_CUTS = 2
# The agent's other partitions wait with this one. Past it, its records are fetched again later.
_PATIENCE_SECONDS = 1
_TRIAL_BYTES = 2**18
Spawn = Callable[[Coroutine[Any, Any, None]], "asyncio.Future[Any]"]


class Partition:
    def __init__(
        self,
        source: Source,
        filler: Filler,
        committer: Committer,
        budget: Budget,
        metrics: Metrics,
        on_trial: bool,
    ) -> None:
        """`on_trial` is for a partition that was shed: it reads little until the store takes a commit."""
        self.source, self.filler, self.committer = source, filler, committer
        self._budget, self._metrics, self._on_trial = budget, metrics, on_trial
        self._wake = committer.changed
        self._pause = ExitStack()
        self.paused_at: float | None = None
        # The end of the last batch that was taken whole. Unlike the journal's offset, it is surely Kafka's.
        self.read_to = -1
        self.closing = self.fenced = self.was_shed = False
        self.bookmark: Bookmark | None = None  # None while it takes no records
        self.committed: int | None = None

    @property
    def offset(self) -> int | None:
        return self.filler.position.offset

    @property
    def oldest_ms(self) -> int | None:
        """The Kafka timestamp of the oldest record that is read but not committed."""
        buffers = (*self.committer.cuts, self.filler.buffer)
        return next((b.oldest_ms for b in buffers if b and b.oldest_ms is not None), None)

    async def take(self, fetched: Fetched, process: Process) -> None:
        """Have the agent process a batch in slices."""
        position, bookmark = self.filler.position, self.bookmark
        self.filler.process = process
        if position.offset is None:
            position.offset = position.began_at = fetched.start
        if fetched.jump == "truncated":
            position.waiting.end_from(fetched.end)  # no next owner could fetch these again
            if await self._end_halves(bookmark):
                self.filler.go_back(fetched.end)
                self.bookmark, self.read_to = position.bookmark(), -1
        elif position.first_missing is not None:
            await self._restore(fetched, bookmark)
        elif await self._fill(fetched, bookmark):
            self.read_to = fetched.end
        self._wake.set()  # starts the age timer

    async def _fill(self, fetched: Fetched, bookmark: Bookmark | None) -> bool:
        filler = self.filler
        filler.position.epochs = fetched.epochs
        for piece in fetched.slices():
            if not await self._wait_for_room(bookmark):
                return False
            if isinstance(piece, Unread):
                filler.reject(piece)
                continue
            records, size = piece
            average, done = size // (len(records) or 1) + 1, 0
            while done < len(records):
                if done and not await self._wait_for_room(bookmark):
                    return False
                done += filler.fill(records[done:] if done else records, average)
        if self.bookmark is not bookmark:
            return False
        filler.skip_to(fetched.end, fetched.jump == "expired")
        filler.position.waiting.advance(fetched.caught_up_ms)
        filler.position.repeats.advance(fetched.caught_up_ms)
        return await self._end_halves(bookmark)

    async def _end_halves(self, bookmark: Bookmark | None) -> bool:
        while self.filler.position.waiting.has_ending:
            if not await self._wait_for_room(bookmark):
                return False
            self.filler.fill([], 1)
        return self.bookmark is bookmark

    async def _restore(self, fetched: Fetched, bookmark: Bookmark | None) -> None:
        """Take the halves that the last commit left waiting, and the recent records that may come again."""
        for piece in fetched.slices():
            if not await self._wait_for_room(bookmark):
                return
            if not isinstance(piece, Unread):
                self.filler.restore(piece[0])
        self.filler.position.repeats.restore([], fetched.end)
        self.filler.lose_halves(0, fetched.end)
        if self.bookmark is bookmark and self.filler.position.first_missing != fetched.end:
            self.bookmark = self.filler.position.bookmark()

    async def _wait_for_room(self, bookmark: Bookmark | None) -> bool:
        """Wait for free memory. Return False if batches fetched for `bookmark` are no longer wanted."""
        budget, cuts = self._budget, self.committer.cuts
        if self._on_trial and (cuts or self.filler.open_bytes > _TRIAL_BYTES) and self.bookmark is bookmark:
            self.filler.cut()
            self._pause_fetching()
        await asyncio.sleep(0)  # heartbeats and the next fetch must get to run
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.bookmark is bookmark and ((behind := len(cuts) > _MAX_WAITING_CUTS) or budget.spent):
            if cuts and (behind or self.committer.store_failing) and time.monotonic() > deadline:
                self._pause_fetching()
                break
            if not behind and not self.committer.store_failing:
                budget.shed()
            budget.changed.clear()
            with self._metrics.waiting_for_store(self.filler.name), suppress(TimeoutError):
                await asyncio.wait_for(budget.changed.wait(), _PATIENCE_SECONDS / 4)
        return self.bookmark is bookmark

    def _pause_fetching(self) -> None:
        """Stop fetching until the cuts are committed."""
        self.bookmark, self.paused_at = None, time.monotonic()
        self._pause.enter_context(self._metrics.waiting_for_store(self.filler.name))

    def is_committed_through(self, offset: int) -> bool:
        """Return whether no buffer or cut still holds a record from before `offset`."""
        buffers = (*self.committer.cuts, self.filler.buffer)
        return not any(b and (b.commit.start_offset < offset or b.commit.truncated_from) for b in buffers)

    def shed(self, after_seconds: float) -> None:
        """Drop all that is held and close, if the store has refused this partition for so long."""
        if self.committer.failing_seconds > after_seconds and self.committer.cuts and not self._on_trial:
            self.was_shed = True
            self.close()
            self.committer.give_up()

    def close(self) -> None:
        """Take nothing more. `run` ends once what is buffered is committed."""
        self.closing, self.bookmark = True, None
        self.filler.close()
        self._wake.set()

    async def run(self, group_offset: Awaitable[int | None]) -> None:
        """Recover, then have each cut committed. Cancelling gives up: the records are still in Kafka."""
        self._budget.holders[self.filler] = self.shed
        try:
            await self.committer.recover()
            self.filler.begin(self.committer.last)
            self._resume()
            await self._check_group_offset(group_offset)
            while await self._next_cut():
                self.committed = (await self.committer.commit_next()).end_offset
                self._on_trial = False
                if self.paused_at and not self.committer.cuts:
                    self._resume()
            await self.committer.finish()
        except Fenced:
            self.fenced = True
            log.warning("%s: fenced by another worker's commit; dropping what was buffered", self.source)
            self._metrics.fencings.labels(self.filler.name).inc()
        except StoreError:
            log.warning("%s: its records are read again later, since others need the memory", self.source)
        finally:
            self.close()
            self._pause.close()
            self.committer.close()
            del self._budget.holders[self.filler]

    def _resume(self) -> None:
        self._pause.close()
        self.bookmark, self.paused_at = None if self.closing else self.filler.position.bookmark(), None

    async def _check_group_offset(self, group_offset: Awaitable[int | None]) -> None:
        """Look for deleted segments if the group's offset is ahead of the journal's, which it follows."""
        last = self.committer.last
        while self.offset is None and not self.closing:
            self._wake.clear()
            await self._wake.wait()
        start = self.filler.position.began_at
        if start is not None and (ahead := await group_offset or 0) > start:
            await self.committer.check_for_lost_commits()
            if last is None:
                log.warning(
                    "%s: the group has read up to offset %d, but this store has no journal or file of it; "
                    "starting at offset %d. Is it the right store?",
                    *(self.source, ahead, start),
                )
        self.committed = start

    async def _next_cut(self) -> bool:
        # The age limit is looked at only between commits, so a slow store makes larger files, not more.
        while not self.committer.cuts and not self.closing:
            self._wake.clear()
            buffer = self.filler.buffer
            left = buffer.opened_at + self.filler.limits.max_age - time.monotonic() if buffer else None
            try:
                async with asyncio.timeout(left):
                    await self._wake.wait()
            except TimeoutError:
                self.filler.cut()
        return bool(self.committer.cuts)


class PartitionSinks:
    """All the partitions of one agent. The transport reads their bookmarks, and the agent fills them."""

    def __init__(
        self,
        name: str,
        new_partition: Callable[[TopicPartition, bool], Partition],
        metrics: Metrics,
        spawn: Spawn,
    ) -> None:
        self._name, self._new_partition, self._metrics, self._spawn = name, new_partition, metrics, spawn
        self.partitions: dict[TopicPartition, Partition] = {}
        self.left_some = False  # at the last release
        self._final: dict[TopicPartition, int] = {}
        self._tasks: list[asyncio.Future[Any]] = []
        self._owning = False

    def assign(self, keys: Collection[TopicPartition], group_offset: GroupOffset) -> None:
        self._metrics.rebalances.labels(self._name).inc()
        log.info("%s: assigned %d partitions", self._name, len(keys))
        self._owning, self._final = True, {}
        self._tasks = [self._spawn(self._own(key, group_offset)) for key in keys]

    async def _own(self, key: TopicPartition, group_offset: GroupOffset) -> None:
        on_trial, offset = False, asyncio.ensure_future(group_offset(key))
        while self._owning:
            partition = self.partitions[key] = self._new_partition(key, on_trial)
            await partition.run(offset)
            on_trial = partition.was_shed

    def bookmarks(self) -> Mapping[TopicPartition, Bookmark]:
        return {key: one.bookmark for key, one in self.partitions.items() if one.bookmark}

    def committed(self) -> Mapping[TopicPartition, int]:
        found = {key: one.committed for key, one in self.partitions.items() if one.committed is not None}
        return self._final | found

    async def fill(self, batch: Delivery, process: Process) -> None:
        partition = self.partitions.get(batch.key)
        if partition and partition.bookmark is batch.bookmark:
            try:
                await partition.take(batch.fetched, process)
            except Exception:
                self.abandon()  # its buffer may hold a part of a slice
                raise

    async def release(self, seconds: float) -> None:
        self._owning = False
        partitions = list(self.partitions.values())
        for partition in partitions:
            partition.close()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)
        if slow := [str(one.source) for one in partitions if one.committer.cuts]:
            log.warning(
                "the store was too slow for %s; the next owner reads those records again", ", ".join(slow)
            )
        self.left_some = bool(slow) or any(one.was_shed for one in partitions)
        self._final = dict(self.committed())
        self.abandon()

    def abandon(self) -> None:
        """Drop all that is not committed, and commit nothing more."""
        self._owning = False
        for partition in self.partitions.values():
            partition.close()
        for task in self._tasks:
            task.cancel()
        self._tasks, self.partitions = [], {}
