"""One memory budget for the worker.

A quarter is set aside for fetched data, which the size of a fetch and the length of the agents' queues
keep within it. The rest is for files, open or on their way to the store, and for halves that wait.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol

_SHED_SECONDS = 3


class Holder(Protocol):
    """A partition's filler, as far as the budget can take memory back from it."""

    @property
    def open_bytes(self) -> int: ...
    @property
    def waiting_bytes(self) -> int: ...
    def crowd_out(self, size: int) -> None: ...
    def cut(self) -> None: ...


class Budget:
    def __init__(self, total: int) -> None:
        self.total = total
        self.fetch_bytes = min(total // 64, 4 * 2**20)
        self.open = 0
        self.in_flight = 0
        self.waiting = 0
        self.holders: dict[Holder, Callable[[float], None]] = {}  # each with its partition's `shed`
        self.changed = asyncio.Event()

    def relieve(self) -> None:
        """End the oldest waits and cut the largest buffers, early enough for uploads to overlap with work."""
        while (excess := self.waiting - self.total // 4) > 0:
            max(self.holders, key=lambda holder: holder.waiting_bytes).crowd_out(excess)
        while self.open + self.waiting > self.total * 5 // 8:
            max(self.holders, key=lambda holder: holder.open_bytes).cut()

    def shed(self) -> None:
        """Take the memory back from partitions that the store keeps refusing."""
        for shed in self.holders.values():
            shed(_SHED_SECONDS)

    def release(self, size: int) -> None:
        self.in_flight -= size
        self.changed.set()

    @property
    def spent(self) -> bool:
        return self.open + self.in_flight + self.waiting > self.total * 3 // 4
