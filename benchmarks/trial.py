"""One checked run of one contender on one topic."""

import tempfile
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import fsspec

from benchmarks.contenders.job import Job
from benchmarks.lineup import Contender
from benchmarks.output import check_output
from benchmarks.results import Run
from benchmarks.topics import Topic
from benchmarks.usage import LIMIT_SECONDS, Failed, measure
from tests.servers import S3Server


def job_for(topic: Topic, store: str) -> Job:
    group, workload = f"g{uuid.uuid4().hex}", topic.pool.workload
    records = topic.records * (2 if workload.capture else 1)
    return Job(topic.broker, topic.name, group, store, records, workload.sample_pct, workload.work)


def run_once(
    contender: Contender,
    topic: Topic,
    scratch: Path,
    s3: S3Server | None = None,
    meanwhile: Callable[[], None] = lambda: None,
    seconds: float = LIMIT_SECONDS,
) -> Run:
    workload = topic.pool.workload
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch)))
        files, store, endpoint = fsspec.filesystem("file"), str(folder), None
        if contender.on_s3:
            assert s3 is not None
            files, store, endpoint = s3.fs, s3.new_bucket(), s3.endpoint
            stack.callback(files.rm, store, recursive=True)
            stack.callback(s3.thaw)  # a run that fails may leave it stalled
        try:
            usage = measure(
                contender.commands(job_for(topic, store), workload, folder, endpoint),
                folder,
                meanwhile,
                seconds,
            )
            size = 0
            if contender.writes:
                size = check_output(files, store, topic.pool, topic.kept, contender.writes)
        except Failed as error:
            raise Failed(f"{contender.title} on {workload.name}: {error}") from None
    balance = min(usage.cpu_seconds) / max(usage.cpu_seconds)
    return Run(topic.records, sum(usage.cpu_seconds), usage.wall_seconds, usage.peak_rss, size, balance)
