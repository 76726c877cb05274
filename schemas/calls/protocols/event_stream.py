"""Server-sent events. An LLM's are put together into its answer, and any others are listed."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from inferlog.schemas.calls.body import (
    REQUEST,
    Body,
    Format,
    ReadFile,
    Side,
    Written,
    decode_value,
    encode,
    raw,
)
from inferlog.schemas.calls.protocols.llm import join_stream
from inferlog.schemas.calls.protocols.llm.chunk_runs import merged_chunks, shortened
from inferlog.schemas.calls.text import quoted
from inferlog.schemas.json_text import PastLimit, check_text, mended, sound_json
from inferlog.schemas.limits import MAX_DEPTH, MAX_PARTS, MAX_STREAM_EVENTS, MAX_VALUES
from inferlog.schemas.messages.form import Form

_START = re.compile(rb"(?:(?::|event:|id:|retry:)[^\r\n]*+|[\r\n]++){0,64}+data:")
_MAX_LINES = 6 * MAX_STREAM_EVENTS
_PING = re.compile(rb"event: ?(?:ping|keep-?alive|heartbeat)")
_DONE = b"[DONE]"


def usual_chat(data: bytes) -> Body | None:
    """Read a short, sound stream in OpenAI's form, or return None. This is a fast path of `read_body`."""
    if len(data) > _MAX_LINES or not data.startswith(b"data: {"):
        return None
    events = _one_line_events(shortened(data))
    if is_done := events[-1:] == [_DONE]:
        events.pop()
    with suppress(RecursionError):
        if answer := join_stream(merged_chunks(events)):
            answer.may_be_unfinished = not is_done
            return answer
    return None


def _read(text: bytes, side: Side, content_type: str) -> Body | None:
    if not _START.match(text):
        return None
    key = side.nameless
    if len(text) > _MAX_LINES and (
        text.count(b"\n") + text.count(b"\r") > _MAX_LINES
        or text.count(b"{") + text.count(b"[") > MAX_PARTS
        or text.count(b",") > MAX_VALUES
    ):
        limits = f"{MAX_STREAM_EVENTS} events, {MAX_PARTS} lists and objects or {MAX_VALUES} values"
        raise PastLimit(f"the stream is past the limit of {limits}")
    sent = _one_line_events(text) or _events(text)
    events = [event for event in sent if event and event != _DONE]
    if len(events) > MAX_STREAM_EVENTS:
        raise PastLimit(f"the stream is past the limit of {MAX_STREAM_EVENTS} events")
    try:
        answer = join_stream(chunks := merged_chunks(events) or _chunks(events))
    except RecursionError:
        raise PastLimit(f"the JSON is nested more than {MAX_DEPTH} deep") from None
    if answer:
        answer.may_be_unfinished = _DONE not in sent
        return answer
    if all(event[:1] == b'"' for event in events):
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            events = [msgspec.json.decode(event, type=str).encode() for event in events]
            return _text(events, key)
    failure = {}
    last = chunks[-1] if len(chunks) == len(events) > 0 and type(chunks[-1]) is dict else {}
    if last.get("error") and type(last["error"]) in (str, dict):
        failure, events = {"error": raw(last["error"])}, events[:-1]
    elif not any(event[:1] in (b"{", b"[") for event in events):
        return _text(events, key)
    for whole in (events, events[:-1]):  # the last may be cut
        try:
            listed, non_finite = sound_json(b"[%b]" % b",".join(whole))
        except msgspec.DecodeError:
            continue
        return Body(
            {key: Raw(listed)} | failure,
            non_finite=non_finite,
            is_stream=True,
            form={"format": "event_stream"},
        )
    # A piece of text may begin with a bracket.
    return None if any(b"{" in event for event in events) else _text(events, key)


def _text(pieces: list[bytes], key: str) -> Body:
    return Body({key: quoted(text := b"".join(pieces))}, prose=text, form={"format": "text"})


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


def _chunks(events: list[bytes]) -> list[Any]:
    """Decode the events, of which the last may be cut off. Return nothing if another can't be decoded."""
    with suppress(msgspec.DecodeError):
        return list(map(decode_value, events))
    chunks = []
    for event in events:
        try:
            try:
                chunks.append(decode_value(event))
            except msgspec.DecodeError:
                check_text(event)
                chunks.append(decode_value(mended(event)[0]))
        except msgspec.DecodeError:
            return chunks if len(chunks) == len(events) - 1 else []
    return chunks


def _write(members: dict[str, Any], form: Form, read_file: ReadFile) -> Written:
    events = b"".join(b"data: %b\n\n" % encode(event) for event in members[REQUEST.nameless])
    return Written(events, {"content-type": "text/event-stream"})


FORMAT = Format(read_text=_read, write={"event_stream": _write})
