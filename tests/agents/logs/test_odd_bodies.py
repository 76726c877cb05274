"""Streams and tables as servers beyond the usual ones write them."""

import json
import zlib

import pytest
import zstandard

from tests.agents.logs.running import Captured, pairs, run_call, shape_call

CHAT = {"model": "m", "messages": []}
PIECES = ["to jo@ex", "ample", ".org now"]


def sse(*events):
    return b"".join(b"data: %b\n\n" % (e if type(e) is bytes else json.dumps(e).encode()) for e in events)


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def json_lines(events):
    return b"".join(json.dumps(event).encode() + b"\n" for event in events)


def outputs(request, response, **settings):
    return [line["outputs"] for line in shape_call(request, response, settings)]


def csv(text):
    return Captured(text, "text/csv")


@pytest.mark.parametrize(
    ("stream", "key", "value"),
    [
        (
            sse(delta(content="a")) + b"event: ping\ndata: 12:00\n\n" + sse(delta(content="b")),
            "content",
            "ab",
        ),
        (sse(delta(content="a") | {"id": 1}, delta(content="b") | {"id": 2}), "content", "ab"),
        (sse("a\n", "b"), "output", "a\nb"),
        (sse(b"see ", b"[1]", b" now"), "output", "see [1] now"),
        (
            sse(
                delta(function_call={"name": "f", "arguments": "{"}), delta(function_call={"arguments": "}"})
            ),
            "function_call",
            {"name": "f", "arguments": "{}"},
        ),
        (sse({"error": False, "a": 1}), "output", [{"error": False, "a": 1}]),
    ],
)
def test_a_stream_is_put_together(stream, key, value):
    [line] = shape_call(CHAT, stream + sse(b"[DONE]"))
    assert line["outputs"][key] == value and "error" not in line


def test_tool_calls_with_one_index_stay_apart():
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    [answer] = outputs(CHAT, sse(*(delta(tool_calls=[call]) for call in calls)))
    assert answer["tool_calls"] == [call | {"type": "function"} for call in calls]


@pytest.mark.parametrize(
    "events",
    [
        [{"error": {"message": "oom"}}, b"[DONE]"],
        [{"token": {"text": "a"}}, {"error": "oom", "error_type": "generation"}],
        [{"type": "response.created", "response": {"output": []}}, {"type": "error", "message": "oom"}],
    ],
)
def test_a_stream_that_ends_in_an_error_has_failed(events):
    assert shape_call(CHAT, sse(*events), http_status=200)[0]["error"] == "oom"
    assert "oom" not in str(shape_call(CHAT, sse(*events), {"drop_fields": ["a"]}, http_status=200))


@pytest.mark.parametrize("form", [lambda events: sse(*events), json_lines])
def test_rules_see_across_the_events_of_any_stream(form):
    def said(pieces, **rules):
        [answer] = outputs(CHAT, form([{"by": "m", "delta": {"text": one}} for one in pieces]), **rules)
        assert {event["by"] for event in answer["output"]} == {"m"}
        return [event["delta"]["text"] for event in answer["output"]]

    assert said(PIECES, scrub=["email"]) == ["to [email] now", "", ""]
    assert said(PIECES, scrub=["ip"]) == PIECES
    assert said(["a@b.org", "c@d.org"], scrub=["email"]) == ["[email]", "[email]"]
    assert said(['{"a": 1, "ema', 'il": "jo"}'], drop_fields=["**.email"]) == ['{"a":1}', ""]
    assert said(['{"email": 1}', '{"email": 2}'], drop_fields=["**.email"]) == ["{}", "{}"]
    hashed = {"hmac_fields": ["**.email"]}
    assert said(['{"ema', 'il": "jo"}'], **hashed)[:1] == said(['{"email": "jo"}', "{}"], **hashed)[:1]


def test_the_rows_of_a_batch_are_no_pieces():
    rows = [{"text": "thanks"}, {"text": "@jo.smith"}]
    assert outputs([{"a": 1}, {"a": 2}], json_lines(rows), scrub=["email"]) == rows


def test_json_in_a_fence():
    answer = {"reply": '```json\n{"email": "jo", "a": 1}\n```\n'}
    assert outputs({}, answer, drop_fields=["outputs.reply.email"]) == [{"reply": '```json\n{"a":1}\n```\n'}]


def test_a_column_goes_from_any_table_and_prose_stays():
    def left(request):
        return shape_call(request, {}, {"drop_fields": ["**.email"]})[0]["request"]

    seldon = {"data": {"names": ["a", "email"], "ndarray": [[1, "jo"]]}}
    assert left(seldon) == {"data": {"names": ["a"], "ndarray": [[1]]}}
    assert left({"fields": ["email", "a"], "values": ["jo", 1]}) == {"fields": ["a"], "values": [1]}
    assert left(b"Write an email to my bank") == {"input": "Write an email to my bank"}


