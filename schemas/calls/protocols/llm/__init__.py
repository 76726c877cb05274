"""Reads the answers of LLMs, whole or streamed, into the same members whoever the provider is.

To add a provider, write a module that defines `PROVIDER`, and add it to `_PROVIDERS`, a key that its answers
have to `ANSWER_KEYS`, and its paths to `SOURCES`.
"""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from inferlog.schemas.calls.body import (
    LIST,
    REQUEST,
    RESPONSE,
    Body,
    Format,
    Members,
    Rows,
    Side,
    decode_members,
    decode_value,
    encode,
    first_byte,
    raw,
    without,
)
from inferlog.schemas.calls.protocols.instances import listed_rows
from inferlog.schemas.calls.protocols.llm import anthropic, gemini, llama_cpp, ollama, openai, responses
from inferlog.schemas.calls.protocols.llm.answer import Answer, Json
from inferlog.schemas.json_text import check_text
from inferlog.schemas.limits import MAX_ROWS

_PROVIDERS = [module.PROVIDER for module in (openai, responses, anthropic, gemini, ollama, llama_cpp)]
# An object with none of these top-level keys is no LLM's answer.
ANSWER_KEYS = frozenset(
    {"choices", "object", "stop_reason", "candidates", "usageMetadata", "done", "tokens_predicted"}
)
# For each member of a row, the paths at which providers have it, in an answer or in a stream's events.
SOURCES = {
    "content": (
        *("choices.message.content", "choices.delta.content", "choices.text", "text", "output.content.text"),
        *("output_text", "content.text", "delta.text", "candidates.content.parts.text", "response"),
    ),
    "reasoning": (
        *(
            "choices.message.reasoning_content",
            "choices.delta.reasoning_content",
            "choices.message.reasoning",
        ),
        *("output.summary.text", "content.thinking", "delta.thinking", "message.thinking"),
        "candidates.content.parts.thought",
    ),
    "refusal": ("choices.message.refusal", "output.content.refusal"),
    "function_call": ("choices.message.function_call",),
    "tool_calls": ("choices.message.tool_calls", "choices.delta.tool_calls"),
    "tool_calls.function.name": ("output.name", "content.name", "candidates.content.parts.functionCall.name"),
    "tool_calls.function.arguments": (
        *("output.arguments", "content.input", "delta.partial_json"),
        "candidates.content.parts.functionCall.args",
    ),
    "embedding": ("data.embedding",),
    "finish_reason": ("choices.finish_reason",),
    "prompt_tokens": ("usage.prompt_tokens", "usage.input_tokens"),
    "completion_tokens": ("usage.completion_tokens", "usage.output_tokens"),
}
# Members of `extra` that spell out the prompt or the answer a token at a time, where no rule can read it.
TOKEN_LISTS = (
    *("logprobs", "prompt_logprobs", "logprobsResult", "token_ids", "prompt_token_ids", "tokens", "context"),
    *("__verbose", "completion_probabilities"),
)
_FIRST_EVENTS = 8  # among which a provider's own must be, since gateways put others first
_BOOKKEEPING = frozenset({"type", "index", "role", "object"})
_LOOKS_LIKE_EVENT = re.compile(
    rb'"(?:candidates|usageMetadata|done|choices|tokens_predicted|message_start|response\.\w+)"'
)
_BETWEEN_EVENTS = re.compile(r"[\s,\[]*+")


def looks_like_events(text: bytes | Raw) -> bool:
    """Return whether a text begins with keys that an LLM's answer or its events have."""
    return _LOOKS_LIKE_EVENT.search(text, 0, 2**12) is not None


def join_stream(events: list[Any]) -> Body | None:
    """Return the answer that a stream's decoded events make, or None if they are no LLM's."""
    if set(map(type, events)) != {dict}:
        return None
    provider = next(
        (one for event in events[:_FIRST_EVENTS] for one in _PROVIDERS if one.is_event(event)), None
    )
    if provider is None:
        return None
    failures = [event for event in events if event.get("error") or event.get("type") == "error"]
    failure = {"error": failures[-1].get("error") or dict(failures[-1])} if failures else {}
    check_text(text := encode(provider.join(events) | failure))
    return Body(decode_members(text), may_be_unfinished=True)


