"""Runs the training agent on examples, with a sink that keeps what it is given."""

import json

from inferlog.agents.record import PlainRecord
from inferlog.agents.training.examples import ExampleEncoder
from inferlog.agents.training.settings import DatasetSettings


class Kept:
    topic, partition = "examples", 0
    clock, deadline = float, 1  # a clock that stays at 0

    def __init__(self):
        self.runs, self.rejects = {}, []

    def write(self, route, run):
        assert route.kind == "training" and len(run.parts) == len(run.times)
        whole = self.runs.setdefault((route.name, route.split), run)
        if whole is not run:
            whole.parts += run.parts
            whole.times += run.times

    def reject(self, records, name, reason, detail, redact):
        self.rejects.append((records[0].offset, name, reason, detail))


def process(examples, datasets=None):
    """Examples are bytes, None, or fields; the dataset is "d" unless they name one."""
    values = [json.dumps({"dataset": "d"} | e).encode() if isinstance(e, dict) else e for e in examples]
    agent = ExampleEncoder({name: DatasetSettings(**rules) for name, rules in (datasets or {}).items()})
    kept = Kept()
    records = [PlainRecord(n, 1000 + n, value) for n, value in enumerate(values)]
    while records:
        records = records[agent.process(records, kept) :]
    assert len(kept.rejects) + sum(len(run.parts) for run in kept.runs.values()) == len(values)
    return kept


def encoded(example, **rules):
    kept = process([example], {"d": rules})
    assert not kept.rejects
    return next(iter(kept.runs.values())).parts[0]


def refusal(example, **rules):
    [(_, _, reason, detail)] = process([example], {"d": rules}).rejects
    assert reason == "bad_example" and not detail.startswith("unexpected")
    return detail
