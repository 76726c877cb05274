"""Ollama's own API: /api/chat and /api/generate."""

from inferlog.schemas.calls.body import Members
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
)


def _is_answer(whole: Json) -> bool:
    has_text = "role" in inside(whole, "message") or type(whole.get("response")) is str
    return has_text and "model" in whole and type(whole.get("done")) is bool


def _read(whole: Json, request: Members) -> Answer | None:
    if not _is_answer(whole):
        return None
    message = inside(whole, "message")
    texts = [take(message, "content", str), take(whole, "response", str)]
    thoughts = [take(message, "thinking", str), take(whole, "thinking", str)]
    calls = [
        tool_call(call.pop("id", None), *(call["function"].pop(key, None) for key in ("name", "arguments")))
        for call in objects(message.get("tool_calls"))
        if inside(call, "function")
    ]
    reason = (take(whole, "done_reason", str) or "stop") if whole.pop("done") else None
    tokens = {
        "prompt_tokens": take(whole, "prompt_eval_count", int),
        "completion_tokens": take(whole, "eval_count", int),
    }
    return Answer([reply(texts, thoughts, calls, reason)], tokens, None, whole.pop("model"))


PROVIDER = Provider(
    _read, _is_answer, lambda events: joined(events, {"message", "response", "thinking", "logprobs"})
)
