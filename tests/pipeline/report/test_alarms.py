"""The first trials of `python -m benchmarks.alarms`."""

import pytest

from benchmarks.alarms import PLANTS, false_alarms, is_found


@pytest.mark.parametrize("plant", PLANTS)
def test_a_planted_change_is_found_once(plant):
    assert is_found(plant, 0)


@pytest.mark.parametrize("reports", [6, pytest.param(100, marks=pytest.mark.slow)])
def test_steady_reports_have_at_most_one_false_alarm_in_20(reports):
    assert len([one for seed in range(reports) for one in false_alarms(seed)]) <= reports / 20
