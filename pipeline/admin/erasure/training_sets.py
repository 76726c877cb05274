"""What `inferlog dataset` writes, but for its shards: Parquet and chats."""

import io
import posixpath
from typing import Any
from urllib.parse import unquote

import msgspec
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from inferlog.pipeline.admin.erasure.place import Cleaned, Search, lines_in, packed
from inferlog.pipeline.admin.erasure.shards import MANIFESTS, SetRows
from inferlog.pipeline.tables.columns import GROWING
from inferlog.pipeline.training.sets import chat
from inferlog.schemas.calls.field_path import flattened
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal.commit_pb2 import File

_OWN_COLUMNS = ("id", "row", "time", "weight", "label")


class _OfSets:
    folder, suffix = MANIFESTS, ""

    def __init__(self, search: Search) -> None:
        self._search = search

    def takes(self, file: File) -> bool:
        return file.path.endswith(self.suffix) and bool(SetRows(self._search, file))


class ParquetSets(_OfSets):
    suffix = ".parquet"

    def takes(self, file: File) -> bool:
        return file.path.endswith(self.suffix) and SetRows(self._search, file).is_searched

    def count(self, file: File, data: bytes) -> int | None:
        model, count = unquote(file.path.split("/")[1]), 0
        for batch, goes in self._batches(file, data, whole=False):
            for row in batch.select(["id", "row"]).filter(goes).to_pylist():
                if (model, row["id"], row["row"]) not in self._search.calls:
                    self._search.add_call(model, row)
                count += 1
        return count or None

    def clean(self, file: File, data: bytes) -> Cleaned:
        cleaned, rows = io.BytesIO(), 0
        schema = pyarrow.parquet.read_schema(pa.BufferReader(data))
        with pyarrow.parquet.ParquetWriter(cleaned, schema, compression="zstd") as writer:
            for batch, goes in self._batches(file, data, whole=True):
                writer.write_batch(kept := batch.filter(pyarrow.compute.invert(goes)))
                rows += len(kept)
        return Cleaned(cleaned.getvalue(), rows)

    def _batches(self, file: File, data: bytes, whole: bool) -> Any:
        """Each with a mask of the rows that go: those of matching calls, and those that have the value."""
        gone, target = SetRows(self._search, file), self._search.target
        try:
            parquet = pyarrow.parquet.ParquetFile(pa.BufferReader(data))
            fields = list(filter(self._is_field, parquet.schema_arrow.names))
            for batch in parquet.iter_batches(columns=None if whole else ["id", "row", *fields]):
                rows = zip(*(batch[name].to_pylist() for name in ("id", "row", *fields)), strict=True)
                goes = [
                    gone.has(call_id, row) or any(map(target.is_value, flattened(cells)))
                    for call_id, row, *cells in rows
                ]
                yield batch, pa.array(goes, pa.bool_())
        except pa.ArrowException:
            raise DataError(f"{file.path} is damaged, so it can't be searched") from None

    def _is_field(self, column: str) -> bool:
        """A feature's name leaves out `request.` where it is clear without."""
        root, _, path = column.partition(".")
        row = {root: {path: True}} if root in GROWING else {"request": {column: True}}
        return column not in _OWN_COLUMNS and bool(self._search.target.found_in(row))


class ChatIds(_OfSets):
    """Tells `Chats` which lines of its twin to drop."""

    suffix = chat.IDS_SUFFIX

    def count(self, file: File, data: bytes) -> int | None:
        gone, lines = SetRows(self._search, file), map(msgspec.json.decode, lines_in(file, data))
        numbers = {number for number, line in enumerate(lines) if gone.has(line["id"], line["row"])}
        self._search.chat_lines[_stem(file)] = numbers
        return 0 if numbers else None

    def clean(self, file: File, data: bytes) -> Cleaned:
        gone = self._search.chat_lines[_stem(file)]
        return packed(file, (line for number, line in enumerate(lines_in(file, data)) if number not in gone))


class Chats(ChatIds):
    suffix = chat.SUFFIX

    def count(self, file: File, data: bytes) -> int | None:
        if _stem(file) not in self._search.chat_lines:
            raise DataError(f"{file.path} has lost its {chat.IDS_SUFFIX} file, so it can't be searched")
        return len(self._search.chat_lines[_stem(file)]) or None


def _stem(file: File) -> str:
    return posixpath.splitext(file.path)[0]
