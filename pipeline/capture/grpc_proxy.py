"""`inferlog proxy` for gRPC: relays every method's messages as bytes, and records ModelInfer calls.

Metadata, deadlines, cancellation and status pass through. Compressed messages are forwarded uncompressed.
ModelStreamInfer is not recorded, because nothing ties its responses to its requests: a model may answer one
request many times, or many requests once.

A passed deadline is logged as status 504, and an upstream that is down as 503. A call that has come through
32 proxies is refused as a loop.

To bound memory, a ModelInfer call waits while the requests under way add up to 64 MiB. Answers don't count
toward that: each call holds its answer until the caller has read it.
"""

import asyncio
import errno
import logging
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

import grpc  # type: ignore[import-untyped]

from inferlog.client.recording import Recorder
from inferlog.pipeline.capture.admission import Admission
from inferlog.pipeline.capture.grpc_calls import (
    HTTP_STATUS,
    MODEL_INFER,
    Metadata,
    record_answer,
    record_request,
)
from inferlog.pipeline.capture.grpc_channels import BOTH_SIDES, Channels, address
from inferlog.pipeline.capture.proxying import HUNG_UP, STOPPED
from inferlog.pipeline.capture.upstream import Upstream
from inferlog.pipeline.errors import SetupError

log = logging.getLogger(__name__)
Context: TypeAlias = grpc.aio.ServicerContext
_TO_CALLERS = BOTH_SIDES | {
    # By default a second process could listen on the same port, and would get a share of the calls.
    "grpc.so_reuseport": 0,
    # Callers may ping as often as their server allowed, which we can't know.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_ping_strikes": 0,
    # By default, a burst of over 1,000 calls has some cancelled.
    "grpc.server.max_pending_requests": 10_000,
    "grpc.server.max_pending_requests_hard_limit": 10_000,
}
_ALL_REQUESTS_BYTES = 2**26
# A caller cancels its call when its deadline passes, and our copy of the deadline is a little later.
_DEADLINE_SLACK_SECONDS = 0.1
# How long to wait for a status that may have come with empty headers.
_STATUS_SECONDS = 0.05
_FORWARDED_FOR = "x-forwarded-for"
_MAX_HOPS = 32
_KEY, _TEXT = re.compile(r"[0-9a-z_.-]+"), re.compile(r"[ -~]*")
# Methods that nobody expects in the log: health, reflection, and Open Inference's own but for inference.
_HOUSEKEEPING = re.compile(r"/grpc\.|/inference\.(?!.*Infer$)")
_MAX_WARNINGS = 20


class _Status(NamedTuple):
    code: grpc.StatusCode
    details: str = ""
    trailers: Metadata = ()
    response: bytes | None = None  # of a unary method, which sends it together with its status


