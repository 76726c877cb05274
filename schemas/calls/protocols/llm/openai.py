"""OpenAI's chat completions, completions and embeddings, which most other servers offer too."""

from collections import Counter
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from inferlog.schemas.calls.body import STRING, Members, first_byte, scalar
from inferlog.schemas.calls.protocols.llm.answer import (
    Answer,
    Json,
    Provider,
    as_text,
    in_order,
    inside,
    joined,
    objects,
    reply,
    take,
    with_choices,
)
from inferlog.schemas.calls.tensors import array_text
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_ROWS, MAX_STREAM_ITEMS, MAX_VALUES


class _Embedding(msgspec.Struct, gc=False):
    embedding: Raw
    index: int = 0


def _read(whole: Json, request: Members) -> Answer | None:
    kind, choices = whole.get("object"), objects(whole.get("choices"))
    if kind == "list" and type(whole.get("data")) is Raw:
        rows = _embeddings(whole, request)
    elif choices == whole.get("choices") and (whole.keys() & {"usage", "model"} or "completion" in str(kind)):
        rows = _choices(in_order(choices), scalar(request.get("n")))
    else:
        return None
    if not rows:
        return None
    return Answer(rows, take_tokens(whole), whole.pop("id", None), whole.pop("model", None))


def take_tokens(whole: Json) -> dict[str, int | None]:
    """Take the counts out of `usage`, where chats and the Responses API have other names for them."""
    usage = inside(whole, "usage")
    asked, said = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
    prompt, completion = take(usage, f"{asked}_tokens", int), take(usage, f"{said}_tokens", int)
    details = inside(usage, f"{asked}_tokens_details")
    reasoning = take(inside(usage, f"{said}_tokens_details"), "reasoning_tokens", int)
    cached = take(details, "cached_tokens", int)
    counted = (prompt or 0) + (completion or 0)
    if reasoning and usage.get("total_tokens") == counted + reasoning:  # xAI counts thinking apart
        completion, counted = (completion or 0) + reasoning, counted + reasoning
    if usage.get("total_tokens") == counted:
        del usage["total_tokens"]
    return {
        "prompt_tokens": prompt,
        "cached_tokens": take(usage, "prompt_cache_hit_tokens", int) if cached is None else cached,
        "cache_write_tokens": take(details, "cache_write_tokens", int) or None,
        "completion_tokens": completion,
        "reasoning_tokens": reasoning,
    }


def _choices(choices: list[Json], per_prompt: Any) -> list[Json]:
    if not all(type(one.get("message")) is dict or one.keys() & {"text", "finish_reason"} for one in choices):
        return []
    if len(choices) > MAX_ROWS:
        raise PastLimit(f"the answer is past the limit of {MAX_ROWS} rows")
    if any("message" in choice for choice in choices) or not choices:
        return [with_choices(list(map(_reply, choices)))]
    size, rows = per_prompt if type(per_prompt) is int and per_prompt > 1 else 1, list(map(_reply, choices))
    return [with_choices(rows[at : at + size]) for at in range(0, len(rows), size)]


def _reply(choice: Json) -> Json:
    message, reason = inside(choice, "message"), take(choice, "finish_reason", str)
    if "message" not in choice:
        text = take(choice, "text", str)
        return reply([text], [], [], reason) | {"text": text}
    texts = [take(message, "content", str)]
    # Some servers give the same thinking under both names.
    thoughts = list(dict.fromkeys(take(message, name, str) for name in ("reasoning_content", "reasoning")))
    for part in objects(message.get("content")):
        texts.append(take(part, "text", str))
        thoughts.append(take(part, "thinking", str))
        thoughts += (take(piece, "text", str) for piece in objects(part.get("thinking")))
    calls = objects(message.get("tool_calls"))
    for call in calls:
        call.pop("index", None)
        if (arguments := inside(call, "function").get("arguments")) is not None:
            call["function"]["arguments"] = as_text(arguments)
    if calls:
        del message["tool_calls"]
    others = {"refusal": take(message, "refusal", str), "function_call": take(message, "function_call", dict)}
    return reply(texts, thoughts, calls, reason) | {key: one for key, one in others.items() if one}


def _embeddings(whole: Json, request: Members) -> list[Json]:
    # vLLM can be asked for other bytes, and those stay as they came.
    kind, order = scalar(request.get("embed_dtype")), scalar(request.get("endianness"))
    are_float32, size = kind in (None, "float32") and order != "big", 0
    try:
        items = sorted(msgspec.json.decode(whole["data"], type=list[_Embedding]), key=lambda one: one.index)
        if len(items) > MAX_ROWS:
            raise PastLimit(f"the answer is past the limit of {MAX_ROWS} rows")
        for item in items:
            if are_float32 and first_byte(item.embedding) == STRING:  # as OpenAI's own client asks for them
                data = msgspec.json.decode(item.embedding, type=bytes)
                size += len(data) // 4
                if size > MAX_VALUES:
                    raise PastLimit(f"the embeddings are past the limit of {MAX_VALUES} values")
                if not len(data) % 4:
                    item.embedding = Raw(array_text(np.frombuffer(data, "<f4")))
    except msgspec.ValidationError:
        return []
    if items:
        del whole["data"]
    return [{"embedding": item.embedding} for item in items]


GROWING = {"delta", "text", "logprobs", "token_ids"}
PADDING = "obfuscation"  # random letters, which hide the length of each piece on the network


def _join(events: list[Json]) -> Json:
    whole: Json = joined(events, GROWING)
    _check_count(len(objects(whole.get("choices"))), "choices")
    # Few streams call tools, and looking for that in each event would cost a third more.
    if any(inside(choice, "delta").get("tool_calls") for choice in objects(whole.get("choices"))):
        _number_tool_calls(events)
        whole = joined(events, GROWING)
    whole.pop(PADDING, None)
    whole["choices"] = objects(whole.get("choices"))
    for choice in whole["choices"]:
        choice.setdefault("finish_reason", None)
        if type(choice.get("delta")) is dict:
            choice["message"] = choice.pop("delta")
            for call in objects(choice["message"].get("tool_calls")):
                call.setdefault("type", "function")
    return whole | {"object": "completion"}


def _number_tool_calls(events: list[Json]) -> None:
    """Give each call an index of its own. Some servers give all of them the index 0, or none."""
    numbers: dict[tuple[str, int], int] = {}
    first_ids: dict[tuple[str, int], Any] = {}
    reuses: Counter[str] = Counter()
    for choice in (choice for event in events for choice in objects(event.get("choices"))):
        for call in objects(inside(choice, "delta").get("tool_calls")):
            place, own_id = f"{choice.get('index') or 0}/{call.get('index') or 0}", call.get("id")
            known_id = first_ids.get((place, reuses[place]))
            if own_id and known_id and own_id != known_id and inside(call, "function").get("name"):
                reuses[place] += 1
            if not first_ids.setdefault((place, reuses[place]), own_id):
                first_ids[place, reuses[place]] = own_id
            call["id"] = first_ids[place, reuses[place]]
            call["index"] = numbers.setdefault((place, reuses[place]), len(numbers))
            _check_count(len(numbers), "tool calls")


def _check_count(count: int, what: str) -> None:
    if count > MAX_STREAM_ITEMS:
        raise PastLimit(f"the stream is past the limit of {MAX_STREAM_ITEMS} {what}")


def _is_event(event: Json) -> bool:
    choices = event.get("choices")
    return choices == [] or any(one.keys() & {"delta", "text", "finish_reason"} for one in objects(choices))


PROVIDER = Provider(_read, _is_event, _join)
