"""Quix Streams with its file sink."""

import gzip
import os
from typing import Any

import orjson
from quixstreams import Application
from quixstreams.sinks.community.file.formats import JSONFormat
from quixstreams.sinks.community.file.local import LocalFileSink

from benchmarks.contenders.job import OF_HALVES, Job, start_clock
from benchmarks.contenders.lines import GZIP_LEVEL, Pairs, is_kept, line_of, shaper


class Lines(JSONFormat):  # type: ignore[misc]
    """The stock format wraps each value, uses Python's json and compresses at level 9, all slower."""

    def serialize(self, batch: Any) -> bytes:
        lines = [orjson.dumps(item.value, option=orjson.OPT_APPEND_NEWLINE) for item in batch]
        return gzip.compress(b"".join(lines), GZIP_LEVEL)


def _lines(app: Any, job: Job) -> Any:
    if job.work in OF_HALVES:
        halves, pairs = app.dataframe(app.topic(job.topic, value_deserializer="bytes")), Pairs(job.work)
        return halves.apply(
            lambda body, key, _, headers: pairs.lines(body, key, headers), expand=True, metadata=True
        )
    events = app.dataframe(app.topic(job.topic, value_deserializer="json"))
    if job.sample_pct < 100:
        events = events.filter(lambda event: is_kept(event, job.sample_pct))
    if job.work == "mly":
        return events.apply(lambda event: line_of(event, job.sample_pct))
    return events.apply(shaper(job.work, job.sample_pct), expand=True)


def run(job: Job) -> None:
    left = job.records

    def processed(topic: str, partition: int, offset: int) -> None:
        nonlocal left
        if not (left := left - 1):
            app.stop()

    app = Application(
        job.broker,
        consumer_group=job.group,
        auto_offset_reset="earliest",
        auto_create_topics=False,
        commit_every=10_000,
        consumer_extra_config={"fetch.queue.backoff.ms": 10},
        on_message_processed=processed,
        loglevel="WARNING",
    )
    # The sink refuses many characters in a folder's name, so the store is the current folder.
    _lines(app, job).sink(LocalFileSink(directory="logs", format=Lines(compress=True)))
    app.run()


if __name__ == "__main__":
    start_clock()
    run(Job.given())
    os._exit(0)  # as inferlog's worker ends
