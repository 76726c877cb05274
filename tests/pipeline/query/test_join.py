import json
import random
import time
from datetime import UTC, datetime

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferlog.pipeline.query.labels import LabelSource, NoLabels
from inferlog.pipeline.query.selection import Selection
from inferlog.pipeline.query.sql import ALL_TIMES, MACROS, class_of, number_of
from inferlog.pipeline.query.workspace import Workspace
from tests.pipeline.evaluation.labelled import Labelled, call, label
from tests.pipeline.tables.stores import DAY, NOON

LAYOUTS = ["mly", "rows", "envelope"]


def joined(logs, times=ALL_TIMES, as_of=None, **source):
    """Each labelled row's label, the counts that are not 0, and the notes."""
    selection, notes = Selection("m", times, labels=LabelSource(**source), as_of=as_of), []
    with Workspace(logs.tables()) as workspace:
        found = selection.run(workspace, notes.append)
        rows = workspace.rows(f"SELECT id, row, label FROM {found.view} WHERE label NOTNULL")
    counts = {name: count for name, count in vars(found.join.counts).items() if count != 0}
    return {(id, row): json.loads(text) for id, row, text in rows}, counts, notes


def batch(id, size=3, **more):
    return call(id, [[0.1]] * size, {"x": list(range(size))}, batch_size=size, **more)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_labels_find_their_rows_and_none_is_guessed(tmp_path, layout):
    logs = Labelled(tmp_path, models={"m": {"layout": layout}})
    logs.commit([call(42), call("007"), call("bare"), *map(batch, "abcd"), batch("one", 1)])
    logs.label(
        [
            *(label("42", "int"), label(7, "not 007")),
            *(label("a", [0, None, 1]), label("b", 1), label("c", [1, 0]), label("one", 5)),
            *(label("d", "last", row=2), label("d", "past the end", row=3)),
        ]
    )
    found, counts, _ = joined(logs)
    assert found == {("42", 0): "int", ("a", 0): 0, ("a", 2): 1, ("d", 2): "last", ("one", 0): 5}
    assert counts == {"matched": 5, "unlabelled": 11, "labels": 8, "unknown_ids": 2, "ambiguous": 2}


def test_the_latest_label_wins_by_time_and_then_by_order(tmp_path):
    logs = Labelled(tmp_path).commit([*map(call, "abc"), *map(batch, "def")])
    logs.label([label("a", "new", time_ms=NOON + 1), label("b", "z"), label("c", 1), label("d", [1, 1, 1])])
    logs.label([label("e", 9, row=0), label("f", [1, 1, 1])])
    logs.label([label("a", "backdated"), label("b", "y"), label("c", None), label("d", 0, row=1)])
    logs.label([label("e", [2, 2, 2]), label("f", None)])
    found, counts, _ = joined(logs)
    assert found == {("a", 0): "new", ("b", 0): "y", ("d", 0): 1, ("d", 1): 0, ("d", 2): 1} | {
        ("e", row): 2 for row in range(3)
    }
    assert counts["replaced"] == 8


def test_a_reused_id_is_ambiguous_even_outside_the_range_but_a_retry_is_not(tmp_path):
    logs = Labelled(tmp_path, models={"m": {"layout": "envelope"}})
    failed = {"http_status": 500, "outputs": None}
    logs.commit([call("reused", request={"x": 2}, time_ms=NOON - DAY), call("old", time_ms=NOON - DAY)])
    logs.commit([call("retry") | failed, call("retry"), call("failed") | failed, call("reused")])
    logs.commit([call("shadow", model_version="1"), call("shadow", model_version="2")])
    logs.label([label(id, 1) for id in ("reused", "old", "retry", "failed", "shadow")])
    found, counts, _ = joined(logs, times=range(NOON, NOON + DAY))
    assert set(found) == {("retry", 0), ("shadow", 0)}
    others = {"ambiguous": 1, "outside_range": 1, "of_failed_calls": 1}
    assert counts == {"matched": 3, "unlabelled": 1, "failed": 2, "labels": 5} | others


