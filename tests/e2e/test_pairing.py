"""Halves on real Kafka, with something happening between them."""

import json

from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete

from tests.e2e.harness import event, request, response, wait_until


def calls(rig):
    return sorted((line["id"], line.get("error")) for line in rig.lines("logs/captured"))


def test_a_kill_between_two_halves_and_a_time_out(rig):
    rig.settings["kafka"]["session_timeout"] = 2
    rig.settings["logs"]["max_age"] = 0.2
    rig.settings["agent"] = "logs"
    for number in (1, 2, 3):
        rig.send_halves([request(number)], partition=0)
        rig.send(rig.events, [event(0, request={"x": "x" * 200_000})] * 15, partition=0)
    worker = rig.worker()
    wait_until(lambda: len(rig.lines("logs/ctr")) == 45)
    assert worker.metric("halves_waiting") == 3
    worker.kill()
    assert "3 halves of calls wait" in rig.cli("status", rig.store).stdout
    rig.send_halves([response(3), response(1), response(4), response(4)], partition=0)
    rig.drain()
    assert calls(rig) == [("c1", None), ("c3", None)]
    rig.settings["logs"]["pair_timeout"] = 0.5
    rig.drain()
    assert calls(rig) == [("c1", None), ("c2", "no response"), ("c3", None), ("c4", "no request")]
    report = json.loads(rig.cli("verify", rig.store, "--deep", "--json").stdout)
    assert [report[name] for name in ("paired", "unpaired", "repeated", "waiting")] == [4, 2, 1, 0]


def test_a_half_that_expires_while_no_worker_runs(rig):
    rig.send_halves([request(1), request(2)], partition=0)
    rig.drain()
    rig.admin(lambda admin: admin.delete_records({TopicPartition(rig.events, 0): RecordsToDelete(1)}))
    rig.send_halves([response(2)], partition=0)
    assert "no longer has 1 halves" in rig.drain().stderr and calls(rig) == [("c2", None)]
    assert "offsets 0 to 0" in rig.cli("verify", rig.store, status=1).stdout


def test_both_halves_are_replayed_together(rig):
    rig.send_halves([request(1, body=b"\x1f\x8b\x08 no gzip")], partition=0, timestamp_ms=1_790_000_000_000)
    rig.send_halves([response(1)], partition=0, timestamp_ms=1_790_000_100_000)
    rig.drain()
    assert "2 sent" in rig.cli("replay", rig.store, "--until", "2026-09-21T14:14:00Z").stdout
    rig.drain()
    assert [(one["other_half"], one.get("replayed", False)) for one in rig.dead_letters()] == [
        (1, False),
        (0, False),
        (3, True),
        (2, True),
    ]
