"""Real HTTP calls through two proxies, the middleware and the client, which all share one spool folder.

The store is then checked against the ids that the callers were given.
"""

import asyncio
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from aiokafka.admin import NewPartitions

from inferlog.pipeline.local.broker import Broker, free_port
from tests.chaos.run import Fleet
from tests.e2e.capture import is_open
from tests.e2e.harness import COMMAND, Rig, parse_lines, wait_until
from tests.servers import Minio

# "stall" freezes Kafka and kills senders meanwhile. "long_stall" outlasts the two minutes after which a
# sender gives up its producer.
FAULTS = (
    *("kill_sender", "stall", "add_partition", "kill", "kill_sender", "store_outage", "broker_restart"),
    *("kill_sender", "freeze", "long_stall", "freeze_sender", "kill_sender", "leave", "stall", "kill_sender"),
    *("add_partition", "kill", "kill_sender", "freeze", "stall", "kill_sender", "store_outage"),
    *("freeze_sender", "kill_sender", "leave"),
)
_CONNECTIONS = 4  # to each sender


class Sender:
    """A process that can be killed and started again on its port."""

    def __init__(self, rig, way, upstream=None):
        self.port, self._log = free_port(), rig.folder / "senders.log"
        self._environment = os.environ | {"WAY": way, "BROKER": rig.address, "TOPIC": rig.events}
        self._environment["XDG_STATE_HOME"] = str(rig.folder / "state")
        self._command = [sys.executable, "-m", "uvicorn", "tests.chaos.server:app", "--lifespan", "off"]
        self._command += ["--log-level", "warning"]
        if upstream:
            self._command = [*COMMAND, "proxy", "--model", "m", "--config", rig.config()]
            self._command += ["--upstream", f"http://127.0.0.1:{upstream.port}"]

    def __enter__(self):
        with self._log.open("ab") as log:
            command, root = [*self._command, "--port", str(self.port)], Path(__file__).parents[2]
            self.process = subprocess.Popen(command, env=self._environment, cwd=root, stderr=log)
        wait_until(lambda: is_open(self.port))
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


class Callers(threading.Thread):
    """Each call has a number of its own, and one in 1,000 has 200 kB. A call that fails is not made again."""

    def __init__(self, senders, per_second):
        super().__init__(daemon=True)
        self._ports = [sender.port for sender in senders] * _CONNECTIONS
        self.pause, self.goal = len(self._ports) / per_second, float("inf")
        self.made, self.answered = 0, {}  # the number of each call, by the id that its caller was given

    def run(self):
        async def call_all():
            async with aiohttp.ClientSession() as session:
                await asyncio.gather(*(self._call(session, port) for port in self._ports))

        asyncio.run(call_all())

    async def _call(self, session, port):
        while len(self.answered) < self.goal:
            number, self.made, due = self.made, self.made + 1, time.monotonic() + self.pause
            request = {"n": number, "text": "word " * (40_000 if number % 1000 == 1 else 20)}
            with suppress(aiohttp.ClientError):
                async with session.post(f"http://127.0.0.1:{port}/predict", json=request) as reply:
                    if await reply.read() == b'{"y": %d}' % number:
                        self.answered[reply.headers["x-inferlog-id"]] = number
                        await asyncio.sleep(due - time.monotonic())
                        continue
            await asyncio.sleep(0.05)


class FleetWithSenders(Fleet):
    def __init__(self, rig, broker, minio, senders, seed):
        super().__init__(rig, broker, minio, None, seed)
        self._senders, self._partitions = senders, 4
        self._turns = itertools.cycle(senders)

    def kill_sender(self):
        (sender := next(self._turns)).__exit__()
        sender.__enter__()

    def freeze_sender(self):
        process = self._random.choice(self._senders).process
        process.send_signal(signal.SIGSTOP)
        time.sleep(4)
        process.send_signal(signal.SIGCONT)

    def stall(self, seconds=3):
        """Kafka stores what it had received once it wakes, which the new senders send again."""
        self._broker._process.send_signal(signal.SIGSTOP)
        try:
            time.sleep(seconds)
            for _ in range(2):
                self.kill_sender()
        finally:
            self._broker._process.send_signal(signal.SIGCONT)

    def long_stall(self):
        self.stall(130)

    def add_partition(self):
        self._partitions += 1
        growth = {self._rig.events: NewPartitions(self._partitions)}
        self._rig.admin(lambda admin: admin.create_partitions(growth))

    def broker_restart(self):
        self._broker.stop()
        self._broker.start()


@dataclass
class Count:
    answered: int
    lost: int  # answered, and not in the store as it was answered
    doubled: int
    unanswered: int
    unanswered_in_store: int


def count(lines, answered, made):
    """`lines` are in the envelope layout."""
    numbers, whole = Counter(), 0
    for line in lines:
        numbers[number := line["request"]["n"]] += 1
        is_whole = answered.get(line["id"]) == number == line["outputs"].get("y") and "error" not in line
        whole += is_whole and numbers[number] == 1
    others = len(numbers.keys() - answered.values())
    doubled = numbers.total() - len(numbers)
    return Count(len(answered), len(answered) - whole, doubled, made - len(answered), others)


def run_callers(folder, calls, faults, seed=0, on_minio=True, per_second=300):
    """The count, and the report of `verify`."""
    with ExitStack() as stack:
        broker = stack.enter_context(Broker(folder / "kafka", free_port()))
        rig = stack.enter_context(Rig(broker.address, folder, partitions=4))
        if minio := on_minio and stack.enter_context(Minio(folder / "minio")):
            rig.use_s3(minio)
        rig.settings["kafka"]["session_timeout"] = 3
        rig.settings["logs"]["max_age"] = 2
        rig.settings["models"] = {"m": {"layout": "envelope"}}
        upstream = stack.enter_context(Sender(rig, "proxy"))
        ways = [("proxy", upstream), ("client", None), ("proxy", upstream), ("middleware", None)]
        senders = [stack.enter_context(Sender(rig, *way)) for way in ways]
        (callers := Callers(senders, per_second)).start()
        stack.callback(setattr, callers, "goal", 0)
        fleet = FleetWithSenders(rig, broker, minio, senders, seed)
        kinds = [kind if on_minio or kind != "store_outage" else "kill" for kind in FAULTS]
        for number, fault in enumerate(itertools.islice(itertools.cycle(kinds), faults), 1):
            fleet.wait_working()
            print(f"fault {number} of {faults}, after {len(callers.answered):,} calls: {fault}", flush=True)
            getattr(fleet, fault)()
        fleet.wait_working()
        callers.goal, callers.pause = calls, 0
        callers.join()
        assert len(callers.answered) >= calls
        wait_until(lambda: not list((folder / "state").rglob("*.log")), 300)
        assert [worker.stop() for worker in fleet.workers] == [0] * len(fleet.workers)
        rig.drain()
        report = json.loads(rig.cli("verify", rig.store, "--json").stdout)
        lines = (line for path in rig.paths("logs") for line in parse_lines(path, rig.read(path)))
        result = count(lines, callers.answered, callers.made)
        rig.workers.clear()  # all have ended, and their logs are of interest only after a failure
        return result, report