def read_answer(body: Body, request: Members) -> tuple[Answer, Json, bool] | None:
    """Return an LLM's answer, all else that it held, and whether it is a stream that may be unfinished.

    The body may be a whole answer, or a list of a stream's events. For any other, return None.
    """
    with suppress(msgspec.ValidationError):  # an integer of thousands of digits
        listed = body.members.get(RESPONSE.nameless)
        if listed and first_byte(listed) == LIST and body.members.keys() <= {RESPONSE.nameless, "error"}:
            if not looks_like_events(listed):
                return None
            failure = [{"error": decode_value(body.members["error"])}] if "error" in body.members else []
            body = join_stream(decode_value(listed) + failure) or body
        if ANSWER_KEYS.isdisjoint(body.members):
            return None
        # Embeddings stay raw, which spares parsing their numbers.
        whole = {key: value if key == "data" else decode_value(value) for key, value in body.members.items()}
        for provider in _PROVIDERS:
            if answer := provider.read(whole, request):
                return answer, whole, body.may_be_unfinished or provider is ollama.PROVIDER
    return None


def answer_body(answer: Answer, rest: Json) -> Body:
    """Return an answer as a call's outputs. Tokens are counted per call, so only the first row has them."""
    first, *others = answer.rows
    first = first | {name: count for name, count in answer.tokens.items() if count is not None}
    if extra := _pruned(without(rest, "object")):
        first["extra"] = extra
    members = {RESPONSE.nameless: raw([first, *others])} if others else decode_members(encode(first))
    return Body(members, is_answer=True)


def answer_rows(members: Members) -> Rows:
    """Return the rows of outputs that `answer_body` made."""
    if RESPONSE.nameless in members and first_byte(members[RESPONSE.nameless]) == LIST:
        return listed_rows(RESPONSE.nameless, members[RESPONSE.nameless], {})
    return Rows(1, records=[members])


def _pruned(value: Any) -> Any:
    """Return the value without what is empty, and without objects that only say what kind they are."""
    if type(value) is dict:
        kept = {key: left for key, member in value.items() if (left := _pruned(member)) is not None}
        return None if kept.keys() <= _BOOKKEEPING else kept
    if type(value) is list and dict in map(type, value):
        value = [left for item in value if (left := _pruned(item)) is not None]
    return None if value in ("", []) else value


def _read_cut_stream(text: bytes, side: Side, content_type: str) -> Body | None:
    """Read Ollama's JSON lines, or Gemini's JSON list, as far as the last event that is whole."""
    if side is REQUEST or text[:1] not in b"[{" or not looks_like_events(text):
        return None
    check_text(text)
    string, decoder, events, at = text.decode(), json.JSONDecoder(), [], 0
    with suppress(ValueError):
        while gap := _BETWEEN_EVENTS.match(string, at):
            event, at = decoder.raw_decode(string, gap.end())
            events.append(event)
    with suppress(UnicodeEncodeError):  # half a surrogate pair
        return join_stream(events)
    return None


def _split_prompts(body: Body, side: Side, other: Body) -> list[Rows]:
    """A row for each text, or each list of tokens. One list of tokens, or of messages, is one row."""
    members = body.members
    # The last test is for an answer that a log line has in the form of rows.
    is_llm = "model" in members or other.is_answer or other.members.keys() & {"finish_reason", "embedding"}
    if side is RESPONSE or not is_llm:
        return []
    for key in filter(members.__contains__, ("input", "prompt")):
        try:
            prompts = msgspec.json.decode(members[key], type=list[Raw])
        except msgspec.ValidationError:
            continue
        if prompts and len(prompts) <= MAX_ROWS and all(first_byte(one) in b'"[' for one in prompts):
            return [listed_rows(key, members[key], without(members, key))]
    return []


_MARKS = {REQUEST: ("input", "prompt"), RESPONSE: tuple(ANSWER_KEYS)}
FORMAT = Format(read_text=_read_cut_stream, split=_split_prompts, marks=_MARKS)
