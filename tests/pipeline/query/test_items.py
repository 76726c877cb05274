"""Labels that name an item or an answer's own id, and the view of labels."""

import json

import pyarrow as pa
import pyarrow.parquet
import pytest

import inferlog
from inferlog.agents.labels.labels import LabelChecker
from inferlog.pipeline.query import labels as label_files
from inferlog.pipeline.query.join import Join
from inferlog.pipeline.query.labels import LabelSource, NoLabels, labels_of
from inferlog.pipeline.query.sql import ALL_TIMES
from inferlog.pipeline.query.workspace import Workspace
from inferlog.schemas.messages.label import decode_labels, encode_label
from tests.pipeline.admin.erasure.test_erase import holders
from tests.pipeline.evaluation.labelled import Labelled, call, label
from tests.pipeline.query.test_join import batch, joined
from tests.pipeline.rankers import ranking
from tests.pipeline.tables.stores import DAY, NOON, event

SCORES = {7: 0.1, 8: 0.9, 9: 0.5}


def test_the_later_label_counts_whether_it_names_the_item_or_the_row(tmp_path):
    logs = Labelled(tmp_path).commit(
        [*(ranking(id, SCORES) for id in "abc"), ranking("f", SCORES, error="x")]
    )
    logs.label(
        [
            *(label("a", 1, item=7), label("a", 2, item="7"), label("a", 3, item=8.0), label("a", 4, row=1)),
            *(label("b", 1, row=2), label("b", 5, item=9), label("b", 1, item=7), label("b", None, item=7)),
            *(label("c", 1, item=7), label("c", None)),
            *(label("a", 1, item=404), label("x", 1, item=7), label("f", 1, item=7)),
        ]
    )
    found, counts, _ = joined(logs)
    assert found == {("a", 0): 2, ("a", 1): 4, ("b", 2): 5}
    assert (counts["replaced"], counts["unknown_ids"], counts["of_failed_calls"]) == (5, 2, 1)
    found, counts, _ = joined(logs, missing=0)
    assert len(found) == 9 and found["c", 0] == 0 and (counts["matched"], counts["filled"]) == (3, 6)
    assert 'label of item "8" 3' in logs.run("show", "a").stdout


def test_items_with_a_field_for_an_id_and_items_that_the_ranker_added(tmp_path):
    added = ranking("c", SCORES, user="v")
    added["outputs"]["results"].append({"item_id": 99, "score": 0.0})
    logs = Labelled(tmp_path).commit([ranking("a", SCORES), ranking("b", {9: 0.1, 3: 0.2}), added])
    logs.label([label("u", 1, item=9), label("v", 2, item=99)])
    assert joined(logs, join_on="user")[0] == {("a", 2): 1, ("b", 0): 1, ("c", 3): 2}


def test_a_missing_label_stays_off_a_call_whose_label_is_ambiguous(tmp_path):
    logs = Labelled(tmp_path).commit(map(batch, "ab")).label([label("a", 1), label("b", 1, row=0)])
    assert joined(logs, missing=0)[0] == {("b", 0): 1, ("b", 1): 0, ("b", 2): 0}


def test_the_item_field_is_found_only_where_the_values_leave_no_doubt(tmp_path):
    def logs(name, rows, item):
        made = Labelled(tmp_path / name).commit([event({"instances": rows}, {"y": [0.1, 0.2]}, id="a")])
        return made.label([label("a", 1, item=item)])

    assert joined(logs("odd", [{"code": "x", "n": 1}, {"code": "y", "n": 2}], "y"))[0] == {("a", 1): 1}
    assert joined(logs("named", [{"sku": 1, "n": 2}, {"sku": 2, "n": 1}], 2))[0] == {("a", 1): 1}
    two = logs("two", [{"sku": 1, "ad_id": 2}, {"sku": 2, "ad_id": 1}], 2)
    with pytest.raises(NoLabels, match=r"request.ad_id, request.sku; name one with --item"):
        joined(two)
    assert joined(two, item="ad_id")[0] == {("a", 0): 1}
    with pytest.raises(NoLabels, match="no field of the rows has"):
        joined(logs("none", [{"sku": 5, "n": 1}, {"sku": 6, "n": 2}], 2))
    single = Labelled(tmp_path / "single").commit([call("a")]).label([label("a", 1, item="any")])
    assert joined(single)[0] == {("a", 0): 1}


def test_items_come_from_files_and_http_bodies(tmp_path):
    logs = Labelled(tmp_path / "store").commit([ranking("a", SCORES)])
    (tmp_path / "a.csv").write_text("\ufeffID;Item ID;Label\r\na;8.0;1\r\n")
    (tmp_path / "b.csv").write_text("id,clicked,label\na,8,1\n")
    (tmp_path / "c.jsonl").write_text('{"id": "a", "item": 8, "label": 1}\n{"id": "a", "row": 0, "label": 0}')
    pyarrow.parquet.write_table(pa.table({"id": ["a"], "item": [8.0], "label": [1]}), tmp_path / "d.parquet")
    for name, *flags in (["a.csv"], ["b.csv", "--item-column", "clicked"], ["c.jsonl"], ["d.parquet"]):
        found = logs.evaluate("--labels", str(tmp_path / name), "--missing-label", "0", *flags)
        assert found["groups"][0]["roc_auc"] == 1
    logs.label(map(encode_label, decode_labels(json.dumps([label("a", 1, item=8)]).encode())))
    assert joined(logs)[0] == {("a", 1): 1}


