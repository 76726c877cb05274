"""The table of a model's labels, through sync, erasure, expiry and `verify`."""

import hashlib
import shutil
import time

import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from inferlog.pipeline.admin.erasure.erasure import Erasure
from inferlog.pipeline.query.labels import LabelSource
from inferlog.pipeline.query.selection import Selection
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.store.store import LocalStore
from inferlog.pipeline.streams import LABELS
from inferlog.pipeline.tables import sync
from inferlog.pipeline.tables.id_index import hashes_of
from tests.pipeline.admin.erasure.test_erase import GONE, erase, holders, verified
from tests.pipeline.evaluation.labelled import Labelled, call, label
from tests.pipeline.query.test_reach import arriving
from tests.pipeline.sink.running import Killed
from tests.pipeline.tables.stores import DAY, NOON


@pytest.fixture
def logs(tmp_path):
    """A synced store with two days. The id of the first day's last call is a person's name."""
    logs = Labelled(tmp_path)
    for day, ids in enumerate([["a", GONE], ["b"]]):
        logs.commit([call(id, 1, {"user": id}, time_ms=NOON + day * DAY) for id in ids])
        logs.label([arriving(day, label(id, f"of {id}")) for id in ids])
    logs.run("table sync")
    return logs


def labels(logs, **options):
    with Workspace(logs.tables(), **options) as workspace:
        view = Selection("m", labels=LabelSource()).run(workspace).view
        return [
            text
            for (text,) in workspace.rows(f"SELECT label ->> '$' FROM {view} WHERE label NOTNULL ORDER BY 1")
        ]


def is_indexed(logs, id):
    hashes = (
        pq.read_table(logs.url + "/" + path)["hash"]
        for path in logs.store.files("tables")
        if "/_ids/" in path
    )
    return hashes_of(pa.array([id]))[0] in {one for some in hashes for one in some.to_pylist()}


def test_another_engine_reads_each_label_once_even_of_a_model_without_logs(tmp_path):
    logs = Labelled(tmp_path).label([label("a", {"k": [1]}, row=2, time_ms=NOON - DAY), label("a", None)])
    assert logs.run("table sync", "--model", "m").stdout == "m: 2 labels added, 2 in version 1\n"
    logs.label([label("a", None), label("b", "x", item=7, time_ms=NOON + DAY)], partition=1).run("table sync")
    frame = polars.read_delta(f"{tmp_path}/tables/m~labels").sort("file", "line")
    assert frame.select("id", "row", "item", "label", polars.col("date").dt.day()).rows() == [
        ("a", 2, None, '{"k":[1]}', 31),
        *[("a", None, None, None, 31)] * 2,
        ("b", None, "7", '"x"', 1),
    ]
    assert (found := verified(logs))["ok"] and found["tables"] == 1


def test_readers_that_may_not_write_see_new_labels_and_no_sync_says_what_it_lacks(
    logs, tmp_path, monkeypatch
):
    logs.label([arriving(1, label("a", "corrected"))])
    before, new = logs.contents(), ["corrected", "of b", f"of {GONE}"]
    assert labels(logs, sync=False)[0] == "of a" and "is 1 label behind" in logs.warnings.pop()
    assert labels(logs, read_only=True) == new
    write = LocalStore._write
    monkeypatch.setattr(
        LocalStore, "_write", lambda store, *rest: 1 / 0 if store is logs.store else write(store, *rest)
    )
    assert labels(logs) == new and logs.contents() == before
    shutil.rmtree(tmp_path / "tables/m~labels")  # as in a store that only an earlier release has synced
    assert labels(logs, sync=False) == new and not logs.warnings


@pytest.mark.parametrize("has_files", [True, False])
def test_erasure_leaves_no_label_and_no_hash_of_its_id(logs, tmp_path, has_files):
    logs.label([arriving(0, label(GONE, "again")), arriving(1, label("b", f"as {GONE} said"))]).run(
        "table sync"
    )
    if not has_files:  # a lifecycle rule has taken them
        shutil.rmtree(tmp_path / "labels")
    assert is_indexed(logs, GONE) and any("~labels" in path for path in holders(logs))
    assert "m" in erase(logs)["label_tables"]
    assert holders(logs) == [] and not is_indexed(logs, GONE) and is_indexed(logs, "b")
    assert labels(logs, sync=False) == ["of a", "of b"]
    assert {one["kind"] for one in verified(logs)["problems"]} == (set() if has_files else {"missing_file"})


def test_an_erasure_that_has_not_reached_the_table_shows_and_no_reader_gets_its_labels(logs, monkeypatch):
    logs.label([arriving(1, label("b", f"as {GONE} said"))]).run("table sync")
    clean = Erasure.clean_tables
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Erasure, "clean_tables", lambda self: killed() if self.matches else clean(self))
        erase(logs)
    problems = verified(logs)["problems"]
    assert any(one["kind"] == "unfinished_erasure" and one["path"].endswith("~labels") for one in problems)
    assert labels(logs, sync=False) == ["of a", "of b"]
    erase(logs)
    assert holders(logs) == [] and not is_indexed(logs, GONE) and verified(logs)["ok"]


def killed():
    raise Killed


@pytest.mark.parametrize("command", ["expire", "table sync"])
def test_old_days_go_but_not_a_label_that_came_since(logs, monkeypatch, command):
    monkeypatch.setattr(time, "time", lambda: (NOON + DAY) / 1000)
    logs.label([arriving(1, label("b", "backdated", time_ms=NOON))])
    monkeypatch.setattr(sync, "first_kept_day", lambda *_: NOON // DAY + 1)
    assert logs.run(command, "--keep-days", "1").exit_code == 0
    assert not is_indexed(logs, GONE) and verified(logs)["ok"]
    assert command != "expire" or holders(logs) == []
    assert sum(part.rows for part in logs.tables().sync.run("m", stream=LABELS).table.parts) == 2


def test_a_lost_label_is_found(logs):
    tables = logs.tables()
    draft = tables.sync._draft(table := tables.stored("m", LABELS))
    draft.removed = table.parts[:1]
    draft.commit()
    [problem] = verified(logs)["problems"]
    assert problem["kind"] == "wrong_table" and "0 of the 2 lines of labels/m/" in problem["detail"]


def test_the_origin_is_a_hash_of_the_checksums_of_the_files_that_were_used(logs):
    def origin(**options):
        with Workspace(logs.tables()) as workspace:
            return Selection("m", labels=LabelSource(), **options).run(workspace).label_origin.sha256

    checksums = [
        hashlib.sha256(logs.store.read(path)).hexdigest() for path in sorted(logs.store.files("labels"))
    ]
    assert origin() == hashlib.sha256("".join(checksums).encode()).hexdigest()
    assert origin(as_of=NOON + 1) == hashlib.sha256(checksums[0].encode()).hexdigest()
