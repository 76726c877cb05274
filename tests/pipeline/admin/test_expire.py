import itertools
import json
import shutil
import time
from pathlib import Path

import pytest

from inferlog.agents.record import PlainRecord
from inferlog.pipeline.admin.expire import Expirer
from inferlog.pipeline.admin.status import Status
from inferlog.pipeline.admin.verify import Audit
from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.catalog.expiry import Rule
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.sink.writer import Writer
from inferlog.pipeline.store.layout import Source
from inferlog.pipeline.store.store import StoreError
from inferlog.pipeline.tables import extra
from inferlog.schemas.journal.commit_pb2 import Commit, Loss, OffsetRange
from tests.pipeline.evaluation.labelled import Labelled, call, label
from tests.pipeline.sink.running import HookedStore, Killed
from tests.pipeline.tables.stores import DAY, NOON

TODAY = NOON + 9 * DAY  # 2026-02-09
FIRST_DAY = TODAY // DAY - 2


@pytest.fixture(autouse=True)
def today(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: TODAY / 1000)


def arriving(day, message):
    return PlainRecord(0, NOON + day * DAY, json.dumps(message).encode())


def calls(days, model="m"):
    return [
        call(f"c{day}", day % 2, {"user": f"u{day}"}, time_ms=NOON + day * DAY, model=model) for day in days
    ]


def filled(url, days=(0, 6, 7, 9), **settings):
    """Each day has a call of two models, a label and a dead letter. The last three days begin with day 7."""
    logs = Labelled(url, **settings)
    for day in days:
        logs.commit([*calls([day]), *calls([day], "other"), arriving(day, "no event")])
        logs.label([arriving(day, label(f"c{day}", 1))])
    for model in ("m", "other"):
        logs.tables().table(model)
    return logs


@pytest.fixture
def logs(tmp_path):
    return filled(tmp_path / "store")


def expire(logs, *flags, days=3):
    result = logs.run("expire", "--keep-days", str(days), *flags)
    assert result.exit_code == 0, result.output
    return result.stdout


def days_in(logs, folder):
    """The days of February that have files, with 0 for 31 January."""
    found = (path.partition("=2026-")[2][3:5] for path in logs.store.files(folder))
    return sorted({int(day) % 31 for day in found if day})


def verified(logs, *flags):
    report = json.loads(logs.run("verify", "--json", *flags).stdout)
    return [problem["kind"] for problem in report["problems"]]


def test_older_days_go_and_no_command_misses_them(logs):
    before = logs.store.files("")
    planned = expire(logs, "--dry-run")
    assert logs.store.files("") == before
    assert expire(logs) == planned.replace("Would delete", "Deleted")
    assert planned.splitlines() == [
        "Would delete, from before 2026-02-07:",
        "logs: 4 lines in 4 files",
        "labels: 2 labels in 2 files",
        "dead-letters: 2 letters in 2 files",
        "tables: 4 rows",
    ]
    for folder in ("logs", "labels", "dead-letters", "tables"):
        assert days_in(logs, folder) == [7, 9]
    assert not list(Path(logs.url).rglob("*=2026-01-31"))
    assert verified(logs) == verified(logs, "--deep") == verified(logs, "--since", "1h") == []
    (status := Status(logs.store, range(2**62))).refresh()
    assert sum(totals.files for totals in status.totals.values()) == 6
    with pytest.raises(ValueError, match="may have expired, as calls from before 2026-02-07") as shown:
        logs.run("show", "c0")
    assert "sampled" not in str(shown.value)

    shutil.rmtree(Path(logs.url, "tables"))
    for command in (
        ["table sync"],
        ["evaluate", "m"],
        ["dataset", "m", "--name", "v1"],
        ["erase", "--where", "request.user=u9", "--yes"],
        ["mend"],
        ["verify", "--deep"],
    ):
        result = logs.run(*command)
        assert result.exit_code == 0, result.output
        assert not any(word in result.output for word in ("no longer", "Missing")), result.output
        assert ("expired" in result.output) == (command[0] == "erase")  # which can't search those calls
    assert expire(logs).splitlines() == [
        "Nothing to delete from before 2026-02-07.",
        "Training shards, snapshots and sets stay.",
    ]


def test_a_late_event_and_a_file_deleted_by_hand(logs):
    expire(logs)
    logs.commit(calls([1, 2]))
    assert logs.sql("SELECT count(*) FROM m") == [(2,)] and not logs.warnings
    assert verified(logs, "--deep") == []
    for day in ("01", "07"):
        shutil.rmtree(Path(logs.url, f"logs/m/dt=2026-02-{day}"))
    assert verified(logs) == ["missing_file"] * 2
    assert "logs: 1 line in 1 file" in expire(logs)
    assert verified(logs) == ["missing_file"]


def test_one_model_and_a_longer_time_for_the_others(logs):
    assert "Dead letters belong to no model" in expire(logs, "--model", "m", days=1)
    assert days_in(logs, "dead-letters") == days_in(logs, "logs/other") == [0, 6, 7, 9]
    expire(logs, days=4)
    expire(logs, days=10**9)
    assert days_in(logs, "logs/m") == days_in(logs, "tables/m") == days_in(logs, "labels") == [9]
    assert days_in(logs, "logs/other") == days_in(logs, "tables/other") == [6, 7, 9]
    assert verified(logs, "--deep") == []


def test_bad_input_changes_nothing(logs, monkeypatch):
    before = logs.store.files("")
    assert logs.run("expire", "--keep-days", "0").exit_code == 2
    with pytest.raises(SetupError, match="no logs or labels of 'M'; it has 'm', 'other'"):
        expire(logs, "--model", "M")
    monkeypatch.setattr(extra, "find_spec", lambda name: None)
    with pytest.raises(SetupError, match=r"inferlog\[tables\]"):
        expire(logs)
    assert logs.store.files("") == before
    shutil.rmtree(Path(logs.url, "tables"))
    assert "logs: 4 lines" in expire(logs)


