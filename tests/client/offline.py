"""A client whose broker is away, and the worker's own agents run on what it has queued."""

import io
import json

from inferlog.agents.logs.settings import ModelSettings
from inferlog.agents.logs.shaping import LogShaper
from inferlog.agents.record import PlainRecord
from inferlog.agents.training.examples import ExampleEncoder
from inferlog_client import Client
from inferlog_client.stamps import LOSSES
from tests.agents.logs.running import Sink
from tests.e2e.harness import parse_records


class _Sink(Sink):
    def __init__(self):
        super().__init__()
        self.output = io.BytesIO()

    @property
    def non_finite(self):
        return self.counts["non_finite"]

    def write(self, route, run):
        self.output.writelines(run.parts)

    def reject(self, records, name, reason, detail, redact):
        self.rejects.append(reason)


def run_agent(agent, messages):
    sink = _Sink()
    assert agent.process([PlainRecord(n, 0, message) for n, message in enumerate(messages)], sink) == len(
        messages
    )
    return sink


def shape(messages, **settings):
    return run_agent(LogShaper({"*": ModelSettings(**settings)}), messages)


def encode(messages):
    return run_agent(ExampleEncoder({}), messages)


def _refuse(token):
    raise AssertionError(f"{token} is not JSON")


def parse(sink):
    assert not sink.rejects
    return [json.loads(line, parse_constant=_refuse) for line in sink.output.getvalue().splitlines()]


def take(senders, topic="inference-events", notices=False):
    """Does the sending thread's job, which it can't begin without a connection."""
    outbox, records = senders.get(topic).outbox, []
    while outbox.has_waiting():
        for _, batch in outbox.take([0], [0], 1, 2**40):
            outbox.settle(batch)
            records += batch.records
    return [record for record in records if notices or LOSSES not in dict(record.headers)]


class OfflineClient(Client):
    def take(self, topic="inference-events"):
        return [record.value for record in take(self._senders, topic)]

    def lines(self, **settings):
        return parse(shape(self.take(), **settings))

    def line(self):
        """The one line, without the members that differ from run to run."""
        assert not drops(self)
        [line] = self.lines()
        del line["timestamp"], line["event_id"]
        return line

    def record(self):
        assert not drops(self)
        sink = encode(self.take("training-examples"))
        assert not sink.rejects
        [record] = parse_records("shard", sink.output.getvalue())
        return record


def drops(client):
    return {reason: count for reason, count in client.stats().dropped.items() if count}
