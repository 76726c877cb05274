"""The worker's rate on captured calls: python -m benchmarks.pairing [--broker HOST:PORT].

The same calls go to one topic as events and to another as halves, with 20 calls under way at any time. Fresh
workers drain the two in turns. Exits with 1 if the target is missed.
"""

import argparse
import gzip
import statistics
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from random import Random

import orjson

from benchmarks.client import own_topic
from benchmarks.usage import measure
from benchmarks.workloads import single_call
from inferlog.client.halves import half, partition_of
from inferlog.pipeline.kafka.send import Message, send_all
from inferlog.pipeline.local.broker import Broker, free_port
from inferlog.pipeline.settings import Settings

TARGET = 1 / 3
_UNDER_WAY, _POOL, _PARTITIONS = 20, 20_000, 4


def _json(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def messages(calls: int, as_halves: bool) -> Iterator[Message]:
    rng = Random(0)
    pool = [single_call(rng, number) for number in range(min(calls, _POOL))]
    for number in range(calls + _UNDER_WAY):
        if not as_halves:
            if number < calls:
                yield Message("", _json(pool[number % _POOL]), partition=number % _PARTITIONS)
            continue
        for is_response, its in ((False, number), (True, number - _UNDER_WAY)):
            if 0 <= its < calls:
                call, key = pool[its % _POOL], b"%032x" % its
                facts = {
                    "model": "ctr",
                    "id": call["id"],
                    "route": "/predict",
                    "time_us": call["time_ms"] * 1000,
                }
                if is_response:
                    facts |= {"status": 200, "duration_us": call["eval_duration_us"]}
                body = _json(call["outputs" if is_response else "request"])
                headers = half(is_response, key, facts, b"application/json", body).headers
                yield Message("", body, key, partition_of(key, _PARTITIONS), headers=headers)


def cpu_seconds(broker: str, topic: str, layout: str, calls: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = f'broker = "{broker}"\ngroup = "g{uuid.uuid4().hex}"\nlogs.topics = ["{topic}"]\n'
        (folder / "inferlog.toml").write_text(f'{settings}models.ctr.layout = "{layout}"')
        command = [
            sys.executable,
            "-m",
            "benchmarks.contenders.worker",
            "worker",
            "--drain",
            "--agent",
            "logs",
        ]
        used = measure([[*command, "--config", "inferlog.toml", "--store", "store"]], folder)
        texts = [gzip.decompress(path.read_bytes()) for path in folder.glob("store/logs/**/*.gz")]
    if any(sum(text.count(mark) for text in texts) != calls for mark in (b"\n", b'"user_id"', b'"score"')):
        sys.exit(f"the worker did not write one whole line for each call of {topic}")
    return used.cpu_seconds[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--broker", help="a running broker; by default one is started")
    parser.add_argument("--calls", type=int, default=300_000)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    calls = arguments.calls
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = arguments.broker or stack.enter_context(Broker(folder, free_port())).address
        events, halves, few = (stack.enter_context(own_topic(broker)) for _ in range(3))
        for topic, count in ((events, calls), (halves, calls), (few, _PARTITIONS)):
            send_all(Settings(broker=broker), topic, messages(count, topic == halves))
        # A start costs both the same, and would draw their ratio towards 1.
        start = cpu_seconds(broker, few, "mly", _PARTITIONS)
        cases = {
            "events, mly layout": (events, "mly"),
            "events, envelope": (events, "envelope"),
            "halves, envelope": (halves, "envelope"),
        }
        runs = [
            [calls / (cpu_seconds(broker, *case, calls) - start) for case in cases.values()]
            for _ in range(arguments.runs)
        ]
    rates = [statistics.median(column) for column in zip(*runs, strict=True)]
    print("| calls arrive as | calls per CPU second | halves reach this share of it |\n| --- | --- | --- |")
    for name, rate in zip(cases, rates, strict=True):
        print(f"| {name} | {rate:,.0f} | {rates[-1] / rate:.0%} |")
    met = rates[-1] / rates[0] >= TARGET
    print(f"\nThe target, a third of the rate for events in the mly layout, is {'met' if met else 'missed'}.")
    sys.exit(not met)


if __name__ == "__main__":
    main()
