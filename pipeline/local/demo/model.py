"""The demo's classifier, and TensorFlow Serving's REST API for the churn model."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from inferlog.pipeline.local.demo.server import Body, Endpoint
from inferlog.pipeline.training.arrays import read_batches
from inferlog.schemas.tensor import Array

Row = dict[str, Any]
Model = Callable[[Row], float]


class Classifier:
    """Softmax regression, fitted by gradient descent. The classes are 0, 1, 2…"""

    def __init__(self, features: Array, labels: Array) -> None:
        # The 1 keeps a feature that hardly varies from being blown up.
        self._mean, self._scale = features.mean(axis=0), np.hypot(features.std(axis=0), 1)
        inputs, wanted = self._inputs(features), np.eye(int(labels.max()) + 1)[labels.astype(int)]
        self._weights = np.zeros((inputs.shape[1], wanted.shape[1]))
        for _ in range(300):
            self._weights -= inputs.T @ (self._softmax(inputs) - wanted) / len(inputs)

    def scores(self, features: Array) -> Array:
        return self._softmax(self._inputs(features))

    def _inputs(self, features: Array) -> Array:
        return np.column_stack([(features - self._mean) / self._scale, np.ones(len(features))])

    def _softmax(self, inputs: Array) -> Array:
        logits = inputs @ self._weights
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def read_split(path: Path) -> tuple[Array, Array]:
    """Return the features and labels of a manifest or a folder of shards."""
    (batch,) = read_batches(path, batch_size=10**6)
    assert batch.labels is not None
    return batch.features, batch.labels


def route(version: str) -> str:
    return f"/v1/models/churn/versions/{version}:predict"


def predict(model: Model, body: Row) -> tuple[int, Row]:
    """Return the status and the body of the answer."""
    rows = body["instances"]
    if empty := [name for row in rows for name, value in row.items() if value is None]:
        return 400, {"error": f"{empty[0]} must not be null"}
    return 200, {"predictions": [{"risk": round(model(row), 4)} for row in rows]}


def endpoint(model: Model) -> Endpoint:
    def answer(request: Body) -> tuple[int, Body]:
        status, body = predict(model, json.loads(request.content))
        return status, Body.of_json(body)

    return answer
