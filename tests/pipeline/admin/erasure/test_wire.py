"""The calls of real servers, from the agent's lines to a table and out of it again."""

import pytest

from inferlog.pipeline.query.selection import Selection
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.tables.rows import as_logged
from tests.agents.logs.running import half_records
from tests.agents.logs.test_wire import CASES as ALL_CASES
from tests.agents.logs.test_wire import halves, lines_of
from tests.pipeline.admin.erasure.test_erase import erase, holders, verified
from tests.pipeline.tables.stores import NOON, Logs

CASES = [case for case in ALL_CASES if case["server"] != "bentoml"]  # which needs `rows_from`
VALUE = "équipe"


def filled(folder, layout):
    records = []
    for number, case in enumerate(CASES):
        facts = {"http_status": case.get("status"), "cut_off": bool(case.get("truncated"))}
        records += half_records(*halves(case), id=f"c{number}", time_us=NOON * 1000, **facts)
    return Logs(folder, models={"m": {"layout": layout}}).commit(records)


def rows_of(logs):
    calls = Selection("m").run(workspace := Workspace(logs.tables()))
    rows = workspace.records(f"SELECT * EXCLUDE (line) FROM {calls.view} ORDER BY id, row")
    return {(row["id"], row["row"]): as_logged(row, calls.schema) for row in rows}


def without_nulls(value):
    if type(value) is dict:
        return {key: without_nulls(one) for key, one in value.items() if without_nulls(one) not in (None, {})}
    return list(map(without_nulls, value)) if type(value) is list else value


def test_the_table_has_all_that_the_lines_have(tmp_path):
    rows = rows_of(filled(tmp_path, "envelope"))
    for number, case in enumerate(CASES):
        for line in lines_of(case):
            for side in ("request", "outputs"):
                found = rows[f"c{number}", line["row"]].get(side, {})
                assert without_nulls(found) == without_nulls(line[side]), case["case"]


@pytest.mark.parametrize("layout", ["envelope", "rows", "mly"])
def test_a_value_goes_from_every_form(tmp_path, layout):
    logs = filled(tmp_path, layout)
    before = rows_of(logs)
    assert holders(logs, VALUE)
    erase(logs, "--where", f"request.plan={VALUE}")
    after = rows_of(logs)
    assert holders(logs, VALUE) == [] and verified(logs)["ok"]
    assert after == {key: row for key, row in before.items() if VALUE not in str(row)}
