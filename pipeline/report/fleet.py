"""What a report on all models needs beside each model's own: their names, and when silence counts."""

import calendar
import time
from contextlib import suppress

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.report.lost_calls import missing_events
from inferlog.schemas.errors import DataError


def fleet_models(tables: Tables, times: range) -> list[str]:
    """Return the models that have logs, and those that have only lost or rejected events in this range."""
    missing = (name for name in tables.index.missing if name and missing_events(tables, name, times))
    return sorted({*tables.models(), *missing})


def last_busy_day(tables: Tables, sync: bool) -> int | None:
    """Return the start of the last day, up to today, on which any model had a call."""
    days = [0]
    for name in tables.models():
        with suppress(SetupError, DataError, OSError):  # its own report says so
            table = tables.table(name) if sync else tables.stored(name)
            days += (calendar.timegm(part.day.timetuple()) for part in (table.parts if table else ()))
    return 1000 * max(day for day in days if day <= time.time()) or None
