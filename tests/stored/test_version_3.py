"""version-3/ was written by the commands at s3://stored/version-3. It is never changed or made again.

A model for each layout got the same four data frames and one failed call. `jobs` had a `rows_from`, and
`captured` has the mly layout, so their lines need their notes. `user-3` was erased at the end.
"""

import json
import shutil
from pathlib import Path

import pytest

from inferlog import read_batches
from inferlog.agents.record import PlainRecord
from tests.e2e.harness import event
from tests.pipeline.sink.test_pairing import run
from tests.pipeline.tables.stores import Logs
from tests.stored.uploading import cat, uploaded

STORED = Path(__file__).parent / "version-3"
LAYOUTS = ("mly", "rows", "envelope")
KEPT = [0, 1, 2, 4, 5, 6, 7]


@pytest.fixture(scope="module")
def stored(s3, tmp_path_factory):
    return uploaded(STORED, s3, tmp_path_factory.mktemp("stored"))


@pytest.fixture
def logs(tmp_path):
    return Logs(shutil.copytree(STORED, tmp_path / "store"))


def test_the_journals_account_for_every_file_and_table(stored):
    report = json.loads(stored.cli("verify", stored.store, "--deep", "--json").stdout)
    counts = {"commits": 3, "files": 10, "written": 33, "rejected": 1, "paired": 2, "tables": 5}
    assert {name: report[name] for name in counts} == counts


def test_labels_dead_letters_shards_and_training_sets_open(stored, s3):
    assert [label["label"] for label in cat(stored, "labels/mly")] == [[0, 1], [0, None], [0, 1], [0, 1]]
    assert [letter["reason"] for letter in cat(stored, "dead-letters")] == ["bad_event"]
    assert len(cat(stored, "training")) == 3
    manifest = f"{stored.store}/manifests/mly/first/train.manifest"
    [batch] = read_batches(manifest, storage_options={"endpoint_url": s3.endpoint})
    assert sorted(batch.features.tolist()) == [[20 + n] for n in KEPT]


@pytest.mark.parametrize("from_logs", [False, True])
def test_the_tables_and_the_logs_have_the_same_rows(logs, from_logs):
    if from_logs:
        shutil.rmtree(Path(logs.url) / "tables")
    query = "SELECT id, row, request.age, outputs.y, tags.zone, error FROM m ORDER BY id, row"
    answered = [(f"e{n // 2}", n % 2, 20 + n, [0.25, 0.75][n % 2], "eu", None) for n in KEPT]
    for model in LAYOUTS:
        assert logs.sql(query, model) == [*answered, ("e4", 0, 99, None, None, "boom")]
        assert json.loads(logs.run("evaluate", model, "--json").stdout)["groups"][0]["accuracy"] == 1
    query = "SELECT request.age, outputs FROM m ORDER BY row"
    assert logs.sql(query, "jobs") == [(1, {"y": 0.25}), (2, {"y": 0.75})]
    assert logs.sql(query, "captured") == [(1, {"p": [0.5]}), (2, {"p": [0.25]})]


def test_a_worker_and_a_sync_go_on_from_the_journals(logs):
    record = PlainRecord(19, 1_769_900_000_005, event(5, "mly", request={"age": 50}))
    run(Path(logs.url), [record], logs={"topics": ["events"]})
    assert logs.sql("SELECT count(*), sum(request.age = 50) FROM m", "mly") == [(len(KEPT) + 2, 1)]
    assert json.loads(logs.run("verify", "--deep", "--json").stdout)["ok"]
