"""Runs `inferlog` commands as a user would, and shows them."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from inferlog.pipeline.errors import Stop
from inferlog.pipeline.local.broker import is_listening

WIDTH = 110
_INFERLOG = [sys.executable, "-P", "-m", "inferlog"]
_screen = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def heading(text: str) -> None:
    _screen.print(f"\n{text}", style="bold")


def say(text: str) -> None:
    _screen.print(textwrap.fill(text, WIDTH, break_long_words=False, break_on_hyphens=False))


def prompt(command: str) -> None:
    _screen.print(f"  $ {command}", style="cyan")


def suggest(command: str) -> None:
    """Show a command for the user to copy."""
    _screen.print(f"  {command}", style="bold cyan")


def quote(output: str) -> None:
    for line in filter(None, map(str.rstrip, output.splitlines())):
        _screen.print(f"    {line}")


def expect(holds: bool, claim: str) -> None:
    """Stop the demo unless the claim holds."""
    if not holds:
        raise Stop(f"the demo stops, because this is not so: {claim}")


def program() -> str:
    """Return what the user has to type to start this inferlog, which `make demo` does not put on PATH."""
    script = Path(sysconfig.get_path("scripts"), "inferlog")
    if not script.exists():
        return shlex.join([sys.executable, "-m", "inferlog"])
    if (found := shutil.which("inferlog")) and script.samefile(found):
        return "inferlog"
    is_below = script.parent.parent.is_relative_to(Path.cwd())
    return shlex.quote(str(script.relative_to(Path.cwd()) if is_below else script))


class Shell:
    def __init__(self, folder: Path, **variables: str) -> None:
        self.folder = folder
        # The user's own settings could name real topics and receivers of notices.
        theirs = {name: text for name, text in os.environ.items() if not name.upper().startswith("INFERLOG_")}
        self._environment = theirs | variables
        prompt(f"cd {folder}")
        prompt(" ".join(["export", *(f"{name}={text}" for name, text in variables.items())]))

    def run(self, arguments: str, status: int = 0) -> str:
        """Run a command that must exit with `status`, and show and return its output but not its log."""
        prompt(f"inferlog {arguments}")
        with self._started(arguments) as process:
            quote(output := _finish(process, status)[0])
        return output

    def send(self, kind: str, name: str, records: Iterable[object]) -> None:
        """Write the records to a JSONL file of that name, and send it to Kafka."""
        lines = (json.dumps(one, separators=(",", ":")) + "\n" for one in records)
        (self.folder / name).write_text("".join(lines))
        self.run(f"send {kind} {name}")

    def read(self, arguments: str) -> str:
        return self.read_both(arguments)[0]

    def read_both(self, arguments: str) -> tuple[str, str]:
        """Run a command without showing it, and return its standard output and standard error."""
        with self._started(arguments) as process:
            return _finish(process)

    @contextmanager
    def serving(self, arguments: str, port: int) -> Iterator[None]:
        prompt(f"inferlog {arguments} &")
        with self._started(arguments) as process:
            while not is_listening(port):
                if process.poll() is not None:
                    raise Stop(f"that command ended early:\n{process.communicate()[1]}".rstrip())
                time.sleep(0.05)
            yield
            prompt("kill %%")
            process.terminate()
            _finish(process)

    @contextmanager
    def _started(self, arguments: str) -> Iterator[subprocess.Popen[str]]:
        with subprocess.Popen(
            [*_INFERLOG, *shlex.split(arguments)],
            cwd=self.folder,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()
                process.wait()


def _finish(process: subprocess.Popen[str], status: int = 0) -> tuple[str, str]:
    output, log = process.communicate()
    if process.returncode != status:
        what = f"exited with {process.returncode} in place of {status}" if status else "failed"
        raise Stop(f"that command {what}, so the demo stops:\n{output}{log}".rstrip())
    return output, log
