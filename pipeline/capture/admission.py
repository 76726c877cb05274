"""Makes calls wait while the requests that are under way fill the memory meant for them."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

# A caller that stalls in the middle of its request holds up others for no longer than this.
_GUESS_SECONDS = 5


class Admission:
    """A budget for requests whose size is known only once they are in memory.

    Until then each counts as much as the largest of the recent ones, so a burst of large requests is let
    in a few at a time, and small ones don't wait. Calls are let in in the order of their coming.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._guess = max_bytes, max_bytes // 4
        self.used = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    @asynccontextmanager
    async def admitted(self) -> AsyncIterator[Callable[[int], None]]:
        """Wait for room, and hold it during the block. Yields a function to call with the request's size."""
        loop, counted = asyncio.get_running_loop(), 0

        def count(size: int) -> None:
            nonlocal counted
            self.used, counted = self.used + size - counted, size
            self._wake_next()

        def measured(size: int) -> None:
            lapse.cancel()
            self._guess = max(size, self._guess * 3 // 4)
            count(size)

        if self._waiting or self.used >= self._max_bytes:
            self._waiting.append(turn := loop.create_future())
            try:
                await turn
            finally:
                self._waiting.remove(turn)
                loop.call_soon(self._wake_next)
        lapse = loop.call_later(_GUESS_SECONDS, count, 0)
        count(self._guess)
        try:
            yield measured
        finally:
            lapse.cancel()
            count(0)

    def _wake_next(self) -> None:
        if self._waiting and self.used < self._max_bytes and not self._waiting[0].done():
            self._waiting[0].set_result(None)
