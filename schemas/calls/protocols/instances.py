"""Rows under one key, as KServe V1, TF Serving and MLflow have them, or in a list that is the whole body."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from inferlog.schemas.calls.attachments import is_file
from inferlog.schemas.calls.body import (
    ANY_COUNT,
    LIST,
    OBJECT,
    REQUEST,
    RESPONSE,
    Body,
    Format,
    Members,
    Rows,
    Side,
    decode_items,
    decode_members,
    first_byte,
    holder_at,
    raw,
    without,
)
from inferlog.schemas.limits import MAX_TENSORS
from inferlog.schemas.messages.form import Form

_KEYS = {REQUEST: ("dataframe_records", "instances", "inputs"), RESPONSE: ("predictions", "outputs")}
# A ranker's request has its candidates under one of these keys. They are rows only if the answer names them,
# which `ranking` finds out. They are marks, so that the fast paths leave such a call to it.
CANDIDATE_LISTS = (
    *("items", "candidates", "documents", "docs", "passages", "texts", "products", "ads"),
    *("ids", "item_ids", "itemIds", "candidate_ids", "doc_ids", "product_ids"),
)


class _AnyObject(msgspec.Struct, gc=False):
    pass


_decode_objects = msgspec.json.Decoder(list[_AnyObject]).decode
_decode_columns = msgspec.json.Decoder(dict[str, list[Raw]]).decode
_decode_blocks = msgspec.json.Decoder(list[dict[str, list[Raw]]]).decode


def _split(body: Body, side: Side, other: Body) -> list[Rows]:
    members = body.members
    # The client and the flat layouts write a request that is a list as {"input": [...]}.
    is_list = body.is_list or (side is REQUEST and len(members) == 1)
    key = next(filter(members.__contains__, _KEYS[side]), side.nameless if is_list else "")
    if key not in members:
        return []
    value, shared = members[key], without(members, key)
    if first_byte(value) == OBJECT and key != side.nameless:
        return _object_rows(key, value, shared)
    if first_byte(value) != LIST:
        return []
    rows = listed_rows(key, value, shared)
    if rows.is_nameless and key in ("input", "inputs"):
        rows.is_guess = first_byte(rows.columns[key][0]) not in b'["'
    blocks = _blocks(value, shared) if key == "instances" and rows.records else None
    if blocks is None:
        return [rows]
    # Lists of one value in two or more columns are no coincidence.
    return [blocks] if blocks.count == rows.count and len(blocks.columns) > 1 else [rows, blocks]


def listed_rows(key: str, value: Raw, shared: Members) -> Rows:
    """Return a row for each item of a list. Objects give their members; files and others stay under `key`."""
    items = decode_items(value)
    with suppress(msgspec.ValidationError):
        _decode_objects(value)
        if not (items and is_file(items[0])):
            return Rows(len(items), shared, records=items, form={"rows": "records", "at": [key]})
    return Rows(len(items), shared, {key: items}, is_nameless=True, form={"lists": [key]})


def rows_at(members: Members, path: str) -> list[Rows]:
    """Return the rows of the list at a dotted path, if there is one. They share the rest of the body."""
    if path in members:
        is_list = first_byte(members[path]) == LIST
        return [listed_rows(path, members[path], without(members, path))] if is_list else []
    name, _, rest = path.partition(".")
    if not rest or name not in members or first_byte(members[name]) != OBJECT:
        return []
    found = rows_at(decode_members(members[name]), rest)
    for rows in found:
        rows.shared = members | {name: raw(rows.shared)} if rows.shared else without(members, name)
        rows.form = {"rows": rows.form.get("rows", "columns"), "at": [name, *rows.form.get("at", ())]}
    return found


def _object_rows(key: str, value: Raw, shared: Members) -> list[Rows]:
    """An object is a set of columns if all its members are lists of one length. It can also be one row."""
    record = Rows(1, shared, records=[value], is_guess=True, form={"rows": "object", "at": [key]})
    try:
        columns: dict[str, Any] = _decode_columns(value)
    except msgspec.ValidationError:
        return [record]
    counts = set(map(len, columns.values())) or {ANY_COUNT}
    form = {"rows": "columns", "at": [key]}
    return [Rows(counts.pop(), shared, columns, form=form), record] if len(counts) == 1 else [record]


def _blocks(value: Raw, shared: Members) -> Rows | None:
    """KServe's own helper reads an instance as columns, so one instance can be several rows."""
    try:
        blocks = _decode_blocks(value)
    except msgspec.ValidationError:
        return None
    if not 0 < len(blocks[0]) <= MAX_TENSORS:
        return None
    columns: dict[str, Any] = {name: [] for name in blocks[0]}
    for block in blocks:
        if block.keys() != columns.keys() or len(set(map(len, block.values()))) != 1:
            return None
        for name, values in block.items():
            columns[name] += values
    form = {"rows": "blocks", "at": ["instances"], "block": len(next(iter(blocks[0].values())))}
    return Rows(len(next(iter(columns.values()))), shared, columns, form=form)


def _columns_of(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _join_records(members: dict[str, Any], rows: list[dict[str, Any]], form: Form) -> None:
    holder_at(members, form.at[:-1])[form.at[-1]] = rows if form.rows == "records" else rows[0]


def _join_columns(members: dict[str, Any], rows: list[dict[str, Any]], form: Form) -> None:
    holder_at(members, form.at).update(_columns_of(rows))


def _join_blocks(members: dict[str, Any], rows: list[dict[str, Any]], form: Form) -> None:
    size = form.block or len(rows)
    members[form.at[0]] = [_columns_of(rows[start : start + size]) for start in range(0, len(rows), size)]


_HOLDERS = {side: (*keys, side.nameless) for side, keys in _KEYS.items()}
FORMAT = Format(
    split=_split,
    marks=_HOLDERS | {REQUEST: (*_HOLDERS[REQUEST], *CANDIDATE_LISTS)},
    holders=_HOLDERS,
    join={
        "records": _join_records,
        "object": _join_records,
        "columns": _join_columns,
        "blocks": _join_blocks,
    },
)
