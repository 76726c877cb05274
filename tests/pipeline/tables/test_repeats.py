"""Lines that are equal in id, row, time and content are one row."""

import json
import shutil

import polars
import pytest

from inferlog.pipeline.tables import parts, sync
from inferlog.pipeline.tables.delta import DISTINCT
from tests.pipeline.evaluation.labelled import Labelled, call, label
from tests.pipeline.tables.stores import DAY, NOON, Logs, event

LAYOUTS = ["mly", "rows", "envelope"]
FILE = [
    *(event({"n": n, "user": f"u{n % 3}"}, id=f"e{n}", time_ms=NOON + n * DAY // 4) for n in range(9)),
    event({"n": [10, 11], "user": ["u1", "u2"]}, {"y": [0.1, 0.2]}, id="batch", batch_size=2),
]
NUMBERS = [*range(9), 10, 11]


def numbers(logs):
    return [n for (n,) in logs.sql("SELECT request.n FROM m ORDER BY 1")]


def problems(logs):
    return json.loads(logs.run("verify", "--deep", "--json").stdout)["problems"]


@pytest.mark.parametrize(
    ("layout", "between"), [("mly", "a sync"), ("rows", "nothing"), ("envelope", "a step")]
)
def test_a_file_that_is_sent_three_times(tmp_path, monkeypatch, layout, between):
    monkeypatch.setattr(parts, "_GROUP_ROWS", 3)
    logs = Logs(tmp_path, models={"m": {"layout": layout}}).commit(FILE + FILE[:4])
    if between == "a sync":
        assert numbers(logs) == NUMBERS
    elif between == "a step":
        monkeypatch.setattr(sync, "_STEP_ROWS", 1)
    logs.commit([*FILE[::2], event({"n": 12.5, "new": {"key": 1}})], partition=1).commit(FILE[::-1], 2)
    assert numbers(logs) == [*NUMBERS, 12.5]
    assert len(polars.read_delta(f"{tmp_path}/tables/m")) == len(NUMBERS) + 1
    assert not problems(logs)


def test_evaluate_counts_each_call_once(tmp_path):
    calls = [call(f"c{n}", n % 2) for n in range(6)]
    logs = Labelled(tmp_path).commit(calls).label([label(f"c{n}", 1) for n in range(6)])
    once = logs.evaluate()
    assert "0 rows added, 6 left out as repeats, 6 in" in logs.commit(calls, 1).run("table sync").stdout
    assert logs.evaluate() == once


@pytest.mark.parametrize("layout", LAYOUTS)
def test_calls_that_only_look_alike_stay(tmp_path, layout):
    first = event({"n": 1, "list": [[1, 2]]}, id="a")
    alike = [
        first | {"id": "b"},
        first | {"time_ms": NOON + 1},
        first | {"model_version": "2"},
        first | {"tags": {"zone": "eu"}},
        first | {"outputs": {"y": 0.25}},
        *(first | {"request": {"n": 1, "list": one}} for one in ([[1], [2]], [], "text", "other text")),
        *[event({"n": 1})] * 2,
    ]
    logs = Logs(tmp_path, models={"m": {"layout": layout}}).commit([first, *alike])
    assert len(numbers(logs)) == 1 + len(alike)
    assert len(numbers(logs.commit(alike, partition=1))) == 1 + len(alike) + 2


def test_a_value_that_was_rescued_the_first_time_and_fits_the_second(tmp_path):
    calls = [
        event({"items": []}, id="a"),
        event({"zip": "01", "odd": {}}, id="b", error="boom"),
        event({}, id="c"),
    ]
    logs = Logs(tmp_path).commit(calls)
    assert logs.sql("SELECT count(rescued) FROM m") == [(2,)]
    logs.commit([event({"items": [1], "zip": "02"}, id="d"), *calls])
    assert logs.sql("SELECT id FROM m ORDER BY 1") == [("a",), ("b",), ("c",), ("d",)]
    assert not problems(logs)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_erasure_brings_no_repeat_back(tmp_path, layout):
    logs = Logs(tmp_path, models={"m": {"layout": layout}}).commit(FILE)
    logs.commit([*FILE, event({"n": 12, "user": "u2"}, id="new")], partition=1).sql("SELECT 1")
    assert logs.run("erase", "--where", "request.user=u1", "--yes").exit_code == 0
    assert numbers(logs) == [0, 2, 3, 5, 6, 8, 11, 12]
    assert not problems(logs)


def test_a_lost_row_is_found_beside_repeats(tmp_path):
    logs = Logs(tmp_path).commit([FILE[0], FILE[0] | {"id": "other"}] * 2)
    table = logs.tables().table("m")
    draft = logs.tables().sync._draft(table)
    draft.rewrite(table.parts[0], lambda rows: [True, False])
    draft.commit()
    assert [one["detail"][:24] for one in problems(logs)] == ["it has 2 of the 4 lines "]


def test_the_repeats_in_a_table_of_an_earlier_release_go_once(tmp_path, monkeypatch):
    logs = Logs(tmp_path).commit(FILE).commit(FILE)
    with monkeypatch.context() as earlier:
        earlier.setattr(sync, "DISTINCT", "_unknown")
        earlier.setattr(sync.Draft, "_find_repeats", lambda self, old, new: {})
        assert numbers(logs) == sorted(NUMBERS * 2)
    assert not problems(logs)
    assert numbers(logs) == NUMBERS and not problems(logs)
    table = logs.tables().stored("m")
    assert table.mark(DISTINCT) and logs.tables().table("m").version == table.version


def test_a_sync_reads_no_part_of_other_times(tmp_path):
    logs = Logs(tmp_path).commit(FILE)
    logs.sql("SELECT 1")
    for folder in (tmp_path / "tables/m").glob("date=*"):
        shutil.rmtree(folder)
    tables = logs.commit([event({"n": 1}, id="e1", time_ms=NOON - 1)]).tables()
    tables.sync.clock = lambda: NOON / 1000
    assert tables.sync.run("m").added == 1
