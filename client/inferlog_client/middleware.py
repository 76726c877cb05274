"""Logs every call of an ASGI app, as `inferlog proxy` does from outside.

Of an exception only the type is logged, since its text may quote the request. Routes match with or without
the app's `root_path`. The spool, the size limit, sampling and the counts are those of the client.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from .client import Client
from .recording import Recorder, Recording

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]
_HUNG_UP = "the caller hung up"


@lru_cache(256)
def _as_sent(path: str) -> str:
    return quote(path, "/:@!$&'()*+,;=", errors="replace")


class Middleware:
    """`app.add_middleware(Middleware, client=client, model="churn")`. Wrong settings raise ValueError."""

    def __init__(
        self,
        app: App,
        client: Client,
        model: str | None = None,
        *,
        routes: Iterable[str] = (),
        tag_headers: Iterable[str] = (),
    ) -> None:
        self._app, self._client, self._read_ahead_bytes = app, client, 0
        self._recorder = Recorder(
            client._senders,
            client._events_topic,
            client._max_body_bytes,
            lambda name: client._samplers.get(name, client._default_sampler),
            model=model,
            service="default",
            routes=routes,
            tag_headers=tag_headers,
        )

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, self._flushing(send))
        if scope["type"] == "http":
            headers = dict(scope["headers"])
            path, root = _as_sent(scope["path"]), _as_sent(scope.get("root_path") or "").rstrip("/")
            if recording := self._recorder.begin(scope["method"], path, headers, root):
                size = self._size_to_read_ahead(headers, scope.get("http_version", "1.1"))
                self._read_ahead_bytes += size or 0
                try:
                    return await _Call(recording, receive, send).run(self._app, scope, size is not None)
                finally:
                    self._read_ahead_bytes -= size or 0
        await self._app(scope, receive, send)

    def _size_to_read_ahead(self, headers: dict[bytes, bytes], version: str) -> int | None:
        """Return the request's size if it is known, and memory allows to read it before the app does."""
        # From HTTP/2 on, a body of any size needs no header.
        has_no_body = version.startswith("1") and b"transfer-encoding" not in headers
        length = headers.get(b"content-length", b"0" if has_no_body else b"")[:20]
        room = min(self._recorder.room.max_bytes - self._read_ahead_bytes, self._recorder.max_body_bytes)
        return int(length) if length.isdigit() and int(length) <= room and b"expect" not in headers else None

    def _flushing(self, send: Send) -> Send:
        """Flush at the app's shutdown: uvicorn ends by raising SIGTERM, which skips the flush at exit."""

        async def flush_first(message: Message) -> None:
            if message["type"].startswith("lifespan.shutdown."):
                self._client.flush(self._recorder.senders.exit_timeout)
            await send(message)

        return flush_first


class _Call:
    __slots__ = ("_answered", "_read_ahead", "_receive", "_recording", "_send")

    def __init__(self, recording: Recording, receive: Receive, send: Send) -> None:
        self._recording, self._receive, self._send = recording, receive, send
        self._read_ahead: deque[Message] = deque()
        self._answered = False

    async def run(self, app: App, scope: Message, read_ahead: bool) -> None:
        error = _HUNG_UP  # unless one of the others is set, the server has cancelled the call
        try:
            # So that a call which the app turns away unread, with a 401 or a 404, still has its request.
            while read_ahead and not self._recording.request_over:
                self._read_ahead.append(await self._next())
            await app(scope, self.receive, self.send)
            error = "the app did not finish its response"
        except Exception as raised:
            # Its text may quote the request.
            error = f"the app raised {type(raised).__name__}"
            raise
        finally:
            if not self._answered and error != _HUNG_UP:
                self._recording.response_began(500, {})
            self._recording.end(error)

    async def receive(self) -> Message:
        return self._read_ahead.popleft() if self._read_ahead else await self._next()

    async def _next(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.request":
            self._recording.request_data(message.get("body", b""))
            if not message.get("more_body"):
                self._recording.request_ended()
        elif message["type"] == "http.disconnect":
            self._recording.end(_HUNG_UP)
        return message

    async def send(self, message: Message) -> None:
        kind, recording = message["type"], self._recording
        if kind == "http.response.start":
            self._answered = True
            headers = list(message.get("headers", ()))
            named = {bytes(name).lower(): value for name, value in headers}
            message = {**message, "headers": [*headers, recording.response_began(message["status"], named)]}
        elif kind in ("http.response.body", "http.response.pathsend"):
            recording.response_data(message.get("body", b""))
            # Before it is sent: once it is, the server tells an app that listens of a disconnect.
            if not message.get("more_body"):
                recording.response_ended()
        try:
            await self._send(message)
        except OSError:
            recording.end(_HUNG_UP)
            raise
