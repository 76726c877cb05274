"""What real producers send, most of it from public bug reports."""

import gzip
import json
from pathlib import Path

import pytest
import zstandard

from tests.agents.logs.running import TIME_MS, event, outcome, pairs, rejection, run

LAYOUTS = ["mly", "rows", "envelope"]


def vector(name):
    return (Path(__file__).parents[2] / f"vectors/events/{name}.jsonl").read_bytes().splitlines()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_output_is_any_json(layout):
    sink = run(vector("object-outputs"), layout=layout)
    assert not sink.rejects
    found = [line.get("outputs", line) for line in sink.lines]
    if layout == "envelope":
        assert found[:2] == [{"label": "POS", "score": 0.9}, {"score": 0.2, "predicted_label": 0}]
    elif layout == "rows":
        assert (found[0]["label"], found[1]["predicted_label"]) == ("POS", 0)
    else:
        assert found[0]["output"] == [{"label": "POS", "score": 0.9}]
        assert found[1]["predictions"] == [{"score": 0.2, "predicted_label": 0}]
    assert (found[2]["text"], found[2]["usage"]) == ("hello", {"total_tokens": 3})
    assert (found[3]["label"], found[3]["probs"]) == (1, [{"0": 0.1, "1": 0.9}])


def test_text_and_array_requests():
    values = vector("text-and-array-requests")
    assert pairs(run(values, layout="envelope").lines) == [
        ({"input": [4, 0.25, 17]}, {"score": 0.4}),
        ({"input": "tell me a joke"}, {"text": "no"}),
        ({"a": 1}, {"y": 0}),
        ({"a": 2}, {"y": 1}),
    ]
    assert all('layout = "envelope"' in rejection(value) for value in values)


@pytest.mark.parametrize("layout", ["rows", "envelope"])
def test_tensors_and_column_names_are_not_dealt_out_as_rows(layout):
    lines = run(vector("tensors-as-rows"), layout=layout).lines
    rows = [line.get("request", line) | line.get("outputs", {}) for line in lines]
    assert [(row["age"], row["fare"], row["p"]) for row in rows] == [(30, 7.5, 0.1), (40, 9.5, 0.9)] * 2


def test_a_callers_keys_displace_nothing_in_the_envelope():
    values = vector("callers-keys")
    lines = run(values, layout="envelope").lines
    assert pairs(lines) == [(one["request"], one["outputs"]) for one in map(json.loads, values)]
    assert (lines[1]["id"], lines[1]["time"]) == ("real", "1970-01-01T00:00:00.000Z")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_half_an_emoji(layout):
    texts = [
        json.dumps(line, ensure_ascii=False) for line in run(vector("half-an-emoji"), layout=layout).lines
    ]
    assert ['"nice \ufffd"' in text for text in texts] == [True, True]


@pytest.mark.parametrize(
    "wrap",
    [
        gzip.compress,
        zstandard.compress,
        lambda text: b"\0\0\0\0\7" + text,
        lambda text: b"\xef\xbb\xbf" + text,
    ],
    ids=["gzip", "zstd", "Schema Registry", "BOM"],
)
def test_a_wrapped_value_is_read(wrap):
    assert outcome(wrap(event())).texts == outcome(event()).texts != []


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"time_ms": "1769903999999"}, {"time_ms": TIME_MS}),
        ({"time_ms": "2026-02-01T01:59:59.999+02:00"}, {"time_ms": TIME_MS}),
        ({"time_ms": "1970-01-01T00:00:01Z"}, {"time_ms": 1000}),
        ({"dict_hash": "4611686018427387847"}, {"dict_hash": 4611686018427387847}),
        ({"model_version": 1.2}, {"model_version": "1.2"}),
    ],
)
def test_other_spellings(given, meant):
    assert outcome(event(**given)).texts == outcome(event(**meant)).texts != []


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (b"\0\0\0\0\7\2m\x08", "Avro or protobuf"),
        (json.dumps(event().decode()).encode(), "serialised twice"),
        (b'{"schema":{"type":"struct"},"payload":%b}' % event(), "schemas.enable=false"),
        (event(time_ms=TIME_MS * 1000), "microseconds"),
        (event(time_ms=str(TIME_MS * 10**6)), "nanoseconds"),
        (event(time_ms="2026-10-27T11:12:31"), "no zone"),
        (gzip.compress(event())[:-12], "ends early"),
        (event().decode().encode("utf-16"), "UTF-16"),
        (event().decode().encode("utf-16-be"), "UTF-16"),
    ],
    ids=lambda one: one if isinstance(one, str) else "",
)
def test_a_dead_letter_names_the_true_cause(value, cause):
    assert cause in rejection(value)
