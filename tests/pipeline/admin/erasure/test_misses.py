"""Ways in which an erasure could leave a person's rows behind and still report success."""

import json
import shutil
import time

import pandas
import pytest

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.tables.delta import Table
from tests.e2e.harness import parse_lines
from tests.pipeline.admin.erasure.test_erase import GONE, WHERE, erase, holders, users, verified
from tests.pipeline.evaluation.labelled import Labelled, label
from tests.pipeline.sink.running import Killed
from tests.pipeline.tables.stores import NOON, Logs, event
from tests.pipeline.training.sets.sets import Made


@pytest.mark.parametrize("where", ["id=gone", f"request.user={GONE}"])
def test_training_sets_that_have_outlived_logs_and_table(tmp_path, where):
    logs = Labelled(tmp_path, models={"m": {"layout": "envelope"}})
    logs.commit(
        event({"user": user, "messages": [{"role": "user", "content": user}]}, {"content": "hi"}, id=call)
        for call, user in (("gone", GONE), ("stays", "ann"))
    )
    logs.label([label("gone", 1), label("stays", 0)])
    sets = {
        form: Made(logs, "--format", form, "--split", "time:100", name=form)
        for form in ("recordio", "parquet", "chat")
    }
    for folder in ("logs", "tables"):
        shutil.rmtree(tmp_path / folder)
    receipt = erase(logs, "--where", where)
    assert (receipt["rows"], receipt["expired_files"]) == ({"manifests": 3, "labels": 1}, 1)
    assert sets["recordio"].split().ids.tolist() == ["stays#0"]
    assert pandas.read_parquet(sets["parquet"].folder / "train")["id"].tolist() == ["stays"]
    assert GONE not in (sets["chat"].folder / "train.jsonl").read_text()


def test_the_receipt_counts_the_files_that_expire_has_deleted(tmp_path):
    logs = Logs(tmp_path).commit([event({"user": GONE})])
    logs.commit([event({"user": GONE}, time_ms=int(time.time() * 1000))])
    assert logs.run("expire", "--keep-days", "2").exit_code == 0
    receipt = erase(logs)
    assert (receipt["rows"], receipt["expired_files"]) == ({"logs": 1}, 1) and verified(logs)["ok"]


def test_a_value_written_as_in_sql_or_in_another_case(tmp_path):
    spellings = [GONE, GONE.title(), f" {GONE} ", "ann"]
    logs = Logs(tmp_path).commit([event({"user": "bob"}), *(event({"user": one}) for one in spellings)])
    for where in (f"request.user='{GONE}'", f"request.user = {GONE}", f"request.user=={GONE}"):
        with pytest.raises(SetupError, match="not SQL"):
            erase(logs, "--where", where)
    with pytest.raises(SetupError, match="UTF-8"):
        erase(logs, "--where", "id=\udcff")
    assert (
        "2 rows stay and have the value in another letter case"
        in logs.run("erase", "--where", f"request.user={GONE}", "--yes").output
    )
    assert erase(logs, "--where", f"request.user= {GONE} ")["rows"] == {"logs": 1}


def test_a_field_that_came_to_be_hashed_and_that_not_every_call_has(tmp_path):
    Logs(tmp_path).commit([event({"user": GONE})])
    logs = Logs(tmp_path, hmac_key="secret", models={"m": {"hmac_fields": ["user"]}})
    logs.commit([event({}), event({"user": None}), event({"user": GONE})], partition=1)
    with pytest.raises(SetupError, match="needs the workers' key"):
        erase(logs)


@pytest.mark.parametrize("layout", ["mly", "envelope"])
def test_no_request_keeps_a_sync_or_an_erasure_from_its_file(tmp_path, layout):
    odd = ["9" * 5000, "-1e999", "1e" + "9" * 30, '{"a":' * 120 + "1" + "}" * 120]
    line = '{"model":"m","id":"%d","time_ms":%d,"request":{"user":%s,"odd":%s},'
    line += '"outputs":{"y":[1,2]},"batch_size":2}'
    logs = Logs(tmp_path, models={"m": {"layout": layout}})
    logs.commit((line % (n, NOON, json.dumps([GONE, "ann"]), one)).encode() for n, one in enumerate(odd))
    logs.commit([event({"user": "ann", "text": '["\\u0041",' + "[" * 950 + "]" * 951})])
    assert len(users(logs)) == 9
    assert erase(logs)["rows"] == {"logs": 4}
    assert erase(logs, "--where", "request.text=B")["rows"] == {}
    assert users(logs) == ["ann"] * 5 and holders(logs) == [] and verified(logs)["ok"]
    for n, one in enumerate(odd):
        assert one[1:-1] in logs.run("show", str(n), "--json").stdout


