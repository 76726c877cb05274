"""Chats with any provider as the lines that OpenAI's fine-tuning takes."""

import re
from collections import Counter
from typing import Any, NamedTuple

import msgspec

from inferlog.agents.logs.credentials.masking import Masker
from inferlog.pipeline.tables.rows import as_logged
from inferlog.schemas.calls.protocols.llm.conversation import Conversation, is_chat, text_of, tools_of
from inferlog.schemas.files.log_line import Row

# A line may hold nothing but the chat, so a second file has the call's id and weight for each line.
SUFFIX, IDS_SUFFIX, CONTENT_TYPE = ".jsonl", ".ids", "application/jsonl"
# Release 0.2 logged the Responses API's "completed".
_FINISHED = ("stop", "tool_calls", "function_call", "completed", "eos", "eos_token", "stop_sequence")
_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
# A picture or sound in an answer, which stays in `extra`: Gemini's, the Responses API's and a chat's.
_MEDIA = re.compile(rb'"(?:inlineData|fileData|audio)":\{|"type":"(?:image_generation_call|image_url)"')
_MASKER = Masker()
_encode = msgspec.json.Encoder(decimal_format="number").encode


class Unusable(Exception):
    """A call gives no chat line. The message is the cause, as it is named in the provenance."""


class Lines(NamedTuple):
    chats: bytes
    ids: bytes
    counts: Counter[str]  # of the lines under "written", and of the other rows by cause


def encode_chats(task: tuple[Any, Any]) -> Lines:
    """Return a line for each usable row of an Arrow batch, which comes with its table's schema."""
    batch, schema = task
    chats, ids, counts = [], [], Counter[str]()
    for row in batch.to_pylist():
        logged = as_logged(row, schema)
        try:
            chat = _chat(logged.get("request", {}), logged.get("outputs", {}), "response_id" in logged)
        except Unusable as cause:
            counts[str(cause)] += 1
            continue
        # A model would learn a credential by heart, and older logs or those with keep_secrets have them.
        chats.append(_MASKER.masked(_encode(_with_whole_numbers(chat)))[0] + b"\n")
        ids.append(_encode({key: row[key] for key in ("id", "row", "weight")}) + b"\n")
        counts["written"] += 1
    return Lines(b"".join(chats), b"".join(ids), counts)


def _chat(request: Row, outputs: Row, has_response_id: bool) -> Row:
    answer = {key: outputs[key] for key in ("content", "tool_calls", "function_call") if outputs.get(key)}
    if not (answer and is_chat(request, outputs)):
        raise Unusable("no_chat")
    # A provider's answer says why it ended. Outputs that a program has logged by itself need not.
    if outputs.get("finish_reason", None if has_response_id else "stop") not in _FINISHED:
        raise Unusable("cut_short")
    conversation = Conversation(request)
    asked = len(conversation.messages)
    conversation.add({"role": "assistant"} | answer)
    messages = _with_turns_merged(conversation.messages, asked)
    if not conversation.is_whole or _MEDIA.search(_encode(outputs.get("extra"))):
        raise Unusable("not_whole")
    chat: Row = {"messages": list(map(_message, messages))}
    if tools := tools_of(request):
        chat["tools"] = tools
        if type(request.get("parallel_tool_calls")) is bool:
            chat["parallel_tool_calls"] = request["parallel_tool_calls"]
    _check(chat)
    return chat


def _with_turns_merged(messages: list[Row], asked: int) -> list[Row]:
    """Make one message of the assistant's that follow each other. The first `asked` are the request's."""
    merged: list[Row] = []
    for number, message in enumerate(messages):
        if not (merged and merged[-1]["role"] == message["role"] == "assistant"):
            merged.append(message)
            continue
        last = merged.pop()
        if number == asked and last.get("tool_calls"):  # no tool has answered those
            raise Unusable("invalid_chat")
        # If the request ends with the assistant's message (a prefill), the answer continues that text.
        text = ("" if number == asked else "\n\n").join(filter(None, map(text_of, (last, message))))
        calls = [*last.get("tool_calls", ()), *message.get("tool_calls", ())]
        merged.append({"role": "assistant", "content": text, "tool_calls": calls})
    return merged


def _message(message: Row) -> Row:
    """Only the user's messages may have parts that are not text."""
    content, role = message["content"], message["role"]
    if role != "assistant" and message.get("tool_calls"):
        raise Unusable("invalid_chat")
    if role != "user":
        if type(content) is list and not all("text" in part for part in content):
            raise Unusable("not_whole")
        content = text_of(message) or ("" if role == "tool" else None)
    return {key: one for key, one in (message | {"content": content}).items() if one not in (None, [])}


def _check(chat: Row) -> None:
    """Raise Unusable for what OpenAI refuses: an empty message, a tool's odd name, a call with no result."""
    messages, waiting = chat["messages"], list[str]()
    names = [tool["function"].get("name", "") for tool in chat.get("tools", ())]
    for message in messages:
        if message["role"] == "tool" and message.get("tool_call_id") in waiting:
            waiting.remove(message["tool_call_id"])
        elif waiting or message["role"] == "tool" or not (message.get("content") or "tool_calls" in message):
            raise Unusable("invalid_chat")
        waiting += (call["id"] for call in message.get("tool_calls", ()))
        names += (call["function"]["name"] for call in message.get("tool_calls", ()))
    if not (all(map(_TOOL_NAME.fullmatch, names)) and any(one["role"] == "user" for one in messages)):
        raise Unusable("invalid_chat")


def _with_whole_numbers(value: Any) -> Any:
    """Turn 1.0 into 1, so that the lines stay the same when a later call widens a column to doubles."""
    if isinstance(value, dict):
        return {key: _with_whole_numbers(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_with_whole_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
