"""`inferlog proxy` for HTTP: relays each caller's connection to one upstream server, and records calls.

Bytes are forwarded as they arrive, so uploads of any size, endless streams and WebSockets pass.

A caller that hangs up during a stream cancels its call. Before the stream begins, the caller may only have
closed its sending side, so that is passed on and the upstream decides. An empty answer is then logged as a
hang-up.

A request of up to 1 MiB is sent once more if the upstream had closed the connection as idle. A POST is sent
again only if the upstream can't have read it.
"""

import asyncio
import fcntl
import logging
import termios
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import cast

from inferlog.client.recording import Recorder, Recording
from inferlog.pipeline.capture.http_messages import Broken, End, Event, Head, Reader, framed
from inferlog.pipeline.capture.proxying import HUNG_UP, STOPPED
from inferlog.pipeline.capture.upstream import Upstream

log = logging.getLogger(__name__)
# For a new caller's first head, and for the rest of a request whose server is gone.
_WAIT_SECONDS = 30
_IDEMPOTENT = (b"GET", b"HEAD", b"OPTIONS", b"TRACE", b"PUT", b"DELETE")
# Copies of requests, for when the server turns out to have closed the connection: of one, and of all.
_COPY_BYTES, _ALL_COPIES_BYTES = 2**20, 2**24
# A connection that was closed as idle is reset within a round trip. A later reset may follow a crash.
_RESET_SECONDS = 0.5


@dataclass
class Traffic:
    """What all connections of a proxy have in common."""

    upstream: Upstream
    recorder: Recorder
    relays: set["Relay"] = field(default_factory=set)
    answers: Counter[int] = field(default_factory=Counter)
    copied_bytes: int = 0


@dataclass(slots=True)
class _Exchange:
    request: Head
    recording: Recording | None
    chunked: bool
    request_over: bool = False
    response: Head | None = None
    response_chunked: bool = False
    response_over: bool = False
    # All that was sent on a connection that had been idle, until the server's first byte.
    copy: bytearray | None = None
    began_at: float = 0