def test_rules_reach_a_labels_item(tmp_path, monkeypatch):
    def logs(name, **rules):
        made = Labelled(tmp_path / name, hmac_key="key", models={"m": rules})
        made.commit([ranking("a", {"secret-1": 0.1, "secret-2": 0.9})])
        checker = LabelChecker(made.settings.models, b"key")
        return made.commit([label("a", 1, item="secret-2")], 0, checker, "labels")

    for number, path in enumerate(["item_id", "request.items.item_id", "**.Item_ID"]):
        hashed = logs(str(number), hmac_fields=[path], scrub=["email", "phone"])
        assert joined(hashed)[0] == {("a", 1): 1} and not holders(hashed, "secret")
    assert not holders(logs("dropped", drop_fields=["item_id"]), "secret")
    assert joined(logs("other", hmac_fields=["user", "user.id"]))[0] == {("a", 1): 1}
    (config := tmp_path / "c.toml").write_text('[models.m]\nhmac_fields = ["item_id"]')
    (file := tmp_path / "l.csv").write_text("id,item,label\na,secret-2,1\na,secret-1,0")
    monkeypatch.setenv("INFERLOG_HMAC_KEY", "key")
    assert hashed.evaluate("--labels", str(file), "--config", str(config))["matched"] == 2


def test_a_label_may_have_the_id_of_the_answer(tmp_path):
    logs = Labelled(tmp_path).commit(map(call, "abcde"))
    logs.label([label("r-a", 1), label("a", 2), label("r-b", 3), label("c", 4), label("same", 5)])
    own_id = "CASE id WHEN 'c' THEN 'same' WHEN 'd' THEN 'same' WHEN 'e' THEN 'c' ELSE 'r-' || id END"
    with Workspace(logs.tables()) as workspace:
        table = workspace.table_of("m")
        others = "COLUMNS(lambda name: name <> 'response_id')"
        calls = workspace.create_view(
            "calls", f"SELECT {others}, {own_id} AS response_id FROM {workspace.read(table)}"
        )
        labels = LabelSource().for_join(workspace, workspace.read(workspace.label_table_of("m")))
        join = Join(workspace, calls, table, ALL_TIMES, labels, LabelSource(), "false")
        found = dict(workspace.rows(f"SELECT id, label::INTEGER FROM {join.view} WHERE label NOTNULL"))
        assert [one.label for one in labels_of(workspace, {"m"}, "a", "r-a")] == [1, 2]
        assert found == {"a": 2, "b": 3, "c": 4} and (join.counts.replaced, join.counts.ambiguous) == (1, 1)


def test_the_view_of_labels_joins_to_the_rows_and_is_read_only_when_used(tmp_path, monkeypatch):
    logs = Labelled(tmp_path).commit([ranking("a", SCORES), ranking("old", SCORES, time_ms=NOON - DAY)])
    logs.label(
        [label("a", 0, item=8), label("a", True, item=8), label("a", "cat", row=0), label("old", 1, row=0)]
    )
    logs.label([label("x", {"paid": 3})])
    copies, copy = [], label_files._load_table
    monkeypatch.setattr(label_files, "_load_table", lambda *all: copies.append(1) or copy(*all))
    db = inferlog.connect(tmp_path, since="2026-01-31")
    assert db.sql("SELECT count(*) FROM m").fetchall() == [(3,)] and db.sql("DESCRIBE m_labels").fetchall()
    assert not copies
    sql = "SELECT request.item_id, label, label_number FROM m JOIN m_labels USING (id, row) ORDER BY row"
    assert db.sql(sql).fetchall() == [(7, "cat", None), (8, "true", 1)]
    unfit = "SELECT id, problem, label ->> 'paid' FROM m_labels WHERE problem NOTNULL"
    assert db.sql(unfit).fetchall() == [("x", "unknown_ids", "3")]
    assert db.cursor().sql("SELECT count(*) FROM m_labels a, m_labels b").fetchall() == [(9,)]
    assert len(copies) == 1
    assert logs.run("query", sql, "--format", "csv").stdout.count("\n") == 4


def test_a_model_keeps_a_name_that_ends_in_labels(tmp_path):
    logs = Labelled(tmp_path).commit([call("a"), call("b", model="m_labels"), call("c", model='o"dd')])
    logs.label([label("a", 1), label("b", 2, model="m_labels")])
    for view, column, rows in (
        ("m_labels", "id", ["b"]),
        ("m_labels_", "label", ["1"]),
        ("M_labels_labels", "label", ["2"]),
        ('"o""dd_labels"', "label", []),
    ):
        assert logs.run("query", f"SELECT {column} FROM {view}", "--format", "csv").stdout.split()[1:] == rows
