"""The line and its outputs, beyond what mly's vectors cover."""

import json

import numpy as np
import pytest

from tests.agents.logs.running import TIME_MS, TIMESTAMP, event, line_of, outcome, packed, rejection, run


@pytest.mark.parametrize(
    ("tensor", "single", "batch"),
    [
        (0.5, 0.5, [0.5]),
        ("cat", "cat", ["cat"]),
        ([0.5], 0.5, [0.5]),
        ([1, 2], [1, 2], [1, 2]),
        ([[True]], True, [True]),
        ([[1, 2]], [1, 2], [{"output": [1, 2]}]),
        ([[[1, 2], [3, 4]]], [[1, 2], [3, 4]], [{"output": [[1, 2], [3, 4]]}]),
        ([[[1, 2]]], [1, 2], [[1, 2]]),
    ],
)
def test_shapes_in_all_three_forms(tensor, single, batch):
    array = np.array(tensor)
    forms = [{"y": tensor}]
    for data in (array.ravel().tolist(), np.atleast_1d(array).tolist()):
        forms.append([{"name": "y", "shape": array.shape, "datatype": "FP64", "data": data}])
    if not isinstance(tensor, str):
        forms.append({"y": packed(array, array.dtype.name)})
    for outputs in forms:
        assert json.dumps(line_of(outputs=outputs)["y"]) == json.dumps(single)
        assert json.dumps(line_of(outputs=outputs, batch_size=1)["y"]) == json.dumps(batch)


def test_order_of_members():
    fields = {"eval_duration_us": 7.9, "dict_hash": -3, "id": "e", "model_version": 2, "sample_pct": 10}
    assert outcome(event(outputs={"b": 1, "a": 2}, batch_size=1, other=1, **fields)).texts == [
        b'{"q": 1,"eval_duration":7,"timestamp":"2026-01-31 23:59:59.999+00","dict_hash":-3,"b":[1],"a":[2],'
        b'"batch_size":1,"event_id":"e","model_version":2,"sample_pct":10.0}\n'
    ]


def test_a_taken_key_gets_underscores():
    line = line_of(request={"y": 0, "y_": 1, "event_id": 2}, outputs={"y": 3, "y__": 4}, id=5)
    assert line == {"y": 0, "y_": 1, "event_id": 2, "y__": 3, "y___": 4, "event_id_": 5}


def test_nothing_to_add():
    assert outcome(event(request={"timestamp": 1})).texts == [b'{"timestamp": 1}\n']


def test_the_files_hour_is_the_events():
    sink = run([event(), event(time_ms=TIME_MS + 1), event(request={"timestamp": 0}), event(model="n")])
    hour = TIME_MS // 3_600_000
    assert [(route.name, route.hour, one.first_offset, one.times) for route, one in sink.runs] == [
        ("m", hour, 0, [TIME_MS, TIME_MS]),
        ("m", hour + 1, 1, [TIME_MS + 1]),
        ("n", hour, 3, [TIME_MS]),
    ]


@pytest.mark.parametrize("seconds", [1793491200, 1793491200.0, "1793491200"])
def test_a_time_in_seconds_is_read_as_such(seconds):
    sink = outcome(event(time_ms=seconds))
    assert sink.lines[0]["timestamp"] == "2026-11-01 00:00:00.000+00"
    assert sink.runs[0][0].hour == 1793491200 // 3600


def test_non_finite_values_become_null_and_are_counted():
    values = [np.nan, np.inf, -np.inf, 1.5]
    outputs = {"bare": values, "packed": packed(values, "float32"), "huge": ["HUGE"] + [0.5] * 99}
    sink = outcome(event(request={"x": np.nan, "s": "NaN"}, outputs=outputs).replace(b'"HUGE"', b"-1e+9999"))
    nulled = [None, None, None, 1.5]
    assert sink.lines == [
        {"x": None, "s": "NaN", "timestamp": TIMESTAMP}
        | {"bare": nulled, "packed": nulled, "huge": [None] + [0.5] * 99}
    ]
    assert sink.counts["non_finite"] == 8
    assert outcome(event(request='{"x": NaN}')).counts["non_finite"] == 1


@pytest.mark.parametrize("number", [2**53 + 1, 2**64 - 1])
@pytest.mark.parametrize("settings", [{}, {"layout": "rows"}, {"drop_fields": ["other"]}])
def test_large_integers_stay_exact(number, settings):
    oip = [{"name": "y", "shape": [1, 2], "datatype": "UINT64", "data": [number, 1]}]
    for outputs in ({"y": [[number, 1]]}, {"y": packed([[number, 1]], "uint64")}, oip):
        [line] = outcome(event(request={"n": number}, id=number, outputs=outputs), **settings).lines
        assert (line["n"], line["event_id"], line["y"]) == (number, number, [number, 1])


def test_a_float32_keeps_its_short_spelling():
    assert line_of(outputs={"y": packed([0.1, 0.7], "float32")})["y"] == [0.1, 0.7]


def test_a_byte_order_mark_is_no_fault():
    assert outcome(b"\xef\xbb\xbf" + event(request='\ufeff{"q": 1}')).texts == outcome(event()).texts


def test_open_inference_answer():
    outputs = [
        {"name": "p", "shape": [2, 2], "datatype": "FP32", "data": [0.1, 0.9, 0.7, 0.3]},
        {"name": "label", "shape": [2, 1], "datatype": "BYTES", "parameters": {"a": 1}, "data": ["a", "b"]},
        {"name": "none", "shape": [0, 4], "datatype": "INT64", "data": []},
    ]
    assert line_of(outputs=outputs, batch_size=2) == {
        "q": 1,
        "p": [{"output": [0.1, 0.9]}, {"output": [0.7, 0.3]}],
        "label": ["a", "b"],
        "batch_size": 2,
    }
    assert rejection(event(outputs=outputs)).startswith("missing_batch_size")


def answer(**fields):
    return event(outputs=[{"name": "y", "shape": [2], "datatype": "INT8", "data": [1, 2]} | fields])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "no_data"),
        (b"", "no_data"),
        (b'{"model":"m","outputs":{}}', "no_data"),
        (event(request=None), "no_data"),
        (event(request=[1]), "bad_request"),
        (event(request=7), "bad_request"),
        (b"[]", "bad_event: Expected `object`"),
        (b'{"model":"m","request":{}}', "bad_event: the event has no `outputs`"),
        (event(model=""), "bad_event"),
        (event(model="é" * 101), "bad_event: the model's name is longer than 200 bytes"),
        (event(time_ms=TIME_MS * 1000), "bad_event"),
        (event(request={"q": "?"}).replace(b"?", b"\xff"), "bad_event: the text is not UTF-8"),
        (answer(shape=[3]), "bad_event: a tensor's shape needs 3 values, found 2"),
        (answer(shape=[-2]), "bad_event: in an output"),
        (answer(shape=[-1, -1]), "bad_event: a tensor's shape has a -1"),
        (answer(shape=[-1, 3]), "bad_event: a tensor's shape needs"),
        (answer(data=[[1], 2]), "bad_event: a tensor's data"),
        (answer(data=None), "bad_event: a tensor's data is not a list"),
    ],
)
def test_dead_letters(value, message):
    assert rejection(value).startswith(message)
