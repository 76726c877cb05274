"""Runs tasks on a Dask cluster, which starts a task again if its worker dies.

The work is divided between the tasks and the command's own process:

- In a sync, tasks read logs and labels, write Parquet, find repeats and merge small files. The command reads
  the journals, keeps the schema, commits, and updates the index of ids.
- In a report, tasks sum up columns and draw samples by date, and join labels by key. The command runs the
  checks and computes the metrics.
- In a training set, tasks join labels and encode chats. The command splits the rows, learns the features and
  writes the shards.

A Dask worker should have one thread per process, because some tasks hold Python's global lock. A Parquet file
from a worker that died is in no table. The next erasure deletes it, as does a merge after a day.
"""

import functools
import logging
import pickle
import time
import traceback
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any, TypeVar

from distributed import Client, KilledWorker
from distributed.client import FutureCancelledError

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.tasks import Executor, in_order, map_in_threads

T = TypeVar("T")
R = TypeVar("R")
_CONNECT_SECONDS = 10
_LOOK_SECONDS = 5  # between looks at the cluster's workers
_PATIENCE_SECONDS = 600  # with no worker; a cluster that scales from zero takes minutes
_MAX_JOBS = 32
# Tasks share keys out by DuckDB's hash, which another version might compute in another way.
_VERSION = f"inferlog {version('inferlog')} with DuckDB {version('duckdb')}"


class _Sealed:
    """A pickled value. Dask logs and shows a task's arguments, which hold rows and may hold keys."""

    def __init__(self, value: object) -> None:
        self.version, self._data = _VERSION, pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def opened(self) -> Any:
        return pickle.loads(self._data)


def _run(call: _Sealed) -> _Sealed:
    """Run a task on a worker. An error goes back as a value, since Dask would log its text."""
    try:
        if call.version != _VERSION:
            raise SetupError(f"a Dask worker has {_VERSION}, and this process {call.version}")
        function, task = call.opened()
        return _Sealed((function(task), None))
    except Exception as error:
        error.add_note(f"On a Dask worker:\n{''.join(traceback.format_tb(error.__traceback__))}")
        return _Sealed((None, error))


class Cluster(Executor):
    """Sends tasks to a Dask scheduler. Any number of threads may call `map` at once."""

    def __init__(self, client: Any, warn: Callable[[str], None]) -> None:
        self._client, self._warn = client, warn
        self._threads, self._looked_at = 0, -float("inf")
        self._is_lost = False

    @property
    def remote_threads(self) -> int:
        return max(self._count_threads(), 1)

    def map(self, function: Callable[[T], R], tasks: Iterable[T], in_threads: bool = False) -> Iterator[R]:
        def start(task: T) -> Callable[[], R]:
            key = f"inferlog-{function.__name__.strip('_')}-{uuid.uuid4().hex}"
            with self._explained():
                return functools.partial(
                    self._result, self._client.submit(_run, _Sealed((function, task)), key=key)
                )

        return in_order(map(start, tasks), lambda: 2 * self.remote_threads)

    def map_jobs(self, function: Callable[[T], R], jobs: Iterable[T]) -> Iterator[R]:
        """Run jobs side by side, since one small model has too few tasks to keep a cluster busy."""
        return map_in_threads(function, jobs, min(self.remote_threads, _MAX_JOBS))

    def _count_threads(self) -> int:
        if time.monotonic() > self._looked_at + _LOOK_SECONDS:
            with self._explained():
                self._threads, self._looked_at = sum(self._client.nthreads().values()), time.monotonic()
        return self._threads

    def _result(self, future: Any) -> Any:
        sealed, idle_seconds = None, 0
        while sealed is None:
            with self._explained(), suppress(TimeoutError):
                sealed = future.result(timeout=_LOOK_SECONDS)
            idle_seconds = 0 if sealed or self._count_threads() else idle_seconds + _LOOK_SECONDS
            if idle_seconds == _LOOK_SECONDS:
                self._warn("Waiting for a worker to join the Dask cluster.")
            if idle_seconds >= _PATIENCE_SECONDS:
                self._is_lost = True
                raise SetupError(f"the Dask cluster has had no worker for {_PATIENCE_SECONDS // 60} minutes")
        result, error = sealed.opened()
        if error:
            raise error
        return result

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn Dask's errors into ours. After one that ends all tasks, fail at once."""
        if self._is_lost or self._client.status != "running":
            raise SetupError("the Dask cluster is gone; run the command again")
        try:
            yield
        except KilledWorker:
            raise SetupError(
                "one task has been running on several Dask workers when they died; give each 2 GiB a thread"
            ) from None
        except (FutureCancelledError, OSError):
            self._is_lost = True
            raise SetupError("the Dask scheduler is gone; run the command again") from None
        except ImportError as error:
            raise SetupError(f"the Dask cluster needs 'inferlog[dask]' too: {error}") from None


@contextmanager
def connected(address: str, warn: Callable[[str], None]) -> Iterator[Cluster]:
    """Yield the cluster whose scheduler is at an address such as tcp://127.0.0.1:8786."""
    logger = logging.getLogger("distributed")
    logger.handlers, logger.propagate = [logging.NullHandler()], False  # we report its errors ourselves
    # Rows go with their task. Data that is scattered to a worker beforehand would die with that worker.
    warnings.filterwarnings("ignore", "Sending large graph")
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise SetupError(f"can't reach a Dask scheduler at {address}: {error}") from None
    with client:
        yield Cluster(client, warn)
