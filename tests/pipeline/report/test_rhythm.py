"""Traffic that follows the clock and the calendar."""

import random

import pytest

from tests.pipeline.report.weeks import MONDAY, Weeks
from tests.pipeline.tables.stores import DAY, event

HOUR = DAY // 24


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Nights are quiet, with other callers. On the fourth day, `price` rises."""
    rng, events = random.Random(1), []
    for hour in range(3 * 24 + 7):
        is_night = not 7 <= hour % 24 < 19
        for n in range(20 if is_night else 50):
            request = {
                "hour": hour % 24,
                "region": "asia" if rng.random() < (0.9 if is_night else 0.1) else "europe",
                "coupon": None if is_night else rng.random(),
                "price": rng.gauss(60 if hour >= 72 else 40, 9),
            }
            took = int(rng.uniform(900, 1100) * (3 if is_night else 1))
            events.append(event(request, time_ms=MONDAY + hour * HOUR + n * 60_000, eval_duration_us=took))
    return Weeks(tmp_path_factory.mktemp("shop")).commit(events)


@pytest.mark.parametrize(
    "options",
    [
        (),
        ("--since", "2026-01-05T19:00"),
        ("--baseline", "2026-01-05T00:00..2026-01-05T07:00"),
        ("--baseline", "2026-01-05", "--since", "2026-01-06T19:00"),
    ],
)
def test_a_part_of_a_day_is_held_to_the_same_hours_of_others(shop, options):
    assert shop.found(*options) == [("shift", "2026-01-08", "request.price")]


def test_24_hours_across_midnight_go_by_the_hour(shop):
    assert shop.report("--since", "2026-01-07T07:00")["by"] == "hour"


@pytest.mark.slow
@pytest.mark.parametrize(("days", "found"), [((2, 9, 16), []), ((9, 16), ["2026-01-14", "2026-01-21"])])
def test_what_happens_on_one_day_of_every_week_is_no_news(tmp_path, days, found):
    weeks = Weeks(tmp_path).fill(18, lambda day, rng: {"request": {"x": rng.gauss(3 * (day in days), 1)}}, 60)
    assert sorted(date for _, date, _ in weeks.found()) == found


@pytest.fixture(scope="module")
def weekends(tmp_path_factory):
    """Weekends have younger users, and `spend` rises on the third Wednesday."""

    def make(day, rng):
        return {
            "request": {
                "age": rng.gauss(35 if day % 7 > 4 else 41, 12),
                "spend": rng.gauss((day % 7 > 4) / 2 + (day == 16), 1),
            }
        }

    return Weeks(tmp_path_factory.mktemp("weekends")).fill(28, make, 350)


@pytest.mark.parametrize("since", ["05", "09", "10", "11"])
def test_a_report_may_begin_on_any_day_of_the_week(weekends, since):
    assert weekends.found("--since", f"2026-01-{since}") == [("shift", "2026-01-21", "request.spend")]


def test_weekends_are_no_skew(weekends):
    assert weekends.run("dataset", "m", "--name", "v1", "--format", "parquet").exit_code == 0
    assert weekends.found("--baseline", "v1") == [("shift", "2026-01-21", "request.spend")]


def test_a_model_that_is_called_on_weekdays_alone(tmp_path):
    weeks = Weeks(tmp_path).fill(19, lambda *_: {}, [0 if day % 7 > 4 else 50 for day in range(19)])
    assert weeks.found("--until", "2026-01-26") == []
    assert [date for _, date, _ in weeks.found("--until", "2026-01-28")] == ["2026-01-26"]


def test_a_column_that_moves_every_day_is_held_to_its_own_steps(tmp_path):
    means = [8, 9, 7.5, 8.5, 6, 8, 9.5, 8, 7, 9, 8, 40]

    def make(day, rng):
        return {"request": {"degrees": rng.gauss(means[day], 2)}}

    assert Weeks(tmp_path).fill(12, make).found() == [("shift", "2026-01-16", "request.degrees")]


def test_a_new_month_is_no_finding_but_other_birth_years_are(tmp_path):
    def make(day, rng):
        later = day >= 3
        return {"request": {"month": 1 + later, "birth_year": rng.randrange(1950, 1990) + 20 * later}}

    assert Weeks(tmp_path).fill(5, make, 100).found() == [("shift", "2026-01-08", "request.birth_year")]


@pytest.mark.parametrize("name", [int, "day {}".format])
def test_a_weekday_that_stands_still(tmp_path, name):
    weeks = Weeks(tmp_path).fill(16, lambda day, _: {"request": {"day": name(day % 7 * (day < 9))}}, 30)
    assert weeks.sentences() == ["14 Jan: day stood still, after changing every day. It has lasted since."]
