"""The demo's model, and a server for it with TensorFlow Serving's REST API. It knows nothing of inferlog."""

import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np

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

    def accuracy(self, features: Array, labels: Array) -> float:
        return float(np.mean(self.scores(features).argmax(axis=1) == labels))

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


@contextmanager
def serving(versions: Mapping[str, Model]) -> Iterator[str]:
    """Yield the server's URL. Versions can be added while it runs."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, answer = predict(versions[re.split("[/:]", self.path)[-2]], body)
            content = json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        def handle_error(self, *_: Any) -> None:
            """At Ctrl-C the proxy goes in the middle of a call. Any other fault reaches the caller."""

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
