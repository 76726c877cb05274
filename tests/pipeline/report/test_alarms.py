"""The first trials of `python -m benchmarks.alarms`."""

import pytest

from benchmarks.alarms import PLANTS, false_alarms, is_found

QUICK = "-999 in 8% of rows"


@pytest.mark.parametrize(
    "plant", [one if one == QUICK else pytest.param(one, marks=pytest.mark.slow) for one in PLANTS]
)
def test_a_planted_change_is_found_once(plant):
    assert is_found(plant, 0)


@pytest.mark.slow
def test_steady_reports_have_at_most_one_false_alarm_in_20():
    assert len([one for seed in range(20) for one in false_alarms(seed)]) <= 1
