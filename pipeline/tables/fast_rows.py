"""The fast path: Arrow's strict JSON reader, for blocks of lines that fit the columns as they are.

It refuses any new key, other type or repeated key, and then the block is left to the plain version. A
property test holds the two to the same rows.
"""

import re
import uuid
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from inferlog.pipeline.tables.columns import EXACT, FIXED, Column, Columns
from inferlog.schemas.files.line_notes import ROLES
from inferlog.schemas.files.log_line import decode_line, is_flat

_ENVELOPE = [field for field in FIXED if field.name not in ("date", "weight", "rescued", "file", "line")]
_FLAT = {
    "eval_duration": "eval_duration_us",
    "event_id": "id",
    **{key: key for key in ("dict_hash", "row", "batch_size", "model_version", "sample_pct")},
}
_OURS = uuid.uuid4().hex[:8]  # no request has this key


class Unusual(Exception):
    """The block is left to the plain version."""


def fast_rows(block: bytes, numbers: range, columns: Columns, id_prefix: str, times: range) -> Any:
    """An Arrow table with a row for each line, given the lines' numbers."""
    lines = pa.array(np.arange(numbers.start, numbers.stop))
    try:
        first = decode_line(block[: block.find(b"\n")])
        found = (_flat if is_flat(first) else _envelopes)(block, first, columns)
        if len(found["time"]) != len(numbers) or found["time"].null_count:
            raise Unusual
        if is_flat(first):
            _complete_flat(found, lines, id_prefix, times)
        for name, root in columns.roots.items():
            if name in found:
                found[name] = _named(found[name], root)
        return pa.table({name: array for name, array in found.items() if array is not None} | {"line": lines})
    except (pa.ArrowException, ValueError) as error:
        raise Unusual from error


def _parse(block: bytes, fields: list[Any]) -> dict[str, Any]:
    table = pyarrow.json.read_json(
        pa.BufferReader(block),
        pyarrow.json.ReadOptions(block_size=max(len(block) // 4, 2**20)),
        pyarrow.json.ParseOptions(pa.schema(fields), unexpected_field_behavior="error"),
    )
    return {name: table[name].combine_chunks() for name in table.column_names}


def _field(key: str, name: str, first: dict[str, Any]) -> Any:
    """Ids and versions are integers with some producers, and text in the table."""
    return pa.field(
        key, pa.int64() if type(first.get(key)) is int and name in _TEXTS else FIXED.field(name).type
    )


_TEXTS = ("id", "model_version")


def _envelopes(block: bytes, first: dict[str, Any], columns: Columns) -> dict[str, Any]:
    fields = [_field(field.name, field.name, first) for field in _ENVELOPE]
    found = _parse(block, fields + [pa.field(name, root.arrow(True)) for name, root in columns.roots.items()])
    return found | {name: found[name].cast(pa.string()) for name in _TEXTS}


def _flat(block: bytes, first: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """Our members of each line go into an object of their own, so that their order is not lost."""
    request, outputs = (columns.roots[name].arrow(True) for name in ("request", "outputs"))
    if any(field.name.rstrip("_") in ROLES for field in outputs):
        raise Unusual
    marker = b'"eval_duration":' if "eval_duration" in first else b'"timestamp":"'
    cut = block.replace(b"," + marker, b',"%b":{%b' % (_OURS.encode(), marker)).replace(b"\n", b"}\n")
    theirs = [f for f in request if not re.fullmatch("timestamp|batch_size|eval_duration_*", f.name)]
    named = [field for field in outputs if not field.name.endswith("_")]
    ours = [_field(key, name, first) for key, name in _FLAT.items()] + [pa.field("timestamp", pa.string())]
    parts = _parse(cut, [*theirs, pa.field(_OURS, pa.struct(ours + named))])
    tail = dict(zip([field.name for field in ours + named], parts[_OURS].flatten(), strict=True))
    stamps = tail["timestamp"]
    if not pc.all(pc.and_(pc.equal(pc.binary_length(stamps), 26), pc.ends_with(stamps, "+00"))).as_py():
        raise Unusual
    found = {name: tail[key].cast(FIXED.field(name).type) for key, name in _FLAT.items()}
    found["time"] = stamps.cast(FIXED.field("time").type)
    if theirs:
        found["request"] = pa.StructArray.from_arrays([parts[field.name] for field in theirs], fields=theirs)
    if named:
        found["outputs"] = pa.StructArray.from_arrays([tail[field.name] for field in named], fields=named)
    return found


def _complete_flat(found: dict[str, Any], lines: Any, id_prefix: str, times: range) -> None:
    bounds = pc.min_max(found["time"].cast(pa.int64())).as_py().values()
    is_batch = pc.and_(found["batch_size"].is_valid(), found["row"].is_null())
    if pc.any(is_batch).as_py() or any(us // 1000 not in times for us in bounds):
        raise Unusual
    found["row"] = found["row"].fill_null(0)
    if found["id"].null_count:
        calls = pc.subtract(lines, found["row"]).cast(pa.string())
        found["id"] = pc.coalesce(found["id"], pc.binary_join_element_wise(id_prefix, calls, ""))


def _named(array: Any, column: Column) -> Any:
    """Under the columns' names, and without the keys that have only been null."""
    if column.kind is dict:
        members = [
            (column.members[field.name], values)
            for field, values in zip(array.type, array.flatten(), strict=True)
            if column.members[field.name].kind
        ]
        if not members:
            return None
        arrays, names = [_named(values, one) for one, values in members], [one.name for one, _ in members]
        return pa.StructArray.from_arrays(arrays, names, mask=array.is_null() if array.null_count else None)
    if column.item:
        return pa.ListArray.from_arrays(
            array.offsets, _named(array.values, column.item), mask=array.is_null()
        )
    if column.kind is float or (column.kind is int and not column.exact):
        # Arrow would round a large integer into a double, and a large one in its own column bars widening.
        low, high = pc.min_max(array).as_py().values()
        if low is not None and max(-low, high) >= EXACT:
            raise Unusual
    return array
