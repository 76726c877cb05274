"""Erases rows from training shards, snapshots and training sets, and from the files that describe them.

A vocabulary or a provenance file must follow the rows, or it would tell what the erased ones held.
"""

import io
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from inferlog.pipeline.admin.erasure.search import Cleaned, FileKind, Search, compressed, lines_in
from inferlog.pipeline.admin.erasure.shards import Shards
from inferlog.pipeline.store.layout import encode_name
from inferlog.pipeline.streams import TRAINING
from inferlog.pipeline.tables.columns import GROWING
from inferlog.pipeline.training.sets import chat
from inferlog.pipeline.training.sets.features import FEATURES, Features, decode_features, encode_features
from inferlog.pipeline.training.survey import LabelTally
from inferlog.schemas.calls.body import flattened
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.record_block import Block, decode_block
from inferlog.schemas.files.recordio import read_blocks
from inferlog.schemas.files.snapshot import PROVENANCE, Labels
from inferlog.schemas.journal.commit_pb2 import File
from inferlog.schemas.tensor import Array

MANIFESTS = "manifests"
_REPACKED = re.compile(rf"^{MANIFESTS}/[^/]+/[^/]+/shards-")  # copies of examples, whose ids name no row
_OWN_COLUMNS = ("id", "row", "time", "weight", "label")
_PARQUET = ".parquet"
_LABEL = "label"


class SetRows:
    """The rows to erase from the training sets of the model in whose folder a file lies."""

    def __init__(self, search: Search, file: File) -> None:
        folder, target = file.path.split("/")[1], search.target
        self.is_searched = not search.models or folder in map(encode_name, search.models)
        self._ids = target.texts if target.field == "id" and self.is_searched else set()
        models = {model for model in {call[0] for call in search.calls} if encode_name(model) == folder}
        self._rows = {(call_id, row) for model, call_id, row in search.calls if model in models}

    def __bool__(self) -> bool:
        return bool(self._ids or self._rows)

    def has(self, call_id: str, row: int) -> bool:
        return call_id in self._ids or (call_id, row) in self._rows


class SnapshotShards(Shards):
    """The shards of a repacked snapshot, and those of a training set that was made from calls."""

    folder = MANIFESTS

    def _erases(self, file: File) -> Callable[[str], bool]:
        if _REPACKED.search(file.path):
            return super()._erases(file)
        gone = SetRows(self._search, file)

        def is_erased(uid: str) -> bool:
            call_id, _, row = uid.rpartition("#")
            return uid in self._ids or (row.isdecimal() and gone.has(call_id, int(row)))

        return is_erased


class ParquetSets(FileKind):
    folder = MANIFESTS

    def takes(self, file: File) -> bool:
        return file.path.endswith(_PARQUET) and SetRows(self._search, file).is_searched

    def count(self, file: File, data: bytes) -> int | None:
        model, count = unquote(file.path.split("/")[1]), 0
        for batch, is_erased in self._batches(file, data, whole=False):
            for row in batch.select(["id", "row"]).filter(is_erased).to_pylist():
                if (model, row["id"], row["row"]) not in self._search.calls:
                    self._search.add_call(model, row)
                count += 1
        return count or None

    def clean(self, file: File, data: bytes) -> Cleaned:
        cleaned, rows = io.BytesIO(), 0
        schema = pyarrow.parquet.read_schema(pa.BufferReader(data))
        with pyarrow.parquet.ParquetWriter(cleaned, schema, compression="zstd") as writer:
            for batch, is_erased in self._batches(file, data, whole=True):
                writer.write_batch(kept := batch.filter(pyarrow.compute.invert(is_erased)))
                rows += len(kept)
        return Cleaned(cleaned.getvalue(), rows)

    def _batches(self, file: File, data: bytes, whole: bool) -> Any:
        """Yield each batch with a mask of the rows that belong to a matching call or hold a value."""
        gone, target = SetRows(self._search, file), self._target
        try:
            parquet = pyarrow.parquet.ParquetFile(pa.BufferReader(data))
            fields = list(filter(self._is_field, parquet.schema_arrow.names))
            for batch in parquet.iter_batches(columns=None if whole else ["id", "row", *fields]):
                rows = zip(*(batch[name].to_pylist() for name in ("id", "row", *fields)), strict=True)
                is_erased = [
                    gone.has(call_id, row) or any(map(target.is_value, flattened(cells)))
                    for call_id, row, *cells in rows
                ]
                yield batch, pa.array(is_erased, pa.bool_())
        except pa.ArrowException:
            raise DataError(f"{file.path} is damaged, so it can't be searched") from None

    def _is_field(self, column: str) -> bool:
        """Return whether a column holds the searched field. A feature's name may leave out `request.`."""
        root, _, path = column.partition(".")
        row = {root: {path: True}} if root in GROWING else {"request": {column: True}}
        return column not in _OWN_COLUMNS and bool(self._target.found_in(row))


