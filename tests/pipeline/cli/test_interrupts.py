"""DuckDB catches a signal that comes during a query, and raises an error of its own."""

import signal
import subprocess
import sys

import pytest

from tests.pipeline.tables.stores import Logs, event

# The command, with a sync that runs a query without end, and a signal that comes in the middle of it.
# It has one thread, because DuckDB sees a signal late while the main thread waits for another's task.
PROGRAM = """
import os, threading, duckdb
from inferlog.pipeline.cli.main import main
from inferlog.pipeline.tables.draft import Draft

def commit(self):
    duckdb.sql("SET threads = 1")
    endless = duckdb.sql("SELECT sum(hash(range)) FROM range(1e15::BIGINT)")
    threading.Timer(0.3, os.kill, (os.getpid(), {number:d})).start()
    endless.fetchall()

Draft.commit = commit
main()
"""


@pytest.mark.parametrize(
    ("options", "number", "status"), [([], signal.SIGINT, 130), (["--follow"], signal.SIGTERM, 0)]
)
def test_a_signal_during_a_query_ends_the_command_quietly(tmp_path, options, number, status):
    logs = Logs(tmp_path).commit([event({"x": 1})])
    command = [sys.executable, "-c", PROGRAM.format(number=number), "table", "sync", logs.url, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (status, "")
