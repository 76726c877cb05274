"""One call, found by its id or by that of its LLM's answer."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from inferlog.pipeline.query.labels import labels_of
from inferlog.pipeline.query.selection import select_each
from inferlog.pipeline.query.sql import ALL_TIMES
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
        as_logged(row, selected.schema)
        | {"time": iso_time(row["time"]), "date": str(row["date"])}
        | ({} if row["cost"] is None else {"cost": row["cost"]})
        for selected in select_each(workspace, models, times)
        for row in workspace.records(
            f"FROM {selected.view} WHERE id = $1 OR response_id = $1 ORDER BY time, file, line, row", call_id
        )
    ]
    if not rows:
        raise DataError(f"no call has this id; {_why_absent(workspace, models, times)}")
    catalog = workspace.tables.catalog
    files = [catalog.store.url(path) for path in dict.fromkeys(row["file"] for row in rows)]
    ids = {row[key] for row in rows for key in ("id", "response_id") if key in row}
    return FoundCall(call_id, rows, files, labels_of(workspace, {row["model"] for row in rows}, *ids))


def _why_absent(workspace: Workspace, models: list[str], times: range) -> str:
    tables = workspace.tables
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
        call = {key: value for key, value in row.items() if key not in (*_OF_A_ROW, "date")}
        if call != last or not row["row"]:
            yield from [""] if last else []
            yield from (f"{key:<17}{to_json(value)}" for key, value in call.items())
        last = call
        yield f"row {row['row']}, in line {row['line'] + 1} of the file"
        request, outputs = row.get("request", {}), row.get("outputs", {})
        if "messages" in row:
            yield from _conversation_lines(request, outputs)
            request, outputs = without(request, *MESSAGE_KEYS), without(outputs, *_OF_THE_ANSWER)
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


def _conversation_lines(request: dict[str, Any], outputs: dict[str, Any]) -> Iterator[str]:
    """Yield each message under its role, and then the answer."""
    answer = Conversation({})
    answer.add({"role": "assistant"} | {key: outputs.get(key) for key in _OF_THE_ANSWER})
    said = [(one["role"], line) for one in Conversation(request).messages for line in _said(one)]
    said += [(key, as_text(outputs[key])) for key in ("reasoning", "refusal") if outputs.get(key)]
    said += [("answer", line) for one in answer.messages for line in _said(one)]
    for role, text in said:
        # Further lines are indented, so that no text can pass for another role's message.
        yield f"  {role:<15}" + _CONTROLS.sub(_escaped, text).replace("\n", "\n" + " " * 17)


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