@pytest.mark.parametrize("seed", range(2))
def test_counting_the_labels_of_single_calls_gives_what_counting_their_rows_gives(tmp_path, seed):
    chance = random.Random(seed)
    kinds = [{}, {}, {"time_ms": NOON - 1}, {"http_status": 500}, {"batch_size": 1, "outputs": {"y": [1]}}]
    calls = [call(n, response_id=f"r{n}") | chance.choice(kinds) for n in range(60)]
    logs = Labelled(tmp_path).commit([*calls, *(call(n, http_status=500) for n in range(9))])
    values, rows = [0, 1, None, [1], [None], [1, 2], "null"], [{}, {}, {"row": 0}, {"row": 1}]
    ids = (f"{chance.choice(['', 'r'])}{chance.randrange(70)}" for _ in range(120))
    logs.label([label(id, chance.choice(values), **chance.choice(rows)) for id in ids])
    with Workspace(logs.tables()) as workspace:
        join = Selection("m", range(NOON, NOON + 1), labels=LabelSource()).run(workspace).join
        assert workspace.row(f"SELECT count(label) FROM {join.view}") == (join.counts.matched,)


def test_a_batch_that_stayed_one_row_takes_no_label(tmp_path):
    logs = Labelled(tmp_path).commit([call("a", [[1], [2]], batch_size=3), call("b")])
    found, counts, _ = joined(logs.label([label("a", [1, 2, 3]), label("b", 1)]))
    assert (found, counts["ambiguous"]) == ({("b", 0): 1}, 1)


def test_a_join_on_a_field_takes_rescued_and_widened_values(tmp_path):
    orders = [7, 7, 8.5, "A-9", 10]
    logs = Labelled(tmp_path).commit([call(n, request={"Order no": one}) for n, one in enumerate(orders)])
    logs.label([label(7.0, "seven"), label("A-9", "nine"), label(0, "a call's id")])
    found, counts, _ = joined(logs, join_on="order no")
    assert found == {("0", 0): "seven", ("1", 0): "seven", ("3", 0): "nine"} and counts["unknown_ids"] == 1


def test_a_field_that_a_batch_shares_takes_rows_and_lists_as_its_id_does(tmp_path):
    def ordered(id, order):
        return call(id, [[0.1]] * 3, {"x": [1, 2, 3], "order": order}, batch_size=3)

    logs = Labelled(tmp_path).commit([*(ordered(id, id.upper()) for id in "abcd"), ordered("e", list("PPQ"))])
    logs.label([label("A", 1, row=0), label("A", 1, row=3), label("B", [4, None, 6]), label("C", "all")])
    logs.label([label("C", "own", row=1), label("D", 1), label("D", None)])
    logs.label([label("P", 7, row=0), label("Q", 8, row=2)])
    found, counts, _ = joined(logs, join_on="order")
    assert found == {("a", 0): 1, ("b", 0): 4, ("b", 2): 6, ("e", 2): 8} | {
        ("c", row): one for row, one in enumerate(["all", "own", "all"])
    }
    assert (counts["unknown_ids"], counts["ambiguous"]) == (1, 1)


def test_sampled_out_calls_are_told_from_unknown_ids_where_that_can_be_known(tmp_path):
    logs = Labelled(tmp_path, models={"m": {"sample_pct": 25, "sample_salt": "s"}})
    logs.commit([call(n) for n in range(200)]).label([label(n, 1) for n in range(200)])
    _, counts, _ = joined(logs, sample_salt="s")
    assert counts["sampled_out"] == 200 - counts["matched"] > 100 and "unknown_ids" not in counts
    _, unsalted, _ = joined(logs)
    assert unsalted["sampled_out"] is None and unsalted["unknown_ids"] == counts["sampled_out"]
    strangers = Labelled(tmp_path / "other", models={"m": {"sample_pct": 50}}).commit(
        list(map(call, range(9)))
    )
    with pytest.raises(NoLabels, match=r"20 of 20 labels fit no call\."):
        joined(strangers.label([label(f"order-{n}", 1) for n in range(20)]))


def test_as_of_ignores_what_is_later_by_its_time_or_by_its_arrival(tmp_path):
    logs = Labelled(tmp_path).commit([call("a"), call("b")]).label([label("a", 1)])
    logs.label([label("a", 2, time_ms=NOON + DAY), label("b", 2, time_ms=4 * 10**12)])
    found, _, notes = joined(logs, as_of=NOON + 1)
    assert found == {("a", 0): 1} and "only their own times count" in notes[0]
    time.sleep(0.01)
    now = int(datetime.now(UTC).timestamp() * 1000)
    time.sleep(0.01)
    logs.commit([call("a", request={"x": 5})]).label([label("b", "backdated")])
    found, _, notes = joined(logs, as_of=now)
    assert found == {("a", 0): 2} and notes == ["Ignoring 1 label stored after --as-of."]


