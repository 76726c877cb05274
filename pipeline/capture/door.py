"""What the proxy and the collector share: their way to Kafka, their metrics, and their end at a signal."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.kafka.send import Producer
from inferlog.pipeline.settings import Settings

log = logging.getLogger(__name__)
_FLUSH_SECONDS = 5.0


class Door:
    def __init__(self, settings: Settings, compression: str, max_queue_bytes: int) -> None:
        self.senders = Producer(settings, None if compression == "none" else compression, max_queue_bytes)
        self.topic, self.labels_topic = settings.logs.topics[0], settings.labels.topics[0]
        self._settings = settings
        self._flush_seconds = min(_FLUSH_SECONDS, settings.shutdown_timeout / 2)
        # For calls that are under way at a signal.
        self.drain_seconds = settings.shutdown_timeout - self._flush_seconds
        self.stopping = asyncio.Event()
        self._own_metrics: Callable[[], Iterable[Metric]] = tuple

    @asynccontextmanager
    async def opened(self, metrics: Callable[[], Iterable[Metric]]) -> AsyncIterator[None]:
        self._own_metrics = metrics
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self.stopping.set)
        runner = web.AppRunner(self._monitoring(), access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            if port := self._settings.http_port:
                with binding(self._settings.http_host, port, "--http-port"):
                    await web.TCPSite(runner, self._settings.http_host, port).start()
            # Connects now, so that a wrong address or login is warned of before the first call.
            self.senders.get(self.topic)
            yield
        finally:
            await asyncio.to_thread(self.senders.close, self._flush_seconds)
            await runner.cleanup()
        stats = self.senders.stats()
        log.info("stopped; %d records sent, %d dropped", stats.sent, sum(stats.dropped.values()))

    def collect(self) -> Iterator[Metric]:
        stats = self.senders.stats()
        yield counter("sent", "Halves that Kafka has confirmed.", stats.sent)
        yield counter("sampled_out", "Halves left out by sampling.", stats.sampled_out)
        yield by_label("dropped", "Halves that did not reach Kafka.", "reason", stats.dropped.items())
        yield GaugeMetricFamily("inferlog_capture_queued_bytes", "Waiting for Kafka.", stats.queued_bytes)
        yield from self._own_metrics()

    def bodies_left_out(self, by_size: int) -> Metric:
        refused = self.senders.get(self.topic).outbox.bodies_refused
        return counter("bodies_left_out", "Bodies logged as size and hash.", by_size + refused)

    def _monitoring(self) -> web.Application:
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        async def metrics(_: web.Request) -> web.Response:
            return web.Response(
                body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
            )

        async def healthz(_: web.Request) -> web.Response:
            return web.Response(text="ok\n")

        async def readyz(_: web.Request) -> web.Response:
            # Not by Kafka's health: that would take the model's own pod out of service.
            stopping = self.stopping.is_set()
            return web.Response(status=503 if stopping else 200, text="stopping\n" if stopping else "ok\n")

        app = web.Application()
        app.add_routes([web.get(f"/{handler.__name__}", handler) for handler in (metrics, healthz, readyz)])
        return app


@contextmanager
def binding(host: str, port: int, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"can't serve on {host}:{port} ({error.strerror}); set another {flag}") from None


def counter(name: str, meaning: str, value: int) -> Metric:
    return CounterMetricFamily(f"inferlog_capture_{name}", meaning, value)


def by_label(name: str, meaning: str, label: str, values: Iterable[tuple[object, int]]) -> Metric:
    family = CounterMetricFamily(f"inferlog_capture_{name}", meaning, labels=[label])
    for key, value in values:
        family.add_metric([str(key)], value)
    return family
