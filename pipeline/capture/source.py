"""What the proxy and the collector share: the producer, the metrics, and stopping at a signal."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from inferlog.client.spool import SpoolSettings
from inferlog.pipeline.allocator import reuse_blocks_up_to
from inferlog.pipeline.kafka.send import Producer
from inferlog.pipeline.observe.server import monitoring
from inferlog.pipeline.settings import Settings

log = logging.getLogger(__name__)
_FLUSH_SECONDS = 5.0
# glibc would keep freed blocks of up to 32 MiB for each thread, which adds a third to our memory.
_REUSED_BYTES = 2**22


class CaptureSource:
    """A process that puts captured calls on the events topic: the proxy or the collector."""

    def __init__(
        self, settings: Settings, compression: str, max_queue_bytes: int, spool: SpoolSettings
    ) -> None:
        codec = None if compression == "none" else compression
        self.producer = Producer(settings, codec, max_queue_bytes, spool)
        self.topic, self.labels_topic = settings.logs.topics[0], settings.labels.topics[0]
        self.settings = settings
        self._flush_seconds = min(_FLUSH_SECONDS, settings.shutdown_timeout / 2)
        # How long calls that are under way at a signal may take to finish.
        self.drain_seconds = settings.shutdown_timeout - self._flush_seconds
        self.stopping = asyncio.Event()
        self._own_metrics: Callable[[], Iterable[Metric]] = tuple

    @asynccontextmanager
    async def opened(self, metrics: Callable[[], Iterable[Metric]]) -> AsyncIterator[None]:
        """Serve health and these extra `metrics` during the block, then send what is still queued."""
        self._own_metrics = metrics
        reuse_blocks_up_to(_REUSED_BYTES)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self.stopping.set)
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        async with monitoring(
            self.settings.http_host, self.settings.http_port, registry, unready=self._unready
        ):
            try:
                # Connects now, so that a wrong address, login or spool is warned of before the first call.
                for topic in (self.topic, self.labels_topic):
                    self.producer.resume(topic)
                self.producer.get(self.topic).outbox.backlog.opened()
                yield
            finally:
                await asyncio.to_thread(self.producer.close, self._flush_seconds)
        stats = self.producer.stats()
        log.info("stopped; %d records sent, %d dropped", stats.sent, sum(stats.dropped.values()))

    def _unready(self) -> list[str]:
        # Kafka's health doesn't count: that would take the model's own pod out of service.
        return ["stopping"] if self.stopping.is_set() else []

    def collect(self) -> Iterator[Metric]:
        stats = self.producer.stats()
        yield counter("sent", "Halves that Kafka has confirmed.", stats.sent)
        yield counter("sampled_out", "Halves left out by sampling.", stats.sampled_out)
        yield by_label("dropped", "Halves that did not reach Kafka.", "reason", stats.dropped.items())
        yield GaugeMetricFamily("inferlog_capture_queued_bytes", "Waiting for Kafka.", stats.queued_bytes)
        is_failing = self.producer.has_disk_trouble
        yield GaugeMetricFamily("inferlog_capture_spool_failing", "1 if it can't be written.", is_failing)
        yield from self._own_metrics()

    def bodies_left_out(self, by_size: int) -> Metric:
        """Return the count of bodies that were over --max-body, `by_size`, or too large for the topic."""
        refused = self.producer.get(self.topic).outbox.bodies_refused
        return counter("bodies_left_out", "Bodies logged as size and hash.", by_size + refused)


def counter(name: str, meaning: str, value: int) -> Metric:
    return CounterMetricFamily(f"inferlog_capture_{name}", meaning, value)


def by_label(name: str, meaning: str, label: str, values: Iterable[tuple[object, int]]) -> Metric:
    family = CounterMetricFamily(f"inferlog_capture_{name}", meaning, labels=[label])
    for key, value in values:
        family.add_metric([str(key)], value)
    return family
