"""One bad record, partition or broker holds up no other."""

import subprocess
import time
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

from tests.cluster import Cluster
from tests.e2e.harness import Rig, event, example, wait_until
from tests.e2e.test_faults import patched
from tests.servers import program

# Partition 0 is answered with an error for as long as a file exists.
REFUSING = """
import os
from inferlog.pipeline.kafka import cluster, feed
from inferlog.pipeline.worker import health
feed.STALL_SECONDS = health.STUCK_SECONDS = 2
answers = cluster.answers
def refusing(response):
    for key, answer in answers(response):
        refused = key.partition == 0 and os.path.exists({flag!r})
        yield key, answer._replace(error={error}) if refused else answer
cluster.answers = refusing
"""


@pytest.mark.parametrize("error", [9, -1, 9999], ids=["replica not available", "unknown", "unheard of"])
def test_a_partition_that_kafka_refuses_shows_and_holds_up_no_other(rig, tmp_path, error):
    (flag := tmp_path / "refuse").touch()
    rig.settings["logs"]["max_age"] = 0.2
    for partition in (0, 1):
        rig.send(rig.events, [event(partition)], partition=partition)
    worker = rig.worker("--agent", "logs", command=patched(REFUSING.format(error=error, flag=str(flag))))
    wait_until(lambda: f"{rig.events}/0 can't be read: Kafka answers" in worker.log and rig.numbers())
    assert rig.numbers() == [1] and worker.metric("stalled_seconds") > 2 and not worker.metric("ready")
    with pytest.raises(HTTPError, match="503"):
        urlopen(f"http://127.0.0.1:{worker.port}/healthz")
    flag.unlink()
    wait_until(lambda: rig.numbers() == [0, 1] and worker.metric("ready"))


@pytest.mark.tools
def test_a_header_name_that_is_not_utf8(rig):
    for topic, value in (rig.events, event(0)), (rig.events, b"{"), (rig.examples, example(0)):
        command = [program("kcat"), "-P", "-b", rig.address, "-t", topic, "-H", b"caf\xe9=1"]
        subprocess.run(command, input=value, check=True)
    rig.drain()
    assert rig.numbers() == [0] and len(rig.records()) == 1
    assert rig.dead_letters()[0]["headers"] == [["caf\ufffd", "1"]]


def test_a_long_name_in_a_long_folder(rig):
    rig.settings["logs"]["folder"] = "a-rather-long-prefix-model={model}/{date}"
    rig.send(
        rig.events,
        [
            event(0, "m" * 200),
            event(1, "é" * 100),
            event(2, "m" * 192 + "/" * 8),
            event(3, "m" * 180 + "/" * 20),
        ],
    )
    rig.drain()
    assert rig.numbers() == [0, 1, 2, 3] and len({path.split("/")[1] for path in rig.paths("logs")}) == 4


@pytest.mark.slow
def test_a_frozen_broker(tmp_path):
    with Cluster(tmp_path / "kafka") as cluster, Rig(cluster.address, tmp_path, 3, replicas=3) as rig:
        rig.settings["logs"]["max_age"] = 0.2
        rig.settings["kafka"]["session_timeout"] = 15
        rig.worker("--agent", "logs").wait_ready()
        for node in range(3):
            leaders = {
                p["partition"]: p["leader"] for p in cluster.partitions(rig) if p["topic"] == rig.events
            }
            with cluster.frozen(rig, node):
                started = time.monotonic()
                for partition in leaders:
                    rig.send(rig.events, [event(3 * node + partition)], partition=partition)
                wait_until(lambda node=node: rig.numbers() == list(range(3 * node + 3)))
                print(f"broker {node}: stored {time.monotonic() - started:.1f} s after the failover")
        rig.cli("verify", rig.store)
