"""Runs programs and measures their whole process trees. Linux only: peak memory is read from /proc."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.contenders.job import CLOCK_MARK
from benchmarks.peers import PEER_ENVIRONMENT

ROOT = Path(__file__).parent.parent
LIMIT_SECONDS = 400


class Failed(Exception):
    """A contender broke down, or wrote something other than it should."""


class Usage(NamedTuple):
    cpu_seconds: list[float]  # per command
    wall_seconds: float
    peak_rss: int


def measure(
    commands: Sequence[Sequence[str]],
    folder: Path,
    meanwhile: Callable[[], None] = lambda: None,
    seconds: float = LIMIT_SECONDS,
) -> Usage:
    """Runs the commands side by side in the folder, to their end. `meanwhile` is called every 20 ms.

    A command that calls `start_clock` is charged from there on.
    """
    with ExitStack() as stack:
        stdout, stderr = (stack.enter_context(tempfile.TemporaryFile("a+")) for _ in range(2))
        started, peak = time.monotonic(), 0
        cpu: dict[int, float] = {}
        running = [
            subprocess.Popen(command, cwd=folder, env=_environment(), stdout=stdout, stderr=stderr)
            for command in commands
        ]
        stack.callback(_kill, running)
        tree: list[psutil.Process] = []
        listed = 0.0
        while running:
            time.sleep(0.02)
            meanwhile()
            if time.monotonic() > listed + 0.5:
                tree, listed = _tree(running), time.monotonic()
            peak = max(peak, sum(map(peak_rss, tree)))
            for process in list(running):
                ended, status, used = os.wait4(process.pid, os.WNOHANG)
                if ended:
                    process.returncode = os.waitstatus_to_exitcode(status)
                    cpu[process.pid] = used.ru_utime + used.ru_stime
                    running.remove(process)
                if process.returncode or time.monotonic() > started + seconds:
                    stderr.seek(0)
                    outcome = f"exited with {process.returncode}" if ended else "did not finish"
                    raise Failed(f"{process.args!r} {outcome}:\n{stderr.read()[-4000:]}")
        finished = time.monotonic()
        stdout.seek(0)
        marks = re.findall(rf"^{CLOCK_MARK}(\S+) (\S+) (\d+)$", stdout.read(), re.MULTILINE)
    uncharged = {int(pid): float(before) for before, _, pid in marks}
    started = min((float(moment) for _, moment, _ in marks), default=started)
    return Usage([spent - uncharged.get(pid, 0) for pid, spent in cpu.items()], finished - started, peak)


def _environment() -> Mapping[str, str]:
    """Without the user's own settings and accounts, which would change what is measured or where it goes."""
    own = {
        name: text
        for name, text in os.environ.items()
        if not name.startswith(("INFERLOG_", "AWS_", "Quix__"))
    }
    return own | PEER_ENVIRONMENT | {"PYTHONPATH": str(ROOT)}


def _tree(running: list["subprocess.Popen[bytes]"]) -> list[psutil.Process]:
    roots = [psutil.Process(process.pid) for process in running]
    return [member for root in roots for member in (root, *root.children(recursive=True))]


def peak_rss(process: psutil.Process) -> int:
    # The peak that wait4 reports is no use: a child inherits that of the harness.
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            return int(found[1]) * 1024
    return 0


def _kill(running: list["subprocess.Popen[bytes]"]) -> None:
    for member in _tree(running):
        with suppress(psutil.NoSuchProcess):
            member.kill()
    for process in running:
        process.wait()
