"""The contenders, and which of them runs on which workload."""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.contenders.job import Job
from benchmarks.contenders.rules import HMAC_KEY
from benchmarks.peers import Peer, peer_python, spark_kafka_jars
from benchmarks.workloads import WORKLOADS, Workload


@dataclass(frozen=True)
class Contender:
    name: str
    title: str
    first_guess: int  # records of 500 bytes per CPU second; it only sizes the first trial run
    module: str | None = None  # in contenders/; inferlog has none
    peer: Peer | None = None
    cpu_seconds: float = 4  # what a run aims at
    writes: bool = True
    partition_factor: int = 1
    workers: int = 1
    on_s3: bool = False
    settings: tuple[str, ...] = ()  # more lines for inferlog.toml

    def commands(self, job: Job, workload: Workload, folder: Path, endpoint: str | None) -> list[list[str]]:
        if self.module is None:
            return [self._worker_command(job, workload, folder, endpoint)] * self.workers
        python = str(peer_python(self.peer)) if self.peer else sys.executable
        jars = map(str, spark_kafka_jars()) if self.peer == "spark" else ()
        return [[python, "-m", f"benchmarks.contenders.{self.module}", json.dumps(job), *jars]]

    def _worker_command(self, job: Job, workload: Workload, folder: Path, endpoint: str | None) -> list[str]:
        """The worker with its defaults. The settings only say where things are, and what work to do."""
        settings = [f'group = "{job.group}"', f'{workload.agent}.topics = ["{job.topic}"]', *self.settings]
        if endpoint:
            settings.append(f'storage.endpoint_url = "{endpoint}"')
        settings += [f'models."*".{name} = {json.dumps(value)}' for name, value in workload.rules.items()]
        if "hmac_fields" in workload.rules:
            (folder / "key").write_bytes(HMAC_KEY)
            settings.append('hmac_key_file = "key"')
        config = folder / "inferlog.toml"
        config.write_text("\n".join(settings))
        flags = ["--broker", job.broker, "--store", job.store, "--config", str(config)]
        flags += ["--agent", workload.agent, "--drain"]
        return [sys.executable, "-m", "benchmarks.contenders.worker", "worker", *flags]


INFERLOG = Contender("inferlog", "inferlog", 120_000, cpu_seconds=6)
_ALL = (
    INFERLOG,
    Contender("faust", "plain Faust agent", 10_000, "faust_agent"),
    Contender("quix", "Quix Streams", 25_000, "quix_app", "quix"),
    Contender("spark", "Spark", 60_000, "spark_query", "spark", cpu_seconds=12),
    Contender("ceiling", "aiokafka doing nothing", 400_000, "ceiling", writes=False),
    Contender("sdk", "SageMaker SDK consumer", 25_000, "sdk_consumer", "sagemaker"),
    replace(INFERLOG, name="s3", title="inferlog, to S3", on_s3=True),
    replace(INFERLOG, name="partitions", title="inferlog, 40 partitions", partition_factor=10),
    replace(INFERLOG, name="workers", title="inferlog, two workers", workers=2, cpu_seconds=12),
)
CONTENDERS = {contender.name: contender for contender in _ALL}

# Only where a target needs it: a whole run must stay short enough to be repeated.
PLAN = {name: ["inferlog", "quix" if own.agent == "logs" else "sdk"] for name, own in WORKLOADS.items()}
PLAN["single"] += ["faust", "ceiling", "spark", "s3", "partitions", "workers"]
PLAN["sampled"] += ["ceiling"]
