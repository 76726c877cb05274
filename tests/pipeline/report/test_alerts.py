import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.sink.buffer import Buffer
from inferlog.pipeline.sink.writer import Writer
from inferlog.schemas.journal.commit_pb2 import Commit, Loss
from tests.pipeline.evaluation.labelled import label
from tests.pipeline.report.weeks import MONDAY, Weeks
from tests.pipeline.tables.stores import DAY, event

MARKUP = "<!channel> & <b>"


@pytest.fixture
def clock(monkeypatch):
    return lambda day: monkeypatch.setattr(time, "time", lambda: (MONDAY + day * DAY) / 1000)


@pytest.fixture
def hook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = server.statuses.pop(0) if server.statuses else 200
            server.posts += [body] * (status == 200)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.statuses, server.url = [], [], f"http://127.0.0.1:{server.server_port}/secret"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def add_day(weeks, day, model="m", request=None, count=60, **more):
    times = (MONDAY + day * DAY + n * DAY // count for n in range(count))
    weeks.commit([event(request or {"plan": "a"}, model=model, time_ms=ms, **more) for ms in times])


def test_a_silent_model_fails_an_alerting_run(tmp_path, clock):
    weeks = Weeks(tmp_path).fill(5, lambda *_: {})
    flags = "report", "m", "--fail-on", "volume"
    for day, status in ((5.02, 0), (5.2, 1), (7, 1), (400, 1)):
        clock(day)
        assert weeks.run(*flags).exit_code == status
    assert "no calls" in weeks.run(*flags, "--since", "28d").stdout
    assert weeks.found() == []


def test_a_model_that_sleeps_at_night_is_not_silent(tmp_path, clock):
    weeks = Weeks(tmp_path).fill(1, lambda *_: {}, 100, DAY // 3)
    weeks.commit([one | {"time_ms": one["time_ms"] + day * DAY} for day in (1, 2, 3) for one in weeks.events])
    for day, status in ((3.99, 0), (5.5, 1)):
        clock(day)
        assert weeks.run("report", "m", "--fail-on", "any").exit_code == status


@pytest.mark.parametrize("models", [["m"], ["m", "other"]])
def test_dead_letters_are_a_finding(tmp_path, models):
    """One that is no JSON can only be of the store's one model."""
    weeks = Weeks(tmp_path)
    add_day(weeks, 0, models[-1], {"x": 1}, count=1)
    for day in range(3):
        good = [event({"x": 1}, time_ms=MONDAY + day * DAY + n * DAY // 100) for n in range(100)]
        weeks.commit(good + [good[0] | {"batch_size": -1} if models[1:] else b"{no"] * [0, 0, 50][day])
    (sentence,) = weeks.sentences()
    assert sentence == "7 Jan: 50 events were rejected as dead letters, 33% of all, mostly for bad_event."
    assert weeks.found("--until", "2026-01-07") == []


@pytest.fixture
def fleet(tmp_path, clock):
    weeks = Weeks(tmp_path)
    for day in range(4):
        add_day(weeks, day, "fine")
        add_day(weeks, day, "m", {"plan": MARKUP if day >= 2 else "a"})
        add_day(weeks, day, "tiny", count=4)
        add_day(weeks, day, "refused", batch_size=-1)
    for day in range(2):
        add_day(weeks, day, "quiet")
    clock(4.01)
    return weeks


def test_a_fleet_has_one_table_and_one_exit_status(fleet):
    result = fleet.run("report", "--fail-on", "volume", "--json")
    states = {one["model"]: one["state"] for one in json.loads(result.stdout)["models"]}
    assert states == {
        "quiet": "silent",
        "m": "incident",
        "refused": "incident",
        "tiny": "too little data",
        "fine": "ok",
    }
    assert result.exit_code == 1 and "quiet, 7 Jan: no calls" in result.stderr
    result = fleet.run("report", "--fail-on", "errors")
    assert result.exit_code == 0 and [line.split()[0] for line in result.stdout.splitlines()] == [
        "model",
        *states,
    ]
    assert fleet.run("report", "-o", "page.html").exit_code == 2


def test_a_fleet_shows_silence_and_takes_a_label_for_click_models(fleet):
    add_day(fleet, 3, "clicks", count=1, id="a")
    add_day(fleet, 3, "clicks", count=30)
    fleet.label([label("a", 1, model="clicks")])
    lines = {line.split()[0]: line for line in fleet.run("report").stdout.splitlines()}
    assert (
        " silent " in lines["quiet"]
        and " ok " in lines["fine"]
        and "needs --missing-label" in lines["clicks"]
    )
    assert "needs" not in fleet.run("report", "--missing-label", "0").stdout


def test_a_model_that_cannot_be_read_does_not_hide_the_others(fleet):
    fleet.run("table sync", "--model", "quiet")
    result = fleet.run("report", "--no-sync", "--json")
    assert result.exit_code == 2 and {"unreadable", "ok"} <= {
        one["state"] for one in json.loads(result.stdout)["models"]
    }


def test_each_incident_is_posted_once_and_escaped(fleet, hook, clock):
    def run():
        result = fleet.run("report", "m", "--notify", hook.url)
        assert result.exit_code == 0 and "secret" not in result.output
        return [one["text"] for one in hook.posts]

    (text,) = run()
    assert text.startswith('m, 7 Jan: plan had a new value, "&lt;!channel&gt; &amp; &lt;b&gt;"')
    add_day(fleet, 4, "m", {"plan": MARKUP})
    clock(5.01)
    assert run() == [text]
    add_day(fleet, 5, "m", {"plan": MARKUP}, http_status=500)
    clock(6.01)
    assert (
        run()[1:]
        == run()[1:]
        == ["m, 10 Jan: 100% of calls failed, up from 0%; most of them had status 500."]
    )
    for day in (8, 9, 50):
        clock(day)
        assert len(run()) == 3
    kept = b"".join(path.encode() + fleet.store.read(path) for path in fleet.store.files("_notified"))
    assert b"secret" not in kept and b"channel" not in kept


@pytest.mark.parametrize("status", [500, 302])
def test_a_post_that_fails_is_tried_at_the_next_run(fleet, hook, status):
    hook.statuses = [status]
    first = fleet.run("report", "--notify", hook.url)
    assert first.exit_code == 2 and len(hook.posts) == 2 and "secret" not in first.output
    assert fleet.run("report", "--notify", hook.url).exit_code == 0
    assert sorted(one["model"] for one in hook.posts) == ["m", "quiet", "refused"]


def test_a_webhook_that_is_down_or_no_url(fleet, hook):
    hook.shutdown()
    hook.server_close()
    result = fleet.run("report", "m", "--notify", hook.url)
    assert result.exit_code == 2 and "plan had a new value" in result.stdout and "secret" not in result.output
    with pytest.raises(SetupError, match="takes a URL"):
        fleet.run("report", "m", "--notify", "file:///secret")


def test_a_model_that_always_failed_is_not_ok(tmp_path):
    assert Weeks(tmp_path).fill(2, lambda *_: {"http_status": 500}, 30).report()["state"] == "failing"


def test_events_that_a_sender_dropped_are_a_finding(tmp_path):
    weeks = Weeks(tmp_path).fill(3, lambda *_: {}, 50)
    source = weeks.settings.source("events", 1)
    buffer = Buffer(source, Commit(start_offset=0, end_offset=0, agent="logs"), weeks.settings)
    buffer.lose(Loss(name="m", count=7, first_ms=MONDAY + DAY, last_ms=MONDAY + DAY * 3 // 2))
    buffer.advance(1, 1)
    writer = Writer(weeks.store, source, lambda step, *args: step(*args))
    writer.recover()
    writer.commit(*buffer.close())
    assert weeks.sentences() == ["6 Jan: 7 events were lost on the way to the store, 12% of all."]
