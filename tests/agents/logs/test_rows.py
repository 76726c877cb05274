import pytest

from inferlog.agents.logs.settings import ModelSettings
from inferlog.agents.logs.shaping import LogShaper
from inferlog.agents.record import PlainRecord
from tests.agents.logs.running import TIMESTAMP, Sink, event, outcome, packed, run


def rows(**fields):
    lines = outcome(event(**fields), layout="rows").lines
    assert all(line.pop("timestamp") == TIMESTAMP for line in lines)
    return lines


def test_a_batch_is_spread():
    request = {"batch_size": 2, "item": [7, [8]], "user": ["u"], "site": "s", "tags": [1, 2, 3], "no": []}
    outputs = {"score": [0.5, 0.6], "p": packed([[1, 2], [3, 4]], "int8"), "once": [[1, 2]], "none": []}
    same = {"batch_size": 2, "user": "u", "site": "s", "tags": [1, 2, 3], "no": [], "once": [1, 2]}
    same["none"] = []
    assert rows(request=request, outputs=outputs, id="e") == [
        same | {"item": 7, "score": 0.5, "p": [1, 2], "row": 0, "event_id": "e"},
        same | {"item": [8], "score": 0.6, "p": [3, 4], "row": 1, "event_id": "e"},
    ]


def test_a_single_call_keeps_its_lists():
    assert rows(request={"tags": [1]}, outputs={"p": [1, 2]}) == [{"tags": [1], "p": [1, 2], "row": 0}]


def test_the_events_batch_size_and_a_taken_key():
    assert rows(request={"row": ["a", "b"]}, batch_size=2) == [
        {"row": "a", "row_": 0, "batch_size": 2},
        {"row": "b", "row_": 1, "batch_size": 2},
    ]


def test_redaction_comes_first_and_may_drop_the_batch_size():
    value = event(request={"batch_size": 2, "user": ["a", "b"]})
    settings = {"layout": "rows", "hmac_fields": ["user"], "drop_fields": ["batch_size"]}
    singles = run([event(request={"user": user}) for user in "ab"], **settings).lines
    assert run([value], **settings).lines == [
        one | {"row": n, "batch_size": 2} for n, one in enumerate(singles)
    ]


def test_an_event_counts_once_and_its_lines_apart():
    [(_, written)] = run([event(batch_size=3), event()], layout="rows").runs
    assert (len(written.parts), len(written.times), written.extra_rows) == (2, 2, 2)


@pytest.mark.parametrize(
    ("fields", "line"),
    [
        ({"batch_size": 3, "outputs": {"y": [1, 2]}}, {"q": 1, "y": [1, 2], "batch_size": 3}),
        ({"outputs": {"y": [[1], [2]]}}, {"q": 1, "y": [1, 2]}),
        ({"batch_size": 0}, {"q": 1}),
        ({"batch_size": 2**40}, {"q": 1}),
        ({"request": {"batch_size": "2"}}, {"batch_size": "2"}),
    ],
)
def test_a_call_whose_rows_do_not_agree_is_one_line(fields, line):
    assert rows(**fields) == [line | {"row": 0}]


def test_repeating_a_large_request_has_a_limit():
    sink = run([event(request={"q": "x" * 100_000}, batch_size=60_000)], layout="rows")
    assert "past the limit of 33554432 bytes" in sink.rejects[0][1]


def test_the_agent_returns_early_when_its_output_has_grown_large():
    records = [PlainRecord(n, 0, event(request={"q": "x" * 10_000}, batch_size=300)) for n in range(100)]
    assert LogShaper({"*": ModelSettings(layout="rows")}).process(records, Sink()) == 2
