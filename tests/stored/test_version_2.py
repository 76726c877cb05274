"""version-2/ was written by the commands at s3://stored/version-2. It is never changed or made again.

Its events went through a deleted segment and a restored disk, and one request still waits for its response.
The call `a3` was erased after the tables and the training sets were made.
"""

import io
import json
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest

from inferlog import connect, load_features, read_batches
from inferlog.agents.record import PlainRecord
from tests.e2e.harness import Rig, event, request, response
from tests.pipeline.sink.test_pairing import calls, paired, run
from tests.stored.uploading import cat, uploaded

STORED = Path(__file__).parent / "version-2"
KEPT = [0, 1, 2, 4, 5, 6, 7, 8, 9]


@pytest.fixture(scope="module")
def stored(s3, tmp_path_factory):
    return uploaded(STORED, s3, tmp_path_factory.mktemp("stored"))


def test_the_journals_account_for_every_file_and_table(stored):
    report = json.loads(stored.cli("verify", stored.store, "--deep", "--json").stdout)
    counts = {"commits": 7, "files": 10, "rejected": 3, "paired": 4, "repeated": 1, "waiting": 1, "tables": 3}
    assert {name: report[name] for name in counts} == counts
    assert [found["kind"] for found in report["events"]] == ["journal_gap", "truncated"]


def test_labels_and_dead_letters_open(stored):
    assert [label["id"] for label in cat(stored, "labels")] == [f"a{n}" for n in KEPT]
    assert [letter["reason"] for letter in cat(stored, "dead-letters")] == ["bad_event"] * 2 + ["bad_label"]


def test_tables_open_and_join_their_labels(stored):
    query = "SELECT request.age, request.zip, model_version FROM churn ORDER BY time"
    rows = stored.cli("query", stored.store, query, "--no-sync", "--format", "csv").stdout.split()
    assert rows[1:] == [f"{20 + n},01234,1.10" for n in KEPT]
    figures = json.loads(stored.cli("evaluate", stored.store, "churn", "--json").stdout)
    assert figures["matched"] == 9 and figures["groups"][0]["accuracy"] == pytest.approx(8 / 9)


def test_training_sets_open(stored, s3):
    folder, options = f"{stored.store}/manifests/churn/shards", {"endpoint_url": s3.endpoint}
    [batch] = read_batches(f"{folder}/train.manifest", storage_options=options)
    assert batch.features.tolist() == [[20 + n, n % 2, 1 - n % 2] for n in KEPT[:7]]
    features = load_features(f"{folder}/features.json", storage_options=options)
    assert features.apply({"plan": "free", "age": 40}).tolist() == [[40, 1, 0]]
    columns = stored.read("manifests/churn/columns/train/part-00000.parquet")
    assert pyarrow.parquet.read_table(io.BytesIO(columns))["id"].to_pylist() == [f"a{n}" for n in KEPT[:7]]


def test_a_worker_and_a_sync_go_on_from_the_journals(tmp_path):
    root, at = shutil.copytree(STORED, tmp_path / "store"), 1_798_518_646_000
    halves = {23: request(4), 24: response(4)}
    records = [PlainRecord(n, at, half.value, half.key, half.headers) for n, half in halves.items()]
    run(root, [*records, PlainRecord(25, at, event(8))], logs={"topics": ["events"]})
    assert calls(root) == paired(1, 2, 4)
    with connect(str(root)) as tables:
        assert tables.sql("SELECT list(request.n ORDER BY request.n) FROM ctr").fetchall() == [([*range(9)],)]
        assert tables.sql("SELECT count(*) FROM captured").fetchall() == [(3,)]
    Rig("127.0.0.1:1", tmp_path).cli("verify", root, "--deep")
