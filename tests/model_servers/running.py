"""Real model servers on loopback, each from an environment of its own."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from benchmarks.peers import python_with
from tests.e2e.harness import wait_until

PROGRAMS = Path(__file__).with_name("programs")
_QUIET = {"DO_NOT_TRACK": "1", "MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}


def python_of(name):
    return python_with(Path(__file__).with_name("requirements") / f"{name}.txt", compiled=False)


def _options(command, folder):
    path = f"{Path(command[0]).parent}{os.pathsep}{os.environ['PATH']}"
    return {"args": list(map(str, command)), "cwd": folder, "env": os.environ | _QUIET | {"PATH": path}}


def run(command, folder):
    return subprocess.run(**_options(command, folder), check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def server(command, folder, ready_url):
    def is_ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return web.get(ready_url).is_success

    with (folder / "server.log").open("w+") as log, httpx.Client() as web:
        process = subprocess.Popen(
            **_options(command, folder), stdout=log, stderr=log, start_new_session=True
        )
        try:
            wait_until(is_ready, 240)
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print((folder / "server.log").read_text()[-3000:])


def lines_of(rig):
    """By id and row, from a worker that has drained the topics into a store that passes `verify`."""
    rig.drain("--agent", "logs")
    rig.cli("verify", rig.store)
    assert not rig.dead_letters()
    lines = {(line["id"], line["row"]): line for line in rig.lines()}
    assert len(lines) == len(rig.lines())
    return lines
