"""Runs the tasks of a sync, a report or a training set, in this process or on a Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Executor:
    """Runs tasks one after the other in this process."""

    def map(self, function: Callable[[T], R], tasks: Sequence[T]) -> Iterator[R]:
        """Yield `function(task)` for each task, in order."""
        return map(function, tasks)
