"""Kafka Connect in standalone mode, with Iceberg's sink or its own file sink. Both store events as they are.

After the job come "iceberg" or "file", and the folders of jars.
"""

import asyncio
import itertools
import json
import socket
import subprocess
import sys
from pathlib import Path
from urllib.request import Request, urlopen

import tenacity
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from benchmarks.contenders.job import Job, start_clock

_FLUSH_MS, _COMMIT_MS = 1000, 5000


def _sink(job: Job, kind: str, name: str) -> dict[str, object]:
    if kind == "file":
        return {
            "connector.class": "org.apache.kafka.connect.file.FileStreamSinkConnector",
            "value.converter": "org.apache.kafka.connect.storage.StringConverter",
            "file": f"{job.store}/{name}.jsonl",
        }
    return {
        "connector.class": "org.apache.iceberg.connect.IcebergSinkConnector",
        "value.converter": "org.apache.kafka.connect.json.JsonConverter",
        "value.converter.schemas.enable": "false",
        "iceberg.catalog.type": "hadoop",
        "iceberg.catalog.warehouse": f"file://{job.store}/{name}",
        "iceberg.tables": "logs.events",
        "iceberg.tables.auto-create-enabled": "true",
        "iceberg.tables.write-props.write.parquet.compression-level": "1",
        "iceberg.control.topic": f"{job.group}-control",
        "iceberg.control.commit.interval-ms": _COMMIT_MS,
        "iceberg.kafka.bootstrap.servers": job.broker,
    }


def _start(job: Job, folders: list[str], port: int) -> "subprocess.Popen[bytes]":
    settings = {
        "bootstrap.servers": job.broker,
        "listeners": f"http://127.0.0.1:{port}",
        "key.converter": "org.apache.kafka.connect.converters.ByteArrayConverter",
        "value.converter": "org.apache.kafka.connect.converters.ByteArrayConverter",
        "offset.storage.file.filename": "_offsets",
        "offset.flush.interval.ms": _FLUSH_MS,
        "plugin.discovery": "service_load",
        "consumer.max.poll.records": 10_000,
        "consumer.receive.buffer.bytes": 2**20,
    }
    Path("_worker.properties").write_text("".join(f"{name}={text}\n" for name, text in settings.items()))
    java = ["java", "-Xmx1g", "-XX:+UseParallelGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
    main = "org.apache.kafka.connect.cli.ConnectStandalone"
    return subprocess.Popen(
        [*java, "-cp", ":".join(f"{one}/*" for one in folders), main, "_worker.properties"]
    )


def _rows_in_table(warehouse: Path) -> int:
    folder = warehouse / "logs" / "events" / "metadata"
    # The hint is renamed into place after the version that it names.
    try:
        table = json.loads(
            (folder / f"v{(folder / 'version-hint.text').read_text()}.metadata.json").read_text()
        )
    except FileNotFoundError:
        return 0
    return max((int(snapshot["summary"]["total-records"]) for snapshot in table["snapshots"]), default=0)


async def run(job: Job, kind: str, folders: list[str]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    java, api = _start(job, folders, port), f"http://127.0.0.1:{port}"
    admin = AIOKafkaAdminClient(bootstrap_servers=job.broker)
    await admin.start()
    await admin.create_topics([NewTopic(f"{job.group}-control", 1, 1)])

    async def stored(name: str) -> int:
        if kind == "iceberg":
            return _rows_in_table(Path(job.store, name))
        offsets = await admin.list_consumer_group_offsets(f"connect-{job.group}{name}")
        return sum(one.offset for one in offsets.values())

    async def drain(name: str) -> None:
        config = _sink(job, kind, name) | {"topics": job.topic, "tasks.max": 1}
        body, url = json.dumps(config).encode(), f"{api}/connectors/{job.group}{name}"
        urlopen(Request(f"{url}/config", body, {"Content-Type": "application/json"}, method="PUT")).close()
        for waits in itertools.count(1):
            await asyncio.sleep(0.25)
            if await stored(name) >= job.records:
                break
            if waits % 20 == 0 and b'"FAILED"' in (
                status := urlopen(f"{api}/connectors?expand=status").read()
            ):
                sys.exit(status.decode()[:2000])
        urlopen(Request(url, method="DELETE")).close()

    patient = tenacity.Retrying(stop=tenacity.stop_after_delay(90), wait=tenacity.wait_fixed(0.5))
    try:
        patient(urlopen, f"{api}/health").close()
        await drain("_warm-up")  # as for Spark
        start_clock(java.pid)
        await drain("logs")
    finally:
        java.kill()
        java.wait()  # only a child that was waited for counts in this process's CPU time
        await admin.close()


if __name__ == "__main__":
    asyncio.run(run(Job.given(), sys.argv[2], sys.argv[3:]))
