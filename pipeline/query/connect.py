"""`inferlog.connect`."""

import os
import time
from collections.abc import Iterable
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.settings import load_settings
from inferlog.pipeline.store.store import open_store
from inferlog.pipeline.tables.extra import require_extra
from inferlog.schemas.calls.times import parse_time

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


def connect(
    store: str | os.PathLike[str],
    *,
    models: str | Iterable[str] = (),
    since: date | str | None = None,
    until: date | str | None = None,
    sync: bool = True,
    config: str | os.PathLike[str] | None = None,
) -> "DuckDBPyConnection":
    """A DuckDB connection on which each model's table is a view under the model's name.

    The views show the tables as they are now. `since` and `until` are call times, in UTC unless they say
    otherwise. The store's settings come from the file `config` and from INFERLOG_* variables.
    """
    require_extra()
    from inferlog.pipeline.query.tables import ALL_TIMES, Tables

    config = config or os.environ.get("INFERLOG_CONFIG")
    storage = load_settings(Path(config) if config else None).storage
    now_ms = round(time.time() * 1000)
    start = parse_time(since, now_ms=now_ms) if since else ALL_TIMES.start
    times = range(start, parse_time(until, now_ms=now_ms) if until else ALL_TIMES.stop)
    if not times:
        raise SetupError("`since` must be before `until`")
    tables = Tables(open_store(store, storage), storage)
    tables.view_each(tables.models([models] if isinstance(models, str) else models), times, sync)
    return tables.db
