"""The providers' own clients call through the proxy, and each line holds what its client put together."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random

import pytest

from tests.e2e.capture import capture_source, records_on
from tests.llm.calls import PATHS, Said
from tests.llm.sdks import KEY, QUESTION, Clients, summary_of_line
from tests.pipeline.tables.stores import Logs


@pytest.fixture
def upstream():
    """A server that answers each provider's path with the next seeded stream."""
    rng = Random(0)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            [provider] = (name for name, path in PATHS.items() if self.path.startswith(path))
            stream = Said(rng).stream(provider)
            self.send_response(200)
            self.send_header("content-type", stream.content_type)
            self.end_headers()
            self.wfile.write(stream.data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_each_line_holds_what_the_client_returned(rig, upstream):
    with capture_source(rig, "proxy", "--upstream", upstream) as proxy:
        clients = Clients(proxy.url)
        returned = {name: [getattr(clients, name)() for _ in range(25)] for name in PATHS}
        assert proxy.stop() == 0
    rig.drain("--agent", "logs")
    for name, path in PATHS.items():
        lines = [line for line in rig.lines() if line["route"] == path]
        assert sorted(map(repr, map(summary_of_line, lines))) == sorted(map(repr, returned[name])), name
        assert all(0 < line["outputs"]["first_token_us"] <= line["eval_duration_us"] for line in lines)
    query = "SELECT model_version, error, messages[1].text, len(messages), count(*) FROM m GROUP BY ALL"
    assert Logs(rig.store).sql(query) == [("m-1", None, QUESTION, 1, 125)]
    assert KEY not in repr([(record.headers, record.value) for record in records_on(rig)])
