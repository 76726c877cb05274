"""`python -m benchmarks.cluster`: table sync, report and dataset on one Dask worker and on two.

The workers have one thread each, and the store is on MinIO. The time is the command's, from start to exit.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated

import typer

from benchmarks import datasets, drift, querying
from benchmarks.results import with_range
from benchmarks.usage import measure
from tests.servers import Dask, Minio

MIN_RATIO = 1.6
# How each command's store is made, the command's arguments around the store, and the folder that it writes.
JOBS: dict[str, tuple[Callable[..., object], list[str], list[str], str | None]] = {
    "sync": (partial(querying.make_store, layout="envelope"), ["table", "sync"], [], "tables"),
    "report": (partial(drift.make_table, with_labels=True), ["report"], ["m"], None),
    "dataset": (datasets.fill, ["dataset"], ["m", "--name", "set"], "manifests"),
}


def compare(name: str, local: Path, dask: Dask, s3: Minio, runs: int, scratch: Path) -> bool:
    """Print a line with one command's times, and return whether two workers are fast enough."""
    _, command, arguments, written = JOBS[name]
    store = s3.new_bucket()
    s3.fs.put(f"{local}/", store, recursive=True)
    (scratch / "inferlog.toml").write_text(f'storage.endpoint_url = "{s3.endpoint}"')
    line = [sys.executable, "-m", "inferlog", *command, store, *arguments, "--config", "inferlog.toml"]

    def seconds(workers: int) -> float:
        dask.scale(workers)
        dask.client.run(
            exec, "import inferlog.pipeline.report.report, s3fs"
        )  # as on a cluster that is in use
        if written and s3.fs.exists(f"{store}/{written}"):
            s3.fs.rm(f"{store}/{written}", recursive=True)
        return measure([[*line, "--scheduler", dask.address]], scratch).wall_seconds

    ones, twos = zip(*((seconds(1), seconds(2)) for _ in range(runs)), strict=True)
    ratios: list[float] = [one / two for one, two in zip(ones, twos, strict=True)]
    print(f"| {name} | {median(ones):.1f} | {median(twos):.1f} | {with_range(ratios)} |", flush=True)
    return median(ratios) >= MIN_RATIO


def main(
    job: Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(JOBS)}.")] = None,
    rows: Annotated[int, typer.Option(min=100_000)] = 10_000_000,
    runs: Annotated[int, typer.Option(min=1, help="Pairs of runs; the median counts.")] = 5,
    keep: Annotated[
        Path | None, typer.Option(help="A folder in which the stores stay for later runs.")
    ] = None,
) -> None:
    """Measure how much faster two workers are than one. Exits with 1 if that is under 1.6 times."""
    if unknown := {*(job or ())} - JOBS.keys():
        raise typer.BadParameter(f"no such job: {', '.join(sorted(unknown))}")
    print("| command | one worker, s | two, s | ratio |\n| --- | ---: | ---: | --- |")
    met = []
    with tempfile.TemporaryDirectory(prefix="inferlog-cluster-") as folder:
        scratch = Path(folder)
        with Minio(scratch / "minio") as s3, Dask(scratch) as dask:
            for name in job or JOBS:
                if not (local := (keep or scratch).absolute() / f"{name}-{rows}" / "store").exists():
                    JOBS[name][0](local, rows=rows)
                met.append(compare(name, local, dask, s3, runs, scratch))
    raise typer.Exit(not all(met))


if __name__ == "__main__":
    typer.run(main)
