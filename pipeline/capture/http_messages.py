"""One direction of an HTTP/1 connection, read into heads, pieces of body and ends, and written back.

An HTTP server and client would each change what passes: default headers, a normalised
path, no trailers. So the proxy uses only the parser, which is llhttp, and writes out what it read.
"""

from dataclasses import dataclass

import httptools

Fields = list[tuple[bytes, bytes]]
MAX_HEAD_BYTES = 2**18
_FRAMING = (b"content-length", b"transfer-encoding")


@dataclass(slots=True)
class Head:
    version: bytes
    method: bytes  # of a request
    status: int  # of a response
    text: bytes  # a request's target, or a response's reason
    fields: Fields
    named: dict[bytes, bytes]  # the same, by their names in lower case
    keep_alive: bool

    @property
    def chunked(self) -> bool:
        return self.named.get(b"transfer-encoding", b"").lower().rstrip().endswith(b"chunked")

    def replace(self, name: bytes, value: bytes | None) -> None:
        self.fields = [field for field in self.fields if field[0].lower() != name]
        if value is not None:
            self.fields.append((name, value))

    def written(self) -> bytes:
        if self.method:
            return b"%b %b HTTP/%b\r\n%b" % (self.method, self.text, self.version, _written(self.fields))
        return b"HTTP/%b %d %b\r\n%b" % (self.version, self.status, self.text, _written(self.fields))


@dataclass(slots=True)
class End:
    trailers: Fields


@dataclass(slots=True)
class Broken:
    """The data is not HTTP/1. No event follows this one."""


Event = Head | bytes | End | Broken


def framed(event: bytes | End, chunked: bool) -> bytes:
    if isinstance(event, End):
        return b"0\r\n" + _written(event.trailers) if chunked else b""
    return b"%x\r\n%b\r\n" % (len(event), event) if chunked else event


def _written(fields: Fields) -> bytes:
    return b"".join([b"%b: %b\r\n" % field for field in fields]) + b"\r\n"


class Reader:
    def __init__(self, requests: bool) -> None:
        self._requests = requests
        self._events: list[Event] = []
        self._text, self._silent_bytes = b"", 0
        self._fields: Fields = []
        self._parser: httptools.HttpRequestParser | httptools.HttpResponseParser | None = None
        self.restart()
        # What came after a response that switched protocols.
        self.rest = b""

    def restart(self) -> None:
        self._parser = (httptools.HttpRequestParser if self._requests else httptools.HttpResponseParser)(self)

    def close(self) -> None:
        """Drop the parser, which refers back to this reader and would wait for the cycle collector."""
        self._parser = None

    def feed(self, data: bytes) -> list[Event]:
        size = len(data)
        while data and self._parser:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = data[upgrade.args[0] :]
                if not self._requests:
                    self.rest = data
                    break
                self._expect_body()
            except httptools.HttpParserError:
                self._break()
        # The parser would collect a head, or trailers, of any length.
        self._silent_bytes = 0 if self._events else self._silent_bytes + size
        if self._silent_bytes > MAX_HEAD_BYTES and self._parser:
            self._break()
        events, self._events = self._events, []
        return events

    def _break(self) -> None:
        self._events.append(Broken())
        self.close()

    def _expect_body(self) -> None:
        """Parse the body of a request that offers an upgrade, as Java's all do. The parser would skip it."""
        self._events.pop()
        head, known = self._events[-1], len(self._events)
        assert isinstance(head, Head)
        self.restart()
        assert self._parser
        framing = [field for field in head.fields if field[0].lower() in _FRAMING]
        try:
            self._parser.feed_data(b"POST / HTTP/1.1\r\n" + _written(framing))
        except httptools.HttpParserError:
            self._break()
        if isinstance(self._events[known], Head):
            del self._events[known]

    def on_url(self, piece: bytes) -> None:
        self._text += piece

    on_status = on_url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value))

    def on_headers_complete(self) -> None:
        parser, fields = self._parser, self._fields
        assert parser
        if isinstance(parser, httptools.HttpRequestParser):
            method, status = parser.get_method(), 0
        else:
            method, status = b"", parser.get_status_code()
        version, named = parser.get_http_version().encode(), {name.lower(): value for name, value in fields}
        self._events.append(
            Head(version, method, status, self._text, fields, named, parser.should_keep_alive())
        )
        self._text, self._fields = b"", []

    def on_body(self, piece: bytes) -> None:
        if piece:
            self._events.append(piece)

    def on_message_complete(self) -> None:
        self._events.append(End(self._fields))
        self._fields = []
