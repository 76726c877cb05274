"""Runs the tasks of a sync, a report or a training set in this process. `cluster` runs them on Dask.

A task is a call of a module-level function with arguments that can be pickled. It may run more than once, so
it changes nothing that a reader of the store can see. How a job is cut into tasks never changes its result.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_MAX_THREADS = 4  # each holds a task's rows in memory
_thread = threading.local()


class OtherStore(OSError):
    """A task did not find or leave a file where this process sees it."""

    def __init__(self, url: str) -> None:
        super().__init__(
            f"a Dask worker sees other files at {url} than this process; all need the same store"
        )


class Executor:
    """Runs tasks in this process."""

    @property
    def remote_threads(self) -> int:
        """How many tasks can run at once in other processes."""
        return 0

    def map(self, function: Callable[[T], R], tasks: Iterable[T], in_threads: bool = False) -> Iterator[R]:
        """Yield `function(task)` for each task, in order. Only a few tasks are taken ahead of their turn.

        With `in_threads`, tasks may run side by side in this process. Else each runs in the caller's thread.
        """
        if not in_threads:
            return map(function, tasks)
        return map_in_threads(function, tasks, min(os.cpu_count() or 1, _MAX_THREADS))

    def map_jobs(self, function: Callable[[T], R], jobs: Iterable[T]) -> Iterator[R]:
        """Yield `function(job)` for jobs that run in this process, and each hand their own tasks to `map`."""
        return map(function, jobs)


def map_in_threads(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Yield `function(item)` for each item, in order, from this many threads."""
    has_left = threading.Event()
    pool = ThreadPoolExecutor(threads, "task", lambda: setattr(_thread, "caller_has_left", has_left))
    try:
        yield from in_order((pool.submit(function, item).result for item in items), lambda: threads + 1)
    finally:
        has_left.set()
        pool.shutdown(wait=False, cancel_futures=True)


def stop_if_abandoned() -> None:
    """End a task whose result nobody waits for any more. Else Ctrl-C would have to wait for its thread."""
    if (has_left := getattr(_thread, "caller_has_left", None)) and has_left.is_set():
        raise CancelledError


def in_order(started: Iterator[Callable[[], R]], window: Callable[[], int]) -> Iterator[R]:
    """Yield the results of tasks, of which up to `window()` are under way.

    Taking an item from `started` starts a task, and calling the item waits for its result. An error is raised
    only when no task is under way any more, so that the caller can clean up after all of them.
    """
    running = deque[Callable[[], R]]()
    try:
        for result in started:
            running.append(result)
            while len(running) >= window():
                yield running.popleft()()
        while running:
            yield running.popleft()()
    except Exception:
        for result in running:
            with suppress(Exception):
                result()
        raise


def in_groups(items: Iterable[T], share: Callable[[T], float]) -> Iterator[list[T]]:
    """Yield runs of consecutive items. A run ends when their shares add up to 1."""
    group, total = list[T](), 0.0
    for item in items:
        group.append(item)
        if (total := total + share(item)) >= 1:
            yield group
            group, total = [], 0
    if group:
        yield group
