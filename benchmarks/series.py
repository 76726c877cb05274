"""Measures one workload: sizes each contender's topic, then lets the contenders take turns."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks.lineup import Contender
from benchmarks.results import MAX_START_SHARE, Case, Run, Series, now
from benchmarks.topics import Pool, Topic
from benchmarks.trial import run_once
from benchmarks.workloads import Workload
from inferlog.pipeline.observe.progress import console
from tests.servers import S3Server

_START_UPS = 13  # a run's least length; more than ten, since runs differ
_POOL_BYTES = 8 * 2**20
_MAX_TOPIC_BYTES = 6 * 10**9


class Bench:
    def __init__(self, broker: str, s3: S3Server | None, scratch: Path, runs: int, scale: float) -> None:
        self._broker, self._s3, self._scratch, self._runs, self._scale = broker, s3, scratch, runs, scale
        self._starts: dict[tuple[str, str, int], float] = {}

    def series(self, workload: Workload, contenders: Sequence[Contender]) -> Series:
        pool = Pool(workload, int(_POOL_BYTES * min(max(self._scale, 1 / 16), 1)))
        # A topic for each: one that stopped early on a shared topic would pay for what it had fetched ahead.
        topics = {
            one: Topic(self._broker, pool, workload.partitions * one.partition_factor) for one in contenders
        }
        cases = {one.name: Case(self._start_up(one, topic), []) for one, topic in topics.items()}
        with ExitStack() as stack:
            for contender, topic in topics.items():
                stack.callback(topic.delete)
                self._fill(contender, topic, cases[contender.name].start_cpu_seconds)
            for _ in range(self._runs):
                for contender, topic in topics.items():
                    case = cases[contender.name]
                    case.runs.append(self._long_run(contender, topic, case.start_cpu_seconds))
        return Series(workload.name, now(), pool.message_bytes, self._scale, cases)

    def _start_up(self, contender: Contender, like: Topic) -> float:
        """The CPU time of a whole run on one record per partition."""
        key = contender.name, like.pool.workload.agent, like.partitions
        if key not in self._starts:
            with Topic(self._broker, Pool(like.pool.workload, 2**15, 1), like.partitions) as topic:
                topic.grow_to(1)
                self._starts[key] = self._run(contender, topic, "start").cpu_seconds
        return self._starts[key]

    def _fill(self, contender: Contender, topic: Topic, start: float) -> None:
        """To the size that the workload or else a short trial run calls for."""
        if contender.module is None and (least := topic.pool.workload.least_records):
            topic.grow_to(max(int(least * self._scale), 1))
            return
        rate = contender.first_guess * (500 / topic.pool.message_bytes) ** 0.7
        if topic.pool.workload.sample_pct < 100 and contender.writes:
            rate *= 2
        topic.grow_to(max(int(rate * self._seconds(contender, start) / 4), 1))
        self._grow(contender, topic, start, self._run(contender, topic, "trial"))

    def _long_run(self, contender: Contender, topic: Topic, start: float) -> Run:
        run = self._run(contender, topic, "run")
        while self._scale >= 1 and start >= run.cpu_seconds * MAX_START_SHARE:
            self._grow(contender, topic, start, run)
            if topic.records == run.records:  # at its largest; the report marks the run as short
                break
            run = self._run(contender, topic, "again")
        return run

    def _seconds(self, contender: Contender, start: float) -> float:
        return max(contender.cpu_seconds, start * _START_UPS) * self._scale

    def _grow(self, contender: Contender, topic: Topic, start: float, run: Run) -> None:
        rate = run.records / max(run.cpu_seconds - start, run.cpu_seconds / 2)
        wanted = int(rate * (self._seconds(contender, start) - start))
        topic.grow_to(min(wanted, _MAX_TOPIC_BYTES // topic.pool.message_bytes))

    def _run(self, contender: Contender, topic: Topic, purpose: str) -> Run:
        run = run_once(contender, topic, self._scratch, self._s3)
        console.print(
            f"{topic.pool.workload.name:<10} {contender.name:<10} {purpose:<5} {run.records:>10,} records "
            f"{run.cpu_seconds:6.2f} CPU s {run.wall_seconds:6.1f} s {run.rate:>9,.0f}/CPU s",
            soft_wrap=True,
        )
        return run
