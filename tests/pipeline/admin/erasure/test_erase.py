import gzip
import itertools
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pyarrow.parquet
import pytest
import zstandard

import inferlog
from inferlog.agents.training.examples import ExampleEncoder
from inferlog.pipeline.catalog.rewrites import Rewrites
from inferlog.pipeline.errors import SetupError, Stop
from inferlog.pipeline.store.store import LocalStore
from inferlog.pipeline.tables import delta, draft
from inferlog.schemas.errors import DataError
from tests.e2e.flaky_proxy import FlakyProxy
from tests.e2e.harness import parse_lines
from tests.pipeline.sink.running import Killed
from tests.pipeline.store.test_versions import set_versioning
from tests.pipeline.tables.stores import DAY, NOON, Logs, event

GONE = "erika.example"
WHERE = ("--where", f"request.user={GONE}")


def holders(logs, value=GONE):
    """The files that have the value in any byte, also once they are decompressed."""
    found = []
    for path in logs.store.files(""):
        data = logs.store.read(path)
        if data.startswith(b"\x1f\x8b"):
            data += gzip.decompress(data)
        elif path.endswith(".zst"):
            data += zstandard.ZstdDecompressor().decompressobj(read_across_frames=True).decompress(data)
        elif data.startswith(b"PAR1"):
            data += str(pyarrow.parquet.read_table(pyarrow.BufferReader(data)).to_pylist()).encode()
        if value.encode() in data:
            found.append(path)
    return found


def erase(logs, *arguments):
    return json.loads(logs.run("erase", *(arguments or WHERE), "--yes", "--json").stdout)


def verified(logs):
    return json.loads(logs.run("verify", "--deep", "--json").stdout)


def faults(logs):
    """What `verify` finds, apart from an erasure that is unfinished."""
    return [one for one in verified(logs)["problems"] if one["kind"] != "unfinished_erasure"]


def users(logs, **options):
    return [user for (user,) in logs.sql("SELECT request.user FROM m ORDER BY 1", **options)]


def filled(url, **settings):
    """With a table that has old versions, and lacks the last commit."""
    logs = Logs(url, **settings)
    for day in (0, 0, 1):
        logs.commit([event({"user": user}, time_ms=NOON + day * DAY) for user in (GONE, "ann")]).sql(
            "SELECT 1"
        )
    return logs.commit([event({"user": GONE}), b'{"request":{"user":"%b"' % GONE.encode(), b"other"], 1)


@pytest.mark.parametrize("where", ["gzip", "zstd", "none", pytest.param("minio", marks=pytest.mark.tools)])
def test_no_byte_of_the_store_holds_the_value(where, tmp_path, request, monkeypatch):
    if where == "minio":
        server = request.getfixturevalue("minio")
        monkeypatch.setenv("INFERLOG_STORAGE__ENDPOINT_URL", server.endpoint)
        logs = filled(server.new_bucket(), storage={"endpoint_url": server.endpoint})
    else:
        logs = filled(tmp_path / "store", logs={"compression": where})
    assert {path.partition("/")[0] for path in holders(logs)} == {"logs", "tables", "dead-letters"}
    result = logs.run("erase", *WHERE, "--yes", "--receipt", f"{tmp_path}/receipt")
    receipt = (tmp_path / "receipt").read_text()
    assert json.loads(receipt)["rows"] == {"logs": 4, "dead-letters": 1}
    assert GONE not in receipt + result.output
    assert holders(logs) == []
    assert users(logs) == ["ann"] * 3
    report = verified(logs)
    assert (report["problems"], report["tables"], report["notes"]) == ([], 1, [])
    assert erase(logs)["files"] == []
    assert erase(logs, "--where", "request.user=ann")["rows"] == {"logs": 3}
    assert users(logs) == [] and verified(logs)["ok"]


