"""Starts a capture source as a user would, and reads back the halves that it has put on the topic."""

import asyncio
import base64
import json
import socket
from contextlib import contextmanager
from pathlib import Path

from aiokafka import AIOKafkaConsumer

from inferlog.pipeline.local.broker import free_port
from inferlog.schemas.messages.half import decode_half, is_half
from tests.e2e.harness import COMMAND, Worker, wait_until


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def capture_source(rig, *arguments):
    """A process like a worker's, with its log and metrics, and the `url` that it serves."""
    port = free_port()
    command = [*COMMAND, *map(str, arguments), "--port", str(port), "--config", rig.config()]
    running = Worker(command, rig.folder / f"source-{port}.log")
    running.url, running.own_port = f"http://127.0.0.1:{port}", port
    try:
        wait_until(lambda: running.process.poll() is not None or is_open(port))
        assert running.process.poll() is None
        yield running
        assert "Traceback" not in running.log
    finally:
        running.kill()
        print(running.log)


def records_on(rig, topic=None):
    async def read():
        options = {
            "auto_offset_reset": "earliest",
            "fetch_max_wait_ms": 10,
            "isolation_level": "read_committed",
        }
        async with AIOKafkaConsumer(
            topic or rig.events, bootstrap_servers=rig.address, **options
        ) as consumer:
            records = []
            for partition, end in (await consumer.end_offsets(list(consumer.assignment()))).items():
                while await consumer.position(partition) < end:
                    records += (await consumer.getmany(partition, timeout_ms=100)).get(partition, [])
            return records

    return asyncio.run(read())


def halves_on(rig):
    """Each key must be on one partition only."""
    records = [record for record in records_on(rig) if is_half(record.headers)]
    assert len({record.key for record in records}) == len({(r.key, r.partition) for r in records})
    return [decode_half(record.headers, record.value) for record in records]


def captured(server):
    """The cases that were recorded from a real server."""
    path = Path(__file__).parents[1] / "vectors" / "wire" / f"{server}.jsonl"
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def value_of(message, member="value_b64"):
    return message[member] and base64.b64decode(message[member])
