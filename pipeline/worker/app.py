"""The Faust app of one agent. Faust starts its parts in order, stops them in reverse, and reports a crash."""

import asyncio
import logging
import tempfile
from collections.abc import Callable, Iterable
from typing import Any, cast

import faust
from faust.app.base import BootStrategy

from inferlog.pipeline.kafka.transport import Consumer


class _Batches(faust.Schema):  # type: ignore[type-arg]
    """The transport's values are batches already."""

    def loads_value(self, app: Any, message: Any, **_: Any) -> Any:
        return message.value


class _Parts(BootStrategy):
    """No producer, leader, tables or web server."""

    def server(self) -> Iterable[Any]:
        app = cast(App, self.app)
        return [app.consumer, app.agents, app.topics, app._fetcher]


class App(faust.App):
    BootStrategy = _Parts
    logger = logging.getLogger("faust")

    def __init__(self, group: str, on_crash: Callable[[BaseException], None]) -> None:
        self._on_crash = on_crash
        super().__init__(
            group,
            broker="inferlog://",
            loop=asyncio.get_running_loop(),
            Schema=_Batches,
            stream_buffer_maxsize=1,
            datadir=tempfile.gettempdir(),
            web_enabled=False,
        )

    @property
    def kafka(self) -> Consumer:
        return cast(Consumer, self.consumer)

    def begin(self) -> None:
        """Join the group. Faust waits for its tables first, so every app can be checked before any reads."""
        self.flow_control.resume()
        cast(Any, self.tables)._tables_registered.set()

    def _crash(self, reason: BaseException) -> None:
        self._on_crash(reason)
        super()._crash(reason)

    def _create_directories(self) -> None:
        """A worker keeps nothing on disk."""

    async def _wait_for_table_recovery_completed(self) -> bool:
        return False
