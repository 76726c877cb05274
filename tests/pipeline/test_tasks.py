"""How a job is cut into tasks changes nothing."""

import threading
import time
from dataclasses import replace
from random import Random

import pytest

from inferlog.pipeline.query import shares
from inferlog.pipeline.query.labels import LabelSource, NoLabels
from inferlog.pipeline.query.selection import Selection
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.tables import loading, sync
from inferlog.pipeline.tasks import map_in_threads, stop_if_abandoned
from tests.pipeline.evaluation.labelled import Labelled, call, label
from tests.pipeline.tables.stores import NOON, Logs, event
from tests.pipeline.tables.test_fast_rows import KEYS, VALUES


@pytest.mark.parametrize("seed", range(3))
def test_a_sync_in_many_tasks_gives_the_table_of_one(tmp_path, monkeypatch, seed):
    tables = []
    monkeypatch.setattr(sync, "parts_to_merge", lambda *_: [])
    for lines in (10**6, 4):
        monkeypatch.setattr(loading, "_TASK_LINES", lines)
        rng, logs = Random(seed), Logs(tmp_path / str(lines), models={"m": {"layout": "envelope"}})
        for number in range(12):
            requests = [{rng.choice(KEYS[:3]): rng.choice(VALUES)} for _ in range(4)]
            logs.commit(
                [event(one | {"count": 1.5 if number == 9 else 1}, id=rng.randrange(30)) for one in requests]
            )
        table = logs.tables().sync.run("m").table
        tables.append((table.schema, logs.sql("SELECT to_json(m) FROM m ORDER BY file, line, row")))
        # A task that had to run again has left no file.
        stored = {path.removeprefix("tables/m/") for path in logs.store.files("tables/m") if "/date=" in path}
        assert stored == {part.path for part in table.parts}
    assert tables[0] == tables[1]


@pytest.mark.parametrize(
    "source", [LabelSource(), LabelSource(missing=0), LabelSource(join_on="user"), LabelSource(join_on="x")]
)
def test_a_join_in_shares_gives_the_rows_and_counts_of_a_whole_one(tmp_path, monkeypatch, source):
    rng, calls = Random(0), []
    for n in range(80):
        own = {"id": rng.randrange(70), "time_ms": NOON + n} | ({"http_status": 500} if n % 9 == 0 else {})
        own |= {"sample_pct": 50} if n % 7 == 0 else {}
        request = {"user": rng.choice([None, *range(60)]), "x": "no label's"}
        if n % 5:
            calls.append(call(own.pop("id"), request=request, **own))
        else:
            calls.append(event({"instances": [request] * 2}, {"y": [0.1, 0.2]}, **own))
    labels = [
        label(rng.randrange(90), rng.choice([0, 1, None, [0, 1]]), time_ms=NOON + n)
        | rng.choice([{}, {}, {"row": 1}, {"call_time_ms": NOON + rng.randrange(80)}])
        for n in range(120)
    ]
    logs = Labelled(tmp_path, models={"m": {"layout": "envelope"}}).commit(calls).label(labels)
    monkeypatch.setattr(shares, "_PIECE_ROWS", 80)
    whole = Selection("m", range(NOON + 5, NOON + 75), labels=source)

    def outcome(selection):
        with Workspace(logs.tables()) as workspace:
            try:
                rows = selection.run(workspace)
            except NoLabels as error:
                return str(error)
            query = f"SELECT id, time, row, label, label_ms FROM {rows.view} ORDER BY ALL"
            return rows.join.counts, rows.join.has_unique_ids, rows.join.notes, workspace.rows(query)

    expected = outcome(whole)
    assert outcome(replace(whole, columns=("weight",))) == expected
    assert "no label fits" in expected if source.join_on == "x" else expected[0].matched > 10


def test_an_error_waits_for_the_tasks_that_are_under_way():
    has_begun, has_failed, ended = threading.Event(), threading.Event(), []

    def task(number):
        if number == 0:
            has_begun.wait()
            raise ValueError("first")
        has_begun.set()
        has_failed.wait(0.2)
        ended.append(number)

    with pytest.raises(ValueError, match="first"):
        list(map_in_threads(task, range(2), 2))
    assert ended == [1]


def test_a_task_ends_when_its_caller_has_left():
    has_begun, has_ended = threading.Event(), threading.Event()

    def task(number):
        if number == 0:
            return has_begun.wait()
        has_begun.set()
        try:
            for _ in range(6000):
                time.sleep(0.01)
                stop_if_abandoned()
        finally:
            has_ended.set()

    results = map_in_threads(task, range(2), 2)
    next(results)
    results.close()
    assert has_ended.wait(30)
