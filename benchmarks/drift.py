"""The report beside Evidently's drift report: python -m benchmarks.drift.

Each is a process of its own that reads one table of 14 days and 30 features, and writes an HTML page. They
do so without labels, and with a label for each row, which turns on all of our checks. Ours is charged for its
start, and Evidently only from when its code is loaded. Exits with 1 if a target is missed.
"""

import os
import statistics
import sys
import tempfile
from datetime import date, timedelta
from pathlib import Path
from typing import Annotated, Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import typer

from benchmarks.peers import peer_python
from benchmarks.querying import make_store
from benchmarks.simulation import DAYS, FIRST_DAY, draw_features, table_of
from benchmarks.usage import Usage, measure
from inferlog.agents.contract import Route, Run
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.buffer import Buffer
from inferlog.pipeline.sink.writer import Writer
from inferlog.pipeline.store.store import StorageSettings, Store, open_store
from inferlog.pipeline.tables.delta import Part, Table, part_path
from inferlog.schemas.calls.times import DAY_MS
from inferlog.schemas.journal.commit_pb2 import Commit

MIN_RATIO, MAX_MIB = 8, 2048
_PATIENCE = 3600  # seconds; on a busy machine Evidently needs more than the usual limit
_CHANGED_DAY, _DELAY = 10, 2 * DAY_MS
_FINDINGS = (
    "normal1 had a median of 5",
    "where few1 is &#34;c&#34;",
    "Too early to judge",
    "estimated accuracy",
)


def rows_of(day: int, count: int) -> tuple[Any, Any]:
    """A day's rows, and a label for each. The negative ones take two days, so the last days lack them."""
    random = np.random.default_rng(day)
    features, score = draw_features(random, count), random.random(count)
    features["normal1"] += 5 * (day >= _CHANGED_DAY)
    ms = ((FIRST_DAY + day + np.arange(count) / count) * DAY_MS).astype(np.int64)
    own = {
        "id": pa.array(np.arange(count) * DAYS + day).cast(pa.string()),
        "row": np.zeros(count, int),
        "time": ms * 1000,
        "model_version": pa.repeat("1", count),
        "eval_duration_us": random.lognormal(7, 0.4, count).astype(int),
        "weight": np.ones(count),
        "http_status": np.where(random.random(count) < 0.01, 500, 200),
    }
    truth = random.random(count) < np.where((features["few1"] == "c") & (day >= _CHANGED_DAY), 0.5, score)
    labels = pa.table({"id": own["id"], "label": truth * 1, "time_ms": (ms := ms + ~truth * _DELAY)})
    rows = table_of(own, request=features, outputs={"score": score})
    return rows, labels.filter(ms < (FIRST_DAY + DAYS) * DAY_MS)


def _store_labels(store: Store, day: int, labels: Any) -> None:
    """Commit a day's labels as a worker does, in a partition of their own."""
    settings = Settings()
    source = settings.source("labels", day)
    line = "to_json({model: 'm', id: id, label: label, time_ms: time_ms, kafka_ms: time_ms, 'offset': 0})"
    lines = [one for (one,) in duckdb.from_arrow(labels).select(f"encode({line} || chr(10))").fetchall()]
    buffer = Buffer(source, Commit(start_offset=0, end_offset=0, agent="labels"), settings)
    buffer.write(Route("labels", "m", (FIRST_DAY + day) * 24), Run(0, lines, [(FIRST_DAY + day) * DAY_MS]))
    buffer.advance(len(lines), len(lines))
    writer = Writer(store, source, lambda step, *args: step(*args))
    writer.recover()
    writer.commit(*buffer.close())


