"""Fills one partition's buffer through its agent, and cuts it where a limit says so. No call waits."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress

from inferlog.agents.contract import KafkaRecord, Process, Sink
from inferlog.agents.waiting import Held, Waiting
from inferlog.pipeline.errors import Stop
from inferlog.pipeline.kafka.feed import Bookmark, epochs_before
from inferlog.pipeline.kafka.records import Unread
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.budget import Budget
from inferlog.pipeline.sink.buffer import Buffer, Tally
from inferlog.pipeline.sink.repeats import Repeats
from inferlog.pipeline.store.layout import Source
from inferlog.pipeline.streams import Stream
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal.commit_pb2 import Commit, Epoch
from inferlog.schemas.messages.half import decode_half, is_half
from inferlog.schemas.messages.losses import decode_losses, name_of
from inferlog.schemas.messages.pieces import PIECE

log = logging.getLogger(__name__)
MAX_OPEN_FILES = 4096
_SLICE_SECONDS = 0.1
_REJECT_WINDOW = 1000  # records over which the share of rejects is measured


class Position:
    """How far a partition is read, with all that the next owner needs to go on from there."""

    def __init__(self, last: Commit | None, pair_timeout: float) -> None:
        # None, with no journal, until Kafka has said where the partition begins.
        self.offset = self.began_at = last.end_offset if last else None
        last = last or Commit()
        self.epochs: Sequence[Epoch] = list(last.epochs)
        self._truncations, self._reused_until, self._truncated_from = last.truncations, last.reused_until, 0
        self.waiting = Waiting(int(pair_timeout * 1000))
        self.repeats = Repeats(last, int(pair_timeout * 1000))
        # Halves that wait, and are not fetched again yet: since when, by offset. No commit holds their bytes.
        self._missing = OrderedDict(zip(last.waiting, last.waiting_since_ms, strict=True))
        self._waited, self._lowest_waited = len(last.waiting), min(last.waiting, default=None)

    @property
    def halves(self) -> int:
        """The number of halves that wait, fetched again or not."""
        return len(self.waiting) + len(self._missing)

    @property
    def memory(self) -> int:
        return self.waiting.memory + self.repeats.memory

    @property
    def first_missing(self) -> int | None:
        """The first offset that must be fetched again before reading goes on."""
        offsets = next(iter(self._missing), None), self.repeats.first_wanted
        return min((offset for offset in offsets if offset is not None), default=None)

    def bookmark(self) -> Bookmark:
        return Bookmark(self.offset, epochs_before(self.epochs, self.offset or 0), self.first_missing)

    def restore(self, records: Sequence[KafkaRecord]) -> None:
        """Let the halves among these records wait again, as they did at the last commit."""
        self.repeats.restore(records)
        missing = self._missing
        for record in records:
            if record.offset in missing and is_half(record.headers):
                with suppress(DataError):
                    half = decode_half(record.headers, record.value)
                    self.waiting.hold(Held(record, half, missing.pop(record.offset)))

    def give_up(self, start: int, end: int) -> list[int]:
        """Stop expecting the halves in this range that were not fetched again, and return their offsets."""
        lost = [offset for offset in self._missing if start <= offset < end]
        for offset in lost:
            del self._missing[offset]
        return lost

    def go_back(self, offset: int) -> None:
        assert self.offset is not None
        self.repeats.go_back(offset)
        self._truncations += 1
        self._truncated_from, self._reused_until = self.offset, max(self._reused_until, self.offset)
        self.offset, self.epochs = offset, epochs_before(self.epochs, offset)

    def next_commit(self) -> Commit:
        """Return a commit with the fields that are known when its buffer opens."""
        commit = Commit(start_offset=self.offset, end_offset=self.offset, truncations=self._truncations)
        lowest = commit.start_offset if self._lowest_waited is None else self._lowest_waited
        if lowest < self._reused_until:
            commit.reused_until = self._reused_until
        commit.truncated_from, self._truncated_from = self._truncated_from, 0
        commit.waited = self._waited
        return commit

    def complete(self, commit: Commit) -> None:
        """Add the fields that are known only at the cut: the epochs, the senders and the waiting halves."""
        self.repeats.complete(commit)
        commit.epochs.extend(epochs_before(self.epochs, commit.end_offset))
        halves = sorted(
            [*((held.record.offset, held.since_ms) for held in self.waiting), *self._missing.items()]
        )
        commit.waiting.extend([offset for offset, _ in halves])
        commit.waiting_since_ms.extend([since_ms for _, since_ms in halves])
        self._waited, self._lowest_waited = len(halves), halves[0][0] if halves else None


class RejectLimit:
    """Stops the worker when so much is rejected that a producer must be broken."""

    def __init__(self, max_pct: float | None) -> None:
        self._max_pct = max_pct
        self._read = self._rejected = 0

    def note(self, topic: str, read: int, tally: Tally) -> None:
        if self._max_pct is None:
            return
        self._read += read
        self._rejected += tally.rejected
        if self._read >= _REJECT_WINDOW:
            if 100 * self._rejected > self._max_pct * self._read:
                raise Stop(
                    f"{self._rejected} of the last {self._read} records, the latest from {topic}, "
                    f"were rejected, which is over max_reject_pct = {self._max_pct:g}. "
                    "What is not committed stays in Kafka. "
                    "Mend the producer, then start without the limit to get past these records."
                )
            self._read = self._rejected = 0


class Filler:
    def __init__(
        self,
        stream: Stream,
        source: Source,
        settings: Settings,
        budget: Budget,
        metrics: Metrics,
        reject_limit: RejectLimit,
        on_cut: Callable[[Buffer], None],
        clock: Callable[[], float],
    ) -> None:
        """`on_cut` is called with each cut. `clock` times the agent's slices, in seconds."""
        self.name, self.limits = stream.name, settings.of(stream.name)
        self._stream, self._source, self._settings = stream, source, settings
        self._budget, self._metrics = budget, metrics
        self._reject_limit, self._on_cut = reject_limit, on_cut
        self.buffer: Buffer | None = None
        self.waiting_bytes = 0
        self.process: Process | None = None  # the agent's, from its first batch on
        self._clock, self._warned, self._warned_of_loss = clock, False, False
        self.begin(None)

    def begin(self, last: Commit | None) -> None:
        self.position = Position(last, self._settings.logs.pair_timeout)

    @property
    def open_bytes(self) -> int:
        return self.buffer.memory if self.buffer else 0

    def fill(self, records: Sequence[KafkaRecord], average: int) -> int:
        """Process records until a limit needs checking, and return how many. `average` is their size."""
        buffer, limits = self._open(), self.limits
        room = max(limits.max_bytes - buffer.largest, limits.max_bytes // 16) // average + 1
        room = min(room, MAX_OPEN_FILES - buffer.file_count)
        room = min(room, limits.max_records - buffer.records_kept) if limits.max_records else room
        done = self._run(self._process_new, records[:room])
        self._budget.relieve()
        return done

    def _process_new(self, records: Sequence[KafkaRecord], buffer: Buffer) -> int:
        """Give the agent the records before the first repeat or notice, or else take a run of those."""
        assert self.process
        repeats = self.position.repeats
        scan = repeats.scan(records)
        if scan.size or not records:
            if done := self.process(records[: scan.size], buffer):
                taken = scan if done == scan.size else repeats.scan(records[:done])
                repeats.remember(taken, records[done - 1].timestamp)
            return done
        for done, record in enumerate(records):
            if done and (repeats.scan([record]).size or buffer.clock() > buffer.deadline):
                return done
            if repeats.is_new_notice(record):
                self._take_losses(record, buffer)
            elif PIECE in record.headers:
                buffer.count_pieces(1)
            else:
                buffer.count_repeat(name_of(record.headers, record.value))
        return len(records)

    def _take_losses(self, record: KafkaRecord, buffer: Buffer) -> None:
        try:
            losses = decode_losses(record.value)
        except DataError as error:
            return buffer.reject([record], "", self._stream.reasons[0], str(error), True)
        buffer.commit.loss_notices += 1
        for loss in losses:
            buffer.lose(loss)
        if not self._warned_of_loss:
            self._warned_of_loss = True
            log.error("%s: a sender had to drop messages; `inferlog verify` lists all", self._source)

    def reject(self, unread: Unread) -> None:
        def reject(records: Sequence[KafkaRecord], sink: Sink) -> int:
            sink.reject(records, "", self._stream.reasons[0], unread.why, False)
            return 1

        self._run(reject, [unread.record])

    def skip_to(self, end: int, expired: bool) -> None:
        """Move on over offsets with no records: transaction markers, compacted or `expired` ones."""
        start = self.position.offset
        if start is None or end <= start:
            return
        if expired:
            self._open().expire(start, end)
            log.error(
                "%s: Kafka deleted offsets %d to %d before they were read", self._source, start, end - 1
            )
            self._metrics.expired.labels(self._source.topic).inc(end - start)
        self._open().advance(end, 0)
        self.position.offset = end

    def go_back(self, offset: int) -> None:
        """Resume at `offset` after a truncation. Records that Kafka lost are kept: those calls were made."""
        end = self.position.offset or 0
        log.warning("%s: Kafka's log was cut back from %d to %d; going on there", self._source, end, offset)
        self._metrics.truncations.labels(self._source.topic).inc()
        self.cut()
        self.position.go_back(offset)
        self._open()
        self.lose_halves(offset, end)

    def restore(self, records: Sequence[KafkaRecord]) -> None:
        self.position.restore(records)
        self._count_waiting(self.position.memory)
        self._budget.relieve()

    def lose_halves(self, start: int, end: int) -> None:
        """Record as lost the waiting halves in this range that could not be fetched again."""
        if lost := self.position.give_up(start, end):
            log.error(
                "%s: Kafka no longer has %d halves that waited, from offset %d on",
                self._source,
                len(lost),
                lost[0],
            )
            self._metrics.expired.labels(self._source.topic).inc(len(lost))
            buffer = self._open()
            buffer.commit.lost_halves += len(lost)
            for offset in lost:
                buffer.expire(offset, offset + 1)

    def crowd_out(self, size: int) -> None:
        """Free some of `size` bytes. Halves end before their time only if nothing else helps."""
        waiting, repeats = self.position.waiting, self.position.repeats
        if repeats.memory > waiting.memory:
            repeats.forget_oldest()
        elif waiting.has_ending or not waiting.page_out(size):
            if not waiting.has_ending:
                waiting.crowd_out(size)
            self._run(self._process_new, [])
        self._count_waiting(self.position.memory)

    def cut(self) -> None:
        """Close the buffer, if there is one, and pass it on to be committed."""
        buffer, self.buffer = self.buffer, None
        if buffer:
            self.position.complete(buffer.commit)
            self._budget.open -= buffer.memory
            self._on_cut(buffer)

    def close(self) -> None:
        """Cut the buffer and forget the waiting halves. The next owner fetches them again."""
        self.cut()
        self.position.waiting.clear()
        self._count_waiting(0)

    def _open(self) -> Buffer:
        if self.buffer is None:
            self.buffer = Buffer(
                self._source, self.position.next_commit(), self._settings, self.position.waiting
            )
        return self.buffer

    def _run(
        self, process: Callable[[Sequence[KafkaRecord], Buffer], int], records: Sequence[KafkaRecord]
    ) -> int:
        buffer, position, limits = self._open(), self.position, self.limits
        before, started = buffer.memory, time.perf_counter()
        buffer.clock, buffer.deadline = self._clock, self._clock() + _SLICE_SECONDS
        if done := process(records, buffer):
            position.offset = records[done - 1].offset + 1
            if buffer.oldest_ms is None:
                buffer.oldest_ms = records[0].timestamp
        tally = buffer.advance(position.offset or 0, done)
        self._budget.open += buffer.memory - before
        self._count_waiting(position.memory)
        self._metrics.processed(self.name, tally.outcomes, tally.matches, time.perf_counter() - started)
        self._metrics.written(self.name, tally.shared)
        self._reject_limit.note(self._source.topic, done, tally)
        if position.waiting.crowded_out and not self._warned:
            self._warned = True
            log.warning(
                "%s: too many halves wait, so the oldest end unpaired before their time", self._source
            )
        if (
            buffer.largest >= limits.max_bytes
            or buffer.records_kept >= (limits.max_records or 2**63)
            or buffer.file_count >= MAX_OPEN_FILES
            or len(buffer.tally) >= 2 * MAX_OPEN_FILES
        ):
            self.cut()
        return done

    def _count_waiting(self, size: int) -> None:
        self._budget.waiting += size - self.waiting_bytes
        self.waiting_bytes = size
