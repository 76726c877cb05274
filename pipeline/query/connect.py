"""`inferlog.connect`."""

import os
from collections.abc import Iterable
from datetime import UTC, date, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.settings import load_settings
from inferlog.pipeline.store.store import open_store
from inferlog.pipeline.tables.extra import require_extra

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
    times = range(_ms(since) if since else ALL_TIMES.start, _ms(until) if until else ALL_TIMES.stop)
    if not times:
        raise SetupError("`since` must be before `until`")
    tables = Tables(open_store(store, storage), storage)
    tables.view_each(tables.models([models] if isinstance(models, str) else models), times, sync)
    return tables.db


def _ms(time: date | str) -> int:
    moment = time if isinstance(time, datetime) else datetime.fromisoformat(str(time))
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)
