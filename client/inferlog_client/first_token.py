"""Tells when a streamed answer brings its first generated text, thinking or call of a tool."""

import re
import zlib
from typing import Any

import orjson

_MAX_LINE_BYTES = 2**20
_STREAMS = (b"text/event-stream", b"application/x-ndjson", b"application/jsonl")
_PING = re.compile(rb"event: ?(?:ping|keep-?alive|heartbeat)")
_NO_DATA = (b":", b"event:", b"id:", b"retry:")
_GEMINI_PART = re.compile(rb'"text": ?"[^"]|"(?:functionCall|inlineData|executableCode)"')
_TOOL_CALLS = ("tool_use", "function_call", "tool_call")  # how the types of blocks and items end
_ANTHROPIC_EVENTS = ("ping", "message_start", "message_delta", "message_stop", "content_block_stop")


class FirstToken:
    """Reads the start of a stream a line at a time. In a format that is no LLM's, any data is a token."""

    def __init__(self, encoding: str, is_gemini: bool) -> None:
        """`is_gemini` is for a stream that may be one JSON list, whose lines are not events."""
        self._line, self._is_ping, self._is_gemini = bytearray(), False, is_gemini
        self._inflater = zlib.decompressobj(47) if encoding in ("gzip", "deflate") else None
        self._is_readable = bool(self._inflater) or encoding in ("", "identity")

    def is_in(self, chunk: bytes) -> bool:
        """Take the stream's next bytes, and return whether they bring the token, or can't be read."""
        try:
            chunk = self._inflater.decompress(chunk, _MAX_LINE_BYTES) if self._inflater else chunk
        except zlib.error:
            return True
        self._line += chunk
        if not self._is_readable or len(self._line) >= _MAX_LINE_BYTES:
            return True
        if self._is_gemini:
            del self._line[: -len(chunk) - 20]
            return _GEMINI_PART.search(self._line) is not None
        if b"\n" not in chunk and b"\r" not in chunk:  # some servers stream bare text, with no lines at all
            return not _may_begin_event(bytes(self._line[:8]))
        *lines, self._line = self._line.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        return any(map(self._is_token, map(bytes, lines)))

    def _is_token(self, line: bytes) -> bool:
        if not line or line.startswith(_NO_DATA):
            self._is_ping = _PING.fullmatch(line) is not None if line.startswith(b"event:") else self._is_ping
            return False
        data, is_ping, self._is_ping = line.removeprefix(b"data:").strip(), self._is_ping, False
        if is_ping or data in (b"", b"[DONE]"):
            return False
        try:
            return _is_generated(orjson.loads(data), data)
        except (orjson.JSONDecodeError, AttributeError, TypeError):  # which no LLM's event causes
            return True


def first_token_of(path: str, content_type: bytes | None, encoding: str = "") -> FirstToken | None:
    """Return the reader for an answer that is a stream, or None for any other. `path` has no query."""
    is_gemini = path.endswith(":streamGenerateContent")
    is_stream = is_gemini or (content_type and content_type.lower().startswith(_STREAMS))
    return FirstToken(encoding, is_gemini) if is_stream else None


def _may_begin_event(start: bytes) -> bool:
    return any(start.startswith(one) or one.startswith(start) for one in (*_NO_DATA, b"data:", b"{"))


def _is_generated(event: dict[str, Any], text: bytes) -> bool:
    kind = str(event.get("type", ""))
    if "choices" in event:
        return any(_has_content(one.get("delta") or {}) or one.get("text") for one in event["choices"] or ())
    if "candidates" in event or "usageMetadata" in event:
        return _GEMINI_PART.search(text) is not None
    if "done" in event and "model" in event:
        return _has_content(event.get("message") or {}) or bool(
            event.get("response") or event.get("thinking")
        )
    if kind == "content_block_delta":
        return _has_content(event.get("delta") or {})
    if kind.startswith(("response.", "content_block_start")):
        begun = event.get("item") or event.get("content_block") or {}
        return bool(event.get("delta") or begun.get("text")) or str(begun.get("type")).endswith(_TOOL_CALLS)
    return kind not in _ANTHROPIC_EVENTS and not event.get("error")


def _has_content(delta: dict[str, Any]) -> bool:
    return any(value for key, value in delta.items() if key not in ("role", "type"))
