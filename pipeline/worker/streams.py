"""Builds the parts of one stream: its Faust app, its agent, and the sink behind it."""

import time
from collections.abc import Callable
from importlib import import_module

from aiokafka import TopicPartition

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.catalog.orphans import Orphans
from inferlog.pipeline.kafka.transport import App
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.budget import Budget
from inferlog.pipeline.sink.committer import Committer
from inferlog.pipeline.sink.filler import Filler, RejectLimit
from inferlog.pipeline.sink.notices import Notifier, Receiver
from inferlog.pipeline.sink.partition import Partition, PartitionSinks
from inferlog.pipeline.store.store import Store
from inferlog.pipeline.streams import STREAMS, Stream
from inferlog.schemas.journal.commit_pb2 import Commit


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
        self._reject_limits = {name: RejectLimit(settings.max_reject_pct) for name in STREAMS}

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
        committer = Committer(template, source, self.store, self._orphans, budget, metrics, notifier)
        limit = self._reject_limits[stream.name]
        filler = Filler(stream, source, self.settings, budget, metrics, limit, committer.add, self.clock)
        return Partition(source, filler, committer, budget, metrics, on_trial)
