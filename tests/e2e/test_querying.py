"""The statements of docs/querying.md, on a worker's files."""

import hashlib
import json
import math
import re
from collections import Counter
from datetime import date
from pathlib import Path
from random import Random
from string import Template

import duckdb
import numpy as np
import pytest

import inferlog
from tests.agents.logs.running import run
from tests.e2e.harness import event

PAGE = (Path(__file__).parents[2] / "docs/querying.md").read_text()
VOLUME, LATENCY, SCORES, MACRO, LABELS, LOOK, VIEW = re.findall(r"```sql\n(.*?)```", PAGE, re.DOTALL)
PYTHON, CONNECT = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
[ATHENA] = re.findall(r"```hiveql\n(.*?)```", PAGE, re.DOTALL)
HOURS = {(date(2026, 1, 31), 23): 1_769_900_400_000, (date(2026, 2, 1), 0): 1_769_904_000_000}
USERS = [f"usér{number}" for number in range(200)]
SLOW = 2000


def make_calls():
    rng = Random(3)
    for number in range(1200):
        scores = [rng.random() if rng.random() < 0.98 else math.nan for _ in range(rng.choice([1, 1, 3]))]
        yield number, rng.choice(list(HOURS)), rng.choice(USERS), int(rng.lognormvariate(7, 0.6)), scores


def weight_of(user, duration):
    return (
        1 if duration > SLOW else 4 * (int(hashlib.md5(f"2026:{user}".encode()).hexdigest()[:8], 16) < 2**30)
    )


def events(model):
    for number, hour, user, duration, scores in make_calls():
        request = {"user_id": user} | (
            {"batch_size": 3, "item": [1, 2, 3]} if len(scores) > 1 else {"item": 1}
        )
        fields = {"time_ms": HOURS[hour] + number, "eval_duration_us": duration, "outputs": {"score": scores}}
        yield event(number, model, request=request, **fields)


def check_table_queries(db):
    durations, predictions, buckets = {hour: [] for hour in HOURS}, Counter(), Counter()
    for _, hour, user, duration, scores in make_calls():
        weight = weight_of(user, duration)
        durations[hour] += [duration] * weight
        predictions[hour] += weight * len(scores)
        for score in scores * weight:
            buckets[*hour, None if math.isnan(score) else math.floor(score * 10) / 10] += 1

    assert db.sql(VOLUME).fetchall() == [(*hour, len(durations[hour]), predictions[hour]) for hour in HOURS]
    assert db.sql(LATENCY).fetchall() == [
        (*hour, *np.quantile(durations[hour], [0.5, 0.95, 0.99], method="inverted_cdf")) for hour in HOURS
    ]
    assert {row[:3]: row[3] for row in db.sql(SCORES).fetchall()} == buckets


def check_log_queries(db):
    sampled = db.sql("SELECT DISTINCT user_id FROM ctr_logs WHERE sample_pct = 25").fetchall()
    called = {user for _, _, user, duration, _ in make_calls() if duration <= SLOW}
    assert {row for row in db.sql(LABELS).fetchall() if row[0] in called} == set(sampled) != set()
    for time_ms, day, hour, event_id in db.sql(
        "SELECT epoch_ms(timestamp), dt, hr, event_id FROM ctr_logs"
    ).fetchall():
        assert time_ms == HOURS[day, hour] + int(event_id[1:])


@pytest.mark.parametrize(
    ("codec", "suffix"),
    [("none", ".jsonl"), pytest.param("gzip", ".gz", marks=pytest.mark.slow), ("zstd", ".zst")],
)
def test_the_pages_queries(rig, codec, suffix, request, monkeypatch):
    if codec == "gzip":
        s3 = request.getfixturevalue("s3")
        rig.use_s3(s3)
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
        exec(CONNECT, names := {})
        db = names["db"]
    else:
        db = duckdb.connect()
    db.sql("SET autoinstall_known_extensions = false")
    rig.settings["logs"]["compression"] = codec
    sampling = {"sample_pct": 25, "sample_salt": "2026", "sample_key": "user_id", "keep_slower_than_us": SLOW}
    rig.settings["models"] = {"*": sampling, "by-row": {"layout": "rows"}}
    rig.send(rig.events, [*events("ctr"), *events("by-row")])
    rig.drain()

    assert all(path.endswith(suffix) for path in rig.paths("logs"))
    db.execute("CREATE TABLE labels AS SELECT unnest(?) AS user_id", [USERS])
    db.sql(MACRO)
    for model in ("ctr", "by-row"):
        folder = f"{rig.store}/logs/{model}/"
        assert {"dt", "hr", "score", "item"} < set(db.sql(LOOK.replace("store/logs/ctr/", folder)).columns)
        db.sql(VIEW.replace("store/logs/ctr/", folder))
        check_log_queries(db)
        db.sql("DROP VIEW ctr_logs")
        tables = inferlog.connect(rig.store, models=model)
        if model != "ctr":
            tables.sql(f'CREATE VIEW ctr AS FROM "{model}"')
        check_table_queries(tables)
    names = {}
    exec(PYTHON.replace('"store"', repr(str(rig.store))), names)
    assert len(names["in_pandas"]) == len(names["in_polars"]) == len(rig.lines("logs/by-row"))
    types = db.sql(f"SELECT item, score FROM read_json('{folder}*/*/*')").types
    assert list(map(str, types)) == ["BIGINT", "DOUBLE"]
    check_athena_table(rig)

    kept = [scores for _, _, user, duration, scores in make_calls() if weight_of(user, duration)]
    assert (len(rig.lines("logs/ctr")), len(rig.lines("logs/by-row"))) == (len(kept), sum(map(len, kept)))
    report = json.loads(rig.cli("verify", rig.store, "--deep", "--json").stdout)
    assert (report["records_read"], report["written"], report["rejected"]) == (2400, 2 * len(kept), 0)


def check_athena_table(rig):
    properties = dict(re.findall(r"'([\w.]+)' = '(.*)'", ATHENA))
    template = Template(
        properties["storage.location.template"].replace("s3://bucket/store/logs/ctr", "logs/by-row")
    )
    digits = int(properties["projection.hr.digits"])
    assert {path.rpartition("/")[0] + "/" for path in rig.paths("logs/by-row")} == {
        template.substitute(dt=day, hr=str(hour).zfill(digits)) for day, hour in HOURS
    }
    types, lines = {"string": str, "bigint": int, "int": int, "double": float}, rig.lines("logs/by-row")
    columns = re.findall(r"`(\w+)` (\w+)", ATHENA)
    assert columns
    for name, kind in columns:
        assert {type(line[name]) for line in lines if line.get(name) is not None} == {types[kind]}


@pytest.mark.parametrize("pct", [0.1, 2.5, 33.3])
def test_the_macro_decides_as_the_agent_does(pct):
    db = duckdb.connect()
    db.sql(MACRO)
    chosen = db.sql(f"SELECT range FROM range(-2000, 3000) WHERE is_sampled('', range, {pct})").fetchall()
    lines = run([event(0, id=number) for number in range(-2000, 3000)], sample_pct=pct).lines
    assert [line["event_id"] for line in lines] == [number for (number,) in chosen] != []
