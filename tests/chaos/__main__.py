"""`make chaos`"""

import logging
import os
import tempfile
from dataclasses import asdict
from pathlib import Path

import typer

from tests.chaos.run import passed, run_chaos
from tests.servers import AWS_ENVIRONMENT


def main(records: int = 5_000_000, faults: int = 100, seed: int = 0):
    """At least so many records through so many faults, on three brokers."""
    for name in [name for name in os.environ if name.startswith(("INFERLOG_", "AWS_"))]:
        del os.environ[name]
    os.environ.update(AWS_ENVIRONMENT)
    os.environ["JDK_JAVA_OPTIONS"] = "-XX:TieredStopAtLevel=1"  # brokers are restarted before more would pay
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # the load meets every fault too
    with tempfile.TemporaryDirectory() as folder:
        result, fencings = run_chaos(Path(folder), records, faults, seed, brokers=3)
    for name, value in (asdict(result) | {"faults": faults, "fencings": fencings}).items():
        print(f"{name.replace('_', ' '):>14}: {value:,}")
    raise typer.Exit(0 if passed(result, fencings) else 1)


typer.run(main)
