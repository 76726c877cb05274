"""Any bytes give lines or a dead letter with a reason of ours, and a small message stays small."""

import gzip
import json
import tracemalloc
from random import Random

import numpy as np
import pytest

from inferlog.agents.logs.shaping import LogShaper
from inferlog.agents.record import PlainRecord
from inferlog.schemas.limits import MAX_DEPTH, MAX_MESSAGE_BYTES, MAX_ROWS
from tests.agents.logs.running import Sink, event, line_of, packed, rejection, run

SETTINGS = [
    {},
    {"layout": "rows", "hmac_fields": ["user.id", "q"], "drop_fields": ["user.tags.a"]},
    {"layout": "envelope", "drop_fields": ["**.a"], "scrub": ["email"], "rows_from": "user.tags"},
    {"sample_pct": 90, "sample_key": "user.id", "keep_when": {"q": [1]}, "keep_slower_than_us": 5},
]
REQUEST = {"user": {"id": "é", "tags": [{"a": 1}, 2]}, "q": [1.5, None], "batch_size": 2}
SEEDS = [
    event(request=REQUEST, outputs={"y": [[0.25] * 20, [0.5] * 20], "z": ["a", "b"]}, id="e", time_ms=1),
    event(request=json.dumps(REQUEST), outputs={"y": packed([[1, 2], [3, 4]], "float32")}, sample_pct=5),
    event(outputs=[{"name": "y", "shape": [1, 2], "datatype": "FP32", "data": [[1, 2]]}], eval_duration_us=3),
]
PIECES = [
    *(b'" \\ [ ] { } , : 0 - . e null true NaN -Infinity 1e999 [] {} "" \\ud800 \\u0000 \xff \xc3'.split()),
    *(b"\n", b"\0", b"9" * 30, b"9" * 5000, b"[" * 2000, b"[" * 120 + b"]" * 120),
]


def mutate(rng, value):
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(value) + 1)
        if rng.random() < 0.5:  # in place of a digit, most pieces leave valid JSON
            at = next((n for n in range(at, len(value)) if value[n : n + 1].isdigit()), at)
        value = value[:at] + rng.choice(PIECES) + value[at + rng.choice([0, 1, 1, 1, 9]) :]
    return value


@pytest.mark.parametrize("settings", SETTINGS)
def test_damaged_events(settings):
    rng = Random(1)
    sink = run([mutate(rng, rng.choice(SEEDS)) for _ in range(8000)], **settings)
    written = sum(len(one.parts) for _, one in sink.runs)
    assert written + sink.counts["sampled_out"] + len(sink.rejects) == 8000
    assert {detail for _, detail in sink.rejects if detail.startswith("unexpected")} == set()
    readable = [text for text in sink.texts if b"9" * 4000 not in text]  # Python refuses such an integer
    assert len(readable) > 400
    for text in readable:
        assert type(json.loads(text.decode(), parse_constant=pytest.fail)) is dict


def nested(depth):
    return json.loads("[" * depth + "1" + "]" * depth)


@pytest.mark.parametrize("settings", SETTINGS)
def test_nesting(settings):
    assert run([event(request={"q": nested(MAX_DEPTH - 2)}, id=1)], **settings).lines
    past = event(request={"q": nested(MAX_DEPTH - 1)}, id=1)
    assert "nested more than 128" in rejection(past, **settings)
    assert "nested more than 128" in rejection(b'{"request":' + b"[" * 100_000, **settings)
    assert "nested more than 128" in rejection(event(request='{"q":' + "[" * 999 + "}", id=1), **settings)


def test_message_size():
    value = event(request={"q": ""})
    value = value.replace(b'""', b'"%b"' % (b"x" * (MAX_MESSAGE_BYTES - len(value))))
    sink = run([value, value + b" "])
    assert len(sink.runs[0][1].parts) == 1
    assert sink.rejects == [
        ("bad_event", f"the message has {len(value) + 1} bytes; the limit is {len(value)}")
    ]


def traced(value, **settings):
    tracemalloc.start()
    try:
        return run([value], **settings), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def declared(shape, outputs=1):
    tensor = {"dtype": "float32", "shape": shape, "base64": ""}
    return event(outputs={f"y{number}": tensor for number in range(outputs)}, batch_size=1)


