"""A question about recent commits neither reads nor lists the history."""

import asyncio
from collections import Counter

import pytest

from inferlog.pipeline.admin.replay import LetterFilter, Replay
from inferlog.pipeline.admin.status import Status
from inferlog.pipeline.admin.verify import Audit
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.store.store import open_store
from inferlog.pipeline.training.snapshot import select
from inferlog.schemas.journal.commit import encode_segment
from inferlog.schemas.journal.commit_pb2 import Commit, Counts, File

COMMITS, DAY_MS = 3000, 86_400_000
RECENT = range((COMMITS - 10) * DAY_MS, COMMITS * DAY_MS)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("history")
    (root / "_journal/t/0").mkdir(parents=True)
    for n in range(COMMITS):
        path = f"training/d{n // 100}/train/t-0-{n:020d}.pbr"
        commit = Commit(format_version=1, start_offset=n, end_offset=n + 1, committed_ms=n * DAY_MS)
        commit.agent, commit.records_read = "training", 1
        commit.counts.append(Counts(name="d", written=1))
        commit.files.append(File(path=path, kind="training", name="d", records=1))
        (root / f"_journal/t/0/journal_{n}").write_bytes(encode_segment(commit))
        for name in (path, f"dead-letters/t/dt=1970-01-01/t-0-{n:020d}.jsonl.gz"):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).touch()
    return root


def status(store):
    found = Status(store, RECENT)
    found.refresh()
    assert found.commits == 10


def verify(store):
    report = Audit(store, RECENT, False, lambda _: None).run()
    assert report.ok and report.commits == 10


def manifest(store):
    assert len(select(store, "d", RECENT, lambda _: None).splits[""]) == 10


def replay(store):
    asyncio.run(Replay(Settings(), store, LetterFilter((), RECENT, False)).run(dry_run=True))


@pytest.mark.parametrize("command", [status, verify, manifest, replay])
def test_ten_commits_of_3000(root, command):
    store, cost = open_store(root, Settings().storage), Counter()
    call, files = store._call, store.files
    store._call = lambda *args: cost.update(["calls"]) or call(*args)
    store.files = lambda folder: cost.update(listed=len(found := files(folder))) or found
    command(store)
    assert 0 < cost["calls"] < 120 and cost["listed"] <= 100
