from datetime import UTC, date, datetime
from random import Random

import pytest

from inferlog.schemas.calls.times import DAY_MS, MAX_TIME_MS, iso_time, moment_of, parse_moment, parse_time
from inferlog.schemas.errors import DataError

NOVEMBER = 1_793_491_200_000


@pytest.mark.parametrize(
    "value",
    [
        *(NOVEMBER, NOVEMBER + 0.5, str(NOVEMBER), 1793491200, 1793491200.0, "1793491200", "1793491200.000"),
        *("2026-11-01", "20261101", "2026-11-01t00:00:00z", "2026-11-01 02:00+02:00", "2026/11/01 00:00 UTC"),
        *("2026-11-01T00:00:00.000999999Z", date(2026, 11, 1), datetime(2026, 11, 1)),
    ],
)
def test_every_way_to_write_a_time_gives_milliseconds(value):
    assert parse_time(value) == NOVEMBER


def test_an_age_counts_back_from_the_time_that_is_passed_in():
    assert parse_time("7d", now_ms=NOVEMBER) == NOVEMBER - 7 * DAY_MS
    assert parse_time("90s", now_ms=NOVEMBER) == NOVEMBER - 90_000
    assert parse_time("99999d", now_ms=NOVEMBER) == 0


def test_a_producer_must_name_the_zone_unless_it_sends_a_number():
    assert parse_time("1000", needs_zone=True) == 1000
    with pytest.raises(DataError, match="no zone"):
        parse_time("2026-11-01T00:00", needs_zone=True)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (NOVEMBER * 1000, "microseconds"),
        (str(NOVEMBER * 10**6), "nanoseconds"),
        *((value, "between the years") for value in (-1, float("nan"), float("inf"), "1969-12-31", 10**400)),
        *((value, "not ISO 8601") for value in ("", "7d", "01/02/2026", "202611010000", "20261101000000")),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_time_is_refused_with_its_cause(value, cause):
    with pytest.raises(DataError, match=cause):
        parse_time(value)


def test_a_moment_keeps_its_microseconds():
    assert parse_moment("2026-11-01T01:00:00.000007+01:00") == datetime(2026, 11, 1, 0, 0, 0, 7, UTC)


def test_a_written_time_reads_back():
    rng = Random(1)
    for time_ms in (0, MAX_TIME_MS, *(rng.randrange(MAX_TIME_MS) for _ in range(200))):
        assert parse_time(iso_time(moment_of(time_ms)), needs_zone=True) == time_ms
