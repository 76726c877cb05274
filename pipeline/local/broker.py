"""A real single-node Apache Kafka on loopback, for the demo, the tests and local work.

Its jars are fetched once from Maven Central into the user's cache.
"""

import asyncio
import re
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from jgo.constants import MAVEN_CENTRAL_URL
from jgo.maven import MavenContext
from jgo.parse import Coordinate
from platformdirs import user_cache_path

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.kafka.connection import run_loop
from inferlog.pipeline.observe.progress import console
from inferlog.pipeline.streams import STREAMS
from inferlog.schemas.limits import MAX_MESSAGE_BYTES

_START_SECONDS = 120
_JAVA_ADVICE = (
    "Install a JRE 17 or later, such as `apt install default-jre-headless` or `brew install openjdk`."
)
KAFKA_VERSION = "4.3.2"
_COORDINATES = (f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}", "org.slf4j:slf4j-simple:1.7.36")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    """Return whether something accepts connections on this port of loopback."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _java() -> str:
    java = shutil.which("java")
    if java is None:
        raise SetupError(f"Kafka needs Java, and there is no `java` on the PATH. {_JAVA_ADVICE}")
    answer = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(\d+)', answer)
    if version is None or int(version[1]) < 17:
        raise SetupError(f"Kafka needs Java 17 or later, which {java} is not. {_JAVA_ADVICE}")
    return java


class Broker:
    """A Kafka process. It starts with each stream's topic, and keeps its data across restarts."""

    def __init__(
        self,
        data: Path,
        port: int,
        partitions: int = 4,
        properties: Mapping[str, str] | None = None,
        short_lived: bool = False,
    ) -> None:
        self.address = f"127.0.0.1:{port}"
        self.log = data / "kafka.log"
        self._data, self._port, self._partitions = data.resolve(), port, partitions
        self._properties, self._short_lived = properties or {}, short_lived
        self._controller = f"127.0.0.1:{free_port()}"
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        try:
            self.launch()
            self.wait_for_port()
            run_loop(self._create_topics())
        except BaseException:
            self.stop()
            raise

    def launch(self, cluster_id: str | None = None) -> None:
        java = _java()
        try:
            socket.create_server(("127.0.0.1", self._port)).close()
        except OSError as error:
            raise SetupError(
                f"port {self._port} is taken or not allowed ({error.strerror}). "
                "Stop what is using it, or choose another with --port."
            ) from None
        command = [java, "-Xmx1g", "-XX:+UseSerialGC", "-cp", f"{kafka_jars()}/*"]
        command.append("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn")
        if self._short_lived:  # Java's optimising compiler would cost more than it saves
            command.append("-XX:TieredStopAtLevel=1")
        config = self._write_config()
        with self.log.open("ab") as log:
            if not (self._data / "topics" / "meta.properties").exists():
                storage = ["kafka.tools.StorageTool", "format", "-t", cluster_id or uuid.uuid4().hex[:22]]
                if subprocess.run(
                    [*command, *storage, "-c", config], cwd=self._data, stdout=log, stderr=log
                ).returncode:
                    raise SetupError(f"Kafka could not format its data folder; see {self.log}")
            # In a session of its own, Ctrl-C doesn't stop it before its clients have finished.
            self._process = subprocess.Popen(
                [*command, "kafka.Kafka", config],
                cwd=self._data,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait(self) -> None:
        if self._process and self._process.wait():
            raise SetupError(f"Kafka stopped by itself; see {self.log}")

    def stop(self) -> None:
        if self._process:
            self._process.terminate()
            try:
                self._process.wait(30)
            except subprocess.TimeoutExpired:
                pass
            finally:
                self._process.kill()
                self._process.wait()

    def _write_config(self) -> str:
        properties = {
            "node.id": 1,
            "process.roles": "broker,controller",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{self._controller}",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": f"1@{self._controller}",
            "log.dirs": "topics",
            "auto.create.topics.enable": "false",
            "message.max.bytes": MAX_MESSAGE_BYTES + 2**20,
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            **self._properties,
        }
        properties["listeners"] = str(properties["listeners"]).format(controller=self._controller)
        self._data.mkdir(parents=True, exist_ok=True)
        config = self._data / "server.properties"
        config.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
        return config.name

    def wait_for_port(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process and self._process.poll() is None and time.monotonic() < deadline:
            if is_listening(self._port):
                return
            time.sleep(0.1)
        raise SetupError(f"Kafka did not start (is another broker using {self._data}?); see {self.log}")

    async def _create_topics(self) -> None:
        admin = AIOKafkaAdminClient(bootstrap_servers=self.address)
        try:
            await admin.start()
            wanted = {stream.topic for stream in STREAMS.values()}
            while missing := wanted - set(await admin.list_topics()):
                await admin.create_topics([NewTopic(name, self._partitions, 1) for name in missing])
                await asyncio.sleep(0.1)
        finally:
            await admin.close()


def kafka_jars() -> Path:
    folder = user_cache_path("inferlog", ensure_exists=True) / f"kafka-{KAFKA_VERSION}"
    if not folder.exists():
        console.print(f"Fetching Apache Kafka {KAFKA_VERSION} into {folder}, once.")
        # The folder appears whole or not at all, so an interrupted download is never used.
        with console.status("Downloading"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            try:
                _download(Path(scratch)).rename(folder)
            except (OSError, RuntimeError, ValueError) as error:
                if not folder.exists():  # else another process was faster
                    raise SetupError(f"can't fetch Kafka from Maven Central: {error}") from None
    return folder


def _download(scratch: Path) -> Path:
    maven = MavenContext(
        repo_cache=scratch / "maven", local_repos=[], remote_repos={"central": MAVEN_CENTRAL_URL}, timeout=60
    )
    direct, transitive = maven.resolver.resolve(
        [maven.create_dependency(Coordinate.parse(coordinate)) for coordinate in _COORDINATES]
    )
    needed = [*direct, *(found for found in transitive if found.scope in ("compile", "runtime"))]
    jars = scratch / "jars"
    jars.mkdir()
    with ThreadPoolExecutor(8) as pool:
        for jar in pool.map(lambda dependency: dependency.artifact.resolve(), needed):
            shutil.copy(jar, jars)
    return jars