def test_a_label_that_may_be_of_a_kept_call_stays(logs):
    logs.label([arriving(9, label("c9", 0, time_ms=NOON))], partition=1)
    assert "Older labels stay in 1 file" in expire(logs)
    assert logs.evaluate()["labels"] == 3


def test_a_file_of_several_days_stays_until_all_are_old(tmp_path):
    logs = Labelled(tmp_path, logs={"folder": "{year}/{model}"}).commit(calls([0, 1])).commit(calls([2, 8]))
    assert "Older lines stay in 1 log file" in expire(logs)
    assert len(logs.store.files("logs")) == 1 and logs.sql("SELECT id FROM m") == [("c8",)]
    assert verified(logs, "--deep") == []


def test_a_file_that_is_only_staged_is_not_published_later(tmp_path):
    logs = Labelled(tmp_path).commit(calls([0]))
    [file] = Catalog(logs.store).journals()[0].commits(0)[0].files
    (tmp_path / file.path).rename(tmp_path / file.staged_path)
    expire(logs)
    logs.commit(calls([9]))
    assert days_in(logs, "logs") == [9] and not logs.store.files("_staging")


def test_losses_of_expired_days_no_longer_fail(tmp_path, monkeypatch):
    logs = Labelled(tmp_path)
    writer = Writer(logs.store, Source("t", 0), lambda step, *given: step(*given))
    for number, ms in enumerate([NOON, TODAY]):
        monkeypatch.setattr(time, "time", lambda ms=ms: ms / 1000)
        span = {"start_offset": number, "end_offset": number + 1}
        lost = Loss(name="m", count=1, first_ms=NOON, last_ms=ms)
        writer.commit(Commit(topic="t", agent="logs", expired=[OffsetRange(**span)], lost=[lost], **span), [])
    assert verified(logs) == ["expired", "lost"] * 2
    expire(logs)
    assert verified(logs) == ["expired", "lost"]


def test_a_run_that_is_killed_at_any_change_is_finished_by_the_next(tmp_path):
    start = filled(tmp_path / "start", days=(0, 9))

    class Dying(HookedStore):
        def _call(self, verb, path):
            if verb in ("write", "create", "delete") and next(changes) == kill_at:
                raise Killed
            return super()._call(verb, path)

    for kill_at in itertools.count():
        logs, changes = Labelled(shutil.copytree(start.url, tmp_path / str(kill_at))), itertools.count()
        expirer = Expirer(Dying(logs.url), logs.settings.storage, lambda _: None)
        try:
            expirer.run(expirer.plan(FIRST_DAY, None))
            break
        except Killed:
            assert verified(logs, "--deep") == []
            expire(logs)
            assert days_in(logs, "") == [9] and not Catalog(logs.store).expiry.record.unfinished
    assert kill_at > 8


@pytest.mark.parametrize("reader", ["verify", "sync"])
def test_a_run_in_the_middle_of_a_reader(logs, reader):
    shutil.rmtree(Path(logs.url, "tables"))

    class Interrupted(HookedStore):
        def _call(self, verb, path):
            if verb in ("open", "read") and path.startswith("logs/") and days_in(logs, "logs") != [7, 9]:
                expirer = Expirer(logs.store, logs.settings.storage, lambda _: None)
                expirer.run(expirer.plan(FIRST_DAY, None))
            return super()._call(verb, path)

    if reader == "verify":
        assert Audit(Interrupted(logs.url), range(2**62), True, lambda _: None).run().ok
    else:
        logs.tables(Interrupted(logs.url)).sync.run("m")
        assert days_in(logs, "tables/m") == [7, 9] and not logs.warnings
    assert days_in(logs, "logs") == [7, 9]


def test_two_runs_at_once_keep_both_rules(tmp_path):
    first, second = (Catalog(Labelled(tmp_path).store).expiry for _ in range(2))

    def slow_change(record):
        for day in range(1, 6) if not record.rules else ():
            second.update(lambda other, day=day: other.begin(Rule("b", day, {}), set()))
        return record.begin(Rule("a", 9, {}), set())

    first.update(slow_change)
    second.refresh()
    assert (second.first_day("a"), second.first_day("b"), second.first_day(None)) == (9, 5, 0)


@pytest.mark.tools
def test_a_versioned_bucket_loses_the_data(minio, monkeypatch):
    monkeypatch.undo()  # requests are signed with the time
    bucket = minio.new_bucket()
    name = {"Bucket": bucket.removeprefix("s3://")}
    minio.fs.call_s3("put_bucket_versioning", **name, VersioningConfiguration={"Status": "Enabled"})
    monkeypatch.setenv("INFERLOG_STORAGE__ENDPOINT_URL", minio.endpoint)
    logs = filled(f"{bucket}/store", days=(0, 9), storage={"endpoint_url": minio.endpoint})
    days = int(time.time() * 1000) // DAY - FIRST_DAY + 1
    with monkeypatch.context() as refused, pytest.raises(StoreError):
        refused.setattr(type(logs.store), "_delete_old_versions", lambda *_: 1 / 0)
        expire(logs, days=days)
    assert "`expire` has not finished" in logs.run("verify").stdout
    expire(logs, days=days)
    keys = [one["Key"] for one in minio.fs.call_s3("list_object_versions", **name)["Versions"]]
    assert not [key for key in keys if "2026-01-31" in key or "_staging" in key]
    assert days_in(logs, "logs") == [9] and verified(logs, "--deep") == []
