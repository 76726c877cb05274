import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars
import pytest

from inferlog.pipeline.tables import delta, sync
from inferlog.schemas.errors import DataError
from tests.pipeline.sink.running import HookedStore, Killed
from tests.pipeline.tables.stores import DAY, NOON, Logs, event
from tests.servers import AWS_ENVIRONMENT

VERSION_1 = Path(__file__).parents[2] / "stored" / "version-1"


def numbered(numbers, **more):
    return [event({"n": n}, id=f"e{n}", **more) for n in numbers]


def numbers(logs, **options):
    return [n for (n,) in logs.sql("SELECT request.n FROM m ORDER BY 1", **options)]


@pytest.fixture(params=["disk", "moto", pytest.param("minio", marks=pytest.mark.tools)])
def anywhere(request, tmp_path):
    if request.param == "disk":
        return Logs(tmp_path / "a store [1]")
    server = request.getfixturevalue("s3" if request.param == "moto" else request.param)
    return Logs(server.new_bucket() + "/store", storage={"endpoint_url": server.endpoint})


def test_syncs_at_once_add_each_row_once(anywhere, monkeypatch):
    monkeypatch.setattr(sync, "_STEP_ROWS", 1)
    for n in range(4):
        anywhere.commit(numbered([2 * n, 2 * n + 1]), partition=n % 2)
    with ThreadPoolExecutor() as pool:
        added = list(pool.map(lambda _: anywhere.tables().sync.run("m").added, range(3)))
    assert sum(added) == 8
    assert numbers(anywhere, sync=False) == list(range(8))
    assert not anywhere.warnings


def test_a_sync_that_is_killed_at_any_write_goes_on(tmp_path, monkeypatch):
    start = Logs(tmp_path / "start").commit(numbered([0]))
    start.sql("SELECT 1")
    start.commit([event({"n": 1, "new": "key"})], partition=1).commit(numbered([2.5]))
    monkeypatch.setattr(sync, "_STEP_ROWS", 1)

    def dying(call):
        def wrapped(*arguments, **options):
            result = call(*arguments, **options)
            if next(writes) == kill_at:
                raise Killed
            return result

        return wrapped

    monkeypatch.setattr(type(start.store), "write", dying(type(start.store).write))
    monkeypatch.setattr(
        delta.DeltaTable, "create_write_transaction", dying(delta.DeltaTable.create_write_transaction)
    )
    alterer = type(start.tables().stored("m")._delta.alter)
    monkeypatch.setattr(alterer, "add_columns", dying(alterer.add_columns))
    for kill_at in itertools.count():
        logs, writes = Logs(shutil.copytree(start.url, tmp_path / str(kill_at))), itertools.count()
        try:
            logs.tables().sync.run("m")
            break
        except Killed:
            assert numbers(logs) == [0, 1, 2.5]
    assert kill_at > 6


def test_the_store_of_the_last_release(tmp_path):
    logs = Logs(shutil.copytree(VERSION_1, tmp_path / "store"))
    assert logs.run("table sync").stdout.splitlines() == [
        "a/b: 6 rows added, 6 in version 2",
        "by-row: 2 rows added, 2 in version 2",
        "ctr: 6 rows added, 6 in version 2",
    ]
    rows = logs.sql("SELECT id, row, batch_size, request, outputs, epoch_ms(time), weight FROM m", "by-row")
    assert rows == [("e12", row, 2, {"n": 12}, {"y": row + 1}, 1_769_903_999_000, 1) for row in range(2)]
    assert polars.read_delta(f"{logs.url}/tables/a~2Fb")["model"].to_list() == ["a/b"] * 6


def test_polars_reads_a_table_that_has_grown_and_widened(tmp_path):
    logs = Logs(tmp_path)
    for day, request in enumerate([{"n": 1}, {"n": 2.5}, {"n": 3, "zip": "01234", "items": [{"k": 1}]}]):
        logs.commit([event(request, time_ms=NOON + day * DAY)]).sql("SELECT 1")
    frame = polars.scan_delta(f"{tmp_path}/tables/m").sort("date").collect()
    assert frame["request"].to_list() == [
        {"n": 1.0, "zip": None, "items": None},
        {"n": 2.5, "zip": None, "items": None},
        {"n": 3.0, "zip": "01234", "items": [{"k": 1}]},
    ]


