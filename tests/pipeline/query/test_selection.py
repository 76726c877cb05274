import gc
import json
import random
from pathlib import Path

import pytest

import inferlog
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.evaluation.metrics import measure
from inferlog.pipeline.evaluation.rule import OutputHints, find_rule
from inferlog.pipeline.query.fields import find_scalar
from inferlog.pipeline.query.labels import LabelSource
from inferlog.pipeline.query.selection import Selection, create_model_views
from inferlog.pipeline.query.sql import ALL_TIMES
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.report.report import make_report
from tests.pipeline.evaluation.labelled import Labelled, call, label
from tests.pipeline.tables.stores import DAY, NOON


def filled(folder, models=("m",)):
    """Each model has calls 0 to 5 on six days, and always says 1. The nth has n labels of 0, and then 1s."""
    logs = Labelled(folder, models={"*": {"layout": "envelope"}})
    for wrong, model in enumerate(models):
        logs.commit(
            [call(n, 1, {"plan": "ab"[n % 2]}, time_ms=NOON + n * DAY, model=model) for n in range(6)]
        )
        logs.label([label(n, int(n >= wrong), model=model) for n in range(6)])
    return logs


def ids(rows):
    return "".join(id for (id,) in rows.workspace.rows(f"SELECT id FROM {rows.view} ORDER BY id"))


def accuracy(rows):
    return measure(rows, find_rule(rows, OutputHints()), {})[0][0]["accuracy"]


def test_selections_live_side_by_side(tmp_path):
    labels = LabelSource()
    selections = {
        Selection("m", range(NOON + DAY, NOON + 3 * DAY), labels=labels): ("12", 1),
        Selection("other", where="plan=a", labels=labels): ("024", 2 / 3),
        Selection("other", where="label=0", labels=labels): ("0", 0),
        Selection("other", where="label > 0 AND request.plan = 'a' -- why not", labels=labels): ("24", 1),
        Selection("other", labels=labels, as_of=NOON + 2 * DAY): ("01", 1 / 2),
    }
    with Workspace(filled(tmp_path, ["m", "other"]).tables()) as workspace:
        selected = [selection.run(workspace) for selection in selections]
        assert [(ids(rows), accuracy(rows)) for rows in selected] == list(selections.values())


def test_selections_of_one_model_see_one_version_of_its_table(tmp_path):
    logs = filled(tmp_path)
    with Workspace(logs.tables()) as workspace:
        first = Selection("m").run(workspace)
        logs.commit([call(9)]).run("table sync")
        assert ids(first) == ids(Selection("m").run(workspace)) == "012345"


def test_no_model_clashes_with_a_name_of_the_workspace(tmp_path):
    names = ["labelled", "calls", "known", "rows_1", "_work", "_macros", "main", "class_of"]
    with Workspace(filled(tmp_path, names).tables()) as workspace:
        create_model_views(workspace, names, ALL_TIMES)
        for wrong, name in enumerate(names[:6]):
            assert accuracy(Selection(name, labels=LabelSource()).run(workspace)) == (6 - wrong) / 6
        for name in names:
            found = workspace.rows(
                f"SELECT DISTINCT {name}.model, {name}.request.plan FROM {name} ORDER BY 2"
            )
            assert found == [(name, "a"), (name, "b")]
        assert set(workspace.rows("SHOW TABLES")) == {
            (name + end,) for name in names for end in ("", "_labels")
        }


def test_a_users_own_macro_comes_before_ours(tmp_path):
    db = inferlog.connect(filled(tmp_path).url)
    assert db.execute("CREATE MACRO finite(x) AS 7; SELECT finite(1)").fetchall() == [(7,)]


def test_a_models_view_works_from_a_cursor_and_beside_an_attached_database(tmp_path):
    db = inferlog.connect(filled(tmp_path).url)
    db.execute("ATTACH ':memory:' AS work; USE work; CREATE TABLE copy AS FROM memory.m")
    assert db.execute("SELECT count(*) FROM copy").fetchall() == [(6,)]
    assert db.cursor().execute("SELECT count(*) FROM m").fetchall() == [(6,)]


def test_a_report_takes_a_condition(tmp_path):
    with Workspace(filled(tmp_path).tables()) as workspace:
        report = make_report(
            workspace, Selection("m", where="plan=b", labels=LabelSource()), OutputHints(), None
        )
    assert sum(report.rows) == sum(report.quality.delays.labelled) == 3


