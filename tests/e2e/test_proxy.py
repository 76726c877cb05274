"""`inferlog proxy` as a process, with real Kafka."""

import hashlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pytest

from tests.client.proxy import Proxy as KafkaGate
from tests.e2e.capture import capture_source, halves_on, is_open
from tests.e2e.harness import wait_until


class Echo(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/slow":
            self.server.entered.set()
            self.server.go_on.wait(30)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def echo():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.entered, server.go_on = threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def test_calls_pass_while_kafka_is_away_and_a_signal_lets_the_last_one_finish(rig, echo):
    rig.events += "-small"
    rig.create_topic(rig.events, partitions=3, configs={"max.message.bytes": "20000"})
    rig.settings["logs"]["topics"] = [rig.events]
    large = random.Random(1).randbytes(30_000)
    with KafkaGate(rig.address) as gate, httpx.Client() as web, ThreadPoolExecutor(1) as pool:
        flags = ["--upstream", echo.url, "--model", "m", "--broker", gate.address, "--max-spool", "110kB"]
        with capture_source(rig, "proxy", *flags) as proxy:
            assert web.post(proxy.url, content=large).content == large
            assert all(web.post(proxy.url, json={"id": n}).json() == {"id": n} for n in range(100))
            dropped = proxy.metric("capture_dropped_total")
            assert 0 < dropped < 200 and proxy.metric("capture_responses_total") == 101
            assert web.get(f"http://127.0.0.1:{proxy.port}/readyz").is_success
            gate.listen()
            wait_until(lambda: proxy.metric("capture_sent_total") == 202 - dropped)
            assert proxy.metric("capture_bodies_left_out_total") == 2

            last = pool.submit(httpx.post, proxy.url + "/slow", json={"id": "last"})
            assert echo.entered.wait(30)
            proxy.process.terminate()
            wait_until(lambda: not is_open(proxy.own_port))
            echo.go_on.set()
            assert last.result().json() == {"id": "last"} and proxy.process.wait(30) == 0
            assert "can't send" in proxy.log and "queue_full" in proxy.log
            assert proxy.log.count("works again") == 1
    halves = halves_on(rig)
    assert [half.sha256 for half in halves if half.size] == [hashlib.sha256(large).hexdigest()] * 2
    ids = [*range(100 - int(dropped) // 2), "last"]
    assert sorted(str(half.id) for half in halves if not half.size) == sorted(map(str, ids * 2))


def test_a_sample_keeps_whole_calls_uploads_pass_and_only_loopback_is_bound(rig, echo):
    flags = ["--upstream", echo.url, "--sample-pct", 50, "--route", "/predict"]
    with capture_source(rig, "proxy", *flags) as proxy, httpx.Client(base_url=proxy.url) as web:
        bound = [one.laddr for one in psutil.Process(proxy.process.pid).net_connections() if not one.raddr]
        assert sorted(bound) == sorted(("127.0.0.1", port) for port in (proxy.port, proxy.own_port))
        assert all(web.post("/predict", json={"id": n}).is_success for n in range(40))
        upload = web.build_request("POST", "/upload", files={"file": random.Random(1).randbytes(5_000_000)})
        assert web.send(upload).content == upload.read()
        assert proxy.stop() == 0
    kept = [n for n in range(40) if hashlib.md5(b":%d" % n).digest()[0] < 128]
    assert sorted((half.id, half.sample_pct) for half in halves_on(rig)) == [
        (n, 50) for n in sorted(kept * 2)
    ]