@pytest.mark.parametrize(
    "value",
    [
        declared([2**40]),
        declared([2**22]),
        declared([2**32, 2**32]),
        declared([2**40, 0]),
        declared([0, 2**62, 2**62]),
        declared([2000, 2000, 0]),
        declared([MAX_ROWS, 1, 1, 0]),
        declared([1] * 33),
        event(outputs={"y": packed(np.zeros([3000] + [1] * 31), "bool")}, batch_size=1),
        event(outputs=[{"name": "y", "shape": [2**40, 0], "datatype": "FP32", "data": []}]),
        event(outputs=[{"name": "y", "shape": [2**22], "datatype": "FP32", "data": []}]),
    ],
    ids=lambda value: value[40:110].decode(),
)
def test_a_huge_declared_shape_allocates_nothing(value):
    sink, peak = traced(value, layout="rows")
    [(reason, detail)] = sink.rejects
    assert reason == "bad_event" and "unexpected" not in detail and peak < 200_000


def test_empty_rows_are_limited_per_event_not_per_output():
    assert len(run([declared([20_000, 0], outputs=3)]).lines) == 1
    assert "more lists than values" in run([declared([20_000, 0], outputs=500)]).rejects[0][1]


def test_a_large_tensor_is_not_refused():
    image = np.arange(512 * 512).reshape(1, 512, 512, 1) % 251
    assert run([event(outputs={"mask": packed(image, "uint8")})]).lines[0]["mask"] == image[0].tolist()


@pytest.mark.parametrize(
    ("value", "factor"),
    [
        (event(outputs={"y": packed(np.ones((20_000, 2)), "uint8")}, batch_size=1), 200),
        (event(request={"a": "?"}).replace(b'"?"', b"[" * 120 + b'"%b"' % (b"x" * 10**5) + b"]" * 120), 20),
    ],
    ids=["many small rows", "a deep list"],
)
def test_memory_follows_the_messages_size(value, factor):
    sink, peak = traced(value, drop_fields=["a.b"])
    assert sink.lines and peak < factor * len(value)


def test_underscores_end():
    assert line_of(request={"y" + "_" * n: 0 for n in range(64)}, outputs={"y": 1})["y" + "_" * 64] == 1
    request = {"y" + "_" * n: 0 for n in range(65)}
    assert "limit of 64 underscores" in rejection(event(request=request, outputs={"y": 1}))


IMAGE = np.random.default_rng(0).random((224, 224, 3)).tolist()
RULES = {"drop_fields": ["**.email"], "hmac_fields": ["user"], "scrub": ["email"]}


@pytest.mark.parametrize("layout", ["mly", "rows", "envelope"])
@pytest.mark.parametrize("rules", [{}, RULES], ids=["no rules", "rules"])
def test_an_image_as_a_json_list_passes(layout, rules):
    [line] = run([event(request={"image": IMAGE, "user": 1, "email": 1})], layout=layout, **rules).lines
    assert line.get("request", line)["image"] == IMAGE


@pytest.mark.parametrize(("item", "cause"), [(b"[],", "524288 lists"), (b"0,", "2097152 values")])
def test_values_are_counted_before_they_are_built(item, cause):
    value = b'{"model":"m","request":{},"outputs":{"y":[%b0]}}' % (item * 2**22)
    sink, peak = traced(value)
    assert cause in sink.rejects[0][1] and peak < 5 * len(value)
    assert cause in run([gzip.compress(value, 1)]).rejects[0][1]


def test_a_value_is_not_inflated_past_the_limit():
    sink, peak = traced(gzip.compress(bytes(2**24), 1) * 20)
    assert "once inflated" in sink.rejects[0][1] and peak < 3 * MAX_MESSAGE_BYTES


@pytest.mark.parametrize("layout", ["rows", "envelope"])
def test_too_many_bytes_of_rows_are_refused_by_arithmetic(layout):
    request = {"q": "x" * 520} | ({"n": [0] * MAX_ROWS} if layout == "envelope" else {})
    value = event(request=request, batch_size=MAX_ROWS)
    sink, peak = traced(value, layout=layout)
    assert "limit of 33554432 bytes" in sink.rejects[0][1] and peak < 50 * len(value) + 50_000


def test_rules_have_a_limit_of_steps():
    assert "steps" in run([event(request={"q": [0] * 100_000})], hmac_fields=["q"]).rejects[0][1]


def test_the_agent_hands_the_loop_back_when_its_time_is_up():
    sink = Sink()
    sink.clock, sink.deadline = iter([1, 2, 3, 4]).__next__, 2.5
    assert LogShaper({}).process([PlainRecord(n, 0, event()) for n in range(5)], sink) == 3
