"""From calls and late labels on Kafka to accuracy and a training set."""

import json
import re
import shlex
from pathlib import Path

import httpx
import numpy as np
import pytest

from inferlog_client import Client
from tests.e2e.capture import capture_source
from tests.e2e.harness import event, parse_records

DOCS = Path(__file__).parents[2] / "docs"


def test_labels_come_in_three_ways_and_are_stored_once(rig):
    rig.create_topic(rig.labels)
    rig.send(rig.events, [event(n, outputs={"y": n % 2}) for n in range(6)])
    (file := rig.folder / "labels.csv").write_text(
        "\ufeffID;Label\r\ne0;1\r\ne1;TRUE\r\ne2;1\r\nstranger;0\r\n"
    )
    assert "Sent 4 labels" in rig.cli("send", "labels", file, "--model", "ctr").stdout
    with Client(rig.address, labels_topic=rig.labels) as client:
        client.log_label("ctr", "e0", False)
    with capture_source(rig, "collect") as collector:
        labels = [{"model": "ctr", "id": "e3", "label": 1}, {"model": "ctr", "id": "e4"}]
        refused = httpx.post(f"{collector.url}/labels", json=labels)
        assert refused.status_code == 400 and "label 2" in refused.text
        assert httpx.post(f"{collector.url}/labels", json=labels[0]).status_code == 200
    rig.send(rig.labels, [b"{}"])
    rig.drain()

    assert len(rig.lines("labels/ctr")) == 6
    assert [letter["reason"] for letter in rig.dead_letters()] == ["bad_label"]
    assert rig.cli("verify", rig.store, "--deep")
    counts = json.loads(rig.cli("status", rig.store, "--json").stdout)["labels"]
    assert [(one["name"], one["read"]) for one in counts] == [("", 1), ("ctr", 6)]
    result = json.loads(rig.cli("evaluate", rig.store, "ctr", "--json").stdout)
    assert (result["matched"], result["unlabelled"], result["unknown_ids"]) == (4, 2, 1)
    assert result["groups"][0]["accuracy"] == 0.75
    rig.cli("dataset", rig.store, "ctr", "--name", "v1", "--split", "time:100")
    records = parse_records("shard", rig.read("manifests/ctr/v1/train/part-00000.pbr"))
    found = {one.uid: list(one.label["values"].float32_tensor.values) for one in records}
    assert found == {"e0#0": [0], "e1#0": [1], "e2#0": [1], "e3#0": [1]}


def test_a_worker_runs_on_without_the_topic_unless_that_is_its_only_job(rig):
    rig.send(rig.events, [event(1)])
    assert f"without the labels agent until the next start: the topic {rig.labels}" in rig.drain().stderr
    assert rig.numbers() == [1]
    assert "does not exist" in rig.drain("--agent", "labels", status=2).stderr


def test_a_rankers_clicks_come_in_three_ways_and_the_pages_commands_judge_them(rig):
    rig.create_topic(rig.labels)
    with Client(rig.address, events_topic=rig.events, labels_topic=rig.labels) as client:
        for number in range(3):
            best = np.arange(100)[::-1]  # so many that the client packs them
            outputs = {"item_ids": best, "score": best / 100}
            client.log_inference("feed", {"user": "u", "item_ids": np.arange(100)}, outputs, id=number)
        client.log_label("feed", 0, 1, item=np.int64(99))
    (file := rig.folder / "clicks.csv").write_text("id,item_id,label\n1,98,1\n")
    rig.cli("send", "labels", file, "--model", "feed")
    with capture_source(rig, "collect") as collector:
        click = {"model": "feed", "id": 2, "item": "80", "label": 1}
        assert httpx.post(f"{collector.url}/labels", json=click).status_code == 200
    rig.drain()

    def run(page, start):
        [line] = re.findall(f"^inferlog {start} store (.*)", (DOCS / page).read_text(), re.MULTILINE)
        return start, rig.store, *shlex.split(line.replace("churn", "feed"))

    [group] = json.loads(rig.cli(*run("ranking.md", "evaluate"), "--json").stdout)["groups"]
    assert (group["rows"], group["mrr"], group["recall_at_k"]) == pytest.approx((300, 1.5 / 3, 2 / 3))
    assert rig.cli(*run("labels.md", "query"), "--format", "csv").stdout.split()[-1] == ",1.0"
    assert rig.cli("verify", rig.store, "--deep")