@pytest.mark.tools
def test_a_versioned_bucket_keeps_no_old_version(minio, monkeypatch):
    def old_versions():
        listed = minio.fs.call_s3("list_object_versions", Bucket=url[5:])["Versions"]
        return {one["Key"].partition("/")[0] for one in listed if not one["IsLatest"]}

    url = set_versioning(minio, minio.new_bucket())
    logs = filled(url, storage={"endpoint_url": minio.endpoint})
    logs.store.delete(min(logs.store.files("logs")))  # as a lifecycle rule does
    with FlakyProxy(minio.port) as proxy:
        monkeypatch.setenv("INFERLOG_STORAGE__ENDPOINT_URL", proxy.endpoint)
        proxy.fault = lambda request: 403 if "versionId" in request else None
        with pytest.raises(Stop, match="s3:DeleteObjectVersion"):
            erase(logs)
        assert old_versions() == {"logs", "dead-letters", "tables", "_staging", "_rewrites"}
        assert erase(logs, *WHERE, "--dry-run")["unfinished"]
        proxy.fault = lambda request: None
        assert erase(logs)["rows"] == {"logs": 3, "dead-letters": 1, "tables": 1}
    assert old_versions() == set() and holders(logs) == [] and not Rewrites(logs.store).unfinished


def test_only_the_same_erasure_finishes_one_that_had_replaced_nothing(tmp_path, monkeypatch):
    logs = filled(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Rewrites, "commit", mock.Mock(side_effect=Killed))
        erase(logs)
    assert erase(logs, "--where", "request.user=ann")["unfinished"]
    assert not erase(logs)["unfinished"] and holders(logs) == []


def test_nothing_changes_without_a_yes(tmp_path):
    logs = filled(tmp_path)
    before = holders(logs)
    assert "logs: 4 rows in 4 files" in logs.run("erase", *WHERE, "--dry-run").stdout
    for answer in ("", "n\n"):
        with pytest.raises(Stop, match="nothing was erased"):
            logs.run("erase", *WHERE, input=answer)
    assert {path for path in before if not path.startswith("tables")} < set(holders(logs))
    logs.run("erase", *WHERE, input="y\n")
    assert holders(logs) == []


def test_a_change_by_hand_is_still_found(tmp_path):
    logs = filled(tmp_path, logs={"compression": "none"})
    path = min(tmp_path.glob("logs/**/*.jsonl"))
    old = path.read_bytes()
    erase(logs)
    for content in (old, path.read_bytes().replace(b"ann", b"bob")):
        path.write_bytes(content)
        assert [problem["path"] for problem in verified(logs)["problems"]] == [f"file://{path}"]
    with pytest.raises(DataError, match="not what was committed"):
        erase(logs, "--where", "request.user=bob")


def test_a_kill_in_the_middle_of_a_write_leaves_nothing_among_the_logs(tmp_path, monkeypatch):
    logs = Logs(tmp_path).commit([event({"user": user}) for user in (GONE, "ann")])
    rename = os.replace

    def dying(scratch, path):
        if "/logs/" in path:
            shutil.copy(scratch, f"{scratch}.tmp")  # a killed process doesn't clear up
            raise Killed
        rename(scratch, path)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(os, "replace", dying)
        erase(logs)
    assert faults(logs) == [] and list(tmp_path.rglob("*.tmp"))
    erase(logs)
    assert holders(logs) == [] and not list(tmp_path.rglob("*.tmp"))


def test_an_erasure_that_is_killed_at_any_write_finishes_when_run_again(tmp_path, monkeypatch):
    start = Logs(tmp_path / "start").commit(
        [event({"user": user}) for user in (GONE, "ann")] + [GONE.encode()]
    )
    start.sql("SELECT 1")
    writes, kill_at = itertools.count(), -1

    def dying(call):
        def wrapped(*arguments, **options):
            if next(writes) == kill_at:
                raise Killed
            return call(*arguments, **options)

        return wrapped

    for name in ("write", "replace", "create", "delete"):
        monkeypatch.setattr(LocalStore, name, dying(getattr(LocalStore, name)))
    monkeypatch.setattr(delta.Table, "commit", dying(delta.Table.commit))
    for number in itertools.count():
        logs = Logs(shutil.copytree(start.url, tmp_path / str(number)))
        writes, kill_at = itertools.count(), number
        try:
            erase(logs)
            break
        except Killed:
            kill_at = -1
        assert faults(logs) == []
        has_begun = bool(logs.store.files("_rewrites"))
        assert verified(logs)["ok"] != has_begun
        assert ("is unfinished" in logs.run("erase", *WHERE, "--dry-run").stdout) == has_begun
        assert not erase(logs)["unfinished"]
        assert holders(logs) == [] and users(logs) == ["ann"]
        assert not logs.store.files("_rewrites/staged")
    assert number > 9


