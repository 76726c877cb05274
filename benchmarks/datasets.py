"""`python -m benchmarks.datasets`: training sets, beside pandas and SageMaker's SDK."""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Annotated

import duckdb
import numpy as np
import typer

import inferlog
from benchmarks.peers import peer_python
from benchmarks.results import with_range
from benchmarks.usage import Failed, Usage, measure
from inferlog.agents.contract import Route, Run
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.buffer import Buffer
from inferlog.pipeline.sink.writer import Writer
from inferlog.pipeline.store.store import open_store
from inferlog.schemas.journal.commit_pb2 import Commit

_COMMAND = [sys.executable, "-m", "inferlog"]
_START_MS, _PER_FILE = 1_769_817_600_000, 100_000
_ID = "md5(n::VARCHAR)"
_NUMBERS = ", ".join(f"x{at}: hash(n, {at}) % 100000 / 100" for at in range(7))
_CALLS = f"""to_json({{
    id: {_ID}, row: 0, time: strftime(epoch_ms({_START_MS} + n * 100), '%Y-%m-%dT%H:%M:%S.%gZ'), model: 'm',
    request: {{{_NUMBERS}, age: nullif(hash(n) % 80, 0), vip: n % 7 = 0, plan: 'plan-' || hash(n, 9) % 5,
               country: 'c' || hash(n, 10) % 10}},
    outputs: {{risk: hash(n, 11) % 1000 / 1000}}}})"""
# Labels come in another order than their calls, and one in a hundred corrects another.
_LABELS = f"""to_json({{
    model: 'm', id: md5((n // ? * ? + (n - (n % 100 = 99)::INTEGER) * 7919 % ?)::VARCHAR),
    label: CASE WHEN hash(n, 12) % 4 = 0 THEN 'churn' ELSE 'stay' END,
    time_ms: {_START_MS} + n * 100, kafka_ms: {_START_MS} + n * 100, 'offset': n}})"""


def fill(folder: Path, rows: int, shuffled: int | None = None) -> None:
    """Make a store as workers leave it, without the wait for Kafka, and its tables.

    The labels are shuffled within runs of `shuffled` rows, or else among all rows.
    """
    settings, db = Settings(), duckdb.connect()
    db.execute("SET enable_progress_bar = false")
    store = open_store(folder, settings.storage)
    for kind, line in (("logs", _CALLS), ("labels", _LABELS.replace("?", str(min(shuffled or rows, rows))))):
        source = settings.source(kind, 0)
        writer = Writer(store, source, lambda step, *args: step(*args))
        writer.recover()
        for start in range(0, rows, _PER_FILE):
            stop = min(start + _PER_FILE, rows)
            found = db.execute(
                f"SELECT encode({line} || chr(10)) FROM range({start}, {stop}) t(n)"
            ).fetchall()
            times = [_START_MS + n * 100 for n in (start, stop - 1)]
            buffer = Buffer(source, Commit(start_offset=start, end_offset=start, agent=kind), settings)
            buffer.write(
                Route(kind, "m", times[0] // 3_600_000), Run(start, [one for (one,) in found], times)
            )
            buffer.advance(stop, stop - start)
            writer.commit(*buffer.close())
    measure([[*_COMMAND, "table", "sync", str(folder)]], folder)


def ours(folder: Path) -> Usage:
    shutil.rmtree(folder / "manifests", ignore_errors=True)
    return measure([[*_COMMAND, "dataset", str(folder), "m", "--name", "set"]], folder)


def theirs(folder: Path, output: Path) -> Usage:
    settings = Settings()
    table = Tables(open_store(folder, settings.storage), settings.storage).table("m")
    parts = [str(folder / table.folder / part.path) for part in table.parts]
    peer = [str(peer_python("sagemaker")), "-m", "benchmarks.contenders.pandas_dataset"]
    return measure([[*peer, str(folder), str(output), *parts]], folder)


def check(folder: Path, output: Path) -> None:
    """Both must have written the same rows, in the same order."""
    for side in ("train", "validation"):
        sources = folder / f"manifests/m/set/{side}.manifest", output / f"{side}.pbr"
        for one, other in zip(*(inferlog.read_batches(source, 2**16) for source in sources), strict=True):
            if not (
                np.array_equal(one.features, other.features, True) and np.all(one.labels == other.labels)
            ):
                raise Failed(f"the {side} splits differ")


def print_line(title: str, runs: Sequence[Usage]) -> float:
    """Print the runs' figures as a line of a table, and return their median CPU time."""
    cpu, wall = median(run.cpu_seconds[0] for run in runs), median(run.wall_seconds for run in runs)
    print(
        f"| {title} | {cpu:.1f} | {wall:.1f} | {max(run.peak_rss for run in runs) / 2**20:,.0f} |", flush=True
    )
    return cpu


def _ratios(some: Sequence[Usage], others: Sequence[Usage]) -> list[float]:
    return [one.cpu_seconds[0] / other.cpu_seconds[0] for one, other in zip(some, others, strict=True)]


def main(
    rows: Annotated[int, typer.Option(min=1000, help="For the comparison.")] = 1_000_000,
    factor: Annotated[
        int, typer.Option(min=1, help="The large run has so many times the rows; 1 for none.")
    ] = 10,
    runs: Annotated[int, typer.Option(min=1, help="Turns for each side; the median counts.")] = 5,
    keep: Annotated[
        Path | None, typer.Option(help="A folder in which the stores stay for later runs.")
    ] = None,
) -> None:
    """Measure `inferlog dataset`, start-up included, on a table that is in sync."""
    with tempfile.TemporaryDirectory(prefix="inferlog-datasets-") as scratch:
        small, large = ((keep or Path(scratch)).absolute() / str(count) for count in (rows, rows * factor))
        for folder in (small, large):
            if not (folder / "tables").exists():
                fill(folder, int(folder.name))
        print("| contender | CPU s | wall s | peak RSS, MiB |\n| --- | ---: | ---: | ---: |")
        turns = [
            (theirs(small, Path(scratch)), ours(small), *([ours(large)] if factor > 1 else []))
            for _ in range(runs)
        ]
        check(small, Path(scratch))
        peer, own, *grown = zip(*turns, strict=True)
        print_line(f"inferlog, {rows:,} rows", own)
        print_line(f"pandas and the SDK, {rows:,} rows", peer)
        ratios = _ratios(peer, own)
        outcomes = [(f"{with_range(ratios)} times as fast as the peer (at least 3)", median(ratios) >= 3)]
        for larger in grown:
            print_line(f"inferlog, {rows * factor:,} rows", larger)
            growth, peak = _ratios(larger, own), max(run.peak_rss for run in larger)
            text = (
                f"{with_range(growth)} times the CPU for {factor} times the rows (at most {1.1 * factor:g})"
            )
            outcomes.append((text, median(growth) <= 1.1 * factor))
            outcomes.append((f"{peak / 2**30:.2f} GiB at most (within 2)", peak <= 2**31))
    for text, is_met in outcomes:
        print(f"{text}: {'met' if is_met else 'missed'}")
    raise typer.Exit(not all(is_met for _, is_met in outcomes))


if __name__ == "__main__":
    typer.run(main)
