"""Tables beside DuckDB on the raw logs: python -m benchmarks.querying.

The sync and DuckDB's plain copy to Parquet each run as a process of their own, on the same gzipped logs.
The aggregate must give one result on the table and on the logs. Rates are by CPU time, which other load
disturbs less. Exits with 1 if a target is missed.
"""

import math
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Literal

import duckdb
import typer

import inferlog
from benchmarks.results import with_range
from benchmarks.usage import measure
from inferlog.agents.contract import Route, Run
from inferlog.pipeline.sink.buffer import OpenFile
from inferlog.pipeline.store.compression import CODECS
from inferlog.pipeline.store.layout import DEFAULT_LOG_FOLDER, JOURNALS, Source, folder_of
from inferlog.pipeline.store.store import StorageSettings, open_store
from inferlog.schemas.journal.commit import encode_segment
from inferlog.schemas.journal.commit_pb2 import Commit

MIN_SYNC_RATIO, MAX_MIB, MIN_QUERY_RATIO = 0.8, 1536, 20
FILE_ROWS, PARTITIONS, FIRST_HOUR = 25_000, 4, 491_000
_PATIENCE = 3600  # seconds; on a busy machine 10 million rows outlast the usual limit
_REQUEST = """
    user_id: 'u' || hash(n, 1) % 1000000, age: 18 + hash(n, 2) % 70, tenure: hash(n, 3) % 120,
    zip: lpad((hash(n, 4) % 99999)::TEXT, 5, '0'), plan: ['free', 'plus', 'gold'][1 + (hash(n, 5) % 3)::INT],
    mobile: hash(n, 6) % 2 = 0, spend: hash(n, 7) % 100000 / 100, visits: hash(n, 8) % 50,
    country: 'c' || hash(n, 9) % 40, ratio: hash(n, 10) % 10000 / 10000
"""
_ID, _DURATION, _SCORE = "md5(n::TEXT)", "300 + hash(n, 11) % 2000", "hash(n, 12) % 1000000 / 1000000"
# The JSON of a line, and the way to its score.
LAYOUTS = {
    "envelope": (
        f"""{{id: {_ID}, row: 0, time: strftime(t, '%Y-%m-%dT%H:%M:%S.%gZ'), model: 'm', model_version: '7',
        eval_duration_us: {_DURATION}, request: {{{_REQUEST}}}, outputs: {{score: {_SCORE}}}}}""",
        "outputs.score",
    ),
    "mly": (
        f"""{{{_REQUEST}, eval_duration: {_DURATION}, timestamp: strftime(t, '%Y-%m-%d %H:%M:%S.%g+00'),
        score: {_SCORE}, event_id: {_ID}, model_version: '7'}}""",
        "score",
    ),
}


def make_store(folder: Path, layout: str, rows: int) -> None:
    """A file for each partition and hour."""
    store = open_store(folder, StorageSettings())
    for number in range(math.ceil(rows / FILE_ROWS)):
        segment, partition = divmod(number, PARTITIONS)
        source, hour, start = Source("events", partition), FIRST_HOUR + segment, segment * FILE_ROWS
        lines = duckdb.execute(
            f"""SELECT (to_json({LAYOUTS[layout][0]}) || chr(10))::TEXT AS line FROM (
                SELECT range AS n, epoch_ms({hour * 3_600_000} + range % {FILE_ROWS} * 100) AS t
                FROM range({number * FILE_ROWS}, {min((number + 1) * FILE_ROWS, rows)}))"""
        ).fetchnumpy()["line"]
        route = Route("logs", "m", hour)
        open_file = OpenFile(route, ".jsonl", CODECS["gzip"])
        times = [hour * 3_600_000, (hour + 1) * 3_600_000 - 1]
        open_file.add(Run(start, [line.encode() for line in lines], times), compress_from=0)
        file, content = open_file.close(f"{folder_of(route, DEFAULT_LOG_FOLDER)}/{source.file_stem(start)}")
        store.write(file.path, content)
        commit = Commit(format_version=1, topic="events", partition=partition, files=[file])
        store.write(f"{source.folder(JOURNALS)}/journal_{segment}", encode_segment(commit))


