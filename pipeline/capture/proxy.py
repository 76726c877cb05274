"""`inferlog proxy`: serves until a signal, then lets the calls that are under way finish."""

import asyncio
import logging
import sys
import time
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from inferlog.client.recording import Recorder
from inferlog.pipeline.capture.relay import Relay, Traffic
from inferlog.pipeline.capture.source import CaptureSource, by_label
from inferlog.pipeline.capture.upstream import Upstream
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.server import binding

log = logging.getLogger(__name__)
# How long a call may wait for the sending thread to let go of the GIL. The default is 5 ms.
_SWITCH_SECONDS = 0.0002


async def run_proxy(
    source: CaptureSource, upstream: Upstream, recorder: Recorder, host: str, port: int
) -> None:
    if upstream.is_local and upstream.port == port and host in (upstream.host, "127.0.0.1", "0.0.0.0", "::"):
        raise SetupError("--port is the upstream's own, so the proxy would forward to itself")
    traffic = Traffic(upstream, recorder)

    def metrics() -> Iterator[Metric]:
        yield by_label("responses", "Responses given to callers.", "status", traffic.answers.items())
        yield GaugeMetricFamily("inferlog_capture_connections", "Callers connected.", len(traffic.relays))
        yield source.bodies_left_out(recorder.bodies_left_out)

    sys.setswitchinterval(_SWITCH_SECONDS)
    with binding(host, port, "--port"):
        server = await asyncio.get_running_loop().create_server(
            lambda: Relay(traffic), host, port, backlog=2048, start_serving=False
        )
    async with source.opened(metrics):
        with binding(host, port, "--port"):
            await server.start_serving()
        log.info(
            "forwarding %s:%d to %s, and logging calls to %s", host, port, upstream.address, source.topic
        )
        if not recorder.model:
            log.info(
                "calls whose path and body name no model are logged as %s; see --model", recorder.service
            )
        await source.stopping.wait()
        server.close()
        await _drain(traffic, time.monotonic() + source.drain_seconds)


async def _drain(traffic: Traffic, deadline: float) -> None:
    while traffic.relays and time.monotonic() < deadline:
        for relay in list(traffic.relays):
            relay.finish()
        await asyncio.sleep(0.05)
    if traffic.relays:
        log.warning("cutting %d connection(s) that outlasted shutdown_timeout", len(traffic.relays))
    for relay in list(traffic.relays):
        relay.cut()
