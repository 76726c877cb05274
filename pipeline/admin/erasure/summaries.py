"""What a snapshot says about its rows. It must follow them, or it would tell what the erased ones held."""

import io
import posixpath
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from inferlog.pipeline.admin.erasure.place import Cleaned, Search
from inferlog.pipeline.admin.erasure.shards import MANIFESTS, SetRows
from inferlog.pipeline.streams import TRAINING
from inferlog.pipeline.training.sets.features import FEATURES, Features, decode_features, encode_features
from inferlog.pipeline.training.survey import LabelTally
from inferlog.schemas.files.record_block import Block, decode_block
from inferlog.schemas.files.recordio import read_blocks
from inferlog.schemas.files.snapshot import PROVENANCE, Labels
from inferlog.schemas.journal.commit_pb2 import File
from inferlog.schemas.tensor import Array

_PARQUET = ".parquet"
_LABEL = "label"


def _blocks(data: bytes, path: str) -> Iterator[Block]:
    return (decode_block(frames, path) for frames in read_blocks(io.BytesIO(data), path))


def _column(data: bytes, name: str) -> Any:
    return pyarrow.parquet.ParquetFile(pa.BufferReader(data)).read([name])[name].combine_chunks()


class Vocabularies:
    """An erased value keeps its column, since a trained model counts on the order."""

    folder = MANIFESTS

    def __init__(self, search: Search) -> None:
        self._search = search

    def takes(self, file: File) -> bool:
        return posixpath.basename(file.path) == FEATURES and SetRows(self._search, file).is_searched

    def count(self, file: File, data: bytes) -> int | None:
        features = decode_features(data, file.path)
        before = encode_features(features)
        has_texts = any(feature.vocabulary for feature in features.features)
        loses_rows = has_texts and not self._search.matched.isdisjoint(self._shards(file))
        return 0 if loses_rows or self._without(features, set()) != before else None

    def clean(self, file: File, data: bytes) -> Cleaned:
        """A value that only erased rows had goes too, since it may be the person's name or address."""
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
        target = self._search.target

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
    """The values of categories that a shard's rows have, each with its feature's name."""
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


class Provenances:
    """A snapshot's readers hold each shard to the checksum here."""

    folder = MANIFESTS

    def __init__(self, search: Search) -> None:
        self._search, self._changed, self._target = search, search.changed, search.target

    def takes(self, file: File) -> bool:
        return posixpath.basename(file.path) == PROVENANCE

    def count(self, file: File, data: bytes) -> int | None:
        is_named = b'"where"' in data and self._names_value(msgspec.json.decode(data))
        return 0 if is_named or any(sha256.encode() in data for sha256 in self._changed) else None

    def clean(self, file: File, data: bytes) -> Cleaned:
        provenance = msgspec.json.decode(data)  # not as a struct, which would drop a later release's fields
        if self._names_value(provenance):
            provenance["where"] = "(erased)"
        for split in provenance["splits"].values():
            for shard in (*split["shards"], *split.get("repacked_from", ())):
                if new := self._changed.get(shard["sha256"]):
                    shard.update(records=new.rows, bytes=new.bytes, sha256=new.sha256)
            before, split["records"] = split["records"], sum(shard["records"] for shard in split["shards"])
            if split["labels"] and split["records"] != before:
                split["labels"] = self._labels(file, split)
        return Cleaned(msgspec.json.format(msgspec.json.encode(provenance)) + b"\n", 0)

    def _names_value(self, provenance: dict[str, Any]) -> bool:
        """A set may have been made with a --where that takes or leaves out this person."""
        where = (provenance.get("where") or "").encode()
        is_of_field = self._target.field.rpartition(".")[2].encode() in where
        return self._target.is_mentioned(where, distinct_only=not is_of_field)

    def _labels(self, file: File, split: dict[str, Any]) -> Labels | None:
        """None if no row is left, or a shard has expired."""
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
        return (
            tally.summary(split["labels"]["value_type"], split["labels"]["width"])
            if split["records"]
            else None
        )

    def _parquet_labels(self, file: File, data: bytes) -> Array:
        """Classes are summed up by their numbers. One that an erasure has struck takes the first gap."""
        labels = _column(data, _LABEL)
        if not pa.types.is_string(labels.type):
            return np.asarray(labels.flatten() if pa.types.is_list(labels.type) else labels)
        path = posixpath.join(posixpath.dirname(file.path), FEATURES)
        classes = decode_features(self._search.read(path) or b"", path).classes or []
        numbers = {text: number for number, text in reversed(list(enumerate(classes)))}
        return np.array([numbers.get(text, numbers.get(None)) for text in labels.to_pylist()])
