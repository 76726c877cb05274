"""`python -m benchmarks.restart`: how long a partition pauses while three workers restart in turn.

Under steady load, with files that close every 0.2 s, a pause is the time between two of its commits.
"""

import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from threading import Event
from urllib.request import urlopen

import tenacity

from benchmarks.usage import Failed
from benchmarks.workloads import WORKLOADS
from benchmarks.workspace import workspace
from inferlog.pipeline.admin.verify import Audit
from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.kafka.send import Message, send_all
from inferlog.pipeline.local.broker import free_port
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.store.store import StorageSettings, Store, open_store
from inferlog.pipeline.streams import LOGS
from inferlog.schemas.calls.times import MAX_TIME_MS

_WORKERS, _ROUNDS, _STEADY_SECONDS = 3, 3, 10


def _traffic(done: Event) -> Iterator[Message]:
    for number, value in enumerate(itertools.cycle(WORKLOADS["single"].messages(1000))):
        if number % 100 == 0 and done.wait(0.02):
            return
        yield Message("event", value)


def _start(broker: str, root: Path, stack: ExitStack) -> "subprocess.Popen[bytes]":
    port = free_port()
    flags = ["--agent", "logs", "--broker", broker, "--store", str(root), "--http-port", str(port)]
    own = {name: text for name, text in os.environ.items() if not name.startswith("INFERLOG_")}
    process = subprocess.Popen(
        [sys.executable, "-m", "inferlog", "worker", *flags],
        env=own | {"INFERLOG_LOGS__MAX_AGE": "0.2"},
        stderr=subprocess.DEVNULL,
    )
    stack.callback(process.kill)
    patience = tenacity.Retrying(wait=tenacity.wait_fixed(0.1), stop=tenacity.stop_after_delay(60))
    patience(urlopen, f"http://127.0.0.1:{port}/readyz").close()
    return process


def _longest_pause(store: Store, since: float, until: float) -> float:
    span = int(since * 1000), int(until * 1000)
    times = [[c.committed_ms for c in one.between(*span, one.length())] for one in Catalog(store).journals()]
    return max(b - a for own in times for a, b in itertools.pairwise([span[0], *own, span[1]])) / 1000


def main() -> None:
    with workspace() as (broker, _, scratch), ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        root, done = scratch / "store", Event()
        stack.callback(done.set)
        workers = [_start(broker, root, stack) for _ in range(_WORKERS)]
        sending = thread.submit(send_all, Settings(broker=broker), LOGS.topic, _traffic(done))
        time.sleep(3)
        steady = time.time()
        time.sleep(_STEADY_SECONDS)
        restarting = time.time()
        for _ in range(_WORKERS * _ROUNDS):
            workers[0].terminate()
            if workers.pop(0).wait():
                raise Failed("a worker did not stop cleanly")
            workers.append(_start(broker, root, stack))
        time.sleep(2)
        ended = time.time()
        done.set()
        sent, store = sending.result(), open_store(root, StorageSettings())
        time.sleep(3)
        report = Audit(store, range(MAX_TIME_MS), True, lambda _: None).run()
        if not report.ok or report.written != sent:
            raise Failed(f"{sent} events were sent, and {report.written} written: {report.problems}")
        calm, worst = _longest_pause(store, steady, restarting), _longest_pause(store, restarting, ended)
    print("| Events sent, and written | Longest pause when steady | In 9 restarts | Ratio |")
    print("| ---: | ---: | ---: | ---: |")
    print(f"| {sent:,} | {calm:.2f} s | {worst:.2f} s | {worst / calm:.1f} |")


if __name__ == "__main__":
    main()
