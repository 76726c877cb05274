"""S3 servers and a Dask cluster on loopback, for tests and benchmarks."""

import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self

import s3fs

from inferlog.pipeline.local.broker import free_port

TOOLS = Path(__file__).parent.parent / ".tools" / "bin"
AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "inferlog",
    "AWS_SECRET_ACCESS_KEY": "inferlog-dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
_KEY, _SECRET = AWS_ENVIRONMENT["AWS_ACCESS_KEY_ID"], AWS_ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]


def program(name: str) -> str:
    found = shutil.which(name, path=f"{TOOLS}{os.pathsep}{os.environ['PATH']}")
    if found is None:
        raise FileNotFoundError(f"{name} is missing; .ci/run installs it")
    return found


class S3Server(ABC):
    """Keeps its port and data across restarts."""

    def __init__(self, data: Path, environment: dict[str, str] | None = None) -> None:
        self.data, self.port = data, free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self._environment = environment or {}
        self.fs: Any = s3fs.S3FileSystem(
            key=_KEY, secret=_SECRET, endpoint_url=self.endpoint, use_listings_cache=False
        )

    @abstractmethod
    def command(self) -> list[str]: ...

    def start(self) -> None:
        self.data.mkdir(parents=True, exist_ok=True)
        minio = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        minio |= {"MINIO_ROOT_USER": _KEY, "MINIO_ROOT_PASSWORD": _SECRET}
        with (self.data / "server.log").open("ab") as log:
            self.process = subprocess.Popen(
                self.command(),
                cwd=self.data,
                env=os.environ | AWS_ENVIRONMENT | minio | self._environment,
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + 120
        while not self._takes_writes():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"the S3 server did not start; see {self.data}/server.log")
            time.sleep(0.2)

    def _takes_writes(self) -> bool:
        try:
            if not self.fs.exists("ready"):
                self.fs.call_s3("create_bucket", Bucket="ready")
            self.fs.pipe_file("ready/now", b"yes")
        except Exception:
            return False
        return True

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def new_bucket(self) -> str:
        name = f"b{uuid.uuid4().hex[:12]}"
        self.fs.call_s3("create_bucket", Bucket=name)
        return f"s3://{name}"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


# moto checks If-None-Match and writes the object in two steps, so two racing creations could both succeed.
_MOTO_WITH_ATOMIC_PUTS = """
import threading
from moto.s3.responses import S3Response
from moto.server import main

lock, put = threading.Lock(), S3Response._key_response_put

def put_alone(*arguments, **options):
    with lock:
        return put(*arguments, **options)

S3Response._key_response_put = put_alone
main()
"""


class Moto(S3Server):
    def command(self) -> list[str]:
        return [sys.executable, "-c", _MOTO_WITH_ATOMIC_PUTS, "-H", "127.0.0.1", "-p", str(self.port)]


class Minio(S3Server):
    def command(self) -> list[str]:
        return [program("minio"), "server", "objects", "--quiet", "--address", f"127.0.0.1:{self.port}"]


class Seaweed(S3Server):
    def command(self) -> list[str]:
        ports = [
            f"-{service}.port{kind}={free_port()}"
            for service in ("master", "volume", "filer")
            for kind in ("", ".grpc")
        ]
        return [
            *(program("weed"), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=1000", *ports),
            *("-s3", f"-s3.port={self.port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"),
        ]


class Dask:
    """A scheduler, and workers with one thread each. A worker that is killed stays dead."""

    def __init__(self, folder: Path) -> None:
        self.address, self.log = f"tcp://127.0.0.1:{free_port()}", folder / "dask.log"
        self.workers: list[subprocess.Popen[bytes]] = []
        self._folder = folder

    def __enter__(self) -> Self:
        from distributed import Client

        self.scheduler = self._start("scheduler", "--host", self.address)
        self.client: Any = Client(self.address, timeout=60, set_as_default=False)
        return self

    def scale(self, count: int) -> None:
        """Start or kill workers until there are so many."""
        while len(self.workers) > count:
            self.kill(self.workers[-1])
        options = ["--host", "127.0.0.1", "--nthreads", "1", "--no-nanny", "--memory-limit", "0"]
        self.workers += [
            self._start("worker", self.address, *options) for _ in range(count - len(self.workers))
        ]
        deadline = time.monotonic() + 60
        while len(self.client.nthreads()) != count:
            if time.monotonic() > deadline:
                raise RuntimeError(f"the Dask workers did not start; see {self.log}")
            time.sleep(0.05)

    def kill(self, worker: "subprocess.Popen[bytes]") -> None:
        self.workers.remove(worker)
        worker.kill()
        worker.wait()

    def _start(self, *arguments: str) -> "subprocess.Popen[bytes]":
        command = [
            sys.executable,
            "-m",
            "dask",
            *arguments,
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
        ]
        environment = (
            os.environ | AWS_ENVIRONMENT | {"TMPDIR": str(self._folder), "OPENBLAS_NUM_THREADS": "1"}
        )
        with self.log.open("ab") as log:
            return subprocess.Popen(command, cwd=self._folder, env=environment, stdout=log, stderr=log)

    def __exit__(self, *_: object) -> None:
        self.client.close()
        for process in (*self.workers, self.scheduler):
            process.kill()
            process.wait()
