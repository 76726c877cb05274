"""Runs the logs agent with no broker, and reads its lines with a strict parser."""

import base64
import json
from collections import Counter
from typing import NamedTuple

import numpy as np

from inferlog.agents.logs.settings import ModelSettings
from inferlog.agents.logs.shaping import LogShaper
from inferlog.agents.record import PlainRecord
from inferlog.agents.waiting import Waiting
from inferlog.client.halves import half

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
    topic, partition, shares_files = "events", 3, False
    clock, deadline = float, 1  # a clock that stays at 0

    def __init__(self):
        self.runs, self.rejects, self.counts, self.matches = [], [], Counter(), Counter()
        self.waiting, self.files = Waiting(1), {}

    def file_path(self, route, offset, suffix):
        return f"files/{route.name}/{offset}{suffix}"

    def write_file(self, route, path, data, time_ms):
        self.files[path] = data

    def count_pieces(self, count):
        self.counts["pieces"] += count

    def write(self, route, run):
        self.runs.append((route, run))

    def count(self, name, **counts):
        self.counts.update(counts)

    def redacted(self, name, matches):
        self.matches.update(matches)

    def reject(self, records, name, reason, detail, redact):
        self.rejects.append((reason, detail))

    def count_halves(self, read, outcomes):
        self.counts.update({outcome: count for (_, outcome), count in outcomes.items()})

    @property
    def texts(self):
        return [text for _, run in self.runs for part in run.parts for text in part.splitlines(True)]

    @property
    def lines(self):
        return [strict(text) for text in self.texts]


def run(values, key=b"key", headers=(), first_offset=0, **settings):
    sink, agent = Sink(), LogShaper({"*": ModelSettings(**settings)}, key)
    records = [
        PlainRecord(n, TIME_MS, value, headers=headers) for n, value in enumerate(values, first_offset)
    ]
    while records:
        records = records[agent.process(records, sink) :]
    return sink


class Captured(NamedTuple):
    """A body with its HTTP headers, or with what stands for it where it was not kept."""

    data: bytes
    content_type: str | None = None
    content_encoding: str | None = None
    size: int | None = None
    sha256: str | None = None


def half_records(request, response, http_status=None, **facts):
    """The records of a captured call, whose bodies may be bytes or JSON values. None is a missing half."""
    facts, records = {"model": "m", "id": "c", "time_us": TIME_MS * 1000, "route": "/"} | facts, []
    for is_response, body in ((False, request), (True, response)):
        if body is not None:
            body = json.dumps(body).encode() if isinstance(body, (dict, list)) else body
            body = Captured(body) if isinstance(body, bytes) else body
            own = {name: getattr(body, name) for name in ("content_encoding", "size", "sha256")}
            own["status"] = http_status if is_response else None
            made = half(
                is_response,
                "{model}{id}".format(**facts).encode(),
                facts | own,
                (body.content_type or "").encode(),
                body.data,
            )
            records.append(PlainRecord(len(records), TIME_MS, made.value, made.key, made.headers))
    return records


def run_call(request, response, settings=None, agent=None, **facts):
    sink, agent = Sink(), agent or LogShaper({"*": ModelSettings(**settings or {})}, b"key")
    records = half_records(request, response, **facts)
    while records:
        records = records[agent.process(records, sink) :]
    sink.waiting.end_from(0)
    agent.process([], sink)
    return sink


def shape_call(request, response, settings=None, **facts):
    """The lines of a captured call."""
    sink = run_call(request, response, settings, **facts)
    assert not sink.rejects
    assert len(sink.lines) == sum(len(one.parts) + one.extra_rows for _, one in sink.runs)
    return sink.lines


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
