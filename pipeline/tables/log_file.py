"""One committed log file as Arrow tables, by the fast path wherever that will do.

Blocks of single calls or rows that fit the columns take the fast path. Batches and data frames in the mly
layout, lines with notes, chats, and blocks with a value to rescue take the plain path, which is several times
slower.
"""

import functools
import io
import itertools
import re
import uuid
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from inferlog.pipeline.store.lines import blocks_in, line_reader
from inferlog.pipeline.tables.chats import may_be_llm_rows
from inferlog.pipeline.tables.columns import EXACT, FIXED, Column, Columns, may_hold_rows
from inferlog.pipeline.tables.rows import MAX_CELLS, typed_rows, with_derived_columns
from inferlog.schemas.calls.body import REQUEST, RESPONSE, encode
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.line_notes import OUTCOME_KEYS, ROLES, Note, read_notes
from inferlog.schemas.files.log_line import Row, decode_line, is_flat
from inferlog.schemas.journal.commit_pb2 import File

_PIECE_BYTES = 2**18


class LogFile:
    def __init__(self, file: File, url: str, columns: Columns, fast: bool = True) -> None:
        self._file, self._url, self._columns, self._fast = file, url, columns, fast
        self._notes = read_notes(file.line_notes)
        self.reader = line_reader(file, columns.roots["outputs"].members)
        self._line = 0

    def tables(self, block: bytes) -> Iterator[Any]:
        """Yield the rows of the file's next block of lines, as Arrow tables."""
        return (with_derived_columns(rows, self._file.name, self._file.path) for rows in self._typed(block))

    def _typed(self, block: bytes, notes: list[Note | None] | None = None) -> Iterator[Any]:
        count = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))  # quicker than `count`
        notes = list(itertools.islice(self._notes, count)) if notes is None else notes
        if self._fast and not any(notes) and count * self._columns.count <= 4 * MAX_CELLS:
            try:
                reader, numbers = self.reader, range(self._line, self._line + count)
                table = fast_rows(block, numbers, self._columns, reader.id_prefix, reader.times)
            except Unusual:
                pass
            else:
                self._line += count
                yield table
                return
        pieces = list(blocks_in(io.BytesIO(block), _PIECE_BYTES))
        if len(pieces) > 1:  # what the first teaches may be all that the others need
            left = iter(notes)
            for piece in pieces:
                yield from self._typed(piece, list(itertools.islice(left, piece.count(b"\n"))))
        else:
            yield from typed_rows(list(self._rows(block, notes)), self._columns)

    def _rows(self, block: bytes, notes: list[Note | None]) -> Iterator[tuple[int, Row]]:
        for line, note in zip(block.split(b"\n"), notes, strict=False):
            try:
                rows = self.reader.rows(line, self._line, note)
            except (msgspec.DecodeError, KeyError):
                raise DataError(f"{self._url}: line {self._line + 1} is not a log line") from None
            yield from ((self._line, row) for row in rows)
            self._line += 1


# The fast path below is Arrow's strict JSON reader, for blocks of lines that fit the columns as they are. It
# refuses any new key, other type or repeated key. A property test holds it to the plain version.

_NOT_LOGGED = ("date", "weight", "rescued", "file", "line", "messages")
_ENVELOPE = [field for field in FIXED if field.name not in _NOT_LOGGED]
_FLAT = {
    "eval_duration": "eval_duration_us",
    "event_id": "id",
    **{key: key for key in ("dict_hash", "row", "batch_size", "model_version", "sample_pct")},
}
_FORM = re.compile(rb',"form":(\{"format":[^\n]*)\}\n')
_TEXTS = ("id", "model_version")
_OURS = uuid.uuid4().hex[:8]  # no request has this key


class Unusual(Exception):
    """The block is left to the plain version."""


def fast_rows(block: bytes, numbers: range, columns: Columns, id_prefix: str, times: range) -> Any:
    """Return an Arrow table with a row for each of the numbered lines, or raise Unusual."""
    if may_be_llm_rows(columns.roots["request"].members, columns.roots["outputs"].members):
        raise Unusual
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
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
        pyarrow.json.ParseOptions(pa.schema(fields), unexpected_field_behavior="error"),
    )
    return {name: table[name].chunk(0) for name in table.column_names}