@pytest.mark.parametrize(
    ("answer", "key"), [(b"cat\ndog\ncat\n", "output"), (b"class\ncat\ndog\ncat\n", "class")]
)
def test_an_answer_of_words_keeps_its_first_row(answer, key):
    assert outputs(csv(b"1,2\n3,4\n5,6\n"), csv(answer)) == [{key: word} for word in ("cat", "dog", "cat")]


def test_numbers_that_json_would_not_have_and_pipes():
    assert outputs([[1], [2]], csv(b".5,+1.\n.25,2.\n")) == [{"output": [0.5, 1]}, {"output": [0.25, 2]}]
    assert outputs({}, csv(b"a|b\n1|x\n")) == [{"a": 1, "b": "x"}]


def test_a_refusal_and_embeddings_of_another_type():
    refused = {"object": "response", "output": [{"type": "message", "content": [{"refusal": "no"}]}]}
    assert outputs(CHAT, refused)[0]["refusal"] == "no"
    assert "refusal" not in outputs(CHAT, refused, drop_outputs=["refusal"])[0]
    halves = {"object": "list", "data": [{"embedding": "ADwAQA=="}]}
    assert outputs({"input": "a", "embed_dtype": "float16"}, halves) == [{"embedding": "ADwAQA=="}]


@pytest.mark.parametrize("answer", [b"[1,0]", b'{"predictions":[1,0]}', b'{"y":[1,0]}', csv(b"1\n0\n")])
@pytest.mark.parametrize("rows", [[["good"], ["bad"]], [["gold", "eu"], ["free", "us"]]])
def test_a_request_of_words_keeps_its_first_row(rows, answer):
    lines = shape_call(csv("\n".join(map(",".join, rows)).encode()), answer)
    assert [line["request"] for line in lines] == [{"input": row if row[1:] else row[0]} for row in rows]
    assert [line["request"] for line in shape_call(csv(b"text\ngood\nbad"), answer)] == [
        {"text": "good"},
        {"text": "bad"},
    ]


def requests(request, response, **settings):
    return [line["request"] for line in shape_call(request, response, settings)]


@pytest.mark.parametrize(("index", "kept"), [([0, 1], False), ([1042, 7], True), (["a", "b"], True)])
def test_a_frames_index_is_kept_unless_it_only_numbers_the_rows(index, kept):
    frame = {"dataframe_split": {"index": index, "columns": ["x"], "data": [[1], [2]]}}
    found = requests(frame, {"predictions": [0, 1]})
    assert [row.get("index") for row in found] == (index if kept else [None, None])


@pytest.mark.parametrize(("shape", "rows"), [([-1], [1, 2, 3, 4]), ([-1, 2], [[1, 2], [3, 4]])])
def test_a_shape_of_minus_one_takes_its_size_from_the_data(shape, rows):
    tensors = [{"name": "x", "shape": shape, "datatype": "INT32", "data": [1, 2, 3, 4]}]
    lines = shape_call({"inputs": tensors}, {"outputs": tensors})
    assert pairs(lines) == [({"x": row}, {"x": row}) for row in rows]


def test_deflate_needs_no_header_to_say_so():
    for level in (1, 5, 6, 9):
        assert requests(zlib.compress(b'{"a":1}', level), {}) == [{"a": 1}]
    assert requests(b"x^2 + 1", {}) == [{"input": "x^2 + 1"}]


def test_a_cut_zstd_body_is_not_taken_for_a_whole_one():
    cut = zstandard.compress(b"word " * 100_000)[:-3]
    [(_, detail), *_] = run_call(cut, {}).rejects
    assert "ends early" in detail
    assert shape_call(cut, {}, cut_off=True)[0]["request"]["input"].startswith("word word")


@pytest.mark.parametrize("results", [[3.5, 4.0], [[["a", 0.9], ["b", 0.1]], [["a", 0.2], ["b", 0.8]]]])
def test_tensorflow_servings_examples_are_rows(results):
    shared = {"signature_name": "s", "context": {"shop": 7}}
    for count in (1, 2):
        request = shared | {"examples": [{"x": x} for x in range(count)]}
        lines = shape_call(request, {"results": results[:count]})
        assert pairs(lines) == [({"x": x} | shared, {"results": results[x]}) for x in range(count)]


def test_the_examples_of_a_prompt_are_no_rows():
    for other in ({"question": "why"}, {"context": "some text"}):
        request = other | {"examples": [{"x": 1}, {"x": 2}]}
        assert requests(request, {"answers": ["a", "b"]}) == [request]
