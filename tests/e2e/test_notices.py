"""A notice for every commit, at least once, whatever happens to the worker or the receiver."""

import asyncio
import hashlib
import json
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from aiokafka import AIOKafkaConsumer

from inferlog.pipeline.local.broker import free_port
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.notices import Notifier, open_receiver
from inferlog.pipeline.store.layout import Source
from inferlog.pipeline.store.store import StorageSettings, open_store
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal.commit import encode_segment
from inferlog.schemas.journal.commit_pb2 import Commit
from tests.e2e.harness import event, example, wait_until

SOURCE = Source("events", 0)


class Hook(BaseHTTPRequestHandler):
    """Answers with the server's `status`, or not at all while that is None."""

    def do_POST(self):
        status, notice = self.server.status, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        published = all(Path(file["url"].removeprefix("file://")).exists() for file in notice["files"])
        seen = {"status": status, "key": self.headers["Idempotency-Key"], "published": published}
        self.server.seen.append(notice | seen)
        if status is None:
            self.rfile.read()  # until the worker is gone
        else:
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    def log_message(self, *_):
        """The path holds the planted token."""


@pytest.fixture
def hook():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as server:
        server.status, server.seen = 204, []
        server.url = f"http://127.0.0.1:{server.server_port}/hook?token=planted"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


@pytest.fixture
def store(tmp_path):
    """With a journal of five commits."""
    store = open_store(tmp_path, StorageSettings())
    for number in range(5):
        commit = Commit(format_version=1, attempt_id=f"id-{number}")
        store.create(f"_journal/events/0/journal_{number}", encode_segment(commit))
    return store


def test_notices_outlive_a_failing_receiver_and_a_crash(rig, hook):
    rig.settings["notices"] = {"url": hook.url}
    rig.settings["logs"]["max_records"] = 10
    rig.settings["kafka"]["session_timeout"] = 3
    hook.status = 503
    rig.send(rig.events, map(event, range(50)), partition=0)
    worker = rig.worker("--agent", "logs").wait_ready()
    wait_until(lambda: worker.metric("files_total") == 5 and worker.metric("notice_errors_total") > 1)
    assert worker.metric("ready") == 1 and worker.metric("notices_total") == 0

    hook.status = None
    wait_until(lambda: hook.seen[-1]["status"] is None)
    worker.kill()  # the receiver has the first notice, and the worker doesn't know
    assert worker.log.count("a notice failed (HTTP 503)") == 1 and "planted" not in worker.log
    hook.status = 204
    rig.drain("--agent", "logs")

    accepted = [notice for notice in hook.seen if notice["status"] == 204]
    assert [(n["start_offset"], n["end_offset"]) for n in accepted] == [(n, n + 10) for n in range(0, 50, 10)]
    assert len({notice["id"] for notice in accepted}) == 5
    assert {notice["id"] for notice in hook.seen if notice["status"] != 204} == {accepted[0]["id"]}
    assert all(notice["key"] == notice["id"] and notice["published"] for notice in hook.seen)


def test_a_notice_on_a_topic_describes_its_commit(rig):
    rig.create_topic(topic := rig.events + "-notices", 1)
    rig.settings["notices"] = {"topic": topic}
    rig.send(rig.events, [event(0, time_ms=9_000_000), event(1, time_ms=1000), event(2, time_ms=2000)], 1)
    rig.send(rig.examples, [example(0), example(1, features=None)], 0)
    rig.drain()

    async def read():
        options = {"bootstrap_servers": rig.address, "auto_offset_reset": "earliest"}
        async with AIOKafkaConsumer(topic, **options) as consumer, asyncio.timeout(30):
            return [await consumer.getone() for _ in range(2)]

    notices = {record.key.decode(): json.loads(record.value) for record in asyncio.run(read())}
    logs, training = notices[f"{rig.events}/1"], notices[f"{rig.examples}/0"]
    assert (logs["start_offset"], logs["end_offset"]) == (0, 3)
    assert (logs["min_time_ms"], logs["max_time_ms"]) == (1000, 9_000_000)
    zeros = dict.fromkeys(["sampled_out", "non_finite", "paired", "unpaired", "repeated", "erased"], 0)
    assert training["counts"] == [
        {"name": "digits", "written": 1, "rejected": {"bad_example": 1}, "redacted": {}} | zeros
    ]
    assert (logs["waiting"], logs["truncated_from"], logs["journal_gap"]) == (0, 0, False)
    assert {file["path"]: file["sha256"] for file in logs["files"] + training["files"]} == {
        path: hashlib.sha256(rig.read(path)).hexdigest() for path in rig.paths() if path[0] != "_"
    }
    # Consumers depend on these names, which come from the journal's message.
    documented = (Path(__file__).parents[2] / "docs" / "monitoring.md").read_text()
    assert [
        name for name in (*logs, *logs["files"][0], *logs["counts"][0]) if f"`{name}`" not in documented
    ] == []


def tell(store, url, published, recovered):
    """One owner's turn at the partition."""

    async def run():
        async with open_receiver(Settings(notices={"url": url})) as receiver:
            notifier = Notifier(store, SOURCE, receiver, Metrics())
            notifier.recover(recovered)
            notifier.follow(published)
            await notifier.finish()

    asyncio.run(run())


def test_neither_older_commits_nor_told_ones_are_told(store, hook):
    tell(store, hook.url, published=4, recovered=2)
    tell(store, hook.url, published=5, recovered=5)
    assert [notice["id"] for notice in hook.seen] == ["id-2", "id-3", "id-4"]


def test_the_cursor_can_be_set_by_hand(store, hook):
    store.write("_notices/events/0", b"\xef\xbb\xbf3\r\n")
    tell(store, hook.url, published=5, recovered=5)
    assert [notice["id"] for notice in hook.seen] == ["id-3", "id-4"]
    store.write("_notices/events/0", b"three")
    with pytest.raises(DataError, match="_notices/events/0 must hold the number"):
        tell(store, hook.url, published=5, recovered=5)


@pytest.mark.parametrize("status", [302, 400])
def test_only_2xx_is_delivery(hook, status):
    async def send():
        async with open_receiver(Settings(notices={"url": hook.url})) as receiver:
            await receiver.send("key", "id", b'{"files": []}')

    hook.status = status
    with pytest.raises(ConnectionError, match=f"^HTTP {status}$"):
        asyncio.run(send())


def test_a_dead_receiver_costs_no_memory_and_is_tried_ever_less_often(store, caplog):
    metrics = Metrics()

    async def run():
        url = f"http://127.0.0.1:{free_port()}/planted"
        async with open_receiver(Settings(notices={"url": url})) as receiver:
            notifier = Notifier(store, SOURCE, receiver, metrics)
            notifier.recover(0)
            notifier.follow(1)
            while not caplog.records:
                await asyncio.sleep(0.01)
            tracemalloc.start()
            for published in range(2, 20_001):
                notifier.follow(published)
            grown = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
            await asyncio.sleep(1)
            await notifier.finish()
            notifier.cancel()
            return grown

    assert asyncio.run(run()) < 20_000  # under a byte a commit
    assert metrics.registry.get_sample_value("inferlog_notice_errors_total") < 15
    assert "20000 notices are left" in caplog.text and "planted" not in caplog.text
    assert store.read("_notices/events/0") == b"0"
