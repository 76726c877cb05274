"""Runs the real command against real Kafka, and reads its files back without the product's readers."""

import asyncio
import gzip
import json
import struct
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from urllib.request import urlopen

import fsspec
import tomli_w
import zstandard
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from inferlog.client.halves import half
from inferlog.pipeline.local.broker import free_port
from inferlog.schemas.files.record_pb2 import Record

COMMAND = [sys.executable, "-m", "inferlog"]


def wait_until(condition, seconds=90, despite=()):
    deadline = time.monotonic() + seconds
    while True:
        with suppress(despite):
            if result := condition():
                return result
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)


def event(number, model="ctr", **fields):
    usual = {"model": model, "id": f"e{number}", "request": {"n": number}, "outputs": {"y": [[0.5]]}}
    return json.dumps(usual | fields).encode()


def example(number, dataset="digits", **fields):
    usual = {"dataset": dataset, "id": f"x{number}", "features": [number, 1], "label": number % 2}
    return json.dumps(usual | fields).encode()


def request(number, key=None, body=None, **facts):
    return _half(False, number, key, json.dumps({"n": number}).encode() if body is None else body, facts)


def response(number, key=None, body=None, **facts):
    return _half(True, number, key, json.dumps({"y": number}).encode() if body is None else body, facts)


def _half(is_response, number, key, body, facts):
    usual = {"model": "captured", "id": f"c{number}", "time_us": 1_769_900_000_000_000 + number}
    return half(is_response, key or b"k%d" % number, usual | facts, b"application/json", body)


def parse_lines(path, data):
    if path.endswith(".gz"):
        data = gzip.decompress(data)
    elif path.endswith(".zst"):
        data = zstandard.ZstdDecompressor().decompressobj(read_across_frames=True).decompress(data)
    assert data.endswith(b"\n"), f"{path} is cut"
    return [json.loads(line) for line in data.split(b"\n")[:-1]]


def parse_records(path, data):
    records, at = [], 0
    while at < len(data):
        magic, size = struct.unpack_from("<II", data, at)
        assert magic == 0xCED7230A, f"{path} is damaged"
        records.append(Record.FromString(data[at + 8 : at + 8 + size]))
        at += 8 + size + -size % 4
    assert at == len(data) and records, f"{path} is cut"
    return records


class Worker:
    """A worker's process, its log and its HTTP port."""

    def __init__(self, arguments, log):
        self.port, self._log = free_port(), log
        with log.open("wb") as file:
            self.process = subprocess.Popen([*arguments, "--http-port", str(self.port)], stderr=file)

    @property
    def log(self):
        return self._log.read_text()

    def metric(self, name):
        """The sum over all labels; 0 while the worker doesn't answer."""
        try:
            with urlopen(f"http://127.0.0.1:{self.port}/metrics", timeout=5) as reply:
                lines = reply.read().decode().splitlines()
        except OSError:
            return 0
        starts = (f"inferlog_{name}{{", f"inferlog_{name} ")
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(starts))

    def wait_ready(self):
        wait_until(lambda: self.process.poll() is not None or self.metric("ready"))
        assert self.process.poll() is None, self.log
        return self

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Rig:
    """Topics, a group and a store of one test's own. `settings` is written out for each command."""

    def __init__(self, address, folder, partitions=2, replicas=1):
        self.address, self.folder, self._partitions = address, folder, partitions
        self._replicas = replicas
        name = uuid.uuid4().hex[:8]
        self.events, self.examples = f"events-{name}", f"examples-{name}"
        self.labels = f"labels-{name}"  # made only by the tests that need it
        self.store, self.fs = str(folder / "store"), fsspec.filesystem("file")
        self.workers = []
        self.settings = {
            "broker": address,
            "group": f"group-{name}",
            "kafka": {"session_timeout": 6},
            "logs": {"topics": [self.events]},
            "training": {"topics": [self.examples]},
            "labels": {"topics": [self.labels]},
        }

    def __enter__(self):
        self.create_topic(self.events)
        self.create_topic(self.examples)
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.kill()
            print(worker.log)
        self.admin(lambda admin: admin.delete_topics([self.events, self.examples]))

    def use_s3(self, server):
        self.store, self.fs = server.new_bucket() + "/store", server.fs
        self.settings["storage"] = {"endpoint_url": server.endpoint}

    def admin(self, call):
        async def run():
            admin = AIOKafkaAdminClient(bootstrap_servers=self.address, request_timeout_ms=15_000)
            try:
                await admin.start()
                return await call(admin)
            finally:
                await admin.close()

        return asyncio.run(run())

    def create_topic(self, name, partitions=None, configs=None):
        async def create(admin):
            topic = NewTopic(name, partitions or self._partitions, self._replicas, topic_configs=configs)
            await admin.create_topics([topic])
            return name in await admin.list_topics()

        wait_until(lambda: self.admin(create))

    def send(self, topic, values, partition=None, key=None, headers=None, **producer_options):
        async def run():
            options = {"enable_idempotence": True, "max_request_size": 2**26, "linger_ms": 5}
            async with AIOKafkaProducer(bootstrap_servers=self.address, **options | producer_options) as p:
                await asyncio.gather(
                    *[await p.send(topic, value, key, partition, headers=headers) for value in values]
                )

        asyncio.run(run())

    def send_halves(self, halves, partition=None, timestamp_ms=None):
        async def run():
            options = {"enable_idempotence": True, "max_request_size": 2**26, "linger_ms": 5}
            async with AIOKafkaProducer(bootstrap_servers=self.address, **options) as p:
                await asyncio.gather(
                    *[
                        await p.send(self.events, h.value, h.key, partition, timestamp_ms, h.headers)
                        for h in halves
                    ]
                )

        asyncio.run(run())

    def config(self):
        path = self.folder / f"settings-{uuid.uuid4().hex[:8]}.toml"
        path.write_text(tomli_w.dumps({"store": self.store} | self.settings))
        return str(path)

    def cli(self, *arguments, status=0, stdin=None):
        """Run a command with these settings, and check its exit status."""
        command = [*COMMAND, *map(str, arguments), "--config", self.config()]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=240)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done

    def drain(self, *arguments, status=0):
        return self.cli("worker", "--drain", *arguments, status=status)

    def worker(self, *arguments, command=COMMAND):
        log = self.folder / f"worker-{len(self.workers)}.log"
        self.workers.append(Worker([*command, "worker", "--config", self.config(), *arguments], log))
        return self.workers[-1]

    def paths(self, folder=""):
        root = self.fs._strip_protocol(self.store)
        found = self.fs.find(f"{root}/{folder}", detail=True)
        return sorted(path[len(root) + 1 :] for path, info in found.items() if info["type"] != "directory")

    def read(self, path):
        return self.fs.cat_file(f"{self.store}/{path}")

    def lines(self, folder="logs"):
        return [line for path in self.paths(folder) for line in parse_lines(path, self.read(path))]

    def numbers(self):
        return sorted(line["n"] for line in self.lines())

    def dead_letters(self):
        return self.lines("dead-letters")

    def records(self, folder="training"):
        return [record for path in self.paths(folder) for record in parse_records(path, self.read(path))]
