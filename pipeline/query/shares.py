"""Runs a join of labels as tasks, each for a share of the keys, and copies its rows to Parquet files.

Every task reads all calls and labels, and keeps those of its share. It splits them into files, and joins
those pieces one by one. That takes under half the time that DuckDB needs to join them on disk.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from inferlog.pipeline.query.database import Database, file_literal
from inferlog.pipeline.query.matching import CALL_COLUMNS, OWN_COLUMNS, Matching, Outcome, Plan
from inferlog.pipeline.query.sql import literal, quoted
from inferlog.pipeline.query.tasks import parts_read, run_tasks
from inferlog.pipeline.query.workspace import Workspace

_PIECE_ROWS, _LEAST_TASK_ROWS = 2_500_000, 100_000  # of calls and labels together
_MAX_PIECES = 256  # each is an open file
_BATCH_BYTES = 2**23  # as the rows are stored; in memory they take several times as much
_TASK_BYTES = 2**29  # of the tables' files. On a cluster, a task's result goes back whole.
_PARQUET = """FORMAT parquet, COMPRESSION lz4, DICTIONARY_SIZE_LIMIT 512, WRITE_BLOOM_FILTER false,
    PRESERVE_ORDER false, ROW_GROUP_SIZE_BYTES '16MB'"""


@dataclass(frozen=True)
class _Share:
    plan: Plan
    columns: Sequence[str]
    number: int
    count: int  # of the shares
    pieces: int
    batch_rows: int
    is_remote: bool


def match_in_tasks(workspace: Workspace, plan: Plan, columns: Sequence[str]) -> tuple[Outcome, str]:
    """Return how the labels fared, and a view of the rows with their labels and these further columns."""
    parts, threads = parts_read(workspace, plan.reads), workspace.tables.executor.remote_threads
    rows, size = sum(part.rows for part in parts), sum(part.bytes for part in parts)
    count = max(min(threads, rows // _LEAST_TASK_ROWS), 1)
    count *= max(math.ceil(size / count / _TASK_BYTES), 1) if threads else 1
    pieces = min(max(math.ceil(rows / count / _PIECE_ROWS), 1), _MAX_PIECES)
    batch_rows = min(max(_BATCH_BYTES * rows // max(size, 1), 2**10), 2**17)
    jobs = (
        (plan.reads, _Share(plan, columns, at, count, pieces, batch_rows, bool(threads)))
        for at in range(count)
    )
    outcomes, paths = [], []
    for results in run_tasks(workspace, _match_share, jobs):
        for outcome, copy in results:
            path = copy if isinstance(copy, Path) else workspace.scratch / workspace.new_name("joined")
            if isinstance(copy, bytes):
                path.write_bytes(copy)
            outcomes.append(outcome)
            paths.append(path)
    return Outcome.pooled(outcomes), workspace.create_view("joined", _reading(paths))


def _match_share(database: Database, share: _Share) -> list[tuple[Outcome, Path | bytes]]:
    """Return the outcome of each piece of a share, with its rows as a Parquet file."""
    results: list[tuple[Outcome, Path | bytes]] = []
    for plan in _pieces(database, share):
        matching, path = Matching(database, plan), database.scratch / database.new_name("joined")
        database.db.execute(f"COPY (FROM {matching.view}) TO {literal(str(path))} ({_PARQUET})")
        results.append(
            (matching.outcome(f"({_reading([path])})"), path.read_bytes() if share.is_remote else path)
        )
        matching.drop_tables()
    return results


def _pieces(database: Database, share: _Share) -> Iterator[Plan]:
    """Yield a plan for each piece of a share."""
    plan, total = share.plan, share.count * share.pieces
    columns = ", ".join([*CALL_COLUMNS, *OWN_COLUMNS, *share.columns])
    sides = []
    for query, key in ((f"SELECT {columns} FROM {plan.calls}", "own_key"), (f"FROM {plan.labels}", "id")):
        # DuckDB's hash tables use the low bits of the same hash, which must not be alike within a piece.
        number = f"(hash({key}) >> 24) % {total}"
        own = f"{query} WHERE {number} % {share.count} = {share.number}" if share.count > 1 else query
        if share.pieces == 1:
            sides.append(iter([database.create_view("share", own)]))
        else:
            sides.append(_in_pieces(database, own, f"{number} // {share.count}", share))
    for calls, labels in zip(*sides, strict=True):
        yield replace(plan, calls=calls, labels=labels)


def _in_pieces(database: Database, query: str, piece: str, share: _Share) -> Iterator[str]:
    """Write a query's rows to an Arrow file for each value of `piece`, and yield a view of each in turn."""
    rows = database.db.sql(query)
    typed = ", ".join(
        f"{quoted(name)}::{kind} AS {quoted(name)}"
        for name, kind in zip(rows.columns, rows.types, strict=True)
    )
    numbered = f"SELECT *, ({piece})::USMALLINT AS _piece FROM ({query})"
    schema = database.arrow(f"{numbered} LIMIT 0").schema
    paths = [database.scratch / database.new_name("piece") for _ in range(share.pieces)]
    with ExitStack() as stack:
        writers = [stack.enter_context(pa.ipc.new_stream(str(path), schema)) for path in paths]
        for batch in database.batches(numbered, share.batch_rows):
            numbers = batch["_piece"].to_numpy()
            ordered, counts = batch.take(np.argsort(numbers, kind="stable")), np.bincount(numbers)
            for writer, end, count in zip(writers, np.cumsum(counts), counts, strict=False):
                writer.write_batch(ordered[end - count : end])
    for path in paths:
        with pa.memory_map(str(path)) as file:
            database.db.register(name := database.new_name("piece"), pa.ipc.open_stream(file).read_all())
            yield database.create_view("piece", f"SELECT {typed} FROM {name}")
            database.db.unregister(name)
        path.unlink()


def _reading(paths: list[Path]) -> str:
    files = ", ".join(file_literal(str(one)) for one in paths)
    return f"FROM read_parquet([{files}], hive_partitioning = false)"
