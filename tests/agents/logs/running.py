"""Runs the logs agent with no broker, and reads its lines with a strict parser."""

import base64
import json
from collections import Counter

import numpy as np

from inferlog.agents.logs.events import EventShaper
from inferlog.agents.logs.settings import ModelSettings
from inferlog.agents.record import PlainRecord
from inferlog.schemas.messages.call import Call, Captured

TIME_MS, TIMESTAMP = 1_769_903_999_999, "2026-01-31 23:59:59.999+00"


def strict(line):
    def refuse(token):
        raise AssertionError(f"{token} is not JSON")

    assert line.endswith(b"}\n") and line.count(b"\n") == 1 and b"\r" not in line
    return json.loads(line.decode(), parse_constant=refuse)


def event(**fields):
    return json.dumps({"model": "m", "request": {"q": 1}, "outputs": {}} | fields).encode()


def packed(values, dtype):
    array = np.asarray(values, np.dtype(dtype).newbyteorder("<"))
    return {"dtype": dtype, "shape": array.shape, "base64": base64.b64encode(array.tobytes()).decode()}


class Sink:
    topic, partition = "events", 3
    clock, deadline = float, 1  # a clock that stays at 0

    def __init__(self):
        self.runs, self.rejects, self.counts, self.matches = [], [], Counter(), Counter()

    def write(self, route, run):
        self.runs.append((route, run))

    def count(self, name, **counts):
        self.counts.update(counts)

    def redacted(self, name, matches):
        self.matches.update(matches)

    def reject(self, record, name, reason, detail, redact):
        self.rejects.append((reason, detail))

    @property
    def texts(self):
        return [text for _, run in self.runs for part in run.parts for text in part.splitlines(True)]

    @property
    def lines(self):
        return [strict(text) for text in self.texts]


def run(values, key=b"key", headers=(), first_offset=0, **settings):
    sink, agent = Sink(), EventShaper({"*": ModelSettings(**settings)}, key)
    records = [
        PlainRecord(n, TIME_MS, value, headers=headers) for n, value in enumerate(values, first_offset)
    ]
    while records:
        records = records[agent.process(records, sink) :]
    return sink


def captured(body):
    if isinstance(body, (dict, list)):
        body = json.dumps(body).encode()
    return Captured(body) if isinstance(body, bytes) else body


def shape_call(request, response, settings=None, sink=None, **fields):
    """The lines of a captured call, whose bodies may be given as bytes or as JSON values."""
    agent = EventShaper({"*": ModelSettings(**settings or {})}, b"key")
    call = Call(
        time_ms=TIME_MS, request=captured(request), response=captured(response), **{"model": "m"} | fields
    )
    shaped = agent.shape_call(call, PlainRecord(7, 0, b""), sink or Sink())
    lines = [strict(text) for text in shaped.text.splitlines(True)]
    assert len(lines) == shaped.rows
    return lines


def pairs(lines):
    return [(line["request"], line["outputs"]) for line in lines]


def outcome(value, **settings):
    """One event's result, which must be the same once the agent has warmed up to its fast path."""
    first, often = run([value], **settings), run([value] * 40, **settings)
    assert [reason for reason, _ in often.rejects] == [reason for reason, _ in first.rejects] * 40
    assert often.texts == first.texts * 40
    assert +often.counts == {name: count * 40 for name, count in first.counts.items() if count}
    return first


def line_of(**fields):
    """The line without its timestamp."""
    sink = outcome(event(**fields))
    assert not sink.rejects
    [line] = sink.lines
    assert line.pop("timestamp") == TIMESTAMP
    return line


def rejection(value, **settings):
    sink = outcome(value, **settings)
    assert not sink.runs
    [(reason, detail)] = sink.rejects
    assert not detail.startswith("unexpected")
    return f"{reason}: {detail}"
