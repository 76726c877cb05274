import gzip
from types import SimpleNamespace

import pytest

from tests.chaos import callers, load
from tests.chaos.run import passed, run_chaos


@pytest.mark.tools
@pytest.mark.timeout(900)
def test_each_kind_of_fault_under_load(tmp_path):
    result, fencings = run_chaos(tmp_path, records=100_000, faults=7, pause=0.7)
    assert passed(result, fencings), (result, fencings)


@pytest.mark.timeout(900)
def test_answered_calls_are_stored_once_through_kills_stalls_and_added_partitions(tmp_path):
    result, _ = callers.run_callers(tmp_path, calls=10_000, faults=5, on_minio=False)
    assert (result.lost, result.doubled) == (0, 0) and result.unanswered, result


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_answered_calls_are_stored_once_through_a_long_stall_on_minio(tmp_path):
    result, report = callers.run_callers(tmp_path, calls=50_000, faults=11)
    assert (result.lost, result.doubled) == (0, 0) and report["repeated"], result


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_each_kind_of_fault_on_three_brokers(tmp_path):
    result, fencings = run_chaos(tmp_path, records=100_000, faults=10, brokers=3)
    assert passed(result, fencings), (result, fencings)


def test_the_count_sees_each_kind_of_harm(monkeypatch):
    files = {"logs/a": b'{"n":0}\n{"n":1}\n{"n":1}\n', "logs/b.gz": gzip.compress(b'{"n":2}\n')[:-3]}
    monkeypatch.setattr(load, "listing", lambda _: {(path, "new") for path in files})
    result = load.count(SimpleNamespace(read=files.get), 3, {("logs/a", "old")})
    assert result == load.Count(sent=3, files=2, lost=1, doubled=1, partial_files=1, changed_files=1)


def test_the_count_of_calls_sees_each_kind_of_harm():
    def line(id, number, **more):
        return {"id": id, "request": {"n": number}, "outputs": {"y": number}} | more

    lines = [line("a", 0), line("a", 0), line("other", 1), line("c", 2, error="no response"), line("e", 4)]
    result = callers.count(lines, {"a": 0, "b": 1, "c": 2, "d": 3}, made=6)
    assert result == callers.Count(answered=4, lost=3, doubled=1, unanswered=2, unanswered_in_store=1)
