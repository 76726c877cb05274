"""The envelope layout: a row has the same members, whichever form its body had."""

import gzip
import hashlib
import json
from random import Random

import brotli
import numpy as np
import pytest
from msgspec.structs import replace

from inferlog.agents.logs import fast_path, models
from inferlog.agents.logs.layouts import envelope
from inferlog.agents.logs.layouts.lines import Lines
from inferlog.schemas.calls import rows as splitting
from inferlog.schemas.calls.decoding import call_of_halves
from inferlog.schemas.messages.half import Half
from tests.agents.logs.running import TIME_MS, Captured, event, outcome, packed, pairs, run, shape_call
from tests.agents.logs.test_fast_line import random_event
from tests.agents.logs.test_wire import ENVELOPE

PEOPLE = [{"age": 30, "plan": "gold"}, {"age": 41, "plan": "free"}]
RISKS = [{"risk": 0.5}, {"risk": 0.25}]


def lines(value, **settings):
    sink = outcome(value, layout="envelope", **settings)
    assert not sink.rejects
    for line in sink.lines:
        ENVELOPE.validate(line)
    return sink.lines


def columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def tensors(rows):
    return [
        {"name": name, "shape": [len(rows), 1], "datatype": "BYTES", "data": values}
        for name, values in columns(rows).items()
    ]


def table(rows, separator=",", end="\n"):
    return "".join(separator.join(map(str, row)) + end for row in [rows[0], *map(dict.values, rows)]).encode()


def split(rows):
    return {"columns": list(rows[0]), "data": [list(row.values()) for row in rows]}


REQUESTS = {
    "tensors": lambda rows: {"inputs": tensors(rows)},
    "instances": lambda rows: {"instances": rows},
    "inputs": lambda rows: {"inputs": rows},
    "columns": lambda rows: {"inputs": columns(rows)},
    "split": lambda rows: {"dataframe_split": split(rows)},
    "bare split": split,
    "records": lambda rows: {"dataframe_records": rows},
    "array": lambda rows: rows,
    "JSON lines": lambda rows: "".join(json.dumps(row) + "\n" for row in rows).encode(),
    "CSV": table,
    "CSV from a spreadsheet": lambda rows: b"\xef\xbb\xbf" + table(rows, ";", "\r\n") + b"\r\n",
    "CSV below a title": lambda rows: Captured(b"People,\n\n" + table(rows), "text/csv"),
    "gzip": lambda rows: gzip.compress(json.dumps(rows).encode()),
    "brotli": lambda rows: Captured(brotli.compress(json.dumps(rows).encode()), None, "br"),
}
RESPONSES = {
    "tensors": lambda rows: {"outputs": tensors(rows)},
    "predictions": lambda rows: {"predictions": rows},
    "columns": lambda rows: {"predictions": columns(rows)},
    "array": lambda rows: rows,
    "CSV": lambda rows: Captured(table(rows), "text/csv"),
}


def test_every_member():
    fields = {"id": "a1", "time_ms": TIME_MS, "model_version": 7, "eval_duration_us": 812.5, "sample_pct": 10}
    fields |= {"http_status": 200, "route": "/predict", "tags": {"region": "eu", "try": 2}, "batch_size": 2}
    value = event(request=columns(PEOPLE), outputs=columns(RISKS), **fields)
    assert outcome(value, layout="envelope").texts[1] == (
        b'{"id":"a1","row":1,"time":"2026-01-31T23:59:59.999Z","model":"m","model_version":"7","batch_size":2,'
        b'"eval_duration_us":812,"sample_pct":10.0,"http_status":200,"route":"/predict",'
        b'"tags":{"region":"eu","try":"2"},"request":{"age":41,"plan":"free"},"outputs":{"risk":0.25},'
        b'"form":{"format":"json","lists":["age","plan"]}}\n'
    )


def test_a_call_with_no_id_is_known_by_its_place():
    assert run([event()], first_offset=12, layout="envelope").lines[0]["id"] == "events/3/12"


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("answer", RESPONSES)
@pytest.mark.parametrize("form", REQUESTS)
def test_each_form_gives_the_same_rows(form, answer, count):
    found = shape_call(REQUESTS[form](PEOPLE[:count]), RESPONSES[answer](RISKS[:count]))
    assert pairs(found) == list(zip(PEOPLE[:count], RISKS, strict=False))


