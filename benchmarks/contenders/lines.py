"""The log line as a user would build it: parse, reshape, dump. It covers the workloads, not every event."""

from datetime import UTC, datetime
from hashlib import md5
from typing import Any

GZIP_LEVEL = 1  # the fastest, as in inferlog


def is_kept(event: dict[str, Any], sample_pct: float) -> bool:
    return int(md5(f":{event['id']}".encode()).hexdigest()[:8], 16) < sample_pct / 100 * 2**32


def line_of(event: dict[str, Any], sample_pct: float) -> dict[str, Any]:
    """Builds the line inside the event's request, which saves a copy."""
    line: dict[str, Any] = event["request"]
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


def envelope_of(event: dict[str, Any]) -> dict[str, Any]:
    """Of a single call."""
    moment = datetime.fromtimestamp(event["time_ms"] / 1000, UTC)
    line = {"id": event["id"], "row": 0, "time": moment.isoformat("T", "milliseconds")[:-6] + "Z"}
    line |= {name: event[name] for name in ("model", "eval_duration_us", "dict_hash", "request")}
    return line | {"outputs": {name: rows[0][0] for name, rows in event["outputs"].items()}}
