"""version-1/ was written by the commands at s3://stored/version-1. It is never changed or made again."""

import asyncio
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from inferlog import read_batches
from inferlog.pipeline.catalog.safeguards import claim_topic
from inferlog.pipeline.errors import Stop
from inferlog.pipeline.store.layout import Source
from tests.e2e.harness import Rig, event, example
from tests.pipeline.sink.running import HookedStore, consume, contents, new_lane, numbers
from tests.stored.uploading import cat, uploaded

STORED = Path(__file__).parent / "version-1"


@pytest.fixture(scope="module")
def stored(s3, tmp_path_factory):
    return uploaded(STORED, s3, tmp_path_factory.mktemp("stored"))


def test_the_journals_account_for_every_file(stored):
    report = json.loads(stored.cli("verify", stored.store, "--deep", "--json").stdout)
    counts = {"commits": 6, "files": 13, "written": 20, "sampled_out": 1, "rejected": 3}
    assert {name: report[name] for name in counts} == counts
    status = json.loads(stored.cli("status", stored.store, "--since", "2026-01-01", "--json").stdout)
    written = {row["name"]: row["written"] for row in status["models"] + status["datasets"] if row["written"]}
    assert written == {"a/b": 6, "ctr": 6, "by-row": 1, "digits": 5, "imported": 1, "wide": 1}


def test_logs_shards_and_dead_letters_open(stored):
    assert sorted(line["n"] for line in cat(stored, "logs")) == [*range(12), 12, 12]
    [wide] = cat(stored, "training/wide")
    assert wide["features"] == {"shape": [1000], "indices": [3], "values": [2.5]}
    letters = {letter["reason"]: letter for letter in cat(stored, "dead-letters")}
    assert letters.keys() == {"no_data", "bad_event", "bad_example"}
    assert letters["bad_event"]["value"] == {"base64": "/3s="}


def test_replay_knows_what_it_has_sent(stored):
    outcomes = stored.cli("replay", stored.store, "--dry-run").stdout
    assert "bad_event: 1 would be sent" in outcomes and "bad_example: 1 skipped: sent before" in outcomes


@pytest.mark.parametrize(
    ("snapshot", "features", "labels"),
    [
        ("digits/plain", [[n, 1] for n in range(4)], [0, 1, 0, 1]),
        ("digits/repacked", [[n, 1] for n in range(4)], [0, 1, 0, 1]),
        ("imported/plain", [[8, 9]], [1]),
    ],
)
def test_snapshots_open(stored, s3, snapshot, features, labels):
    manifest = f"{stored.store}/manifests/{snapshot}/train.manifest"
    [batch] = read_batches(manifest, storage_options={"endpoint_url": s3.endpoint})
    assert (batch.features.tolist(), batch.labels.tolist()) == (features, labels)


def test_a_worker_goes_on_from_the_journals_and_the_notices(tmp_path):
    async def send(key, notice_id, body):
        told.append((key, json.loads(body)["start_offset"]))

    root = shutil.copytree(STORED, tmp_path / "store")
    store, told = HookedStore(root), []
    claim_topic(store, Source("events", 0), (root / "_journal/events/topic_id").read_text())
    with pytest.raises(Stop, match="made again"):
        claim_topic(store, Source("events", 0), "0" * 32)

    for name, topic, make in ("logs", "events", event), ("training", "examples", example):
        lane = new_lane(store, name, **{name: {"topics": [topic]}})
        lane.receiver = SimpleNamespace(send=send)
        asyncio.run(consume(lane, [make(100 + offset) for offset in range(14)]))
    assert told == [("events/0", 12), ("examples/0", 8)]
    assert numbers(root) == [*range(12), 12, 12, 112, 113]
    assert len(contents(root, "training")) == 5
    Rig("127.0.0.1:1", tmp_path).cli("verify", root, "--deep")
