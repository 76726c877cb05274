"""`inferlog.connect`, which opens a store's tables for SQL from Python."""

import os
import time
from collections.abc import Iterable
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.query.sql import ALL_TIMES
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
    """Return a DuckDB connection on which each model's table is a view under the model's name.

    The views show the tables as they are now. `<model>_labels` has the labels as they are when a query first
    reads it. `since` and `until` are call times, in UTC unless they say otherwise, or ages such as "7d". The
    store's settings come from the file `config` and from INFERLOG_* variables.
    """
    require_extra()
    from inferlog.pipeline.query.selection import create_model_views
    from inferlog.pipeline.query.tables import Tables
    from inferlog.pipeline.query.workspace import Workspace

    config = config or os.environ.get("INFERLOG_CONFIG")
    storage = (settings := load_settings(Path(config) if config else None)).storage
    now_ms = round(time.time() * 1000)
    start = parse_time(since, now_ms=now_ms) if since else ALL_TIMES.start
    times = range(start, parse_time(until, now_ms=now_ms) if until else ALL_TIMES.stop)
    if not times:
        raise SetupError("`since` must be before `until`")
    tables = Tables(open_store(store, storage), storage, prices=settings.prices)
    workspace = Workspace(tables, sync, limit_memory=False)
    create_model_views(workspace, tables.models([models] if isinstance(models, str) else models), times)
    return workspace.db
