"""A scratch folder, a Kafka and an S3 server for one command, all gone when it ends."""

import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import typer

from benchmarks.usage import Failed
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.local.broker import Broker, free_port
from inferlog.pipeline.observe.progress import console
from tests.servers import Minio

# Deleted topics must free their disk at once, and not a minute later.
_PROPERTIES = {"log.segment.delete.delay.ms": "0", "log.initial.task.delay.ms": "0"}


class Workspace(NamedTuple):
    broker: str
    s3: Minio | None
    scratch: Path


@contextmanager
def workspace(needs_s3: bool = False) -> Iterator[Workspace]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="inferlog-bench-")))
        try:
            s3 = stack.enter_context(Minio(scratch / "minio")) if needs_s3 else None
            broker = stack.enter_context(Broker(scratch / "kafka", free_port(), properties=_PROPERTIES))
            yield Workspace(broker.address, s3, scratch)
        except (Failed, SetupError, FileNotFoundError) as error:
            console.print(str(error), markup=False)
            raise typer.Exit(1) from None
