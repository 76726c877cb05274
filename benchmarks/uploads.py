"""`python -m benchmarks.uploads`: the proxy's and the worker's peak RSS on large bodies."""

import base64
import sys
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from random import Random
from urllib.request import urlopen

import orjson
import tenacity
import typer
import urllib3

from benchmarks.capture import serving
from benchmarks.client import own_topic
from benchmarks.memory import RSS_LIMIT
from benchmarks.usage import Failed, measure, peak_rss
from benchmarks.workspace import Workspace, workspace
from inferlog.pipeline.local.broker import free_port

_CALLERS = 8
_INFERLOG = [sys.executable, "-m", "inferlog"]


def picture(size: int) -> bytes:
    return b"\x89PNG\r\n\x1a\n" + Random(0).randbytes(size)


def form(size: int) -> bytes:
    return urllib3.encode_multipart_formdata({"camera": "north", "image": ("a.png", picture(size))})[0]


def chat(size: int) -> bytes:
    url = "data:image/png;base64," + base64.b64encode(picture(size * 3 // 4)).decode()
    part = {"type": "image_url", "image_url": {"url": url}}
    return orjson.dumps({"model": "m", "messages": [{"role": "user", "content": [part]}]})


# Each has what makes a body of about a size, that size, and the number of calls.
SCENARIOS: dict[str, tuple[Callable[[int], bytes], int, int]] = {
    "pictures of 3 MB": (picture, 3_000_000, 240),
    "pictures of 32 MB": (picture, 32_000_000, 24),
    "forms of 32 MB": (form, 32_000_000, 24),
    "chats of 32 MB": (chat, 32_000_000, 24),
}


def run(place: Workspace, upstream: int, body: bytes, calls: int) -> tuple[int, int, float]:
    """Return the peak RSS of the proxy and of the worker, and the worker's CPU seconds."""
    folder, port = place.scratch / uuid.uuid4().hex, free_port()
    folder.mkdir()
    with own_topic(place.broker) as topic:
        settings = f'broker = "{place.broker}"\nstore = "{folder}/store"\nlogs.topics = ["{topic}"]'
        (config := folder / "inferlog.toml").write_text(settings)
        command: list[object] = [*_INFERLOG, "proxy", "--upstream", f"http://127.0.0.1:{upstream}"]
        command += ["--port", port, "--http-port", monitor := free_port(), "--spool", folder / "spool"]
        with serving([*command, "--config", config], port) as proxy, ThreadPoolExecutor(_CALLERS) as pool:
            for turn in range(1, calls // _CALLERS + 1):  # in turns, so that the spool never fills
                list(pool.map(lambda _: urlopen(f"http://127.0.0.1:{port}/", body).read(), range(_CALLERS)))
                wait_for_metric(monitor, f"inferlog_capture_sent_total {2 * turn * _CALLERS}")
            proxy_rss = peak_rss(proxy)
        used = measure(
            [[*_INFERLOG, "worker", "--drain", "--agent", "logs", "--config", str(config)]], folder
        )
    if sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) < 0.7 * calls * len(body):
        raise Failed("the store lacks some of the bodies")
    return proxy_rss, used.peak_rss, sum(used.cpu_seconds)


@tenacity.retry(stop=tenacity.stop_after_delay(120), wait=tenacity.wait_fixed(0.1))
def wait_for_metric(port: int, line: str) -> None:
    if f"{line}.0\n".encode() not in urlopen(f"http://127.0.0.1:{port}/metrics").read():
        raise Failed(f"the proxy's metrics never had {line}")


def main() -> None:
    """Send large bodies with all settings at their defaults. Exit with 1 if the worker's RSS is too high."""
    server = [sys.executable, "-m", "uvicorn", "benchmarks.capture_server:app", "--host", "127.0.0.1"]
    options = ["--port", upstream := free_port(), "--lifespan", "off", "--log-level", "warning"]
    print(
        "| bodies | calls | proxy, MiB | worker, MiB | worker, MB per CPU s |", "| --- " * 5 + "|", sep="\n"
    )
    peak = 0
    with workspace() as place, serving([*server, *options], upstream):
        for title, (make, size, calls) in SCENARIOS.items():
            proxy, worker, seconds = run(place, upstream, make(size), calls)
            rate, peak = size * calls / 1e6 / seconds, max(peak, worker)
            print(
                f"| {title} | {calls} | {proxy / 2**20:.0f} | {worker / 2**20:.0f} | {rate:.0f} |", flush=True
            )
    outcome = "met" if peak < RSS_LIMIT else "missed"
    print(f"\nThe worker's target, under {RSS_LIMIT // 2**20} MiB, is {outcome}.")
    raise typer.Exit(peak >= RSS_LIMIT)


if __name__ == "__main__":
    typer.run(main)
