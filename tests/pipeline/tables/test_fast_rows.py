"""The fast path is held to the plain one, on the lines that the agent writes."""

from random import Random

import pyarrow as pa
import pytest

from inferlog.pipeline.store.lines import line_blocks
from inferlog.pipeline.tables import log_file
from inferlog.pipeline.tables.columns import FIXED, Columns
from inferlog.pipeline.tables.parts import conformed
from tests.pipeline.tables.stores import NOON, Logs, event

USUAL = {"n": 1, "x": 0.5, "text": "a", "a b": True, "deep": {"list": [1], "k": "v"}}
KEYS = [*USUAL, "N", "y", "row", "timestamp", "eval_duration", "event_id", "batch_size", "model_version", ""]
KEYS += ["error", "tags", "instances", "input", "predictions", "output", "object"]
VALUES = [
    *(None, True, 0, -7, 2, 1.5, 1e300, 2**53 + 1, 2**64, "", "01234", "2026-01-31", 'é\n,"timestamp":"'),
    *(
        [],
        [None],
        [1, 2],
        [1.5],
        [[1]],
        {},
        {"list": None},
        {"list": []},
        [{"k": 1}],
        [[{"k": 1}]],
        {"k": 1},
        {"a": 1, "timestamp": "x"},
    ),
]
EXTRAS = {
    "id": ["a", "007", 7],
    "model_version": ["1.10", 2],
    "eval_duration_us": [0, 812],
    "sample_pct": [25, 0.5],
    "batch_size": [1, 2],
    "http_status": [200, 500],
    "tags": [{"region": "eu"}],
    "error": ["boom"],
    "route": ["/p"],
}


def call(rng):
    request = {key: value for key, value in USUAL.items() if rng.random() < 0.8}
    outputs = {"y": 0.5}
    if rng.random() < 0.4:
        rng.choice([request, request, outputs])[rng.choice(KEYS)] = rng.choice(VALUES)
    more = {key: rng.choice(values) for key, values in EXTRAS.items() if rng.random() < 0.15}
    more |= {"id": "x"} if "id" not in more and rng.random() < 0.6 else {}
    return event(request, outputs, time_ms=NOON + rng.randrange(1000), **more)


@pytest.mark.parametrize("layout", ["mly", "rows", "envelope"])
def test_both_paths_give_the_same_rows(tmp_path, monkeypatch, layout):
    rng, taken, fast_rows = Random(layout), [], log_file.fast_rows
    monkeypatch.setattr(log_file, "fast_rows", lambda *given: taken.append(fast_rows(*given)) or taken[-1])
    logs = Logs(tmp_path, models={"*": {"layout": layout}})
    logs.commit(
        [one | {"model": f"m{n}"} for n in range(100) for one in [event(USUAL), *map(call, [rng] * 3)]]
    )
    catalog = logs.tables().catalog
    for file in (file for file in catalog.journals()[0].commits(0)[0].files if file.kind == "logs"):
        results, data = [], catalog.content(file)[1]
        for fast in (True, False):
            columns = Columns(FIXED, lambda path: False)
            reader = log_file.LogFile(file, "", columns, fast)
            tables = [rows for block in line_blocks(data, "", 1) for rows in reader.tables(block)]
            results.append(pa.concat_tables(conformed(rows, columns.schema()) for rows in tables).to_pylist())
        assert results[0] == results[1]
    assert len(taken) > 10


def test_failed_and_tagged_calls_stay_on_the_fast_path(tmp_path, monkeypatch):
    calls = [
        event(USUAL, id=n, tags={"zone": "eu"}) | ({"http_status": 500} if n % 3 else {}) for n in range(9)
    ]
    logs = Logs(tmp_path).commit(calls)
    logs.sql("SELECT 1")
    monkeypatch.setattr(log_file, "typed_rows", None)
    logs.commit([call | {"id": call["id"] + 9} for call in calls])
    assert logs.sql("SELECT count(*), count(error), count(tags.zone) FROM m") == [(18, 12, 18)]


@pytest.mark.parametrize("own", [{}, {"form": {"format": "csv"}}], ids=["usual", "with a key named form"])
def test_an_envelopes_form_is_the_same_on_both_paths(tmp_path, monkeypatch, own):
    calls = [
        event({"instances": [{"a": n} | own] * 2}, {"y": [1, 2]} | own, id=n)
        if n % 2
        else event({"a": n}, id=n)
        for n in range(12)
    ]
    logs = Logs(tmp_path, models={"m": {"layout": "envelope"}}).commit(calls[:6])
    logs.sql("SELECT 1")
    if not own:
        monkeypatch.setattr(log_file, "typed_rows", None)
    logs.commit(calls[6:])
    form = '{"format":"json","rows":"records","at":["instances"]}'
    assert logs.sql("SELECT form, count(*) FROM m GROUP BY 1 ORDER BY 1") == [(form, 12), (None, 6)]
