"""One turn at one partition: what goes into its buffer, and when that is cut.

An instance lives from an assignment until it is revoked, fenced or shed, so no state outlives these.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Sequence
from contextlib import ExitStack, suppress

from inferlog.agents.contract import KafkaRecord, Process, Sink
from inferlog.pipeline.kafka.fetched import Fetched
from inferlog.pipeline.kafka.reader import Bookmark
from inferlog.pipeline.kafka.records import Unread
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.budget import Budget
from inferlog.pipeline.sink.buffer import Buffer
from inferlog.pipeline.sink.committer import Committer
from inferlog.pipeline.sink.place import Place
from inferlog.pipeline.sink.reject_limit import RejectLimit
from inferlog.pipeline.sink.writer import Fenced
from inferlog.pipeline.store.layout import Source
from inferlog.pipeline.store.store import StoreError
from inferlog.pipeline.streams import Stream

log = logging.getLogger(__name__)
MAX_OPEN_FILES = 4096
_MAX_WAITING_CUTS = 2
# The agent's other partitions wait with this one. Past it, its records are fetched again later.
_PATIENCE_SECONDS = 1
_TRIAL_BYTES = 2**18


class Partition:
    def __init__(
        self,
        stream: Stream,
        source: Source,
        settings: Settings,
        committer: Committer,
        budget: Budget,
        metrics: Metrics,
        reject_limit: RejectLimit,
        on_trial: bool = False,
    ) -> None:
        """On trial, after it was shed, it holds little until the store has taken a commit."""
        self.source, self.committer = source, committer
        self._stream, self._settings, self._limits = stream, settings, settings.of(stream.name)
        self._budget, self._metrics, self._reject_limit = budget, metrics, reject_limit
        self._on_trial = on_trial
        self._buffer: Buffer | None = None
        self._place = Place(None)
        self._wake = asyncio.Event()
        self._pause = ExitStack()
        self.paused_at: float | None = None
        self.confirmed = False  # by Kafka, that its log still holds the position
        self.closing = self.fenced = self.was_shed = False
        self.bookmark: Bookmark | None = None  # None while it takes no records
        self.committed: int | None = None

    @property
    def position(self) -> int | None:
        return self._place.offset

    @property
    def open_bytes(self) -> int:
        return self._buffer.memory if self._buffer else 0

    @property
    def oldest_ms(self) -> int | None:
        """The Kafka timestamp of the oldest record that is read but not committed."""
        buffers = (*self.committer.cuts, self._buffer)
        return next((b.oldest_ms for b in buffers if b and b.oldest_ms is not None), None)

    async def take(self, fetched: Fetched, process: Process) -> None:
        """Have the agent process a batch in slices, and cut where a limit says so."""
        place, bookmark = self._place, self.bookmark
        if place.offset is None:
            place.offset = place.began_at = fetched.start
            self._wake.set()
        if fetched.jump == "truncated":
            return self._go_back(fetched.end)
        place.epochs, self.confirmed = fetched.epochs, True
        for piece in fetched.slices():
            if not await self._wait_for_room(bookmark):
                return
            if isinstance(piece, Unread):
                self._process([piece.record], self._rejecting(piece.why))
                continue
            records, size = piece
            average, done = size // (len(records) or 1) + 1, 0
            while done < len(records):
                if done and not await self._wait_for_room(bookmark):
                    return
                done += self._process(records[done : done + self._room(average)], process)
        if fetched.end > place.offset:  # transaction markers, or a gap
            if fetched.jump == "expired":
                lost = self._open().expire(fetched.end)
                log.error(
                    "%s: Kafka deleted offsets %d to %d before they were read", self.source, lost[0], lost[-1]
                )
                self._metrics.expired.labels(self.source.topic).inc(len(lost))
            self._open().advance(fetched.end, 0)
            place.offset = fetched.end

    def _rejecting(self, why: str) -> Process:
        def reject(records: Sequence[KafkaRecord], sink: Sink) -> int:
            sink.reject(records[0], "", self._stream.reasons[0], why, False)
            return 1

        return reject

    def _go_back(self, offset: int) -> None:
        """What was read and has left Kafka is kept: those calls were made."""
        log.warning(
            "%s: Kafka's log was cut back from %s to %d; going on there", self.source, self.position, offset
        )
        self._metrics.truncations.labels(self.source.topic).inc()
        self.cut()
        self._place.go_back(offset)
        self._open()
        self.bookmark = self._place.bookmark()

    def _open(self) -> Buffer:
        if self._buffer is None:
            self._buffer = Buffer(self.source, self._place.next_commit(), self._settings)
            self._wake.set()  # starts the age timer
        return self._buffer

    async def _wait_for_room(self, bookmark: Bookmark | None) -> bool:
        """False once the rest of a batch for this bookmark is no longer wanted."""
        budget, cuts = self._budget, self.committer.cuts
        await asyncio.sleep(0)  # heartbeats and the next fetch need a turn
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.bookmark is bookmark and ((behind := len(cuts) > _MAX_WAITING_CUTS) or budget.spent):
            if cuts and (behind or self.committer.store_failing) and time.monotonic() > deadline:
                self._take_a_pause()
                break
            if not behind and not self.committer.store_failing:
                budget.shed()
            budget.changed.clear()
            with self._metrics.waiting_for_store(self._stream.name), suppress(TimeoutError):
                await asyncio.wait_for(budget.changed.wait(), _PATIENCE_SECONDS / 4)
        return self.bookmark is bookmark

    def _take_a_pause(self) -> None:
        """Until its cuts are committed."""
        self.bookmark, self.paused_at = None, time.monotonic()
        self._pause.enter_context(self._metrics.waiting_for_store(self._stream.name))

    def _room(self, average: int) -> int:
        """How many records may come before a limit has to be looked at again."""
        buffer, limits = self._open(), self._limits
        room = max(limits.max_bytes - buffer.largest, limits.max_bytes // 16) // average + 1
        room = min(room, MAX_OPEN_FILES - len(buffer.files))
        return min(room, limits.max_records - buffer.records_kept) if limits.max_records else room

    def _process(self, records: Sequence[KafkaRecord], process: Process) -> int:
        buffer = self._open()
        before, started = buffer.memory, time.perf_counter()
        done = process(records, buffer)
        self._place.offset = records[done - 1].offset + 1
        tally = buffer.advance(self._place.offset, done)
        if buffer.oldest_ms is None:
            buffer.oldest_ms = records[0].timestamp
        self._budget.open += buffer.memory - before
        self._metrics.processed(self._stream.name, tally, time.perf_counter() - started)
        self._reject_limit.note(self.source.topic, done, tally)
        if self._on_trial and buffer.memory > _TRIAL_BYTES:
            self.cut()
            self._take_a_pause()
        elif (
            buffer.largest >= self._limits.max_bytes
            or buffer.records_kept == self._limits.max_records
            or len(buffer.files) >= MAX_OPEN_FILES
            or len(buffer.tally) >= 2 * MAX_OPEN_FILES
        ):
            self.cut()
        self._budget.relieve()
        return done

    def cut(self) -> None:
        buffer, self._buffer = self._buffer, None
        if buffer:
            self._place.sign(buffer.commit)
            self._budget.open -= buffer.memory
            self.committer.add(buffer)
            self._wake.set()

    def is_committed_through(self, offset: int) -> bool:
        buffers = (*self.committer.cuts, self._buffer)
        return not any(b and (b.commit.start_offset < offset or b.commit.truncated_from) for b in buffers)

    def shed(self, after_seconds: float) -> None:
        """If the store has refused it for so long, end the turn, so that others can have its memory."""
        if self.committer.failing_seconds > after_seconds and self.committer.cuts and not self._on_trial:
            self.was_shed = True
            self.close()
            self.committer.give_up()

    def close(self) -> None:
        """Take nothing more. `run` ends once what is buffered is committed."""
        self.closing, self.bookmark = True, None
        self.cut()
        self._wake.set()

    async def run(self, group_offset: Awaitable[int | None]) -> None:
        """Recover, then have each cut committed. Cancelling gives up: the records are still in Kafka."""
        self._budget.holders.add(self)
        try:
            await self.committer.recover()
            self._place = Place(self.committer.last)
            self._resume()
            await self._compare(group_offset)
            while await self._next_cut():
                self.committed = (await self.committer.commit_next()).end_offset
                self._on_trial = False
                if self.paused_at and not self.committer.cuts:
                    self._resume()
            await self.committer.finish()
        except Fenced:
            self.fenced = True
            log.warning("%s: fenced by another worker's commit; dropping what was buffered", self.source)
            self._metrics.fencings.labels(self._stream.name).inc()
        except StoreError:
            log.warning("%s: its records are read again later, since others need the memory", self.source)
        finally:
            self.close()
            self._pause.close()
            self.committer.close()
            self._budget.holders.discard(self)

    def _resume(self) -> None:
        self._pause.close()
        self.bookmark, self.paused_at = None if self.closing else self._place.bookmark(), None

    async def _compare(self, group_offset: Awaitable[int | None]) -> None:
        """The group's offset follows the journal's. Where it is ahead, segments may have been deleted."""
        last = self.committer.last
        while self.position is None and not self.closing:
            self._wake.clear()
            await self._wake.wait()
        start = self._place.began_at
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
            left = self._buffer.opened_at + self._limits.max_age - time.monotonic() if self._buffer else None
            try:
                async with asyncio.timeout(left):
                    await self._wake.wait()
            except TimeoutError:
                self.cut()
        return bool(self.committer.cuts)
