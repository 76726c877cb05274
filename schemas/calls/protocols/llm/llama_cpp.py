"""llama.cpp's own /completion and /infill. Its other routes are OpenAI's and Anthropic's."""

from inferlog.schemas.calls.body import Members
from inferlog.schemas.calls.protocols.llm.answer import Answer, Json, Provider, inside, joined, reply, take

_GROWING = {"content", "tokens", "completion_probabilities"}


def _is_answer(whole: Json) -> bool:
    return (
        "tokens_predicted" in whole and type(whole.get("content")) is str and type(whole.get("stop")) is bool
    )


def _read(whole: Json, request: Members) -> Answer | None:
    if not _is_answer(whole):
        return None
    reason = "length" if whole.get("stop_type") == "limit" else "stop"
    tokens = {
        "prompt_tokens": take(whole, "tokens_evaluated", int),
        "cached_tokens": take(inside(whole, "timings"), "cache_n", int),
        "completion_tokens": take(whole, "tokens_predicted", int),
    }
    row = reply([whole.pop("content")], [], [], reason if whole.pop("stop") else None)
    return Answer([row], tokens, None, whole.pop("model", None))


PROVIDER = Provider(_read, _is_answer, lambda events: joined(events, _GROWING))
