"""Makes slow results, such as reports, in the background, and keeps them while they hold."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from inferlog.pipeline.ui.reader import Reader, Reading

T = TypeVar("T")
# After new calls, a job of up to 2 seconds runs again at once. A slower one first rests 10 seconds for each
# further second that it took, so that a busy store doesn't keep the server making reports.
_QUICK_SECONDS, _REST = 2, 10
_RETRY_SECONDS = 5  # after a failure
_MAX_AGE = 600  # seconds. A range such as 7d means other calls as time passes, and so does silence.
_SPARE = 64  # results to keep beyond those of the page that asks for the most


@dataclass(frozen=True)
class Result(Generic[T]):
    """What a job returned, or else the error that it raised."""

    value: T | None
    error: Exception | None
    inputs: object  # the state of the store that it was made from
    started: float
    ended: float


@dataclass
class Job(Generic[T]):
    """The latest result for one key, and the run that will replace it."""

    result: Result[T] | None = None
    inputs: object = None  # as they were last seen
    run: Future[None] | None = None
    reading: Reading | None = None

    @property
    def is_outdated(self) -> bool:
        return self.result is not None and self.result.inputs != self.inputs

    @property
    def is_old(self) -> bool:
        return self.result is not None and time.time() - self.result.ended > _MAX_AGE

    @property
    def is_due(self) -> bool:
        if self.run and not self.run.done():
            return False
        if (result := self.result) is None:
            return True
        age = time.time() - result.ended
        if self.is_old or (result.error and age > _RETRY_SECONDS):
            return True
        return self.is_outdated and age > _REST * (result.ended - result.started - _QUICK_SECONDS)


class Jobs:
    """One thread runs the jobs that a reader waits for, and another those of the page of all models."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._lock = reader, threading.Lock()
        self._pools = {is_urgent: ThreadPoolExecutor(1, "report") for is_urgent in (True, False)}
        self._jobs: OrderedDict[Hashable, Job[Any]] = OrderedDict()  # the last to be used is last
        self._removals: object = None
        self._limit = _SPARE

    def forget_unless(self, removals: object) -> None:
        """Drop all results, also those being made, if rows have been erased or have expired since."""
        with self._lock:
            if removals != self._removals:
                self._removals = removals
                self._drop(len(self._jobs))

    def make_room(self, count: int) -> None:
        """Let a page ask for so many jobs. Those that still wait, for an earlier page, are cancelled."""
        with self._lock:
            self._limit = max(self._limit, count + _SPARE)
            for job in self._jobs.values():
                if job.run:
                    job.run.cancel()

    def get(self, key: Hashable, inputs: object, make: Callable[[Reading], T], is_urgent: bool) -> Job[T]:
        """Return the job for a key, and start it if it has no result, or one from other inputs."""
        with self._lock:
            job = self._jobs.setdefault(key, Job())
            self._jobs.move_to_end(key)
            job.inputs = inputs
            if is_urgent and job.run:
                job.run.cancel()  # if it has not begun, so that it needn't wait for all other models
            if job.is_due:
                job.reading = Reading(self._reader)
                job.run = self._pools[is_urgent].submit(_run, job, make, job.reading, inputs)
            self._drop(len(self._jobs) - self._limit)
            return job

    def latest(self, key: Hashable) -> Any:
        """Return the last value that was made for a key, or None. No job is started."""
        with self._lock:
            job = self._jobs.get(key)
            return job.result.value if job and job.result else None

    def close(self) -> None:
        """Stop all jobs, and wait until they have removed their temporary files."""
        with self._lock:
            for pool in self._pools.values():
                pool.shutdown(wait=False, cancel_futures=True)
            running = [job for job in self._jobs.values() if job.run and job.run.running()]
        while running := [job for job in running if job.run and not job.run.done()]:
            for job in running:
                if reading := job.reading:
                    reading.stop()
            time.sleep(0.02)

    def _drop(self, count: int) -> None:
        for _ in range(count):
            _, job = self._jobs.popitem(last=False)
            if job.run and not job.run.cancel() and (reading := job.reading):
                reading.stop()


def wait_for(jobs: list[Job[Any]], seconds: float) -> None:
    """Wait until these jobs have ended, but no longer than this."""
    wait([job.run for job in jobs if job.run and not job.run.done()], seconds)


def _run(job: Job[T], make: Callable[[Reading], T], reading: Reading, inputs: object) -> None:
    started, value, error = time.time(), None, None
    try:
        value = make(reading)
    except Exception as raised:  # the page that asks for the result shows it
        error = raised
    job.result, job.reading = Result(value, error, inputs, started, time.time()), None
