"""Calls to each provider's API: the examples, and seeded ones that are whole or cut into a stream."""

import json
from pathlib import Path

from tests.agents.logs.running import Captured, half_records
from tests.pipeline.tables.stores import NOON

CASES = {
    case["case"]: case
    for case in map(
        json.loads, (Path(__file__).parents[1] / "vectors/llm-calls.jsonl").read_text().splitlines()
    )
}
WORDS = ["tide", " pool", " é", "🙂", '"', "\\", "\n", " {a}", " ", "data:", "東京"]
PATHS = {
    "openai": "/v1/chat/completions",
    "responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "gemini": "/v1beta/models/m:streamGenerateContent",
    "ollama": "/api/chat",
}


def response_of(case):
    return Captured("".join(text for _, text in case["chunks"]).encode(), case["content_type"])


def records_of(name, request, response, **facts):
    return half_records(request, response, 200, **{"id": name, "time_us": NOON * 1000} | facts)


def case_records(**facts):
    return [
        record
        for name, case in CASES.items()
        for record in records_of(name, case["request"], response_of(case), **facts)
    ]


def sse(events, named=False):
    lines = (f"event: {one['type']}\n" if named else "" for one in events)
    return "".join(
        f"{name}data: {json.dumps(one)}\n\n" for name, one in zip(lines, events, strict=True)
    ).encode()


