"""Takes one partition's cuts to the store, in order, on a thread, and tries each step until it works."""

import asyncio
import gc
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

import tenacity

from inferlog.pipeline.catalog.safeguards import Orphans
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.sink.advice import TinyFiles
from inferlog.pipeline.sink.budget import Budget
from inferlog.pipeline.sink.buffer import Buffer
from inferlog.pipeline.sink.notices import Notifier
from inferlog.pipeline.sink.writer import Writer
from inferlog.pipeline.store.layout import Source
from inferlog.pipeline.store.store import Store, StoreError
from inferlog.schemas.journal.commit_pb2 import Commit

log = logging.getLogger(__name__)
R = TypeVar("R")
_HANGING_SECONDS = 30


class Erasures(Protocol):
    """Applies the store's erasures to cuts. Both methods block, and may be tried again after a StoreError."""

    def refresh(self) -> int:
        """Look for new erasures, and return a number that grows with each."""

    def apply(self, commit: Commit, contents: list[bytes]) -> bool:
        """Take what they cover out of a commit and its files' contents. Return whether there was any."""


class Committer:
    def __init__(
        self,
        template: Commit,
        source: Source,
        store: Store,
        orphans: Orphans,
        budget: Budget,
        metrics: Metrics,
        tiny_files: TinyFiles,
        notifier: Notifier | None,
        erasures: Erasures,
        wait_for_calls: Callable[[], Awaitable[None]] | None,
    ) -> None:
        """`template` has the fields that all its commits share.

        `wait_for_calls` holds a cut of labels back until it is known which of their calls are erased.
        """
        self._erasures, self._wait_for_calls = erasures, wait_for_calls
        self._template, self._source, self._orphans = template, source, orphans
        self._budget, self._metrics, self._notifier = budget, metrics, notifier
        self._tiny_files = tiny_files
        self._writer = Writer(store, source, self._retry)
        self.cuts: deque[Buffer] = deque()
        self.changed = asyncio.Event()  # set when there may be something to commit
        self.last: Commit | None = None
        self._recovered_at: float | None = None  # until the first commit
        self._failing: dict[object, float] = {}
        self._busy_since: float | None = None
        self._given_up = False

    @property
    def failing_seconds(self) -> float:
        """How long the oldest failing store call has been retried."""
        now = time.monotonic()
        return now - min(list(self._failing.values()), default=now)

    @property
    def store_failing(self) -> bool:
        """Whether a store call has failed and is being tried again, or a commit hangs."""
        since = self._busy_since
        return bool(self._failing) or (since is not None and time.monotonic() - since > _HANGING_SECONDS)

    async def recover(self) -> None:
        await self._in_thread(self._recover)
        self._recovered_at = time.monotonic()
        self._notify()

    async def check_for_lost_commits(self) -> None:
        assert self._recovered_at is not None
        arguments = self._source, self._writer.slot, self.last, self._recovered_at
        await self._in_thread(self._retry, self._orphans.refuse_any, *arguments)

    def add(self, cut: Buffer) -> None:
        self._budget.in_flight += cut.memory
        self.cuts.append(cut)
        self.changed.set()

    async def commit_next(self) -> Commit:
        """Commit the oldest cut and return its commit. Raise Fenced, or StoreError after `give_up`."""
        if self._recovered_at is not None and self.last is None:
            await self.check_for_lost_commits()
        known = await self._in_thread(self._retry, self._erasures.refresh) if self.cuts[0].file_count else 0
        if self._wait_for_calls:
            await self._wait_for_calls()
        with self._metrics.commit_seconds.labels(self._template.agent).time():
            commit = self.last = await self._in_thread(self._commit, self.cuts[0], known)
        self._recovered_at = None
        self._budget.release(self.cuts.popleft().memory)
        self._metrics.committed(commit.agent, commit)
        self._tiny_files.note(commit)
        self._notify()
        return commit

    async def finish(self) -> None:
        if self._notifier:
            await self._notifier.finish()

    def give_up(self) -> None:
        """Stop retrying failed store calls. The records are still in Kafka."""
        self._given_up = True

    def close(self) -> None:
        self.give_up()
        self._budget.release(sum(cut.memory for cut in self.cuts))
        self.cuts.clear()
        if self._notifier:
            self._notifier.cancel()

    def _notify(self) -> None:
        if self._notifier:
            self._notifier.follow(self._writer.slot)

    async def _in_thread(self, work: Callable[..., R], *args: Any) -> R:
        self._busy_since = time.monotonic()
        try:
            return await asyncio.to_thread(work, *args)
        finally:
            self._busy_since = None

    def _recover(self) -> None:
        self._writer.recover()
        self.last = self._writer.recovered
        if self._notifier:
            self._retry(self._notifier.recover, self._writer.slot)

    def _commit(self, cut: Buffer, known: int) -> Commit:
        commit, contents = cut.close()
        commit.MergeFrom(self._template)
        if self._recovered_at is not None:
            self._retry(self._orphans.refuse_among, self._source, self._writer.slot, commit.files)
        # Before staging too, since a versioned bucket keeps what was staged.
        self._retry(self._erasures.apply, commit, contents)

        def revise() -> bool:
            nonlocal known
            before, known = known, self._retry(self._erasures.refresh)
            return known != before and self._retry(self._erasures.apply, commit, contents)

        self._writer.commit(commit, contents, revise)
        return commit

    def _retry(self, step: Callable[..., R], /, *args: Any) -> R:
        """Call a step until it works. tenacity is slow, so it takes over only after a failure."""
        try:
            return step(*args)
        except StoreError as error:
            unreported = [error]
        token = object()

        def attempt() -> R:
            if unreported:
                raise unreported.pop()
            return step(*args)

        def note(state: tenacity.RetryCallState) -> None:
            self._metrics.store_errors.labels(self._template.agent).inc()
            first = not self._failing
            self._failing.setdefault(token, time.monotonic())
            if first and state.outcome:
                log.warning("%s: %s; trying again until it works", self._source, state.outcome.exception())

        try:
            return tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(StoreError),
                wait=tenacity.wait_random_exponential(0.1, max=5),
                stop=lambda _: self._given_up,
                before_sleep=note,
                reraise=True,
            )(attempt)
        finally:
            if self._failing.pop(token, None):
                gc.collect()  # the errors' tracebacks are cycles, and they hold a whole file
