"""Chat calls as the lines that OpenAI's fine-tuning takes."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, BinaryIO

import msgspec

from inferlog.agents.logs.credentials.masking import Masker
from inferlog.pipeline.tables.rows import as_logged
from inferlog.schemas.files.log_line import Row

# A line may hold nothing but the chat, so a second file has the call's id and weight for each line.
SUFFIX, IDS_SUFFIX, CONTENT_TYPE = ".jsonl", ".ids", "application/jsonl"
_OF_MESSAGE = ("role", "content", "name", "tool_calls", "tool_call_id", "function_call")
_PART_TYPES = {"input_text": "text", "output_text": "text"}
_MASKER = Masker()
_encode = msgspec.json.Encoder(decimal_format="number").encode


class Unusable(Exception):
    """A call gives no chat line. The message is the cause, as it is named in the provenance."""


def write_chats(rows: Iterable[Row], schema: Any, file: BinaryIO, ids: BinaryIO) -> Counter[str]:
    """Write a line for each usable row. Return their number under "written", and the others' by cause."""
    counts: Counter[str] = Counter()
    for row in rows:
        logged = as_logged(row, schema)
        try:
            chat = _chat(logged.get("request", {}), logged.get("outputs", {}))
        except Unusable as cause:
            counts[str(cause)] += 1
            continue
        # A model would learn a credential by heart, and older logs or those with keep_secrets have them.
        file.write(_MASKER.masked(_encode(_with_whole_numbers(chat)))[0] + b"\n")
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
    """Return the answer. It is still inside `choices` in an event whose outputs were read as tensors."""
    choice = outputs.get("choices")
    choice = choice[0] if isinstance(choice, list) and choice else choice
    if isinstance(choice, dict) and isinstance(choice.get("message"), dict):
        return choice | choice["message"]  # type: ignore[no-any-return]
    return outputs


def _of_responses_api(request: Row) -> Any:
    # The earlier messages of such a call are stored by the provider, so the logged chat is incomplete.
    if "previous_response_id" in request or "conversation" in request:
        return None
    messages = request.get("input")
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    if isinstance(messages, list) and request.get("instructions"):
        return [{"role": "system", "content": request["instructions"]}, *messages]
    return messages


def _message(logged: Row) -> Row:
    message = {key: logged[key] for key in _OF_MESSAGE if logged.get(key) not in (None, [])}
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


def _with_whole_numbers(value: Any) -> Any:
    """Turn 1.0 into 1, so that the lines stay the same when a later call widens a column to doubles."""
    if isinstance(value, dict):
        return {key: _with_whole_numbers(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_with_whole_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
