"""A data frame as pandas splits it and MLflow takes it: `columns`, and `data` with a list per row."""

import msgspec
from msgspec import Raw

from inferlog.schemas.calls.body import LIST, Members, Rows, decode_items, decode_value, opener, without

SPLIT = "dataframe_split"
_decode_names = msgspec.json.Decoder(list[str | int | float | bool | None]).decode
_decode_cells = msgspec.json.Decoder(list[list[Raw]]).decode
_decode_positions = msgspec.json.Decoder(list[int]).decode


def column_names(members: Members, is_split: bool = False) -> list[str] | None:
    """None for an object that is no frame. Under `dataframe_split` the names may be left out."""
    if "data" not in members or opener(members["data"]) != LIST:
        return None
    try:
        if "columns" in members and opener(members["columns"]) == LIST:
            return list(map(str, _decode_names(members["columns"])))
    except msgspec.ValidationError:
        return None
    if is_split and (rows := decode_items(members["data"])) and opener(rows[0]) == LIST:
        return list(map(str, range(len(decode_items(rows[0])))))
    return None


def frame_rows(frame: Members, beside: Members, is_split: bool = False) -> list[Rows]:
    names = column_names(frame, is_split)
    if not names or len(set(names)) < len(names):
        return []
    try:
        cells = _decode_cells(frame["data"])
    except msgspec.ValidationError:
        return []
    if set(map(len, cells)) != {len(names)}:
        return []
    rows = Rows(len(cells), without(frame, "columns", "data", "index") | beside)
    rows.columns = dict(zip(names, zip(*cells, strict=True), strict=True))
    if "index" in frame and not _only_counts(frame["index"]):
        index = decode_value(frame["index"])
        if type(index) is list and len(index) == rows.count and "index" not in names:
            rows.columns["index"] = index
        else:
            rows.shared["index"] = frame["index"]
    return [rows]


def _only_counts(index: Raw) -> bool:
    """pandas sends row numbers unasked. An index of dates or names is data."""
    try:
        _decode_positions(index)
    except msgspec.ValidationError:
        return False
    return True
