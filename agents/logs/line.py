"""The mly line: the request's members, then the call's metadata, then its outputs."""

import functools
from collections.abc import Container, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from inferlog.agents.logs.exchange import Context
from inferlog.schemas.calls.body import encode
from inferlog.schemas.errors import DataError, Rejected
from inferlog.schemas.files.line_notes import OUTPUT, ROLES
from inferlog.schemas.json_text import on_one_line
from inferlog.schemas.limits import MAX_UNDERSCORES
from inferlog.schemas.messages.event import Event

MILLISECONDS = [f"{ms:03d}+00" for ms in range(1000)]
# A reader takes a member with one of these keys for ours, by where it stands.
OUR_KEYS = frozenset(ROLES) - {"http_status", "error", "route", "tags"}


class Lines(msgspec.Struct, gc=False):
    text: bytes
    count: int = 1
    # Per line, as in schemas/files/line_notes.py. Empty where the order of the members says it all.
    roles: Sequence[str] = ()


@functools.lru_cache(maxsize=4096)
def second_text(second: int) -> str:
    return datetime.fromtimestamp(second, UTC).strftime("%Y-%m-%d %H:%M:%S.")


def shape_rows(rows: list[Any], batch: bool) -> Any:
    scalars = all(type(row) is list and len(row) == 1 for row in rows)
    if batch:
        return [row[0] if scalars else {"output": row} for row in rows]
    if len(rows) > 1:
        raise Rejected("missing_batch_size", f"an output has {len(rows)} rows, but there is no batch_size")
    return rows[0][0] if scalars else rows[0]


def our_members(
    event: Event,
    time_ms: int,
    rate: float,
    request_keys: Container[str],
    outputs: list[tuple[str, Any]],
    context: Context | None,
    row: Any = None,
) -> tuple[dict[str, Any], str]:
    """What follows the request in a line, and its roles if a reader could mistake them.

    A key that is taken gets underscores until it is free.
    """
    pairs: list[tuple[str, Any]] = []
    if event.eval_duration_us is not None:
        pairs.append(("eval_duration", int(event.eval_duration_us)))
    if "timestamp" not in request_keys:
        pairs.append(("timestamp", second_text(time_ms // 1000) + MILLISECONDS[time_ms % 1000]))
    if event.dict_hash is not None:
        pairs.append(("dict_hash", event.dict_hash))
    before = len(pairs)
    pairs += outputs
    if row is not None:
        pairs.append(("row", row))
    if event.batch_size is not None and "batch_size" not in request_keys:
        pairs.append(("batch_size", event.batch_size))
    if event.id is not None:
        pairs.append(("event_id", event.id))
    if event.model_version is not None:
        pairs.append(("model_version", event.model_version))
    if rate < 100:
        pairs.append(("sample_pct", rate))
    call_fields = context.members() if context else {}
    pairs += call_fields.items()
    members: dict[str, Any] = {}
    for name, value in pairs:
        key = name
        while key in request_keys or key in members:
            key += "_"
            if len(key) - len(name) > MAX_UNDERSCORES:
                raise DataError(f"a key is still taken after the limit of {MAX_UNDERSCORES} underscores")
        members[key] = value
    if not (
        call_fields
        or "timestamp" in request_keys
        or "eval_duration" in request_keys
        or any(name.rstrip("_") in OUR_KEYS for name, _ in outputs)
    ):
        return members, ""
    ours = [ROLES[name] for name, _ in pairs[:before] + pairs[before + len(outputs) :]]
    return members, "".join(ours[:before]) + (OUTPUT * len(outputs)) + "".join(ours[before:])


def join_line(request: bytes, ours: dict[str, Any]) -> bytes:
    """The request's text with our members spliced in before its closing brace."""
    if not ours:
        return request + b"\n"
    comma = b"," if b'"' in request else b""
    return b"".join((memoryview(request)[:-1], comma, memoryview(on_one_line(encode(ours)))[1:], b"\n"))
