"""Server-sent events, put together into the body that the same call would have had unstreamed."""

import re
from collections import defaultdict
from contextlib import suppress
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Raw

from inferlog.schemas.calls.body import Body, Format, Side, decode_members, raw
from inferlog.schemas.calls.text import quoted
from inferlog.schemas.json_text import PastLimit, check_text, mended, sound_json
from inferlog.schemas.limits import MAX_PARTS, MAX_STREAM_EVENTS

_START = re.compile(rb"(?:(?::|event:|id:|retry:)[^\r\n]*+|[\r\n]++){0,64}+data:")
_MAX_LINES = 6 * MAX_STREAM_EVENTS
_PING = re.compile(rb"event: ?(?:ping|keep-?alive|heartbeat)")
_TEXTS = ("content", "reasoning_content", "reasoning", "refusal")


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(msgspec.Struct, gc=False):
    index: int = 0
    id: str | None = None
    function: _Function | None = None


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _Function | None = None


class _Choice(msgspec.Struct, gc=False):
    index: int = 0
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct, gc=False):
    id: str | int | None = None
    model: str | None = None
    choices: list[_Choice] | None = None
    usage: Raw = Raw()
    error: Raw = Raw()
    # Of the Responses API.
    type: str = ""
    delta: Raw = Raw()
    response: Raw = Raw()
    message: Raw = Raw()


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


def _read(text: bytes, side: Side, content_type: str) -> Body | None:
    if not _START.match(text):
        return None
    key = side.nameless
    if len(text) > _MAX_LINES and (
        text.count(b"\n") + text.count(b"\r") > _MAX_LINES or text.count(b"{") > MAX_PARTS
    ):
        raise PastLimit(f"the stream is past the limit of {MAX_STREAM_EVENTS} events or {MAX_PARTS} objects")
    events = [event for event in _one_line_events(text) or _events(text) if event and event != b"[DONE]"]
    if len(events) > MAX_STREAM_EVENTS:
        raise PastLimit(f"the stream is past the limit of {MAX_STREAM_EVENTS} events")
    chunks = _chunks(events)
    if any(chunk.choices is not None for chunk in chunks):
        return _checked(_completion(chunks))
    if any(chunk.type.startswith("response.") for chunk in chunks):
        return _checked(_response(chunks))
    if all(event[:1] == b'"' for event in events):
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            events = [msgspec.json.decode(event, type=str).encode() for event in events]
            return _text(events, key)
    failure = {}
    if chunks and len(chunks) == len(events) and re.match(rb'\{\s*+"|"[^"]', chunks[-1].error):
        failure, events = _checked({"error": chunks[-1].error}).members, events[:-1]
    elif not any(event[:1] in (b"{", b"[") for event in events):
        return _text(events, key)
    for whole in (events, events[:-1]):  # the last may be cut
        try:
            listed, non_finite = sound_json(b"[%b]" % b",".join(whole))
        except msgspec.DecodeError:
            continue
        return Body({key: Raw(listed)} | failure, non_finite=non_finite, is_stream=True)
    # A piece of text may begin with a bracket.
    return None if any(b"{" in event for event in events) else _text(events, key)


def _text(pieces: list[bytes], key: str) -> Body:
    return Body({key: quoted(text := b"".join(pieces))}, prose=text)


def _one_line_events(text: bytes) -> list[bytes]:
    """Split a stream with one line per event, or return nothing. This is the fast path of `_events`."""
    if 13 in text or not text.startswith(b"data: "):
        return []
    events = text[6:].removesuffix(b"\n\n").split(b"\n\ndata: ")
    return [] if 10 in b"".join(events) else events


def _events(text: bytes) -> list[bytes]:
    events: list[bytes] = []
    lines, is_ping = [], False
    for line in [*text.splitlines(), b""]:
        if line.startswith(b"data:"):
            lines.append(line[6:] if line[5:6] == b" " else line[5:])
        elif line:
            is_ping = is_ping or _PING.fullmatch(line) is not None
        else:
            if lines and not is_ping:
                events.append(b"\n".join(lines))
            lines, is_ping = [], False
    return events


def _chunks(events: list[bytes]) -> list[_Chunk]:
    """Decode the events, of which the last may be cut off. Return nothing if another can't be decoded."""
    with suppress(msgspec.DecodeError, RecursionError):
        return list(map(_decode_chunk, events))
    chunks = []
    for event in events:
        try:
            try:
                chunks.append(_decode_chunk(event))
            except msgspec.DecodeError:
                check_text(event)
                chunks.append(_decode_chunk(mended(event)[0]))
        except (msgspec.DecodeError, RecursionError):
            return chunks if len(chunks) == len(events) - 1 else []
    return chunks