def mean_score(db: duckdb.DuckDBPyConnection, score: str, source: str, rows: int) -> tuple[float, float]:
    """The CPU seconds that it took, and the mean."""
    started = time.process_time()
    [(count, mean)] = db.execute(f"SELECT count({score}), avg({score}) FROM {source}").fetchall()
    if count != rows:
        sys.exit(f"{source} has {count} rows, not {rows}")
    return time.process_time() - started, mean


def compare(layout: str, rows: int, runs: int, folder: Path) -> bool:
    make_store(folder / "store", layout, rows)
    logs = f"read_json('{folder}/store/logs/m/*/*/*')"
    copy = f"COPY (FROM {logs}) TO 'copy.parquet'"
    syncs, copies, speedups = [], [], []
    for _ in range(runs):
        shutil.rmtree(folder / "store" / "tables", ignore_errors=True)
        syncs.append(
            measure([[sys.executable, "-m", "inferlog", "table", "sync", "store"]], folder, seconds=_PATIENCE)
        )
        copies.append(
            measure(
                [[sys.executable, "-c", f"import duckdb; duckdb.sql({copy!r})"]], folder, seconds=_PATIENCE
            )
        )
        db = inferlog.connect(folder / "store", sync=False)
        ours, theirs = (
            mean_score(db, "outputs.score", "m", rows),
            mean_score(db, LAYOUTS[layout][1], logs, rows),
        )
        if not math.isclose(ours[1], theirs[1]):
            sys.exit("the table and the logs give different means")
        speedups.append(theirs[0] / ours[0])
    ratios = [other.cpu_seconds[0] / one.cpu_seconds[0] for one, other in zip(syncs, copies, strict=True)]
    by_wall = [other.wall_seconds / one.wall_seconds for one, other in zip(syncs, copies, strict=True)]
    cpu = [statistics.median(one.cpu_seconds[0] for one in side) for side in (syncs, copies)]
    mib, speedup = max(one.peak_rss for one in syncs) / 2**20, statistics.median(speedups)
    print(
        f"| {layout} | {rows:,} | {rows / cpu[0]:,.0f} | {rows / cpu[1]:,.0f} | {with_range(ratios)} "
        f"| {statistics.median(by_wall):.2f} | {mib:,.0f} | {speedup:.0f} |",
        flush=True,
    )
    return statistics.median(ratios) >= MIN_SYNC_RATIO and mib < MAX_MIB and speedup >= MIN_QUERY_RATIO


def main(
    rows: Annotated[list[int] | None, typer.Option(min=1, help="Repeatable; 1 and 10 million.")] = None,
    runs: Annotated[int, typer.Option(min=1, help="Turns for each side; the median counts.")] = 5,
    only: Annotated[Literal["envelope", "mly"] | None, typer.Option("--layout", help="Else both.")] = None,
) -> None:
    """Measure a first sync, and an aggregate over one column."""
    heads = "layout | rows | sync, rows/CPU s | copy | ratio | by wall time | sync's MiB | aggregate's ratio"
    print(f"| {heads} |\n" + "| --- " * 8 + "|")
    print(f"| target | | | | {MIN_SYNC_RATIO} | | under {MAX_MIB:,} | {MIN_QUERY_RATIO} |")
    met, load = [], os.getloadavg()[0]
    for count in rows or (1_000_000, 10_000_000):
        for layout in [only] if only else LAYOUTS:
            with tempfile.TemporaryDirectory(prefix="inferlog-querying-") as scratch:
                met.append(compare(layout, count, runs, Path(scratch)))
    verdict = "All targets are met." if all(met) else "A target is missed."
    print(f"\n{verdict} Runs per side: {runs}. The load average was {load:.1f} at the start.")
    raise typer.Exit(not all(met))


if __name__ == "__main__":
    typer.run(main)
