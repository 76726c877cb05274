"""What a server hands over, and the line that the worker makes of it."""

import dataclasses
import datetime
import decimal
import enum
import json
import math
import random
import time
import uuid
from base64 import b64decode
from types import MappingProxyType

import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import sparse

from inferlog_client.json_text import dumps, writable
from tests.client.offline import drops, parse, shape


class Foreign:
    """Like a tensor of PyTorch, JAX or pandas."""

    def __init__(self, values):
        self._values = values

    def __array__(self, dtype=None, copy=None):
        return np.array(self._values)


class Frame(Foreign):
    """Like a data frame of pandas or Polars."""

    @property
    def columns(self):
        return list(self._values)

    def __getitem__(self, name):
        return Foreign(self._values[name])


class Model(pydantic.BaseModel):
    a: list[int]


@dataclasses.dataclass
class Fields:
    a: object
    _private: int = 0


class Colour(enum.Enum):
    RED = "red"


BODY = b'{"a": [1,\r\n 2]}\n'


@pytest.mark.parametrize(
    "given",
    [
        *[BODY, BODY.decode(), bytearray(BODY), memoryview(BODY), b"\xef\xbb\xbf" + BODY],
        *[{"a": a} for a in ([1, 2], (1, 2), range(1, 3), np.array([1, 2]), Foreign([1, 2]))],
        *[
            {"a": a}
            for a in (np.array([1, 0, 2])[::2], np.array([1, 2], ">i4"), [np.longlong(1), np.int8(2)])
        ],
        *[MappingProxyType({"a": [1, 2]}), Model(a=[1, 2]), Fields([1, 2]), Frame({"a": [1, 2]})],
    ],
)
def test_forms_of_a_request(client, given):
    client.log_inference("m", given, {"y": 1})
    assert client.line() == {"a": [1, 2], "y": 1}


@pytest.mark.parametrize("given", [[1, 2], b"[1, 2]", np.array([1, 2]), Foreign([1, 2])])
def test_a_request_without_names_is_called_input(client, given):
    client.log_inference("m", given, {})
    assert client.line() == {"input": [1, 2]}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (2**64 - 1, 2**64 - 1),
        (2**70, 2**70),
        (decimal.Decimal("1.5"), 1.5),
        (datetime.date(2026, 1, 31), "2026-01-31"),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (type("NAType", (), {})(), None),
        (Colour.RED, "red"),
        ({1: "a", None: "b"}, {"1": "a", "null": "b"}),
        (b"text", "text"),
        (b"\xff\xfe", "//4="),
        ("a\ud800", "a?"),
        (np.float32(0.1), 0.1),
        (np.array(["a", "é"]), ["a", "é"]),
        (np.array(["NaT"], "M8[ns]"), [None]),
        (np.ma.array([1.0, 2.0], mask=[0, 1]), [1.0, None]),
        (sparse.csr_array([[0, 5, 0]]), {"shape": [3], "indices": [1], "values": [5]}),
    ],
)
def test_values_that_json_lacks(client, value, expected):
    client.log_inference("m", {"a": value}, {})
    assert client.line() == {"a": expected}


@pytest.mark.parametrize("body", [b'{"a":1},"model":"other","x":{}', b'{"a":', b"\x89PNG", b"7", b""])
def test_a_body_that_is_no_object_becomes_a_dead_letter_of_its_own_model(client, body):
    client.log_inference("m", body, {})
    [message] = client.take()
    assert json.loads(message)["model"] == "m"
    assert len(shape([message]).rejects) == 1


OPEN_INFERENCE = {"name": "y", "shape": [2, 1], "datatype": "FP32"}
TWO_ROWS = {"y": [{"output": [1, 2]}, {"output": [3, 4]}], "batch_size": 2}


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ({}, {}),
        ({"y": np.float32(0.1), "label": "cat"}, {"y": 0.1, "label": "cat"}),
        ({"y": np.array([0.1, 0.9], np.float32)}, {"y": [0.1, 0.9]}),
        ({"y": np.array([[2**64 - 1]], np.uint64)}, {"y": 2**64 - 1}),
        ({"y": np.array([["a"], ["b"]])}, {"y": ["a", "b"], "batch_size": 2}),
        ({"y": [[1, 2], [3, 4]]}, TWO_ROWS),
        ({"y": [np.array([1, 2]), np.array([3, 4])]}, TWO_ROWS),
        ({"y": np.array([[1, 3], [2, 4]]).T}, TWO_ROWS),
        ({"y": Foreign([[1, 2], [3, 4]])}, TWO_ROWS),
        ({"y": sparse.csr_matrix([[1, 2], [3, 4]])}, TWO_ROWS),
        (b'{"y": [[1, 2], [3, 4]]}', TWO_ROWS),
        (np.array([[0.5]]), {"output": 0.5}),
        (Frame({"y": [1, 2], "z": ["a", "b"]}), {"y": [1, 2], "z": ["a", "b"], "batch_size": 2}),
        ("text", {"output": "text"}),
        (Model(a=[1, 2]), {"a": [1, 2]}),
        (Fields(np.array([[1], [2]])), {"a": [1, 2], "batch_size": 2}),
        ([OPEN_INFERENCE | {"data": [1, 2]}], {"y": [1, 2], "batch_size": 2}),
        ([OPEN_INFERENCE | {"data": np.array([[1], [2]])}], {"y": [1, 2], "batch_size": 2}),
    ],
)
def test_forms_of_outputs(client, outputs, expected):
    client.log_inference("m", {}, outputs)
    assert client.line() == expected


