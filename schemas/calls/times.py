"""Reads and writes times. Inside inferlog a time is a number of milliseconds since 1970, in UTC."""

import re
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta

from inferlog.schemas.errors import DataError

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MINUTE_MS, HOUR_MS, DAY_MS = 60_000, 3_600_000, 86_400_000
MAX_TIME_MS = 253_402_300_799_999  # the last millisecond of the year 9999
# A number with ten digits counts seconds, from 2001 to 2286. As milliseconds it would be early in 1970.
SECONDS = range(10**9, 10**10)

_REMEMBERED_SECONDS = 4096
_AGE = re.compile(r"([0-9]{1,9})([smhd])")
_UNIT_MS = {"s": 1000, "m": MINUTE_MS, "h": HOUR_MS, "d": DAY_MS}
# Seconds, milliseconds or a finer unit. Text with other counts of digits is a date, such as 202601312359.
_NUMBER = re.compile(r"([0-9]{10}|[0-9]{13}|[0-9]{16,20})(\.[0-9]+)?")
_DIGITS = re.compile(r"[0-9]{1,20}")


def parse_time(value: str | float | date, *, now_ms: int | None = None, needs_zone: bool = False) -> int:
    """Return milliseconds since 1970 for a time that a user or a producer wrote, or raise DataError.

    The value may be ISO 8601, a date or datetime, or a number of milliseconds or seconds. With `now_ms` it
    may also be an age, such as "7d". A time without a zone is in UTC, or is refused with `needs_zone`.
    """
    if isinstance(value, str):
        if now_ms is not None and (age := _AGE.fullmatch(value)):
            return max(now_ms - int(age[1]) * _UNIT_MS[age[2]], 0)
        # Digits alone have no zone, so where one is needed they can only be a number.
        if _NUMBER.fullmatch(value) or (needs_zone and _DIGITS.fullmatch(value)):
            value = float(value)
    if isinstance(value, str | date):
        time_ms = (parse_moment(value, needs_zone) - EPOCH) // timedelta(milliseconds=1)
    elif SECONDS.start <= value < SECONDS.stop:
        time_ms = round(value * 1000)
    elif MAX_TIME_MS < value <= MAX_TIME_MS * 10**6:
        unit = "microseconds" if value <= MAX_TIME_MS * 1000 else "nanoseconds"
        raise DataError(f"the time is past the year 9999: it looks like {unit}, and must be milliseconds")
    else:
        time_ms = int(value) if 0 <= value <= MAX_TIME_MS else -1
    if not 0 <= time_ms <= MAX_TIME_MS:
        raise DataError("the time is not between the years 1970 and 9999")
    return time_ms


def parse_moment(value: str | date, needs_zone: bool = False) -> datetime:
    """Return ISO 8601 text, or a date, as a datetime with a zone. `2026/01/31 23:59 UTC` is accepted too."""
    try:
        moment = datetime.fromisoformat(str(value).upper().replace("/", "-").replace(" UTC", "Z"))
    except ValueError:
        raise DataError("the time is not ISO 8601, such as 2026-01-31T23:59:59Z") from None
    if needs_zone and moment.tzinfo is None:
        raise DataError("the time has no zone: add Z or an offset such as +02:00")
    return moment.replace(tzinfo=moment.tzinfo or UTC)


def moment_of(time_ms: int) -> datetime:
    """Return the time as a datetime in UTC."""
    return EPOCH + timedelta(milliseconds=time_ms)


def iso_time(moment: datetime) -> str:
    """Return the moment as ISO 8601 text in UTC, such as 2026-01-31T23:59:59.000Z."""
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class TimeWriter(dict[int, str]):
    """Writes times in UTC as in 2026-01-31T23:59:59.999Z, and remembers the text of each second."""

    def __init__(self, between: str, zone: str) -> None:
        self._format = f"%Y-%m-%d{between}%H:%M:%S."
        self._milliseconds = [f"{ms:03d}{zone}" for ms in range(1000)]

    def __missing__(self, second: int) -> str:
        if len(self) >= _REMEMBERED_SECONDS:
            self.clear()
        text = self[second] = moment_of(second * 1000).strftime(self._format)
        return text

    def text(self, time_ms: int) -> str:
        return self[time_ms // 1000] + self._milliseconds[time_ms % 1000]

    def texts(self, times_ms: Iterable[int]) -> list[str]:
        milliseconds = self._milliseconds
        return [self[time_ms // 1000] + milliseconds[time_ms % 1000] for time_ms in times_ms]