def _field(key: str, name: str, first: dict[str, Any]) -> Any:
    """Ids and versions are integers with some producers, and text in the table."""
    return pa.field(
        key, pa.int64() if type(first.get(key)) is int and name in _TEXTS else FIXED.field(name).type
    )


def _envelopes(block: bytes, first: dict[str, Any], columns: Columns) -> dict[str, Any]:
    fields = [_field(field.name, field.name, first) for field in _ENVELOPE]
    fields += [pa.field(name, root.arrow(True)) for name, root in columns.roots.items()]
    if "form" in first and (usual := _FORM.search(block)):
        block = block.replace(usual[0], _as_text(usual[1]))
    try:  # most blocks have no members but their first line's, and each field costs time in every line
        found = _parse(block, [field for field in fields if field.name in (*first, "time")])
    except pa.ArrowInvalid:
        found = _parse(_FORM.sub(lambda form: _as_text(form[1]), block), fields)
    return found | {name: found[name].cast(pa.string()) for name in _TEXTS if name in found}


@functools.lru_cache(maxsize=256)
def _as_text(form: bytes) -> bytes:
    """Return a line's end with its form as text. A request's own `form` fails here, with a ValueError."""
    return b',"form":%b}\n' % encode(encode(decode_line(form)).decode())


def _flat(block: bytes, first: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """Arrow's reader loses the order of keys, so our members are first wrapped in objects of their own.

    One begins at our first member. Another, inside it, begins at the id: an `error` is only ours after that.
    """
    request, outputs = (columns.roots[name].arrow(True) for name in ("request", "outputs"))
    if any(field.name.rstrip("_") in ROLES for field in outputs):
        raise Unusual
    is_ours = re.compile("timestamp|batch_size|eval_duration_*").fullmatch
    theirs = [field for field in request if not (is_ours(field.name) or may_hold_rows(field, REQUEST))]
    named = [field for field in outputs if not (field.name.endswith("_") or may_hold_rows(field, RESPONSE))]
    ours = [_field(key, name, first) for key, name in _FLAT.items()] + [pa.field("timestamp", pa.string())]
    markers = [b'"eval_duration":' if "eval_duration" in first else b'"timestamp":"']
    if "event_id" in first and any(b'"%b":' % key.encode() in block for key in OUTCOME_KEYS):
        markers.append(b'"event_id":')
        last = [field for field in ours if field.name in ("event_id", "model_version", "sample_pct")]
        outcome = [*map(FIXED.field, OUTCOME_KEYS[:-1]), pa.field("tags", columns.roots["tags"].arrow(True))]
        ours = [*(field for field in ours if field not in last), pa.field(_OURS, pa.struct(last + outcome))]
    for marker in markers:
        block = block.replace(b"," + marker, b',"%b":{%b' % (_OURS.encode(), marker))
    block = block.replace(b"\n", b"}" * len(markers) + b"\n")
    parts = _parse(block, [*theirs, pa.field(_OURS, pa.struct(ours + named))])
    tail = _members(parts[_OURS])
    tail |= _members(tail[_OURS]) if _OURS in tail else {}
    stamps = tail["timestamp"]
    if not pc.all(pc.and_(pc.equal(pc.binary_length(stamps), 26), pc.ends_with(stamps, "+00"))).as_py():
        raise Unusual
    found = {name: tail[key].cast(FIXED.field(name).type) for key, name in _FLAT.items()}
    found |= {key: tail[key] for key in OUTCOME_KEYS if key in tail}
    found["time"] = stamps.cast(FIXED.field("time").type)
    if theirs:
        found["request"] = pa.StructArray.from_arrays([parts[field.name] for field in theirs], fields=theirs)
    if named:
        found["outputs"] = pa.StructArray.from_arrays([tail[field.name] for field in named], fields=named)
    return found


def _members(struct: Any) -> dict[str, Any]:
    return dict(zip(struct.type.names, struct.flatten(), strict=True))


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
    """Return the array with its members under their columns' names, less those that have only been null."""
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
    if column.json:
        raise Unusual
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
