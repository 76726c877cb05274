"""Stores as a worker writes them, without Kafka."""

import dataclasses
import json
from collections import Counter

from typer.testing import CliRunner

from inferlog.agents.logs.shaping import LogShaper
from inferlog.agents.record import PlainRecord
from inferlog.agents.waiting import Waiting
from inferlog.pipeline.cli.main import app
from inferlog.pipeline.query.selection import Selection
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.buffer import Buffer
from inferlog.pipeline.sink.writer import Writer
from inferlog.pipeline.store.store import open_store
from inferlog.schemas.journal.commit_pb2 import Commit

NOON = 1_769_860_800_000  # of 2026-01-31
DAY = 86_400_000


def event(request, outputs=None, model="m", **more):
    return {"model": model, "time_ms": NOON, "request": request, "outputs": outputs or {"y": 0.5}} | more


def _record(message, offset):
    if isinstance(message, PlainRecord):
        return dataclasses.replace(message, offset=offset)
    return PlainRecord(offset, NOON, message if isinstance(message, bytes) else json.dumps(message).encode())


class Logs:
    def __init__(self, url, **settings):
        self.url, self.settings = str(url), Settings(**settings)
        self.store = open_store(url, self.settings.storage)
        self.warnings, self._offsets = [], Counter()

    def commit(self, events, partition=0, agent=None, topic="events"):
        """As one segment of the partition's journal."""
        source, start = self.settings.source(topic, partition), self._offsets[topic, partition]
        records = [_record(one, offset) for offset, one in enumerate(events, start)]
        self._offsets[topic, partition] += len(records)
        buffer = Buffer(source, Commit(start_offset=start, end_offset=start), self.settings, Waiting(DAY))
        agent = agent or LogShaper(self.settings.models, self.settings.read_hmac_key())
        left = records
        while left or buffer.waiting:
            if not left:  # halves whose other half never came
                buffer.waiting.end_from(0)
            left = left[agent.process(left, buffer) :]
        buffer.advance(start + len(records), len(records))
        writer = Writer(self.store, source, lambda step, *args: step(*args))
        writer.recover()
        writer.commit(*buffer.close())
        return self

    def contents(self):
        return {path: self.store.read(path) for path in self.store.files("")}

    def tables(self, store=None):
        return Tables(
            store or self.store, self.settings.storage, self.warnings.append, prices=self.settings.prices
        )

    def sql(self, text, model="m", sync=True):
        """Run SQL in which `m` is the model's table."""
        with Workspace(self.tables(), sync) as workspace:
            workspace.db.execute(f"CREATE VIEW m AS FROM {Selection(model).run(workspace).view}")
            return workspace.rows(text)

    def run(self, command, *arguments, **options):
        return CliRunner().invoke(
            app, [*command.split(), self.url, *arguments], catch_exceptions=False, **options
        )
