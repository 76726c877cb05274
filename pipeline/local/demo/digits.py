"""A server that writes to Kafka itself: its events become mly lines, and its examples shards."""

import itertools
import json
import time
from collections.abc import Iterator
from importlib.resources import as_file, files

import numpy as np

from inferlog.pipeline.local.demo.model import Classifier, read_split
from inferlog.pipeline.local.demo.server import Row
from inferlog.pipeline.local.demo.shell import DRAIN, Shell, expect, heading, prompt, quote, say
from inferlog.pipeline.local.demo.traffic import write_jsonl
from inferlog.schemas.tensor import Array

FILES = ("events.jsonl", "examples.jsonl")
_CREDIT = "by E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0"
_CALL_SIZES = (1, 1, 1, 4)
_FIRST_IMAGES = 100


def log_and_train(shell: Shell) -> None:
    heading("A server can also write to Kafka itself")
    say(f"This one reads handwritten digits ({_CREDIT}).")
    say("It sends an event for each call, one of them cut on purpose, and each image as a training example.")
    images, digits = _load()
    served = Classifier(images[:_FIRST_IMAGES], digits[:_FIRST_IMAGES])
    images, digits = images[_FIRST_IMAGES:], digits[_FIRST_IMAGES:]
    for name, values in zip(FILES, (_events(served, images), _examples(images, digits)), strict=True):
        write_jsonl(shell.folder / name, values)
        shell.run(f"send {name.removesuffix('.jsonl')} {name}")
    shell.run(DRAIN)

    say("Its calls are logged in the flat format of viant/mly. A single call and a batch, shortened:")
    prompt("inferlog cat store/logs/digits")
    lines = shell.read("cat store/logs/digits").splitlines()
    rows = sum(json.loads(line).get("batch_size", 1) for line in lines)
    expect(rows == len(images), "each image's call is logged")
    for line in (lines[0], next(line for line in lines if '"batch_size"' in line)):
        quote(f"{line[:24]}…{line[line.rindex(']', 0, line.index('eval_duration')) - 4 :]}")

    train, test = (read_split(shell.folder / "store/training/digits" / name) for name in ("train", "test"))
    before, after = served.accuracy(*test), Classifier(*train).accuracy(*test)
    expect(len(train[1]) + len(test[1]) == len(images), "each example is in a shard")
    expect(after > before, "more examples make a better model")
    say(
        f"The examples are SageMaker recordIO-protobuf shards in store/training. Training on "
        f"{len(train[1]):,} of them, in place of {_FIRST_IMAGES} images, lifts accuracy on the other "
        f"{len(test[1])} from {before:.1%} to {after:.1%}."
    )


def _load() -> tuple[Array, Array]:
    with as_file(files("inferlog.pipeline.local.demo") / "digits.csv.gz") as path:
        table = np.loadtxt(path, np.int64, delimiter=",")
    return table[:, :-1], table[:, -1]


def _events(model: Classifier, images: Array) -> Iterator[Row]:
    """Single and batched calls over all the images, and last a broken one, to show a dead letter."""
    start, sizes = 0, itertools.cycle(_CALL_SIZES)
    while len(rows := images[start : start + next(sizes)]):
        began = time.perf_counter_ns()
        scores = model.scores(rows)
        duration_us = (time.perf_counter_ns() - began) // 1000
        pixels = rows.tolist()
        yield (
            {
                "model": "digits",
                "id": f"call-{start}",
                "request": {"pixels": pixels, "batch_size": len(rows)}
                if len(rows) > 1
                else {"pixels": pixels[0]},
                "outputs": {
                    "digit": scores.argmax(axis=1, keepdims=True).tolist(),
                    "confidence": scores.max(axis=1, keepdims=True).round(4).tolist(),
                },
                "eval_duration_us": duration_us,
            }
        )
        start += len(rows)
    yield ({"model": "digits", "request": '{"pixels": [0, 0, 5', "outputs": {}})


def _examples(images: Array, digits: Array) -> Iterator[Row]:
    for number, (image, digit) in enumerate(zip(images.tolist(), digits.tolist(), strict=True)):
        split = "train" if number % 5 else "test"
        yield (
            {"dataset": "digits", "id": f"image-{number}", "split": split, "features": image, "label": digit}
        )
