"""One memory budget for the worker.

A quarter is set aside for fetched data, which the size of a fetch and the length of the agents' queues
keep within it. The rest is for files, open or on their way to the store.
"""

import asyncio
from typing import Protocol

_SHED_SECONDS = 3


class Holder(Protocol):
    @property
    def open_bytes(self) -> int: ...
    def cut(self) -> None: ...
    def shed(self, after_seconds: float) -> None: ...


class Budget:
    def __init__(self, total: int) -> None:
        self.total = total
        self.fetch_bytes = min(total // 64, 4 * 2**20)
        self.open = 0
        self.in_flight = 0
        self.holders: set[Holder] = set()
        self.changed = asyncio.Event()

    def relieve(self) -> None:
        """Cut the largest buffers early enough that their uploads overlap with further work."""
        while self.open > self.total * 5 // 8:
            max(self.holders, key=lambda holder: holder.open_bytes).cut()

    def shed(self) -> None:
        """Take the memory back from partitions that the store keeps refusing."""
        for holder in self.holders:
            holder.shed(_SHED_SECONDS)

    def release(self, size: int) -> None:
        self.in_flight -= size
        self.changed.set()

    @property
    def spent(self) -> bool:
        return self.open + self.in_flight > self.total * 3 // 4
