"""Apache Kafka's own jars, fetched once from Maven Central into the user's cache."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jgo.constants import MAVEN_CENTRAL_URL
from jgo.maven import MavenContext
from jgo.parse import Coordinate
from platformdirs import user_cache_path

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.progress import console

KAFKA_VERSION = "4.3.2"
_COORDINATES = (f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}", "org.slf4j:slf4j-simple:1.7.36")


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
