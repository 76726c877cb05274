"""Runs SQL on a workspace's views in tasks: on its own connection, or on copies of them on a cluster."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from inferlog.pipeline.query.database import Database, Files
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.store.store import Store
from inferlog.pipeline.tables.delta import Part
from inferlog.pipeline.tables.extra import TABLES
from inferlog.pipeline.tasks import OtherStore, in_groups

T = TypeVar("T")
R = TypeVar("R")
_TASK_ROWS = 250_000


@dataclass
class _Copy:
    """All that it takes to run some SQL in another process: what it names, and what those name."""

    store: Store
    views: dict[str, str | Files]  # each after those that it reads
    tables: dict[str, Any]  # in Arrow
    scratch_files: dict[str, bytes]  # by URL

    @classmethod
    def of(cls, database: Database, sql: str) -> "_Copy":
        names = list(_names_read(database, sql))
        views = {name: database.views[name] for name in names if name in database.views}
        paths = {
            url: Path(url.removeprefix("file://"))
            for view in views.values()
            for url in (view.urls if isinstance(view, Files) else ())
        }
        return cls(
            database.store,
            views,
            {name: database.arrow(f"FROM {name}") for name in names if name not in views},
            {url: path.read_bytes() for url, path in paths.items() if path.is_relative_to(database.scratch)},
        )

    def restore(self, database: Database) -> None:
        if not self.store.folders(TABLES):
            raise OtherStore(self.store.url())
        moved = {url: str(database.scratch / database.new_name("file")) for url in self.scratch_files}
        for url, path in moved.items():
            Path(path).write_bytes(self.scratch_files[url])
        for name, rows in self.tables.items():
            database.db.from_arrow(rows).create(name)
        for name, view in self.views.items():
            if isinstance(view, Files):
                view = replace(view, urls={moved.get(url, url): part for url, part in view.urls.items()})
            database.define(name, view)


def _names_read(database: Database, sql: str) -> dict[str, None]:
    """Return the tables and views that SQL reads, directly or not, each after those that it reads."""
    found: dict[str, None] = {}

    def visit(text: str) -> None:
        for name in (name for name in database.name_pattern.findall(text) if name not in found):
            view = database.views.get(name, "")
            visit(view.condition if isinstance(view, Files) else view)
            found[name] = None

    visit(sql)
    return found


def parts_read(database: Database, sql: str) -> list[Part]:
    """Return the files of Delta tables that SQL reads."""
    views = (database.views.get(name) for name in _names_read(database, sql))
    return [part for view in views if isinstance(view, Files) for part in view.urls.values() if part]


def _run(task: tuple[Callable[[Database, T], R], Database | _Copy, T]) -> R:
    function, source, job = task
    if isinstance(source, Database):
        return function(source, job)
    with Database(source.store, max_threads=1) as database:
        source.restore(database)
        return function(database, job)


def run_tasks(
    workspace: Workspace, function: Callable[[Database, T], R], jobs: Iterable[tuple[str, T]]
) -> Iterator[R]:
    """Yield `function(database, job)` for each job. Each comes after SQL that names all that it reads."""
    executor = workspace.tables.executor
    tasks = (
        (function, _Copy.of(workspace, sql) if executor.remote_threads else workspace, job)
        for sql, job in jobs
    )
    return executor.map(_run, tasks)


def by_date(database: Database, query: str) -> Iterator[str]:
    """Yield a query on one table of calls once for each run of whole days, with only those days to read."""
    rows = Counter[date]()
    for part in set(parts_read(database, query)):
        rows[part.day] += part.rows
    runs = list(in_groups(sorted(rows), lambda day: rows[day] / _TASK_ROWS))
    if len(runs) < 2:
        return iter([query])
    return (_on_days(database, query, set(days)) for days in runs)


def _on_days(database: Database, sql: str, days: set[date]) -> str:
    def replaced(name: str) -> str:
        if (view := database.views.get(name)) is None:
            return name
        if isinstance(view, str):
            return database.create_view("days", _on_days(database, view, days))
        urls = {url: part for url, part in view.urls.items() if part is None or part.day in days}
        return database.create_view("days", replace(view, urls=urls))

    return database.name_pattern.sub(lambda found: replaced(found[0]), sql)


def gathered_by_date(workspace: Workspace, query: str) -> Any:
    """Return a query's rows as one Arrow table, in the order of the days. No row may rest on two days."""
    queries = ((one, one) for one in by_date(workspace, query))
    return pa.concat_tables(run_tasks(workspace, Database.arrow, queries))