@pytest.mark.parametrize("has_table", [False, True])
def test_a_sync_that_read_the_old_files_brings_nothing_back(tmp_path, monkeypatch, has_table):
    logs = Logs(tmp_path).commit([event({"user": "ann"})])
    if has_table:
        logs.sql("SELECT 1")
    logs.commit([event({"user": GONE}), event({"user": "bob"})])
    commit = draft.Draft.commit

    def overtaken(self):
        monkeypatch.setattr(draft.Draft, "commit", commit)
        erase(logs)
        commit(self)

    monkeypatch.setattr(draft.Draft, "commit", overtaken)
    assert users(logs) == ["ann", "bob"]
    assert holders(logs) == []


def test_a_commit_that_its_worker_did_not_publish(tmp_path):
    logs = Logs(tmp_path).commit([event({"user": GONE}), event({"user": "ann"})])
    [file] = logs.tables().catalog.journals()[0].commits(0)[0].files
    (tmp_path / file.path).rename(tmp_path / file.staged_path)
    shutil.copy(tmp_path / file.staged_path, tmp_path / "_staging/events/0/0-fenced-0")
    erase(logs)
    assert users(logs.commit([event({"user": "bob"})])) == ["ann", "bob"]
    assert holders(logs) == [] and verified(logs)["ok"]


@pytest.mark.parametrize("layout", ["mly", "rows", "envelope"])
def test_the_other_rows_of_a_batch_stay_as_they_were(tmp_path, layout):
    outputs = {"y": [[1], [2], [3]], "wide": [[1, 2], [3, 4], [5, 6]]}
    batch = event({"user": ["ann", GONE, "bob"], "shared": 7}, outputs, batch_size=3, eval_duration_us=9)
    logs = Logs(tmp_path, models={"m": {"layout": layout}})
    logs.commit([event({"user": GONE}), batch, batch | {"id": "b"}, event({"user": "cy"})])
    stay = f"SELECT * EXCLUDE (line) FROM m WHERE request.user NOT IN ('{GONE}', '%s') ORDER BY id, row"
    expected = [logs.sql(stay % user) for user in ("", "ann")]
    assert erase(logs)["rows"] == {"logs": 3}
    assert logs.sql(stay % "") == expected[0]
    erase(logs, "--where", "request.user=ann")
    shutil.rmtree(tmp_path / "tables")
    assert logs.sql(stay % "") == expected[1]
    assert erase(logs, "--where", f"id={expected[1][-1][0]}")["rows"] == {"logs": 1}
    assert holders(logs) == [] and verified(logs)["ok"]


@pytest.mark.parametrize(
    ("where", "request_", "others"),
    [
        ("request.user=42", {"user": 42.0}, [{"user": 420}, {"user": "042"}, {"age": 42}]),
        ("request.user=042", {"user": "042"}, [{"user": 42}]),
        ("request.user=1", {"user": "1"}, [{"user": True}]),
        ("request.user=é/\"'; --", {"user": "é/\"'; --"}, [{"user": "é"}]),
        ("request.user=a=b", {"user": "a=b"}, [{"user": "a"}]),
        ("request.user_id=x", {"User ID": "x"}, [{"friend": {"user_id": "x"}}]),
        ("request.a.b=x", {"a": [{"b": "y"}, {"b": "x"}]}, [{"a": "x"}]),
        ("request.a.b=x", {"a.b": "x"}, []),
        ("request.body.user=x", {"body": '{"user": "x"}'}, [{"body": "x"}]),
        ("request.user=x", {"instances": [{"user": "x"}]}, [{"instances": [{"other": "x"}]}]),
        ("request.user=x", {"inputs": [{"name": "user", "shape": [1], "data": ["x"]}]}, []),
        ("request.user=x", {"dataframe_split": {"columns": ["n", "user"], "data": [[1, "x"]]}}, []),
    ],
)
def test_what_matches(tmp_path, where, request_, others):
    layouts = ("mly", "rows", "envelope")
    logs = Logs(tmp_path, models={layout: {"layout": layout} for layout in layouts})
    requests = ({"user": "ann"}, request_, *others)
    logs.commit([event(one, model=name, id=n) for n, one in enumerate(requests) for name in layouts])
    assert erase(logs, "--where", where)["rows"] == {"logs": 3}
    lines = [line for path in logs.store.files("logs") for line in parse_lines(path, logs.store.read(path))]
    left = sorted(int(line.get("event_id", line.get("id"))) for line in lines)
    assert left == sorted([0, *range(2, len(requests))] * 3)


