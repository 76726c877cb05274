"""Checks, for `verify`, that each table has exactly the lines that the journals name, less repeated calls."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import duckdb

from inferlog.pipeline.catalog.rewrites import REWRITES
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.store.lines import line_blocks
from inferlog.pipeline.streams import LOGS
from inferlog.pipeline.tables.columns import Columns
from inferlog.pipeline.tables.delta import FIRST_DAY, Part, Table, checksum_of
from inferlog.pipeline.tables.draft import day_of, days_of
from inferlog.pipeline.tables.loading import few_at_a_time
from inferlog.pipeline.tables.log_file import LogFile
from inferlog.pipeline.tables.repeats import Comparer
from inferlog.schemas.calls.times import DAY_MS, MAX_TIME_MS
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal.commit_pb2 import File

Problem = tuple[str, str, str]  # its kind, URL and detail


def table_problems(tables: Tables, table: Table, times: range, deep: bool) -> list[Problem]:
    """Return the table's problems with the commits of a time range. Being behind the logs is not one."""
    problems = list(_problems(tables, table, times, deep))
    if problems:  # `erase` and `expire` delete the files of older versions at once
        tables.index.update()
        tables.catalog.rewrites.refresh()
        tables.catalog.expiry.refresh()
        if (latest := tables.stored(table.model, table.stream)) and latest.version != table.version:
            return table_problems(tables, latest, times, deep)
    return problems


def _problems(tables: Tables, table: Table, times: range, deep: bool) -> Iterator[Problem]:
    tables.index.update()  # the table may be newer
    if table.parts and tables.sync.unapplied(table):
        yield "unfinished_erasure", table.url, "it still holds erased rows; run the erasure again"
    files = _covered_files(tables, table, times)
    first_day = day_of(max(table.mark(FIRST_DAY), tables.catalog.expiry.first_day(table.model)) * DAY_MS)
    parts = [part for part in table.parts if part.day >= first_day]
    if times.start > 0:
        spans = set(map(days_of, files.values()))
        parts = [part for part in parts if any(first <= part.day <= last for first, last in spans)]
    damaged = list(filter(None, table.store.each(lambda part: _part_problem(table, part, deep), parts)))
    yield from damaged
    if damaged:
        return
    with Workspace(tables) as workspace:
        try:
            lines, doubled = _count_lines(workspace, table, parts)
        except duckdb.Error as error:
            yield "wrong_table", table.url, str(error)
            return
    tables.catalog.rewrites.refresh()
    changed, short = _changed_since(tables, table), []
    for path in sorted((files.keys() | lines.keys()) - changed):
        file = tables.catalog.rewrites.versions(files[path])[0] if path in files else None
        if file is None:
            if times.start <= 0 and times.stop > MAX_TIME_MS:
                yield "wrong_table", table.url, f"it has rows of {path}, which no commit that it covers names"
        elif doubled[path]:
            yield "wrong_table", table.url, f"it has {doubled[path]:,} rows of {path} twice"
        elif days_of(file)[0] >= first_day and lines[path] != file.rows:
            short.append(file)
    for some in few_at_a_time(short):
        try:
            held = _held_lines(tables, table, [file for file in some if lines[file.path] < file.rows])
        except (OSError, DataError) as error:
            yield "wrong_table", table.url, f"it can't be compared with the logs: {error}"
            return
        for file in some:
            if (count := held.get(file.path, lines[file.path])) != file.rows:
                yield "wrong_table", table.url, f"it has {count:,} of the {file.rows:,} lines of {file.path}"


def _held_lines(tables: Tables, table: Table, files: list[File]) -> dict[str, int]:
    """Read log files again, and count each one's lines whose rows the table has, under whichever file."""
    if table.stream != LOGS:  # only calls are left out as repeats
        return {}
    stored = list(filter(None, table.store.each(tables.catalog.content, files)))
    read_as, compared_as = (Columns(table.schema, lambda path: True) for _ in range(2))

    def rows_of(file: File, data: bytes) -> Iterator[Any]:
        log_file = LogFile(file, url := table.store.url(file.path), read_as)
        return (rows for block in line_blocks(data, url) for rows in log_file.tables(block))

    lines = Comparer(table, compared_as).lacking_lines(rows for one in stored for rows in rows_of(*one))
    lacking = Counter(path for path, _ in lines)
    return {file.path: file.rows - lacking[file.path] for file, _ in stored}


def _covered_files(tables: Tables, table: Table, times: range) -> dict[str, File]:
    """Return the files, by path, that were committed in the time range and that the table has read."""
    segments = {}
    for folder, span in tables.index.spans(table.model, table.stream).items():
        journal, stop = tables.catalog.journal_in(folder), min(table.mark(folder), span.stop)
        segments[folder] = range(max(journal.first_at(times.start, stop), span.start), stop)
    return {file.path: file for ms, file in tables.files(table, segments) if ms in times}


def _changed_since(tables: Tables, table: Table) -> set[str]:
    """Return the files that an erasure has changed in the store alone or in the table alone."""
    rewrites = tables.catalog.rewrites
    unapplied = [*rewrites.done[table.mark(REWRITES) :], *filter(None, [rewrites.pending])]
    table_only = (path for rewrite in rewrites.done for path in rewrite.table_rows.get(table.model, ()))
    return {*table_only, *(file.path for rewrite in unapplied for file in rewrite.files)}


def _part_problem(table: Table, part: Part, deep: bool) -> Problem | None:
    path = f"{table.folder}/{part.path}"
    url, size = table.store.url(path), table.store.size(path)
    if size is None:
        return "missing_file", url, "in the table, but not in the store"
    if size != part.bytes:
        return "wrong_size", url, f"expected {part.bytes} bytes, found {size}"
    if deep:
        digest = hashlib.sha256()
        with table.store.open(path) as file:
            while block := file.read(2**22):
                digest.update(block)
        if not digest.hexdigest().startswith(checksum_of(path) or "-"):
            return "wrong_content", url, "not as a sync wrote it; delete the table and sync again"
    return None


def _count_lines(workspace: Workspace, table: Table, parts: list[Part]) -> tuple[Counter[str], Counter[str]]:
    """Count each file's lines in the table, and its doubled rows. A day at a time bounds the memory."""
    lines: Counter[str] = Counter()
    doubled: Counter[str] = Counter()
    for day in {part.day for part in parts}:
        view = workspace.read_parts(table, [part for part in table.parts if part.day == day])
        counts = f"SELECT file, count(DISTINCT line), count(*) - count(DISTINCT (line, row)) FROM {view}"
        for path, distinct, twice in workspace.rows(f"{counts} GROUP BY file"):
            lines[path] += distinct
            doubled[path] += twice
    return lines, doubled