def make_table(folder: Path, rows: int, with_labels: bool) -> list[str]:
    """Its files, by day. It is written directly, since benchmarks.querying measures the sync."""
    make_store(folder, "envelope", 1)  # a model is known by its logs
    store, parts = open_store(folder, StorageSettings()), []
    table = Table.open(store, StorageSettings(), "m", create=True)
    assert table
    for day in range(DAYS):
        (made, labels), file = rows_of(day, (rows + day) // DAYS), pa.BufferOutputStream()
        if with_labels:
            _store_labels(store, day, labels)
            (folder.parent / "labels").mkdir(exist_ok=True)
            pq.write_table(labels, folder.parent / "labels" / f"{day}.parquet")
        pq.write_table(made.drop_columns("date"), file, compression="zstd", row_group_size=122_880)
        data, when = file.getvalue().to_pybytes(), date(1970, 1, 1) + timedelta(FIRST_DAY + day)
        parts.append(Part(part_path(when, 0, data), when, len(data), len(made)))
        store.write(f"{table.folder}/{parts[-1].path}", data)
    table.commit(parts, [], made.schema, {}, replace=True)
    return [str(folder / table.folder / part.path) for part in parts]


def show(name: str, rows: int, runs: list[Usage], page: Path) -> tuple[float, float]:
    """Prints a row, and gives its CPU seconds and MiB."""
    cpu, mib = (
        statistics.median(one.cpu_seconds[0] for one in runs),
        max(one.peak_rss for one in runs) / 2**20,
    )
    wall, size = statistics.median(one.wall_seconds for one in runs), page.stat().st_size / 1e6
    print(f"| {name} | {rows:,} | {cpu:.1f} | {wall:.1f} | {mib:,.0f} | {size:.1f} |", flush=True)
    return cpu, mib


def run_ours(folder: Path) -> Usage:
    command = [sys.executable, "-m", "inferlog", "report", "store", "m", "--no-sync", "-o", "ours.html"]
    used = measure([command], folder, seconds=_PATIENCE)
    if missed := [
        one
        for one in _FINDINGS[: None if (folder / "labels").exists() else 1]
        if one not in (folder / "ours.html").read_text()
    ]:
        sys.exit(f"the report lacks {missed}")
    return used


def main(
    rows: Annotated[int, typer.Option(min=0, help="For both sides; 0 skips this.")] = 1_000_000,
    most: Annotated[int, typer.Option(min=0, help="Rows for our memory alone; 0 skips this.")] = 10_000_000,
    runs: Annotated[int, typer.Option(min=1, help="Turns for each side; the median counts.")] = 3,
) -> None:
    """Measure the time of both reports, and the memory of ours."""
    os.environ["DO_NOT_TRACK"] = "1"  # Evidently's telemetry
    peer = [
        str(peer_python("evidently")),
        "-m",
        "benchmarks.contenders.evidently_drift",
        "theirs.html",
        "labels",
    ]
    print("| report | rows | CPU s | wall s | MiB | page, MB |\n" + "| --- " * 6 + "|")
    met, said = True, [f"The load average was {os.getloadavg()[0]:.1f} at the start."]
    with tempfile.TemporaryDirectory(prefix="inferlog-drift-") as scratch:
        for case in ("without labels", "with labels") if rows else ():
            parts = make_table((folder := Path(scratch, case)) / "store", rows, case == "with labels")
            turns = [
                (run_ours(folder), measure([[*peer, *parts]], folder, seconds=_PATIENCE)) for _ in range(runs)
            ]
            ours, _ = show(f"inferlog, {case}", rows, [turn[0] for turn in turns], folder / "ours.html")
            theirs, _ = show(f"Evidently, {case}", rows, [turn[1] for turn in turns], folder / "theirs.html")
            met &= theirs / ours >= MIN_RATIO
            said.append(
                f"By CPU time, {case}, ours is {theirs / ours:.1f} times as fast; the target is {MIN_RATIO}."
            )
        if most:
            make_table((folder := Path(scratch, "most")) / "store", most, True)
            _, mib = show("inferlog, with labels", most, [run_ours(folder)], folder / "ours.html")
            met &= mib < MAX_MIB
    print("", *said, "All targets are met." if met else "A target is missed.", sep="\n")
    raise typer.Exit(not met)


if __name__ == "__main__":
    typer.run(main)
