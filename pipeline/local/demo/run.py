"""Starts Kafka, serves a model, runs a worker, and trains again on what it stored."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from inferlog.pipeline.audit.verify import Audit
from inferlog.pipeline.errors import SetupError, Stop
from inferlog.pipeline.kafka.send import Message, send_all
from inferlog.pipeline.local.broker import Broker, free_port
from inferlog.pipeline.local.demo import traffic
from inferlog.pipeline.local.demo.model import CREDIT, Classifier, load_digits
from inferlog.pipeline.observe.progress import console
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.store.compression import decompressed
from inferlog.pipeline.store.layout import DATA_FOLDERS
from inferlog.pipeline.store.settings import StorageSettings
from inferlog.pipeline.store.store import Store, open_store
from inferlog.pipeline.streams import LOGS, TRAINING
from inferlog.pipeline.training.reader import read_batches
from inferlog.schemas.limits import MAX_TIME_MS
from inferlog.schemas.tensor import Array

_FIRST_IMAGES = 100
_MARKER = ".made-by-inferlog-demo"


def run_demo(folder: Path) -> None:
    root = _empty_store(folder)
    images, digits = load_digits()
    served = Classifier(images[:_FIRST_IMAGES], digits[:_FIRST_IMAGES])
    console.print("Starting Apache Kafka.")
    with (
        tempfile.TemporaryDirectory(prefix="inferlog-") as data,
        Broker(Path(data), free_port(), 1) as broker,
    ):
        console.print(f"Serving a classifier that has seen {_FIRST_IMAGES} images ({CREDIT}).")
        images, digits = images[_FIRST_IMAGES:], digits[_FIRST_IMAGES:]
        for name, topic, values in (
            ("events", LOGS.topic, list(traffic.events(served, images))),
            ("examples", TRAINING.topic, list(traffic.examples(images, digits))),
        ):
            (folder / f"{name}.jsonl").write_bytes(b"".join(value + b"\n" for value in values))
            sent = send_all(Settings(broker=broker.address), topic, (Message(name, v) for v in values))
            console.print(f"Sent {sent:,} {name} to {topic}.")
        console.print("Running a worker until all is committed.")
        _drain(broker.address, root)
        console.print("Stopping Kafka.")
    _show(open_store(root, StorageSettings()), root)
    train, test = _split(root, "train"), _split(root, "test")
    retrained = Classifier(*train)
    print(f"\nAccuracy on the {len(test[1])} images of the test shard:")
    print(f"  {served.accuracy(*test):.1%}  the model that was served")
    print(f"  {retrained.accuracy(*test):.1%}  a model trained on the {len(train[1]):,} of the train shard")
    print(f"\nTry `inferlog status {root}` or `inferlog cat {root}/dead-letters`.")


def _empty_store(folder: Path) -> Path:
    """Each run has a new Kafka, whose topics the last run's journals don't describe."""
    folder.mkdir(exist_ok=True)
    if any(folder.iterdir()) and not (folder / _MARKER).exists():
        raise SetupError(f"{folder} holds files that the demo did not make; run it from another folder")
    (folder / _MARKER).touch()
    shutil.rmtree(folder / "store", ignore_errors=True)
    return folder / "store"


def _drain(broker: str, root: Path) -> None:
    # The user's own settings could name real topics and receivers of notices.
    environment = {
        name: value for name, value in os.environ.items() if not name.upper().startswith("INFERLOG_")
    }
    command = [
        sys.executable,
        "-P",
        "-m",
        "inferlog",
        "worker",
        "--drain",
        "--broker",
        broker,
        "--store",
        str(root),
    ]
    worker = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)
    if worker.returncode:
        raise Stop(f"the demo's worker failed:\n{worker.stderr}")


def _show(store: Store, root: Path) -> None:
    print(f"\nFiles in {root}:")
    for top in DATA_FOLDERS:
        for path, size in sorted(store.files(top).items()):
            print(f"  {size:>8,} B  {path}")
    print("\nA single call and a batch, as logged:")
    path = min(store.files(LOGS.name))
    with store.open(path) as file, decompressed(file, path) as content:
        lines = content.read().decode().splitlines()
    for line in (lines[0], *[line for line in lines if '"batch_size"' in line][:1]):
        print(f"  {line[:24]}…{line[line.rindex(']', 0, line.index('eval_duration')) - 4 :]}")
    report = Audit(store, range(MAX_TIME_MS), True, lambda _: None).run()
    if not report.ok:
        raise Stop(f"the demo's store is not whole; `inferlog verify --deep {root}` says why")
    print(
        f"\nVerified: {report.records_read:,} records read, {report.written:,} written, "
        f"{report.sampled_out} sampled out, {report.rejected} rejected (a request that was cut on purpose)."
    )


def _split(root: Path, name: str) -> tuple[Array, Array]:
    batches = list(read_batches(root / TRAINING.name / "digits" / name))
    labels = [batch.labels for batch in batches if batch.labels is not None]
    return np.concatenate([batch.features for batch in batches]), np.concatenate(labels)
