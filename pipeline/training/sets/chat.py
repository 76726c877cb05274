"""Chat calls as the lines that OpenAI's fine-tuning takes."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, BinaryIO

import msgspec

from inferlog.pipeline.tables.rows import as_logged

# A line may hold nothing but the chat, so each file has a twin with the call and weight of each line.
SUFFIX, IDS_SUFFIX, CONTENT_TYPE = ".jsonl", ".ids", "application/jsonl"
_OF_MESSAGE = ("role", "content", "name", "tool_calls", "tool_call_id", "function_call")
_PART_TYPES = {"input_text": "text", "output_text": "text"}
_encode = msgspec.json.Encoder(decimal_format="number").encode
Row = dict[str, Any]


class Unusable(Exception):
    """Its text is the cause, as provenance has it."""


def write_chats(rows: Iterable[Row], schema: Any, file: BinaryIO, ids: BinaryIO) -> Counter[str]:
    """Returns the number of lines under "written", and of the other rows by cause."""
    counts: Counter[str] = Counter()
    for row in rows:
        logged = as_logged(row, schema)
        try:
            file.write(_encode(_settled(_chat(logged.get("request", {}), logged.get("outputs", {})))) + b"\n")
        except Unusable as cause:
            counts[str(cause)] += 1
            continue
        ids.write(_encode({key: row[key] for key in ("id", "row", "weight")}) + b"\n")
        counts["written"] += 1
    return counts


def _chat(request: Row, outputs: Row) -> Row:
    messages = request.get("messages") or _of_responses_api(request)
    if not (isinstance(messages, list) and all(isinstance(one, dict) and "role" in one for one in messages)):
        raise Unusable("no_chat")
    answer = _answer(outputs)
    if answer.get("finish_reason") in ("length", "content_filter", "incomplete"):
        raise Unusable("cut_short")
    reply = {key: answer[key] for key in ("content", "tool_calls") if answer.get(key)}
    if not (messages and reply):
        raise Unusable("no_chat")
    chat: Row = {"messages": [_message(one) for one in (*messages, {"role": "assistant"} | reply)]}
    if isinstance(tools := request.get("tools"), list) and tools:
        chat["tools"] = [_tool(tool) for tool in tools]
    return chat | {key: request[key] for key in ("parallel_tool_calls", "functions") if key in request}


def _answer(outputs: Row) -> Row:
    """The envelope has the answer at the top. The mly layout keeps the response's choices."""
    choice = outputs.get("choices")
    choice = choice[0] if isinstance(choice, list) and choice else choice
    if isinstance(choice, dict) and isinstance(choice.get("message"), dict):
        return choice | choice["message"]  # type: ignore[no-any-return]
    return outputs


def _of_responses_api(request: Row) -> Any:
    # What was said before lies with the server, so the chat here is not whole.
    if "previous_response_id" in request or "conversation" in request:
        return None
    said = request.get("input")
    said = [{"role": "user", "content": said}] if isinstance(said, str) else said
    if isinstance(said, list) and request.get("instructions"):
        return [{"role": "system", "content": request["instructions"]}, *said]
    return said


def _message(given: Row) -> Row:
    message = {key: given[key] for key in _OF_MESSAGE if given.get(key) not in (None, [])}
    if isinstance(parts := message.get("content"), list):
        message["content"] = [
            {"type": "text", "text": part.get("text")}
            if isinstance(part, dict) and str(part.get("type")) in _PART_TYPES
            else part
            for part in parts
        ]
    if isinstance(calls := message.get("tool_calls"), list):  # a stream numbers them
        message["tool_calls"] = [_without(call, "index") for call in calls]
    return message


def _tool(tool: Any) -> Any:
    is_flat = isinstance(tool, dict) and tool.get("type") == "function" and "function" not in tool
    return {"type": "function", "function": _without(tool, "type")} if is_flat else tool


def _without(members: Any, key: str) -> Any:
    return {k: v for k, v in members.items() if k != key} if isinstance(members, dict) else members


def _settled(value: Any) -> Any:
    """A later call can widen a column, and that must not change these bytes."""
    if isinstance(value, dict):
        return {key: _settled(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_settled, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
