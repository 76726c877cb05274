"""What the client costs a model server: python -m benchmarks.client [--broker HOST:PORT].

Each call is timed beside a bare orjson.dumps of the same event and a write of it to a file, which is the
least that outlasts a kill. They take turns, so that a busy machine slows both. Pauses between calls leave the
caches cold, as in a server. The "hot" columns repeat one event with no pause. Exits with 1 if a median of
either sort is past the target.
"""

import argparse
import asyncio
import logging
import socket
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import perf_counter_ns
from typing import IO, Any

import numpy as np
import orjson
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from inferlog.pipeline.local.broker import Broker, free_port
from inferlog_client import Client

TARGET = 8
HOT_RUN = 20
Log = Callable[[Client, dict[str, Any]], object]


def make_events(count: int, kind: str) -> list[dict[str, Any]]:
    random = np.random.default_rng(1)
    events = []
    for number in range(count):
        request = {
            "user": f"user-{random.integers(10**6)}",
            "country": "DE",
            "device": "phone",
            "site": f"news-{random.integers(1000)}.example",
            "referrer": None if kind == "None in request" else "search",
            "segments": random.integers(10**4, size=12).tolist(),
            "features": random.random(24).round(4).tolist(),
        }
        scores = random.random((32, 100) if kind == "32x100 array" else (1, 4), dtype=np.float32)
        if kind == "one field":
            request, scores = {"user": request["user"]}, scores[:, :1]
        outputs = {"score": scores if "array" in kind else scores.tolist()}
        event = {"model": "ctr", "id": f"{number:032x}", "time_ms": 1_790_000_000_000 + number}
        events.append(event | {"request": request, "outputs": outputs, "eval_duration_us": 812})
    return events


def log_values(client: Client, event: dict[str, Any]) -> object:
    return client.log_inference("ctr", event["request"], event["outputs"], eval_duration_us=812)


def log_timed(client: Client, event: dict[str, Any]) -> None:
    with client.timed("ctr", event["request"]) as call:
        call.outputs = event["outputs"]


KINDS: dict[str, Log] = {
    "lists": log_values,
    # The hardest case for the ratio: the call's fixed cost, against next to nothing to serialise.
    "one field": log_values,
    "1x4 array": log_values,
    "None in request": log_values,
    "raw body": log_values,
    "timed block": log_timed,
    "32x100 array": log_values,
}


def measure(client: Client, kind: str, calls: int, gap_us: int, file: IO[bytes]) -> tuple[Any, Any]:
    """Microseconds per bare dumps and per call."""
    events, log, option = make_events(200, kind), KINDS[kind], orjson.OPT_SERIALIZE_NUMPY
    given = [e | {"request": orjson.dumps(e["request"])} for e in events] if kind == "raw body" else events
    bare, ours = [], []
    for number in range(calls):
        # Different events, so that neither finds the other's data in the cache.
        event, other = events[number % 200], given[(number + 100) % 200]
        start = perf_counter_ns()
        file.write(orjson.dumps(event, option=option))
        middle = perf_counter_ns()
        log(client, other)
        end = perf_counter_ns()
        bare.append(middle - start)
        ours.append(end - middle)
        while perf_counter_ns() < end + gap_us * 1000:
            pass
    return np.array(bare) / 1000, np.array(ours) / 1000


