"""Gemini's generateContent, on Google's own API and on Vertex AI."""

import re
from typing import Any

from inferlog.schemas.calls.body import Members
from inferlog.schemas.calls.protocols.llm.answer import (
    Answer,
    Json,
    Provider,
    in_order,
    inside,
    joined,
    objects,
    reply,
    take,
    tool_call,
    total,
    with_choices,
)

_FILTERS = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "IMAGE_SAFETY")
_REASONS = {"STOP": "stop", "MAX_TOKENS": "length"} | dict.fromkeys(_FILTERS, "content_filter")


def camel_cased(members: Any) -> Json:
    """Rename an object's keys in place. Gemini's `functionCall` may be written `function_call` too."""
    if type(members) is not dict:
        return {}
    for key in [key for key in members if "_" in key]:
        members[re.sub("_([a-z])", lambda found: found[1].upper(), key)] = members.pop(key)
    return members


def _is_answer(whole: Json) -> bool:
    has_parts = any("parts" in inside(one, "content") for one in objects(whole.get("candidates")))
    return has_parts or bool(inside(whole, "usageMetadata") or inside(whole, "usage_metadata"))


def _read(whole: Json, request: Members) -> Answer | None:
    if not _is_answer(whole):
        return None
    usage = camel_cased(camel_cased(whole).get("usageMetadata"))
    prompt, for_tools, cached, said, thought = (
        take(usage, f"{kind}TokenCount", int)
        for kind in ("prompt", "toolUsePrompt", "cachedContent", "candidates", "thoughts")
    )
    if usage.get("totalTokenCount") == total(prompt, for_tools, said, thought):
        usage.pop("totalTokenCount", None)
    tokens = {
        "prompt_tokens": total(prompt, for_tools),
        "cached_tokens": cached,
        "completion_tokens": total(said, thought),
        "reasoning_tokens": thought,
    }
    rows = list(map(_reply, in_order(objects(whole.get("candidates")))))
    if not rows and camel_cased(whole.get("promptFeedback")).get("blockReason"):
        rows = [reply([], [], [], "content_filter")]
    return Answer(
        [with_choices(rows)], tokens, whole.pop("responseId", None), whole.pop("modelVersion", None)
    )


def _reply(candidate: Json) -> Json:
    texts: list[str | None] = []
    thoughts: list[str | None] = []
    calls = []
    for part in map(camel_cased, objects(inside(candidate, "content").get("parts"))):
        (thoughts if take(part, "thought", bool) else texts).append(take(part, "text", str))
        if call := inside(part, "functionCall"):
            calls.append(tool_call(*(call.pop(key, None) for key in ("id", "name", "args"))))
    reason = take(camel_cased(candidate), "finishReason", str)
    if reason in _FILTERS:  # which of them it was stays on record
        candidate["finishReason"] = reason
    return reply(texts, thoughts, calls, reason and _REASONS.get(reason, reason.lower()))


PROVIDER = Provider(_read, _is_answer, lambda events: joined(events, {"parts", "logprobsResult"}))
