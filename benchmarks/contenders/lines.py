"""The log lines as a user would build them: parse, reshape, dump. It covers the workloads, not every call."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial
from hashlib import md5
from typing import Any

import orjson

from benchmarks.contenders.job import Work
from benchmarks.contenders.rules import redact, scrubbed

GZIP_LEVEL = 1  # the fastest, as in inferlog
Line = dict[str, Any]


def is_kept(event: dict[str, Any], sample_pct: float) -> bool:
    return int(md5(f":{event['id']}".encode()).hexdigest()[:8], 16) < sample_pct / 100 * 2**32


def line_of(event: dict[str, Any], sample_pct: float) -> Line:
    """In the mly layout. Builds the line inside the event's request, which saves a copy."""
    line: Line = event["request"]
    moment = datetime.fromtimestamp(event["time_ms"] / 1000, UTC)
    line["eval_duration"] = event["eval_duration_us"]
    line["timestamp"] = moment.isoformat(" ", "milliseconds")[:-3]
    line["dict_hash"] = event["dict_hash"]
    for name, rows in event["outputs"].items():
        if "batch_size" in line:
            line[name] = [row[0] if len(row) == 1 else {"output": row} for row in rows]
        else:
            line[name] = rows[0][0] if len(rows[0]) == 1 else rows[0]
    line["event_id"] = event["id"]
    if sample_pct < 100:
        line["sample_pct"] = sample_pct
    return line


def envelopes_of(event: dict[str, Any], redacted: bool) -> list[Line]:
    request, outputs = event["request"], event["outputs"]
    if redacted:
        redact(request)
    line = _head(event, event["time_ms"], event["eval_duration_us"])
    line["dict_hash"] = event["dict_hash"]
    if "batch_size" not in event:
        line["request"], line["outputs"] = request, {name: rows[0][0] for name, rows in outputs.items()}
        return [line]
    line["batch_size"] = event["batch_size"]
    columns = [(name, value) for name, value in request.items() if type(value) is list]
    lines = []
    for row in range(event["batch_size"]):
        asked, answered = request.copy(), {}
        for name, column in columns:
            asked[name] = column[row]
        for name, rows in outputs.items():
            answered[name] = rows[row]
        lines.append({**line, "row": row, "request": asked, "outputs": answered})
    return lines


def _head(call: dict[str, Any], time_ms: int, duration_us: int) -> Line:
    time = datetime.fromtimestamp(time_ms / 1000, UTC).isoformat("T", "milliseconds")[:-6] + "Z"
    return {"id": call["id"], "row": 0, "time": time, "model": call["model"], "eval_duration_us": duration_us}


class Pairs:
    """Halves wait in memory. That is the cheapest way, and loses those that wait when the process ends."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._waiting: dict[bytes, tuple[dict[str, Any], bytes]] = {}

    def lines(self, body: bytes, key: bytes, headers: Iterable[tuple[str, bytes]]) -> list[Line]:
        named = dict(headers)
        new = orjson.loads(named["ce_call"]), body
        if (other := self._waiting.pop(key, None)) is None:
            self._waiting[key] = new
            return []
        is_response = named["ce_type"] == b"inferlog.response"
        (asked, request), (answered, response) = (other, new) if is_response else (new, other)
        line = _head(asked, asked["time_us"] // 1000, answered["duration_us"])
        line["http_status"], line["route"] = answered["status"], asked["route"]
        if self._work == "scrubbed":
            return [scrubbed(line | {"request": orjson.loads(request)} | _streamed(response))]
        line["request"] = _members(orjson.loads(request), "inputs")
        line["outputs"] = _members(orjson.loads(response), "outputs")
        return [line]


def _members(body: dict[str, Any], tensors: str) -> dict[str, Any]:
    if tensors not in body:
        return body
    return {one["name"]: one["data"][0] if one["shape"][1] == 1 else one["data"] for one in body[tensors]}


def _streamed(response: bytes) -> dict[str, Any]:
    texts = [text[6:] for text in response.split(b"\n\n") if text.startswith(b"data: {")]
    chunks = orjson.loads(b"[%b]" % b",".join(texts))
    choices, last = [chunk["choices"][0] for chunk in chunks], chunks[-1]
    content = "".join([choice["delta"].get("content", "") for choice in choices])
    outputs = {"content": content, "finish_reason": choices[-1]["finish_reason"]}
    outputs["extra"] = {"created": last["created"]}
    return {"response_id": last["id"], "model_version": last["model"], "outputs": outputs}


def shaper(work: Work, sample_pct: float) -> Callable[[dict[str, Any]], list[Line]]:
    """What makes the lines of an event."""
    if work == "mly":
        return lambda event: [line_of(event, sample_pct)]
    return partial(envelopes_of, redacted=work == "redacted")
