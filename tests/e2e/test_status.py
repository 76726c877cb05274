"""`inferlog status`: on a worker's store, and on journals with chosen times."""

import json
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from rich.console import Console

from inferlog.pipeline.admin.status import STEPS, Status, as_tables, json_text
from inferlog.pipeline.store.store import StorageSettings, open_store
from inferlog.schemas.calls.times import MAX_TIME_MS
from inferlog.schemas.journal.commit import encode_segment
from inferlog.schemas.journal.commit_pb2 import Commit, Counts, OffsetRange
from tests.e2e.harness import COMMAND, event, example

HOUR = 3_600_000


def add_segment(folder, number, time_ms, written=1, name="ctr", **fields):
    counts = [Counts(name=name, written=written)]
    commit = Commit(format_version=1, agent="logs", committed_ms=time_ms, counts=counts, **fields)
    path = folder / "_journal" / "events" / "0" / f"journal_{number}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_segment(commit))


def status_of(folder, since, until=MAX_TIME_MS):
    status = Status(open_store(folder, StorageSettings()), range(since, until))
    status.refresh()
    return status


def shown(status, width=120):
    console = Console(width=width, color_system=None)
    with console.capture() as capture:
        console.print(as_tables(status, None, width))
    return capture.get()


def test_counts_and_lag_come_from_the_journals_alone(rig):
    rig.settings["models"] = {"quiet": {"sample_pct": 0}}
    rig.send(rig.events, [*map(event, range(1200)), event(0, "quiet"), event(0, request=""), b"broken"], 0)
    rig.send(rig.examples, map(example, range(3)), 1)
    rig.drain()
    rig.send(rig.events, map(event, range(7)), 0)
    rig.send(rig.events, map(event, range(2)), 1)
    (log,) = (len(rig.read(path)) for path in rig.paths("logs"))
    for folder in ("logs", "training", "dead-letters"):
        shutil.rmtree(Path(rig.store, folder))

    found = json.loads(rig.cli("status", rig.store, "--json", "--broker", rig.address).stdout)
    fields = ("name", "read", "written", "sampled_out", "rejected", "files")
    assert [[row[field] for field in fields] for row in found["models"] + found["datasets"]] == [
        ["", 1, 0, 0, {"bad_event": 1}, 0],
        ["ctr", 1201, 1200, 0, {"no_data": 1}, 1],
        ["quiet", 1, 0, 1, {}, 0],
        ["digits", 3, 3, 0, {}, 1],
    ]
    assert found["models"][1]["bytes"] == log and found["models"][1]["volume"] == [0] * 23 + [1201]
    lags = [(lag["committed_offset"], lag["behind"]) for lag in found["lag"]]
    assert lags == [(1203, 7), (None, 2), (None, 0), (3, 0)]

    table = rig.cli("status", rig.store, "--broker", rig.address).stdout
    rows = [line.split() for line in table.splitlines()]
    totals, rejects = (row for row in rows if row[:1] == ["ctr"])
    assert totals[1:5] == ["1,200", "0", "1", "1"] and totals[-2:] == ["ago", "█"]
    assert rejects == ["ctr", "no_data", "1"]
    assert [rig.events, "0", "1,203", "1,210", "7"] in rows


def test_watch_follows_new_commits_until_interrupted(tmp_path):
    add_segment(tmp_path, 0, int(time.time() * 1000), written=5)
    command = [*COMMAND, "status", tmp_path, "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            written = (json.loads(line)["models"][0]["written"] for line in process.stdout)
            assert next(written) == 5
            add_segment(tmp_path, 1, int(time.time() * 1000), written=2)
            assert next(count for count in written if count != 5) == 7
        finally:
            process.send_signal(signal.SIGTERM)
        assert (process.wait(), process.stderr.read()) == (0, b"")


def test_a_folder_with_no_journal_is_not_shown_as_an_idle_store(tmp_path):
    done = subprocess.run([*COMMAND, "status", tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "") and "has no journal" in done.stderr


def test_the_cost_follows_the_range_and_not_the_age(tmp_path, monkeypatch):
    for number in range(4000):
        add_segment(tmp_path, number, number * HOUR)
    store, requests = open_store(tmp_path, StorageSettings()), []
    call = store._call
    monkeypatch.setattr(store, "_call", lambda *arguments: requests.append(arguments) or call(*arguments))
    status = Status(store, range(3990 * HOUR, MAX_TIME_MS))
    status.refresh()
    assert status.commits == 10 and 10 < len(requests) < 80
    requests.clear()
    status.refresh()
    assert status.commits == 10 and "read" not in {verb for verb, _ in requests}


def test_the_sparkline_shows_volume_by_commit_time(tmp_path):
    for number, (hour, written) in enumerate([(9, 999), (10, 800), (11, 400), (33, 1), (34, 999)]):
        add_segment(tmp_path, number, hour * HOUR + 1, written)
    status = status_of(tmp_path, 10 * HOUR, 34 * HOUR)
    assert json.loads(json_text(status, None))["models"][0]["volume"] == [800, 400, *[0] * (STEPS - 3), 1]
    assert "█▄" + " " * (STEPS - 3) + "▁" in shown(status) and "per 1h" in shown(status)
    assert "█      ▁" in shown(status, 80) and "per 3h" in shown(status, 80)


def test_a_commit_at_the_very_start_of_the_range_is_in_the_sparkline(tmp_path):
    add_segment(tmp_path, 0, 10 * HOUR, 5)
    add_segment(tmp_path, 1, 11 * HOUR, 7)
    status = status_of(tmp_path, 10 * HOUR, 34 * HOUR)
    assert status.volume(status.totals["logs", "ctr"])[:2] == [5, 7]


@pytest.mark.parametrize(("name", "text"), [("[bold]x[/]", "[bold]x[/]"), ("\x1b[2Ja\nb", r"\x1b[2Ja\nb")])
def test_a_name_is_shown_as_text(tmp_path, name, text):
    add_segment(tmp_path, 0, HOUR, name=name)
    assert text in shown(status_of(tmp_path, 0))


def test_an_empty_range_and_lost_offsets_are_explained(tmp_path):
    add_segment(tmp_path, 0, HOUR, expired=[OffsetRange(start_offset=5, end_offset=1005)])
    assert "The latest commit was at 1970-01-01 01:00 UTC" in shown(status_of(tmp_path, 2 * HOUR))
    assert "Kafka deleted 1,000 offsets" in shown(status_of(tmp_path, 0))
