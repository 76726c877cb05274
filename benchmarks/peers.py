"""The peers' own environments, built once from the pinned files in requirements/ into the user's cache."""

import fcntl
import hashlib
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from jgo.constants import MAVEN_CENTRAL_URL
from jgo.maven import MavenContext
from jgo.parse import Coordinate
from platformdirs import user_cache_path

from inferlog.pipeline.observe.progress import console

Peer = Literal["sagemaker", "quix", "spark", "delta", "evidently", "nannyml"]
CONNECT_VERSION, ICEBERG_VERSION = "4.3.1", "1.12.0"
_REQUIREMENTS = Path(__file__).with_name("requirements")

# For any process of a peer. The SageMaker SDK opens an AWS session when it is imported.
PEER_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "inferlog",
    "AWS_SECRET_ACCESS_KEY": "inferlog-dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "SAGEMAKER_SUPPRESS_V2_WARNING": "1",
    "SPARK_LOCAL_IP": "127.0.0.1",
}


def peer_python(name: Peer) -> Path:
    """The interpreter of the peer's environment. Run it with PEER_ENVIRONMENT set."""
    return python_with(_REQUIREMENTS / f"{name}.txt")


def python_with(requirements: Path, compiled: bool = True) -> Path:
    """Compiling ahead takes long, and only matters where a start is timed."""

    def build(folder: Path) -> None:
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--python", sys.executable, str(folder)], check=True)
        install = ["pip", "install", "--python", str(folder), "-r", str(requirements)]
        install += ["--compile-bytecode"] * compiled
        subprocess.run([*uv, *install], check=True)

    digest = hashlib.sha256(requirements.read_bytes() + sys.version.encode()).hexdigest()
    return cached(f"{requirements.stem}-{digest[:12]}", build) / "bin" / "python"


def pinned_version(name: Peer, package: str) -> str:
    pins = (line.split()[0].split("==") for line in (_REQUIREMENTS / f"{name}.txt").read_text().splitlines())
    return next(version for pinned, version in pins if pinned == package)


def spark_kafka_jars() -> list[Path]:
    """Spark's Kafka source, and those of its dependencies that pyspark doesn't bring."""
    version = pinned_version("spark", "pyspark")
    wanted = ("spark-sql-kafka-0-10_", "spark-token-provider-kafka-0-10_", "kafka-clients", "commons-pool2")
    return _jars([f"org.apache.spark:spark-sql-kafka-0-10_2.13:{version}"], wanted, f"spark-kafka-{version}")


def delta_jars() -> list[Path]:
    """For the Spark of the environment `delta`, which is the newest that Delta supports."""
    spark, version = pinned_version("delta", "pyspark"), pinned_version("delta", "delta-spark")
    source = f"io.delta:delta-spark_{spark.rpartition('.')[0]}_2.13:{version}"
    return _jars([source], ("delta-", "unitycatalog-"), f"delta-jars-{version}")


def connect_jars() -> list[Path]:
    """Kafka Connect, with the file sink that comes with it."""
    sources = [f"org.apache.kafka:connect-{part}:{CONNECT_VERSION}" for part in ("runtime", "file", "json")]
    return _jars([*sources, "org.slf4j:slf4j-simple:1.7.36"], ("",), f"connect-{CONNECT_VERSION}")


def iceberg_jars() -> list[Path]:
    """Iceberg's sink for Kafka Connect, and the Hadoop client through which it reaches a disk."""
    parts = ("kafka-connect", "parquet", "orc")
    sources = [f"org.apache.iceberg:iceberg-{part}:{ICEBERG_VERSION}" for part in parts]
    # Avro is named because Hadoop would choose one that is too old for Iceberg.
    sources += ["org.apache.avro:avro:1.12.2", "org.apache.hadoop:hadoop-client-runtime:3.4.3"]
    return _jars(sources, ("",), f"iceberg-{ICEBERG_VERSION}")


def _jars(sources: list[str], wanted: tuple[str, ...], name: str) -> list[Path]:
    def build(folder: Path) -> None:
        folder.mkdir()
        maven = MavenContext(
            repo_cache=folder / "maven", local_repos=[], remote_repos={"central": MAVEN_CENTRAL_URL}
        )
        direct, transitive = maven.resolver.resolve(
            [maven.create_dependency(Coordinate.parse(source)) for source in sources]
        )
        for found in (*direct, *transitive):
            needed = found in direct or found.scope in ("compile", "runtime")
            if (
                needed
                and found.artifact.artifactId.startswith(wanted)
                and found.artifact.classifier != "tests"
            ):
                shutil.copy(found.artifact.resolve(), folder)

    return sorted(cached(name, build).glob("*.jar"))


def conda_program(package: str, program: str) -> Path:
    """From conda-forge. `package` names its version."""

    def build(folder: Path) -> None:
        create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge"]
        subprocess.run([*create, "--prefix", str(folder), package], check=True, stdout=sys.stderr)

    return cached(f"{program}-{hashlib.sha256(package.encode()).hexdigest()[:12]}", build) / "bin" / program


def cached(name: str, build: Callable[[Path], None]) -> Path:
    # An environment can't be moved once it is built, so a lock and a marker stand in for a rename.
    folder = user_cache_path("inferlog-peers", ensure_exists=True) / name
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            console.print(f"Building {folder}, once.")
            shutil.rmtree(folder, ignore_errors=True)
            build(folder)
            (folder / "complete").touch()
    return folder
