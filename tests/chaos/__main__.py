"""`make chaos`"""

import logging
import os
import tempfile
from dataclasses import asdict
from pathlib import Path

import typer

from tests.chaos.callers import run_callers
from tests.chaos.run import passed, run_chaos
from tests.servers import AWS_ENVIRONMENT


def main(calls: int = 1_000_000, records: int = 5_000_000, faults: int = 100, seed: int = 0):
    """So many HTTP calls through so many faults, half on MinIO and half on a local disk. Then so many
    records from Kafka on, through as many faults on three brokers. 0 leaves a part out."""
    for name in [name for name in os.environ if name.startswith(("INFERLOG_", "AWS_"))]:
        del os.environ[name]
    os.environ.update(AWS_ENVIRONMENT)
    os.environ["JDK_JAVA_OPTIONS"] = "-XX:TieredStopAtLevel=1"  # brokers are restarted before more would pay
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # the load meets every fault too
    is_sound = True
    for on_minio in (True, False) if calls else ():
        with tempfile.TemporaryDirectory() as folder:
            result, report = run_callers(
                Path(folder), calls // 2, faults // 2, seed, on_minio, per_second=1200
            )
        show(asdict(result) | {"faults": faults // 2, "repeated": report["repeated"]})
        is_sound &= not (result.lost or result.doubled)
    if records:
        with tempfile.TemporaryDirectory() as folder:
            result, fencings = run_chaos(Path(folder), records, faults, seed, brokers=3)
        show(asdict(result) | {"faults": faults, "fencings": fencings})
        is_sound &= passed(result, fencings)
    raise typer.Exit(0 if is_sound else 1)


def show(figures):
    for name, value in figures.items():
        print(f"{name.replace('_', ' '):>20}: {value:,}", flush=True)


typer.run(main)
