"""The harness must notice wrong output, and charge the right CPU time."""

import gzip
import sys

import fsspec
import orjson
import pytest

from benchmarks.contenders.lines import envelopes_of, line_of
from benchmarks.contenders.rules import scrubbed
from benchmarks.lineup import INFERLOG
from benchmarks.output import check_output
from benchmarks.topics import Pool, Topic
from benchmarks.trial import run_once
from benchmarks.usage import Failed, measure
from benchmarks.workloads import WORKLOADS
from inferlog import write_shard

DISK = fsspec.filesystem("file")
BURN = "import time\nuntil = time.process_time() + 0.3\nwhile time.process_time() < until: pass\n"


def small_pool(name):
    return Pool(WORKLOADS[name], 2**16, 2**14)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sampled", "sparse", "batch-redacted", "tensors", "streamed"])
def test_a_worker_passes_the_check(broker, tmp_path, name):
    with Topic(broker.address, small_pool(name), 3) as topic:
        topic.grow_to(100)
        topic.grow_to(700)  # more than once round the pool
        run = run_once(INFERLOG, topic, tmp_path)
        assert (topic.kept < run.records / 4) == (name == "sampled")
    assert run.records >= 700
    assert run.bytes_written > 0
    assert run.peak_rss > 20 * 2**20
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda lines: lines[1:], "records, not"),
        (lambda lines: lines + lines[:1], "records, not"),
        (lambda lines: [lines[0] | {"score": 2.0}, *lines[1:]], "matches no message"),
    ],
    ids=["lost", "doubled", "altered"],
)
def test_wrong_lines_are_noticed(tmp_path, change, complaint):
    pool, path = small_pool("single"), tmp_path / "a.jsonl.gz"
    lines = [line_of(orjson.loads(record.value), 100) for record in pool.records]

    def check(written):
        path.write_bytes(gzip.compress(b"".join(orjson.dumps(line) + b"\n" for line in written)))
        return check_output(DISK, str(tmp_path), pool, len(lines))

    assert check(lines) == path.stat().st_size
    with pytest.raises(Failed, match=complaint):
        check(change(lines))


def test_a_wrong_row_is_noticed(tmp_path):
    pool = small_pool("dense32")
    example = orjson.loads(pool.records[0].value)
    write_shard(tmp_path / "a.pbr", [example["features"]], [example["label"]])
    assert check_output(DISK, str(tmp_path), pool, 1) > 0
    write_shard(tmp_path / "b.pbr", [example["features"]], [example["label"] + 1])
    with pytest.raises(Failed, match="matches no message"):
        check_output(DISK, str(tmp_path), pool, 2)


def test_children_are_charged_and_time_before_the_clock_is_not(tmp_path):
    with_child = f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {BURN!r}])"
    late_clock = f"{BURN}from benchmarks.contenders.job import start_clock\nstart_clock()"
    [charged] = measure([[sys.executable, "-c", with_child]], tmp_path).cpu_seconds
    [uncharged] = measure([[sys.executable, "-c", late_clock]], tmp_path).cpu_seconds
    assert uncharged < 0.3 <= charged


def test_a_contender_that_fails_says_why(tmp_path):
    with pytest.raises(Failed, match="exited with 1:\nno 42"):
        measure([[sys.executable, "-c", "raise SystemExit(f'no {6 * 7}')"]], tmp_path)


def test_one_that_hangs_is_ended(tmp_path):
    with pytest.raises(Failed, match="did not finish"):
        measure([[sys.executable, "-c", "import time; time.sleep(60)"]], tmp_path, seconds=0.1)


def test_lines_that_skip_the_rules_are_noticed(tmp_path):
    pool = small_pool("redacted")
    [line] = envelopes_of(orjson.loads(pool.records[0].value), redacted=False)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(orjson.dumps(line) + b"\n"))
    assert check_output(DISK, str(tmp_path), small_pool("envelope"), 1) > 0
    with pytest.raises(Failed, match="matches no message"):
        check_output(DISK, str(tmp_path), pool, 1)


def test_streamed_chat_has_something_of_each_kind_to_scrub():
    [call] = WORKLOADS["streamed"].made(1)
    assert all(f"[{kind}]" in str(scrubbed(call["request"])) for kind in ("email", "phone", "card", "ip"))
