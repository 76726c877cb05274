"""Decodes a stream in OpenAI's form without decoding each of its chunks.

Nearly all chunks repeat the one before them byte for byte, but for a piece of text. Such a run becomes one
chunk with all of its text. This is a fast path: a property test holds the answer that these fewer chunks make
to the answer that all of them make.
"""

import re
from contextlib import suppress
from typing import Any

import msgspec

from inferlog.schemas.calls.body import decode_value
from inferlog.schemas.calls.protocols.llm import openai
from inferlog.schemas.calls.protocols.llm.answer import LISTS_OF_CHOICES, Json, inside

_TEXT_KEYS = ("content", "reasoning_content", "reasoning", "text")
_find_piece = re.compile(rb'"(%b)": ?"((?:[^"\\]++|\\.)++)"' % "|".join(_TEXT_KEYS).encode()).search
# Below these keys a value that is repeated adds to the answer.
_ADDING_KEYS = "|".join(sorted({*openai.GROWING, *LISTS_OF_CHOICES})).encode()
_find_adding_keys = re.compile(rb'"(%b)"\s*+:\s*+[^n]' % _ADDING_KEYS).findall
_BETWEEN_EVENTS, _LEAST_RUN = b"\n\ndata: ", 4
_PADDING = b',"%b":"' % openai.PADDING.encode()
_is_rest_of_padding = re.compile(rb'[\w-]*+"\}').fullmatch
_decode_pieces = msgspec.json.Decoder(list[str]).decode


def shortened(stream: bytes) -> bytes:
    """Return a stream of server-sent events with the run in its middle as one event, if that is the only run.

    One split of the whole stream finds it, which is far quicker than looking at each event.
    """
    start = stream.find(_BETWEEN_EVENTS, len(stream) // 2) + len(_BETWEEN_EVENTS)
    event = stream[start : max(stream.find(b"\n", start), start)]
    if start < len(_BETWEEN_EVENTS) or not (found := _find_piece(event)):
        return stream
    head, tail = event[: found.start(2)], event[found.end(2) :]
    first, *pieces = stream.split(between := tail + _BETWEEN_EVENTS + head)
    if len(pieces) < _LEAST_RUN or not all(pieces):
        return stream
    last = pieces.pop()
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        _texts_of(pieces)
        if _is_usual(chunk := decode_value(event)) and _holder_of_piece(
            chunk, found[1].decode(), head + tail
        ):
            return between.join((first, b"".join(pieces), last))
    return stream


def merged_chunks(events: list[bytes]) -> list[Json]:
    """Return the decoded events with each run as one, or nothing unless all are usual chunks."""
    if events and _PADDING in events[len(events) // 2]:
        events = list(map(_without_padding, events))
    chunks, at = [], 0
    try:
        while at < len(events):
            chunks.append(chunk := decode_value(events[at]))
            if not _is_usual(chunk) or not (at or openai.PROVIDER.is_event(chunk)):
                return []
            at += 1 + _add_run(chunk, events, at)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return []
    return chunks


def _without_padding(event: bytes) -> bytes:
    front, _, rest = event.rpartition(_PADDING)
    return front + b"}" if front.endswith((b"]", b"null")) and _is_rest_of_padding(rest) else event


def _is_usual(chunk: Any) -> bool:
    """Return False for a chunk beside which it would matter into how many pieces a text was cut."""
    if type(chunk) is not dict or "error" in chunk or "type" in chunk:
        return False
    if type(choices := chunk.get("choices", [])) is not list:
        return False
    for choice in choices:
        if type(choice) is not dict or type(choice.get("text")) is list:
            return False
        if list in map(type, map(inside(choice, "delta").get, (*_TEXT_KEYS, "role"))):
            return False
    return True


def _add_run(chunk: Json, events: list[bytes], at: int) -> int:
    """Add to the chunk at this index the text of the events that repeat it, and return their number."""
    if at + 1 == len(events) or not (found := _find_piece(event := events[at])):
        return 0
    head, tail, key = event[: found.start(2)], event[found.end(2) :], found[1].decode()
    if not (events[at + 1].startswith(head) and events[at + 1].endswith(tail)):
        return 0
    if (holder := _holder_of_piece(chunk, key, head + tail)) is None:
        return 0
    pieces, own = [], slice(len(head), -len(tail))
    for event in map(events.__getitem__, range(at + 1, len(events))):
        if not (piece := event[own]) or head + piece + tail != event:
            break
        pieces.append(piece)
    if not pieces:
        return 0
    holder[key] += "".join(_texts_of(pieces))
    return len(pieces)


def _texts_of(pieces: list[bytes]) -> list[str]:
    """Return the decoded pieces, or raise DecodeError unless each is the whole content of one string."""
    # No string can hold a line break, so with as many strings as pieces, each piece is one whole string.
    if len(texts := _decode_pieces(b'["%b"]' % b'",\n"'.join(pieces))) != len(pieces):
        raise msgspec.DecodeError("an event has more than a piece of text in that place")
    return texts


def _holder_of_piece(chunk: Json, key: str, rest: bytes) -> Json | None:
    """Return the object that has the piece, if repeating the `rest` of the chunk's JSON adds nothing."""
    if (
        b"\\" in rest
        or rest.count(b'"%b"' % key.encode()) > 1
        or len(choices := chunk.get("choices", ())) != 1
    ):
        return None
    [choice], adding = choices, sorted(_find_adding_keys(rest))
    if key == "text":
        return choice if adding == [b"choices", b"text"] and key in choice else None
    delta = inside(choice, "delta")
    if adding != [b"choices", b"delta"] or key not in delta:
        return None
    for name, value in delta.items():
        is_empty = value is None or value == [] or (value == "" and name in _TEXT_KEYS)
        if not (name == key or is_empty or (name, value) == ("role", "assistant")):
            return None
    return delta