class ChatIds(FileKind):
    """The file of ids beside a chat set. It tells `Chats` which lines of the set to drop."""

    folder, suffix = MANIFESTS, chat.IDS_SUFFIX

    def takes(self, file: File) -> bool:
        return file.path.endswith(self.suffix) and bool(SetRows(self._search, file))

    def count(self, file: File, data: bytes) -> int | None:
        gone, lines = SetRows(self._search, file), map(msgspec.json.decode, lines_in(file, data))
        numbers = {number for number, line in enumerate(lines) if gone.has(line["id"], line["row"])}
        self._search.chat_lines[_stem(file)] = numbers
        return 0 if numbers else None

    def clean(self, file: File, data: bytes) -> Cleaned:
        gone = self._search.chat_lines[_stem(file)]
        return compressed(
            file, (line for number, line in enumerate(lines_in(file, data)) if number not in gone)
        )


class Chats(ChatIds):
    suffix = chat.SUFFIX

    def count(self, file: File, data: bytes) -> int | None:
        if _stem(file) not in self._search.chat_lines:
            raise DataError(f"{file.path} has lost its {chat.IDS_SUFFIX} file, so it can't be searched")
        return len(self._search.chat_lines[_stem(file)]) or None


def _stem(file: File) -> str:
    return posixpath.splitext(file.path)[0]


def _blocks(data: bytes, path: str) -> Iterator[Block]:
    return (decode_block(frames, path) for frames in read_blocks(io.BytesIO(data), path))


def _column(data: bytes, name: str) -> Any:
    return pyarrow.parquet.ParquetFile(pa.BufferReader(data)).read([name])[name].combine_chunks()


class Vocabularies(FileKind):
    """A set's features file. An erased value becomes null, since a trained model counts on the order."""

    folder = MANIFESTS

    def takes(self, file: File) -> bool:
        return posixpath.basename(file.path) == FEATURES and SetRows(self._search, file).is_searched

    def count(self, file: File, data: bytes) -> int | None:
        features = decode_features(data, file.path)
        before = encode_features(features)
        has_texts = any(feature.vocabulary for feature in features.features)
        loses_rows = has_texts and not self._search.matched.isdisjoint(self._shards(file))
        return 0 if loses_rows or self._without(features, set()) != before else None

    def clean(self, file: File, data: bytes) -> Cleaned:
        """Also erase the values that only erased rows had, since one may be the person's name or address."""
        search, features, shards = self._search, decode_features(data, file.path), self._shards(file)
        lost: set[tuple[str, str]] = set()
        for path in search.matched.intersection(shards):
            lost |= _texts_in(search.read(path) or b"", path, features)
        for path in shards:
            if lost:
                lost -= _texts_in(search.read(search.staged.get(path, path)) or b"", path, features)
        return Cleaned(self._without(features, lost), 0)

    def _shards(self, file: File) -> list[str]:
        folder, suffixes = posixpath.dirname(file.path) + "/", (TRAINING.suffix, _PARQUET)
        return [path for path in self._search.paths if path.startswith(folder) and path.endswith(suffixes)]

    def _without(self, features: Features, lost: set[tuple[str, str]]) -> bytes:
        target = self._target

        def kept(values: list[str | None], name: str, is_field: bool) -> Iterator[str | None]:
            for one in values:
                is_value = one and ((is_field and one in target.texts) or target.is_mentioned(one.encode()))
                yield None if is_value or (name, one) in lost else one

        for feature in features.features:
            row: Any = True
            for key in reversed(feature.path):
                row = {key: row}
            feature.vocabulary = list(kept(feature.vocabulary, feature.name, bool(target.found_in(row))))
        features.classes = features.classes and list(kept(features.classes, "", False))
        return encode_features(msgspec.structs.replace(features))


