import json

import pytest

from inferlog.pipeline.tables import columns
from tests.pipeline.tables.stores import NOON, Logs, event


@pytest.fixture
def logs(tmp_path):
    return Logs(tmp_path)


def values(logs, column):
    rows = logs.sql(f"SELECT {column}, rescued FROM m ORDER BY file, line, row")
    return [(value, rescued and json.loads(rescued)) for value, rescued in rows]


def test_keys_become_columns_with_plain_names(logs):
    request = {
        "sepal length (cm)": 5.1,
        "zip": "01234",
        "a-b": 1,
        "a b": 2,
        "user": {"tags": ["x"]},
        "年齢": 3,
    }
    logs.commit([event(request, model_version="1.10"), event({"late": True}, model_version=1)])
    first = {"sepal_length_cm": 5.1, "zip": "01234", "a_b": 1, "a_b_2": 2, "user": {"tags": ["x"]}, "年齢": 3}
    assert values(logs, "request") == [
        (first | {"late": None}, None),
        (dict.fromkeys(first) | {"late": True}, None),
    ]
    logs.commit([event({"a b": 7, "user": {"age": 30}})])
    assert logs.sql("SELECT request.a_b_2, request.user.age, model_version FROM m ORDER BY file, line") == [
        (2, None, "1.10"),
        (None, None, "1"),
        (7, 30, None),
    ]


def test_a_column_of_lists_takes_a_lone_item(logs):
    logs.commit([event({"v": [1, 2], "w": [[1, 2]]})])
    logs.commit([event({"v": 0.5, "w": [3, 4]}), event({"v": "text"})])
    assert values(logs, "(request.v, request.w)") == [
        (([1, 2], [[1, 2]]), None),
        (([0.5], [[3, 4]]), None),
        ((None, None), {"request": {"v": "text"}}),
    ]


def test_integers_widen_when_a_fraction_comes_in_a_later_sync(logs):
    logs.commit([event({"n": 5, "deep": [{"v": [1]}]})])
    assert logs.sql("SELECT typeof(request.n) FROM m") == [("BIGINT",)]
    logs.commit([event({"n": 5.75, "deep": [{"v": [0.5]}]}, time_ms=NOON * 2)])
    assert values(logs, "(request.n, request.deep[1].v)") == [((5.0, [1.0]), None), ((5.75, [0.5]), None)]


@pytest.mark.parametrize("apart", [False, True])
def test_no_integer_is_rounded(logs, apart):
    big = 2**53 + 1
    events = [event({"a": big, "b": 0.5}), event({"a": 0.5, "b": big, "c": 2**64})]
    for some in [events[:1], events[1:]] if apart else [events]:
        logs.commit(some).sql("SELECT 1")
    assert values(logs, "(request.a, request.b)") == [
        ((big, 0.5), None),
        ((None, None), {"request": {"a": 0.5, "b": big, "c": 2**64}}),
    ]


def test_what_does_not_fit_is_rescued(logs):
    odd = {"age": "old", "Age": 3, "user": {"id": [1]}, "list": [1, "two"], "empty": [], "flag": 1}
    logs.commit(
        [event({"age": 30, "user": {"id": "u"}, "list": [0], "flag": True}), event(odd | {"none": None})]
    )
    logs.commit([b'{"model":"m","request":{"age":1e999},"outputs":{}}'])
    assert values(logs, "request.age")[:2] == [(30, None), (None, {"request": odd})]
    assert "1e999" in logs.sql("SELECT rescued FROM m ORDER BY file DESC")[0][0]


def test_an_empty_list_is_typed_by_its_neighbours(logs):
    logs.commit([event({"items": []}), event({"items": ["a"]})])
    assert values(logs, "request.items") == [([], None), (["a"], None)]


def test_columns_past_the_limits_are_rescued(logs):
    deep = 1
    for _ in range(100):
        deep = {"d": deep}
    logs.commit([event({"first": 1}), event({"deep": deep} | {f"k{n}": n for n in range(1100)})])
    request, rescued = values(logs, "request")[1]
    assert len(request) == columns.MAX_COLUMNS - 1  # and the output
    assert {k: v for k, v in request.items() if v is not None} | rescued["request"] == {"deep": deep} | {
        f"k{n}": n for n in range(1100)
    }