@pytest.mark.parametrize("form", ["tensors", "instances", "columns", "split", "array"])
@pytest.mark.parametrize(
    "outputs", [{"risk": [0.5, 0.25]}, {"risk": packed([[0.5], [0.25]], "float32")}, RISKS]
)
def test_an_event_gives_them_too(form, outputs):
    found = lines(event(id=1, request=REQUESTS[form](PEOPLE), outputs=outputs))
    assert pairs(found) == list(zip(PEOPLE, RISKS, strict=True))


def test_options_are_repeated_in_each_row():
    found = shape_call({"instances": [1, 2], "params": {"k": 3}}, {"predictions": [7, 8]})
    assert pairs(found) == [({"instances": n, "params": {"k": 3}}, {"predictions": n + 6}) for n in (1, 2)]


def test_rows_that_do_not_agree_stay_whole():
    request, response = {"instances": PEOPLE}, {"predictions": [1, 2, 3]}
    assert pairs(shape_call(request, response)) == [(request, response)]


def test_rows_from():
    request, response = {"job": {"people": PEOPLE}, "k": 1}, {"risk": [0.5, 0.25]}
    assert pairs(shape_call(request, response)) == [(request, response)]
    found = shape_call(request, response, {"rows_from": "job.people"})
    assert pairs(found) == [(one | {"k": 1}, risk) for one, risk in zip(PEOPLE, RISKS, strict=True)]


def test_csv_gets_types_but_keeps_leading_zeros():
    [line] = shape_call(b'zip,n,x,ok,note,gap\n01234,7,1.5,True,"a, b",\n', b"1")
    assert line["request"] == {"zip": "01234", "n": 7, "x": 1.5, "ok": True, "note": "a, b", "gap": None}


def test_csv_that_is_said_to_have_no_header():
    kind = "text/csv; header=absent"
    found = shape_call(Captured(b"gold,eu\nfree,us\n", kind), Captured(b"yes\nno\n", kind))
    assert pairs(found) == [
        ({"input": ["gold", "eu"]}, {"output": "yes"}),
        ({"input": ["free", "us"]}, {"output": "no"}),
    ]


def test_text_bytes_and_bodies_that_were_not_kept():
    image = b"\x89PNG\r\n\x1a\n\0"
    assert pairs(shape_call(b"Hello, world", image, {"keep_files": False})) == [
        ({"input": "Hello, world"}, {"output": {"bytes": 9, "sha256": hashlib.sha256(image).hexdigest()}})
    ]
    assert pairs(shape_call(Captured(b"", size=5, sha256="ab"), b"0.5")) == [
        ({"input": {"bytes": 5, "sha256": "ab"}}, {"output": 0.5})
    ]


def test_a_body_that_inflates_past_the_limit_is_kept_as_its_checksum():
    bomb = gzip.compress(b" " * (2**25 + 1), 1)
    assert shape_call(bomb, b"1")[0]["request"]["input"]["bytes"] == len(bomb)


