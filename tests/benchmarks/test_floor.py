import pytest

from benchmarks.floor import file_rows, floor_row
from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize(("name", "unused"), [("single", [4, 5]), ("redacted", [5]), ("streamed", [4])])
def test_a_floor_has_the_steps_that_its_workload_needs(name, unused):
    row = floor_row(WORKLOADS[name], turns=1, size=1)
    assert [at for at, cell in enumerate(row) if not cell] == unused


def test_the_bare_system_calls_publish_as_many_files_as_a_commit(tmp_path):
    file_rows(tmp_path, count=3, turns=1)
    for model in "012":
        names = [path.name for path in (tmp_path / model).iterdir()]
        assert (sum(map(str.isdecimal, names)), len(names)) == (2, 6)
