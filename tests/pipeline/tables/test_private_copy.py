"""A table that is synced in a scratch folder has the rows of a real sync, and the store stays as it is."""

import pytest

from inferlog.pipeline.query.selection import Selection
from inferlog.pipeline.query.workspace import Workspace
from tests.pipeline.tables.stores import DAY, NOON, Logs, event

QUERY = "SELECT id, request, file, line FROM {} ORDER BY ALL"


def calls(day, ids, x=1, **more):
    return [event({"x": x, "user": id} | more, id=id, time_ms=NOON + day * DAY) for id in ids]


@pytest.mark.parametrize("change", ["no table", "none", "new calls"])
def test_it_has_the_rows_of_a_sync(tmp_path, change):
    logs = Logs(tmp_path).commit(calls(0, "ab") + calls(1, "cd"))
    if change != "no table":
        logs.sql("FROM m")
    if change == "new calls":  # a repeat, a wider type and a new column
        logs.commit(calls(1, "d") + calls(1, "e", x=0.5) + calls(2, "f", plan="gold"))
    before = logs.contents()
    with Workspace(logs.tables(), read_only=True) as workspace:
        rows = workspace.rows(QUERY.format(Selection("m").run(workspace).view))
        assert len(workspace.table_of("m").borrowed) == (change == "new calls")
    assert logs.contents() == before and not logs.warnings
    assert rows == logs.sql(QUERY.format("m")) and len(rows) == (6 if change == "new calls" else 4)


def test_it_lacks_rows_that_an_erasure_has_yet_to_take_from_the_table(tmp_path):
    logs = Logs(tmp_path).commit(calls(0, "ab") + calls(1, "cd"))
    logs.sql("FROM m")
    old = {path: data for path, data in logs.contents().items() if path.startswith("tables/")}
    assert logs.run("erase", "--where", "request.user=a", "--yes").exit_code == 0
    for path in logs.store.files("tables"):
        logs.store.delete(path)
    for path, data in old.items():
        logs.store.write(path, data)
    with Workspace(logs.tables(), read_only=True) as workspace:
        assert workspace.rows(f"SELECT id FROM {Selection('m').run(workspace).view} ORDER BY 1") == [
            (id,) for id in "bcd"
        ]


def test_it_reads_parts_in_a_bucket_beside_its_own(s3):
    logs = Logs(s3.new_bucket(), storage={"endpoint_url": s3.endpoint}).commit(calls(0, "a") + calls(1, "b"))
    logs.sql("FROM m")
    logs.commit(calls(1, "bc"))
    with Workspace(logs.tables(), read_only=True) as workspace:
        assert workspace.row(
            f"SELECT string_agg(id, '' ORDER BY id) FROM {Selection('m').run(workspace).view}"
        ) == ("abc",)
