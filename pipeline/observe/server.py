"""The HTTP server for /metrics, /healthz and /readyz, which the worker, the proxy and the collector share."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry
from prometheus_client.aiohttp import make_aiohttp_handler

from inferlog.pipeline.errors import SetupError

# Returns what is wrong, as sentences. An empty list means that all is well.
Check = Callable[[], list[str]]


@asynccontextmanager
async def monitoring(
    host: str,
    port: int | None,
    registry: CollectorRegistry,
    *,
    unready: Check,
    stuck: Check = list,
    before_scrape: Callable[[], None] = lambda: None,
) -> AsyncIterator[None]:
    """Serve the three routes during the block, if there is a port.

    They run on the caller's event loop, so a process whose loop hangs fails its probes.
    """
    scrape = make_aiohttp_handler(registry)

    async def metrics(request: web.Request) -> web.StreamResponse:
        before_scrape()
        return await scrape(request)

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    app.router.add_get("/healthz", _probe(stuck))
    app.router.add_get("/readyz", _probe(unready))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        if port:
            with binding(host, port, "--http-port"):
                await web.TCPSite(runner, host, port).start()
        yield
    finally:
        await runner.cleanup()


def _probe(check: Check) -> Handler:
    async def answer(_: web.Request) -> web.Response:
        reasons = check()
        return web.Response(status=503 if reasons else 200, text="\n".join(reasons or ["ok"]) + "\n")

    return answer


@contextmanager
def binding(host: str, port: int, flag: str) -> Iterator[None]:
    """Turn a failure to listen on a port into a SetupError that names the flag to change."""
    try:
        yield
    except OSError as error:
        raise SetupError(f"can't serve on {host}:{port} ({error.strerror}); set another {flag}") from None