def stream(*chunks):
    return "".join(f"event: x\r\ndata: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks).encode()


def test_the_responses_api_whole_streamed_and_cut():
    message = {"type": "message", "content": [{"type": "output_text", "text": "Hi there"}]}
    whole = {"object": "response", "status": "completed", "output": [message]}
    whole["usage"] = {"input_tokens": 3, "output_tokens": 2}
    deltas = [{"type": "response.output_text.delta", "delta": text} for text in ("Hi", " there")]
    request = {"model": "m", "input": "Hello"}
    outputs = {
        "content": "Hi there",
        "finish_reason": "stop",
        "prompt_tokens": 3,
        "completion_tokens": 2,
    }
    assert pairs(shape_call(request, whole)) == [(request, outputs)]
    streamed = stream(*deltas, {"type": "response.completed", "response": whole})
    [line] = shape_call(request, streamed, first_token_us=9)
    assert line["outputs"] == outputs | {"first_token_us": 9}
    [line] = shape_call(request, stream(*deltas)[:-9], cut_off=True)
    assert (line["outputs"]["content"], line["error"]) == (
        "Hi",
        "the stream ended before the answer was finished",
    )


def test_a_stream_that_breaks_down_is_a_failed_call():
    said = {"choices": [{"delta": {"content": "Hi"}}]}
    [line] = shape_call(
        {"model": "m"}, stream(said, {"error": {"message": "out of memory"}}), http_status=200
    )
    assert (line["outputs"]["content"], line["error"]) == ("Hi", "out of memory")


def test_a_lone_half():
    assert [(line["error"], line["request"]) for line in shape_call(PEOPLE, None)] == [
        ("no response", one) for one in PEOPLE
    ]
    assert [(line["error"], line["outputs"]) for line in shape_call(None, RISKS)] == [
        ("no request", one) for one in RISKS
    ]


FAILED = event(id=1, outputs=None, http_status=500, error="é" * 600, route="/p", tags={"a": "b"})


def test_a_failed_call_needs_no_outputs_and_is_kept_whatever_the_sampling():
    [line] = lines(FAILED, sample_pct=0)
    assert (line["error"], line["outputs"], "sample_pct" in line) == ("é" * 500, {}, False)
    assert lines(FAILED, sample_pct=0, keep_errors=False) == []
    assert lines(event(id=1, http_status=503))[0]["error"] == "Service Unavailable"


@pytest.mark.parametrize("layout", ["mly", "rows"])
def test_flat_lines_end_with_how_the_call_went(layout):
    went = {"http_status": 500, "error": "boom", "route": "/p", "tags": {"a": "b"}}
    [plain] = outcome(event(id=1, outputs={"y": 1}), layout=layout).lines
    [line] = outcome(event(id=1, outputs={"y": 1}, **went), layout=layout).lines
    assert list(line.items()) == list((plain | went).items())
    assert outcome(FAILED, layout=layout, sample_pct=0).lines[0]["http_status"] == 500


def test_other_spellings_of_a_failure():
    assert lines(event(id=1, http_status="503"))[0]["error"] == "Service Unavailable"
    assert lines(event(id=1, error={"code": 7, "message": "boom"}))[0]["error"] == "boom"
    assert [lines(event(id=1, error=one))[0].get("error") for one in (True, ["boom"], False, [], [0.1])] == [
        *("failed", '["boom"]', None, None, None)
    ]


def test_call_fields_of_a_wrong_type_are_ignored():
    assert lines(event(id=1, http_status="ok", error={"a": 1}, route=1, tags=[1])) == lines(event(id=1))


@pytest.mark.parametrize("seed", range(2))
def test_the_fast_path_writes_what_the_search_for_rows_does(seed, monkeypatch):
    rng = Random(seed)
    values = [random_event(rng).encode() for _ in range(1500)]
    values += [value.replace(b'"q"', key) for value in values[:300] for key in (b'"inputs"', b'"prompt"')]
    values += [value.replace(b'"y"', b'"predictions"') for value in values[:300]]
    values += [value.replace(b'"y"', b'"output"') for value in values[:300]]
    taken, fast_line = [], fast_path.fast_event_line
    monkeypatch.setattr(
        fast_path, "fast_event_line", lambda *given: taken.append(fast_line(*given)) or taken[-1]
    )
    results = [run(values, layout="envelope")]
    assert sum(map(bool, taken)) > 100
    monkeypatch.setattr(fast_path, "fast_event_line", lambda *_: b"")
    results.append(run(values, layout="envelope"))
    fast, plain = ((one.lines, one.rejects, one.counts) for one in results)
    assert fast == plain


@pytest.mark.parametrize("shape", [(2, 300), (2, 20, 15), (1, 3, 10, 20), (600, 1), (600,)])
def test_a_long_tensor_is_cut_into_its_shape(shape):
    values = (np.arange(600) / 4).reshape(shape)
    tensor = {"name": "x", "shape": shape, "datatype": "FP32", "data": values.ravel().tolist()}
    found = shape_call(json.dumps({"inputs": [tensor]}, indent=1).encode(), None)
    rows = values.ravel() if shape[-1] == 1 else values
    assert [line["request"] for line in found] == [{"x": row} for row in rows.tolist()]


@pytest.mark.parametrize("layout", ["mly", "rows", "envelope"])
def test_line_breaks_in_a_binary_bodys_header_do_not_reach_the_line(layout):
    tensor = {"name": "x", "shape": [1], "datatype": "UINT8", "parameters": {"binary_data_size": 1}}
    header = json.dumps({"inputs": [tensor], "parameters": {"k": [1]}}, indent=1)
    assert len(shape_call(header.encode() + b"\7", b"1", {"layout": layout})) == 1


CELLS = [
    1,
    "a",
    "[",
    "a,b",
    None,
    [],
    [1],
    ["a,b"],
    [1, 2],
    [[1, 2]],
    [[1], [2]],
    [{"a": 1, "b": 2}],
    {"a": [1]},
]


def test_a_batchs_lines_are_those_of_its_rows_one_by_one(monkeypatch):
    rng = Random(0)

    def members():
        pools = {
            name: rng.sample(CELLS, rng.randint(1, 2)) for name in rng.sample(["a", "%b", "instances"], 2)
        }
        return {name: rng.choices(pool, k=rng.choice([3, 3, 3, 1])) for name, pool in pools.items()}

    def one_by_one(call):
        asked, answered, size = splitting.rows(call)
        first = envelope._envelope(call, "", call.time_ms, 100, None, None, None)
        pairs = enumerate(zip(asked.each(), answered.each(), strict=True))
        forms = splitting.forms_of(call, asked)
        lines = [
            replace(first, row=n, batch_size=size, request=a, outputs=b, form=forms[n > 0])
            for n, (a, b) in pairs
        ]
        return Lines(b"".join(map(envelope._text, lines)), len(lines))

    made = [event(id="\0", batch_size=3, request=members(), outputs=members()) for _ in range(600)]
    values = [json.dumps(json.loads(value), indent=rng.choice([None, 1])).encode() for value in made]
    fast = run(values, layout="envelope").texts
    monkeypatch.setitem(models._LAYOUTS, "envelope", one_by_one)
    monkeypatch.setattr(splitting, "_rows", lambda _, items: list(map(splitting._row, items)))
    assert fast == run(values, layout="envelope").texts and len(fast) > 1500


# For every field of a half, values beside its usual one.
HALF_FIELDS = {
    "model": ["n"],
    "id": ["", 7],
    "time_us": [0, 5999],
    "model_version": ["", "2", "3"],
    "route": ["", "/p?q"],
    "tags": [{}, {"a": "é"}, {"b": "", "a": "x"}],
    "sample_pct": [2.5],
    "sample_salt": ["s"],
    "sample_key": ["a"],
    "content_encoding": ["", "br", "deflate"],
    "size": [3],
    "sha256": ["", "ab"],
    "cut_off": [True],
    "status": [None, 399, 400],
    "error": ["", "lost"],
    "duration_us": [None, 0],
    "first_token_us": [0, 4],
    "key": [b"k"],
    "content_type": ["text/csv"],
    "body": [b"", b"{}", b"[1]", b'{"a": [\n1]}', b'{"a":NaN}', b'{"a":1,"a":2}\n'],
}
BODY_KEYS = ["a", "b"] * 15 + [
    "id",
    "model",
    "model_version",
    "error",
    "data",
    "batch_size",
    "instances",
    "outputs",
]


def random_half(rng, is_response):
    body = json.dumps({rng.choice(BODY_KEYS): rng.choice(CELLS) for _ in range(2)}).encode()
    usual = {"model": "m", "id": "a", "time_us": 1000, "status": 200, "duration_us": 9, "body": body}
    others = {name: rng.choice(values) for name, values in HALF_FIELDS.items() if rng.random() < 0.1}
    return Half(is_response=is_response, **usual | others)


def test_the_fast_path_for_halves_writes_what_the_plain_version_does():
    for_pairing = {"is_response", "is_followed", "is_piece", "is_replayed", "body_id"}
    assert {*HALF_FIELDS, *for_pairing} == set(Half.__struct_fields__)
    rng, taken = Random(0), 0
    for _ in range(5000):
        halves = random_half(rng, False), random_half(rng, True)
        if line := envelope.fast_captured_line(*halves):
            call = call_of_halves(*halves)
            assert line == envelope.envelope_lines(call).text and not call.request.non_finite, halves
            taken += 1
    assert 1000 < taken < 3000
