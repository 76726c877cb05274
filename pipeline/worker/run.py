"""Puts a worker together, and runs it until a signal, the end of a drain or a failure."""

import asyncio
import gc
import logging
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from importlib import import_module
from weakref import WeakSet

from aiokafka import TopicPartition

from inferlog.pipeline.admin.erasure.cut_filter import CutFilter
from inferlog.pipeline.admin.erasure.erased import ErasureLog
from inferlog.pipeline.allocator import reuse_blocks_up_to
from inferlog.pipeline.catalog.catalog import Catalog, Journal
from inferlog.pipeline.catalog.safeguards import Orphans, TopicGone, claim_topic
from inferlog.pipeline.errors import SetupError, Stop
from inferlog.pipeline.kafka.connection import explain_group_refusal, report_stray_error, why_unreadable
from inferlog.pipeline.kafka.transport import App, Consumer
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.observe.progress import progress
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.advice import TinyFiles
from inferlog.pipeline.sink.budget import Budget
from inferlog.pipeline.sink.committer import Committer
from inferlog.pipeline.sink.filler import Filler, RejectLimit
from inferlog.pipeline.sink.notices import Notifier, Receiver, open_receiver
from inferlog.pipeline.sink.partition import Partition, PartitionSinks
from inferlog.pipeline.store.layout import MAX_FILE_NAME, SHARED_SUFFIX, STAGING, Source
from inferlog.pipeline.store.store import Store, StoreError, open_store
from inferlog.pipeline.streams import LABELS, LOGS, STREAMS, Stream
from inferlog.pipeline.worker.health import AgentHealth, SinkHealth, serve_health
from inferlog.pipeline.worker.intake import Intake
from inferlog.schemas.journal.commit_pb2 import Commit

log = logging.getLogger(__name__)
_FETCH_SECONDS = 0.5  # a call that was sent just before its label may be fetched that much later


class StreamFactory:
    """Holds what a worker's streams share, such as the memory budget, and builds their parts."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        receiver: Receiver | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.clock = clock
        self.settings, self.store, self.receiver = settings, store, receiver
        self.budget, self.metrics = Budget(settings.memory), Metrics()
        self._orphans = Orphans(Catalog(store))
        self._tiny_files = TinyFiles(settings.logs)
        self._reject_limits = {name: RejectLimit(settings.max_reject_pct) for name in STREAMS}
        self.erasures = ErasureLog(store, settings.read_hmac_key(if_given=True))
        self._of_logs: WeakSet[Partition] = WeakSet()

    def app(self, stream: Stream, on_crash: Callable[[BaseException], None]) -> tuple[App, PartitionSinks]:
        """Return a stream's Faust app, not yet started, and the sinks that its agent fills."""
        settings, topics = self.settings, self.settings.of(stream.name).topics
        app = App(settings.group_of(stream.name), on_crash)

        def new_partition(key: TopicPartition, on_trial: bool) -> Partition:
            return self.partition(stream, key, app.kafka.topic_ids[key.topic], on_trial)

        sinks = PartitionSinks(stream.name, new_partition, self.metrics, app.kafka.add_future)
        app.kafka.set_up(stream.name, settings, topics, sinks, self.budget.fetch_bytes)
        import_module(stream.agent_module).add_agent(app, topics, settings, sinks)
        return app, sinks

    def partition(self, stream: Stream, key: TopicPartition, topic_id: str, on_trial: bool) -> Partition:
        source, budget, metrics = self.settings.source(*key), self.budget, self.metrics
        notifier = Notifier(self.store, source, self.receiver, metrics) if self.receiver else None
        template = Commit(agent=stream.name, topic_id=topic_id)
        erasing = CutFilter(self.erasures), self._wait_for_erased_calls if stream is LABELS else None
        committer = Committer(
            template, source, self.store, self._orphans, budget, metrics, self._tiny_files, notifier, *erasing
        )
        limit = self._reject_limits[stream.name]
        filler = Filler(stream, source, self.settings, budget, metrics, limit, committer.add, self.clock)
        partition = Partition(source, filler, committer, budget, metrics, on_trial)
        if stream is LOGS:
            self._of_logs.add(partition)
        return partition

    async def _wait_for_erased_calls(self) -> None:
        """Wait for the commit of the calls read so far, which records the ids of those that are kept out."""
        if not self.erasures.erasures:
            return
        await asyncio.sleep(_FETCH_SECONDS)
        read = [(partition, partition.offset or 0) for partition in self._of_logs]
        while not all(partition.is_committed_through(offset) for partition, offset in read):
            await asyncio.sleep(0.05)


