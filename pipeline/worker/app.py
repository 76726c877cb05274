"""The Faust app: one agent per lane, and one Faust event per fetched batch.

The agents read channels that a Feed fills, not topics. Faust's own Kafka driver reads uncommitted records,
drops queued events at a rebalance, puts all agents in one group and fixes how much is fetched ahead.
"""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

import faust
from faust.app.base import BootStrategy

from inferlog.pipeline.kafka.feed import Delivery

Deliver = Callable[[Delivery], Awaitable[None]]


class _OnlyAgents(BootStrategy):
    enable_kafka = enable_web = enable_sensors = False


class _App(faust.App):
    BootStrategy = _OnlyAgents

    def _create_directories(self) -> None:
        """A worker keeps nothing on disk."""

    async def _wait_for_table_recovery_completed(self) -> bool:
        return False


@asynccontextmanager
async def running_agents(
    names: Iterable[str], on_crash: Callable[[BaseException], None]
) -> AsyncIterator[dict[str, Deliver]]:
    """Yields, per agent, the call that hands it a batch. The call waits while the agent is behind."""
    app = _App("inferlog", loop=asyncio.get_running_loop(), datadir=tempfile.gettempdir(), web_enabled=False)
    channels = {name: app.channel(maxsize=1) for name in names}
    listening = {name: asyncio.Event() for name in channels}

    def declare(name: str) -> None:
        @app.agent(channels[name], name=name)
        async def agent(batches: Any) -> None:
            listening[name].set()
            try:
                async for batch in batches:
                    await batch.process()
            except Exception as error:
                # Faust would restart the agent, on a buffer that is half way through a batch.
                on_crash(error)
            else:
                on_crash(RuntimeError(f"the {name} agent ended"))

    for name in channels:
        declare(name)
    await app.start()
    app.flow_control.resume()
    try:
        for event in listening.values():
            await event.wait()
        yield {name: channel.put for name, channel in channels.items()}  # type: ignore[misc]
    finally:
        await app.stop()