def test_a_hashed_field_needs_the_key(tmp_path, monkeypatch):
    logs = Logs(tmp_path, hmac_key="secret", models={"m": {"hmac_fields": ["user"]}})
    logs.commit([event({"user": user}) for user in (GONE, "ann")])
    with pytest.raises(SetupError, match="needs the workers' key"):
        erase(logs)
    monkeypatch.setenv("INFERLOG_HMAC_KEY", "secret")
    assert erase(logs)["rows"] == {"logs": 1}
    assert len(users(logs)) == 1


def test_a_misspelled_field_is_an_error_and_other_mentions_are_counted(tmp_path):
    logs = Logs(tmp_path).commit([event({"user": GONE}), event({"user": "ann", "text": f"Hi, {GONE}."})])
    assert erase(logs)["other_mentions"] == 1
    with pytest.raises(SetupError, match=r"no log line has the field request\.usr"):
        erase(logs, "--where", f"request.usr={GONE}")


def test_the_other_fields_are_named_and_no_key_that_holds_the_value(tmp_path):
    other = {
        "user": "ann",
        "flats": [{"owner": GONE}],
        "by": {GONE: 1},
        "of": {f"x{GONE.upper()}": {"a": GONE}},
    }
    logs = Logs(tmp_path).commit([event({"user": GONE}), event(other)])
    said = logs.run("erase", *WHERE, "--dry-run").output
    assert "logs: 1 row in 1 file\n" in said
    assert (
        "1 log line stays and has the value elsewhere: request.by, request.flats.owner, request.of." in said
    )


def test_rows_that_only_the_table_still_has(tmp_path):
    logs = Logs(tmp_path).commit([event({"user": user}) for user in (7, GONE, 8)])
    logs.sql("SELECT 1")
    shutil.rmtree(tmp_path / "logs")
    assert erase(logs)["rows"] == {"tables": 1}
    assert erase(logs, "--where", "request.user=7")["rows"] == {"tables": 1}
    assert users(logs) == [8] and holders(logs) == []


def test_shards_and_snapshots_go_by_their_ids(tmp_path):
    logs = Logs(tmp_path / "store").commit([event({"user": GONE}, id="call-1")])
    examples = [
        {"dataset": "d", "id": one, "features": [1], "label": 1} for one in ("call-1", "007", "7", "x")
    ]
    logs.commit(examples, agent=ExampleEncoder({}), topic="examples")
    logs.run("manifest", "d", "--name", "plain")
    logs.run("manifest", "d", "--name", "repacked", "--shard-size", "1MiB")
    assert erase(logs)["rows"] == {"logs": 1, "training": 1, "manifests": 1}
    (tmp_path / "ids").write_bytes("\ufeffID\r\n\r\n007\r\n".encode())
    erase(logs, "--ids", f"{tmp_path}/ids")
    logs.run("manifest", "d", "--name", "later")
    for name in ("plain", "repacked", "later"):
        batches = inferlog.read_batches(f"{logs.url}/manifests/d/{name}/train.manifest")
        assert [one for batch in batches for one in batch.ids] == ["7", "x"]
    assert holders(logs, "call-1") == [] and verified(logs)["ok"]


def test_ids_as_a_query_writes_them(tmp_path):
    ids = ["-x_1", "=a", "007", "a,b", *(f"call-{n}" for n in range(40))]
    logs = Logs(tmp_path / "store").commit([event({"go": one != "7"}, id=one) for one in ["7", *ids]])
    path = tmp_path / "ids.csv"
    logs.run("query", "SELECT id FROM m WHERE request.go UNION SELECT 'unknown'", "-o", str(path))
    receipt = erase(logs, "--ids", str(path))
    assert (receipt["rows"], receipt["values_without_calls"]) == ({"logs": len(ids)}, 1)
    assert logs.sql("SELECT id FROM m") == [("7",)]
    path.write_text("Export\nuser;id\na;7.0\n")
    assert erase(logs, "--ids", str(path))["rows"] == {"logs": 1}


def test_the_store_of_the_last_release(tmp_path):
    logs = Logs(shutil.copytree(Path(__file__).parents[3] / "stored/version-1", tmp_path / "store"))
    assert erase(logs, "--where", "request.n=4", "--where", "request.n=12")["rows"]["logs"] == 3
    assert logs.sql("SELECT request.n FROM m ORDER BY 1", "ctr") == [(0,), (2,), (6,), (8,), (10,)]
    assert verified(logs)["ok"]
