"""/metrics, /healthz, /readyz and the log of a running worker."""

import json
import re
import socket
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import urlopen

import psutil
import pytest
from aiokafka import TopicPartition
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from inferlog.pipeline.kafka.feed import Stall
from inferlog.pipeline.observe.metrics import MAX_NAMES, OTHER, Metrics
from inferlog.pipeline.worker.health import STUCK_SECONDS, SinkHealth
from inferlog.schemas.journal.commit_pb2 import Commit, File
from tests.e2e.harness import event, example, wait_until

MONITORING = Path(__file__).parents[2] / "docs" / "monitoring.md"
ODD_NAME = 'a"b\\c\nd é'


def get(worker, path):
    try:
        with urlopen(f"http://127.0.0.1:{worker.port}{path}", timeout=20) as reply:
            return reply.status, reply.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()


def series(text, name, *labels):
    """A metric's values above zero, summed by these labels."""
    found = Counter()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if sample.name == f"inferlog_{name}":
                key = tuple(sample.labels[label] for label in labels)
                found[key[0] if len(key) == 1 else key] += sample.value
    return +found


def test_the_metrics_account_for_every_record_and_the_log_is_quiet(rig):
    rig.settings["logs"]["max_age"] = rig.settings["training"]["max_age"] = 0.3
    rig.settings["models"] = {"quiet": {"sample_pct": 0}}
    rig.send(rig.events, [*map(event, range(5)), event(5, ODD_NAME), event(6, "quiet"), b"broken"])
    rig.send(rig.events, [event(7, request=""), event(8, request='{"a": 1'), event(9, request="")])
    rig.send(rig.events, [event(10, outputs={"y": [[float("nan"), float("inf")]]})])
    rig.send(rig.examples, [example(0), example(1), example(2, features=None)])
    worker = rig.worker("--log-format", "json").wait_ready()
    wait_until(lambda: worker.metric("records_read_total") == 15)
    wait_until(lambda: worker.metric("buffer_bytes") == 0)
    text = get(worker, "/metrics")[1]

    assert series(text, "records_read_total", "name") == {
        "ctr": 9,
        ODD_NAME: 1,
        "quiet": 1,
        "": 1,
        "digits": 3,
    }
    assert series(text, "records_written_total", "name") == {"ctr": 6, ODD_NAME: 1, "digits": 2}
    assert series(text, "records_sampled_out_total", "name") == {"quiet": 1}
    assert series(text, "non_finite_values_total", "name") == {"ctr": 2}
    assert series(text, "records_rejected_total", "name", "reason") == {
        ("ctr", "no_data"): 2,
        ("ctr", "no_end"): 1,
        ("", "bad_event"): 1,
        ("digits", "bad_example"): 1,
    }
    stored = {kind: rig.paths(kind) for kind in ("logs", "training", "dead-letters")}
    assert series(text, "files_total", "kind") == {kind: len(paths) for kind, paths in stored.items()}
    assert series(text, "file_bytes_total", "kind") == {
        kind: sum(len(rig.read(path)) for path in paths) for kind, paths in stored.items()
    }
    segments = [path for path in rig.paths("_journal") if "journal_" in path]
    assert series(text, "commit_seconds_count", "agent").total() == len(segments)
    assert set(series(text, "shaping_seconds_sum", "agent")) == {"logs", "training"}
    for idle in ("lag_unread_offsets", "lag_uncommitted_offsets", "oldest_uncommitted_seconds"):
        assert text.count(f"\ninferlog_{idle}{{") == 4 and not series(text, idle, "topic")

    assert get(worker, "/healthz") == get(worker, "/readyz") == (200, "ok\n")
    sockets = psutil.Process(worker.process.pid).net_connections()
    assert [tuple(s.laddr) for s in sockets if s.status == "LISTEN"] == [("127.0.0.1", worker.port)]
    assert worker.stop() == 0
    no_labels, *lines = map(json.loads, worker.log.splitlines())
    assert no_labels["message"].startswith("running without the labels agent")
    assert {line["level"] for line in lines} == {"INFO"} and len(lines) == 4  # start, two joins, stop
    assert all(line["timestamp"] and line["message"] for line in lines)


