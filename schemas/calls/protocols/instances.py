"""Rows under one key, as KServe V1, TF Serving and MLflow have them, or in a list that is the whole body."""

from typing import Any

import msgspec
from msgspec import Raw

from inferlog.schemas.calls.body import (
    LIST,
    OBJECT,
    Members,
    Rows,
    decode_items,
    decode_members,
    opener,
    raw,
    without,
)
from inferlog.schemas.limits import MAX_TENSORS


class _AnyObject(msgspec.Struct, gc=False):
    pass


_decode_objects = msgspec.json.Decoder(list[_AnyObject]).decode
_decode_columns = msgspec.json.Decoder(dict[str, list[Raw]]).decode
_decode_blocks = msgspec.json.Decoder(list[dict[str, list[Raw]]]).decode


def keyed_rows(members: Members, key: str) -> list[Rows]:
    """The ways to read the member at `key`, the likeliest first."""
    value, beside = members[key], without(members, key)
    if opener(value) == LIST:
        rows = listed_rows(key, value, beside)
        blocks = _blocks(value, beside) if key == "instances" and rows.records else None
        if blocks is None:
            return [rows]
        # Lists of one value in two or more columns are no coincidence.
        return [blocks] if blocks.count == rows.count and len(blocks.columns) > 1 else [rows, blocks]
    if opener(value) != OBJECT:
        return []
    record = Rows(1, beside, records=[value])
    try:
        columns: dict[str, Any] = _decode_columns(value)
    except msgspec.ValidationError:
        return [record]
    counts = set(map(len, columns.values()))
    return [Rows(counts.pop(), beside, columns), record] if len(counts) == 1 else [record]


def listed_rows(key: str, value: Raw, beside: Members) -> Rows:
    """Objects give a member per key. Other items have no name, and stay under `key`."""
    try:
        _decode_objects(value)
    except msgspec.ValidationError:
        items = decode_items(value)
        return Rows(len(items), beside, {key: items})
    records = decode_items(value)
    return Rows(len(records), beside, records=records)


def rows_at(members: Members, path: str) -> list[Rows]:
    """The rows of the list at a dotted path. All else is beside them."""
    if path in members:
        return [listed_rows(path, members[path], without(members, path))] * (opener(members[path]) == LIST)
    name, _, rest = path.partition(".")
    if not rest or name not in members or opener(members[name]) != OBJECT:
        return []
    found = rows_at(decode_members(members[name]), rest)
    for rows in found:
        rows.shared = members | {name: raw(rows.shared)} if rows.shared else without(members, name)
    return found


def _blocks(value: Raw, beside: Members) -> Rows | None:
    """KServe's own helper reads an instance as columns, so one instance can be several rows."""
    try:
        blocks = _decode_blocks(value)
    except msgspec.ValidationError:
        return None
    if len(blocks[0]) > MAX_TENSORS:
        return None
    columns: dict[str, Any] = {name: [] for name in blocks[0]}
    for block in blocks:
        if block.keys() != columns.keys() or len(set(map(len, block.values()))) != 1:
            return None
        for name, values in block.items():
            columns[name] += values
    return Rows(len(next(iter(columns.values()))), beside, columns)
