"""Three workers on real Kafka and MinIO, under load, through one fault after another."""

import itertools
import random
import signal
import time

from inferlog.pipeline.local.broker import Broker, free_port
from tests.chaos.load import Load, count, listing
from tests.e2e.harness import Rig, wait_until
from tests.servers import Minio

FAULTS = (
    "kill",
    "freeze",
    "leave",
    "store_outage",
    "join",
    "broker_restart",
    "freeze",
    "kill",
    "freeze",
    "leave",
)


class Fleet:
    def __init__(self, rig, broker, minio, load, seed):
        self._rig, self._broker, self._minio, self._load = rig, broker, minio, load
        self._random = random.Random(seed)
        self.workers = [rig.worker() for _ in range(3)]

    def wait_working(self):
        for worker in self.workers:
            before = worker.wait_ready().metric("records_read_total")
            wait_until(lambda w=worker, before=before: w.metric("records_read_total") > before)
        time.sleep(self._random.random())

    def _take_one(self):
        return self.workers.pop(self._random.randrange(len(self.workers)))

    def kill(self):
        self._take_one().kill()
        self.workers.append(self._rig.worker())

    def freeze(self):
        """Past the session time-out, and until the others have committed over its partitions."""
        zombie = self._take_one()
        wait_until(lambda: zombie.metric("buffer_bytes"))
        zombie.process.send_signal(signal.SIGSTOP)
        other = self.workers[0]
        for name, more in (("rebalances_total", 2), ("commit_seconds_count", 8)):
            goal = other.metric(name) + more
            wait_until(lambda name=name, goal=goal: other.metric(name) >= goal)
        zombie.process.send_signal(signal.SIGCONT)
        self.workers.append(zombie)

    def leave(self):
        leaver = self._take_one()
        assert leaver.stop() == 0, leaver.log
        if len(self.workers) < 3:
            self.workers.append(self._rig.worker())

    def join(self):
        self.workers.append(self._rig.worker())

    def broker_restart(self):
        with self._load.sending:  # a failed send would leave it open what Kafka holds
            self._broker.stop()
            self._broker.start()

    def store_outage(self):
        self._minio.stop()
        time.sleep(4)
        self._minio.start()


def run_chaos(folder, records, faults, seed=0):
    """The count, and how often a worker was fenced."""
    with (
        Broker(folder / "kafka", free_port()) as broker,
        Minio(folder / "minio") as minio,
        Rig(broker.address, folder, partitions=4) as rig,
        Load(rig, pause=0.2) as load,
    ):
        rig.use_s3(minio)
        rig.settings["kafka"]["session_timeout"] = 3
        rig.settings["logs"]["max_age"] = rig.settings["training"]["max_age"] = 2
        fleet, seen = Fleet(rig, broker, minio, load, seed), set()
        for number, fault in enumerate(itertools.islice(itertools.cycle(FAULTS), faults), 1):
            fleet.wait_working()
            print(f"fault {number} of {faults}, after {load.sent:,} records: {fault}", flush=True)
            getattr(fleet, fault)()
            seen |= listing(rig)
        fleet.wait_working()
        load.goal, load.pause = records, 0
        load.join()
        assert load.sent >= records
        assert [worker.stop() for worker in fleet.workers] == [0] * len(fleet.workers)
        rig.drain()
        print(rig.cli("verify", rig.store).stdout, end="")
        result = count(rig, load.sent, seen), sum(worker.log.count("fenced") for worker in rig.workers)
        rig.workers.clear()  # all have ended, and their logs are of interest only after a failure
        return result


def passed(result, fencings):
    return fencings > 0 and not (
        result.lost or result.doubled or result.partial_files or result.changed_files
    )
