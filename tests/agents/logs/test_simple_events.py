"""Events that are written many at a time get the lines that they get one by one."""

import json
from random import Random

import pytest

from benchmarks.workloads import WORKLOADS
from inferlog.agents.logs import simple_events
from inferlog.agents.logs.settings import ModelSettings
from inferlog.agents.logs.shaping import LogShaper
from inferlog.agents.record import PlainRecord
from inferlog.client.stamps import stamp_header
from tests.agents.logs.running import TIME_MS, Sink, half_records, run
from tests.agents.logs.test_fast_line import STYLES, random_event
from tests.schemas.test_usual_bodies import damaged

RULES = {"drop_fields": ["Q"], "hmac_fields": ["user_id", "é"]}
VALUES = [0, -1, 2**70, 0.5, 1e22, 1e-7, True, None, "", "é", "a b", 'a"', "[1]", "score", "u1"]
KEYS = ["a", "q", "user_id", "User-ID", "é"]
ODD_KEYS = ["score", "a/b", "timestamp", "batch_size", "event_id", "tags", "inputs", "data", "items"]
ODD_VALUES = [[], [1, 2], [[1, 2]], [[1], [2]], [[[1]]], {"user_id": "u1"}, '{"user_id":"u1"}', float("nan")]
NAMES = [("score",), ("score", "a/b"), ("a/b", "score"), ("é",), ("user_id",), ("error",), ("choices",), ()]
FIELDS = {
    "id": [None, 7, 7.0],
    "time_ms": [None, 0, TIME_MS // 1000, TIME_MS + 1, TIME_MS + 0.5, "2026-01-31T23:59:59Z"],
    "eval_duration_us": [0, 7.9],
    "dict_hash": [0, 2**63],
    "model": ["other", "enveloped", "sampled", "x" * 199 + "é"],
    "model_version": ["2", 3],
    "batch_size": [None, 1],
    "sample_pct": [2.5],
    "http_status": [200, 500],
    "error": ["", "u1 is bad"],
    "route": ["/p?user=1"],
    "tags": [{}, {"a": 1, "b": "é"}],
    "other": [json.loads("[" * 128 + "]" * 128)],
    "request": [None, {}, [1], "text", '{"a":1}', {"password": "hunter2hunter2"}],
}


def random_records(rng):
    """Stretches of events that are alike, with more or less of all that may be odd in them."""
    values = []
    for _ in range(12):
        shapes, odd = (
            rng.sample(NAMES[: rng.choice([3, 8])], rng.choice([1, 1, 2])),
            rng.choice([0, 0.002, 0.03]),
        )
        style, depth = rng.choice(STYLES[:2] * 3 + STYLES), rng.randrange(3)

        def pick(usual, unusual, odd=odd):
            return rng.choice(unusual if rng.random() < odd else usual)

        for _ in range(128):
            request = {pick(KEYS, ODD_KEYS): pick(VALUES, ODD_VALUES) for _ in range(3)}
            outputs = {
                name: pick([[value := rng.choice(VALUES), [value], [[value]]][depth]], [[0.5], *ODD_VALUES])
                for name in rng.choice(shapes)
            }
            fields = {"model": "m", "id": "a", "time_ms": TIME_MS, "request": request, "outputs": outputs}
            fields |= {name: rng.choice(own) for name, own in FIELDS.items() if rng.random() < odd}
            text = json.dumps(fields, **style).encode()
            escaped = text.replace(b'"score"', b'"\\u0073core"').replace(b"a/b", b"a\\/b")
            values.append(
                pick([text], [escaped, escaped, damaged(rng, text), random_event(rng).encode(), None])
            )
    records = [
        PlainRecord(at, TIME_MS, value, None, [stamp_header(1, at)]) for at, value in enumerate(values)
    ]
    for half in half_records(values[0], values[0]):  # whose bodies would pass for events
        half.offset = rng.randrange(len(records))
        records[half.offset] = half
    return records


def results(records, settings):
    tables = {"*": settings, "enveloped": {"layout": "envelope"}, "sampled": {"sample_pct": 50}}
    sink, agent = Sink(), LogShaper({name: ModelSettings(**own) for name, own in tables.items()}, b"key")
    assert agent.process(records, sink) == len(records)
    return sink.runs, sink.rejects, sink.counts, sink.matches


@pytest.fixture
def taken(monkeypatch):
    """The lines that were written many at a time."""
    lines, written = [], simple_events.SimpleEvents.written

    def noted(self, chunk):
        lines.extend(filter(None, (found := written(self, chunk)).lines))
        return found

    monkeypatch.setattr(simple_events.SimpleEvents, "written", noted)
    return lines


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rules", [{}, RULES])
@pytest.mark.parametrize("layout", [None, "envelope"])
def test_many_at_a_time_equals_one_by_one(layout, rules, seed, taken, monkeypatch):
    records, settings = random_records(Random(seed)), {"layout": layout, **rules}
    monkeypatch.setattr(simple_events, "_PAUSE", 0)
    fast = results(records, settings)
    assert 150 < len(taken) < len(records)
    monkeypatch.setattr(simple_events, "_decoder", None)
    assert fast == results(records, settings)


@pytest.mark.parametrize("settings", [{}, RULES, {"layout": "envelope"}, {"layout": "envelope", **RULES}])
@pytest.mark.parametrize("workload", ["single", "wide"])
def test_usual_events_are_written_many_at_a_time(workload, settings, taken):
    values = WORKLOADS[workload].messages(128)
    # As the client writes them, with a stamp, tags, and outputs that are bare values.
    values += [one.replace(b"[[", b"").replace(b"]]", b"")[:-1] + b',"tags":{"a":"b"}}' for one in values]
    assert len(run(values * 2, headers=[stamp_header(1, 1)], **settings).lines) == 512
    assert len(taken) >= 384


def test_a_slice_of_simple_events_ends_at_the_deadline():
    records = [PlainRecord(at, TIME_MS, value) for at, value in enumerate(WORKLOADS["single"].messages(300))]
    sink, agent = Sink(), LogShaper({"*": ModelSettings(layout="envelope")})
    sink.deadline = -1
    assert agent.process(records, sink) == len(sink.lines) == 64
