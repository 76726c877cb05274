"""/metrics, /healthz and /readyz, served from the agents' own event loop."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.kafka.feed import Feed

STUCK_SECONDS = 120


def stuck(feeds: Sequence[Feed]) -> list[str]:
    """Waiting for the store is no reason to restart: the buffers would be lost, and nothing gained."""
    return [
        f"the {feed.lane.name} agent has not moved for {STUCK_SECONDS} s"
        for feed in feeds
        if feed.lane.name not in feed.lane.metrics.stalled
        and time.monotonic() - max(feed.moved_at, feed.lane.metrics.processed_at[feed.lane.name])
        > STUCK_SECONDS
    ]


def unready(feeds: Sequence[Feed]) -> list[str]:
    reasons = stuck(feeds)
    for feed in feeds:
        if not feed.broker_reachable:
            reasons.append(f"{feed.lane.name}: Kafka is out of reach")
        elif not feed.membership.joined:
            reasons.append(f"{feed.lane.name}: joining the consumer group")
        if any(partition.store_failing for partition in feed.membership.partitions.values()):
            reasons.append(f"{feed.lane.name}: the store is failing")
    return reasons


def _scrape(feeds: Sequence[Feed]) -> bytes:
    metrics, budget = feeds[0].lane.metrics, feeds[0].lane.budget
    metrics.count_waits()
    metrics.ready.set(not unready(feeds))
    metrics.budget_bytes.set(budget.total)
    metrics.buffer_bytes.labels("open").set(budget.open)
    metrics.buffer_bytes.labels("in_flight").set(budget.in_flight)
    for gauge in (metrics.unread, metrics.uncommitted, metrics.oldest):
        gauge.clear()  # a partition that has moved on must not be counted twice
    for feed in feeds:
        for key, partition in feed.membership.partitions.items():
            if partition.position is not None and partition.committed is not None:
                end, oldest_ms = max(partition.end_offset or 0, partition.position), partition.oldest_ms
                metrics.unread.labels(*key).set(end - partition.position)
                metrics.uncommitted.labels(*key).set(end - partition.committed)
                metrics.oldest.labels(*key).set(
                    0 if oldest_ms is None else max(time.time() - oldest_ms / 1000, 0)
                )
    return generate_latest(metrics.registry)


@asynccontextmanager
async def serving(host: str, port: int, feeds: Sequence[Feed]) -> AsyncIterator[None]:
    def verdict(reasons: list[str]) -> web.Response:
        return web.Response(status=503 if reasons else 200, text="\n".join(reasons or ["ok"]) + "\n")

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=_scrape(feeds), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def healthz(_: web.Request) -> web.Response:
        return verdict(stuck(feeds))

    async def readyz(_: web.Request) -> web.Response:
        return verdict(unready(feeds))

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/healthz", healthz), web.get("/readyz", readyz)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise SetupError(
                f"can't serve on {host}:{port} ({error.strerror}); set another --http-port"
            ) from None
        yield
    finally:
        await runner.cleanup()
