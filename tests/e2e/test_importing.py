"""Files that a team already has go through Kafka, are stored once, and meet their labels."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd

DOCS = Path(__file__).parents[2] / "docs"


def test_past_predictions_count_once_and_match_their_labels(rig):
    rig.create_topic(rig.labels, partitions=3)
    rows = [
        {"zip": f"{n % 7:03}", "batch_size": 2, "y": [0.2, 0.8], "truth": int(n % 4 > 0)} for n in range(600)
    ]
    frame = pd.DataFrame(rows).assign(at=pd.Timestamp("2026-01-31 10:00"))
    frame.to_parquet(file := rig.folder / "past.parquet")
    options = "--model", "m", "--outputs", "y", "--time-column", "at", "--label-column", "truth"
    broken = rig.cli("send", "events", "-", *options, stdin=frame.to_csv() + "600,1\n", status=1)
    assert "line 602" in broken.stderr
    assert rig.cli("send", "events", file, *options).stdout.startswith("Sent 600 events to ")
    rig.cli("send", "events", "-", *options, stdin=frame.to_csv(sep=";"))
    keyed = (
        "--model",
        "keyed",
        "--outputs",
        "y",
        "--id-column",
        "k",
        "--time-column",
        "t",
        "--label-column",
        "z",
    )
    rig.cli("send", "events", "-", *keyed, stdin="k,t,x,y,z\n" + "007,2026-01-31,1,a,a\n" * 2)
    rig.drain()
    assert len(rig.lines()) == 602 and not rig.dead_letters()
    result = json.loads(rig.cli("evaluate", rig.store, "m", "--json").stdout)
    assert (result["matched"], result["groups"][0]["accuracy"]) == (600, 0.75)
    assert json.loads(rig.cli("evaluate", rig.store, "keyed", "--json").stdout)["matched"] == 2
    sql = "SELECT count(*) FROM m WHERE request.zip = '003' AND request.batch_size = 2 AND outputs.y[2] = 0.8"
    assert rig.cli("query", rig.store, sql, "--format", "csv").stdout.split()[1] == "86"


def test_the_labels_that_were_sent_last_count_also_if_they_were_sent_before(rig):
    rig.create_topic(rig.labels, partitions=3)
    options = "--model", "m", "--outputs", "y", "--id-column", "id", "--label-column", "label"
    for label in "aba":
        rig.cli("send", "events", "-", *options, stdin=f"id,x,y,label\n1,1,a,{label}\n2,1,a,b\n")
        rig.cli("send", "labels", "-", "--model", "m", stdin=f"id,label\n2,{label}\n")
    rig.drain()
    result = json.loads(rig.cli("evaluate", rig.store, "m", "--json").stdout)
    assert (result["matched"], result["groups"][0]["accuracy"]) == (2, 1)


def test_nothing_is_sent_if_the_labels_have_no_topic(rig):
    options = "--model", "m", "--outputs", "y", "--label-column", "z"
    assert rig.labels in rig.cli("send", "events", "-", *options, stdin="y,z\n1,1\n", status=2).stderr
    rig.drain()
    assert not rig.lines()


def test_examples_without_ids_are_split_and_stored_once(rig):
    rig.settings["datasets"] = {"d": {"split_pct": {"train": 50, "test": 50}, "features_field": "x"}}
    text = "".join(f"{n % 2},{n // 2},1\n" for n in range(400))
    assert "give --dataset" in rig.cli("send", "examples", "-", stdin=text, status=2).stderr
    rig.cli("send", "examples", "-", "--dataset", "d", stdin=text + "1,x,1\n", status=1)
    for saved in (text, "label;a;b\n" + text.replace(",", ";")):
        rig.cli("send", "examples", "-", "--dataset", "d", stdin=saved)
    rig.drain()
    shown = [rig.cli("cat", f"{rig.store}/training/d/{split}").stdout for split in ("train", "test")]
    train, test = ([json.loads(line)["features"][0] for line in one.splitlines()] for one in shown)
    assert sorted(train + test) == [n // 2 for n in range(400)] and set(train).isdisjoint(test)


def test_the_docs_commands(rig):
    rig.create_topic(rig.labels)
    pages = (DOCS / "examples.md").read_text().partition("## CSV")[2], (DOCS / "importing.md").read_text()
    script = "".join(re.findall(r"```sh\n(.*?)```", "".join(pages), re.DOTALL))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "INFERLOG_CONFIG": rig.config()}
    printed = subprocess.check_output(["sh", "-ec", script], cwd=rig.folder, env=environment, text=True)
    assert "roc_auc" in printed and len(rig.records()) == 1
    assert sorted((line["postcode"], line["spend"]) for line in rig.lines()) == [
        ("01067", 1250.5),
        ("80331", 80),
    ]
