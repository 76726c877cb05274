"""The demo's one kind of model."""

from pathlib import Path

import numpy as np

from inferlog.pipeline.training.reader import read_batches
from inferlog.schemas.tensor import Array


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

    def accuracy(self, features: Array, labels: Array) -> float:
        return float(np.mean(self.scores(features).argmax(axis=1) == labels))

    def _inputs(self, features: Array) -> Array:
        return np.column_stack([(features - self._mean) / self._scale, np.ones(len(features))])

    def _softmax(self, inputs: Array) -> Array:
        logits = inputs @ self._weights
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def read_split(path: Path) -> tuple[Array, Array]:
    """The features and labels in a folder of shards, or in a manifest's."""
    (batch,) = read_batches(path, batch_size=10**6)
    assert batch.labels is not None
    return batch.features, batch.labels
