"""OpenAI's Responses API."""

from collections import defaultdict

from inferlog.schemas.calls.body import Members, decode_value
from inferlog.schemas.calls.protocols.llm.answer import (
    Answer,
    Json,
    Provider,
    inside,
    objects,
    reply,
    take,
    tool_call,
)
from inferlog.schemas.calls.protocols.llm.openai import take_tokens

_REASONS = {"completed": "stop", "incomplete": "length", "cancelled": "cancelled"}


def _read(whole: Json, request: Members) -> Answer | None:
    if whole.get("object") != "response" or type(whole.get("output")) is not list:
        return None
    texts, thoughts, refusals = (list[str | None]() for _ in range(3))
    calls = []
    for item in objects(whole["output"]):
        parts = objects(item.get("content"))
        if item.get("type") == "message":
            texts += (take(part, "text", str) for part in parts)
            refusals += (take(part, "refusal", str) for part in parts)
        elif item.get("type") == "reasoning":
            thoughts += (take(part, "text", str) for part in parts + objects(item.get("summary")))
        elif item.get("type") == "function_call":
            calls.append(tool_call(*(item.pop(key, None) for key in ("call_id", "name", "arguments"))))
    if (reason := _REASONS.get(str(whole.get("status")))) and whole.pop("status") == "incomplete":
        is_filtered = inside(whole, "incomplete_details").get("reason") == "content_filter"
        reason = "content_filter" if is_filtered else reason
    elif whole.get("status") == "failed":
        whole["error"] = whole.get("error") or "failed"
    row = reply(texts, ["\n\n".join(filter(None, thoughts))], calls, reason)
    if refusal := "".join(filter(None, refusals)):
        row["refusal"] = refusal
    answer = Answer([row], take_tokens(whole), whole.pop("id", None), whole.pop("model", None))
    whole.pop("output_text", None)  # which the SDKs add, and `content` has
    for key in whole.keys() & request.keys():  # the answer repeats the request's options
        if whole[key] == decode_value(request[key]):
            del whole[key]
    return answer


def _join(events: list[Json]) -> Json:
    """The last event holds the whole response, unless the stream was cut."""
    whole = next(filter(None, (inside(event, "response") for event in reversed(events))), {})
    return whole | {"object": "response", "output": objects(whole.get("output")) or _items(events)}


def _items(events: list[Json]) -> list[Json]:
    """Return the items that are done, and what has come of the others."""
    items: dict[str, Json] = {}
    pieces: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for event in events:
        kind, item = str(event.get("type")), inside(event, "item")
        place = str(event.get("output_index", event.get("item_id", item.get("id"))))
        if item:
            items[place] = item
            pieces.pop(place, None)
        elif type(event.get("delta")) is str:
            pieces[place][kind].append(event["delta"])
    for place, by_kind in pieces.items():
        item = items.setdefault(place, {"type": "message"})
        for kind, texts in by_kind.items():
            if kind == "response.function_call_arguments.delta":
                item["arguments"] = "".join(texts)
            else:
                part = {"refusal" if "refusal" in kind else "text": "".join(texts)}
                item["content"] = [*objects(item.get("content")), part]
    return list(items.values())


PROVIDER = Provider(_read, lambda event: str(event.get("type")).startswith("response."), _join)
