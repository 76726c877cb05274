"""A data frame as pandas splits it and MLflow takes it: `columns`, and `data` with a list per row."""

from typing import Any

import msgspec
from msgspec import Raw

from inferlog.schemas.calls.body import (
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
    decode_value,
    first_byte,
    holder_at,
    without,
)
from inferlog.schemas.messages.form import Form

SPLIT = "dataframe_split"

_decode_names = msgspec.json.Decoder(list[str | int | float | bool | None]).decode
_decode_cells = msgspec.json.Decoder(list[list[Raw]]).decode


def column_names(members: Members, is_split: bool = False) -> list[str] | None:
    """Return a frame's column names, or None for another object. `dataframe_split` may have none."""
    if "data" not in members or first_byte(members["data"]) != LIST:
        return None
    try:
        if "columns" in members and first_byte(members["columns"]) == LIST:
            return list(map(str, _decode_names(members["columns"])))
    except msgspec.ValidationError:
        return None
    if is_split and (rows := decode_items(members["data"])) and first_byte(rows[0]) == LIST:
        return list(map(str, range(len(decode_items(rows[0])))))
    return None


def _split(body: Body, side: Side, other: Body) -> list[Rows]:
    is_split = SPLIT in body.members and first_byte(body.members[SPLIT]) == OBJECT
    frame = decode_members(body.members[SPLIT]) if is_split else body.members
    if (names := column_names(frame, is_split)) is None:
        return []
    try:
        cells = _decode_cells(frame["data"])
    except msgspec.ValidationError:
        cells = []
    if set(map(len, cells)) != {len(names)} or len(set(names)) < len(names):
        return [Rows(0)]  # a damaged frame, which stays whole
    shared = without(frame, "columns", "data", "index") | (without(body.members, SPLIT) if is_split else {})
    rows = Rows(len(cells), shared, dict(zip(names, zip(*cells, strict=True), strict=True)))
    index = decode_value(frame.get("index", b"[]"))
    # pandas numbers the rows from 0 unasked. Any other index, such as ids or dates, is data.
    if has_index := index not in ([], list(range(rows.count))):
        if type(index) is list and len(index) == rows.count and "index" not in names:
            rows.columns["index"] = index
        else:
            rows.shared["index"] = frame["index"]
    in_frame = [key for key in frame if key not in ("columns", "data") and (key != "index" or has_index)]
    rows.form = {"rows": "frame", "at": [SPLIT] * is_split, "columns": names, "in_frame": in_frame}
    if "columns" not in frame or first_byte(frame["columns"]) != LIST:
        rows.form = {**rows.form, "unnamed": True}
    elif names and b'"' not in bytes(frame["columns"]) and all(map(_is_index, names)):
        rows.form = {**rows.form, "numbered": True}
    return [rows]


def _is_index(name: str) -> bool:
    return name.isascii() and name.isdecimal()


def _join(members: dict[str, Any], rows: list[dict[str, Any]], form: Form) -> None:
    frame: dict[str, Any] = {} if form.unnamed else {"columns": form.columns}
    if form.numbered:
        frame["columns"] = list(map(int, form.columns))
    frame["data"] = [[row.get(name) for name in form.columns] for row in rows]
    for key in form.in_frame:
        frame[key] = members.pop(key) if key in members else [row.get(key) for row in rows]
    holder_at(members, form.at).update(frame)


FORMAT = Format(
    split=_split,
    marks=dict.fromkeys((REQUEST, RESPONSE), (SPLIT, "columns")),
    holders=dict.fromkeys((REQUEST, RESPONSE), (SPLIT,)),
    join={"frame": _join},
)
