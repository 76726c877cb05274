"""The fast paths for captured calls: pairing within a slice, and tensors of one row."""

import gzip
import json
from random import Random

import pytest
from msgspec.structs import replace

from benchmarks.workloads import WORKLOADS
from inferlog.agents import waiting
from inferlog.agents.logs.layouts.envelope import envelope_lines, fast_captured_line
from inferlog.agents.logs.models import Model
from inferlog.agents.logs.settings import ModelSettings
from inferlog.agents.logs.shaping import LogShaper
from inferlog.agents.record import PlainRecord
from inferlog.client.stamps import stamp_header
from inferlog.schemas.calls.decoding import call_of_halves
from inferlog.schemas.messages.half import Half
from tests.agents.logs.running import TIME_MS, Sink
from tests.agents.logs.test_envelope import random_half
from tests.agents.logs.test_wire import CASES, halves
from tests.schemas.test_usual_bodies import VALUES, damaged

SHAPES = [([1], 1), ([1, 1], 1), ([1, 3], 3)]
ODD_SHAPES = [([1, 0], 0), ([1, 140], 140), ([1, 300], 300), ([1, 1100], 1100), ([], 1), ([2], 2), ([1], 0)]
ODD_SHAPES += [([1], 2), ([2, 1], 2), ([1, -1], 1), ([-1], 1), ([1, 1, 1], 1), ([1, 2], 1), ([1.0], 1)]
PARAMETERS = [None, {}, {"content_type": "np"}, {"content_type": 1}, {"content_type": "x" * 5000}, [1], "a"]
PARAMETERS += [
    {"binary_data_size": 0},
    {"binary_data_output": True, "a": [1, 2]},
    {"headers": None, "a": "é"},
]
FRAMING = {
    "id": ["a", 1, None, [["a", 1]]],
    "model_name": ["é", None, [1]],
    "model_version": ["v1", "", None, 0, 1.5, True, "v" * 5000],
    "parameters": PARAMETERS,
    "outputs": [[{"name": "y"}], None],
}
ODD_FRAMING = {"batch_size": [1], "error": ["a"], "items": [[1]], "choices": [[]], "other": [1]}


def random_body(rng, key, names):
    def pick(usual, unusual):
        return rng.choice(unusual if rng.random() < 0.06 else usual)

    tensors = []
    for name in rng.sample(names, pick([1, 2, 3], [0])):
        shape, size = pick(SHAPES, ODD_SHAPES)
        tensor = {"name": pick([name], ["a", "item_id", "index", "parameters", 1]), "shape": shape}
        pool = pick([VALUES, VALUES[:7]], [[*VALUES, [1], {}, float("nan")]])
        tensor |= {"datatype": "FP32", "data": rng.choices(pool, k=size)}
        tensors.append(tensor | pick([{}, {}, {"parameters": pick(PARAMETERS[:3], PARAMETERS)}], [{"a": 1}]))
    others = {name: pick(own[:3], own) for name, own in FRAMING.items() if rng.random() < 0.25}
    others |= {name: rng.choice(own) for name, own in ODD_FRAMING.items() if rng.random() < 0.01}
    style = rng.choice([{}, {"indent": 1}, {"separators": (",", ":"), "ensure_ascii": False}])
    text = json.dumps(others | {key: tensors}, **style).encode().replace(b"0.5", b"0.50")
    return pick([text], [damaged(rng, text), text + b"\n", text.replace(b"e+22", b"e999")])


def plain_line(request, response):
    call = call_of_halves(request, response)
    assert not (call.request.non_finite or call.outputs.non_finite)
    return envelope_lines(call).text


@pytest.mark.parametrize("seed", range(2))
def test_tensors_of_one_row_get_the_line_of_the_plain_version(seed):
    rng, taken = Random(seed), 0
    for _ in range(2000):
        request = replace(random_half(rng, False), body=random_body(rng, "inputs", "abcdé"))
        response = replace(random_half(rng, True), body=random_body(rng, "outputs", "xyz"))
        if rng.random() < 0.1:
            response.body, response.content_encoding = gzip.compress(response.body, 1), "gzip"
        if line := fast_captured_line(request, response):
            assert line == plain_line(request, response), (request, response)
            taken += 1
    assert 250 < taken < 1500


def test_real_servers_calls_of_one_row_take_the_fast_path():
    taken = set()
    for case in CASES:
        if all(bodies := halves(case)) and case.get("status", 200) == 200:
            request, response = (
                Half(
                    "m",
                    "c",
                    0,
                    status=200,
                    duration_us=1,
                    body=one.data,
                    content_encoding=one.content_encoding,
                )
                for one in bodies
            )
            if line := fast_captured_line(request, response):
                assert line == plain_line(request, response)
                taken |= {case["server"]} if b'"rows":"tensors"' in line else set()
    assert taken >= {"kserve", "mlserver"}


@pytest.mark.parametrize("workload", ["paired", "tensors"])
def test_usual_halves_are_neither_filed_nor_made_a_call(workload, monkeypatch):
    made = WORKLOADS[workload].records(WORKLOADS[workload].made(50))
    records = [
        PlainRecord(at, TIME_MS, one.value, one.key, [*one.headers, stamp_header(1, at)])
        for at, one in enumerate(made)
    ]
    monkeypatch.setattr(Model, "write", None)
    monkeypatch.setattr(waiting.Waiting, "hold", None)
    LogShaper({"*": ModelSettings()}).process(records, sink := Sink())
    assert len(sink.lines) == 50 and sink.counts == {"paired": 100}


@pytest.mark.parametrize("seed", range(20))
def test_halves_meet_alike_whether_they_were_filed_or_not(seed, monkeypatch):
    monkeypatch.setattr(waiting, "MAX_HALVES", 6 if seed % 2 else 100)
    monkeypatch.setattr(waiting, "FOLLOWED_MS", 60)

    def history(files_at_once):
        rng, halves, seen = Random(seed), waiting.Waiting(20), []
        for offset in range(300):
            half = Half(
                "m", 0, 0, is_followed=rng.random() < 0.5, body_id=rng.choice([None] * 5 + ["a", "b"])
            )
            half.key, half.is_response = b"%d" % rng.randrange(9), rng.random() < 0.5
            time_ms = TIME_MS + 2 * offset + rng.choice([0, 0, 0, -30, 30])
            other = halves.pair(waiting.Held(PlainRecord(offset, time_ms), half))
            seen += other and other.record.offset, len(halves)
            if files_at_once:
                list(halves)
            if rng.random() < 0.05:
                halves.advance(time_ms)
                seen += (
                    halves.memory,
                    halves.crowded_out,
                    [(one.record.offset, one.since_ms) for one in halves],
                )
                while halves.has_ending:
                    seen.append(halves.next_ending().record.offset)
        return seen

    assert history(False) == history(True)
