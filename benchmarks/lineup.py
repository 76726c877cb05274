"""The contenders, and how many records each of them gets of which workload."""

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from benchmarks.contenders.job import Job
from benchmarks.contenders.rules import HMAC_KEY
from benchmarks.peers import Peer, cached, connect_jars, iceberg_jars, peer_python, spark_kafka_jars
from benchmarks.usage import ROOT, Failed
from benchmarks.workloads import Workload

# "lines" stands for shards too. "events" and "parquet" hold the messages as they came.
Writes = Literal["lines", "events", "parquet"]


@dataclass(frozen=True)
class Contender:
    name: str
    title: str
    module: str | None = None  # in contenders/; inferlog has none
    peer: Peer | None = None
    arguments: Callable[[], list[object]] = list  # after the job
    writes: Writes | None = "lines"
    partition_factor: int = 1
    workers: int = 1
    on_s3: bool = False
    source: Path = ROOT  # of inferlog
    settings: tuple[str, ...] = ()  # more lines for inferlog.toml

    def commands(self, job: Job, workload: Workload, folder: Path, endpoint: str | None) -> list[list[str]]:
        if self.module is None:
            return [self._worker_command(job, workload, folder, endpoint)] * self.workers
        python = str(peer_python(self.peer)) if self.peer else sys.executable
        module = f"benchmarks.contenders.{self.module}"
        return [[python, "-m", module, json.dumps(job), *map(str, self.arguments())]]

    def _worker_command(self, job: Job, workload: Workload, folder: Path, endpoint: str | None) -> list[str]:
        """The worker with its defaults. The settings only say where things are, and what work to do."""
        settings = [f'group = "{job.group}"', f'{workload.agent}.topics = ["{job.topic}"]']
        settings += [*self.settings, *workload.settings]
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
        python = ["env", f"PYTHONPATH={self.source}", sys.executable]
        return [*python, "-m", "benchmarks.contenders.worker", "worker", *flags]


def at_commit(commit: str) -> Contender:
    """inferlog as it was then, with the libraries of today."""
    git = ["git", "-C", str(ROOT)]
    found = subprocess.run(
        [*git, "rev-parse", "--verify", "--short", f"{commit}^{{commit}}"], capture_output=True, text=True
    )
    if found.returncode:
        raise Failed(f"no such commit: {commit}")
    name = found.stdout.strip()

    def build(folder: Path) -> None:
        folder.mkdir()
        archive = subprocess.run([*git, "archive", name], stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x", "-C", str(folder)], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", str(folder)], check=True)

    return replace(
        CONTENDERS["earlier"], title=f"inferlog at {name}", source=cached(f"inferlog-{name}", build)
    )


def _connect(sink: str) -> list[object]:
    return [sink, connect_jars()[0].parent, *([iceberg_jars()[0].parent] if sink == "iceberg" else [])]


INFERLOG = Contender("inferlog", "inferlog")
_ALL = (
    INFERLOG,
    replace(INFERLOG, name="earlier", title="an earlier commit"),
    replace(INFERLOG, name="s3", title="inferlog, to S3", on_s3=True),
    replace(INFERLOG, name="partitions", title="inferlog, 40 partitions", partition_factor=10),
    replace(INFERLOG, name="workers", title="inferlog, two workers", workers=2),
    Contender("faust", "plain Faust agent", "faust_agent"),
    Contender("quix", "Quix Streams", "quix_app", "quix"),
    Contender("spark", "Spark", "spark_query", "spark", lambda: [*spark_kafka_jars()]),
    Contender(
        "iceberg", "Connect, Iceberg sink", "connect_worker", None, lambda: _connect("iceberg"), "parquet"
    ),
    Contender("file", "Connect, file sink", "connect_worker", None, lambda: _connect("file"), "events"),
    Contender("ceiling", "aiokafka doing nothing", "ceiling", writes=None),
    Contender("sdk", "SageMaker SDK consumer", "sdk_consumer", "sagemaker"),
)
CONTENDERS = {contender.name: contender for contender in _ALL}

# Thousands of records, for about 3 CPU seconds, in the order of a turn: what is compared runs close together.
# On `single`, `models` and both `wide` ones inferlog gets enough to fill its buffers, so that its memory and
# its files are those of a long backlog.
PLAN: dict[str, dict[str, float]] = {
    "paired": {"quix": 40, "inferlog": 130},
    "tensors": {"quix": 35, "inferlog": 100},
    "redacted": {"quix": 70, "inferlog": 300},
    "envelope": {"inferlog": 400},
    "single": {
        "inferlog": 1250,
        "quix": 60,
        "faust": 20,
        "ceiling": 900,
        "file": 900,
        "iceberg": 200,
        "spark": 300,
        "s3": 400,
        "partitions": 400,
        "workers": 700,
    },
    "wide": {"inferlog": 585, "quix": 50},
    "wide-shared": {"inferlog": 585, "quix": 50},
    "models": {"inferlog": 700, "quix": 50},
    "batch-redacted": {"quix": 6, "inferlog": 15},
    "batch-envelope": {"inferlog": 20},
    "batch": {"inferlog": 30, "quix": 7},
    "chat": {"inferlog": 9, "quix": 4},
    "streamed": {"inferlog": 5, "quix": 2.5},
    "sampled": {"inferlog": 600, "quix": 100, "ceiling": 600},
    "packed784": {"inferlog": 80, "sdk": 7},
    "list784": {"inferlog": 30, "sdk": 7},
    "dense32": {"inferlog": 240, "sdk": 80},
    "sparse": {"inferlog": 70, "sdk": 17},
}