class Relay(asyncio.Protocol):
    """One caller's connection, joined to one of its own to the upstream server.

    The two live and die together, so the server's keep-alive rules hold for the caller, and a caller that
    hangs up cancels its call. One call passes at a time; a pipelined one waits.
    """

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._requests, self._responses = Reader(requests=True), Reader(requests=False)
        self._pending: deque[Event] = deque()
        self._exchange: _Exchange | None = None
        self._server: asyncio.Transport | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._server_gone = self._server_full = self._tunnel = self._last_call = self._caller_ended = False

    # The caller's side.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._caller = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(_WAIT_SECONDS, transport.close)
        self._address = str((transport.get_extra_info("peername") or ["unknown"])[0]).encode()
        self._traffic.relays.add(self)

    def data_received(self, data: bytes) -> None:
        if self._tunnel:
            self._to_server(data)
        else:
            self._pending += self._requests.feed(data)
            self._advance()

    def eof_received(self) -> bool:
        """A caller may close its sending side and still wait. Pass that on, for the server to interpret."""
        exchange, server = self._exchange, self._server
        # One that does so in the middle of a stream has heard enough.
        is_waiting = exchange and exchange.request_over and not exchange.response_chunked
        if is_waiting and server and server.can_write_eof():
            self._caller_ended = self._last_call = True
            self._drop_copy()
            server.write_eof()
        return self._caller_ended

    def pause_writing(self) -> None:
        if self._server:
            self._server.pause_reading()

    def resume_writing(self) -> None:
        if self._server:
            self._server.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._traffic.relays.discard(self)
        self._timer.cancel()
        self._stop(HUNG_UP)

    def finish(self) -> None:
        """Close after the call that is under way, if any."""
        self._last_call = True
        if not self._exchange and not self._tunnel:
            self._caller.close()

    def cut(self) -> None:
        self._stop(STOPPED)
        self._caller.abort()

    def _stop(self, why: str) -> None:
        if self._exchange and self._exchange.recording:
            self._exchange.recording.end(why)
        self._drop_copy()
        server, self._server, self._exchange = self._server, None, None
        self._pending.clear()
        self._requests.close()
        self._responses.close()
        if self._connecting:
            self._connecting.cancel()
        if server:
            server.close() if self._tunnel else server.abort()

    def _advance(self) -> None:
        while self._pending and not self._caller.is_closing():
            exchange, event = self._exchange, self._pending[0]
            if exchange and (exchange.request_over or self._connecting):
                break
            self._pending.popleft()
            if isinstance(event, Broken):
                self._refuse(
                    400, "this is not HTTP/1, or its head is too long; gRPC needs a grpc:// upstream"
                )
            elif isinstance(event, Head):
                self._begin(event)
            elif exchange:
                self._to_server(framed(event, exchange.chunked))
                if isinstance(event, End):
                    exchange.request_over = True
                    if exchange.recording:
                        exchange.recording.request_ended()
                    self._next_if_over(exchange)
                elif exchange.recording:
                    exchange.recording.request_data(event)
        self._pace()

    def _pace(self) -> None:
        if not (self._caller.is_closing() or self._caller_ended):
            is_held = self._server_full or self._pending
            self._caller.pause_reading() if is_held else self._caller.resume_reading()

    def _begin(self, request: Head) -> None:
        if request.method == b"CONNECT":
            return self._refuse(405, "this proxy forwards only to its upstream")
        upstream = self._traffic.upstream
        path = upstream.direct(request, self._address)
        recording = self._traffic.recorder.begin(request.method.decode(), path, request.named, upstream.root)
        self._exchange = exchange = _Exchange(request, recording, request.chunked)
        if self._server:
            exchange.copy, exchange.began_at = bytearray(), time.monotonic()
            self._to_server(request.written())
        else:
            self._timer.cancel()
            self._connecting = asyncio.create_task(self._connect(request.written()))

    async def _connect(self, start: bytes) -> None:
        try:
            await self._traffic.upstream.connect(lambda: _ServerSide(self))
            self._to_server(start)
        except OSError as error:
            self.server_lost(f"the upstream server can't be reached ({type(error).__name__})")
        self._connecting = None
        self._advance()

    def _to_server(self, data: bytes) -> None:
        if self._server and data and not self._server.is_closing():
            self._server.write(data)
        if self._exchange and (copy := self._exchange.copy) is not None:
            copy += data
            self._traffic.copied_bytes += len(data)
            if len(copy) > _COPY_BYTES or self._traffic.copied_bytes > _ALL_COPIES_BYTES:
                self._drop_copy()

    def _drop_copy(self) -> None:
        if self._exchange and self._exchange.copy is not None:
            self._traffic.copied_bytes -= len(self._exchange.copy)
            self._exchange.copy = None

    def _next_if_over(self, exchange: _Exchange) -> None:
        if exchange.request_over and exchange.response_over:
            self._exchange = None
            both_stay = exchange.request.keep_alive and exchange.response and exchange.response.keep_alive
            if self._server_gone or self._last_call or not both_stay:
                self._caller.close()

    def _refuse(self, status: int, why: str) -> None:
        if not (self._exchange and self._exchange.response):
            self._answer(status, why)
        self._stop(why)
        self._caller.close()

    def _answer(self, status: int, why: str) -> None:
        """Send a response of the proxy's own, which is the connection's last."""
        body = f"inferlog proxy: {why}\n".encode()
        fields = [(b"content-type", b"text/plain"), (b"content-length", b"%d" % len(body))]
        head = Head(b"1.1", b"", status, HTTPStatus(status).phrase.encode(), fields, {}, keep_alive=False)
        self._last_call = True
        self._send_head(head, why)
        if not (self._exchange and self._exchange.request.method == b"HEAD"):
            self._caller.write(body)

    def _send_head(self, response: Head, error: str | None = None) -> None:
        self._traffic.answers[response.status] += 1
        if exchange := self._exchange:
            exchange.response, exchange.response_chunked = response, response.chunked
            if exchange.recording:
                response.fields.append(
                    exchange.recording.response_began(response.status, response.named, error)
                )
        if self._last_call:
            response.replace(b"connection", b"close")
        self._caller.write(response.written())

    # The server's side.

    def server_made(self, transport: asyncio.Transport) -> None:
        self._server = transport

    def server_full(self, is_full: bool) -> None:
        self._server_full = is_full
        self._pace()

    def server_data(self, data: bytes) -> None:
        if self._caller.is_closing():
            return
        if self._tunnel:
            return self._caller.write(data)
        self._drop_copy()
        for event in self._responses.feed(data):
            exchange = self._exchange
            if not exchange or exchange.response_over or isinstance(event, Broken):
                self.server_lost("the upstream server's answer is not HTTP/1")
                break
            if isinstance(event, Head):
                if not self._pass_head(exchange, event):
                    break
            elif exchange.response:
                self._pass_body(exchange, event)
        if self._pending:
            self._advance()

    def _pass_head(self, exchange: _Exchange, response: Head) -> bool:
        """Forward a response's head. Return False if the rest of what was read is no part of it."""
        if response.status == 101:
            self._caller.write(response.written() + self._responses.rest)
            if exchange.recording:
                exchange.recording.response_began(101, {})
                exchange.recording.response_ended()
            self._tunnel = True
            self._pending.clear()
            self._pace()
            return False
        if response.status < 200:
            self._caller.write(response.written())
            return True
        if b"location" in response.named:
            self._traffic.upstream.redirect(response)
        # llama.cpp stops work for a caller that has left, and answers 200 with no body.
        is_given_up = (
            self._caller_ended and response.status == 200 and response.named.get(b"content-length") == b"0"
        )
        self._send_head(response, HUNG_UP if is_given_up else None)
        # The head of these may describe a body, but none follows.
        if exchange.request.method == b"HEAD" or response.status in (204, 304):
            self._responses.restart()
            exchange.response_chunked = False
            response.keep_alive = response.named.get(b"connection", b"").lower() != b"close"
            self._pass_body(exchange, End([]))
            return False
        return True

    def _pass_body(self, exchange: _Exchange, event: bytes | End) -> None:
        # The recording comes first, so that a call is in the spool before its caller has the whole answer.
        if recording := exchange.recording:
            recording.response_ended() if isinstance(event, End) else recording.response_data(event)
        self._caller.write(framed(event, exchange.response_chunked))
        if isinstance(event, End):
            self._end_response(exchange, None)

    def _end_response(self, exchange: _Exchange, error: str | None) -> None:
        exchange.response_over = True
        if exchange.recording:
            exchange.recording.response_ended(error)
        self._next_if_over(exchange)

    def server_closed(self, *, was_reset: bool, is_unread: bool) -> None:
        """Send the request again if it met a connection that was closed as idle, and if that is safe."""
        exchange = self._exchange
        if exchange and (copy := exchange.copy) is not None and not self._caller.is_closing():
            is_unread |= was_reset and time.monotonic() < exchange.began_at + _RESET_SECONDS
            self._drop_copy()
            if is_unread or exchange.request.method in _IDEMPOTENT:
                self._server, self._server_full = None, False
                self._connecting = asyncio.create_task(self._connect(bytes(copy)))
                return
        self.server_lost(
            HUNG_UP if self._caller_ended else "the upstream server hung up", cleanly=not was_reset
        )

    def server_lost(self, why: str, *, cleanly: bool = False) -> None:
        if self._server_gone or self._caller.is_closing():
            return
        if self._server:
            self._server.abort()
        self._server, self._server_gone, self._server_full = None, True, False
        exchange = self._exchange
        if not exchange or self._tunnel:
            return self._caller.close()
        if not (response := exchange.response):
            if not self._caller_ended:
                self._answer(502, why)
            self._end_response(exchange, why)
        elif not exchange.response_over:
            ends_by_closing = not response.chunked and b"content-length" not in response.named
            self._end_response(exchange, None if cleanly and ends_by_closing else why)
        if self._exchange:
            # The rest of the request is still read: for its line, and lest closing reset the answer.
            self._timer = asyncio.get_running_loop().call_later(_WAIT_SECONDS, self._caller.close)
            self._pace()


