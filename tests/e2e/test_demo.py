"""The demo checks its own claims, and .ci/run runs it. These are the ways in which it can go wrong."""

import json
import os
import re
import shlex
import signal
import subprocess
import sysconfig
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from inferlog.pipeline.errors import Stop
from inferlog.pipeline.local.demo.customers import (
    BROKEN_APP,
    DAYS,
    NEW_PLAN_SINCE,
    Customers,
    backdated,
    first_model,
    write_labels,
)
from inferlog.pipeline.local.demo.digits import Digits
from inferlog.pipeline.local.demo.improving import check_report, report
from inferlog.pipeline.local.demo.shell import Shell, program
from tests.e2e.harness import COMMAND, wait_until
from tests.pipeline.report.weeks import Weeks


def demo(folder, **variables):
    environment = os.environ | variables
    return subprocess.run([*COMMAND, "demo"], cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_demo_after_one_that_was_interrupted(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    first = subprocess.Popen([*COMMAND, "demo"], cwd=tmp_path, start_new_session=True, **pipes)
    next(line for line in first.stdout if b"times: POST" in line)
    started = wait_until(lambda: len(found := psutil.Process(first.pid).children()) == 2 and found)
    os.killpg(first.pid, signal.SIGINT)
    assert b"Traceback" not in first.communicate(timeout=60)[1] and first.returncode == 130
    assert not psutil.wait_procs(started, timeout=10)[1]

    (tmp_path / "inferlog-demo/store/logs").mkdir(parents=True, exist_ok=True)
    (tmp_path / "inferlog-demo/store/logs/of-the-last-run").touch()
    done = demo(tmp_path, INFERLOG_LOGS__TOPICS='["production"]')
    assert done.returncode == 0, done.stderr
    served, retrained = map(float, re.search(r"accuracy +(0\.\d+) +(0\.\d+)", done.stdout).groups())
    assert served < 0.8 and retrained > 0.86 and "simulated" in done.stdout
    assert "trial" in (tmp_path / "inferlog-demo/report.html").read_text()
    assert done.stdout.endswith("inferlog ui inferlog-demo/store\n")
    assert os.listdir(tmp_path) == ["inferlog-demo"]


def test_the_demo_leaves_a_users_folder_alone(tmp_path):
    (tmp_path / "inferlog-demo/store").mkdir(parents=True)
    assert "did not make" in demo(tmp_path).stderr and (tmp_path / "inferlog-demo/store").exists()


def test_a_command_that_fails_stops_the_demo_with_its_message(tmp_path):
    with pytest.raises(Stop, match=r"(?s)that command failed.*absent\.jsonl"):
        Shell(tmp_path).run("shape absent.jsonl")


def test_a_report_that_misses_a_planted_change_stops_the_demo(tmp_path, monkeypatch):
    monkeypatch.setattr(Shell, "read", lambda *_: '{"incidents": [], "findings": []}')
    with pytest.raises(Stop, match="not so: the report finds"):
        report(Shell(tmp_path), datetime.now(UTC))


def test_a_first_incident_that_names_no_segment_stops_the_demo():
    kinds = ("accuracy", "category", "errors")
    findings = [{"kind": kind, "date": "2026-01-19", "segment": None} for kind in kinds]
    with pytest.raises(Stop, match="on the new plan alone"):
        check_report({"incidents": [{"findings": [0, 1]}], "findings": findings}, "2026-01-19", "2026-01-19")


def test_a_command_that_should_fail_and_does_not_stops_the_demo(tmp_path):
    with pytest.raises(Stop, match="exited with 0 in place of 1"):
        Shell(tmp_path).run("--version", status=1)


def test_the_last_command_names_the_program_as_the_user_can_start_it(tmp_path, monkeypatch):
    script = tmp_path / "my project/.venv/bin/inferlog"
    script.parent.mkdir(parents=True)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(script.parent))
    monkeypatch.setenv("PATH", "")
    assert program().endswith(" -m inferlog")
    script.touch(0o755)
    assert shlex.split(program()) == [str(script)]
    monkeypatch.chdir(tmp_path / "my project")
    assert program() == ".venv/bin/inferlog"
    monkeypatch.setenv("PATH", str(script.parent))
    assert program() == "inferlog"


def test_the_classifier_reads_the_uploaded_pictures():
    digits = Digits()
    read = [json.loads(digits.answer(form)[1].content)["digit"] for form in digits.uploads().values()]
    assert read == [one["label"] for one in digits.examples()][-len(read) :]


@pytest.mark.slow
@pytest.mark.parametrize("day", range(7))
def test_the_planted_changes_are_all_that_is_found_whenever_the_demo_runs(tmp_path, day):
    """The report allows for weekends and for parts of days, and the demo's days end today."""
    now = datetime(2026, 1, 19, 0, 0, 30, tzinfo=UTC) + timedelta(days=day, minutes=239 * day)
    customers, events, everyone = Customers(), [], []
    model = first_model(customers)
    for ago in reversed(range(DAYS)):
        everyone += (new := customers.of_day(ago))
        events += (one | {"model": "m"} for one in backdated(model, new, now - timedelta(days=ago)))
    write_labels(tmp_path / "labels.csv", everyone)
    found = Weeks(tmp_path / "store").commit(events).report("--labels", str(tmp_path / "labels.csv"))
    broken, since = (str(now.date() - timedelta(days=ago)) for ago in (BROKEN_APP, NEW_PLAN_SINCE))
    kinds = {(one["kind"], one["date"]) for one in found["findings"]}
    assert kinds == {("accuracy", since), ("errors", broken), ("category", since)}
    check_report(found, broken, since)
