"""The threads that move each topic's outbox to Kafka. They outlast outages, forks and the process's exit."""

import asyncio
import atexit
import logging
import math
import multiprocessing.util
import os
import random
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from aiokafka.errors import MessageSizeTooLargeError, RecordListTooLargeError

from .backlog import Backlog
from .connection import Connection, Loop, Refused, connected, describe
from .outbox import REASONS, Batch, Outbox, Record, Stats
from .pieces import MAX_WHOLE_BYTES, PIECE_BYTES, cut
from .spool import SpoolSettings
from .spooling import SpoolingOutbox

_log = logging.getLogger("inferlog_client")
_WARNING_INTERVAL_SECONDS = 60
_DROP_EXPLANATIONS = {
    "queue_full": "Kafka is away or too slow, and the spool is full",
    "closed": "the client is closed",
    "unsent": "Kafka had not confirmed them at the end, and they were not in the spool",
}
_this_thread = threading.local()
# The thread polls, which spares callers from waking it and gathers their messages into batches.
_TICK_SECONDS = 0.05
# Building a batch holds the GIL. At this size it takes under a millisecond.
_BATCH_BYTES = 256 * 2**10
_MAX_BACKOFF_SECONDS = 2.0
_WARN_AFTER_SECONDS = 5.0
# aiokafka retries only the brokers it knows. Starting again finds a cluster that has moved.
_RECONNECT_AFTER_SECONDS = 120.0
_REMEMBER_REFUSAL_SECONDS = 60.0
_TOO_LARGE = (MessageSizeTooLargeError, RecordListTooLargeError)
_STOP_SECONDS = 1.0
_Key = tuple[int, int, str]  # the process id, the count of forks and the topic
# The process id alone could come round again. The count alone misses a fork made in C, as uWSGI's is.
_forks = 0
AnyOutbox = TypeVar("AnyOutbox", bound=Outbox)


class SenderLog:
    """Logs each kind of warning about one topic at most once a minute."""

    def __init__(self, topic: str, outbox: Outbox, clock: Callable[[], float] = time.monotonic) -> None:
        self._topic, self._outbox, self._clock = topic, outbox, clock
        self._warned_at: dict[str, float] = {}
        self._reported: dict[str, int] = {}
        # What last went wrong, until a message gets through.
        self.cause = ""
        self._has_warned = False

    def note(self, cause: str) -> None:
        """Remember what went wrong, for the next warning."""
        self.cause = cause

    def note_success(self) -> None:
        self.cause = ""
        if self._has_warned:  # else the log's last word would be that nothing gets through
            self._has_warned = False
            _log.info("sending to %s works again", self._topic)

    def report_drops(self, *, final: bool = False) -> None:
        if (trouble := self._outbox.disk_trouble) and self._is_due("disk"):
            _log.warning("can't write the spool for %s, so messages wait in memory: %s", self._topic, trouble)
        for reason, total in self._outbox.stats().dropped.items():
            new = total - self._reported.get(reason, 0)
            if new > 0 and (final or self._is_due(reason)):
                self._reported[reason] = total
                why = self._outbox.details.get(reason) or _DROP_EXPLANATIONS.get(reason)
                if reason in ("queue_full", "unsent") and self.cause:
                    why = f"{why} ({self.cause})"
                _log.warning("dropped %d message(s) for %s as %s: %s", new, self._topic, reason, why)

    def report_trouble(self, fallback: str) -> None:
        self.cause = self.cause or fallback
        if self._is_due("trouble"):
            self._has_warned = True
            _log.warning("can't send to %s, and will keep trying: %s", self._topic, self.cause)

    def _is_due(self, subject: str) -> bool:
        now = self._clock()
        if now - self._warned_at.get(subject, -math.inf) < _WARNING_INTERVAL_SECONDS:
            return False
        self._warned_at[subject] = now
        return True


def quiet_aiokafka() -> None:
    """Silence aiokafka in this thread. It logs an error for every retry, and payloads at debug level."""
    _this_thread.is_ours = True
    # There is no local means: a producer takes no logger, and writes to those of aiokafka's modules.
    for name in ("", ".conn", ".cluster", ".producer.producer", ".producer.sender"):
        logging.getLogger(f"aiokafka{name}").addFilter(_outside_our_threads)


