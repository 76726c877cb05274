"""The objects of pandas, Polars, Arrow, pydantic and OpenAI, and outputs that are no tensors."""

import datetime
import ipaddress
import json
import tracemalloc
import warnings
from collections import namedtuple

import numpy as np
import openai
import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import pytest
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from tests.client.offline import drops

ROW = {"age": 30, "email": "planted@example.org"}
FRAME = pd.DataFrame([ROW, ROW])
RECORDS = np.array([tuple(ROW.values())] * 2, [("age", "i4"), ("email", "U30")])
TABLES = [FRAME, pl.DataFrame([ROW, ROW]), pa.table(FRAME), RECORDS, RECORDS.view(np.recarray)]
ROWS = [FRAME.iloc[0], FRAME.set_axis(["a", "b"]).loc["a"], RECORDS[0]]
BIG = 2**53 + 1


def event(client):
    assert not drops(client)
    [message] = client.take()
    return json.loads(message)


@pytest.mark.parametrize("given", TABLES + ROWS, ids=type)
def test_names_are_kept_so_that_redaction_finds_them(client, given):
    client.log_inference("m", given, {})
    client.log_inference("m", {"user": given}, {})
    client.log_inference("m", {"deep": {"user": given}}, {})
    top, member, deep = client.lines(drop_fields=["email", "user.email", "deep.user.email"])
    assert top["age"] == member["user"]["age"] == deep["deep"]["user"]["age"] in (30, [30, 30])
    assert "planted" not in str([top, member, deep])


@pytest.mark.parametrize(
    "given",
    [FRAME["email"], FRAME.set_index("email", drop=False)["email"], namedtuple("Row", ROW)(**ROW)],
    ids=type,
)
def test_a_column_and_a_named_tuple_keep_their_names(client, given):
    client.log_inference("m", given, {})
    assert "planted" not in str(client.lines(drop_fields=["email"])[0])


def test_a_column_is_a_list_whatever_its_index(client):
    ages = FRAME.set_axis(["a", "b"])["age"]
    client.log_inference("m", {"age": ages}, {"y": ages})
    assert client.line() == {"age": [30, 30], "y": [30, 30]}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (pd.Series([BIG, None], dtype="Int64"), [BIG, None]),
        (pd.array([BIG, None], dtype="int64[pyarrow]"), [BIG, None]),
        (pl.Series([BIG, None]), [BIG, None]),
        (pa.array([BIG, None]), [BIG, None]),
        (np.ma.array([BIG, 1], mask=[0, 1]), [BIG, None]),
        (pd.NaT, None),
        (np.datetime64("NaT", "ns"), None),
        (np.array(["2026-01-31", "NaT"], "M8[D]"), ["2026-01-31", None]),
        (pd.Series([pd.NaT], dtype="M8[ns]"), [None]),
        (np.datetime64("2026-01-31T01:02:03", "ns"), "2026-01-31T01:02:03"),
        (datetime.timedelta(minutes=1, milliseconds=500), 60.5),
        (pd.Timedelta(seconds=2), 2),
        (np.timedelta64(1500, "ms"), 1.5),
        (ipaddress.ip_address("192.0.2.1"), "192.0.2.1"),
        (ipaddress.ip_network("2001:db8::/32"), "2001:db8::/32"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_are_exact_at_any_depth(client, value, expected):
    client.log_inference("m", {"a": value, "b": [{"c": value}]}, {"y": {"z": value}})
    sent = event(client)
    assert sent["request"] == {"a": expected, "b": [{"c": expected}]}
    assert sent["outputs"] == {"y": {"z": expected}}


def test_a_frames_integers_beside_a_null_are_exact(client):
    frame = pd.DataFrame({"n": pd.array([BIG, None], "Int64")})
    client.log_inference("m", frame, frame.rename(columns={"n": "y"}))
    assert client.line() == {"n": [BIG, None], "y": [BIG, None], "batch_size": 2}


def test_what_is_too_large_is_refused_before_it_is_written(new_client):
    client = new_client(max_message_bytes=1_000_000)
    array, frame = np.ones(25 * 2**17), pd.DataFrame(np.ones((20_000, 100)))
    columns = dict.fromkeys(map(str, range(100)), array[:20_000])
    values = [{"a": {"b": array}}, {"a": [array[:100_000]] * 99}, frame, {"a": [frame]}, columns]
    tracemalloc.start()
    for value in values:
        client.log_inference("m", value, {})
        client.log_inference("m", {}, value)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert drops(client) == {"too_large": 10} and peak < 2**23


@pytest.mark.parametrize(
    "outputs",
    [
        [{"label": "joy", "score": 0.9}, {"label": "anger", "score": 0.1}],
        [{"shape": "round"}, {"shape": [3, 4]}, 1, None],
        {"box": {"shape": [3, 4]}, "thing": {"shape": None}, "mixed": [[1], 2]},
    ],
)
def test_any_json_is_an_output_and_no_batch(client, outputs):
    for given in (outputs, json.dumps(outputs).encode()):
        client.log_inference("m", {}, given)
        sent = event(client)
        assert sent["outputs"] == outputs and "batch_size" not in sent
    for layout in ("mly", "rows", "envelope"):
        client.log_inference("m", {}, outputs)
        assert len(client.lines(layout=layout)) == 1


def test_a_response_that_is_no_json_is_text(client):
    client.log_inference("m", {}, b"Bad Gateway")
    assert client.line() == {"output": "Bad Gateway"}


def test_pydantic_models_with_arrays_and_with_a_root(client):
    class Scores(pydantic.BaseModel, arbitrary_types_allowed=True):
        y: np.ndarray

    client.log_inference("m", pydantic.RootModel[list[int]]([1, 2]), Scores(y=np.array([[3], [4]])))
    assert client.line() == {"input": [1, 2], "y": [3, 4], "batch_size": 2}


def test_openais_objects(client):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Hello"}}
    chat = ChatCompletion.construct(id="c", object="chat.completion", model="m", choices=[choice])
    request = {"messages": [chat.choices[0].message], "seed": openai.NOT_GIVEN, "n": openai.omit}
    client.log_inference("m", request, chat)
    sent = event(client)
    assert list(sent["request"]) == ["messages"] and sent["request"]["messages"][0]["content"] == "Hello"
    assert ChatCompletion.construct(**sent["outputs"]).model_dump() == chat.model_dump()
    client.log_inference("m", request, chat)
    assert client.lines(layout="envelope")[0]["outputs"] == {"content": "Hello", "finish_reason": "stop"}
    with warnings.catch_warnings(action="error"):
        client.log_inference("m", {}, CreateEmbeddingResponse.construct(data=[{"embedding": "AACAPw=="}]))
    assert event(client)["outputs"]["data"][0]["embedding"] == "AACAPw=="
