import time

import pytest

from tests.pipeline.report.weeks import MONDAY, Weeks
from tests.pipeline.tables.stores import DAY, event

HOUR = DAY // 24


def served(folder, days, is_busy):
    """Four calls in each hour for which `is_busy(day, hour)` holds."""
    hours = (MONDAY + n * HOUR for n in range(24 * days) if is_busy(*divmod(n, 24)))
    return Weeks(folder).commit(
        [event({"x": 1}, time_ms=ms + n * HOUR // 4) for ms in hours for n in range(4)]
    )


def test_some_hours_without_calls(tmp_path):
    weeks = served(tmp_path, 12, lambda day, hour: not (day == 9 and 10 <= hour < 18))
    assert weeks.sentences() == ["14 Jan: no calls from 14 Jan 09:46 to 14 Jan 18:00, against a usual 32."]


@pytest.mark.parametrize(
    "is_busy",
    [
        lambda day, hour: day % 7 < 5 and 8 <= hour < 18,
        lambda day, hour: not (day % 7 == 2 and hour < 8),
        lambda day, hour: 2 <= hour - 3 * (day > 12) < 8,
    ],
    ids=["office hours", "weekly maintenance", "a nightly job that starts later"],
)
def test_a_usual_pause_is_no_outage(tmp_path, is_busy):
    assert served(tmp_path, 18, is_busy).sentences() == []


def test_a_weekly_job_is_silent_only_when_it_misses_a_run(tmp_path, monkeypatch):
    weeks = served(tmp_path, 15, lambda day, hour: day % 7 == 0 and hour < 20)
    for day, flags, status in (
        (20.5, [], 0),
        (20.5, ["--since", "7d"], 0),
        (20.5, ["--since", "2d"], 0),
        (22.5, [], 1),
        (26, ["--since", "12d"], 1),
    ):
        monkeypatch.setattr(time, "time", lambda day=day: (MONDAY + day * DAY) / 1000)
        assert weeks.run("report", "m", "--fail-on", "volume", *flags).exit_code == status


def test_a_monthly_job(tmp_path):
    assert served(tmp_path, 93, lambda day, hour: day in (0, 31, 61, 92) and hour < 20).found() == []


def test_a_long_outage_does_not_excuse_itself(tmp_path):
    weeks = served(tmp_path, 24, lambda day, hour: not 3 <= day < 22)
    assert weeks.found() == [("volume", "2026-01-08", None)]


def test_the_weeks_between_a_trial_and_the_launch_excuse_no_outage(tmp_path):
    weeks = served(tmp_path, 67, lambda day, hour: day == 0 or (day >= 49 and day != 64 and hour % 2))
    assert weeks.found("--since", "2026-02-23") == [("volume", "2026-03-10", None)]