def cut_up(rng, text):
    cuts = sorted(rng.randint(0, len(text)) for _ in range(rng.randint(0, 4)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


class Said:
    """What a model says, and the stream in which each provider would send it."""

    def __init__(self, rng, text=None):
        def words():
            return "".join(rng.choices(WORDS, k=rng.randint(1, 6)))

        self._rng = rng
        self.text, self.thought = text or words(), words() if rng.random() < 0.5 else ""
        self.calls = [(f"tool_{n}", {"q": words(), "n": [n]}) for n in range(rng.choice([0, 0, 1, 3]))]
        self.prompt, self.cached, self.completion = (
            rng.randint(50, 99),
            rng.randint(0, 20),
            rng.randint(9, 40),
        )

    def stream(self, provider):
        """The answer's bytes and its content type."""
        events = getattr(self, f"_{provider}")()
        if provider == "ollama":
            return Captured(
                "".join(f"{json.dumps(one)}\n" for one in events).encode(), "application/x-ndjson"
            )
        end = b"data: [DONE]\n\n" * (provider == "openai")
        return Captured(sse(events, provider in ("anthropic", "responses")) + end, "text/event-stream")

    def _pieces(self, text):
        return cut_up(self._rng, text) if text else []

    def _openai(self):
        deltas = [{"role": "assistant", "content": ""}]
        deltas += [{"reasoning_content": one} for one in self._pieces(self.thought)]
        deltas += [{"content": one} for one in self._pieces(self.text)]
        for n, (name, arguments) in enumerate(self.calls):
            first = {
                "index": n,
                "id": f"c{n}",
                "type": "function",
                "function": {"name": name, "arguments": ""},
            }
            rest = (
                {"index": n, "function": {"arguments": one}} for one in self._pieces(json.dumps(arguments))
            )
            deltas += [{"tool_calls": [one]} for one in (first, *rest)]
        choices = [[{"index": 0, "delta": delta, "finish_reason": None}] for delta in deltas]
        choices += [[{"index": 0, "delta": {}, "finish_reason": "tool_calls" if self.calls else "stop"}], []]
        head = {"id": "r1", "object": "chat.completion.chunk", "created": 1, "model": "m-1"}
        events = [head | {"choices": one} for one in choices]
        events[-1]["usage"] = {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        }
        return events

    def _responses(self):
        head = {"id": "r1", "object": "response", "created_at": 1, "model": "m-1", "status": "in_progress"}
        events, items = [{"type": "response.created", "response": head | {"output": []}}], []

        def item(begun, kind, text, done, part=None):
            place = {"output_index": len(items), "item_id": f"i{len(items)}"}
            begun = begun | {"id": place["item_id"]}
            events.append({"type": "response.output_item.added", "item": begun} | place)
            place |= {"content_index": 0, "summary_index": 0, "logprobs": []}
            events.extend([{"type": "response.content_part.added", "part": part} | place] if part else [])
            events.extend(
                {"type": f"response.{kind}.delta", "delta": one} | place for one in self._pieces(text)
            )
            items.append(begun | done)
            events.append({"type": "response.output_item.done", "item": items[-1]} | place)

        if self.thought:
            summary = {"summary": [{"type": "summary_text", "text": self.thought}]}
            item({"type": "reasoning", "summary": []}, "reasoning_summary_text", self.thought, summary)
        part = {"type": "output_text", "text": "", "annotations": []}
        message = {"type": "message", "role": "assistant", "content": []}
        item(message, "output_text", self.text, {"content": [part | {"text": self.text}]}, part)
        for n, (name, arguments) in enumerate(self.calls):
            call, text = {"type": "function_call", "call_id": f"c{n}", "name": name}, json.dumps(arguments)
            item(call | {"arguments": ""}, "function_call_arguments", text, {"arguments": text})
        usage = {"input_tokens": self.prompt, "output_tokens": self.completion}
        usage["input_tokens_details"] = {"cached_tokens": self.cached}
        whole = head | {"status": "completed", "output": items, "usage": usage}
        events.append({"type": "response.completed", "response": whole})
        return [event | {"sequence_number": n} for n, event in enumerate(events)]

    def _anthropic(self):
        usage = {"input_tokens": self.prompt - self.cached, "cache_read_input_tokens": self.cached}
        message = {"id": "r1", "type": "message", "role": "assistant", "model": "m-1", "content": []}
        events = [{"type": "message_start", "message": message | {"usage": usage | {"output_tokens": 1}}}]
        blocks = [({"type": "thinking", "thinking": "", "signature": ""}, "thinking", self.thought)]
        blocks = blocks[: bool(self.thought)] + [
            ({"type": "text", "text": ""}, "text", one) for one in self._pieces(self.text)
        ]
        blocks += [
            (
                {"type": "tool_use", "id": f"c{n}", "name": name, "input": {}},
                "partial_json",
                json.dumps(given),
            )
            for n, (name, given) in enumerate(self.calls)
        ]
        for index, (block, key, text) in enumerate(blocks):
            kind = "input_json_delta" if key == "partial_json" else f"{key}_delta"
            deltas = [{"type": kind, key: one} for one in self._pieces(text)]
            events += [
                {"type": "content_block_start", "index": index, "content_block": block},
                {"type": "ping"},
            ]
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        reason = {"stop_reason": "tool_use" if self.calls else "end_turn"}
        events.append({"type": "message_delta", "delta": reason, "usage": {"output_tokens": self.completion}})
        return [*events, {"type": "message_stop"}]

    def _gemini(self):
        parts = [{"text": one, "thought": True} for one in self._pieces(self.thought)]
        parts += [{"text": one} for one in self._pieces(self.text)]
        parts += [{"functionCall": {"name": name, "args": arguments}} for name, arguments in self.calls]
        usage = {"promptTokenCount": self.prompt, "cachedContentTokenCount": self.cached}
        head = {"usageMetadata": usage, "modelVersion": "m-1", "responseId": "r1"}
        events = [{"candidates": [{"content": {"parts": [part], "role": "model"}}]} | head for part in parts]
        events[-1]["candidates"][0]["finishReason"] = "STOP"
        counts = {"candidatesTokenCount": self.completion - 4, "thoughtsTokenCount": 4}
        events[-1]["usageMetadata"] = usage | counts
        return events

    def _ollama(self):
        deltas = [{"thinking": one} for one in self._pieces(self.thought)]
        deltas += [{"content": one} for one in self._pieces(self.text)]
        deltas += [{"tool_calls": [{"function": {"name": name, "arguments": a}}]} for name, a in self.calls]
        events = [
            {"model": "m-1", "message": {"role": "assistant", "content": ""} | delta, "done": False}
            for delta in (*deltas, {})
        ]
        counts = {"prompt_eval_count": self.prompt, "eval_count": self.completion}
        events[-1] |= {"done": True, "done_reason": "stop"} | counts
        return events