@pytest.mark.parametrize("where", ["nope > 1", "request.plan::INTEGER > 1", "label >"])
def test_a_bad_condition_gets_a_message(tmp_path, where):
    with Workspace(filled(tmp_path).tables()) as workspace, pytest.raises(SetupError, match=r"^--where: "):
        Selection("m", where=where, labels=LabelSource()).run(workspace)


def test_the_scratch_folder_goes_with_the_connection(tmp_path):
    with Workspace(filled(tmp_path).tables(), read_only=True) as workspace:
        Selection("m", labels=LabelSource()).run(workspace)
        assert any(workspace.scratch.iterdir())
    db = inferlog.connect(tmp_path)
    scratch = Path(db.execute("SELECT current_setting('temp_directory')").fetchone()[0])
    assert scratch.is_dir() and not workspace.scratch.exists()
    del db
    gc.collect()
    assert not scratch.exists()


def test_what_does_not_fit_in_memory_goes_to_the_scratch_folder(tmp_path):
    with Workspace(filled(tmp_path).tables()) as workspace:
        workspace.db.execute("SET threads = 1; SET memory_limit = '20MB'")
        workspace.create_table("large", "SELECT md5(n::VARCHAR) FROM range(1000000) AS numbers(n)")
        spilled = workspace.rows("SELECT path FROM duckdb_temporary_files()")
        assert {Path(path).parent for (path,) in spilled} == {workspace.scratch}


@pytest.mark.parametrize(
    ("failure", "layout"),
    [
        ({"http_status": 500}, None),
        ({"http_status": 500}, "rows"),
        ({"error": "boom"}, "envelope"),
        pytest.param({"error": "boom"}, None, marks=pytest.mark.slow),
        pytest.param({"error": "boom"}, "rows", marks=pytest.mark.slow),
        pytest.param({"http_status": 500}, "envelope", marks=pytest.mark.slow),
    ],
)
def test_failed_calls_are_a_finding_and_stay_out_of_metrics_and_sets(tmp_path, failure, layout):
    """On the third day every third call fails, with an answer that would be wrong."""
    failed = {n for n in range(200, 300) if n % 3 == 0}
    logs = Labelled(tmp_path, models={"m": {"layout": layout}})
    events = [
        call(n, int(n not in failed), time_ms=NOON + n // 100 * DAY, http_status=200) for n in range(300)
    ]
    logs.commit([event | failure if n in failed else event for n, event in enumerate(events)])
    logs.label([label(n, 1) for n in range(300)])
    [finding] = json.loads(logs.run("report", "m", "--json").stdout)["findings"]
    assert finding["kind"] == "errors" and "33% of calls failed, up from 0%" in finding["sentence"]
    result = logs.evaluate()
    assert (result["failed"], result["groups"][0]["rows"], result["groups"][0]["accuracy"]) == (33, 267, 1)
    for name, flags in (("with", []), ("without", ["--no-labels"])):
        logs.run("dataset", "m", "--name", name, "--split", "time:100", *flags)
        (batch,) = inferlog.read_batches(tmp_path / "manifests/m" / name / "train.manifest", 1000)
        assert set(batch.ids) == {f"{n}#0" for n in range(300) if n not in failed}


def test_a_field_equals_the_value_that_was_logged(tmp_path):
    chance = random.Random(0)
    values = {
        "double": [*(chance.random() for _ in range(40)), 1e300, -2.5e-7, 3.0, "many"],
        "whole": [2**53 + 1, 2**53, 10**30, -7, "7"],
        "flag": [True, False, 0.5],
        "text": ["007", "7", "it's", 8],
        "listed": [[1], [2], 3],
    }
    logs = Labelled(tmp_path).commit(
        [call(f"{key}{n}", request={key: one}) for key, some in values.items() for n, one in enumerate(some)]
    )
    with Workspace(logs.tables()) as workspace:
        rows = Selection("m").run(workspace)
        for key, some in values.items():
            for n, one in enumerate(some):
                condition = find_scalar(rows.schema, key).equals(str(one).strip("[]"))
                assert workspace.rows(f"SELECT id FROM {rows.view} WHERE {condition}") == [(f"{key}{n}",)]