def test_an_erasure_that_dies_before_the_tables_still_gets_its_receipt(tmp_path, monkeypatch):
    def die(*_):
        raise Killed

    logs = Logs(tmp_path).commit([event({"user": user}) for user in (GONE, "ann")])
    logs.sql("SELECT 1")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Table, "commit", die)
        erase(logs)
    assert erase(logs)["rows"] == {"logs": 1}
    assert "_rewrites/0.json" in logs.run("erase", *WHERE).stderr


@pytest.mark.parametrize("layout", ["mly", "rows", "envelope"])
@pytest.mark.parametrize("expired", [False, True])
def test_an_error_or_a_query_that_repeats_the_value(tmp_path, layout, expired):
    batch = {"instances": [{"user": GONE}, {"user": "ann"}]}
    logs = Logs(tmp_path, models={"m": {"layout": layout}}).commit(
        [
            event(batch, {"y": [1, 2]}, http_status=422, error=f"no such user: {GONE}"),
            event(batch, {"y": [1, 2]}, route=f"/predict?user={GONE}"),
            event({"n": 1}, route=f"/predict?user={GONE}"),
            event({"instances": [{"user": "bob"}] * 2}, {"y": [1, 2]}, error="no such user: bob"),
        ]
    )
    assert len(users(logs)) == 7
    if expired:
        shutil.rmtree(tmp_path / "logs")
    erase(logs)
    assert users(logs) == ["bob", "bob"] and holders(logs) == []


def test_a_model_is_searched_however_its_name_was_spelled(tmp_path):
    logs = Logs(tmp_path).commit(event({"user": GONE}, model=name) for name in ("churn", "Churn", "other"))
    assert erase(logs, *WHERE, "--model", "churn")["rows"] == {"logs": 2}
    with pytest.raises(SetupError, match="no logs of 'chrun'"):
        erase(logs, *WHERE, "--model", "chrun")


def test_a_value_under_a_key_that_the_request_repeats(tmp_path):
    request = f'{{"user":"{GONE}","user":"ann"}}'
    logs = Logs(tmp_path).commit([event(request), event({"user": "bob", "friend": GONE + "s"})])
    assert holders(logs) and erase(logs)["rows"] == {"logs": 1} and users(logs) == ["bob"]


def test_a_short_value_that_a_form_or_xml_has_under_the_fields_name(tmp_path):
    forms = ["user=%s&x=1", "<r><user>%s</user></r>", '<r user="%s"/>', '--x\nform-data; name="user"\n\n%s\n']
    calls = [event({"body": form % user}, id=user) for form in forms for user in ("u17", "u170")]
    calls += [
        event({"n": [1, 2]}, id=id, route=f"/p?{key}=u17") for id, key in (("u17", "user"), ("u170", "ad"))
    ]
    logs = Logs(tmp_path).commit(calls)
    erase(logs, "--where", "**.user=u17")
    assert logs.sql("SELECT id FROM m") == [("u170",)] * 5


def test_a_label_that_only_equals_the_value_stays(tmp_path):
    logs = Labelled(tmp_path)
    logs.commit([event({"user": 250000}, id="gone"), *(event({"user": 1}, id=call) for call in "abcd")])
    labels = [250000, {"price": 250000}, {"user": 250000}, "as user 250000 said"]
    logs.label([label(call, one) for call, one in zip("abcd", labels, strict=True)])
    assert erase(logs, "--where", "request.user=250000")["rows"] == {"logs": 1, "labels": 2}
    [path] = tmp_path.glob("labels/**/*.gz")
    assert [line["id"] for line in parse_lines(path.name, path.read_bytes())] == ["a", "b"]


def test_a_malformed_form_that_escapes_a_letter_of_the_fields_name(tmp_path):
    logs = Logs(tmp_path, models={"m": {"layout": "envelope"}})
    logs.commit(event(f"us%65r={user}&x") for user in ("u1", "u2"))
    assert erase(logs, "--where", "request.user=u1")["rows"] == {"logs": 1}
