"""What is particular to an LLM's calls in a table: the column `messages`, and the columns of JSON text."""

from collections.abc import Collection
from typing import Any

from inferlog.schemas.calls.protocols.llm.conversation import Conversation, is_chat, text_of
from inferlog.schemas.files.log_line import Row

# Objects whose keys each caller makes up, such as a tool's schema. They would use up a table's columns.
_FREE_OBJECTS = frozenset(
    {
        *("parameters", "input_schema", "parametersJsonSchema", "parameters_json_schema", "schema"),
        *("responseSchema", "response_schema", "responseJsonSchema", "response_json_schema", "guided_json"),
        *("input", "args", "arguments", "response", "logit_bias", "web_search_options"),
    }
)
# Places that hold text in some calls, and a list of parts or an object in others.
_TEXT_OR_LIST = frozenset({"content", "output", "system", "input", "stop"})
_TEXT_OR_OBJECT = frozenset({"tool_choice", "format", "function_call"})


def is_llm_row(row: Row) -> bool:
    outputs = row.get("outputs", {})
    return is_chat(row.get("request", {}), outputs) or outputs.keys() >= {"embedding", "extra"}


def may_be_llm_rows(request_keys: Collection[str], output_keys: Collection[str]) -> bool:
    """Return False if no row whose request and outputs have only these keys can be a chat."""
    has_prompt = "input" in request_keys or "prompt" in request_keys
    is_named = "model" in request_keys or "finish_reason" in output_keys
    return "messages" in request_keys or "contents" in request_keys or (has_prompt and is_named)


def messages_of(row: Row) -> list[Row] | None:
    """Return the conversation in a row's request, as the column `messages` has it."""
    if not is_chat(request := row.get("request", {}), row.get("outputs", {})):
        return None
    return [message | {"text": text_of(message)} for message in Conversation(request).messages]


def free_form_kind(path: tuple[str, ...], value: Any) -> type | None:
    """Return dict or list if a new column of an LLM's call holds such values as JSON text, and else None."""
    root, name, kind = path[0], path[-1], type(value)
    if root != "request":
        return dict if path == ("outputs", "extra") and kind is dict else None
    if kind is dict and name in _FREE_OBJECTS and path != ("request", "parameters"):
        return dict
    if name in _TEXT_OR_LIST and kind in (str, list):
        return list
    return dict if name in _TEXT_OR_OBJECT and kind in (str, dict) else None
