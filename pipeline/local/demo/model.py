"""The demo's data and its classifier."""

from importlib.resources import as_file, files

import numpy as np

from inferlog.schemas.tensor import Array

CREDIT = "handwritten digits by E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0"


def load_digits() -> tuple[Array, Array]:
    with as_file(files("inferlog.pipeline.local.demo") / "digits.csv.gz") as path:
        table = np.loadtxt(path, np.int64, delimiter=",")
    return table[:, :-1], table[:, -1]


class Classifier:
    """Softmax regression, fitted by gradient descent."""

    def __init__(self, images: Array, digits: Array) -> None:
        self._weights = np.zeros((images.shape[1], 10))
        wanted = np.eye(10)[digits.astype(int)]
        for _ in range(500):
            self._weights -= images.T @ (self.scores(images) - wanted) / (200 * len(images))

    def scores(self, images: Array) -> Array:
        logits = images @ self._weights
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))

    def accuracy(self, images: Array, digits: Array) -> float:
        return float(np.mean(self.scores(images).argmax(axis=1) == digits))