def measure_hot(client: Client, kind: str, calls: int, file: IO[bytes]) -> tuple[float, float]:
    """Median microseconds per bare dumps and per call, in runs long enough to hide the clock's own cost."""
    [event], log, option = make_events(1, kind), KINDS[kind], orjson.OPT_SERIALIZE_NUMPY
    given = event | {"request": orjson.dumps(event["request"])} if kind == "raw body" else event
    bare, ours = [], []
    for _ in range(max(calls // HOT_RUN, 1)):
        start = perf_counter_ns()
        for _ in range(HOT_RUN):
            file.write(orjson.dumps(event, option=option))
        middle = perf_counter_ns()
        for _ in range(HOT_RUN):
            log(client, given)
        ours.append(perf_counter_ns() - middle)
        bare.append(middle - start)
    return float(np.median(bare)) / HOT_RUN / 1000, float(np.median(ours)) / HOT_RUN / 1000


def sender_seconds() -> float:
    ours = [thread.ident for thread in threading.enumerate() if thread.name.startswith("inferlog-client")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in ours if ident)


def run_case(state: str, kind: str, address: str, topic: str, calls: int, compression: str) -> float:
    large, full = kind == "32x100 array", state == "down, queue full"
    calls, gap_us = (calls // 20, 2000) if large else (calls, 100)
    # With the broker down the queue must hold the whole run, or the figure would be that of dropping.
    room = 2**16 if full else (2 * calls + 300) * 2**15
    spool = tempfile.TemporaryDirectory()
    file = open(f"{spool.name}/bare", "wb", buffering=0)  # noqa: SIM115
    client = Client(
        address, events_topic=topic, spool=spool.name, max_spool_bytes=room, compression=compression
    )
    measure(client, kind, 200, 0, file)
    if state == "up" and not client.flush(30):
        sys.exit(f"nothing reached the broker at {address}")
    before, cpu, start = client.stats(), sender_seconds(), time.monotonic()
    bare, ours = measure(client, kind, calls, gap_us, file)
    client.flush(60 if state == "up" else 0)
    after, cpu, seconds = client.stats(), sender_seconds() - cpu, time.monotonic() - start
    hot_bare, hot = measure_hot(client, kind, calls, file)
    if not full and any(client.stats().dropped.values()):
        sys.exit(f"{state}, {kind}: messages were dropped: {client.stats()}")
    client.close(0)
    file.close()
    spool.cleanup()
    accepted = after.sent + after.queued - before.sent - before.queued
    if accepted != (0 if full else calls) or (state == "up" and after.queued):
        sys.exit(f"{state}, {kind}: the queue was not in the state that this row is for: {after}")
    (bare_median, bare_p99), (median, p99) = np.percentile(bare, [50, 99]), np.percentile(ours, [50, 99])
    print(
        f"| {state} | {kind} | {accepted / calls:.0%} | {bare_median:.1f} | {median:.1f} "
        f"| {median / bare_median:.1f} | {bare_p99:.1f} | {p99:.1f} | {p99 / bare_p99:.1f} "
        f"| {hot_bare:.2f} | {hot:.1f} | {hot / hot_bare:.1f} "
        f"| {cpu / calls * 1e6:.1f} | {cpu / seconds:.1%} |",
        flush=True,
    )
    return max(float(median / bare_median), hot / hot_bare)


@contextmanager
def own_topic(address: str) -> Iterator[str]:
    async def run(call: Callable[[Any], Any]) -> None:
        admin = AIOKafkaAdminClient(bootstrap_servers=address)
        try:
            await admin.start()
            await call(admin)
        finally:
            await admin.close()

    name = f"client-benchmark-{uuid.uuid4().hex[:8]}"
    asyncio.run(run(lambda admin: admin.create_topics([NewTopic(name, 4, 1)])))
    try:
        yield name
    finally:
        asyncio.run(run(lambda admin: admin.delete_topics([name])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--broker", help="a running broker; by default one is started")
    parser.add_argument("--calls", type=int, default=20_000)
    parser.add_argument("--compression", default="gzip", choices=["gzip", "lz4", "snappy", "zstd"])
    arguments = parser.parse_args()
    logging.getLogger("inferlog_client").setLevel(logging.ERROR)
    with ExitStack() as stack:
        address = arguments.broker
        if address is None:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            address = stack.enter_context(Broker(folder, free_port())).address
        topic = stack.enter_context(own_topic(address))
        # Bound and not listening: it refuses connections, and nothing else can take the port.
        dead = stack.enter_context(socket.socket())
        dead.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{dead.getsockname()[1]}"
        cases = [("up", kind, address) for kind in KINDS] + [("down", kind, nowhere) for kind in KINDS]
        cases.append(("down, queue full", "lists", nowhere))
        print(
            f"The `lists` event has {len(orjson.dumps(make_events(1, 'lists')[0]))} bytes. Times are in µs.\n"
        )
        print(
            "| broker | event | accepted | dumps | call | ratio | dumps p99 | call p99 | p99 ratio ", end=""
        )
        print("| hot dumps | hot call | hot ratio | sender CPU per call | sender's share of a core |")
        print("| --- " * 14 + "|")
        worst = max(run_case(*case, topic, arguments.calls, arguments.compression) for case in cases)
    print(f"\nThe worst median is {worst:.1f} times a bare dumps and write; the target is under {TARGET}.")
    sys.exit(worst >= TARGET)


if __name__ == "__main__":
    main()
