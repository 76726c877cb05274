"""One trial of each change and 20 steady ones, of the hundreds in `python -m benchmarks.alarms`.

CI has the time for a change of each kind, and for each kind of model and of late labels.
"""

import pytest

from benchmarks.alarms import false_alarms, is_found
from benchmarks.simulation import PLANTS

FIRST_OF_KIND = {
    (plant.kind, plant.model, bool(plant.segment)): name for name, plant in reversed(PLANTS.items())
}


def slow_unless(is_quick, value):
    return value if is_quick else pytest.param(value, marks=pytest.mark.slow)


@pytest.mark.parametrize("plant", [slow_unless(name in FIRST_OF_KIND.values(), name) for name in PLANTS])
def test_a_planted_change_is_found_once(plant):
    assert is_found(plant, 1)


@pytest.mark.parametrize("seed", [slow_unless(seed < 4, seed) for seed in range(20)])
def test_a_steady_report_has_no_false_alarm(seed):
    assert false_alarms(seed) == []