def test_small_files_are_merged(tmp_path):
    logs = Logs(tmp_path)
    for n in range(10):
        logs.commit(numbered([n]))
        tables = logs.tables()
        tables.sync.clock = lambda: NOON / 1000
        parts = tables.sync.run("m").table.parts
    assert len(parts) == 3
    assert len(logs.tables().table("m").parts) == 1  # now that the day is over
    assert numbers(logs) == list(range(10))


def test_a_table_keeps_its_last_days_also_in_later_syncs(tmp_path):
    logs = Logs(tmp_path).commit([event({"n": n}, time_ms=NOON + n * DAY) for n in range(4)])

    def days_kept(today, keep_days):
        tables = logs.tables()
        tables.sync.clock, tables.sync.keep_days = lambda: (NOON + today * DAY) / 1000, keep_days
        tables.sync.run("m")
        return numbers(logs, sync=False)

    assert days_kept(3, 3) == [1, 2, 3]
    logs.commit(numbered([-1]))
    assert days_kept(4, None) == [2, 3]
    assert not logs.warnings
    assert days_kept(9, 0) == [2, 3]
    assert "delete it and sync again" in logs.warnings[0]


def test_a_deleted_table_is_made_again(tmp_path):
    logs = Logs(tmp_path).commit(numbered([0])).commit(numbered([1]))
    assert numbers(logs) == [0, 1]
    shutil.rmtree(tmp_path / "tables" / "m")
    assert numbers(logs) == [0, 1]


def test_a_file_that_is_staged_is_read_and_one_that_expired_is_warned_of(tmp_path):
    logs = Logs(tmp_path).commit(numbered([0])).commit(numbered([1]))
    old, new = (commit.files[0] for commit in logs.tables().catalog.journals()[0].between(0, 2**60, 2))
    (tmp_path / old.path).unlink()
    (tmp_path / new.path).rename(tmp_path / new.staged_path)
    assert numbers(logs) == [1]
    assert "1 committed log files are no longer there" in logs.warnings[0]


def test_a_hole_right_after_what_was_synced_is_found(tmp_path):
    logs = Logs(tmp_path).commit(numbered([0]))
    logs.run("table sync")
    logs.commit(numbered([1])).commit(numbered([2])).store.delete("_journal/events/0/journal_1")
    with pytest.raises(DataError, match="journal_1 is missing"):
        numbers(logs)


@pytest.mark.tools
def test_a_table_on_s3_is_signed_with_the_keys_of_a_profile(minio, tmp_path, monkeypatch):
    key, secret = (os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
    (tmp_path / ".aws").mkdir()
    profile = f"aws_access_key_id = {key}\naws_secret_access_key = {secret}\nregion = eu-north-1"
    (tmp_path / ".aws/config").write_text(f"[default]\n{profile}")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in AWS_ENVIRONMENT.keys() - {"AWS_EC2_METADATA_DISABLED"}:
        monkeypatch.delenv(name)
    storage = {"endpoint_url": minio.endpoint, "options": {"skip_instance_cache": True}}
    logs = Logs(minio.new_bucket(), storage=storage).commit(numbered([0]))
    # Checked first, since without them deltalake would look for keys beyond this machine.
    options = delta.storage_options(logs.store, logs.settings.storage)
    assert (options["aws_secret_access_key"], options["aws_region"]) == (secret, "eu-north-1")
    assert numbers(logs) == [0]

    tables = logs.commit(numbered([1])).tables()
    draft = tables.sync._draft(table := tables.stored("m"))
    table._options = options | {"aws_session_token": "one that has been replaced since"}
    draft.commit()
    assert table._options == options and tables.stored("m").version == table.version + 1


def test_a_changed_file_stays_out(tmp_path):
    logs = Logs(tmp_path, logs={"compression": "none"}).commit(numbered([0]))
    path = next(tmp_path.glob("logs/**/*.jsonl"))
    path.write_bytes(path.read_bytes().replace(b"0.5", b"0.6"))
    with pytest.raises(DataError, match="not what was committed"):
        numbers(logs)


def test_a_sync_with_nothing_new_costs_the_same_after_any_history(tmp_path):
    logs, costs = Logs(tmp_path), []
    for _ in range(2):
        for n in range(20):
            logs.commit(numbered([n], model="m" if n < 2 else "other"), partition=n % 2)
        logs.run("table sync")
        calls = []
        logs.tables(HookedStore(tmp_path, calls.append)).sync.run("m")
        costs.append(len(calls))
    assert costs[0] == costs[1] <= 4 + 2 * 2