def _checked(members: dict[str, Any]) -> Body:
    text, _ = sound_json(bytes(raw(members)))
    return Body(decode_members(text))


def _is_set(value: Raw) -> bool:
    return len(value) > 4


def _completion(chunks: list[_Chunk]) -> dict[str, Any]:
    pieces: dict[int, list[_Choice]] = defaultdict(list)
    members: dict[str, Any] = {
        name: next(filter(None, map(attrgetter(name), chunks)), getattr(chunks[-1], name))
        for name in ("id", "model")
    }
    for chunk in chunks:
        for choice in chunk.choices or ():
            pieces[choice.index].append(choice)
        if chunk.usage and _is_set(chunk.usage):
            members["usage"] = chunk.usage
        if chunk.error and _is_set(chunk.error):
            members["error"] = chunk.error
    if len(pieces) > MAX_STREAM_EVENTS // 8:
        raise PastLimit(f"the stream is past the limit of {MAX_STREAM_EVENTS // 8} choices")
    return members | {"choices": [_choice(index, own) for index, own in pieces.items()]}


def _choice(index: int, pieces: list[_Choice]) -> dict[str, Any]:
    reasons = [piece.finish_reason for piece in pieces if piece.finish_reason]
    choice: dict[str, Any] = {"index": index, "finish_reason": reasons[-1] if reasons else None}
    deltas = [piece.delta for piece in pieces if piece.delta]
    if not deltas:
        return choice | {"text": "".join(piece.text or "" for piece in pieces)}
    message: dict[str, Any] = {"content": None}
    for name in _TEXTS:
        if texts := [text for text in map(attrgetter(name), deltas) if text is not None]:
            message[name] = "".join(texts)
    calls: dict[tuple[int, int], list[_ToolCall]] = defaultdict(list)
    reuses: dict[int, int] = defaultdict(int)
    for some in filter(None, map(attrgetter("tool_calls"), deltas)):
        for call in some:
            # Some servers give every call the index 0, or none.
            own = calls[call.index, reuses[call.index]]
            if (
                own
                and call.function
                and call.function.name
                and own[0].id
                and call.id not in (None, "", own[0].id)
            ):
                reuses[call.index] += 1
            calls[call.index, reuses[call.index]].append(call)
    if len(calls) > MAX_STREAM_EVENTS // 8:
        raise PastLimit(f"the stream is past the limit of {MAX_STREAM_EVENTS // 8} tool calls")
    if calls:
        message["tool_calls"] = [_tool_call(own) for _, own in sorted(calls.items())]
    if functions := [delta.function_call for delta in deltas if delta.function_call]:
        message["function_call"] = _function(functions)
    return choice | {"message": message}


def _tool_call(pieces: list[_ToolCall]) -> dict[str, Any]:
    return {
        "id": next((piece.id for piece in pieces if piece.id), None),
        "type": "function",
        "function": _function([piece.function for piece in pieces if piece.function]),
    }


def _function(pieces: list[_Function]) -> dict[str, Any]:
    return {
        "name": next((piece.name for piece in pieces if piece.name), None),
        "arguments": "".join(piece.arguments or "" for piece in pieces),
    }


def _response(chunks: list[_Chunk]) -> dict[str, Any]:
    """The last event holds the whole response, unless the stream was cut."""
    states = [chunk for chunk in chunks if _is_set(chunk.response)]
    members: dict[str, Any] = {"object": "response"}
    if states:
        text, _ = sound_json(bytes(states[-1].response))
        members |= decode_members(text) if text.startswith(b"{") else {}
    if chunks[-1].type == "error":
        members["error"] = chunks[-1].error or chunks[-1].message or "failed"
    if not states or states[-1].type not in ("response.completed", "response.incomplete"):
        deltas = [bytes(chunk.delta) for chunk in chunks if chunk.type == "response.output_text.delta"]
        said = Raw(b'"%b"' % b"".join(delta[1:-1] for delta in deltas if delta.startswith(b'"')))
        members["output"] = [{"type": "message", "content": [{"type": "output_text", "text": said}]}]
    return members


FORMAT = Format(read_text=_read)
