"""The compose file's own commands and environments, run as local processes.

Only what a container would keep apart is replaced: addresses, paths, and the names of topics and groups.
"""

import json
import math
import os
import signal
import subprocess
import sys
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
import yaml

from inferlog.pipeline.local.broker import free_port
from tests.e2e.harness import wait_until
from tests.servers import Seaweed, program

DEPLOY = Path(__file__).parents[2] / "deploy"
ENTRYPOINT = json.loads((DEPLOY / "Dockerfile").read_text().partition("\nENTRYPOINT ")[2].splitlines()[0])
PANELS = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())["panels"]
QUERIES = [
    target["expr"].replace("$__rate_interval", "1m") for panel in PANELS for target in panel["targets"]
]


class ComposedSeaweed(Seaweed):
    def __init__(self, data, service):
        super().__init__(data, service["environment"])
        self._flags = [flag.replace("0.0.0.0", "127.0.0.1") for flag in service["command"][1:]]

    def command(self):
        weed, server, *local = super().command()
        return [weed, server, *(flag for flag in local if flag != "-s3"), *self._flags]


class Stack(ExitStack):
    def __init__(self, services, folder, broker, endpoint):
        super().__init__()
        self._services, self._folder, name = services, folder, uuid.uuid4().hex[:8]
        self._places = {
            "kafka:29092": broker,
            "http://seaweedfs:8333": endpoint,
            "0.0.0.0": "127.0.0.1",
            "/deploy/": f"{DEPLOY}/",
        }
        self._own = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
            "INFERLOG_GROUP": name,
            "INFERLOG_LOGS__TOPICS": f'["events-{name}"]',
            "INFERLOG_TRAINING__TOPICS": f'["examples-{name}"]',
            "INFERLOG_LABELS__TOPICS": f'["labels-{name}"]',
        }

    def start(self, name, command=None, port=9464):
        def local(text):
            for inside, outside in ({"9464": str(port)} | self._places).items():
                text = text.replace(inside, outside)
            return text

        service = self._services[name]
        command = command or [*(service["entrypoint"] or ENTRYPOINT), *(service["command"] or ())]
        environment = {key: local(value) for key, value in service["environment"].items()} | self._own
        # A changed host name must fail here, not be looked up.
        assert environment["INFERLOG_BROKER"].startswith("127.0.0.1:")
        assert environment["INFERLOG_STORAGE__ENDPOINT_URL"].startswith("http://127.0.0.1:")
        return self.spawn(list(map(local, command)), environment)

    def spawn(self, command, environment=None):
        process = subprocess.Popen(command, cwd=self._folder, env=environment, start_new_session=True)
        self.callback(self.kill, process)
        return process

    @staticmethod
    def kill(process):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # a shell's pipeline too
            process.wait()


def start_prometheus(stack, folder, worker_ports, worker):
    config = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())
    (job,) = config["scrape_configs"]
    (discovery,) = job.pop("dns_sd_configs")
    assert (discovery["names"], str(discovery["port"])) == (["worker"], worker["INFERLOG_HTTP_PORT"])
    job["static_configs"] = [{"targets": [f"127.0.0.1:{port}" for port in worker_ports]}]
    config["global"]["scrape_interval"] = "500ms"
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    (folder / "prometheus.yml").write_text(yaml.dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=samples", "--log.level=warn"]
    stack.spawn([program("prometheus"), f"--web.listen-address={address}", *flags])

    def values(query):
        with (
            suppress(OSError),
            urlopen(f"http://{address}/api/v1/query?{urlencode({'query': query})}") as reply,
        ):
            numbers = [float(series["value"][1]) for series in json.load(reply)["data"]["result"]]
            return [number for number in numbers if math.isfinite(number)]
        return []

    return values


@pytest.mark.tools
def test_two_workers_take_the_traffic_and_every_dashboard_query_has_data(services, broker, tmp_path, capfd):
    ports, store = [free_port(), free_port()], services["worker"]["environment"]["INFERLOG_STORE"]
    with (
        ComposedSeaweed(tmp_path / "seaweed", services["seaweedfs"]) as seaweed,
        Stack(services, tmp_path, broker.address, seaweed.endpoint) as stack,
    ):
        probe = services["seaweedfs"]["healthcheck"]["test"][-1]
        assert urlopen(seaweed.endpoint + probe.removeprefix("http://127.0.0.1:8333")).status == 200
        values = start_prometheus(stack, tmp_path, ports, services["worker"]["environment"])
        assert stack.start("prepare").wait() == 0
        check = services["worker"]["healthcheck"]["test"][1:]
        assert stack.start("worker", check, ports[0]).wait() == 1
        workers = [stack.start("worker", port=port) for port in ports]
        traffic = [stack.start("events"), stack.start("examples")]
        assert stack.start("prepare").wait() == 0  # as on a second `up`

        with suppress(AssertionError):
            wait_until(lambda: all(map(values, reversed(QUERIES))))
        assert [query for query in QUERIES if not values(query)] == []
        wait_until(lambda: values("count by (instance) (inferlog_lag_unread_offsets)") == [9, 9])
        wait_until(lambda: values("inferlog_ready") == [1, 1])
        assert [stack.start("worker", check, port).wait() for port in ports] == [0, 0]

        assert [process.poll() for process in traffic] == [None, None]
        for process in traffic:
            stack.kill(process)
        for worker in workers:
            worker.terminate()
        assert [worker.wait(40) for worker in workers] == [0, 0]
        capfd.readouterr()
        assert stack.start("worker", ["inferlog", "verify", store, "--deep", "--json"]).wait() == 0
        report = json.loads(capfd.readouterr().out)
        assert min(report["written"], report["sampled_out"], report["rejected"]) > 0
