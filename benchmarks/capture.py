"""What the proxy and the middleware add to a call: python -m benchmarks.capture [--broker HOST:PORT].

One server is called directly, through nginx and through the proxy, in turns of half a second, so that a busy
machine slows all three. Calls leave on a schedule, whether or not earlier ones have been answered. Exits with
1 if a target is missed.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import perf_counter
from urllib.request import urlopen

import numpy as np
import psutil
import tenacity
import uvloop

from benchmarks.capture_server import ANSWER, LAST, REQUEST, TOKEN, app
from benchmarks.client import own_topic, sender_seconds
from benchmarks.peers import conda_program
from inferlog.pipeline.local.broker import Broker, free_port
from inferlog_client import Client, Middleware
from inferlog_client.middleware import Message

MEDIAN_MS, P99_MS, MIDDLEWARE_US = {"/predict": 0.3, "/stream": 1}, 5, 100
_TURN_SECONDS = 0.5
# Per path: calls a second, what ends the timing, and what ends the response.
_LOADS = {"/predict": (500, ANSWER, ANSWER), "/stream": (100, TOKEN, LAST + b"\r\n0\r\n\r\n")}
_NGINX = """daemon off; master_process off; pid nginx.pid; user {user} {group}; events {{}}
http {{
    access_log off; keepalive_requests 1000000;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    upstream model {{ server 127.0.0.1:{upstream}; keepalive 64; }}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://model; proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_buffering off;
        }}
    }}
}}"""
Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@contextmanager
def serving(command: list[object], port: int) -> Iterator[psutil.Process]:
    with subprocess.Popen(list(map(str, command)), stdout=sys.stderr) as process:
        try:
            patient = tenacity.Retrying(stop=tenacity.stop_after_delay(60), wait=tenacity.wait_fixed(0.2))
            patient(urlopen, f"http://127.0.0.1:{port}/").close()
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


async def turn(port: int, path: str, idle: list[Connection]) -> list[float]:
    """Milliseconds from sending each call to its answer, or its first token."""
    rate, timed_until, end = _LOADS[path]
    head = (
        f"POST {path} HTTP/1.1\r\nHost: m\r\nContent-Type: application/json\r\nContent-Length: {len(REQUEST)}"
    )

    async def call() -> float:
        start = perf_counter()
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
        writer.write(head.encode() + b"\r\n\r\n" + REQUEST)
        await reader.readuntil(timed_until)
        took = perf_counter() - start
        if end != timed_until:
            await reader.readuntil(end)
        idle.append((reader, writer))
        return took * 1000

    calls, began = [], perf_counter()
    async with asyncio.timeout(60):
        for number in range(int(rate * _TURN_SECONDS)):
            await asyncio.sleep(began + number / rate - perf_counter())
            calls.append(asyncio.create_task(call()))
        return await asyncio.gather(*calls)


async def compare(ways: dict[str, tuple[int, psutil.Process]], path: str, turns: int) -> tuple[bool, int]:
    """Prints a row for each way. Returns whether the targets are met, and the calls made each way."""
    idle: dict[str, list[Connection]] = {name: [] for name in ways}
    times: dict[str, list[float]] = {name: [] for name in ways}
    for name, (port, _) in ways.items():
        warming = await turn(port, path, idle[name])
    before = {name: sum(process.cpu_times()[:2]) for name, (_, process) in ways.items()}
    for _ in range(turns):
        for name, (port, _) in ways.items():
            times[name] += await turn(port, path, idle[name])
    figures = {name: np.percentile(took, [50, 99]) for name, took in times.items()}
    load = f"{'first token' if path == '/stream' else 'whole call'}, {_LOADS[path][0]} a second"
    for name, (median, p99) in figures.items():
        added = figures[name] - figures["no proxy"]
        cpu = (sum(ways[name][1].cpu_times()[:2]) - before[name]) / len(times[name]) * 1e6
        own = " | | " if name == "no proxy" else f"{added[0]:.2f} | {added[1]:.2f} | {cpu:.0f}"
        print(f"| {load} | {name} | {median:.2f} | {p99:.2f} | {own} |")
        for _, writer in idle[name]:
            writer.close()
    added = figures["inferlog proxy"] - figures["no proxy"]
    return bool(added[0] <= MEDIAN_MS[path] and added[1] <= P99_MS), len(warming) * (turns + 1)


def proxies(stack: ExitStack, folder: Path, broker: str, topic: str, turns: int) -> bool:
    direct, nginx, ours, monitor = (free_port() for _ in range(4))
    (folder / "nginx.conf").write_text(
        _NGINX.format(upstream=direct, port=nginx, user=folder.owner(), group=folder.group())
    )
    (folder / "inferlog.toml").write_text(f'broker = "{broker}"\nlogs.topics = ["{topic}"]')
    server: list[object] = [
        sys.executable,
        "-m",
        "uvicorn",
        "benchmarks.capture_server:app",
        "--port",
        direct,
    ]
    server += [
        "--host",
        "127.0.0.1",
        "--lifespan",
        "off",
        "--log-level",
        "warning",
        "--timeout-keep-alive",
        600,
    ]
    proxy: list[object] = [sys.executable, "-m", "inferlog", "proxy", "--config", folder / "inferlog.toml"]
    proxy += [
        "--upstream",
        f"http://127.0.0.1:{direct}",
        "--port",
        ours,
        "--http-port",
        monitor,
        "--model",
        "m",
    ]
    peer: list[object] = [
        conda_program("nginx=1.31.1", "nginx"),
        "-p",
        folder,
        "-c",
        "nginx.conf",
        "-e",
        "stderr",
    ]
    commands = {"no proxy": (server, direct), "nginx": (peer, nginx), "inferlog proxy": (proxy, ours)}
    ways = {
        name: (port, stack.enter_context(serving(words, port))) for name, (words, port) in commands.items()
    }
    print("| load | way | median, ms | p99, ms | added to the median | added to p99 | its CPU per call, µs |")
    print("| --- " * 7 + "|")
    outcomes = [uvloop.run(compare(ways, path, turns)) for path in _LOADS]
    time.sleep(2)
    sent = f"inferlog_capture_sent_total {2.0 * sum(calls for _, calls in outcomes)}\n"
    if sent.encode() not in urlopen(f"http://127.0.0.1:{monitor}/metrics").read():
        sys.exit("not every call reached Kafka, so the figures are not those of logging")
    return all(met for met, _ in outcomes)


async def middleware(broker: str, topic: str, calls: int) -> bool:
    async def receive() -> Message:
        return {"type": "http.request", "body": REQUEST}

    async def send(_: Message) -> None:
        pass

    headers = [
        (b"host", b"m"),
        (b"content-type", b"application/json"),
        (b"content-length", b"%d" % len(REQUEST)),
    ]
    scope = {"type": "http", "method": "POST", "path": "/predict", "headers": headers}
    client = Client(broker, events_topic=topic)
    wrapped, added = Middleware(app, client, "m"), []
    for _ in range(calls):
        await asyncio.sleep(0.002)
        start = perf_counter()
        await app(scope, receive, send)
        middle = perf_counter()
        await wrapped(scope, receive, send)
        added.append((perf_counter() - middle - (middle - start)) * 1e6)
    if not client.flush(30) or client.stats().sent != 2 * calls:
        sys.exit(f"not every call of the middleware reached Kafka: {client.stats()}")
    (median, p99), thread = np.percentile(added, [50, 99]), sender_seconds() / calls * 1e6
    client.close(0)
    print(
        f"\nThe middleware adds {median:.0f} µs to the median call and {p99:.0f} µs at p99, with 2 ms "
        f"between calls. Its sending thread uses {thread:.0f} µs of CPU per call."
    )
    return bool(median <= MIDDLEWARE_US)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--broker", help="a running broker; by default one is started")
    parser.add_argument("--turns", type=int, default=30)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = arguments.broker or stack.enter_context(Broker(folder / "kafka", free_port())).address
        topic = stack.enter_context(own_topic(broker))
        os.environ["XDG_STATE_HOME"] = str(folder)  # for the spools
        met = {"proxy": proxies(stack, folder, broker, topic, arguments.turns)}
        met["middleware"] = uvloop.run(middleware(broker, topic, arguments.turns * 150))
    verdicts = {name: "met" if good else "missed" for name, good in met.items()}
    print(
        f"\nThe proxy's targets, {MEDIAN_MS['/predict']} ms added to the median call, "
        f"{MEDIAN_MS['/stream']} to a first token and {P99_MS} to p99, are "
        f"{verdicts['proxy']}. The middleware's, {MIDDLEWARE_US} µs at the median, is "
        f"{verdicts['middleware']}."
    )
    sys.exit(not all(met.values()))


if __name__ == "__main__":
    main()