def test_batch_size_makes_a_flat_output_one_value_per_row(client):
    client.log_inference("m", {"a": [7, 8]}, {"y": np.array([1, 2])}, batch_size=2)
    assert [(line["a"], line["y"]) for line in client.lines(layout="rows")] == [(7, 1), (8, 2)]


def test_any_numeric_output_arrives_with_its_values(client):
    kinds = arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.unsigned_integer_dtypes()

    @given(arrays.arrays(kinds | arrays.floating_dtypes(), st.tuples(st.integers(2, 9), st.integers(2, 20))))
    def check(array):
        client.log_inference("m", {}, {"y": array})
        rows = np.array([row["output"] for row in client.line()["y"]], dtype=object)
        finite = np.isfinite(array)
        assert (rows[finite].astype(array.dtype) == array[finite]).all()
        assert all(value is None for value in rows[~finite])

    check()


def test_large_tensors_are_packed(client):
    image, table = np.random.default_rng(1).random((3, 224, 224), np.float32), np.ones((1000, 24), np.uint8)
    client.log_inference("m", {"image": image, "table": table}, {"big": np.ones(65), "small": np.ones(64)})
    [message] = client.take()
    outputs, [line] = json.loads(message)["outputs"], parse(shape([message]))
    assert outputs["big"]["dtype"] == "float64" and outputs["small"] == [1] * 64
    assert line["big"] == [1] * 65 and line["table"] == table.tolist()
    assert line["image"]["shape"] == [3, 224, 224] and b64decode(line["image"]["base64"]) == image.tobytes()


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_non_finite_values_become_null_and_are_counted(client, bad):
    request = {"a": bad, "b": np.array([bad]), "c": [np.float32(bad)], "none": None, "text": "NaN null"}
    client.log_inference("m", request, {"x": bad, "y": [1, bad], "z": np.array([1, bad])})
    client.log_inference("m", json.dumps({"a": bad}).encode(), {})
    sink = shape(client.take())
    first, second = parse(sink)
    expected = {"a": None, "b": [None], "c": [None], "x": None, "y": [1, None], "z": [1, None]}
    assert first.items() >= (expected | {"none": None, "text": "NaN null"}).items()
    assert second["a"] is None and sink.non_finite == 7


_TEXT = st.sampled_from(["", "null", 'é"\n'])
_LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | _TEXT | st.datetimes() | st.uuids()
_LEAVES |= arrays.arrays(np.float32, 2) | st.floats(width=32).map(np.float32)


@given(st.recursive(_LEAVES, lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner), max_leaves=8))
def test_the_single_call_writes_what_the_walk_writes(value):
    assert dumps(value, 10**6) == dumps(writable(value, 10**6), 10**6)


def test_metadata(client):
    fields = {"eval_duration_us": 812.9, "model_version": "3", "dict_hash": np.int64(-5), "time_ms": 1001}
    assert client.log_inference("m", {}, {}, id=np.int64(7), **fields) == 7
    expected = {"eval_duration": 812, "timestamp": "1970-01-01 00:00:01.001+00", "dict_hash": -5}
    assert client.lines() == [expected | {"event_id": 7, "model_version": "3"}]


def test_id_and_time_are_set(client):
    start, ids = time.time_ns() // 10**6, []
    for _ in range(3):
        random.seed(1)
        ids.append(client.log_inference("m", {}, {}))
    events = list(map(json.loads, client.take()))
    assert [event["id"] for event in events] == ids and len(set(ids)) == 3
    assert all(start <= event["time_ms"] <= time.time() * 1000 for event in events)


@pytest.mark.parametrize("size", [2, 1000])
def test_the_caller_may_reuse_its_buffers(client, size):
    array, body, values = np.ones(size), bytearray(b'{"a": 1}'), [1]
    client.log_inference("m", {"a": array, "b": values}, {"y": array})
    client.log_inference("m", memoryview(body), {"y": values})
    array[:], body[6], values[0] = 2, ord("2"), 2
    first, second = client.lines()
    assert first["a"] == first["y"] == [1] * size and first["b"] == [1]
    assert second["a"] == second["y"] == 1


def test_a_timed_block_has_the_request_from_before_and_the_outputs_from_after(client):
    request, scores = {"a": np.ones(2)}, np.zeros(2)
    start = time.perf_counter()
    with client.timed("m", request, id="x") as call:
        request["a"][:] = 2
        call.outputs, call.batch_size = {"y": scores}, 2
        time.sleep(0.01)
        scores[:] = 3
    most = (time.perf_counter() - start) * 1e6
    scores[:] = 4
    [line] = client.lines()
    assert (line["a"], line["y"], line["batch_size"], line["event_id"]) == ([1, 1], [3, 3], 2, call.id)
    assert 10_000 <= line["eval_duration"] <= most


def test_a_timed_block_that_raises_can_be_left_out(client):
    with pytest.raises(ZeroDivisionError), client.timed("m", {}, log_errors=False) as call:
        call.outputs = 1 / 0
    assert not client.take() and not drops(client)