def test_no_match_is_an_error_that_shows_both_sides(tmp_path):
    logs = Labelled(tmp_path).commit([call("req-1")])
    with pytest.raises(NoLabels, match="no labels of 'm'"):
        joined(logs)
    with pytest.raises(NoLabels, match="a call's id is 'req-1', and a label's id is 'REQ_1'"):
        joined(logs.label([label("REQ_1", 1)]))


def test_labels_under_a_misspelt_model_are_named(tmp_path):
    logs = Labelled(tmp_path).commit([call("a")]).label([label("a", 1), label("a", 2, model="M")])
    found, _, notes = joined(logs)
    assert found == {("a", 0): 1} and "1 label sent for 'M'" in notes[0]


def test_a_member_of_labels_that_are_objects(tmp_path):
    logs = Labelled(tmp_path).commit([call("a"), batch("b", 2)])
    logs.label([label("a", {"paid": 1}), label("a", {"other": 2}), label("b", [{"paid": 0}, {"paid": 1}])])
    assert joined(logs, member="paid")[0] == {("a", 0): 1, ("b", 0): 0, ("b", 1): 1}


def test_show_has_the_labels(tmp_path):
    logs = Labelled(tmp_path).commit([call("a")]).label([label("a", 1), label("ab", 2), label("a", "two")])
    assert [one["label"] for one in json.loads(logs.run("show", "a", "--json").stdout)["labels"]] == [
        1,
        "two",
    ]
    assert '"two" at 2026-01-31T12:00:00.000Z' in logs.run("show", "a").stdout


DB = duckdb.connect().execute(MACROS)
SPELLINGS = st.from_regex(r"\A(-?[0-9]{1,22}(\.[0-9]{1,3})?([eE][+-]?[0-9]{1,3})?|TRUE|false|nan|inf)\Z")
VALUES = (
    st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | SPELLINGS | st.text()
)


@settings(max_examples=15)
@given(st.lists(VALUES, min_size=40, max_size=60))
def test_python_and_sql_agree_on_classes_and_numbers(values):
    texts = [json.dumps(value) for value in values]
    rows = "SELECT scalar_of(unnest(?::JSON[])) AS t"
    found = DB.execute(f"SELECT class_of(t), number_of(t) FROM ({rows})", [texts]).fetchall()
    assert found == [(class_of(value), number_of(value)) for value in values]


def test_a_label_with_a_calls_time_is_for_that_call_alone(tmp_path):
    days = [NOON, NOON + DAY, NOON + 2 * DAY]
    logs = Labelled(tmp_path).commit([call("a", time_ms=day) for day in days])
    logs.commit([call("clash"), call("clash", request={"x": 2}), batch("b", 2)])
    logs.label(
        [label("a", "old", call_time_ms=NOON), label("a", "any"), label("b", [1, 2], call_time_ms=NOON)]
    )
    logs.label([label("a", text, call_time_ms=days[1]) for text in ("wrong", "own")])
    logs.label([label("a", None, call_time_ms=days[2]), label("a", 0, call_time_ms=NOON + 1)])
    logs.label([label("clash", 1, call_time_ms=NOON)])
    sql = """
        SELECT label FROM m JOIN m_labels USING (id, row)
        WHERE time = coalesce(call_time, time) ORDER BY id, time, row
    """
    assert logs.run("query", sql, "--format", "csv").stdout.split()[1:] == ["any", "own", "1", "2"]
    assert joined(logs)[1] == {
        "matched": 4,
        "unlabelled": 3,
        "labels": 8,
        "unknown_ids": 1,
        "ambiguous": 1,
        "replaced": 4,
    }
    assert joined(logs, times=range(days[1], days[2]))[0] == {("a", 0): "own"}


def test_the_label_of_an_expired_call_does_not_go_to_a_later_call_with_its_id(tmp_path):
    now = int(time.time() * 1000)
    calls = [call("reused", 1, {"x": 1}, time_ms=now - 10 * DAY), call("reused", 0, {"x": 2}, time_ms=now)]
    logs = Labelled(tmp_path).commit([*calls, call("own", 1, time_ms=now)])
    logs.label([label("reused", 1, time_ms=now - 3 * DAY), label("own", 1, time_ms=now - 1000)])
    assert logs.run("table sync", "--keep-days", "5").exit_code == 0
    assert logs.sql("SELECT count(*) FROM m") == [(2,)]
    assert logs.run(
        "query", "SELECT id, problem FROM m_labels ORDER BY 1", "--format", "csv"
    ).stdout.split() == [
        "id,problem",
        "own,",
        "reused,ambiguous",
    ]
