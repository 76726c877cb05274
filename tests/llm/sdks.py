"""Streams a chat with each provider's own client, and returns what that client put together."""

import json

import anthropic
import ollama
import openai
from google import genai

KEY, QUESTION = "planted-key", "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]


def summary(text, thought, calls, prompt, completion):
    calls = [(name, json.loads(given) if isinstance(given, str) else given) for name, given in calls]
    return {"text": text or "", "thought": thought or "", "calls": calls, "tokens": (prompt, completion)}


def summary_of_line(line):
    found = line["outputs"].get
    calls = [(one["function"]["name"], one["function"]["arguments"]) for one in found("tool_calls", [])]
    return summary(
        found("content"), found("reasoning"), calls, found("prompt_tokens"), found("completion_tokens")
    )


class Clients:
    def __init__(self, url):
        self.openai_client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
        self.anthropic_client = anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0)
        self.gemini_client = genai.Client(
            api_key=KEY, vertexai=False, http_options={"base_url": url, "api_version": "v1beta"}
        )
        self.ollama_client = ollama.Client(url)

    def openai(self):
        options = {"model": "m", "messages": MESSAGES, "stream_options": {"include_usage": True}}
        with self.openai_client.chat.completions.stream(**options, temperature=0) as stream:
            whole = stream.get_final_completion()
        message, usage = whole.choices[0].message, whole.usage
        calls = [(one.function.name, one.function.arguments) for one in message.tool_calls or ()]
        thought = getattr(message, "reasoning_content", None)
        return summary(message.content, thought, calls, usage.prompt_tokens, usage.completion_tokens)

    def responses(self):
        with self.openai_client.responses.stream(model="m", input=QUESTION, temperature=0) as stream:
            return self._of_response(stream.get_final_response())

    def response_events(self):
        """llama.cpp's events lack the indexes by which the client would join them, so the last one counts."""
        *_, last = self.openai_client.responses.create(model="m", input=QUESTION, temperature=0, stream=True)
        return self._of_response(last.response)

    def _of_response(self, whole):
        thought = "".join(
            part.text for item in whole.output if item.type == "reasoning" for part in item.summary
        )
        calls = [(item.name, item.arguments) for item in whole.output if item.type == "function_call"]
        return summary(whole.output_text, thought, calls, whole.usage.input_tokens, whole.usage.output_tokens)

    def anthropic(self):
        with self.anthropic_client.messages.stream(model="m", messages=MESSAGES, max_tokens=30) as stream:
            whole = stream.get_final_message()
        text, thought = (
            "".join(getattr(block, kind) for block in whole.content if block.type == kind)
            for kind in ("text", "thinking")
        )
        calls = [(block.name, block.input) for block in whole.content if block.type == "tool_use"]
        prompt = whole.usage.input_tokens + (whole.usage.cache_read_input_tokens or 0)
        return summary(text, thought, calls, prompt, whole.usage.output_tokens)

    # The last two clients hand over each event, and leave the joining to their caller.

    def gemini(self):
        events = list(self.gemini_client.models.generate_content_stream(model="m", contents=QUESTION))
        parts, usage = [part for event in events for part in event.parts], events[-1].usage_metadata
        text, thought = (
            "".join(p.text or "" for p in parts if bool(p.thought) is it) for it in (False, True)
        )
        calls = [(call.name, call.args) for event in events for call in event.function_calls or ()]
        completion = usage.candidates_token_count + usage.thoughts_token_count
        return summary(text, thought, calls, usage.prompt_token_count, completion)

    def ollama(self):
        events = list(self.ollama_client.chat("m", MESSAGES, stream=True))
        text, thought = (
            "".join(getattr(one.message, key) or "" for one in events) for key in ("content", "thinking")
        )
        functions = [call.function for one in events for call in one.message.tool_calls or ()]
        calls = [(one.name, one.arguments) for one in functions]
        return summary(text, thought, calls, events[-1].prompt_eval_count, events[-1].eval_count)
