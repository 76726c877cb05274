"""One trial of each change and 20 steady ones, of the hundreds in `python -m benchmarks.alarms`."""

import pytest

from benchmarks.alarms import false_alarms, is_found
from benchmarks.simulation import PLANTS


@pytest.mark.parametrize("half", [0, 1])
def test_each_planted_change_is_found_once(half):
    assert [plant for plant in list(PLANTS)[half::2] if not is_found(plant, 1)] == []


@pytest.mark.parametrize("first", [0, 10])
def test_steady_reports_have_no_false_alarm(first):
    assert [one for seed in range(first, first + 10) for one in false_alarms(seed)] == []
