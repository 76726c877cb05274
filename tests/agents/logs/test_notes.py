"""A flat line and its note give back the call, whatever keys the caller used."""

import json
from random import Random

import pytest

from inferlog.agents.contract import Route
from inferlog.pipeline.sink.buffer import OpenFile
from inferlog.schemas.calls.times import EPOCH
from inferlog.schemas.files.line_notes import read_notes
from inferlog.schemas.files.log_line import LineReader
from tests.agents.logs.running import event, run
from tests.agents.logs.test_limits import mutate
from tests.agents.logs.test_ordinary import vector
from tests.pipeline.test_parts_agree import ANSWERED, ASKED, TENSORS, random_call

KEYS = [
    "a",
    "b",
    "score",
    "timestamp",
    "eval_duration",
    "dict_hash",
    "row",
    "event_id",
    "sample_pct",
    "error",
]


def read_back(values, **settings):
    """As a table reads them: from a file's text and the notes in its commit."""
    sink, file = run(values, **settings), OpenFile(Route("logs", "m"), ".jsonl", None)
    assert not sink.rejects
    for _, one in sink.runs:
        file.add(one, 2**30)
    entry, text = file.close("stem")
    reader, notes = (
        LineReader("", range(entry.min_time_ms, entry.max_time_ms + 1)),
        read_notes(entry.line_notes),
    )
    lines = text.splitlines()
    return [row for n, line in enumerate(lines) for row in reader.rows(line, n, next(notes))], entry


@pytest.mark.parametrize("layout", ["mly", "rows"])
def test_any_keys(layout):
    rng, values, wanted = Random(1), [], []
    for number in range(1500):
        request = dict.fromkeys(rng.sample(KEYS, rng.choice([0, 1, 1, 2, 3])), "theirs")
        # The usual names come often enough for the fast path.
        names, rows = rng.choice([["score"], rng.sample(KEYS, 2)]), rng.choice([None, None, 2])
        more = {"eval_duration_us": 5, "dict_hash": 6, "model_version": "v", "route": "/p"}
        more = dict(rng.sample(sorted(more.items()), 2))
        outputs = dict.fromkeys(names, [7] * (rows or 1))
        values.append(
            event(id=number, time_ms=number, request=request, outputs=outputs, batch_size=rows, **more)
        )
        ours = dict(more)
        ours |= {"id": number, "time": number, "request": request, "outputs": dict.fromkeys(names, 7)}
        wanted += [ours | {"row": row} | ({"batch_size": rows} if rows else {}) for row in range(rows or 1)]
    found, _ = read_back(values, layout=layout)
    assert [row.pop("form", None) is None for row in found] == ["batch_size" not in row for row in wanted]
    assert [row | {"time": round((row["time"] - EPOCH).total_seconds() * 1000)} for row in found] == wanted


def test_the_callers_keys_of_the_bug_report():
    for value in vector("callers-keys"):
        [row], _ = read_back([value])
        assert (row["request"], row["outputs"]) == (
            json.loads(value)["request"],
            json.loads(value)["outputs"],
        )


def test_usual_lines_need_no_note():
    assert not read_back([event(id=1, outputs={"score": 1})] * 50)[1].line_notes
    assert not read_back([event(id=1, outputs=None, http_status=500, tags={"a": "b"})] * 50)[1].line_notes


@pytest.mark.parametrize("layout", ["mly", "rows"])
def test_every_line_that_is_written_can_be_read(layout):
    """A line that could not would stop every sync of its table."""
    rng = Random(layout)
    calls = [random_call(rng, ASKED, ANSWERED | TENSORS) for _ in range(300)]
    seeds = [
        event(request=asked, outputs=answered, batch_size=rng.choice([None, n]))
        for _, asked, answered, n in calls
    ]
    seeds += [event(request={"dataframe_split": {"columns": ["a"], "data": [[1]], "index": [1]}})] * 30
    values = [mutate(rng, rng.choice(seeds)) for _ in range(6000)]
    values = [value for value in values if not run([value], layout=layout).rejects]
    found, file = read_back(values, layout=layout)
    assert len(found) >= file.rows > 500
