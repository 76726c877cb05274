"""Anthropic's Messages API."""

from collections import defaultdict
from contextlib import suppress

import msgspec

from inferlog.schemas.calls.body import Members, decode_value
from inferlog.schemas.calls.protocols.llm.answer import (
    Answer,
    Json,
    Provider,
    inside,
    joined,
    objects,
    reply,
    take,
    tool_call,
    total,
)
from inferlog.schemas.json_text import sound_json

_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}


def _read(whole: Json, request: Members) -> Answer | None:
    if whole.get("type") != "message" or type(whole.get("content")) is not list:
        return None
    texts, thoughts, calls = [], [], []
    for block in objects(whole["content"]):
        if block.get("type") == "text":
            texts.append(take(block, "text", str))
        elif block.get("type") == "thinking":
            thoughts.append(take(block, "thinking", str))
        elif block.get("type") == "tool_use":
            calls.append(tool_call(*(block.pop(key, None) for key in ("id", "name", "input"))))
    del whole["type"]
    reason, usage = take(whole, "stop_reason", str), inside(whole, "usage")
    # Anthropic's `input_tokens` are only those that were neither read from the cache nor written to it.
    fresh, cached, written = (
        take(usage, f"{kind}input_tokens", int) for kind in ("", "cache_read_", "cache_creation_")
    )
    tokens = {
        "prompt_tokens": total(fresh, cached, written),
        "cached_tokens": cached,
        "cache_write_tokens": written or None,
        "completion_tokens": take(usage, "output_tokens", int),
        "reasoning_tokens": take(inside(usage, "output_tokens_details"), "thinking_tokens", int),
    }
    row = reply(texts, thoughts, calls, _REASONS.get(reason, reason))
    return Answer([row], tokens, whole.pop("id", None), whole.pop("model", None))


def _join(events: list[Json]) -> Json:
    states: list[Json] = [{"stop_reason": None}]
    pieces: dict[str, list[Json]] = defaultdict(list)  # by the index of their block
    for event in events:
        kind = event.pop("type", None)
        if kind == "content_block_start":
            pieces[str(event.get("index"))].append(inside(event, "content_block"))
        elif kind == "content_block_delta":
            delta, own = inside(event, "delta"), pieces[str(event.get("index"))]
            delta.pop("type", None)
            own.append({"citations": [delta["citation"]]} if "citation" in delta else delta)
        elif kind != "content_block_stop":
            states += take(event, "message", dict) or {}, take(event, "delta", dict) or {}, event
    blocks = [joined(own, grows=True) for own in pieces.values()]
    for block in blocks:
        if arguments := take(block, "partial_json", str):
            block["input"] = arguments  # as it is, if the stream was cut inside it
            with suppress(msgspec.DecodeError):
                block["input"] = decode_value(sound_json(arguments.encode())[0])
    return {**joined(states), "type": "message", "content": blocks}


PROVIDER = Provider(_read, lambda event: event.get("type") == "message_start", _join)
