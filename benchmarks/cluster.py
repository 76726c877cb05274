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

from benchmarks import datasets, querying
from benchmarks.results import with_range
from benchmarks.usage import measure
from tests.servers import Dask, Minio

MIN_RATIO = 1.6
STORES: dict[str, Callable[..., object]] = {
    "logs": partial(querying.make_store, layout="envelope"),
    "labelled": datasets.fill,
}
# Each command's store, its arguments before and after that, and the folder that it writes.
JOBS = {
    "sync": ("logs", ["table", "sync"], [], "tables"),
    "report": ("labelled", ["report"], ["m"], None),
    "dataset": ("labelled", ["dataset"], ["m", "--name", "set"], "manifests"),
}


def compare(name: str, store: str, dask: Dask, s3: Minio, runs: int, scratch: Path) -> bool:
    """Print a line with one command's times, and return whether two workers are fast enough."""
    _, command, arguments, written = JOBS[name]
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
    met, buckets = [], dict[str, str]()
    with tempfile.TemporaryDirectory(prefix="inferlog-cluster-") as folder:
        scratch = Path(folder)
        with Minio(scratch / "minio") as s3, Dask(scratch) as dask:
            for name in job or JOBS:
                if (kind := JOBS[name][0]) not in buckets:
                    if not (local := (keep or scratch) / f"{kind}-{rows}").exists():
                        STORES[kind](local.absolute(), rows=rows)
                    s3.fs.put(
                        f"{local.resolve()}/", buckets.setdefault(kind, s3.new_bucket()), recursive=True
                    )
                met.append(compare(name, buckets[kind], dask, s3, runs, scratch))
    raise typer.Exit(not all(met))


if __name__ == "__main__":
    typer.run(main)