def checked_store(settings: Settings) -> Store:
    """Open the store, and raise SetupError unless it can create an object only if absent."""
    if settings.store is None:
        raise SetupError("no store is set: give --store, INFERLOG_STORE, or `store` in the settings file")
    store = open_store(settings.store, settings.storage)
    if not store.honours_create():
        problem = f"{store.url()} overwrites an object when asked to create it only if absent"
        if not settings.storage.accept_weak_guarantee:
            raise SetupError(
                f"{problem}, so a paused worker could double or lose records. "
                "Use another store, or set storage.accept_weak_guarantee = true."
            )
        log.warning("%s; exactly-once holds only while no two workers overlap", problem)
    return store


def _check_file_names(store: Store, source: Source, shares_files: bool) -> None:
    """Refuse a topic whose file names are too long for the store: its commits could never be published."""
    name = source.file_stem(0, truncations=1) + (SHARED_SUFFIX if shares_files else ".jsonl") + ".zst"
    if len(name) > MAX_FILE_NAME:
        try:
            store.write(f"{STAGING}/{name}", b"")
            store.delete(f"{STAGING}/{name}")
        except StoreError:
            raise SetupError(
                f"the name of the topic {source.topic} makes file names of {len(name)} bytes, "
                f"which {store.url()} doesn't take. Use a topic with a shorter name."
            ) from None


def _check_pair_partitions(settings: Settings, kafka: Consumer) -> None:
    """Refuse partitions that don't exist yet: halves would move, and miss each other, once they do."""
    topic, wanted = settings.logs.topics[0], settings.logs.pair_partitions
    if wanted > (count := sum(key.topic == topic for key in kafka.ranges_at_start)):
        raise SetupError(f"logs.pair_partitions is {wanted}, but {topic} has only {count}")


