import io
import json
import shutil
import time
from datetime import date

import pandas
import polars
import pytest

import inferlog
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.store.store import StoreError
from inferlog.pipeline.tables import extra
from inferlog.schemas.errors import DataError
from tests.pipeline.tables.stores import DAY, NOON, Logs, event


@pytest.fixture
def logs(tmp_path):
    events = [event({"zip": f"0123{n}"}, time_ms=NOON + n * DAY, sample_pct=25) for n in range(3)]
    return Logs(tmp_path / "store").commit([*events, event({}, model="other")])


def test_every_format(logs, tmp_path):
    sql = "SELECT request.zip, weight, time FROM m ORDER BY time LIMIT 1; -- the first"
    assert "01230" in logs.run("query", sql).stdout
    assert (
        logs.run("query", sql, "--format", "csv").stdout
        == "zip,weight,time\n01230,4.0,2026-01-31 12:00:00+00\n"
    )
    assert json.loads(logs.run("query", sql, "--format", "jsonl").stdout)["zip"] == "01230"
    data = logs.run("query", sql, "--format", "parquet").stdout_bytes
    logs.run("query", sql, "-o", f"{tmp_path}/it's.parquet")
    assert polars.read_parquet(io.BytesIO(data)).equals(polars.read_parquet(tmp_path / "it's.parquet"))
    assert not (tmp_path / "store/tables/other").exists()


def test_times_are_those_of_the_calls(logs):
    def zips(*times):
        return logs.run(
            "query", "SELECT request.zip FROM m ORDER BY 1", "--format", "csv", *times
        ).stdout.split()[1:]

    assert zips("--since", "2026-02-01T12:00", "--until", "2026-02-02T12:00") == ["01231"]
    assert zips("--until", "2026-01-01") == []


def test_results_for_pandas_and_polars(logs):
    db = inferlog.connect(logs.url, since="2026-02-01")
    assert db.sql("SHOW TABLES").fetchall() == [("m",), ("m_labels",), ("other",), ("other_labels",)]
    result = db.sql("SELECT request.zip, time FROM m ORDER BY time")
    assert result.pl()["zip"].to_list() == result.df()["zip"].tolist() == ["01231", "01232"]
    assert result.df()["time"][0] == pandas.Timestamp("2026-02-01T12:00Z")


@pytest.mark.parametrize("name", ['x"; DROP VIEW m; --', "it's", "../up", "%2F", "a b*", "模型", "date=1"])
def test_names_stay_text(tmp_path, name):
    logs = Logs(tmp_path / "store").commit([event({name: name}, model=name)])
    sql = 'SELECT model, request.* FROM "{}"'.format(name.replace('"', '""'))
    assert list(json.loads(logs.run("query", sql, "--format", "jsonl").stdout).values()) == [name, name]
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_an_empty_key_has_a_column(tmp_path):
    assert Logs(tmp_path).commit([event({"": 1})]).sql("SELECT request._ FROM m") == [(1,)]


def test_models_that_differ_in_case_are_not_mixed_up(tmp_path):
    logs = Logs(tmp_path).commit([event({}, model="ctr"), event({}, model="CTR")])
    with pytest.raises(SetupError, match="does not exist"):
        logs.run("query", "FROM ctr")
    assert (
        logs.run("query", "SELECT model FROM ctr", "--model", "CTR", "--format", "csv").stdout
        == "model\nCTR\n"
    )


def test_without_write_access_it_says_how_far_the_table_is_behind(logs, monkeypatch):
    def refuse(*_):
        raise StoreError("can't write: Access Denied")

    logs.sql("SELECT 1")
    logs.commit([event({}), event({})])
    monkeypatch.setattr(logs.store, "write", refuse)
    assert logs.sql("SELECT count(*) FROM m") == [(3,)]
    assert "is 2 log lines behind" in logs.warnings[0] and "Access Denied" in logs.warnings[0]
    with pytest.raises(SetupError, match="no table yet"):
        logs.sql("SELECT 1", "other")


