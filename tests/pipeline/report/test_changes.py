import pytest

from inferlog.pipeline.report.changes import DOWN, comparing, find_changes
from inferlog.pipeline.report.measures import of_shares
from inferlog.pipeline.report.periods import periods_in
from inferlog.pipeline.report.summaries import Share
from inferlog.schemas.calls.times import DAY_MS


@pytest.mark.parametrize(
    ("percents", "rises"),
    [
        ([30, 30, 1, 1, 1, 30, 30], [[5, 6]]),
        ([30, 30, 1, 1, 1, 10, 1], [[5]]),
        ([30, 30, 1, 1, 30, 30], []),
        ([10, 10, 1, 30, 30], [[3, 4]]),
        ([10, 10, 30, 1, 1], [[2]]),
        ([1, *[30] * 8, 10, 10, 1], [list(range(1, 11))]),
    ],
)
def test_a_rise_beside_a_fall(percents, rises):
    periods = periods_in([], range(len(percents) * DAY_MS), DAY_MS)
    series = [Share(1000, 1000, 10 * one) for one in percents]
    compare = comparing(series, lambda now, before: of_shares(now, before, 0.1, 0.001))
    changes = find_changes(periods, compare, better=DOWN)
    assert [one.during for one in changes if one.effect.sign > 0] == rises