class Worker:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._apps: dict[App, PartitionSinks] = {}
        self._intakes: list[Intake] = []
        self._health: list[AgentHealth] = []
        self._ending = asyncio.Event()
        self._failure: BaseException | None = None

    @property
    def _all_apps(self) -> list[App]:
        return [*(intake.app for intake in self._intakes), *self._apps]

    async def run(self, until_drained: bool) -> None:
        settings, loop = self._settings, asyncio.get_running_loop()
        loop.set_exception_handler(report_stray_error)
        # Threads start as they are needed. One that the store keeps refusing must not be missed by the rest.
        loop.set_default_executor(ThreadPoolExecutor(4096, "commit"))
        store = checked_store(settings)
        async with AsyncExitStack() as stack:
            factory = StreamFactory(settings, store, await stack.enter_async_context(open_receiver(settings)))
            try:
                await self._start(factory, stack)
                log.info("reading %s into %s", settings.broker, store.url())
                for number in (signal.SIGTERM, signal.SIGINT):
                    loop.add_signal_handler(number, self._ending.set)
                # Nearly all later objects die by reference count; don't walk the modules again and again.
                gc.freeze()
                gc.set_threshold(50_000)
                # Each fetch is copied a few times, and new pages for that would cost a twentieth of our time.
                # Larger blocks are files, and keeping those would add to our memory while the store stalls.
                reuse_blocks_up_to(5 * factory.budget.fetch_bytes // 4)
                self._begin(factory, until_drained)
                await self._ending.wait()
            finally:
                await asyncio.gather(*(app.stop() for app in self._all_apps))
        if self._failure:
            raise explain_group_refusal(self._failure, settings)
        if any(sinks.left_some for sinks in self._apps.values()):
            seconds = settings.shutdown_timeout
            raise Stop(f"the store took no commit within {seconds:g} s; the records are still in Kafka")
        log.info("stopped; all that was read is committed")

    async def _start(self, factory: StreamFactory, stack: AsyncExitStack) -> None:
        settings, metrics = self._settings, factory.metrics
        await asyncio.to_thread(CutFilter(factory.erasures).refresh)  # which stops a worker that lacks a key
        read = {topic for name in STREAMS for topic in settings.of(name).topics}
        for topic in settings.generations.keys() - read:
            log.warning("[generations] names %s, which no agent reads", topic)
        for name, own in settings.agents.items():
            can_do_without = STREAMS[name].is_optional and settings.agent is None
            if can_do_without and (cause := await why_unreadable(settings, name)):
                level = logging.WARNING if own.model_fields_set else logging.INFO
                log.log(level, "running without the %s agent until the next start: %s", name, cause)
                continue
            app, sinks = factory.app(STREAMS[name], self._fail)
            self._apps[app] = sinks
            await app.start()
            for topic, topic_id in app.kafka.topic_ids.items():
                longest = settings.source(topic, len(app.kafka.ranges_at_start))
                _check_file_names(factory.store, longest, name == LOGS.name and settings.logs.shared_files)
                await asyncio.to_thread(claim_topic, factory.store, settings.source(topic, 0), topic_id)
            metrics.start(name, own.topics)
            if name == LOGS.name:
                _check_pair_partitions(settings, app.kafka)
        for name in settings.intake if LOGS.name in settings.agents else ():
            self._intakes.append(intake := Intake(name, settings, factory.store, metrics, self._fail))
            await intake.app.start()
        await stack.enter_async_context(serve_health(settings, self._health, metrics, factory.budget))

    def _begin(self, factory: StreamFactory, until_drained: bool) -> None:
        """Start reading. Where a backlog may hold erased calls, their labels and examples must come after."""
        catalog = Catalog(factory.store)
        logs = next((app for app in self._apps if app.kafka.name == LOGS.name), None)
        later = [app for app in self._apps if app is not logs] if logs and factory.erasures.erasures else []

        def begin(app: App) -> None:
            app.begin()
            self._health.append(SinkHealth(app.kafka, self._apps[app], factory.metrics))

        async def begin_later(logs: App) -> None:
            log.info("the store has erasures, so the other agents begin once the logs have caught up")
            await self._drain_app(logs, catalog, lambda _: None)
            for app in later:
                begin(app)

        for intake in self._intakes:
            intake.app.begin()
            self._health.append(intake)
        for app in self._apps:
            if app not in later:
                begin(app)
        if logs and later:
            logs.add_future(begin_later(logs))
        if until_drained:
            (logs or app).add_future(self._drain(catalog))

    async def _drain(self, catalog: Catalog) -> None:
        with progress("offsets") as bar:

            async def one(app: App) -> None:
                for intake in self._intakes if app.kafka.name == LOGS.name else ():
                    await intake.drain_into(app.kafka)
                task = bar.add_task(app.kafka.name, total=sum(map(len, app.kafka.ranges_at_start.values())))
                await self._drain_app(app, catalog, lambda done: bar.update(task, completed=done))

            await asyncio.gather(*map(one, self._apps))
        self._ending.set()

    async def _drain_app(self, app: App, catalog: Catalog, advance: Callable[[int], None]) -> None:
        source = self._settings.source
        await drain(app.kafka, self._apps[app], lambda key: catalog.journal(source(*key)), advance)

    def _fail(self, error: BaseException) -> None:
        """Any part's failure ends the worker, which must never sit alive and idle."""
        self._failure = self._failure or error
        # After most failures the buffers are best forgotten: Kafka has the records.
        if not isinstance(self._failure, TopicGone):
            for sinks in self._apps.values():
                sinks.abandon()
        self._ending.set()


async def drain(
    kafka: Consumer,
    sinks: PartitionSinks,
    journal_of: Callable[[TopicPartition], Journal],
    advance: Callable[[int], None],
) -> None:
    """Wait until all that the topics held at the start is committed, by this worker or another."""
    waiting = dict(kafka.ranges_at_start)
    total, asked_at = sum(map(len, waiting.values())), time.monotonic()
    while waiting:
        await asyncio.sleep(0.05)
        ask_store = time.monotonic() > asked_at + 1
        unread = 0
        for key, offsets in list(waiting.items()):
            partition = sinks.partitions.get(key)
            if partition is None:
                unread += len(offsets)
                if ask_store and kafka.membership.joined and key not in kafka.membership.owned:
                    asked_at = time.monotonic()
                    if not offsets or await asyncio.to_thread(_committed, journal_of(key)) >= offsets.stop:
                        del waiting[key]
            elif partition.offset is None or partition.offset < offsets.stop:
                unread += offsets.stop - max(partition.offset or 0, offsets.start)
            elif partition.read_to >= offsets.stop and partition.committed is not None:
                if partition.is_committed_through(offsets.stop):
                    del waiting[key]
                elif not partition.committer.cuts:
                    partition.filler.cut()
        advance(total - unread)  # the number read so far


def _committed(journal: Journal) -> int:
    with suppress(StoreError):
        if last := journal.last_commit(journal.length()):
            return last.end_offset
    return 0
