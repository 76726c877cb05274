"""/metrics, /healthz and /readyz, served from the agents' own event loop."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.sink.budget import Budget
from inferlog.pipeline.worker.health import Reading


@asynccontextmanager
async def serving(
    host: str, port: int, agents: Sequence[Reading], measures: Metrics, budget: Budget
) -> AsyncIterator[None]:
    def unready() -> list[str]:
        return [reason for agent in agents for reason in agent.unready()]

    def verdict(reasons: list[str]) -> web.Response:
        return web.Response(status=503 if reasons else 200, text="\n".join(reasons or ["ok"]) + "\n")

    async def metrics(_: web.Request) -> web.Response:
        measures.count_waits()
        measures.ready.set(not unready())
        measures.budget_bytes.set(budget.total)
        measures.buffer_bytes.labels("open").set(budget.open)
        measures.buffer_bytes.labels("in_flight").set(budget.in_flight)
        measures.buffer_bytes.labels("waiting").set(budget.waiting)
        for gauge in (
            measures.unread,
            measures.waiting,
            measures.uncommitted,
            measures.oldest,
            measures.stalled_seconds,
        ):
            gauge.clear()  # a partition that has moved on must not be counted twice
        for agent in agents:
            agent.measure_lag()
        return web.Response(
            body=generate_latest(measures.registry), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        )

    async def healthz(_: web.Request) -> web.Response:
        return verdict([reason for agent in agents for reason in agent.stuck()])

    async def readyz(_: web.Request) -> web.Response:
        return verdict(unready())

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
