"""One call, found by its id or by that of its LLM's answer."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from inferlog.pipeline.query.labels import labels_of
from inferlog.pipeline.query.selection import select_each
from inferlog.pipeline.query.sql import ALL_TIMES
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.tables.delta import FIRST_DAY
from inferlog.pipeline.tables.draft import day_of
from inferlog.pipeline.tables.rows import as_logged
from inferlog.schemas.calls.body import without
from inferlog.schemas.calls.protocols.llm.answer import as_text, inside
from inferlog.schemas.calls.protocols.llm.conversation import MESSAGE_KEYS, Conversation
from inferlog.schemas.calls.times import DAY_MS, iso_time, moment_of
from inferlog.schemas.errors import DataError
from inferlog.schemas.messages.label import StoredLabel

_OF_A_ROW = ("row", "request", "outputs", "messages", "form", "line")
_OF_THE_ANSWER = ("content", "reasoning", "refusal", "tool_calls", "function_call")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LONG_BASE64 = re.compile(r"(?<![\w+/-])[\w+/-]{4096,}+=*", re.ASCII)


class FoundCall(msgspec.Struct):
    """What `show` prints. Callers can reuse an id, so the rows may be those of several calls."""

    id: str
    rows: list[dict[str, Any]]  # as they were logged, each with its file and line
    files: list[str]  # URLs
    labels: list[StoredLabel]  # oldest first


def find_call(workspace: Workspace, call_id: str, models: list[str], times: range) -> FoundCall:
    """Return the rows and labels that have this id in any of the models, or raise DataError."""
    rows = [
        logged_row(row, selected.schema)
        for selected in select_each(workspace, models, times)
        for row in workspace.records(
            f"FROM {selected.view} WHERE id = $1 OR response_id = $1 ORDER BY time, file, line, row", call_id
        )
    ]
    if not rows:
        raise DataError(f"no call has this id; {why_absent(workspace.tables, models, times)}")
    catalog = workspace.tables.catalog
    files = [catalog.store.url(path) for path in dict.fromkeys(row["file"] for row in rows)]
    ids = {row[key] for row in rows for key in ("id", "response_id") if key in row}
    return FoundCall(call_id, rows, files, labels_of(workspace, {row["model"] for row in rows}, *ids))


def logged_row(row: dict[str, Any], schema: Any) -> dict[str, Any]:
    """Return a selection's row as it was logged, with its cost if that is known."""
    logged = as_logged(row, schema) | {"time": iso_time(row["time"]), "date": str(row["date"])}
    return logged | ({} if row["cost"] is None else {"cost": float(f"{row['cost']:.12g}")})


def call_fields(row: dict[str, Any]) -> dict[str, Any]:
    """Return the members of a logged row that all rows of its call share."""
    return without(row, *_OF_A_ROW, "date")


def split_chat(row: dict[str, Any]) -> tuple[list[dict[str, Any]], dict[str, Any], dict[str, Any]]:
    """Return a logged row's messages, and what its request and its outputs hold beside them.

    The messages are in OpenAI's form. After the request's come those with the roles reasoning, refusal and
    answer. A row that is no chat has none.
    """
    request, outputs = row.get("request", {}), row.get("outputs", {})
    if "messages" not in row:
        return [], request, outputs
    answer = Conversation({})
    answer.add({"role": "assistant"} | {key: outputs.get(key) for key in _OF_THE_ANSWER})
    messages = [
        *Conversation(request).messages,
        *(
            {"role": key, "content": as_text(outputs[key])}
            for key in ("reasoning", "refusal")
            if outputs.get(key)
        ),
        *(one | {"role": "answer"} for one in answer.messages if one["content"] or "tool_calls" in one),
    ]
    return messages, without(request, *MESSAGE_KEYS), without(outputs, *_OF_THE_ANSWER)


def why_absent(tables: Tables, models: list[str], times: range) -> str:
    """Return the reasons why no call has an id, as a clause."""
    days = [tables.catalog.expiry.first_day(model) for model in models]
    days += [table.mark(FIRST_DAY) for table in map(tables.stored, models) if table]
    if (first_ms := max(days, default=0) * DAY_MS) > max(times.start, 0):
        return f"it may have expired, as calls from before {day_of(first_ms)} have, or not be stored yet"
    outside = "" if times == ALL_TIMES else "be outside the time range, "
    return f"it may {outside}have been sampled out, be a dead letter, or not be committed yet"


def as_lines(found: FoundCall) -> Iterator[str]:
    """Yield the call as lines for people. Control characters are escaped, to keep them off the terminal."""
    last = None
    for row in found.rows:
        call = call_fields(row)
        if call != last or not row["row"]:
            yield from [""] if last else []
            yield from (f"{key:<17}{to_json(value)}" for key, value in call.items())
        last = call
        yield f"row {row['row']}, in line {row['line'] + 1} of the file"
        messages, request, outputs = split_chat(row)
        for role, text in ((one["role"], text) for one in messages for text in _said(one)):
            # Further lines are indented, so that no text can pass for another role's message.
            yield f"  {role:<15}" + _CONTROLS.sub(_escaped, text).replace("\n", "\n" + " " * 17)
        for name, members in (("request", request), ("outputs", outputs)):
            yield f"  {name:<15}{_LONG_BASE64.sub(_shortened, to_json(members))}"
    yield from [""] if found.labels else []
    for label in found.labels:
        whose = "label" if label.row is None else f"label of row {label.row}"
        whose = whose if label.item is None else f"label of item {to_json(label.item)}"
        time = iso_time(moment_of(label.time_ms or 0))
        if label.call_time_ms is not None:
            time += f", for the call at {iso_time(moment_of(label.call_time_ms))}"
        yield f"{whose:<16} {to_json(label.label)} at {time}"


def _said(message: dict[str, Any]) -> Iterator[str]:
    content = message["content"]
    parts = [{"text": content}] if type(content) is str else content or []
    yield from (part["text"] if "text" in part else _described(part) for part in parts)
    for call in message.get("tool_calls", ()):
        yield "calls {name}({arguments})".format(**call["function"])


def _described(part: dict[str, Any]) -> str:
    url = str(inside(part, "image_url").get("url", ""))
    return f"[{url.partition(',')[0] if url.startswith('data:') else url or part['type']}]"


def _shortened(found: re.Match[str]) -> str:
    return f"{found[0][:40]}[{len(found[0]):,} characters, which --json prints]"


def _escaped(found: re.Match[str]) -> str:
    return f"\\u{ord(found[0]):04x}"


def to_json(value: Any) -> str:
    """Return the value as JSON in which every control character is escaped."""
    return _CONTROLS.sub(_escaped, msgspec.json.encode(value).decode())
