"""`python -m benchmarks.compare`: how fast `compare` replays calls, and its memory for a large file."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import duckdb
import httpx
import tenacity
import typer

from benchmarks.datasets import fill, print_line
from benchmarks.usage import ROOT, Failed, Usage, measure
from inferlog.pipeline.local.broker import free_port
from inferlog.pipeline.query.sql import literal
from inferlog_client.middleware import Message, Receive, Send

MIN_CALLS_A_SECOND, MAX_BYTES = 1000, 2**31


async def stub(scope: Message, receive: Receive, send: Send) -> None:
    """A model server that does next to nothing, so that the caller's cost shows."""
    while (await receive()).get("more_body"):
        pass
    headers = [(b"content-type", b"application/json"), (b"content-length", b"12")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": b'{"risk":0.5}'})


@contextmanager
def _stub_server() -> Iterator[str]:
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [
        sys.executable,
        "-m",
        "uvicorn",
        f"{__spec__.name}:stub",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with subprocess.Popen([*command, "--lifespan", "off", "--log-level", "error"], cwd=ROOT) as server:
        try:
            tenacity.Retrying(wait=tenacity.wait_fixed(0.2), stop=tenacity.stop_after_delay(60))(
                httpx.get, url
            )
            yield url
        finally:
            server.kill()


def _compare(store: Path, calls: int, *flags: str) -> Usage:
    """Run the command, and check that it compared so many calls with their labels."""
    result = store.with_suffix(".json")
    command = [
        sys.executable,
        "-m",
        "inferlog",
        "compare",
        str(store),
        "m",
        "--positive",
        "churn",
        "--json",
        *flags,
    ]
    # The shell keeps the result, and takes the status of a worse candidate for success.
    usage = measure([["sh", "-c", '"$@" > "$0"; test $? -le 1', str(result), *command]], store)
    found = json.loads(result.read_text())
    if (found["calls"], found["failed"]) != (calls, 0) or found["labelled"] < 0.98 * calls:
        raise Failed(f"not all {calls:,} calls were compared: {found}")
    return usage


def main(
    calls: Annotated[int, typer.Option(min=1000, help="To replay.")] = 50_000,
    rows: Annotated[int, typer.Option(min=1000, help="In the file of predictions.")] = 1_000_000,
    runs: Annotated[int, typer.Option(min=1, help="Of each; the median counts.")] = 3,
    keep: Annotated[
        Path | None, typer.Option(help="A folder in which the stores stay for later runs.")
    ] = None,
) -> None:
    """Measure `inferlog compare`, start-up included, on labelled tables that are in sync."""
    with tempfile.TemporaryDirectory(prefix="inferlog-compare-") as scratch:
        small, large = ((keep or Path(scratch)).absolute() / str(count) for count in (calls, rows))
        for folder in (small, large):
            if not (folder / "tables").exists():
                fill(folder, int(folder.name))
        print("| run | CPU s | wall s | peak RSS, MiB |\n| --- | ---: | ---: | ---: |")
        with _stub_server() as url:
            replays = [_compare(small, calls, "--candidate", url, "--limit", "0") for _ in range(runs)]
        rate, peak = calls / print_line(f"{calls:,} calls to a stub", replays), 0
        for path in (Path(scratch, f"predictions.{suffix}") for suffix in ("csv", "parquet")):
            scores = (
                f"SELECT md5(n::VARCHAR) AS id, hash(n, 13) % 1000000 / 1e6 AS risk FROM range({rows}) t(n)"
            )
            duckdb.execute(f"COPY ({scores} ORDER BY id) TO {literal(str(path))}")
            usages = [_compare(large, rows, "--predictions", str(path)) for _ in range(runs)]
            print_line(f"{rows:,} predictions in {path.suffix}", usages)
            peak = max(peak, *(one.peak_rss for one in usages))
    outcomes = {
        f"{rate:,.0f} calls per CPU second (at least {MIN_CALLS_A_SECOND:,})": rate >= MIN_CALLS_A_SECOND,
        f"{peak / 2**30:.2f} GiB at most (within 2)": peak <= MAX_BYTES,
    }
    for text, is_met in outcomes.items():
        print(f"{text}: {'met' if is_met else 'missed'}")
    raise typer.Exit(not all(outcomes.values()))


if __name__ == "__main__":
    typer.run(main)