def _outside_our_threads(_: logging.LogRecord) -> bool:
    return not hasattr(_this_thread, "is_ours")


class Sender(Generic[AnyOutbox]):
    """Sends what is put into its outbox, and connects again after any failure.

    A new connection sends unconfirmed batches again, which a worker knows by their stamps. For records that
    have none, `give_up_seconds` ends it at the first failure or after so long a silence, and sets `failure`.
    """

    def __init__(
        self,
        topic: str,
        options: dict[str, Any],
        outbox: AnyOutbox,
        give_up_seconds: float | None = None,
        cuts: bool = False,
    ) -> None:
        """With `cuts`, a large record goes in pieces. Only the logs agent puts those together again."""
        self._cuts = cuts
        self.outbox, self._give_up_seconds = outbox, give_up_seconds
        self.has_connected = False
        self.failure: str | None = None
        self.log = SenderLog(topic, self.outbox)
        # Seeded here, so that neither a fork nor random.seed() can repeat an id.
        self.random = random.Random()
        self._topic, self._options = topic, options
        self._batch_bytes = _BATCH_BYTES
        self._refused_bytes, self._refused_until = math.inf, 0.0
        self._stopping = False
        self._wake: Callable[[], object] = lambda: None
        self._thread = threading.Thread(target=self._run, name=f"inferlog-client {topic}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def hurry(self) -> None:
        """Send without waiting for the next tick, for a caller that awaits Kafka's answer."""
        with suppress(RuntimeError):  # between two connections, the loop is closed
            self._wake()

    def flush(self, accepted: int, deadline: float) -> bool:
        """Wait until the records below `accepted` and all adopted ones are settled, or return False."""
        while self.outbox.settled < accepted or len(self.outbox.with_adopted()) > 1:
            if time.monotonic() >= deadline or not self._thread.is_alive():
                return False
            time.sleep(0.002)
        return True

    def stop(self) -> None:
        self._stopping = True

    def finish(self, deadline: float) -> None:
        """After `stop`, wait for the thread until the deadline, and abandon what is left."""
        if self._thread.is_alive():
            self._thread.join(max(0, deadline - time.monotonic()))
        self.outbox.abandon()
        self.log.report_drops(final=True)
        if left := self.outbox.stats().queued:
            _log.warning("%d message(s) for %s stay in the spool, for the next process", left, self._topic)

    def _run(self) -> None:
        quiet_aiokafka()
        backoff = 0.0
        while not self._stopping:
            sent = self.outbox.stats().sent
            try:
                with asyncio.Runner(loop_factory=Loop) as runner:
                    runner.run(self._one_connection())
            except Exception as error:
                if self._give_up_seconds:
                    self.failure = self.log.cause or describe(error)
                    return
                if not isinstance(error, Refused):
                    self.log.report_trouble(describe(error))
                backoff = backoff * 2 if self.outbox.stats().sent == sent else 0
                backoff = min(backoff + _TICK_SECONDS, _MAX_BACKOFF_SECONDS)
                resume = time.monotonic() + backoff * self.random.uniform(0.5, 1)
                while not self._stopping and time.monotonic() < resume:
                    self._tend()
                    time.sleep(_TICK_SECONDS)

    def _tend(self) -> None:
        self.outbox.tend()
        self.log.report_drops()

    def _progress(self) -> list[int]:
        return [outbox.settled for outbox in self.outbox.with_adopted()]

    async def _one_connection(self) -> None:
        pump = asyncio.create_task(self._pump())
        settled, since = self._progress(), time.monotonic()
        while not (self._stopping or pump.done()):
            await asyncio.wait([pump], timeout=_TICK_SECONDS)
            self._tend()
            is_idle = all(outbox.settled >= outbox.accepted for outbox in self.outbox.with_adopted())
            if self._progress() != settled or (is_idle and self.has_connected):
                settled, since = self._progress(), time.monotonic()
            elif self._give_up_seconds and time.monotonic() - since > self._give_up_seconds:
                raise TimeoutError("Kafka does not answer")
            elif time.monotonic() - since > _RECONNECT_AFTER_SECONDS:
                break
            elif time.monotonic() - since > _WARN_AFTER_SECONDS:
                self.log.report_trouble("Kafka does not answer")
        pump.cancel()
        await asyncio.wait([pump], timeout=1)
        if pump.done() and not pump.cancelled():
            pump.result()

    async def _pump(self) -> None:
        """Send batches until one fails. That leaves a gap in sequence numbers, so the producer is spent."""
        loop, hurried = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: hurried.is_set() or loop.call_soon_threadsafe(hurried.set)

        def wake(_: object) -> None:
            hurried.set()

        async with connected(self._options, self._topic, self.log.note) as connection:
            self.has_connected = True
            # One batch per partition, so that a slow or dead partition holds up no more than that.
            in_flight: dict[int, asyncio.Task[None]] = {}
            while not any(task.done() and task.exception() for task in in_flight.values()):
                hurried.clear()
                in_flight = {partition: task for partition, task in in_flight.items() if not task.done()}
                led, count = connection.partitions()
                outboxes = self.outbox.with_adopted()
                has_shrunk = connection.has_shrunk(any(one.missing_partitions(count) for one in outboxes))
                for outbox in self.random.sample(outboxes, len(outboxes)):
                    idle = list(led - in_flight.keys())
                    self.random.shuffle(idle)
                    for partition, batch in outbox.take(idle, led, count, self._batch_bytes, has_shrunk):
                        sending = self._send(connection, outbox, batch, partition)
                        in_flight[partition] = asyncio.create_task(sending)
                if any(outbox.has_waiting() for outbox in outboxes):
                    for task in in_flight.values():
                        task.remove_done_callback(wake)  # so that a stuck one doesn't collect them
                        task.add_done_callback(wake)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_SECONDS):
                        await hurried.wait()
            # The others finish on this producer: a new one couldn't repeat them without duplicates.
            for error in await asyncio.gather(*in_flight.values(), return_exceptions=True):
                if error and not isinstance(error, _TOO_LARGE):
                    self.log.note(describe(error))
                    raise error

    async def _send(self, connection: Connection, outbox: Outbox, batch: Batch, partition: int) -> None:
        if self._is_known_too_large(batch):
            outbox.too_large(batch)
            return
        try:
            for records in self._requests(batch):
                await connection.send(records, partition)
        except _TOO_LARGE:
            self._learn_size_limit(outbox, batch)
            raise
        except Refused as refusal:
            outbox.details["refused"] = str(refusal)
            outbox.settle(batch, dropped_as="refused")
            raise
        except BaseException:
            outbox.give_back(batch)
            raise
        outbox.settle(batch)
        self.log.note_success()

    def _requests(self, batch: Batch) -> Iterable[list[Record]]:
        """Return the records of each request that the batch takes. A large record is alone in its batch."""
        first = batch.records[0]
        if not self._cuts or len(first.value) <= MAX_WHOLE_BYTES:
            return [batch.records]
        pieces = cut(first.key, first.value, first.headers)
        return ([Record(*piece, timestamp_ms=first.timestamp_ms)] for piece in pieces)

    def _learn_size_limit(self, outbox: Outbox, batch: Batch) -> None:
        self._batch_bytes = min(self._batch_bytes, batch.size // 2)
        if len(batch.records) > 1:
            outbox.give_back(batch)
            return
        # Each refusal costs a new producer, so a run of such messages would starve the others.
        self._refused_bytes = self._request_bytes(batch)
        self._refused_until = time.monotonic() + _REMEMBER_REFUSAL_SECONDS
        size = len(batch.records[0].value)
        outbox.details["too_large"] = f"Kafka refused {size} bytes; see the topic's max.message.bytes"
        outbox.too_large(batch)

    def _is_known_too_large(self, batch: Batch) -> bool:
        """Return whether Kafka lately refused a message of this size. Such a one is alone in its batch."""
        return self._request_bytes(batch) >= self._refused_bytes and time.monotonic() < self._refused_until

    def _request_bytes(self, batch: Batch) -> int:
        first = batch.records[0]
        return PIECE_BYTES if self._cuts and len(first.value) > MAX_WHOLE_BYTES else first.size


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


class Senders:
    """Holds a sender for each topic, so that trouble with one topic never holds up another.

    A forked child never touches its parent's senders, whose locks may be held and whose messages the parent
    will send. It does keep them, since collecting them would close connections that the parent is using.
    """

    def __init__(
        self,
        options: dict[str, Any],
        max_queue_bytes: int,
        exit_timeout: float,
        spool: SpoolSettings,
        tells_of_losses: bool = True,
        events_topic: str | None = None,
    ) -> None:
        """Large records for `events_topic` go in pieces."""
        self._events_topic = events_topic
        # The largest body that may wait, so that a few of them leave room for all else.
        in_memory = max_queue_bytes // 4
        self.max_body_bytes = (
            max(min(in_memory, MAX_WHOLE_BYTES), spool.max_bytes // 4) if spool.root else in_memory
        )
        self._options, self.max_queue_bytes, self.exit_timeout = options, max_queue_bytes, exit_timeout
        self._spool, self._tells_of_losses = spool, tells_of_losses
        self._senders: dict[_Key, Sender[SpoolingOutbox]] = {}
        self._closed_in: tuple[int, int] | None = None

    def get(self, topic: str) -> Sender[SpoolingOutbox]:
        """Return this process's sender for the topic, and start it if it is new."""
        key = (os.getpid(), _forks, topic)
        return self._senders.get(key) or self._start(key, self._new_outbox(topic))

    def resume(self, topic: str) -> None:
        """Start the topic's sender now if a dead process has left messages for it. Call this before `get`."""
        (outbox := self._new_outbox(topic)).adopt()
        if len(outbox.with_adopted()) > 1:
            self._start((os.getpid(), _forks, topic), outbox)

    @property
    def closed(self) -> bool:
        return self._closed_in is not None and self._closed_in == (os.getpid(), _forks)

    @property
    def has_disk_trouble(self) -> bool:
        return any(sender.outbox.disk_trouble for sender in self._ours())

    def _new_outbox(self, topic: str) -> SpoolingOutbox:
        folder = self._spool.folder(self._options["bootstrap_servers"], topic)
        backlog = Backlog(folder, self._spool.max_bytes, self.max_queue_bytes)
        outbox = SpoolingOutbox(backlog, self.max_queue_bytes, self._tells_of_losses)
        if self.closed:
            outbox.abandon()
        return outbox

    def _start(self, key: _Key, outbox: SpoolingOutbox) -> Sender[SpoolingOutbox]:
        new = Sender(key[2], self._options, outbox, cuts=key[2] == self._events_topic)
        # setdefault picks one winner among threads, with no lock that a fork could find held.
        sender = self._senders.setdefault(key, new)
        if sender is new and not self.closed:
            atexit.register(self._at_exit)
            # A process that multiprocessing forked runs these, and no atexit handlers.
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)
            try:
                sender.start()
            except RuntimeError as error:
                sender.log.report_trouble(f"the sending thread did not start, and will not: {error}")
        return sender

    def _ours(self) -> list[Sender[SpoolingOutbox]]:
        process = (os.getpid(), _forks)
        return [sender for key, sender in self._senders.copy().items() if key[:2] == process]

    def flush(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        for sender in self._ours():
            sender.outbox.tell_of_losses()
        goals = [(sender, sender.outbox.accepted) for sender in self._ours()]
        return all(sender.flush(accepted, deadline) for sender, accepted in goals)

    def close(self, timeout: float) -> bool:
        self._closed_in = (os.getpid(), _forks)
        deadline = time.monotonic() + timeout
        if self.flush(timeout):
            self.flush(deadline - time.monotonic())  # for a notice of what Kafka refused meanwhile
        senders, deadline = self._ours(), time.monotonic() + _STOP_SECONDS
        for sender in senders:
            sender.stop()
        for sender in senders:
            sender.finish(deadline)
        stats = self.stats()
        return not (stats.queued or stats.dropped["unsent"])

    def _at_exit(self) -> None:
        if not self.closed:
            self.close(self.exit_timeout)

    def stats(self) -> Stats:
        parts = [sender.outbox.stats() for sender in self._ours()]
        return Stats(
            sent=sum(part.sent for part in parts),
            sampled_out=sum(part.sampled_out for part in parts),
            queued=sum(part.queued for part in parts),
            queued_bytes=sum(part.queued_bytes for part in parts),
            dropped={reason: sum(part.dropped[reason] for part in parts) for reason in REASONS},
        )
