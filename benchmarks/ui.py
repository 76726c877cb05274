"""`python -m benchmarks.ui`: how long the pages of `inferlog ui` take, on a large store and a small one.

Nearly every row has a label, which is stored within about a day of its call. With --scattered it is stored
on any day, so that a page's labels lie in all files. Both servers run side by side, and take turns. A time is
the wall time of a whole HTTP request. The model's report is made first, since the filter for wrong answers
needs it. Exits with 1 if a page of calls takes over a second on the large store.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from hashlib import md5
from pathlib import Path
from typing import Annotated

import typer
import urllib3

from benchmarks.datasets import fill
from benchmarks.usage import Failed

MAX_SECONDS, SMALL_ROWS = 1.0, 10_000
_ROWS_IN_A_DAY = 1_000_000  # roughly
_ID = md5(b"7000").hexdigest()
_MODEL = "model=m&positive=churn"
# Each page's query, and what the page must say. Rows are a tenth of a second apart, from 2026-01-31 on.
PAGES = {
    "the newest calls": ("/calls?", "50 rows"),
    "the oldest calls": ("/calls?until=2026-01-31T00:10&", "50 rows"),
    "a field's value": ("/calls?field=request.plan&op=is&value=plan-3&", "50 rows"),
    "a label": ("/calls?label=churn&", "50 rows"),
    "wrong answers in a segment": ("/calls?answers=wrong&field=request.country&op=is&value=c3&", "50 rows"),
    "a number that few rows have": ("/calls?field=request.x1&op=from&value=999.9&", "the newest first"),
    "a value that no row has": ("/calls?field=request.plan&op=is&value=none&", "No call fits"),
    "failed calls, of which there are none": ("/calls?failed=yes&", "No call fits"),
    "a label that no row has": ("/calls?label=none&", "No call fits"),
    "an id": (f"/calls?id={_ID}&", "1 row,"),
    "one call": (f"/call?id={_ID}&time={1_769_817_600_000 + 700_000}&", "Label:"),
}


@contextmanager
def served(folder: Path) -> Iterator[str]:
    """Yield the address of `inferlog ui` on a store."""
    command = [sys.executable, "-m", "inferlog", "ui", str(folder), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        assert server.stdout
        try:
            yield server.stdout.readline().strip().removesuffix("/")
        finally:
            server.terminate()


def seconds_for(url: str, words: str) -> float:
    """Return how long it takes until the page is there, which must have these words."""
    started = time.perf_counter()
    while (response := urllib3.request("GET", url, timeout=None)).status == 202:
        pass
    if response.status != 200 or words not in response.data.decode():
        raise Failed(f"{url} has the status {response.status}, or lacks {words!r}")
    return time.perf_counter() - started


def main(
    rows: Annotated[int, typer.Option(min=SMALL_ROWS, help="In the large store.")] = 10_000_000,
    runs: Annotated[int, typer.Option(min=1, help="Turns for each store; the median counts.")] = 5,
    scattered: Annotated[bool, typer.Option("--scattered", help="Store the labels in any order.")] = False,
    keep: Annotated[
        Path | None, typer.Option(help="A folder in which the stores stay for later runs.")
    ] = None,
) -> None:
    """Measure each kind of page."""
    with ExitStack() as stack:
        scratch = keep or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="inferlog-ui-")))
        servers = []
        for count in (rows, SMALL_ROWS):
            if not (folder := scratch / f"{count}-{scattered}").exists():
                folder.mkdir(parents=True)
                fill(folder, count, None if scattered else _ROWS_IN_A_DAY)
            servers.append(stack.enter_context(served(folder)))
        load = os.getloadavg()[0]
        reports = [seconds_for(f"{one}/model?{_MODEL}", "What changed") for one in servers]
        print(
            f"| page | seconds on {rows:,} rows | slowest | times that on {SMALL_ROWS:,} |\n"
            + "| --- " * 4
            + "|"
        )
        medians = []
        for name, (path, words) in PAGES.items():
            turns = [[seconds_for(one + path + _MODEL, words) for one in servers] for _ in range(runs)]
            medians.append(statistics.median(large for large, _ in turns))
            ratio = statistics.median(large / small for large, small in turns)
            print(f"| {name} | {medians[-1]:.2f} | {max(turns)[0]:.2f} | {ratio:.1f} |", flush=True)
    print(f"\nThe first report took {reports[0]:.0f} s. The load average was {load:.1f} at the start.")
    raise typer.Exit(max(medians) > MAX_SECONDS)


if __name__ == "__main__":
    typer.run(main)