class _ServerSide(asyncio.Protocol):
    def __init__(self, relay: Relay) -> None:
        self._relay, self._is_unread = relay, False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._relay.server_made(cast(asyncio.Transport, transport))

    def data_received(self, data: bytes) -> None:
        self._relay.server_data(data)

    def pause_writing(self) -> None:
        self._relay.server_full(True)

    def resume_writing(self) -> None:
        self._relay.server_full(False)

    def eof_received(self) -> None:
        """Bytes that the server has not acknowledged by now came after it had closed."""
        with suppress(OSError, AttributeError):
            unacknowledged = fcntl.ioctl(self._transport.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4))
            self._is_unread = any(unacknowledged)

    def connection_lost(self, exc: Exception | None) -> None:
        self._relay.server_closed(was_reset=exc is not None, is_unread=self._is_unread)


class HttpProxy:
    """Accepts callers, and gives each a relay."""

    def __init__(self, upstream: Upstream, recorder: Recorder) -> None:
        self._traffic = Traffic(upstream, recorder)
        self.answers = self._traffic.answers

    @property
    def connections(self) -> int:
        return len(self._traffic.relays)

    async def listen(self, host: str, port: int) -> None:
        self._server = await asyncio.get_running_loop().create_server(
            lambda: Relay(self._traffic), host, port, backlog=2048
        )

    async def drain(self, seconds: float) -> None:
        self._server.close()
        relays, deadline = self._traffic.relays, time.monotonic() + seconds
        while relays and time.monotonic() < deadline:
            for relay in list(relays):
                relay.finish()
            await asyncio.sleep(0.05)
        if relays:
            log.warning("cutting %d connection(s) that outlasted shutdown_timeout", len(relays))
        for relay in list(relays):
            relay.cut()
