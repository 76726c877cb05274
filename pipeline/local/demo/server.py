"""A model server with TensorFlow Serving's REST API. It knows nothing of inferlog."""

import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Row = dict[str, Any]
Model = Callable[[Row], float]


def route(version: str) -> str:
    return f"/v1/models/churn/versions/{version}:predict"


def predict(model: Model, body: Row) -> tuple[int, Row]:
    """The status and the body of the answer."""
    rows = body["instances"]
    if empty := [name for row in rows for name, value in row.items() if value is None]:
        return 400, {"error": f"{empty[0]} must not be null"}
    return 200, {"predictions": [{"risk": round(model(row), 4)} for row in rows]}


@contextmanager
def serving(versions: Mapping[str, Model]) -> Iterator[str]:
    """Gives the server's URL. Versions can be added while it runs."""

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