class GrpcProxy:
    """A gRPC server that has every method."""

    def __init__(self, upstream: Upstream, recorder: Recorder) -> None:
        if not recorder.is_call(MODEL_INFER, ""):
            raise SetupError(f"with this --route nothing would be logged: over gRPC, a call is {MODEL_INFER}")
        self._upstream, self._recorder = upstream, recorder
        self._admission = Admission(_ALL_REQUESTS_BYTES)
        self.answers: Counter[int] = Counter()
        self._peers: dict[asyncio.Task[Any], str] = {}  # of the calls that are under way
        self._warned_of: set[str] = set()
        self._is_cutting = False

    @property
    def connections(self) -> int:
        """gRPC doesn't tell of idle connections, so these are the ones that have a call under way."""
        return len(set(self._peers.values()))

    async def listen(self, host: str, port: int) -> None:
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
        self._server = grpc.aio.server(handlers=[self], options=list(_TO_CALLERS.items()))
        try:
            self._server.add_insecure_port(address(host, port))
        except RuntimeError:
            raise OSError(errno.EADDRINUSE, "the port is taken, or is not ours to listen on") from None
        self._channels = Channels(self._upstream)
        await self._server.start()

    async def drain(self, seconds: float) -> None:
        closing = asyncio.create_task(self._server.stop(seconds + 1))
        await asyncio.wait([closing], timeout=seconds)
        if self._peers and not closing.done():
            log.warning("cutting %d call(s) that outlasted shutdown_timeout", len(self._peers))
            self._is_cutting = True
        await self._server.stop(None)
        # Each call must be in the spool before the producer closes.
        await asyncio.wait([closing, *self._peers])
        await self._channels.close()

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler:
        """Return a method's handler, for gRPC. On the wire, any kind of method is a stream both ways."""
        if details.method == MODEL_INFER:
            return grpc.stream_unary_rpc_method_handler(partial(self._serve, self._infer))
        self._warn_once(details.method[:200])
        return grpc.stream_stream_rpc_method_handler(
            partial(self._serve, partial(self._relay, details.method))
        )

    def _warn_once(self, method: str) -> None:
        is_news = method not in self._warned_of and len(self._warned_of) < _MAX_WARNINGS
        if is_news and not _HOUSEKEEPING.match(method):
            self._warned_of.add(method)
            log.warning("calls of %r pass, but only those of ModelInfer are logged", method)

    async def _serve(
        self, forward: Callable[[Context, Metadata], Awaitable[_Status]], _: object, context: Context
    ) -> bytes | None:
        """Handle one call. gRPC cancels this task when the caller hangs up or its deadline passes."""
        task = asyncio.current_task()
        assert task
        self._peers[task] = peer = context.peer()
        try:
            given = context.invocation_metadata()
            hops = ", ".join([*(value for key, value in given if key == _FORWARDED_FOR), _host_of(peer)])
            if hops.count(",") >= _MAX_HOPS:
                why = f"inferlog proxy: {_MAX_HOPS} proxies in a row; does --upstream lead back here?"
                status = _Status(grpc.StatusCode.FAILED_PRECONDITION, why)
            else:
                others = [(key, value) for key, value in given if key != _FORWARDED_FOR]
                status = await forward(context, _sendable([*others, (_FORWARDED_FOR, hops)]))
        finally:
            del self._peers[task]
        self.answers[HTTP_STATUS[status.code.name]] += 1
        if status.code is not grpc.StatusCode.OK:
            await context.abort(status.code, status.details, status.trailers)
        context.set_details(status.details)
        context.set_trailing_metadata(status.trailers)
        return status.response

    async def _infer(self, context: Context, metadata: Metadata) -> _Status:
        """Forward a ModelInfer call, and record it before the caller has any of the answer."""
        async with self._admission.admitted() as measured:
            if (request := await context.read()) is grpc.aio.EOF:
                await context.read()  # which is cancelled if the caller has hung up, or sent too much
                return _Status(grpc.StatusCode.UNIMPLEMENTED, "inferlog proxy: the call has no request")
            measured(len(request))
            recording = record_request(self._recorder, context.invocation_metadata(), request)
            try:
                async with self._channels.lend() as channel:
                    call = channel.unary_unary(MODEL_INFER)(
                        request, metadata=metadata, timeout=context.time_remaining()
                    )
                    response = b""
                    with suppress(grpc.aio.AioRpcError):
                        response = await call
                    headers, status = _sendable(await call.initial_metadata()), await _status_of(call)
                id = record_answer(recording, status.code.name, status.details, response or b"")
            except asyncio.CancelledError:
                left = context.time_remaining()
                if not self._is_cutting and left is not None and left < _DEADLINE_SLACK_SECONDS:
                    record_answer(recording, "DEADLINE_EXCEEDED", "Deadline Exceeded", b"")
                raise
            finally:
                recording.end(STOPPED if self._is_cutting else HUNG_UP)
        # A caller's retry policy applies only to a failure that came without headers, so we add none.
        if headers or status.code is grpc.StatusCode.OK:
            await context.send_initial_metadata((*headers, id))
        return status._replace(trailers=(*status.trailers, id), response=response)

    async def _relay(self, method: str, context: Context, metadata: Metadata) -> _Status:
        """Forward any other call, with one message at a time in each direction."""
        async with self._channels.lend() as channel:
            call = channel.stream_stream(method)(metadata=metadata, timeout=context.time_remaining())
            sending = asyncio.create_task(_pass_requests(context, call, asyncio.current_task()))
            try:
                await _pass_responses(call, context)
                return await _status_of(call)
            finally:
                call.cancel()
                sending.cancel()


async def _pass_requests(
    context: Context, call: grpc.aio.StreamStreamCall, handler: asyncio.Task[Any] | None
) -> None:
    # These errors mean that the call has ended, and its status will say why.
    with suppress(grpc.aio.AioRpcError, grpc.aio.BaseError):
        await call.wait_for_connection()
        while (message := await context.read()) is not grpc.aio.EOF:
            # When a server ends a call early, `call.write` would replace its status with INTERNAL.
            await call._cython_call.send_serialized_message(message)
        # A caller that hangs up also reads as EOF. One more read gives the cancellation time to come,
        # lest the server take half of an upload for the whole.
        await context.read()
        if handler and not handler.cancelling():
            await call.done_writing()


async def _pass_responses(call: grpc.aio.StreamStreamCall, context: Context) -> None:
    headers, messages = _sendable(await call.initial_metadata()), aiter(call)

    async def read() -> bytes | None:
        with suppress(grpc.aio.AioRpcError):
            return await anext(messages, None)
        return None

    # Empty headers look just like a failure that has none, which must stay so for the caller to retry it.
    # So they wait a moment, to go with the first message or the status.
    first = asyncio.create_task(read())
    if headers or not (await asyncio.wait([first], timeout=_STATUS_SECONDS))[0]:
        await context.send_initial_metadata(headers)
    message = await first
    del first  # or it would hold its message for as long as the stream lasts
    while message is not None:
        await context.write(message)
        message = await read()


async def _status_of(call: grpc.aio.Call) -> _Status:
    return _Status(await call.code(), await call.details() or "", _sendable(await call.trailing_metadata()))


def _sendable(metadata: Metadata) -> Metadata:
    """Return the entries that gRPC allows. Its library takes in others too, but refuses to send them."""
    return tuple(
        (key, value)
        for key, value in metadata
        if _KEY.fullmatch(key) and (isinstance(value, bytes) or _TEXT.fullmatch(value))
    )


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback for each caller that hangs up while something is being written to it."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def _host_of(peer: str) -> str:
    """Return the address in a peer's name, such as ipv4:10.0.0.1:5000 or ipv6:%5B::1%5D:5000."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
