import json

import pytest

from inferlog.pipeline.catalog.rewrites import Rewrite, Rewrites
from inferlog.pipeline.tables.parts import read_part
from tests.pipeline.tables.stores import NOON, Logs, event


@pytest.fixture
def logs(tmp_path):
    logs = Logs(tmp_path).commit([event({"n": [1, 2]}, {"y": [3, 4]}, batch_size=2), event({"n": 5})])
    logs.sql("SELECT 1")
    return logs


def report(logs, *options):
    return json.loads(logs.run("verify", "--json", *options).stdout)


def test_a_table_that_is_behind_is_no_fault(logs):
    found = report(logs.commit([event({})]), "--deep")
    assert (found["ok"], found["tables"]) == (True, 1)
    assert "1 log line behind" in found["notes"][0]


@pytest.mark.parametrize(("copies", "detail"), [(0, "has 0 of the 2 lines"), (2, "3 rows of logs/m/")])
def test_lost_and_doubled_rows_are_found(logs, copies, detail):
    tables = logs.tables()
    table = tables.stored("m")
    draft = tables.sync._draft(table)
    draft.removed = table.parts
    for rows in list(read_part(table, table.parts[0])) * copies:
        draft.add(rows)
    draft.commit()
    for options in ([], ["--since", "1h"]):
        [problem] = report(logs, *options)["problems"]
        assert problem["kind"] == "wrong_table" and detail in problem["detail"]


def test_a_changed_or_missing_part_is_found(logs, tmp_path):
    [path] = tmp_path.glob("tables/m/date=*/*")
    path.write_bytes(path.read_bytes().replace(b"parquet-cpp", b"Parquet-cpp"))
    assert [problem["kind"] for problem in report(logs, "--deep")["problems"]] == ["wrong_content"]
    path.unlink()
    assert [problem["kind"] for problem in report(logs)["problems"]] == ["missing_file"]


def test_an_unfinished_erasure_is_a_fault(logs):
    rewrites = Rewrites(logs.store)
    rewrites.commit(Rewrite(table_rows={"m": {"logs/gone": [(0, 0)]}}), 0)
    logs.store.write(rewrites.marker_path("attempt"), b"")
    found = [(one["kind"], one["path"].rpartition("/")[2]) for one in report(logs)["problems"]]
    assert found == [("unfinished_erasure", "_rewrites"), ("unfinished_erasure", "m")]
    logs.sql("SELECT 1")
    logs.store.write(rewrites.marker_path("attempt", has_ended=True), b"")
    assert report(logs)["ok"]


def test_days_that_were_dropped_are_not_missed(logs):
    tables = logs.tables()
    tables.sync.keep_days, tables.sync.clock = 1, lambda: NOON / 1000 + 10**6
    assert tables.sync.run("m").table.parts == []
    assert report(logs)["ok"]
