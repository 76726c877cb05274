"""OpenAI's API, whole: chat, completions, responses and embeddings."""

from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from inferlog.schemas.calls.body import (
    REQUEST,
    RESPONSE,
    STRING,
    Body,
    Format,
    Members,
    Rows,
    Side,
    first_byte,
    scalar,
    without,
)
from inferlog.schemas.calls.tensors import array_text
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_ROWS, MAX_VALUES

# Where a body of the Responses API has what a row calls by these names.
ALIASES = {
    "content": ("output.content.text", "output_text"),
    "refusal": ("output.content.refusal",),
    "tool_calls": ("output.arguments",),
    "tool_calls.function": ("output.arguments",),
    "tool_calls.function.arguments": ("output.arguments",),
    "tool_calls.function.name": ("output.name",),
    "tool_calls.id": ("output.call_id",),
    "prompt_tokens": ("usage.input_tokens",),
    "completion_tokens": ("usage.output_tokens",),
}
_ROW_KEYS = {"finish_reason", "embedding"}
_NOTHING = (b"", b"null", b"[]")


class _Message(msgspec.Struct, gc=False):
    content: Raw = Raw()
    tool_calls: Raw = Raw()
    function_call: Raw = Raw()
    refusal: Raw = Raw()
    reasoning: Raw = Raw()
    reasoning_content: Raw = Raw()


class _Choice(msgspec.Struct, gc=False):
    index: int = 0
    message: _Message | None = None
    text: Raw = Raw()
    finish_reason: Raw = Raw()


class _Embedding(msgspec.Struct, gc=False):
    index: int = 0
    embedding: Raw = Raw()


class _DroppedEmbedding(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    index: int = 0
    object: str = ""


class _Part(msgspec.Struct, gc=False):
    text: str | None = None
    refusal: str | None = None


class _Item(msgspec.Struct, gc=False):
    type: str = ""
    content: list[_Part | str] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Raw = Raw(b"null")


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None


_decode_choices = msgspec.json.Decoder(list[_Choice]).decode
_decode_usage = msgspec.json.Decoder(_Usage | None).decode


def is_answer(members: Members) -> bool:
    """Return whether a response is one of OpenAI's API."""
    kind = scalar(members["object"]) if "object" in members else None
    if "choices" in members:
        return "usage" in members or "model" in members or (type(kind) is str and "completion" in kind)
    return (kind == "list" and "data" in members) or (kind == "response" and "output" in members)


def _split(body: Body, side: Side, other: Body) -> list[Rows]:
    if side is RESPONSE:
        return _answer_rows(body.members, other.members) if is_answer(body.members) else []
    # The last test is for an answer that a log line has in the form of rows.
    if "model" in body.members or is_answer(other.members) or other.members.keys() & _ROW_KEYS:
        return _prompt_rows(body.members)
    return []


def _prompt_rows(members: Members) -> list[Rows]:
    """A row for each text, or each list of tokens. One list of tokens, or of messages, is one row."""
    for key in filter(members.__contains__, ("input", "prompt")):
        try:
            prompts = msgspec.json.decode(members[key], type=list[Raw])
        except msgspec.ValidationError:
            continue
        if prompts and len(prompts) <= MAX_ROWS and all(first_byte(one) in b'"[' for one in prompts):
            return [Rows(len(prompts), without(members, key), {key: prompts}, is_nameless=True)]
    return []


def _answer_rows(members: Members, request: Members) -> list[Rows]:
    """Tokens are counted per call, so only the first row has them."""
    try:
        if "choices" in members:
            records = _choices(members["choices"], scalar(request.get("n")))
        elif "data" in members:
            records = _embeddings(members["data"], request)
        else:
            records = [_response(members)]
        usage = _decode_usage(members.get("usage", b"null"))
    except msgspec.ValidationError:
        return []
    if records and usage:
        for name, other in (
            ("prompt_tokens", usage.input_tokens),
            ("completion_tokens", usage.output_tokens),
        ):
            if (count := getattr(usage, name)) is not None or (count := other) is not None:
                records[0][name] = count
    return [Rows(len(records), records=records)] if records else []


def _in_order(items: list[Any]) -> list[Any]:
    if len(items) > MAX_ROWS:
        raise PastLimit(f"the answer is past the limit of {MAX_ROWS} rows")
    return sorted(items, key=lambda item: item.index)


def _choices(value: Raw, per_prompt: Any) -> list[dict[str, Any]]:
    choices = _in_order(_decode_choices(value))
    answers = list(map(_answer, choices))
    if not all(answers):
        return []
    if not choices or any(choice.message for choice in choices):
        per_prompt = len(choices)
    if type(per_prompt) is not int or per_prompt < 2:
        return answers or [{}]
    groups = [answers[at : at + per_prompt] for at in range(0, len(answers), per_prompt)]
    return [group[0] | {"choices": group} for group in groups]


def _answer(choice: _Choice) -> dict[str, Any]:
    answer = {"text": choice.text} if choice.text else {}
    if choice.message:
        for name, value in msgspec.structs.asdict(choice.message).items():
            if len(value) > 4 or bytes(value) not in _NOTHING or (value and name == "content"):
                answer[name] = value
    return answer | {"finish_reason": choice.finish_reason} if choice.finish_reason else answer


def _embeddings(value: Raw, request: Members) -> list[dict[str, Any]]:
    # vLLM can be asked for other bytes, and those stay as they came.
    kind, order = scalar(request.get("embed_dtype")), scalar(request.get("endianness"))
    are_float32 = kind in (None, "float32") and order != "big"
    items, size = _in_order(msgspec.json.decode(value, type=list[_Embedding])), 0
    if not all(item.embedding for item in items):
        return [{} for _ in msgspec.json.decode(value, type=list[_DroppedEmbedding])]
    for item in items:
        if are_float32 and first_byte(item.embedding) == STRING:  # as OpenAI's own client asks for them
            data = msgspec.json.decode(item.embedding, type=bytes)
            size += len(data) // 4
            if size > MAX_VALUES:
                raise PastLimit(f"the embeddings are past the limit of {MAX_VALUES} values")
            if not len(data) % 4:
                item.embedding = Raw(array_text(np.frombuffer(data, "<f4")))
    return [{"embedding": item.embedding} for item in items]


def _response(members: Members) -> dict[str, Any]:
    items = msgspec.json.decode(members["output"], type=list[_Item])
    parts = [part for item in items if item.type == "message" for part in item.content or ()]
    texts = [part if isinstance(part, str) else part.text for part in parts]
    answer: dict[str, Any] = {"content": "".join(filter(None, texts))} if any(texts) else {}
    if refusal := "".join(part.refusal or "" for part in parts if not isinstance(part, str)):
        answer["refusal"] = refusal
    calls = [
        {"id": item.call_id, "type": "function", "function": {"name": item.name, "arguments": item.arguments}}
        for item in items
        if item.type == "function_call"
    ]
    if calls:
        answer["tool_calls"] = calls
    return answer | {"finish_reason": members.get("status")}


FORMAT = Format(
    split=_split,
    marks={REQUEST: ("input", "prompt"), RESPONSE: ("choices", "object")},
    holders={RESPONSE: ("choices", "choices.message", "choices.delta", "data", "usage")},
)
