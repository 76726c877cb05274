"""What a model server would put on Kafka while it serves the digits."""

import itertools
import time
from collections.abc import Iterator

import orjson

from inferlog.pipeline.local.demo.model import Classifier
from inferlog.schemas.tensor import Array

_CALL_SIZES = (1, 1, 1, 4)


def events(model: Classifier, images: Array) -> Iterator[bytes]:
    """Single and batched calls over all the images, and last a broken one, to show a dead letter."""
    start, sizes = 0, itertools.cycle(_CALL_SIZES)
    while len(rows := images[start : start + next(sizes)]):
        began = time.perf_counter_ns()
        scores = model.scores(rows)
        duration_us = (time.perf_counter_ns() - began) // 1000
        pixels = rows.tolist()
        yield orjson.dumps(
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
    yield orjson.dumps({"model": "digits", "request": '{"pixels": [0, 0, 5', "outputs": {}})


def examples(images: Array, digits: Array) -> Iterator[bytes]:
    for number, (image, digit) in enumerate(zip(images.tolist(), digits.tolist(), strict=True)):
        split = "train" if number % 5 else "test"
        yield orjson.dumps(
            {"dataset": "digits", "id": f"image-{number}", "split": split, "features": image, "label": digit}
        )
