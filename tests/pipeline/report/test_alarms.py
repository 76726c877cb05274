"""The first trials of `python -m benchmarks.alarms`."""

import pytest

from benchmarks.alarms import PLANTS, false_alarms, is_found

# test_findings.py has a plain case of each of the others.
QUICK = ("a spread times 2.5", "-999 in 8% of rows")


@pytest.mark.parametrize(
    "plant", [one if one in QUICK else pytest.param(one, marks=pytest.mark.slow) for one in PLANTS]
)
def test_a_planted_change_is_found_once(plant):
    assert is_found(plant, 0)


@pytest.mark.parametrize("reports", [1, pytest.param(40, marks=pytest.mark.slow)])
def test_steady_reports_have_at_most_one_false_alarm_in_20(reports):
    assert len([one for seed in range(reports) for one in false_alarms(seed)]) <= reports / 20
