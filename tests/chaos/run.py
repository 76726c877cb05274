"""Three workers on real Kafka and MinIO, under load, through one fault after another."""

import itertools
import json
import random
import signal
import time

from inferlog.pipeline.local.broker import Broker, free_port
from tests.chaos.load import Load, count, listing
from tests.cluster import Cluster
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
CLUSTER_FAULTS = (*FAULTS[:7], "broker_freeze", "unclean_election", "leave")


class Fleet:
    def __init__(self, rig, broker, minio, load, seed):
        self._rig, self._broker, self._minio, self._load = rig, broker, minio, load
        self._random = random.Random(seed)
        self.workers = [rig.worker() for _ in range(3)]

    def wait_working(self):
        for worker in self.workers:
            before = worker.wait_ready().metric("records_read_total")
            wait_until(lambda w=worker, before=before: w.metric("records_read_total") > before, 300)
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
            wait_until(lambda name=name, goal=goal: other.metric(name) >= goal, 300)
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

    def broker_freeze(self):
        """Until the workers have committed all that came after Kafka's failover."""
        with self._load.sending, self._broker.frozen(self._rig, self._random.randrange(3)):
            self._send_and_commit()

    def unclean_election(self):
        """Kafka loses records that are committed, and gives their offsets to new ones."""
        with self._load.sending:
            self._broker.lose(self._rig, lambda: self._send_and_commit(calls=False), self._load.send)

    def _send_and_commit(self, calls=True):
        self._load.send(calls)
        arguments = "status", self._rig.store, "--since", "1s", "--json", "--broker", self._rig.address

        def committed():
            lags = json.loads(self._rig.cli(*arguments).stdout)["lag"]
            return not any(lag["behind"] for lag in lags)

        wait_until(committed, 300)

    def store_outage(self):
        self._minio.stop()
        time.sleep(4)
        self._minio.start()


def run_chaos(folder, records, faults, seed=0, brokers=1, pause=0.2):
    """The count, and how often a worker was fenced. `pause` is the seconds between chunks of the load."""
    kinds = CLUSTER_FAULTS if brokers > 1 else FAULTS
    with (
        Cluster(folder / "kafka") if brokers > 1 else Broker(folder / "kafka", free_port()) as broker,
        Minio(folder / "minio") as minio,
        Rig(broker.address, folder, partitions=4, replicas=brokers) as rig,
        Load(rig, pause) as load,
    ):
        rig.use_s3(minio)
        rig.settings["kafka"]["session_timeout"] = 3
        rig.settings["logs"]["max_age"] = rig.settings["training"]["max_age"] = 2
        rig.settings["logs"]["pair_timeout"] = 3600
        fleet, seen = Fleet(rig, broker, minio, load, seed), set()
        for number, fault in enumerate(itertools.islice(itertools.cycle(kinds), faults), 1):
            fleet.wait_working()
            print(f"fault {number} of {faults}, after {load.sent:,} records: {fault}", flush=True)
            getattr(fleet, fault)()
            if not number % max(1, faults // 10):  # a listing takes longer than a fault once files are many
                seen |= listing(rig)
        fleet.wait_working()
        load.goal, load.pause = records, 0
        load.join()
        assert load.sent >= records
        assert [worker.stop() for worker in fleet.workers] == [0] * len(fleet.workers)
        rig.drain()
        report = json.loads(rig.cli("verify", rig.store, "--json").stdout)
        print({name: value for name, value in report.items() if isinstance(value, int)})
        print(f"truncated partitions: {len(report['events'])}")
        assert bool(report["events"]) == ("unclean_election" in kinds[:faults]) and not report["waiting"]
        result = count(rig, load.sent, seen), sum(worker.log.count("fenced") for worker in rig.workers)
        rig.workers.clear()  # all have ended, and their logs are of interest only after a failure
        return result


def passed(result, fencings):
    return fencings > 0 and not (
        result.lost or result.doubled or result.partial_files or result.changed_files
    )
