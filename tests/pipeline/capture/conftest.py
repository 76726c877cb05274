import asyncio
import socket
import threading

import pytest
import uvloop

from inferlog.client.connection import producer_options
from inferlog.client.recording import Recorder
from inferlog.client.sender import Senders
from inferlog.client.spool import SpoolSettings, spool_root
from inferlog.pipeline.capture.proxy import Relay, Traffic
from inferlog.pipeline.capture.upstream import Upstream
from tests.client.conftest import nowhere  # noqa: F401
from tests.client.halves import calls


@pytest.fixture
def on_loop():
    """Runs a coroutine on a loop in another thread. No callback of that loop may raise."""
    loop, failures = uvloop.new_event_loop(), []
    loop.set_exception_handler(lambda _, context: failures.append(context))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result(30)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    assert not failures


class Wire:
    """One end of a connection, which the test itself plays byte by byte."""

    def __init__(self, connection):
        connection.settimeout(10)
        self.socket, self.send, self._file = connection, connection.sendall, connection.makefile("rb")
        self.read = self._file.read

    def head(self):
        return b"".join(iter(lambda: self._file.readline() or pytest.fail("closed"), b"\r\n")) + b"\r\n"

    def expect(self, data):
        assert self.read(len(data)) == data

    def close(self):
        self._file.close()
        self.socket.close()


class Bench:
    """A proxy between two ends that the test plays, with Kafka away."""

    def __init__(self, on_loop, broker, upstream, max_body=10_000, **settings):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.listener.settimeout(10)
        options = producer_options(broker, None, False, None, None, "PLAIN", None)
        self.senders = Senders(options, 2**22, 0, SpoolSettings(spool_root(True)))
        settings = {"model": None, "service": "default"} | settings
        recorder = Recorder(self.senders, "inference-events", max_body, lambda _: None, **settings)
        self.traffic = Traffic(Upstream(upstream.format(port=self.listener.getsockname()[1])), recorder)

        async def listen():
            return await asyncio.get_running_loop().create_server(lambda: Relay(self.traffic), "127.0.0.1", 0)

        self._server = on_loop(listen())
        self.address = self._server.sockets[0].getsockname()

    def caller(self, data=b""):
        caller = Wire(socket.create_connection(self.address))
        caller.send(data)
        return caller

    def server(self):
        return Wire(self.listener.accept()[0])

    def call(self):
        return calls(self.senders, 1)[0]

    async def close(self):
        self._server.close()
        self.listener.close()
        for relay in list(self.traffic.relays):
            relay.cut()
        self.senders.close(0)


@pytest.fixture
def new_bench(on_loop, nowhere, monkeypatch):  # noqa: F811
    monkeypatch.setattr("inferlog.client.sender._TICK_SECONDS", 0.005)
    made = []

    def new(upstream="http://127.0.0.1:{port}", **settings):
        made.append(Bench(on_loop, nowhere, upstream, **settings))
        return made[-1]

    yield new
    for bench in made:
        on_loop(bench.close())


@pytest.fixture
def bench(new_bench):
    return new_bench()
