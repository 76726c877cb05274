"""Puts a worker together, and runs it until a signal, the end of a drain or a failure."""

import asyncio
import gc
import logging
import signal
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Any

from aiokafka import TopicPartition

from inferlog.agents.contract import Agent
from inferlog.agents.logs.events import EventShaper
from inferlog.agents.training.examples import ExampleEncoder
from inferlog.pipeline.catalog.generations import TopicReplaced, claim_topic
from inferlog.pipeline.errors import SetupError, Stop
from inferlog.pipeline.kafka.connection import connected_consumer
from inferlog.pipeline.kafka.feed import Feed
from inferlog.pipeline.kafka.membership import Membership, group_options
from inferlog.pipeline.kafka.offsets import offset_ranges
from inferlog.pipeline.kafka.wire import Wire
from inferlog.pipeline.notices.receivers import open_receiver
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.observe.progress import progress
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.budget import Budget
from inferlog.pipeline.sink.partition import Lane
from inferlog.pipeline.sink.reject_limit import RejectLimit
from inferlog.pipeline.store.store import Store, open_store
from inferlog.pipeline.worker.app import running_agents
from inferlog.pipeline.worker.drain import drain
from inferlog.pipeline.worker.web import serving

log = logging.getLogger(__name__)


def checked_store(settings: Settings) -> Store:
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


class Worker:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._feeds: list[Feed] = []
        self._ranges: list[dict[TopicPartition, range]] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._ending = asyncio.Event()
        self._failure: BaseException | None = None

    async def run(self, until_drained: bool) -> None:
        settings, loop = self._settings, asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(32, "commit"))
        async with AsyncExitStack() as stack:
            await self._connect(stack)
            if settings.http_port:
                await stack.enter_async_context(serving(settings.http_host, settings.http_port, self._feeds))
            deliver = await stack.enter_async_context(running_agents(settings.agents, self._fail))
            for number in (signal.SIGTERM, signal.SIGINT):
                loop.add_signal_handler(number, self._ending.set)
            # Nearly all later objects die by reference count; don't walk the modules again and again.
            gc.freeze()
            gc.set_threshold(50_000)
            fetching = [self._spawn(feed.run(deliver[feed.lane.name])) for feed in self._feeds]
            for feed in self._feeds:
                self._spawn(feed.membership.run())
                fetching.append(self._spawn(feed.watch()))
            if until_drained:
                fetching.append(self._spawn(self._drain()))
            try:
                await self._ending.wait()
                for task in fetching:
                    task.cancel()
                await self._finish()
            finally:
                for task in self._tasks:
                    task.cancel()

    async def _connect(self, stack: AsyncExitStack) -> None:
        settings = self._settings
        agents: dict[str, Agent] = {"training": ExampleEncoder(settings.datasets)}
        if "logs" in settings.agents:
            agents["logs"] = EventShaper(settings.models, settings.read_hmac_key())
        store, budget, metrics = checked_store(settings), Budget(settings.memory), Metrics()
        receiver = await stack.enter_async_context(open_receiver(settings))
        for name, own in settings.agents.items():
            consumer = await stack.enter_async_context(
                connected_consumer(settings, own.topics, **group_options(settings, name))
            )
            topic_ids = {
                topic: state.id for topic, state in (await Wire(consumer).topics(own.topics)).items()
            }
            for topic, topic_id in topic_ids.items():
                await asyncio.to_thread(claim_topic, store, settings.source(topic, 0), topic_id)
            metrics.start(name, own.topics)
            limit = RejectLimit(settings.max_reject_pct)
            lane = Lane(name, agents[name], settings, store, budget, metrics, limit, receiver)
            self._feeds.append(
                Feed(lane, consumer, Membership(lane, consumer, topic_ids, self._spawn), topic_ids)
            )
            self._ranges.append(await offset_ranges(consumer, own.topics))
        log.info("reading %s into %s", settings.broker, store.url())

    async def _drain(self) -> None:
        with progress("offsets") as bar:

            async def one(feed: Feed, ranges: dict[TopicPartition, range]) -> None:
                task = bar.add_task(feed.lane.name, total=sum(map(len, ranges.values())))
                await drain(feed, ranges, lambda done: bar.update(task, completed=done))

            await asyncio.gather(*map(one, self._feeds, self._ranges))
        self._ending.set()

    async def _finish(self) -> None:
        # After most failures the buffers are best forgotten: Kafka has the records. A replaced topic hasn't.
        if self._failure is None or isinstance(self._failure, TopicReplaced):
            seconds = self._settings.shutdown_timeout
            whole = await asyncio.gather(*(feed.membership.leave(seconds) for feed in self._feeds))
            if not all(whole):
                self._fail(
                    Stop(f"the store took no commit within {seconds:g} s; the records are still in Kafka")
                )
        if self._failure:
            for feed in self._feeds:
                feed.membership.abandon()
            raise self._failure
        log.info("stopped; all that was read is committed")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """A task whose failure ends the worker, which must never sit alive and idle."""

        def ended(task: "asyncio.Task[None]") -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._fail(error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)
        return task

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._ending.set()
