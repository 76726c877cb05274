"""Stores of simulated calls, and servers that answer as a test says."""

import csv
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tests.agents.logs.running import Captured, half_records
from tests.pipeline.evaluation.labelled import Labelled, label
from tests.pipeline.tables.stores import NOON


class Reply(NamedTuple):
    status: int
    body: object = b""
    headers: dict = {}  # noqa: RUF012


@contextmanager
def serving(answer):
    """Yield a server's `url` and what it has `seen`. `answer` gives a request's body or Reply."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version, wbufsize = "HTTP/1.1", 2**16

        def do_POST(self):
            data = self.rfile.read(int(self.headers["content-length"]))
            is_json = self.headers["content-type"] == "application/json"
            request = SimpleNamespace(path=self.path, headers=self.headers, data=data)
            request.json = json.loads(data) if is_json else None
            seen.append(request)
            if (reply := answer(request)) is None:  # hang up
                self.close_connection = True
                return
            status, body, headers = reply if type(reply) is Reply else Reply(200, reply)
            if type(body) is not Captured:
                body = Captured(body if type(body) is bytes else json.dumps(body).encode())
            self.send_response(status)
            own = {"content-type": body.content_type or "application/json", "content-length": len(body.data)}
            for name, value in (own | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.data)

        def log_message(self, *_):
            pass

    seen = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a caller that has given up
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", seen=seen)
        finally:
            server.shutdown()


class Compared(Labelled):
    def capture(self, pairs, start=0, **facts):
        """Log each request and response, with the id `c0`, `c1` and so on."""
        facts = {"http_status": 200, "route": "/predict"} | facts
        return self.commit(
            record
            for n, pair in enumerate(pairs, start)
            for record in half_records(*pair, id=f"c{n}", time_us=(NOON + n) * 1000, **facts)
        )

    def label_each(self, values):
        return self.label([label(f"c{n}", one) for n, one in enumerate(values) if one is not None])

    def synced(self):
        self.tables().table("m")
        return self

    def compare(self, *arguments):
        """Return the JSON, having checked the exit status."""
        result = self.run("compare", "m", "--json", *map(str, arguments))
        assert result.stdout, result.output
        found = json.loads(result.stdout)
        assert result.exit_code == (found["verdict"] == "worse")
        return found

    def replay(self, answer, *arguments):
        with serving(answer) as self.server:
            return self.compare("--candidate", self.server.url, *arguments)


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def predictions(folder, values, name="y"):
    """Return the flag for a file with these values of the calls `c0`, `c1` and so on."""
    rows = [(f"c{n}", json.dumps(one) if type(one) is list else one) for n, one in enumerate(values)]
    return "--predictions", write_csv(folder / "predictions.csv", [("id", name), *rows])


class Customers:
    """Customers who leave with a chance that a number decides, and models that see that number unclearly."""

    def __init__(self, count, seed=0):
        self.random = random = np.random.default_rng(seed)
        self.odds, self.teams = (
            random.normal(0, 2, count),
            random.choice(["Sales", "R&D", "Legal"], count, p=[0.15, 0.45, 0.4]),
        )
        self.labels = (random.random(count) < 1 / (1 + np.exp(-self.odds))).astype(int).tolist()
        ages = random.integers(18, 80, count).tolist()
        self.requests = [{"n": n, "team": team, "age": ages[n]} for n, team in enumerate(self.teams.tolist())]

    def scores(self, noise):
        odds = self.odds + noise * self.random.normal(size=len(self.odds))
        return (1 / (1 + np.exp(-odds))).round(6).tolist()

    def store(self, folder, scores, is_labelled=True, **settings):
        logs = Compared(folder, **settings).capture(
            zip(self.requests, ({"y": y} for y in scores), strict=True)
        )
        return (logs.label_each(self.labels) if is_labelled else logs).synced()
