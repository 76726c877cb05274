"""Lets contenders take turns, each on its own workload, until the turns or the time are used up."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from benchmarks.lineup import Contender
from benchmarks.results import Case, Run, Series
from benchmarks.topics import Pool, Topic
from benchmarks.trial import run_once
from benchmarks.workloads import WORKLOADS, Workload
from benchmarks.workspace import Workspace
from inferlog.pipeline.observe.progress import console

_POOL_BYTES = 8 * 2**20
_LARGEST_SHARE = 0.1  # of the time, for the runs of one case


class Entry(NamedTuple):
    workload: Workload
    contender: Contender
    records: int

    @property
    def name(self) -> str:
        return f"{self.workload.name}/{self.contender.name}"


def take_turns(
    entries: Sequence[Entry],
    series: Series,
    measure: Callable[[Entry, float], tuple[Case, float]],
    turns: int,
    deadline: float,
    clock: Callable[[], float] = time.monotonic,
) -> Iterator[None]:
    """Yields whenever the series has changed.

    `measure` gets the seconds that are left. It gives one run, and the seconds that another would take.
    An entry that fails, or has no time for a run, sits out all later turns too.
    """
    spent: dict[str, list[float]] = defaultdict(list)
    share = (deadline - clock()) * _LARGEST_SHARE
    for turn in range(turns):
        for entry in entries:
            began, own = clock(), spent[entry.name]
            expected = min(own, default=0)
            if len(own) < turn or began + expected >= deadline or sum(own) + expected > share:
                continue
            try:
                case, seconds = measure(entry, deadline - began)
            except Exception as error:  # the others still count
                if clock() >= deadline:
                    return
                console.print(f"{entry.name} failed: {error!s}", markup=False)
                series.failed.append(entry.name)
                series.cases.pop(entry.name, None)
            else:
                own.append(seconds)
                if turn:
                    series.cases[entry.name].runs += case.runs
                else:
                    series.cases[entry.name] = case
            yield


class Bench:
    """Fills a topic when it is first needed, and keeps it for later turns."""

    def __init__(self, place: Workspace, scale: float) -> None:
        self._place = place
        self._pool = cache(lambda workload: Pool(workload, int(_POOL_BYTES * min(max(scale, 1 / 16), 1))))
        self._topics: dict[tuple[str, int, int], Topic] = {}
        self._starts: dict[tuple[str, str], float] = {}

    def measure(self, entry: Entry, seconds: float) -> tuple[Case, float]:
        deadline, contender = time.monotonic() + seconds, entry.contender
        start, topic = self._start_up(entry, deadline), self._topic(entry)
        began = time.monotonic()
        run = self._run(contender, topic, deadline)
        case = Case(contender.title, topic.pool.message_bytes, start, [run])
        console.print(
            f"{entry.name:<24} {run.records:>10,} records {run.cpu_seconds:6.2f} CPU s, {start:.2f} to start "
            f"{run.wall_seconds:6.1f} s {case.rate(run):>9,.0f}/CPU s",
            soft_wrap=True,
        )
        return case, time.monotonic() - began

    def _topic(self, entry: Entry) -> Topic:
        # Only entries of one size share a topic: one that stopped early would pay for what it fetched ahead.
        partitions = entry.workload.partitions * entry.contender.partition_factor
        key = entry.workload.name, partitions, entry.records
        if key not in self._topics:
            topic = Topic(self._place.broker, self._pool(entry.workload), partitions)
            topic.grow_to(entry.records)
            os.sync()  # or the broker's writes would slow the run's
            self._topics[key] = topic
        return self._topics[key]

    def _start_up(self, entry: Entry, deadline: float) -> float:
        """The CPU time of a whole run on four small records."""
        key = entry.contender.name, entry.workload.agent
        if key not in self._starts:
            small = WORKLOADS["single" if entry.workload.agent == "logs" else "dense32"]
            with Topic(self._place.broker, Pool(small, 2**15, 1), small.partitions) as topic:
                topic.grow_to(1)
                self._starts[key] = self._run(entry.contender, topic, deadline).cpu_seconds
        return self._starts[key]

    def _run(self, contender: Contender, topic: Topic, deadline: float) -> Run:
        # One that hangs must leave time for the others.
        seconds = min(deadline - time.monotonic(), 180)
        return run_once(contender, topic, self._place.scratch, self._place.s3, seconds=seconds)