def _texts_in(data: bytes, path: str, features: Features) -> set[tuple[str, str]]:
    """Return the values of categories that a shard's rows have, each with its feature's name."""
    if path.endswith(_PARQUET):
        names = [feature.name for feature in features.features if feature.vocabulary and data]
        return {(name, text) for name in names for text in _column(data, name).unique().to_pylist()}
    used = np.zeros(len(features.names), bool)
    for block in _blocks(data, path):
        used |= (block.values.flat.reshape(-1, len(used)) == 1).any(axis=0)
    columns = [(one.name, text) for one in features.features for text in one.vocabulary or [None] * one.width]
    return {
        (name, text)
        for (name, text), is_used in zip(columns, used, strict=True)
        if is_used and text is not None
    }


class Provenances(FileKind):
    """A snapshot's provenance file, which has the checksums that readers hold its shards to."""

    folder = MANIFESTS

    def takes(self, file: File) -> bool:
        return posixpath.basename(file.path) == PROVENANCE

    def count(self, file: File, data: bytes) -> int | None:
        is_named = b'"where"' in data and self._names_value(msgspec.json.decode(data))
        return 0 if is_named or any(sha256.encode() in data for sha256 in self._search.changed) else None

    def clean(self, file: File, data: bytes) -> Cleaned:
        provenance = msgspec.json.decode(data)  # not as a struct, which would drop a later release's fields
        if self._names_value(provenance):
            provenance["where"] = "(erased)"
        for split in provenance["splits"].values():
            for shard in (*split["shards"], *split.get("repacked_from", ())):
                if new := self._search.changed.get(shard["sha256"]):
                    shard.update(records=new.rows, bytes=new.bytes, sha256=new.sha256)
            before, split["records"] = split["records"], sum(shard["records"] for shard in split["shards"])
            if split["labels"] and split["records"] != before:
                split["labels"] = self._labels(file, split)
        return Cleaned(msgspec.json.format(msgspec.json.encode(provenance)) + b"\n", 0)

    def _names_value(self, provenance: dict[str, Any]) -> bool:
        """Return whether the set was made with a --where that takes or leaves out this person."""
        where = (provenance.get("where") or "").encode()
        is_of_field = self._target.field.rpartition(".")[2].encode() in where
        return self._target.is_mentioned(where, distinct_only=not is_of_field)

    def _labels(self, file: File, split: dict[str, Any]) -> Labels | None:
        """Return a new summary of a split's labels, or None if no row is left or a shard has expired."""
        search, tally = self._search, LabelTally()
        for shard in (shard for shard in split["shards"] if shard["records"]):
            # The store may have moved since the prefix was written.
            steps = (split["prefix"] + shard["name"]).split("/")
            endings = ("/".join(steps[at:]) for at in range(len(steps)))
            path = next((path for path in endings if path in search.paths), None)
            if path is None or (data := search.read(search.staged.get(path, path))) is None:
                return None
            if path.endswith(_PARQUET):
                tally.add(self._parquet_labels(file, data).reshape(-1, split["labels"]["width"]))
            else:
                for block in _blocks(data, path):
                    tally.add(block.labels)
        labels = split["labels"]
        return tally.summary(labels["value_type"], labels["width"]) if split["records"] else None

    def _parquet_labels(self, file: File, data: bytes) -> Array:
        """Return the labels, with classes as numbers. An erased class gets the number of the first null."""
        labels = _column(data, _LABEL)
        if not pa.types.is_string(labels.type):
            return np.asarray(labels.flatten() if pa.types.is_list(labels.type) else labels)
        path = posixpath.join(posixpath.dirname(file.path), FEATURES)
        classes = decode_features(self._search.read(path) or b"", path).classes or []
        numbers = {text: number for number, text in reversed(list(enumerate(classes)))}
        return np.array([numbers.get(text, numbers.get(None)) for text in labels.to_pylist()])
