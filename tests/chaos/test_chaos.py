import gzip
from types import SimpleNamespace

import pytest

from tests.chaos import load
from tests.chaos.run import passed, run_chaos


@pytest.mark.tools
@pytest.mark.timeout(900)
def test_each_kind_of_fault_under_load(tmp_path):
    result, fencings = run_chaos(tmp_path, records=100_000, faults=7)
    assert passed(result, fencings), (result, fencings)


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