def test_a_store_outage_makes_a_worker_unready_but_not_dead(rig):
    rig.settings["logs"]["max_records"] = 10
    worker = rig.worker("--agent", "logs").wait_ready()
    rig.send(rig.events, map(event, range(10)), partition=0)
    wait_until(lambda: worker.metric("files_total") == 1)
    staging = Path(rig.store, "_staging")
    staging.rename(staging.with_name("away"))
    staging.touch()  # nothing can be written below a file
    sent_at = time.time()
    rig.send(rig.events, map(event, range(10, 110)), partition=0)

    wait_until(
        lambda: worker.metric("store_errors_total") > 1 and worker.metric("backpressure_seconds_total")
    )
    wait_until(lambda: worker.metric("lag_uncommitted_offsets") == 100)
    assert get(worker, "/readyz") == (503, "logs: the store is failing\n")
    assert get(worker, "/healthz") == (200, "ok\n")
    assert worker.metric("lag_unread_offsets") == 110 - worker.metric("records_read_total") > 0
    assert 0 < worker.metric("oldest_uncommitted_seconds") < time.time() - sent_at + 0.01
    assert worker.metric("buffer_bytes") > 0 and worker.metric("ready") == 0

    staging.unlink()
    wait_until(lambda: worker.metric("files_total") == 11)
    assert get(worker, "/readyz") == (200, "ok\n")
    assert sorted(line["n"] for line in rig.lines()) == list(range(110))
    assert len(re.findall(r"^[-\d]{10} [:\d]{8} WARNING .*trying again", worker.log, re.M)) == 1


def test_a_port_that_is_taken_is_named(rig):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"can't serve on 127.0.0.1:{port}" in rig.drain("--http-port", port, status=2).stderr


@pytest.fixture
def agent():
    metrics = Metrics()
    metrics.processed_at["logs"] = long_ago = time.monotonic() - STUCK_SECONDS - 1
    kafka = SimpleNamespace(
        name="logs",
        membership=SimpleNamespace(joined=True),
        watch=SimpleNamespace(broker_reachable=True),
        feed=SimpleNamespace(moved_at=long_ago, stalls=dict),
    )
    return SinkHealth(kafka, SimpleNamespace(partitions={}), metrics), kafka, metrics


def test_an_agent_that_does_not_move_is_dead_unless_it_waits_for_the_store(agent):
    health, _, metrics = agent
    assert health.stuck() == health.unready() == ["the logs agent has not moved for 120 s"]
    with metrics.waiting_for_store("logs"):
        assert health.stuck() == []
    assert health.stuck()
    metrics.processed("logs", {}, {}, 0)
    assert health.stuck() == []


def test_without_its_group_or_kafka_a_worker_is_unready_but_not_dead(agent):
    health, kafka, _ = agent
    kafka.feed.moved_at, kafka.membership.joined = time.monotonic(), False
    assert health.unready() == ["logs: joining the consumer group"]
    kafka.watch.broker_reachable = False
    assert health.unready() == ["logs: Kafka is out of reach"]
    assert health.stuck() == []


@pytest.mark.parametrize("answered", [False, True])
def test_a_partition_that_its_broker_refuses_for_minutes_is_unhealthy(agent, answered):
    health, kafka, _ = agent
    stall = Stall(kafka.feed.moved_at, "why", answered)
    kafka.feed = SimpleNamespace(moved_at=time.monotonic(), stalls=lambda: {TopicPartition("t", 3): stall})
    assert health.stuck() == ["t/3 has been refused for 120 s"] * answered
    assert "t/3 can't be read: why" in health.unready()


def test_names_past_the_cap_share_one_label():
    metrics, names = Metrics(), [f"model-{number}" for number in range(MAX_NAMES + 300)]
    metrics.processed(
        "logs", {(name, outcome): 1 for name in names for outcome in ("written", "no_data")}, {}, 0
    )
    metrics.committed("logs", Commit(files=[File(kind="logs", name=name) for name in names]))
    metrics.processed("training", {("digits", "written"): 1}, {}, 0)
    text = generate_latest(metrics.registry).decode()
    expected = dict.fromkeys(names[:MAX_NAMES], 1) | {OTHER: 300}
    assert series(text, "records_written_total", "name") == expected | {"digits": 1}
    assert series(text, "records_rejected_total", "name") == series(text, "files_total", "name") == expected
    assert names[MAX_NAMES] not in text


def test_the_docs_list_every_metric_and_no_other():
    exposed = re.findall(r"^# TYPE (inferlog_\w+)", generate_latest(Metrics().registry).decode(), re.M)
    assert set(re.findall(r"^\| `(inferlog_\w+)`", MONITORING.read_text(), re.M)) == set(exposed)
