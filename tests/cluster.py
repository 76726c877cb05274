"""Three real brokers with replication, and a controller of their own that no fault touches."""

import signal
import uuid
from contextlib import contextmanager

from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from inferlog.pipeline.local.broker import Broker, free_port
from tests.e2e.harness import wait_until


class Cluster:
    def __init__(self, folder):
        self._id, port = uuid.uuid4().hex[:22], free_port()
        shared = {
            "controller.quorum.voters": f"9@127.0.0.1:{port}",
            "broker.session.timeout.ms": 6000,
            "broker.heartbeat.interval.ms": 1000,
            "offsets.topic.replication.factor": 3,
        }
        own = {"node.id": 9, "process.roles": "controller", "listeners": f"CONTROLLER://127.0.0.1:{port}"}
        self._controller, self.nodes = Broker(folder / "controller", port, properties=shared | own), []
        for node in range(3):
            port = free_port()
            own = {"node.id": node, "process.roles": "broker", "listeners": f"PLAINTEXT://127.0.0.1:{port}"}
            self.nodes.append(Broker(folder / str(node), port, properties=shared | own))
        self.address = ",".join(node.address for node in self.nodes)

    def __enter__(self):
        try:
            for node in (self._controller, *self.nodes):
                node.launch(self._id)
            for node in self.nodes:
                node.wait_for_port()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in (*self.nodes, self._controller):
            self._kill(node)

    def stop(self):
        """One broker, each in its turn."""
        self.nodes.append(self.nodes.pop(0))
        self.nodes[0].stop()

    def start(self):
        self.nodes[0].launch()
        self.nodes[0].wait_for_port()

    @contextmanager
    def frozen(self, rig, *places):
        """From Kafka's failover on. Meanwhile the rig talks only to the others."""
        self._wait_in_sync(rig, 3)
        nodes = [self.nodes[place] for place in places]
        rig.address = ",".join(node.address for node in self.nodes if node not in nodes)
        self._signal(nodes, signal.SIGSTOP)
        try:
            self._wait_in_sync(rig, 3 - len(nodes))
            yield
        finally:
            self._signal(nodes, signal.SIGCONT)
            rig.address = self.address
        self._wait_in_sync(rig, 3)

    def lose(self, rig, before, after):
        """What `before` sends reaches one broker alone, which dies. Another leads when `after` sends."""
        self._wait_in_sync(rig, 3)
        rig.address = self.nodes[0].address
        self._signal(self.nodes[1:], signal.SIGSTOP)
        self._wait_in_sync(rig, 1)
        self._allow_unclean(rig, "true")
        before()
        self._kill(self.nodes[0])
        self._signal(self.nodes[1:], signal.SIGCONT)
        rig.address = ",".join(node.address for node in self.nodes[1:])
        self._wait_in_sync(rig, 2)
        self._allow_unclean(rig, "false")
        after()
        self.start()
        rig.address = self.address
        self._wait_in_sync(rig, 3)

    def partitions(self, rig):
        topics = rig.admin(lambda admin: admin.describe_topics([rig.events, rig.examples]))
        return [{"topic": topic["topic"], **one} for topic in topics for one in topic["partitions"]]

    def _wait_in_sync(self, rig, count):
        def in_sync():
            found = self.partitions(rig)
            return found and all(len(one["isr"]) == count and one["leader"] >= 0 for one in found)

        wait_until(in_sync, 180, despite=Exception)

    def _allow_unclean(self, rig, value):
        configs = {"unclean.leader.election.enable": value}
        for topic in (rig.events, rig.examples):
            rig.admin(
                lambda admin, t=topic: admin.alter_configs(
                    [ConfigResource(ConfigResourceType.TOPIC, t, configs)]
                )
            )

    @staticmethod
    def _signal(nodes, number):
        for node in nodes:
            node._process.send_signal(number)

    @staticmethod
    def _kill(node):
        if node._process:
            node._process.kill()
            node._process.wait()
