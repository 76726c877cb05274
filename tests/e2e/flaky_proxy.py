"""Stands before an S3 server, and refuses some requests or loses their replies."""

import http.client
import random
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_REFUSALS = {
    403: (403, "AccessDenied"),
    500: (500, "InternalError"),
    503: (503, "SlowDown"),
    "unavailable": (503, "ServiceUnavailable"),
}


class FlakyProxy(ThreadingHTTPServer):
    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint, self.upstream_port = f"http://127.0.0.1:{self.server_port}", upstream_port
        self.random, self.rate, self.faults = random.Random(0), 0, Counter()
        self.requests = []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def fault(self, request):
        return self.random.choice([403, 503, "lost reply"]) if self.random.random() < self.rate else None

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def forward(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append(request := f"{self.command} {self.path}")
        fault = proxy.fault(request)
        proxy.faults[fault] += 1
        if fault in _REFUSALS:
            status, code = _REFUSALS[fault]
            answer = f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()
            return self.reply(status, [("Content-Length", len(answer))], answer)
        upstream = http.client.HTTPConnection("127.0.0.1", proxy.upstream_port)
        upstream.request(
            self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"}
        )
        response = upstream.getresponse()
        answer = response.read()
        upstream.close()
        if fault:
            self.close_connection = True
        else:
            self.reply(response.status, response.getheaders(), answer)

    def reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
