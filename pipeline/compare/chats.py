"""What is compared of LLMs: texts and tool calls, whether they answer in JSON, tokens and cost."""

from contextlib import suppress
from typing import Any

import msgspec

from inferlog.pipeline.compare.outputs import SIDES, Output, canonical, in_python, output_of_queries
from inferlog.pipeline.query.fields import field_at
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.query.workspace import Workspace
from inferlog.schemas.calls.protocols.llm.answer import as_text, inside, objects
from inferlog.schemas.files.log_line import Row

Figures = dict[str, dict[str, float | None]]


def chat_outputs(sides: list[SelectedRows]) -> list[Output]:
    """Return the text and the tool calls as outputs."""
    return [
        output_of_queries(
            sides[0].workspace, name, "text", [in_python(side, value_of) for side in sides], agrees_if
        )
        for name, value_of, agrees_if in (
            ("outputs.content", _text, "is equal"),
            ("outputs.tool_calls", _tool_calls, "has the same tools and arguments"),
        )
    ]


def _text(outputs: Row) -> str | None:
    text = as_text(outputs["content"]).strip() if outputs.get("content") else ""
    return canonical(value) if type(value := _parsed(text)) in (dict, list) else text or None


def _tool_calls(outputs: Row) -> str | None:
    """Return the calls without their ids, and in an order of their own, since parallel calls have none."""
    functions = [inside(one, "function") for one in objects(outputs.get("tool_calls"))]
    functions += filter(None, [inside(outputs, "function_call")])
    calls = [{"name": one.get("name"), "arguments": _parsed(one.get("arguments"))} for one in functions]
    return f"[{','.join(sorted(map(canonical, calls)))}]" if calls else None


def _parsed(text: Any) -> Any:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text) if type(text) is str else text
    return text


def usage_figures(sides: list[SelectedRows], answered: str) -> Figures:
    """Return the mean tokens and cost of a call by model, where either model has them."""
    figures: Figures = {}
    if not any(field_at(side.schema, ("outputs", "prompt_tokens")).holds_numbers for side in sides):
        return figures
    for name in ("prompt_tokens", "completion_tokens", "cost"):
        means: list[float | None] = []
        for side in sides:
            value = "cost" if name == "cost" else field_at(side.schema, ("outputs", name)).number
            rows = f"{side.view} SEMI JOIN {answered} USING (n)"
            means += side.workspace.row(f"SELECT weighted_avg({value}, weight) FROM {rows}")
        if means != [None, None]:
            figures[name] = dict(zip(SIDES, means, strict=True))
    return figures


def form_figures(workspace: Workspace, outputs: list[Output], answered: str) -> Figures:
    """Return each model's share of tool calls and of JSON answers, and the agreement where either has one."""
    texts, tools = outputs
    is_json = "coalesce(regexp_matches({0}, '^[\\[{{]') AND json_valid({0}), false)"
    figures: Figures = {}
    for name, output, has, agrees in (
        ("tool_calls", tools, "({} NOTNULL)", "agrees"),
        ("valid_json", texts, is_json, "a = b"),
    ):
        a, b = map(has.format, SIDES)
        shares = workspace.row(f"""
            SELECT weighted_avg(a::INTEGER, weight), weighted_avg(b::INTEGER, weight),
                   weighted_avg(if(a OR b, ({agrees})::INTEGER, NULL), weight)
            FROM (SELECT weight, agrees, {a} AS a, {b} AS b FROM {output.table} JOIN {answered} USING (n))
        """)
        figures[name] = dict(zip((*SIDES, "agreement"), shares, strict=True))
    return figures
