"""A journal that no longer matches its topic or its files."""

import json
import shutil
from pathlib import Path

import pytest

from inferlog.pipeline.local.broker import Broker, free_port
from inferlog.schemas.journal.commit import decode_segment, encode_segment
from tests.e2e.harness import Rig, event, request, response, wait_until
from tests.pipeline.sink.running import contents


def journal(rig):
    return Path(rig.store, "_journal", rig.events, "0")


def fill(rig, count=40):
    """Four commits of two files."""
    rig.settings |= {"agent": "logs"}
    rig.settings["logs"]["max_records"] = 10
    rig.send(rig.events, [event(n, f"m{n % 2}") for n in range(count)], partition=0)
    rig.drain()


def verified(rig):
    report = json.loads(rig.cli("verify", rig.store, "--deep", "--json").stdout)
    return [(found["kind"], found["detail"]) for found in report["events"]]


def test_a_needless_generation_is_refused(rig):
    fill(rig)
    rig.settings["generations"] = {rig.events: 2}
    assert f'remove "{rig.events}"' in rig.drain(status=2).stderr
    del rig.settings["generations"]
    rig.drain()
    assert rig.numbers() == list(range(40))


@pytest.mark.parametrize(
    "lost",
    [[0, 1, 2, 3], *(pytest.param(lost, marks=pytest.mark.slow) for lost in ([0, 1], [2, 3]))],
    ids=["all", "the oldest", "the latest"],
)
def test_deleted_segments_stop_a_worker_until_they_are_mended(rig, lost):
    fill(rig)
    for number in lost:
        (journal(rig) / f"journal_{number}").unlink()
    rig.send(rig.events, map(event, range(40, 45)), partition=0)
    rig.settings["logs"]["max_records"] = 7
    before = contents(rig.store)
    assert "inferlog mend" in rig.drain(status=1).stderr and contents(rig.store) == before
    assert "Mended" in rig.cli("mend", rig.store).stdout
    rig.drain()
    assert rig.numbers() == list(range(45)) and before.items() <= contents(rig.store).items()
    [(kind, detail)] = verified(rig)
    assert kind == "journal_gap" and f"{2 * len(lost)} files are kept" in detail


@pytest.mark.slow
def test_a_deleted_journal_under_a_new_group_needs_an_offset(rig):
    fill(rig)
    shutil.rmtree(Path(rig.store, "_journal"))
    rig.settings["group"] += "-new"
    assert "inferlog mend" in rig.drain(status=1).stderr
    assert f"--offset {rig.events}/0=N" in rig.cli("mend", rig.store, status=1).stderr
    rig.cli("mend", rig.store, "--offset", f"{rig.events}/0=40")
    rig.drain()
    assert rig.numbers() == list(range(40))


def test_group_offsets_alone_give_a_warning(rig):
    fill(rig, 10)
    shutil.rmtree(rig.store)
    assert "Is it the right store?" in rig.drain().stderr and rig.numbers() == list(range(10))


def change_last_commit(rig, change):
    path = journal(rig) / "journal_3"
    [commit] = decode_segment(path.read_bytes(), "")
    change(commit)
    path.write_bytes(encode_segment(commit))


def test_a_log_that_grew_again_in_another_epoch(rig):
    """The journal says that offsets from 35 on were read in an epoch which this broker never had."""
    fill(rig)
    change_last_commit(rig, lambda commit: commit.epochs.add(number=1, start_offset=35))
    rig.send(rig.events, map(event, range(40, 50)), partition=0)
    assert "cut back from 40 to 35" in rig.drain().stderr
    assert rig.numbers() == sorted([*range(50), *range(35, 40)])
    assert [kind for kind, _ in verified(rig)] == ["truncated"]


@pytest.mark.slow
def test_a_journal_of_the_first_release_that_is_past_the_logs_end(rig):
    def as_if_longer(commit):
        commit.ClearField("epochs")
        commit.end_offset = 60

    fill(rig)
    change_last_commit(rig, as_if_longer)
    rig.send(rig.events, map(event, range(40, 45)), partition=0)
    assert f"--offset {rig.events}/0=N" in rig.drain(status=1).stderr
    rig.cli("mend", rig.store, "--offset", f"{rig.events}/0=40")
    rig.drain()
    assert rig.numbers() == list(range(45)) and [kind for kind, _ in verified(rig)] == ["truncated"]


@pytest.mark.slow
@pytest.mark.parametrize("running", [False, True], ids=["between two workers", "under a worker"])
def test_a_restored_disk(tmp_path, running):
    broker = Broker(tmp_path / "kafka", free_port())
    with broker, Rig(broker.address, tmp_path, partitions=1) as rig:
        rig.settings["logs"]["max_age"] = 0.5
        rig.send(rig.events, map(event, range(50)))
        rig.send_halves([request(1)])
        broker.stop()
        shutil.copytree(tmp_path / "kafka", tmp_path / "backup")
        broker.start()
        rig.send(rig.events, map(event, range(50, 100)))
        rig.send_halves([request(2)])
        worker = rig.worker()
        wait_until(lambda: len(rig.lines("logs/ctr")) == 100 and worker.metric("halves_waiting") == 2)
        if not running:
            assert worker.stop() == 0
        broker.stop()
        shutil.rmtree(tmp_path / "kafka")
        shutil.move(tmp_path / "backup", tmp_path / "kafka")
        broker.start()
        rig.send(rig.events, map(event, range(100, 180)))
        rig.send_halves([response(1)])
        if running:
            wait_until(lambda: len(rig.lines("logs/ctr")) >= 180)
            assert worker.stop() == 0
        rig.drain()
        assert sorted(line["n"] for line in rig.lines("logs/ctr")) == list(range(180))
        calls = {line["id"]: line.get("error") for line in rig.lines("logs/captured")}
        # The restored broker doesn't know the worker, which forgets its waiting halves when it joins again.
        # If that comes before it has noticed the cut, the lost request is on record as for a new worker.
        kept = running and "no longer has 1 halves" not in worker.log
        assert calls == {"c1": None} | ({"c2": "no response"} if kept else {})
        report = json.loads(rig.cli("verify", rig.store, "--deep", "--json", status=int(not kept)).stdout)
        assert "from offset 102 to 51" in report["events"][0]["detail"]
        assert [problem["kind"] for problem in report["problems"]] == ([] if kept else ["expired"])