def test_mistakes_get_a_message(logs, tmp_path, monkeypatch):
    with pytest.raises(SetupError, match="no logs of 'nope'; it has 'm', 'other'"):
        logs.run("table sync", "--model", "nope")
    with pytest.raises(SetupError, match="syntax error"):
        logs.run("query", "SELEC 1 FROM m")
    with pytest.raises(SetupError, match="has no journal"):
        inferlog.connect(tmp_path / "nothing")
    monkeypatch.setattr(extra, "find_spec", lambda name: None)
    with pytest.raises(SetupError, match=r"pip install 'inferlog\[tables\]'"):
        logs.run("query", "FROM m")


def test_a_spreadsheet_gets_no_formula(tmp_path):
    texts = ["=1+1", "@SUM(A1)", "-cmd|x", "-1.5", "+49 (30) 1234"]
    logs = Logs(tmp_path).commit([event({"t": text}) for text in texts])
    lines = logs.run("query", "SELECT request.t FROM m ORDER BY line", "--format", "csv").stdout.splitlines()
    assert lines[1:] == [f"'{text}" for text in texts[:3]] + texts[3:]


def test_show_finds_a_call_in_the_tables_alone(tmp_path):
    batch = event({"a b": [1, "\x1b[2J"]}, {"y": [3, 4]}, id="it's", batch_size=2)
    logs = Logs(tmp_path).commit([event({}, id=7, model="other"), batch])
    logs.run("table sync")
    shutil.rmtree(tmp_path / "logs")
    shown = json.loads(logs.run("show", "it's", "--json").stdout)
    rows = [(row["row"], row["request"], row["outputs"]) for row in shown["rows"]]
    assert rows == [(0, {"a b": 1}, {"y": 3}), (1, {"a b": "\x1b[2J"}, {"y": 4})]
    assert shown["files"] == [f"file://{tmp_path}/{shown['rows'][0]['file']}"]
    assert "\x1b" not in logs.run("show", "it's").stdout
    assert '"other"' in logs.run("show", "7").stdout
    with pytest.raises(DataError, match="no call has this id"):
        logs.run("show", "8")


def test_a_model_without_a_table_keeps_no_reader_from_the_others(tmp_path, caplog):
    logs = Logs(tmp_path).commit([event({}, id="a")])
    logs.run("table sync")
    logs.commit([event({}, model="new")])
    db = inferlog.connect(tmp_path, sync=False, since=date(2026, 1, 31))
    assert db.sql("SELECT id FROM m").fetchall() == [("a",)] and "'new' has no table yet" in caplog.text
    assert "Left out: 'new'" in logs.run("show", "a", "--no-sync").stderr
    with pytest.raises(SetupError, match="must be before"):
        inferlog.connect(tmp_path, since="2026-02-01", until="2026-01-01")


def test_no_model_is_taken_for_the_result_or_for_another(tmp_path):
    logs = Logs(tmp_path).commit([event({}, model=name, id=name) for name in ("_result", "é", "É")])
    result = logs.run("query", 'SELECT id FROM _result UNION ALL SELECT id FROM "É"', "--format", "csv")
    assert sorted(result.stdout.split()) == ["_result", "id", "É"]


def test_connect_takes_the_ages_and_times_that_the_command_takes(tmp_path):
    now = round(time.time() * 1000)
    logs = Logs(tmp_path).commit([event({}, id=f"{days}d", time_ms=now - days * DAY) for days in (1, 5, 9)])
    for since, until, ids in (("7d", "48h", ["5d"]), (str(now // 1000 - 7 * 86_400), "0s", ["1d", "5d"])):
        sql = "SELECT id FROM m ORDER BY id"
        assert inferlog.connect(tmp_path, since=since, until=until).sql(sql).df()["id"].tolist() == ids
        printed = logs.run("query", sql, "--since", since, "--until", until, "--format", "csv").stdout
        assert printed.split()[1:] == ids
    with pytest.raises(DataError, match="not ISO 8601"):
        inferlog.connect(tmp_path, since="last week")
