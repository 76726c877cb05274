"""Runs `inferlog proxy` from start to stop, whether it speaks HTTP or gRPC."""

import logging
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Protocol

from prometheus_client.core import GaugeMetricFamily, Metric

from inferlog.client.recording import Recorder
from inferlog.pipeline.capture.source import CaptureSource, by_label
from inferlog.pipeline.capture.upstream import Upstream
from inferlog.pipeline.observe.server import binding

log = logging.getLogger(__name__)
# The errors of calls that ended without an answer.
HUNG_UP, STOPPED = "the caller hung up", "the proxy was stopped"
# How long a call may wait for the sending thread to let go of the GIL. The default is 5 ms.
_SWITCH_SECONDS = 0.0002


class Proxy(Protocol):
    """The part of a proxy that speaks a protocol."""

    answers: Counter[int]  # by HTTP status

    @property
    def connections(self) -> int: ...

    async def listen(self, host: str, port: int) -> None:
        """Begin to take calls, or raise OSError."""

    async def drain(self, seconds: float) -> None:
        """Stop listening, give the calls that are under way so long to finish, and end the rest."""


async def run_proxy(
    proxy: Proxy, source: CaptureSource, upstream: Upstream, recorder: Recorder, host: str, port: int
) -> None:
    """Serve until a signal, then let the calls that are under way finish."""
    upstream.require_other_than(host, port)

    def metrics() -> Iterator[Metric]:
        yield by_label("responses", "Responses given to callers.", "status", proxy.answers.items())
        yield GaugeMetricFamily("inferlog_capture_connections", "Callers connected.", proxy.connections)
        yield source.bodies_left_out(recorder.bodies_left_out)

    sys.setswitchinterval(_SWITCH_SECONDS)
    async with source.opened(metrics):
        with binding(host, port, "--port"):
            await proxy.listen(host, port)
        log.info(
            "forwarding %s:%d to %s, and logging calls to %s", host, port, upstream.address, source.topic
        )
        if not recorder.model:
            log.info(
                "calls whose path and body name no model are logged as %s; see --model", recorder.service
            )
        await source.stopping.wait()
        await proxy.drain(source.drain_seconds)
