"""Reads the conversation in any provider's request as OpenAI's messages and tools."""

from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

import filetype
import pybase64

from inferlog.schemas.calls.protocols.llm.answer import Json, as_text, inside, objects, tool_call
from inferlog.schemas.calls.protocols.llm.gemini import camel_cased

# The members of a request that `Conversation` reads its messages from.
MESSAGE_KEYS = (
    *("system", "instructions", "systemInstruction", "system_instruction"),
    *("messages", "contents", "input", "prompt"),
)
# With one of these, the provider holds an earlier part of the conversation.
_STORED_KEYS = ("previous_response_id", "conversation", "cachedContent", "cached_content", "context")
_ROLES = {"developer": "system", "model": "assistant", "function": "tool"}
_ROLES |= {role: role for role in ("system", "user", "assistant", "tool")}
_OPENAI_PARTS = ("image_url", "input_audio", "file")
# Thinking, and the work of tools that the provider runs itself. Neither is part of the visible conversation.
_UNSEEN = ("thinking", "reasoning", "_tool_use", "_tool_result", "_search_call", "mcp_list_tools")


def is_chat(request: Json, outputs: Json) -> bool:
    """Return whether a row's request is one to an LLM, which an ordinary model's `input` is not."""
    if any("role" in one for one in objects(request.get("messages"))):
        return True
    if any("parts" in one for one in _listed(request.get("contents"))):
        return True
    was_answered = "finish_reason" in outputs or ("model" in request and "content" in outputs)
    has_prompt = any(type(request.get(key)) is str for key in ("input", "prompt", "contents"))
    has_items = any("role" in one or "call_id" in one for one in objects(request.get("input")))
    return (has_prompt or has_items) and (was_answered or ("model" in request and not outputs))


class Conversation:
    """The messages of a request. Their `content` is text, None, or a list of parts in OpenAI's form.

    A part that OpenAI has no form for is kept with nothing but its `type`, and `is_whole` is then False.
    """

    def __init__(self, request: Json) -> None:
        self.messages: list[Json] = []
        self.is_whole = not any(request.get(key) for key in _STORED_KEYS)
        self._calls = 0
        self._unanswered: dict[str, deque[str]] = defaultdict(deque)  # ids of calls, by their tool's name
        for key in MESSAGE_KEYS[:4]:
            if system := request.get(key):
                self.add({"role": "system"} | _as_message(system))
        key = next((key for key in MESSAGE_KEYS[4:] if request.get(key) is not None), "")
        self.is_whole &= not inside(request, "prompt")  # a template of the Responses API
        if type(turns := request.get(key)) is str:
            turns = [{"content": turns, "images": request.get("images")}]
        for turn in _listed(turns):
            self.add(turn)

    def add(self, turn: Json) -> None:
        """Add a message of any provider, or an item of the Responses API."""
        kind = str(turn.get("type", "message"))
        if kind == "function_call":
            call = self._call(turn.get("call_id"), turn.get("name"), turn.get("arguments"))
            self.messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        elif kind == "function_call_output":
            self._result(turn.get("call_id"), None, turn.get("output"))
        elif (role := _ROLES.get(str(turn.get("role") or "user"))) == "tool" and "parts" not in turn:
            self._result(
                turn.get("tool_call_id"), turn.get("tool_name", turn.get("name")), turn.get("content")
            )
        elif kind == "message":
            self.is_whole &= role is not None
            self._message(role or "user", turn)
        elif not kind.endswith(_UNSEEN):
            self.is_whole = False

    def _message(self, role: str, turn: Json) -> None:
        calls = [
            self._call(call.get("id"), function.get("name"), function.get("arguments"))
            for call in [*objects(turn.get("tool_calls")), {"function": turn.get("function_call")}]
            if (function := inside(call, "function"))
        ]
        self.is_whole &= len(calls) >= len(objects(turn.get("tool_calls")))
        before = len(self.messages)
        content = self._content(turn.get("content", _listed(turn.get("parts"))), calls)
        if "parts" in turn and type(content) is list and [part["type"] for part in content] == ["text"]:
            content = content[0]["text"]
        if type(images := turn.get("images")) is list and images:  # Ollama's
            said = [_text_part(content)] if type(content) is str and content else objects(content)
            content = said + [self._image(None, data) for data in images]
        if content or calls or len(self.messages) == before:  # else it held only the results of tools
            message = {"role": "user" if role == "tool" else role, "content": content}
            message |= {"name": turn["name"]} if type(turn.get("name")) is str else {}
            self.messages.append(message | ({"tool_calls": calls} if calls else {}))

    def _content(self, content: Any, calls: list[Json]) -> str | list[Json] | None:
        """Return what a message shows. Its tool calls go to `calls`, and their results become messages."""
        if content is None or type(content) is str:
            return content
        if type(content) is not list or not all(type(part) in (str, dict) for part in content):
            return as_text(content)
        found = (_text_part(part) if type(part) is str else self._part(part, calls) for part in content)
        return list(filter(None, found)) or None

    def _part(self, part: Json, calls: list[Json]) -> Json | None:
        kind, source = str(part.get("type", "")), inside(part, "source")
        part = part if kind else camel_cased(dict(part))
        if part.get("thought") or kind.endswith(_UNSEEN):
            return None
        if type(text := part.get("text", part.get("refusal"))) is str:
            return _text_part(text)
        if kind == "tool_use":
            calls.append(self._call(part.get("id"), part.get("name"), part.get("input")))
        elif call := inside(part, "functionCall"):
            calls.append(self._call(call.get("id"), call.get("name"), call.get("args")))
        elif kind == "tool_result":
            self._result(part.get("tool_use_id"), None, part.get("content"))
        elif result := inside(part, "functionResponse"):
            self._result(result.get("id"), result.get("name"), as_text(result.get("response")))
        elif type(url := part.get("image_url", source.get("url") if kind == "image" else None)) is str:
            detail = {"detail": part["detail"]} if part.get("detail") in ("low", "high", "auto") else {}
            return {"type": "image_url", "image_url": {"url": url} | detail}
        elif kind in _OPENAI_PARTS and inside(part, kind):
            return {"type": kind, kind: part[kind]}
        elif kind == "image":
            return self._image(source.get("media_type"), source.get("data"))
        elif inline := camel_cased(dict(inside(part, "inlineData"))):
            return self._image(inline.get("mimeType"), inline.get("data"))
        else:
            self.is_whole = False
            return {"type": kind or "unknown"}
        return None

    def _image(self, media_type: Any, data: Any) -> Json:
        if type(data) is str:  # Google's client writes URL-safe base64, which a data URL doesn't take
            data = data.replace("-", "+").replace("_", "/")
        if type(data) is str and not media_type:
            with suppress(ValueError):
                media_type = filetype.guess_mime(pybase64.b64decode(data[:400]))
        if type(data) is str and str(media_type).startswith("image/"):
            return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}
        self.is_whole = False
        return {"type": str(media_type or "image")}

    def _call(self, call_id: Any, name: Any, arguments: Any) -> Json:
        """Gemini and Ollama may give a call no id. It then gets a number, and its result goes by the name."""
        self._calls += 1
        name = name if type(name) is str else ""
        call_id = as_text(call_id) if call_id else f"call_{self._calls}"
        self._unanswered[name].append(call_id)
        return tool_call(call_id, name, arguments)

    def _result(self, call_id: Any, name: Any, content: Any) -> None:
        waiting = self._unanswered[str(name)] if name else next(filter(None, self._unanswered.values()), None)
        if not call_id and waiting:
            call_id = waiting.popleft()
        if not all("type" in part for part in objects(content)):  # data, and no list of parts
            content = as_text(content)
        message = {"role": "tool", "content": self._content(content, [])}
        self.messages.append(message | {"tool_call_id": as_text(call_id) if call_id else None})


