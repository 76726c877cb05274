"""Scripted chats with a support assistant, and an OpenAI-style endpoint that answers from the script."""

import base64
import json
import re
import time
from collections.abc import Iterator

from inferlog.pipeline.local.demo.model import Row
from inferlog.pipeline.local.demo.server import Body

# Azure OpenAI's form of the path, from which the proxy takes the model's name.
ROUTE = "/openai/deployments/support/chat/completions"
LLM = "gpt-4o-mini"  # The package genai-prices knows it, so the calls have a cost without any setting.
EMAIL, VOUCHER = "ada@example.com", "4071"
_SYSTEM = "You help the customers of a subscription service. Be brief, and look up facts with your tools."
_TOOL = {
    "type": "function",
    "function": {
        "name": "find_account",
        "description": "Return a customer's plan.",
        "parameters": {"type": "object", "properties": {"email": {"type": "string"}}, "required": ["email"]},
    },
}
_SECONDS_A_WORD = 0.005


class Chats:
    """Each message of the assistant is the answer to one call, whose request has the messages before it."""

    def __init__(self, voucher_png: bytes) -> None:
        self._calls = {
            f"chat-{name}-{turn}": (messages[:at], messages[at])
            for name, messages in _script(voucher_png).items()
            for turn, at in enumerate(
                (at for at, one in enumerate(messages) if one["role"] == "assistant"), 1
            )
        }
        self.streamed = max(self._calls, key=lambda call_id: len(self._calls[call_id][0]))  # the longest

    def requests(self) -> dict[str, Body]:
        """Return the requests by the id of their call."""
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        return {
            call_id: Body.of_json(
                {"model": LLM, "messages": messages, "tools": [_TOOL]}
                | (stream if call_id == self.streamed else {})
            )
            for call_id, (messages, _) in self._calls.items()
        }

    def reply(self, call_id: str) -> Row:
        """Return the assistant's message in that call."""
        return self._calls[call_id][1]

    def answer(self, request: Body) -> tuple[int, Body | Iterator[bytes]]:
        """Answer a request with the script's next message, whole or as a stream."""
        asked = json.loads(request.content)
        call_id = next(key for key, (messages, _) in self._calls.items() if messages == asked["messages"])
        reply = self.reply(call_id)
        head = {"id": call_id.replace("chat", "chatcmpl"), "created": int(time.time()), "model": LLM}
        read, written = _tokens(asked), _tokens(reply)
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        if asked.get("stream"):
            return 200, _stream(head, reply["content"], usage)
        reason = "tool_calls" if "tool_calls" in reply else "stop"
        choices = [{"index": 0, "message": reply, "finish_reason": reason}]
        return 200, Body.of_json(head | {"object": "chat.completion", "choices": choices, "usage": usage})


def _script(voucher_png: bytes) -> dict[str, list[Row]]:
    def by(role: str, content: object, **more: object) -> Row:
        return {"role": role, "content": content, **more}

    lookup = {"name": "find_account", "arguments": json.dumps({"email": EMAIL})}
    picture = {"url": f"data:image/png;base64,{base64.b64encode(voucher_png).decode()}"}
    question = "I can't read the code on my voucher. Can you?"
    return {
        "plans": [
            by("system", _SYSTEM),
            by("user", "Can I share my subscription with my partner?"),
            by("assistant", "Yes, on the family plan, which is for up to five people."),
        ],
        "voucher": [
            by("system", _SYSTEM),
            by("user", [{"type": "text", "text": question}, {"type": "image_url", "image_url": picture}]),
            by("assistant", f"It reads {VOUCHER}. You can enter it under Account, then Vouchers."),
        ],
        "trial": [
            by("system", _SYSTEM),
            by("user", "When does my trial end?"),
            by("assistant", "I can look that up. What is your email address?"),
            by("user", f"It is {EMAIL}."),
            by("assistant", None, tool_calls=[{"id": "call_1", "type": "function", "function": lookup}]),
            by("tool", json.dumps({"plan": "trial", "days_left": 3}), tool_call_id="call_1"),
            by("assistant", "Your trial ends in 3 days. You won't be charged unless you choose a plan."),
        ],
    }


def _tokens(value: Row) -> int:
    """Return a rough count of tokens, at four characters each."""
    return len(json.dumps(value)) // 4


def _stream(head: Row, text: str, usage: Row) -> Iterator[bytes]:
    """Yield server-sent events with a word each, and then the token counts."""

    def event(**members: object) -> bytes:
        return f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | members)}\n\n".encode()

    yield event(choices=[{"index": 0, "delta": {"role": "assistant"}}])
    for word in re.findall(r"\s*\S+", text):
        time.sleep(_SECONDS_A_WORD)
        yield event(choices=[{"index": 0, "delta": {"content": word}}])
    yield event(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])
    yield event(choices=[], usage=usage)
    yield b"data: [DONE]\n\n"
