import numpy as np
import pytest

from inferlog.pipeline.report.periods import periods_in
from inferlog.pipeline.report.runs import RunFinder, Scale
from inferlog.schemas.calls.times import DAY_MS
from tests.pipeline.report.weeks import MONDAY


def runs(percents, rows=2000):
    periods = periods_in([], range(MONDAY, MONDAY + len(percents) * DAY_MS), DAY_MS)
    sizes = np.array([0 if one is None else rows for one in percents])
    losses = sizes * np.array([one or 0 for one in percents]) / 100
    found = RunFinder(
        periods, np.array([sizes, sizes, losses, losses]), Scale("cohens_h", 0.1), 4.3
    ).changes()
    return [(one.during[0], one.during[-1], one.is_over) for one in found]


@pytest.mark.parametrize(
    ("percents", "found"),
    [
        ([10, 10, 10, 20, 10], [(3, 3, True)]),
        ([10, 10, 20, None, 20, None], [(2, 4, False)]),
        ([10, 10, 10, 12, 12], []),  # too slight to matter
        ([10, 10, 20, 20, 20, 20, 50, 50], [(2, 5, True), (6, 7, False)]),
        ([10, 10, 50, 50, 50, 20, 20], [(2, 6, False)]),
        ([30, 30, 1, 1, 1, 1, 1, 30, 30], [(7, 8, False)]),  # a gain that lasted is lost
        ([30, 30, 1, 1, 30, 30], []),
        ([*[10] * 5, 20, 20] * 3, []),  # every weekend
        ([*[20] * 5, 10, 10] * 3, []),
        ([*[10] * 5, 20, 20, *[10] * 5, 45, 45], [(5, 6, True), (12, 13, False)]),
        ([*[10] * 12, 20, 20], [(12, 13, False)]),
        ([10, 13, 7, 12, 8, 13, 7, 12, 8, 14], []),  # a restless model
    ],
)
def test_runs(percents, found):
    assert runs(percents) == found


def test_days_that_are_too_small_alone_count_together():
    assert runs([10] * 7 + [22], rows=60) == []
    assert runs([10] * 7 + [22] * 7, rows=60) == [(7, 13, False)]