def text_of(message: Json) -> str | None:
    """Return the text of one of a conversation's messages, with a line for each of its parts."""
    if type(content := message["content"]) is not list:
        return None if content is None else str(content)
    return "\n".join(part["text"] for part in content if "text" in part) or None


def tools_of(request: Json) -> list[Json]:
    """Return the functions that a request offers, in OpenAI's form. A provider's own tools are left out."""
    functions: list[Json] = []
    for tool in [*objects(request.get("tools")), *objects(request.get("functions"))]:
        if declared := objects(tool.get("functionDeclarations", tool.get("function_declarations"))):
            functions += (camel_cased(dict(one)) for one in declared)
        elif "input_schema" in tool or tool.get("type", "function") == "function":
            functions.append(inside(tool, "function") or tool)
    return [{"type": "function", "function": _function(one)} for one in functions if "name" in one]


def _function(declared: Json) -> Json:
    kinds = {"name": str, "description": str, "strict": bool}
    function = {key: declared[key] for key, kind in kinds.items() if type(declared.get(key)) is kind}
    for key in ("parameters", "input_schema", "parametersJsonSchema"):
        if schema := inside(declared, key):
            function["parameters"] = _with_lower_case_types(schema)
    return function


def _with_lower_case_types(schema: Json) -> Json:
    """Gemini writes the types of JSON Schema in capitals."""
    lowered = dict(schema)
    if type(schema.get("type")) is str:
        lowered["type"] = schema["type"].lower()
    if inside(schema, "items"):
        lowered["items"] = _with_lower_case_types(schema["items"])
    if objects(schema.get("anyOf")):
        lowered["anyOf"] = list(map(_with_lower_case_types, objects(schema["anyOf"])))
    if members := inside(schema, "properties"):
        lowered["properties"] = {
            key: _with_lower_case_types(one) if type(one) is dict else one for key, one in members.items()
        }
    return lowered


def _listed(value: Any) -> list[Json]:
    """Gemini takes one object in place of a list of them."""
    return [value] if type(value) is dict else objects(value)


def _as_message(system: Any) -> Json:
    return {"parts": system["parts"]} if type(system) is dict and "parts" in system else {"content": system}


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}
