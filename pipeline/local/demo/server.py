"""A plain HTTP server for the demo's models, and a caller for it. Neither knows anything of inferlog."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from inferlog.pipeline.errors import Stop


@dataclass(frozen=True)
class Body:
    """The body of a request or an answer."""

    content: bytes
    content_type: str

    @classmethod
    def of_json(cls, value: object) -> "Body":
        return cls(json.dumps(value).encode(), "application/json")


# Takes a request, and returns the status and the answer. Bytes are the events of a stream.
Endpoint = Callable[[Body], tuple[int, Body | Iterator[bytes]]]


@contextmanager
def serving(endpoints: Mapping[str, Endpoint]) -> Iterator[str]:
    """Answer POST requests to these paths, and yield the server's URL."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            content = self.rfile.read(int(self.headers["Content-Length"]))
            status, answer = endpoints[self.path](Body(content, self.headers["Content-Type"]))
            self.send_response(status)
            if isinstance(answer, Body):
                self._send_whole(answer)
            else:
                self._send_stream(answer)

        def _send_whole(self, answer: Body) -> None:
            self.send_header("Content-Type", answer.content_type)
            self.send_header("Content-Length", str(len(answer.content)))
            self.end_headers()
            self.wfile.write(answer.content)

        def _send_stream(self, events: Iterator[bytes]) -> None:
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for event in events:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))
            self.wfile.write(b"0\r\n\r\n")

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


def post(port: int, path: str, requests: Mapping[str, Body]) -> list[int]:
    """Send each request with its key as the call's id, and return the statuses of the answers."""
    statuses = []
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        for call_id, request in requests.items():
            headers = {"Content-Type": request.content_type, "X-Request-Id": call_id}
            connection.request("POST", path, request.content, headers)
            answer = connection.getresponse()
            answer.read()
            statuses.append(answer.status)
    except HTTPException as error:
        raise Stop(f"the proxy did not answer the demo's call: {error!r}") from None
    finally:
        connection.close()
    return statuses
