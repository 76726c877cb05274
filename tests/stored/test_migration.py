"""version-2-frames/ was written by commit 077af3e, whose tables kept data frames whole. It never changes.

The tables were synced, and then the log files of the calls whose ids begin with `old` were deleted.
"""

import json
import shutil
from pathlib import Path

import pytest

from inferlog.pipeline.tables import delta
from tests.pipeline.admin.erasure.test_erase import erase, holders
from tests.pipeline.sink.running import Killed
from tests.pipeline.tables.stores import Logs, event
from tests.stored.frames import events

AGES = [10, 11, 20, 21, 30, 31, 40, 41]
MODELS = pytest.mark.parametrize("model", ["mly", "rows"])


@pytest.fixture
def logs(tmp_path):
    store = shutil.copytree(Path(__file__).parent / "version-2-frames", tmp_path / "store")
    return Logs(store, models={"rows": {"layout": "rows"}})


def rows_of(logs, model):
    return logs.sql("SELECT id, row, batch_size, request, outputs, rescued FROM m ORDER BY id, row", model)


def expected(*prefixes):
    return [
        (
            f"{prefix}{age - age % 10}",
            age % 10,
            2,
            {"age": age, "user": f"{prefix}-user-{age}"},
            {"risk": age / 100},
            None,
        )
        for prefix in prefixes
        for age in AGES
    ]


def problems(logs):
    """But for the log files that were deleted."""
    found = json.loads(logs.run("verify", "--deep", "--json").stdout)["problems"]
    return [one for one in found if "/logs/" not in one["path"]]


@MODELS
def test_a_table_gets_the_rows_that_a_new_one_has_and_is_written_on(logs, model):
    assert len(logs.sql("FROM m", model, sync=False)) == 12 and "not been migrated" in logs.warnings[0]
    assert rows_of(logs, model) == expected("new", "old")
    logs.commit([one | {"model": model} for one in events("next")], partition=1)
    assert rows_of(logs, model) == expected("new", "next", "old")
    assert len(logs.warnings) == 1 and problems(logs) == []
    version = logs.tables().table(model).version
    assert logs.tables().table(model).version == version


@MODELS
def test_a_migration_that_is_killed_changes_nothing_and_is_done_again(logs, model, monkeypatch):
    def die(*_):
        raise Killed

    before = logs.sql("FROM m", model, sync=False)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(delta.Table, "commit", die)
        rows_of(logs, model)
    assert logs.sql("FROM m", model, sync=False) == before
    assert rows_of(logs, model) == expected("new", "old")


def test_a_log_file_that_was_changed_by_hand_loses_no_row(logs):
    [path] = Path(logs.url).glob("logs/mly/**/*.gz")
    path.write_bytes(b"changed")
    assert rows_of(logs, "mly") == expected("new", "old")


@pytest.mark.parametrize("prefix", ["old", "new"])
def test_erasing_a_row_leaves_it_in_no_frame_that_other_rows_repeated(logs, prefix):
    gone = [f"{prefix}-user-{age}" for age in AGES[1::2]]
    erase(logs, *(f"--where=request.user={user}" for user in gone))
    assert [holders(logs, user) for user in gone] == [[]] * 4 and problems(logs) == []
    for model in ("mly", "rows"):
        assert rows_of(logs, model) == [row for row in expected("new", "old") if row[3]["user"] not in gone]


@MODELS
def test_instances_without_names_are_split_too(tmp_path, model):
    """version-2-matrices/ was made as version-2-frames/ was, of calls with the matrix below."""
    logs = Logs(shutil.copytree(Path(__file__).parent / "version-2-matrices", tmp_path / "store"))
    logs.commit([event({"instances": [[1, 2, 3], [4, 5, 6]]}, {"y": [0.1, 0.2]}, model, id="next")], 1)
    assert rows_of(logs, model) == [
        (call, row, 2, {"instances": vector}, {"y": y}, None)
        for call in ("new", "next", "old")
        for row, (vector, y) in enumerate([([1, 2, 3], 0.1), ([4, 5, 6], 0.2)])
    ]
