"""A store is damaged in each way, and `verify` names the place."""

import asyncio
import gzip
import json
import shutil

import pytest
from typer.testing import CliRunner

from inferlog.pipeline.cli.main import app
from inferlog.schemas.journal.commit import decode_segment, encode_segment
from tests.e2e.harness import event, example
from tests.pipeline.sink.running import HookedStore, consume, new_lane

DAY_MS = 86_400_000


def segment(root, number):
    return root / f"_journal/inference-events/0/journal_{number}"


def commit_of(root, number):
    return decode_segment(segment(root, number).read_bytes(), "")[0]


def change(root, number, edit):
    commit = commit_of(root, number)
    edit(commit)
    segment(root, number).write_bytes(encode_segment(commit))
    return segment(root, number)


def log_file(root, number):
    return next(root / file.path for file in commit_of(root, number).files if file.kind == "logs")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Four commits of events, on 1 to 4 January 1970, and one of examples."""
    root = tmp_path_factory.mktemp("store")
    events = [b"{" if n % 10 == 9 else event(n, "quiet" if n % 10 == 0 else "ctr") for n in range(40)]
    options = {"logs": {"max_records": 9}, "models": {"quiet": {"sample_pct": 0}}}
    asyncio.run(consume(new_lane(HookedStore(root), **options), events))
    asyncio.run(consume(new_lane(HookedStore(root), "training"), [example(n) for n in range(5)]))
    for number in range(4):
        change(root, number, lambda commit, n=number: setattr(commit, "committed_ms", n * DAY_MS + 1))
    return root


@pytest.fixture
def root(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "store")


def verify(root, *flags):
    result = CliRunner().invoke(app, ["verify", str(root), "--json", *flags], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert result.exit_code == (1 if report["problems"] else 0)
    return report


def problems(root, *flags):
    return [(p["kind"], p["path"].removeprefix("file://")) for p in verify(root, *flags)["problems"]]


def test_a_whole_store(root):
    report = verify(root, "--deep")
    names = ("ok", "journals", "commits", "records_read", "written", "sampled_out", "rejected", "files")
    assert [report[name] for name in names] == [True, 2, 5, 45, 37, 4, 4, 9]


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [("gap", "start_offset", 21), ("overlap", "start_offset", 19), ("wrong_counts", "records_read", 9)],
)
def test_a_commit_that_does_not_fit(root, kind, field, value):
    path = change(root, 2, lambda commit: setattr(commit, field, value))
    assert (kind, str(path)) in problems(root)


def test_a_missing_segment_and_the_range_that_it_held(root):
    segment(root, 1).unlink()
    found = verify(root)["problems"]
    assert [problem["kind"] for problem in found] == ["missing_segment", "gap", "stray_file", "stray_file"]
    assert found[0]["path"].endswith("journal_1") and "offsets 10 to 19" in found[1]["detail"]


@pytest.mark.parametrize("number", [0, 2, 3])
def test_a_damaged_segment(root, number):
    segment(root, number).write_bytes(segment(root, number).read_bytes()[:-1])
    assert ("damaged_segment", str(segment(root, number))) in problems(root)


def test_a_lost_last_segment_shows_by_its_files(root):
    path = log_file(root, 3)
    segment(root, 3).unlink()
    assert ("stray_file", str(path)) in problems(root)


def test_missing_cut_and_stray_files(root):
    missing, cut = log_file(root, 0), log_file(root, 1)
    strays = [cut.with_name(cut.name.replace("11.", "12.")), root / "training/digits/train/notes.txt"]
    missing.unlink()
    for stray in strays:
        shutil.copy(cut, stray)
    cut.write_bytes(cut.read_bytes()[:-1])
    expected = [("missing_file", missing), ("wrong_size", cut), *(("stray_file", stray) for stray in strays)]
    assert sorted(problems(root)) == sorted((kind, str(path)) for kind, path in expected)
    text = CliRunner().invoke(app, ["verify", str(root)]).stdout
    assert f"missing_file: file://{missing}" in text and "FAILED, 4 found" in text


@pytest.mark.parametrize(("pattern", "at"), [("*.pbr", 30), ("*.pbr", 0), ("*.gz", 4), ("*.gz", 30)])
def test_a_changed_byte_shows_only_deep(root, pattern, at):
    path = min(root.rglob(pattern))
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    assert problems(root) == [] and problems(root, "--deep") == [("wrong_content", str(path))]


def test_a_wrong_record_count_shows_deep(root):
    assert gzip.decompress(log_file(root, 1).read_bytes()).count(b"\n") == 8
    change(root, 1, lambda commit: [setattr(f, "rows", 7) for f in commit.files if f.kind == "logs"])
    assert "expected 7 rows, found 8" in verify(root, "--deep")["problems"][0]["detail"]


def test_a_time_range_leaves_out_files_that_expired(root):
    log_file(root, 0).unlink()
    assert problems(root) and not problems(root, "--since", "1970-01-02")
    assert verify(root, "--since", "1970-01-02", "--until", "1970-01-04")["commits"] == 2
    log_file(root, 2).unlink()
    assert problems(root, "--since", "1970-01-02") == [("missing_file", str(log_file(root, 2)))]
    assert not problems(root, "--since", "1970-01-02", "--until", "1970-01-03")


def test_a_committed_file_that_waits_in_staging_is_no_fault(root):
    file = commit_of(root, 3).files[0]
    (root / file.path).rename(root / file.staged_path)
    report = verify(root, "--deep")
    assert report["ok"] and report["unpublished"] == [f"file://{root / file.path}"]


def test_a_time_range_still_finds_strays_and_a_lost_last_segment(root):
    path = log_file(root, 3)
    segment(root, 3).unlink()
    assert ("stray_file", str(path)) in problems(root, "--since", "1970-01-02")
